// One variant of the kernel: its sizes, registers and shared memory. The other parts know it as T.
#pragma once

#include "common.cuh"

namespace mx {

// `Blocks` share a multiprocessor. With few tokens every step waits for the one before it, and a second fills the gaps.
template <class Format_, class Scheduler_, class Output_, int Tokens, int Blocks>
struct Config {
  using Format = Format_;
  using Scheduler = Scheduler_;
  using Output = Output_;
  static constexpr int kTokens = Tokens, kChunks = Tokens / kChunk;

  // Operands that need no registers leave enough for a total in float32. The next few apply to one in fp16.
  static constexpr bool kFloatTotal = !Format::kInRegisters;
  // Where a run fits fp16 as it is, the tensor cores sum it in that: with no conversion, and in half the registers.
  static constexpr bool kHalfRuns = Format::kRunFitsHalf;
  // Otherwise, up to this many tokens there are registers to sum a segment in float32.
  static constexpr int kNarrow = kHalfRuns ? 0 : Blocks == 1 ? 128 : 32;
  using Sum = std::conditional_t<kHalfRuns, cutlass::half_t, float>;
  // Reading a segment's ratios after every run costs up to 7%. Runs in fp16 leave registers to hold them.
  static constexpr bool kHoldsRatios = kHalfRuns;
  // Between runs as short as one stage, waiting for a turn costs more than it orders.
  static constexpr bool kTakesTurns = !Format::kHasFactors;
  // Whether the last stage stops halfway if K does, as gpt-oss's 2,880 does.
  static constexpr bool kSparesPadding = Tokens == 256 && kHalfRuns && Scheduler::kRagged;

  // A dense weight is not stored in pairs. A block takes a tile of the gate and one of up, and pairs them as it reads.
  static constexpr bool kPairsRows = Output::Values::kColumns < kTileN && !Scheduler::kRagged;
  static constexpr int kMaps = Scheduler::maps(Tokens);

  // Moves registers from the last warpgroup to the consumers.
  template <bool Consumer>
  static CUTLASS_DEVICE void share_registers() {
    constexpr int kOwn = Blocks == 1 ? 168 : 80;
    constexpr int kGiven = Blocks > 1 ? 104 : Format::kInRegisters && !kHalfRuns && Tokens == 256 ? 240 : 232;
    if constexpr (Tokens > 64 || Blocks > 1) {
      if constexpr (Consumer) cutlass::arch::warpgroup_reg_alloc<kGiven>();
      if constexpr (!Consumer) cutlass::arch::warpgroup_reg_dealloc<3 * kOwn - kGroups * kGiven>();
    }
  }

  struct Params : Sizes {
    cute::TmaDescriptor x_maps[kMaps];  // one for each width of box
    cute::TmaDescriptor paired_map;
    typename Output::Params output;
  };

  // What the scale threads hand the consumers for each segment. The first two are in `token_slot` order.
  struct alignas(16) Slot : Output::template PerToken<Tokens> {
    alignas(16) std::conditional_t<kFloatTotal, __nv_bfloat16, __half> ratio[Tokens];
    float largest[Tokens];
    float2 row[kRows];  // scale and bias
    int first_token, first_row;
  };

  static constexpr int kTeams = Scheduler::scale_teams(Tokens), kSlots = kTeams == 1 ? 2 : kTeams,
                       kBuffers = Output::template buffers<Format>(kChunks);
  static constexpr int kTeam = kTeams == 1 ? kScaleThreads : 32;
  static constexpr int kFactors = Format::kHasFactors ? kGroups * kFactorBytes / 4 : 0;  // of a stage
  static constexpr int kStageBytes = kGroups * Format::kTileBytes + 4 * kFactors + Tokens * kTileK;
  static constexpr int kMostBytes = (228 / Blocks - 1) * 1024, kMostAhead = kMostBytes / kStageBytes + 2 + kSlots;
  using Ring = WorkRing<kMostAhead <= 8 ? 8 : kMostAhead <= 16 ? 16 : 32>;
  static constexpr int kOtherBytes = kGroups * kBuffers * kChunkBytes + kSlots * (sizeof(Slot) + 16) + sizeof(Ring) +
                                     sizeof(typename Scheduler::Shared) + 16;
  static constexpr int kStages = (kMostBytes - kOtherBytes) / (kStageBytes + 16);
  using State = cutlass::PipelineState<kStages>;

  struct Storage {
    alignas(1024) uint4 out[kGroups][kBuffers][kChunkBytes / 16];
    alignas(1024) uint8_t x[kStages][Tokens * kTileK];
    alignas(1024) uint8_t weight[kStages][kGroups][Format::kTileBytes];
    Slot slots[kSlots];
    Ring ring;
    typename Scheduler::Shared scheduler;
    TransactionBarrier full[kStages];
    Barrier empty[kStages], scales_full[kSlots], scales_empty[kSlots];
    alignas(kFactors ? 16 : 4) float factors[kFactors ? kStages : 1][kFactors ? kFactors : 1];
  };
  static_assert(sizeof(Storage) <= kMostBytes);
};

}  // namespace mx
