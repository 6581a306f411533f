// A consumer warpgroup's products. The weight is wgmma's A operand, so that MXFP4 can be decoded in registers.
#pragma once

#include "sm90_storage.cuh"

namespace mx {

// Expands eight e2m1 codes to e5m2 through a table of their block's magnitudes, times 2^(exponent - 13).
CUTLASS_DEVICE void decode_fp4(uint32_t word, uint32_t exponent, uint32_t& low, uint32_t& high) {
  const uint32_t small = exponent * 0x04040400u + 0x0A080400u, large = exponent * 0x04040404u + 0x12100E0Cu;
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
    // Keeps the compiler from moving the work into the warpgroup's turn.
#pragma unroll
    for (int index = 0; index < 4; ++index) cute::warpgroup_fence_operand(registers(4 * block + index));
  }
}

template <class T>
struct Mainloop {
  template <int Width>
  using Shape = cute::Shape<cute::Int<kTileN>, cute::Int<Width>, cute::Int<kTileK>>;
  using Decoded = cutlass::float_e5m2_t;
  template <int Width>
  using Mma = decltype(cute::make_tiled_mma(
      std::conditional_t<T::kFp4, decltype(cute::GMMA::rs_op_selector<Decoded, Element, float, Shape<Width>>()),
                         decltype(cute::GMMA::ss_op_selector<Element, Element, float, Shape<Width>>())>{}));
  using Fragment = decltype(cute::make_tensor<Decoded>(cute::Shape<cute::_16, cute::_1, cute::_4>{}));
  using State = typename T::State;

  typename T::Storage& s;
  const int group, thread;
  const int partner;  // the block whose `empty` barriers this lane signals, or -1
  State state = {};
  Packed packed;  // MXFP4: the next run's first tile, of which `weight` holds kAhead blocks
  Fragment weight;

  CUTLASS_DEVICE Mainloop(typename T::Storage& s, int group, int thread, int partner)
      : s(s), group(group), thread(thread), partner(partner) {
    if (group == 1) pass_turn();
  }

  // Element 4 * j + 2 * half + i is weight row 8 * half and token 8 * j + i, from this thread's first.
  template <int Width>
  static CUTLASS_DEVICE auto make_accumulator() {
    return cute::partition_fragment_C(Mma<Width>{}, cute::take<0, 2>(Shape<Width>{}));
  }

  template <int Rows, int Slots>
  static CUTLASS_DEVICE auto swizzled(void* data) {
    using namespace cute;
    return make_tensor(
        make_smem_ptr(static_cast<Element*>(data)),
        tile_to_shape(GMMA::Layout_K_SW128_Atom<Element>{}, cute::Shape<Int<Rows>, Int<kTileK>, Int<Slots>>{}));
  }

  // The warpgroups make equally many runs, and issue them in turn: one has the tensor cores while the other adds.
  CUTLASS_DEVICE void await_turn() const { cutlass::arch::NamedBarrier::sync(128 * kGroups, kGroups + group); }
  CUTLASS_DEVICE void pass_turn() const { cutlass::arch::NamedBarrier::arrive(128 * kGroups, kGroups + 1 - group); }

  CUTLASS_DEVICE State take() {
    const State taken = state;
    ++state;
    return taken;
  }

  CUTLASS_DEVICE void await(const State& at) const { s.full[at.index()].wait(at.phase()); }

  // Waits for a stage, and reads this thread's share of its MXFP4 tile.
  CUTLASS_DEVICE Packed fetch(const State& at) const {
    await(at);
    const uint8_t* tile = s.weight[at.index()][group];
    return {{reinterpret_cast<const uint4*>(tile)[thread], reinterpret_cast<const uint4*>(tile + 2048)[thread]},
            reinterpret_cast<const uint32_t*>(tile + 4096)[thread / 4]};
  }

  CUTLASS_DEVICE void release(const State& at) const {
    if constexpr (T::kFp4) __syncwarp();  // one lane releases what all have read
    if (partner >= 0) s.empty[at.index()].arrive(partner, true);
  }

  // Begins to decode the next run. `multiply` does this itself if `more` follow.
  CUTLASS_DEVICE void prepare() {
    if constexpr (T::kAhead > 0) decode(packed = fetch(state), weight, 0, T::kAhead);
  }

  // Sets `acc` to the product over a run: the first `Width` tokens of the next two stages.
  template <int Width, class Accumulator>
  CUTLASS_DEVICE void multiply(Accumulator& acc, bool more) {
    using namespace cute;
    Mma<Width> mma;
    static_assert(get<1>(typename Mma<Width>::AtomShape_MNK{}) == Width, "CuTe has no instruction of this width");
    mma.accumulate_ = GMMA::ScaleOut::Zero;
    const auto whole = mma.get_slice(0);
    const auto tokens = swizzled<T::kTokens, T::kStages>(s.x).compose(Layout<Int<Width>>{}, _, _);
    const auto x = whole.make_fragment_B(whole.partition_B(tokens));
    const auto issue = [&](const auto& tile, const State& at) {
      warpgroup_arrive();
#pragma unroll
      for (int block = 0; block < 4; ++block) {
        cute::gemm(mma, tile(_, _, block), x(_, _, block, at.index()), acc);
        mma.accumulate_ = GMMA::ScaleOut::One;
      }
      warpgroup_commit_batch();
    };

    const State first = take(), second = take();
    if constexpr (T::kFp4) {
      if constexpr (T::kAhead == 0) packed = fetch(first);
      const Packed next = fetch(second);
      Fragment later;
      decode(packed, weight, T::kAhead, 4);
      decode(next, later, 0, 4);
      await_turn();
      warpgroup_fence_operand(acc);
      issue(weight, first);
      issue(later, second);
    } else {
      const auto tiles = whole.make_fragment_A(whole.partition_A(swizzled<kTileN, T::kStages * kGroups>(s.weight)));
      await(first);
      await_turn();
      warpgroup_fence_operand(acc);
      issue(tiles(_, _, _, first.index() * kGroups + group), first);
      await(second);
      issue(tiles(_, _, _, second.index() * kGroups + group), second);
    }
    pass_turn();
    warpgroup_wait<1>();
    release(first);
    if (more) prepare();
    warpgroup_wait<0>();
    warpgroup_fence_operand(acc);
    release(second);
  }
};

}  // namespace mx
