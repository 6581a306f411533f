// FP8 weights with float32 block scales. Each stage brings a factor for every eight rows, which multiplies its sums.
#pragma once

#include "format_mxfp8.cuh"

namespace mx {

struct Fp8Block : Mxfp8 {
  static constexpr bool kHasFactors = true;

  template <class T>
  struct Operand : Mxfp8::Operand<T> {
    using State = typename T::State;

    float2 latest;  // the factors of the stage that was loaded last

    CUTLASS_DEVICE float2 factors() const { return latest; }

    template <int Tiles, class Stages>
    CUTLASS_DEVICE void load(const Stages& stages, const State& at, const State&) {
      static_assert(Tiles == 1);
      stages.await(at);
      const float* own = stages.s.factors[at.index()];
      // Where the copy pairs a tile of the gate with one of up, their factors still lie one after the other.
      latest = T::kPairsRows ? float2{own[stages.warp], own[kConsumerWarps + stages.warp]}
                             : reinterpret_cast<const float2*>(own)[stages.warp];
    }
  };
};

}  // namespace mx
