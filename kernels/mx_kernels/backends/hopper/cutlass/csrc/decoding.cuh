// What the 4-bit formats share: each thread looks its e2m1 codes up in tables, which the Format builds from its scales.
#pragma once

#include "common.cuh"

namespace mx {

constexpr uint32_t kSigns = 0x80808080u;

template <class Format, class Value>
struct Decoded {
  static constexpr int kCodeBytes = kTileN * kTileK / 2;
  static constexpr bool kInRegisters = true, kHasFactors = false;

  using Fragment = decltype(cute::make_tensor<Value>(cute::Shape<cute::_16, cute::_1, cute::_4>{}));
  template <int Width, class Sum>
  using Atom = decltype(cute::GMMA::rs_op_selector<Value, Element, Sum, MmaShape<Width>>());

  // What `thread` holds of row `half` in a tile, for some of its four blocks.
  template <int First, int Count>
  struct Row {
    cutlass::AlignedArray<uint32_t, Count> words;
    typename Format::template Scales<First, Count> scales;

    CUTLASS_DEVICE Row(const uint8_t* tile, unsigned thread, int half)
        : words(*reinterpret_cast<const decltype(words)*>(tile + kCodeBytes / 2 * half + 16 * thread + 4 * First)),
          scales(tile + kCodeBytes, thread / 4, half) {}

    CUTLASS_DEVICE uint32_t expand(int block, int high) const {
      const uint32_t word = words[block - First], codes = word & 0x77777777u;
      const uint2 table = scales.table(block, high);
      uint32_t magnitudes;
      asm("prmt.b32 %0, %1, %2, %3;" : "=r"(magnitudes) : "r"(table.x), "r"(table.y), "r"(codes >> 16 * high));
      return Format::with_signs(magnitudes, word << 4 * high);
    }
  };

  // A thread's two rows. To pair them, it takes the same row of the gate's tile and of up's.
  template <class T, int First, int Count>
  struct Packed {
    Row<First, Count> rows[2];

    template <class Stages>
    static CUTLASS_DEVICE Row<First, Count> row(const Stages& stages, const typename T::State& at, int half) {
      const auto& tiles = stages.s.weight[at.index()];
      if constexpr (!T::kPairsRows) return {tiles[stages.group], unsigned(stages.thread), half};
      const unsigned thread = stages.thread;
      return {tiles[half], 64 * stages.group + thread / 64 * 32 + thread % 32, stages.warp % 2};
    }

    template <class Stages>
    CUTLASS_DEVICE Packed(const Stages& stages, const typename T::State& at)
        : rows{row(stages, at, 0), row(stages, at, 1)} {}

    CUTLASS_DEVICE void decode(Fragment& fragment) const {
      auto registers = cute::recast<uint32_t>(fragment);
#pragma unroll
      for (int block = First; block < First + Count; ++block) {
#pragma unroll
        for (int index = 0; index < 4; ++index) registers(4 * block + index) = rows[index % 2].expand(block, index / 2);
        // ptxas still moves some of the work among the turn's first instructions, which measures best.
#pragma unroll
        for (int index = 0; index < 4; ++index) cute::warpgroup_fence_operand(registers(4 * block + index));
      }
    }
  };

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
        Packed<T, 0, kAhead>(stages, stages.state).decode(fragments[0]);
      }
    }

    template <int Tiles, class Stages>
    CUTLASS_DEVICE void load(const Stages& stages, const State& first, const State& last) {
      if constexpr (kAhead == 0) stages.await(first);
      const Packed<T, kAhead, 4 - kAhead> rest(stages, first);
      if constexpr (Tiles > 1) stages.await(last);
      const Packed<T, 0, 4> next(stages, last);
      rest.decode(fragments[0]);
      if constexpr (Tiles > 1) next.decode(fragments[1]);
    }

    template <int Index, class Stages, class Slice>
    CUTLASS_DEVICE const Fragment& tile(const Stages&, const State&, const Slice&) const {
      return fragments[Index];
    }
  };
};

}  // namespace mx
