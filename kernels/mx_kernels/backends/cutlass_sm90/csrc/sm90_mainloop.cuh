// A consumer warpgroup's products. The weight is wgmma's A operand, so that MXFP4 can be decoded in registers.
#pragma once

#include "sm90_storage.cuh"

namespace mx {

// Expands eight e2m1 codes to e4m3 through a table of their block's magnitudes, already scaled.
CUTLASS_DEVICE void decode_fp4(uint32_t word, uint32_t exponent, uint32_t& low, uint32_t& high) {
  const uint32_t small = exponent * 0x08080800u + 0x14100800u, large = exponent * 0x08080808u + 0x24201C18u;
  const uint32_t codes = word & 0x77777777u;
  asm("prmt.b32 %0, %1, %2, %3;" : "=r"(low) : "r"(small), "r"(large), "r"(codes));
  asm("prmt.b32 %0, %1, %2, %3;" : "=r"(high) : "r"(small), "r"(large), "r"(codes >> 16));
  low |= word & 0x80808080u;
  high |= word << 4 & 0x80808080u;
}

// A thread's codes and exponents: four blocks of each of its two rows.
struct Packed {
  uint4 words[2];
  uint32_t exponents;
};

template <class Fragment>
CUTLASS_DEVICE void decode(const Packed& packed, Fragment& fragment, int first, int last) {
  auto registers = cute::recast<uint32_t>(fragment);
#pragma unroll
  for (int block = first; block < last; ++block) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const uint32_t exponent = __byte_perm(packed.exponents >> 4 * half & 0x0F0F0F0Fu, 0, 0x4440 + block);
      decode_fp4((&packed.words[half].x)[block], exponent, registers(4 * block + half),
                 registers(4 * block + half + 2));
    }
  }
}

template <class T>
struct Mainloop {
  using Shape = cute::Shape<cute::Int<kTileN>, cute::Int<T::kTokens>, cute::Int<kTileK>>;
  using Mma = decltype(cute::make_tiled_mma(
      std::conditional_t<T::kFp4, decltype(cute::GMMA::rs_op_selector<Element, Element, float, Shape>()),
                         decltype(cute::GMMA::ss_op_selector<Element, Element, float, Shape>())>{}));

  typename T::Storage& s;
  const int group, thread;
  const int partner;  // the block whose `empty` barriers this lane signals, or -1
  typename T::State state = {};

  // Element 4 * j + 2 * half + i is weight row 8 * half and token 8 * j + i, from this thread's first.
  static CUTLASS_DEVICE auto make_accumulator() { return cute::partition_fragment_C(Mma{}, cute::take<0, 2>(Shape{})); }

  template <int Rows, int Slots>
  static CUTLASS_DEVICE auto swizzled(void* data) {
    using namespace cute;
    return make_tensor(
        make_smem_ptr(static_cast<Element*>(data)),
        tile_to_shape(GMMA::Layout_K_SW128_Atom<Element>{}, cute::Shape<Int<Rows>, Int<kTileK>, Int<Slots>>{}));
  }

  // Waits for a stage, and reads this thread's share of its MXFP4 tile.
  CUTLASS_DEVICE Packed fetch(const typename T::State& at) const {
    s.full[at.index()].wait(at.phase());
    const uint8_t* tile = s.weight[at.index()][group];
    return {{reinterpret_cast<const uint4*>(tile)[thread], reinterpret_cast<const uint4*>(tile + 2048)[thread]},
            reinterpret_cast<const uint32_t*>(tile + 4096)[thread / 4]};
  }

  // Sets `acc` to the product over the next `k_tiles` stages. One group of wgmmas is always in flight.
  template <class Accumulator>
  CUTLASS_DEVICE void multiply(Accumulator& acc, int k_tiles) {
    using namespace cute;
    Mma mma;
    const auto whole = mma.get_slice(0);
    const auto x = whole.make_fragment_B(whole.partition_B(swizzled<T::kTokens, T::kStages>(s.x)));
    auto issue = [&](const auto& weight, int first, int last) {
      warpgroup_arrive();
#pragma unroll
      for (int block = first; block < last; ++block) {
        cute::gemm(mma, weight(_, _, block), x(_, _, block, state.index()), acc);
        mma.accumulate_ = GMMA::ScaleOut::One;
      }
      warpgroup_commit_batch();
      warpgroup_wait<1>();
    };

    mma.accumulate_ = GMMA::ScaleOut::Zero;
    int previous = -1;
    warpgroup_fence_operand(acc);
    if constexpr (!T::kFp4) {
      const auto tiles = whole.make_fragment_A(whole.partition_A(swizzled<kTileN, T::kStages * kGroups>(s.weight)));
#pragma unroll 1
      for (; k_tiles > 0; --k_tiles, previous = state.index(), ++state) {
        s.full[state.index()].wait(state.phase());
        issue(tiles(_, _, _, state.index() * kGroups + group), 0, 4);
        release(previous);
      }
    } else {
      // Each half of a tile is decoded while the other is multiplied, and the next tile is fetched a half ahead.
      Packed packed = fetch(state);
#pragma unroll 1
      do {
        auto weight = make_tensor<Element>(partition_shape_A(mma, select<0, 2>(Shape{})));
        decode(packed, weight, 0, 2);
        issue(weight, 0, 2);
        release(previous);
        decode(packed, weight, 2, 4);
        auto next = state;
        ++next;
        if (--k_tiles > 0) packed = fetch(next);
        issue(weight, 2, 4);
        previous = state.index();
        state = next;
      } while (k_tiles > 0);
    }
    warpgroup_wait<0>();
    warpgroup_fence_operand(acc);
    release(previous);
  }

  CUTLASS_DEVICE void release(int stage) const {
    if constexpr (T::kFp4) __syncwarp();  // one lane releases what all have read
    if (stage >= 0 && partner >= 0) s.empty[stage].arrive(partner, true);
  }
};

}  // namespace mx
