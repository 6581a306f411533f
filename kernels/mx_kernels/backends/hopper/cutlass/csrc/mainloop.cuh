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
  CUTLASS_DEVICE void await_turn() const {
    if constexpr (T::kTakesTurns) cutlass::arch::NamedBarrier::sync(128 * kGroups, kGroups + stages.group);
  }
  CUTLASS_DEVICE void pass_turn() const {
    if constexpr (T::kTakesTurns) cutlass::arch::NamedBarrier::arrive(128 * kGroups, kGroups + 1 - stages.group);
  }

  // Begins on the next run. `multiply` does this itself if `more` follow.
  CUTLASS_DEVICE void prepare() { weight.prepare(stages); }

  // Issues one block's product for `Width` tokens from `First`. The first of `acc` is token `Start`.
  template <int Index, int Start, int First, int Width, class Accumulator>
  CUTLASS_DEVICE void issue_part(Accumulator& acc, const State& at, int block) {
    using namespace cute;
    Mma<Width> mma;
    static_assert(get<1>(typename Mma<Width>::AtomShape_MNK{}) == Width, "CuTe has no instruction of this width");
    mma.accumulate_ = Index + block > 0 ? GMMA::ScaleOut::One : GMMA::ScaleOut::Zero;
    const auto whole = mma.get_slice(0);
    const auto all = swizzled<T::kTokens, T::kStages>(stages.s.x[0] + (Start + First) * kTileK);
    const auto x = whole.make_fragment_B(whole.partition_B(all.compose(Layout<Int<Width>>{}, _, _)));
    auto part = make_tensor(acc.data() + First / 2, partition_fragment_C(mma, take<0, 2>(MmaShape<Width>{})).layout());
    cute::gemm(mma, weight.template tile<Index>(stages, at, whole)(_, _, block), x(_, _, block, at.index()), part);
  }

  // Widths of 160 and 224 take two instructions. CuTe has one only in headers that treble the time of a build.
  template <int Index, int Width, int Blocks = 4, int Start = 0, class Accumulator>
  CUTLASS_DEVICE void issue(Accumulator& acc, const State& at) {
    constexpr int kFirst = Width > 128 && Width % 64 ? Width / 2 + 16 : Width;
    cute::warpgroup_arrive();
#pragma unroll
    for (int block = 0; block < Blocks; ++block) {
      issue_part<Index, Start, 0, kFirst>(acc, at, block);
      if constexpr (kFirst < Width) issue_part<Index, Start, kFirst, Width - kFirst>(acc, at, block);
    }
    cute::warpgroup_commit_batch();
  }

  // Sets `acc` to the product over a run of decoded weights: the first `Width` tokens of the next stages, of which only
  // K's last run has one.
  // Element 4 * j + 2 * half + i is weight row 8 * half and token 8 * j + i, from this thread's first.
  // A lone stage may stop after `Blocks` of 32 columns. `meanwhile` runs while the tensor cores work.
  template <int Width, int Tiles, int Blocks = 4, class Accumulator, class Meanwhile>
  CUTLASS_DEVICE void multiply(Accumulator& acc, bool more, Meanwhile meanwhile) {
    using namespace cute;
    const State first = stages.take(), last = Tiles > 1 ? stages.take() : first;
    weight.template load<Tiles>(stages, first, last);
    await_turn();
    warpgroup_fence_operand(acc);
    issue<0, Width, Blocks>(acc, first);
    if constexpr (Tiles > 1) issue<1, Width>(acc, last);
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

  // Multiplies a run that lies in shared memory, `Step` tokens at a time. `keep` takes each part and its first token.
  template <int Width, int Step, int Tiles, class Keep>
  CUTLASS_DEVICE void multiply_in_parts(Keep keep) {
    const State first = stages.take(), last = Tiles > 1 ? stages.take() : first;
    weight.template load<Tiles>(stages, first, last);
    // The second stage may come late, but a wait between the two would idle the tensor cores.
    const bool arrived = Tiles == 1 || stages.s.full[last.index()].test_wait(last.phase());
    cute::for_each(cute::make_int_sequence<cute::ceil_div(Width, Step)>{}, [&](auto part) {
      constexpr int kFirst = decltype(part)::value * Step, kOwn = cute::min(Step, Width - kFirst);
      constexpr bool kIsLast = kFirst + kOwn == Width;
      auto acc = cute::make_tensor<float>(cute::Int<kOwn / 2>{});
      await_turn();
      cute::warpgroup_fence_operand(acc);
      issue<0, kOwn, 4, kFirst>(acc, first);
      if constexpr (Tiles > 1) {
        if (kFirst == 0 && !arrived) stages.await(last);
        issue<1, kOwn, 4, kFirst>(acc, last);
      }
      pass_turn();
      if constexpr (kIsLast && Tiles > 1) {
        cute::warpgroup_wait<1>();
        stages.release(first);
      }
      cute::warpgroup_wait<0>();
      cute::warpgroup_fence_operand(acc);
      if constexpr (kIsLast) stages.release(last);
      keep(acc, kFirst);
    });
  }

  // The same for one stage, in parts of 64 tokens. The tensor cores work on the next while `keep` adds one.
  template <int Width, class Keep>
  CUTLASS_DEVICE void multiply_overlapping(Keep keep) {
    constexpr int kStep = 64;
    static_assert(Width % kStep == 0 && !T::kTakesTurns);
    const State at = stages.take();
    weight.template load<1>(stages, at, at);
    auto even = cute::make_tensor<float>(cute::Int<kStep / 2>{}), odd = cute::make_tensor_like(even);
    cute::warpgroup_fence_operand(even);
    issue<0, kStep>(even, at);
    cute::for_each(cute::make_int_sequence<Width / kStep>{}, [&](auto part) {
      constexpr int kPart = decltype(part)::value, kNext = (kPart + 1) * kStep;
      auto &own = kPart % 2 ? odd : even, &other = kPart % 2 ? even : odd;
      if constexpr (kNext < Width) {
        cute::warpgroup_fence_operand(other);
        issue<0, kStep, 4, kNext>(other, at);
      }
      cute::warpgroup_wait<(kNext < Width)>();
      if constexpr (kNext == Width) stages.release(at);
      cute::warpgroup_fence_operand(own);
      keep(own, kPart * kStep);
    });
  }
};

}  // namespace mx
