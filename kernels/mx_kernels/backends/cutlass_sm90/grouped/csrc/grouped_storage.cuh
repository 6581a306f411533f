// The arguments, work list and shared memory of the grouped GEMM. `moe/layer.py` describes rows and the table of tiles.
#pragma once

#include "sm90_storage.cuh"

namespace mx::grouped {

constexpr int kScaleWarps = 3;

// Mirrored by `_Arguments` in the Python launcher.
struct Arguments {
  const void* x;
  const float* x_scales;
  const uint8_t* weight;
  const float* weight_scales;
  const int4* table;
  const int* pairs;
  const float* factors;
  void* out;
  int out_dtype, rows, n, k, experts;
  int scales;     // of one expert's weight: 1, 2 or n
  int down;       // the second GEMM: it applies `factors`, and stores row r at `pairs[r]`
  int streaming;  // most weights are read just once
  int blocks;     // in the grid
};

struct Params {
  mx::Params dense;  // the experts as one tall weight, each padded to whole tiles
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
    int size;
  };

  static constexpr int kOutBytes = kGroups * 2 * kChunkBytes;
  static constexpr int kStages = (226 * 1024 - kOutBytes - kScaleWarps * int(sizeof(Slot))) / Dense::kStageBytes;
  using State = cutlass::PipelineState<kStages>;

  struct Storage {
    alignas(1024) uint8_t out[kGroups][2][kChunkBytes];
    alignas(1024) uint8_t x[kStages][Dense::kTokenBytes];
    alignas(1024) uint8_t weight[kStages][kGroups][Dense::kWeightBytes];
    Slot slots[kScaleWarps];
    TransactionBarrier full[kStages];
    Barrier empty[kStages], scales_full[kScaleWarps], scales_empty[kScaleWarps];
  };
};

// A tile of the output: `size` of an expert's tokens from row `first`, and kRows of its weight from `first_row`.
struct Work {
  int expert, first, size, first_row;
};

template <class T>
struct WorkList {
  const Params& p;
  const int listed;

  CUTLASS_DEVICE explicit WorkList(const Params& p) : p(p), listed(__ldcg(p.args.table).x) {}

  CUTLASS_DEVICE int size() const { return listed * p.dense.row_groups; }

  CUTLASS_DEVICE Work operator[](int index) const {
    const BandOrder<T::kTokens> order(index, listed, p.dense.row_groups);
    const int4 entry = __ldcg(p.args.table + 1 + order.band + order.in_band());
    return {entry.x, entry.y, entry.z, order.row_group() * kRows};
  }
};

}  // namespace mx::grouped
