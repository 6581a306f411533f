// The arguments and shared memory of the grouped GEMM. `moe/layer.py` describes rows and the table of tiles.
#pragma once

#include "grouped_schedule.cuh"

namespace mx::grouped {

constexpr int kScaleWarps = 3;

// Mirrored by `_Arguments` in the Python launcher.
struct Arguments {
  const void* x;
  const float* x_scales;
  const uint8_t* weight;
  const float* weight_scales;
  int4* table;
  const int* pairs;
  const float* factors;
  void* out;
  int out_dtype, rows, n, k, experts;
  int scales;     // of one expert's weight: 1, 2 or n
  int down;       // the second GEMM: it applies `factors`, and stores row r at `pairs[r]`
  int streaming;  // weights that are read just once leave L2 first
  int band;       // token tiles that share a sweep of the weight rows: about one expert's
  int blocks;     // in the grid
};

struct Params {
  mx::Params dense;                          // the experts as one tall weight, each padded to whole tiles
  cute::TmaDescriptor x_maps[256 / kChunk];  // with boxes of one chunk, two, and so on
  Arguments args;
  int padded_n;
};

template <bool Fp4, int Tokens>
struct Tile : mx::Tile<Fp4, Tokens> {
  using Dense = mx::Tile<Fp4, Tokens>;

  // What a scale warp hands the consumers for one segment.
  struct Slot {
    typename Dense::Scales scales;
    int destination[Tokens];  // each token's row of the output, or -1
  };

  static constexpr int kOutBytes = kGroups * 2 * kChunkBytes;
  static constexpr int kStages = (226 * 1024 - kOutBytes - kScaleWarps * int(sizeof(Slot))) / Dense::kStageBytes;
  using State = cutlass::PipelineState<kStages>;
  static_assert(kStages / kRun + 2 + kScaleWarps <= WorkRing::kSize);

  // A tile with few tokens, as the epilogue sees it.
  template <int Width>
  struct Part : Dense {
    static constexpr int kTokens = Width, kChunks = Width / kChunk;
    static constexpr bool kNarrow = Width <= 128 && !Dense::kRatiosShrink;
    using Storage = Slot;
  };

  struct Storage {
    alignas(1024) uint8_t out[kGroups][2][kChunkBytes];
    alignas(1024) uint8_t x[kStages][Dense::kTokenBytes];
    alignas(1024) uint8_t weight[kStages][kGroups][Dense::kWeightBytes];
    Slot slots[kScaleWarps];
    WorkRing ring;
    TransactionBarrier full[kStages];
    Barrier empty[kStages], scales_full[kScaleWarps], scales_empty[kScaleWarps];
  };
};

}  // namespace mx::grouped
