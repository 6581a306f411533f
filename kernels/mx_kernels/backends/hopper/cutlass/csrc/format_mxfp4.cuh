// MXFP4 weights, which each thread decodes to e5m2 in its registers, at 2^-8 of their folded size.
#pragma once

#include "common.cuh"

namespace mx {

struct Mxfp4 {
  static constexpr int kTileBytes = kFp4TileBytes, kCodeBytes = kTileN * kTileK / 2;
  static constexpr float kMeanMagnitude = .5f;  // at most, over a run: folding sees to that
  static constexpr float kUnit = 256;           // what the tensor cores' 1 stands for
  static constexpr bool kRunFitsHalf = true, kInRegisters = true;

  using Decoded = cutlass::float_e5m2_t;
  using Fragment = decltype(cute::make_tensor<Decoded>(cute::Shape<cute::_16, cute::_1, cute::_4>{}));
  template <int Width>
  using Atom = decltype(cute::GMMA::rs_op_selector<Decoded, Element, float, MmaShape<Width>>());

  // A thread's codes and exponents for some of a tile's four blocks, in each of its two rows.
  template <int First, int Count>
  struct Packed {
    cutlass::AlignedArray<uint32_t, Count> words[2];
    uint32_t exponents;

    CUTLASS_DEVICE Packed(const uint8_t* tile, int thread) {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const uint8_t* codes = tile + kCodeBytes / 2 * half + 16 * thread + 4 * First;
        words[half] = *reinterpret_cast<const cutlass::AlignedArray<uint32_t, Count>*>(codes);
      }
      exponents = reinterpret_cast<const uint32_t*>(tile + kCodeBytes)[thread / 4];
    }
  };

  // Expands eight e2m1 codes through a table of their block's magnitudes, times 2^(exponent - 13).
  static CUTLASS_DEVICE void expand(uint32_t word, uint32_t exponent, uint32_t& low, uint32_t& high) {
    const uint32_t small = exponent * 0x04040400u + 0x0A080400u, large = exponent * 0x04040404u + 0x12100E0Cu;
    const uint32_t codes = word & 0x77777777u;
    asm("prmt.b32 %0, %1, %2, %3;" : "=r"(low) : "r"(small), "r"(large), "r"(codes));
    asm("prmt.b32 %0, %1, %2, %3;" : "=r"(high) : "r"(small), "r"(large), "r"(codes >> 16));
    low |= word & 0x80808080u;
    high |= word << 4 & 0x80808080u;
  }

  template <int First, int Count>
  static CUTLASS_DEVICE void decode(const Packed<First, Count>& packed, Fragment& fragment) {
    auto registers = cute::recast<uint32_t>(fragment);
#pragma unroll
    for (int block = First; block < First + Count; ++block) {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const uint32_t exponent = __byte_perm(packed.exponents >> 4 * half & 0x0F0F0F0Fu, 0, 0x4440 + block);
        expand(packed.words[half][block - First], exponent, registers(4 * block + half),
               registers(4 * block + half + 2));
      }
      // Keeps the compiler from moving the work into the warpgroup's turn.
#pragma unroll
      for (int index = 0; index < 4; ++index) cute::warpgroup_fence_operand(registers(4 * block + index));
    }
  }

  template <class T>
  struct Operand {
    using State = typename T::State;
    // Blocks that are decoded while the run before theirs ends. That pays only in the widest tile.
    static constexpr int kAhead = T::kTokens == 256 ? 2 : 0;

    Fragment fragments[kRun];

    // Begins on the next run.
    template <class Stages>
    CUTLASS_DEVICE void prepare(const Stages& stages) {
      if constexpr (kAhead > 0) {
        stages.await(stages.state);
        decode(Packed<0, kAhead>(stages.weight(stages.state), stages.thread), fragments[0]);
      }
    }

    template <int Tiles, class Stages>
    CUTLASS_DEVICE void load(const Stages& stages, const State& first, const State& last) {
      if constexpr (kAhead == 0) stages.await(first);
      const Packed<kAhead, 4 - kAhead> rest(stages.weight(first), stages.thread);
      if constexpr (Tiles > 1) stages.await(last);
      const Packed<0, 4> next(stages.weight(last), stages.thread);
      decode(rest, fragments[0]);
      if constexpr (Tiles > 1) decode(next, fragments[1]);
    }

    template <int Index, class Stages, class Slice>
    CUTLASS_DEVICE const Fragment& tile(const Stages&, const State&, const Slice&) const {
      return fragments[Index];
    }
  };
};

}  // namespace mx
