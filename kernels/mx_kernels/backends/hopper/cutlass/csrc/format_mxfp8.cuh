// FP8 weights, which the tensor cores read from shared memory as they are.
#pragma once

#include "common.cuh"

namespace mx {

struct Mxfp8 {
  static constexpr int kTileBytes = kFp8TileBytes;
  static constexpr float kMeanMagnitude = 448;  // at most, over a run
  static constexpr float kUnit = 1;             // what the tensor cores' 1 stands for
  static constexpr bool kRunFitsHalf = false, kInRegisters = false, kHasFactors = false;

  template <int Width, class Sum>
  using Atom = decltype(cute::GMMA::ss_op_selector<Element, Element, Sum, MmaShape<Width>>());

  template <class T>
  struct Operand {
    using State = typename T::State;

    // What the sums of this thread's two rows are multiplied by.
    CUTLASS_DEVICE float2 factors() const { return {1.f, 1.f}; }

    // The work on a run of `Tiles` stages that comes before the warpgroup's turn.
    template <int Tiles, class Stages>
    CUTLASS_DEVICE void load(const Stages& stages, const State& first, const State&) {
      stages.await(first);
    }

    template <int Index, class Stages, class Slice>
    CUTLASS_DEVICE auto tile(const Stages& stages, const State& at, const Slice& whole) const {
      using cute::_;
      const auto all = swizzled<kTileN, T::kStages * kGroups>(stages.s.weight);
      return whole.make_fragment_A(whole.partition_A(all))(_, _, _, at.index() * kGroups + stages.group);
    }
  };
};

}  // namespace mx
