// One variant of the kernel: its sizes, registers and shared memory. The other parts know it as T.
#pragma once

#include "common.cuh"

namespace mx {

template <class Format_, class Scheduler_, class Output_, int Tokens>
struct Config {
  using Format = Format_;
  using Scheduler = Scheduler_;
  using Output = Output_;
  static constexpr int kTokens = Tokens, kChunks = Tokens / kChunk;

  // Up to this many tokens there are registers to sum a segment in float32.
  static constexpr int kNarrow = 128;
  // Where a run fits fp16 as it is, that saves a multiplication for every element.
  static constexpr bool kRatiosShrink = Format::kRunFitsHalf && Tokens > kNarrow;

  // Moves registers from the last warpgroup to the consumers, which would otherwise have 168.
  template <bool Consumer>
  static CUTLASS_DEVICE void share_registers() {
    constexpr int kGiven = Format::kInRegisters && Tokens == 256 ? 240 : 232;
    if constexpr (Tokens > 64 && Consumer) cutlass::arch::warpgroup_reg_alloc<kGiven>();
    if constexpr (Tokens > 64 && !Consumer) cutlass::arch::warpgroup_reg_dealloc<3 * 168 - kGroups * kGiven>();
  }

  struct Params : Sizes {
    cute::TmaDescriptor x_maps[Scheduler::kRagged ? kChunks : 1];  // if ragged, with boxes of one chunk, two, and so on
    typename Output::Params output;
  };

  // What the scale threads hand the consumers for each segment. The first two are in `token_slot` order.
  struct alignas(16) Slot : Output::template PerToken<Tokens> {
    alignas(16) __half ratio[Tokens];
    float largest[Tokens];
    float2 row[kRows];  // scale and bias
    int first_token, first_row;
  };

  static constexpr int kSlots = Scheduler::scale_teams(Tokens), kBuffers = Output::template buffers<Format>(kChunks);
  static constexpr int kTeam = kSlots == 1 ? kScaleThreads : 32;
  static constexpr int kStageBytes = kGroups * Format::kTileBytes + Tokens * kTileK;
  static constexpr int kMostBytes = 227 * 1024, kMostAhead = kMostBytes / kStageBytes + 2 + kSlots;
  using Ring = WorkRing<kMostAhead <= 8 ? 8 : kMostAhead <= 16 ? 16 : 32>;
  static constexpr int kOtherBytes = kGroups * kBuffers * kChunkBytes + kSlots * (sizeof(Slot) + 16) + sizeof(Ring) +
                                     sizeof(typename Scheduler::Shared) + 16;
  static constexpr int kStages = (kMostBytes - kOtherBytes) / (kStageBytes + 16);
  using State = cutlass::PipelineState<kStages>;

  struct Storage {
    alignas(1024) uint8_t out[kGroups][kBuffers][kChunkBytes];
    alignas(1024) uint8_t x[kStages][Tokens * kTileK];
    alignas(1024) uint8_t weight[kStages][kGroups][Format::kTileBytes];
    Slot slots[kSlots];
    Ring ring;
    typename Scheduler::Shared scheduler;
    TransactionBarrier full[kStages];
    Barrier empty[kStages], scales_full[kSlots], scales_empty[kSlots];
  };
  static_assert(sizeof(Storage) <= kMostBytes);
};

}  // namespace mx
