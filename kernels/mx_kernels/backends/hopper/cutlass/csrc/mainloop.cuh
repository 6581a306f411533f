// A consumer warpgroup's products. The weight is wgmma's A operand, so that a Format can decode it in registers.
#pragma once

#include "common.cuh"

namespace mx {

// A consumer thread's place in the ring of stages.
template <class T>
struct Stages {
  using State = typename T::State;

  typename T::Storage& s;
  const int warp, group, thread;
  const int partner;  // the block whose `empty` barriers this lane signals, or -1
  State state = {};

  CUTLASS_DEVICE State take() {
    const State taken = state;
    ++state;
    return taken;
  }

  CUTLASS_DEVICE void await(const State& at) const { s.full[at.index()].wait(at.phase()); }

  CUTLASS_DEVICE void release(const State& at) const {
    // One lane releases what all have read.
    if constexpr (T::Format::kInRegisters || T::Format::kHasFactors) __syncwarp();
    if (partner >= 0) s.empty[at.index()].arrive(partner, true);
  }
};

template <class T>
struct Mainloop {
  static_assert(kRun == 2 && kGroups == 2);
  template <int Width>
  using Mma = decltype(cute::make_tiled_mma(typename T::Format::template Atom<Width, typename T::Sum>{}));
  using State = typename T::State;

  Stages<T> stages;
  typename T::Format::template Operand<T> weight;

  CUTLASS_DEVICE explicit Mainloop(const Stages<T>& stages) : stages(stages) {
    if (stages.group == 1) pass_turn();
  }

  // The warpgroups make equally many runs, and issue them in turn: one has the tensor cores while the other adds.
  CUTLASS_DEVICE void await_turn() const { cutlass::arch::NamedBarrier::sync(128 * kGroups, kGroups + stages.group); }
  CUTLASS_DEVICE void pass_turn() const {
    cutlass::arch::NamedBarrier::arrive(128 * kGroups, kGroups + 1 - stages.group);
  }

  // Begins on the next run. `multiply` does this itself if `more` follow.
  CUTLASS_DEVICE void prepare() { weight.prepare(stages); }

  // Issues one block's product for `Width` tokens from `First`.
  template <int Index, int First, int Width, class Accumulator>
  CUTLASS_DEVICE void issue_part(Accumulator& acc, const State& at, int block) {
    using namespace cute;
    Mma<Width> mma;
    static_assert(get<1>(typename Mma<Width>::AtomShape_MNK{}) == Width, "CuTe has no instruction of this width");
    mma.accumulate_ = Index + block > 0 ? GMMA::ScaleOut::One : GMMA::ScaleOut::Zero;
    const auto whole = mma.get_slice(0);
    const auto all = swizzled<T::kTokens, T::kStages>(stages.s.x[0] + First * kTileK);
    const auto x = whole.make_fragment_B(whole.partition_B(all.compose(Layout<Int<Width>>{}, _, _)));
    auto part = make_tensor(acc.data() + First / 2, partition_fragment_C(mma, take<0, 2>(MmaShape<Width>{})).layout());
    cute::gemm(mma, weight.template tile<Index>(stages, at, whole)(_, _, block), x(_, _, block, at.index()), part);
  }

  // Widths of 160 and 224 take two instructions. CuTe has one only in headers that treble the time of a build.
  template <int Index, int Width, int Blocks = 4, class Accumulator>
  CUTLASS_DEVICE void issue(Accumulator& acc, const State& at) {
    constexpr int kFirst = Width > 128 && Width % 64 ? Width / 2 + 16 : Width;
    cute::warpgroup_arrive();
#pragma unroll
    for (int block = 0; block < Blocks; ++block) {
      issue_part<Index, 0, kFirst>(acc, at, block);
      if constexpr (kFirst < Width) issue_part<Index, kFirst, Width - kFirst>(acc, at, block);
    }
    cute::warpgroup_commit_batch();
  }

  // Sets `acc` to the product over a run: the first `Width` tokens of the next stages, of which only K's last has one.
  // Element 4 * j + 2 * half + i is weight row 8 * half and token 8 * j + i, from this thread's first.
  // A lone stage may stop after `Blocks` of 32 columns. `meanwhile` runs while the tensor cores work.
  template <int Width, int Tiles, int Blocks = 4, class Accumulator, class Meanwhile>
  CUTLASS_DEVICE void multiply(Accumulator& acc, bool more, Meanwhile meanwhile) {
    using namespace cute;
    const State first = stages.take(), last = Tiles > 1 ? stages.take() : first;
    weight.template load<Tiles>(stages, first, last);
    // The second stage may come late, but a wait between the two would idle the tensor cores.
    const bool arrived = Tiles == 1 || T::Format::kInRegisters || stages.s.full[last.index()].test_wait(last.phase());
    await_turn();
    warpgroup_fence_operand(acc);
    issue<0, Width, Blocks>(acc, first);
    if constexpr (Tiles > 1) {
      if (!arrived) stages.await(last);
      issue<1, Width>(acc, last);
    }
    pass_turn();
    if constexpr (Tiles > 1) {
      warpgroup_wait<1>();
      stages.release(first);
      if (more) prepare();
    }
    meanwhile();
    warpgroup_wait<0>();
    warpgroup_fence_operand(acc);
    stages.release(last);
  }

  // Adds the next stage's product to `acc`, which is first brought from the last stage's factors to this one's.
  template <int Width, class Accumulator>
  CUTLASS_DEVICE void extend(Accumulator& acc) {
    const State at = stages.take();
    const float2 earlier = weight.factors;
    weight.template load<1>(stages, at, at);
    weight.factors = {fmaxf(weight.factors.x, 0x1p-60f), fmaxf(weight.factors.y, 0x1p-60f)};
    const float ratios[] = {__fdividef(earlier.x, weight.factors.x), __fdividef(earlier.y, weight.factors.y)};
#pragma unroll
    for (int index = 0; index < Width / 2; ++index) acc(index) *= ratios[index / 2 % 2];
    cute::warpgroup_fence_operand(acc);
    await_turn();
    issue<1, Width>(acc, at);
    pass_turn();
    cute::warpgroup_wait<0>();
    cute::warpgroup_fence_operand(acc);
    stages.release(at);
  }
};

}  // namespace mx
