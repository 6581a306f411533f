// The arguments, tile shapes and shared memory of the high-M GEMM.
#pragma once

#include <cmath>

#include <cuda_fp16.h>

#include <cutlass/arch/barrier.h>
#include <cutlass/arch/reg_reconfig.h>
#include <cute/tensor.hpp>
#include <cutlass/pipeline/sm90_pipeline.hpp>

namespace mx {

using Element = cutlass::float_e4m3_t;
using Barrier = cutlass::arch::ClusterBarrier;
using TransactionBarrier = cutlass::arch::ClusterTransactionBarrier;

constexpr int kTileN = 64, kTileK = 128;  // a packed weight tile
constexpr int kRun = 2;                   // tiles between restarts of the accumulator
constexpr int kSegment = 4096;            // columns that share an activation scale
constexpr int kGroups = 2;                // consumer warpgroups, each with its own weight tile
constexpr int kConsumerWarps = 4 * kGroups;
constexpr int kRows = kGroups * kTileN;
constexpr int kChunk = 32;  // tokens that the epilogue handles at a time
constexpr int kChunkBytes = kChunk * kTileN * 2;

enum Dtype { kNone, kBf16, kFp16, kFp32 };

// Mirrored by `_Arguments` in the Python launcher.
struct Arguments {
  const void* x;
  const float* x_scales;
  const uint8_t* weight;
  const float* row_scales;
  const void* bias;
  void* out;
  int bias_dtype, out_dtype;
  int m, n, k, out_stride;
  int pair;      // blocks of a cluster that share their tokens by multicast: 1 or 2
  int split;     // blocks of a cluster that share a tile's K; above 1, a cluster has one tile
  int clusters;  // in the grid
};

struct Params {
  cute::TmaDescriptor x_map, out_map;
  Arguments args;
  int row_tiles, k_tiles, segments, token_tiles, row_groups;
  int stages;          // of one tile of the output: whole runs, so the last may lie past K, where tokens read as zeros
  float shrink, grow;  // powers of two: into units where any sum fits fp16, and out to those of the row scales
  uint64_t weight_hint;

  // MXFP4 is decoded at 2^-8 of its folded size, where folding holds each run's mean magnitude to a half.
  void set_depth(int k, bool fp4) {
    k_tiles = cute::ceil_div(k, kTileK);
    stages = cute::round_up(k_tiles, kRun);
    segments = cute::ceil_div(k, kSegment);
    shrink = std::exp2(-std::ceil(std::log2(448. * (fp4 ? .5 : 448.) * stages * kTileK / 32000.)));
    grow = (fp4 ? 256 : 1) / shrink;
  }

  // What a segment's sums are multiplied by as they join the total, from its scale and its token's largest.
  template <class T>
  CUTLASS_DEVICE __half ratio(float own, float largest) const {
    // Plain FP8 has one scale a row. It is no power of two, so a division might not give 1.
    return __float2half_rn((own == largest ? 1.f : __fdividef(own, largest)) * (T::kRatiosShrink ? shrink : 1.f));
  }
};

template <bool Fp4, int Tokens>
struct Tile {
  static constexpr bool kFp4 = Fp4;
  static constexpr int kTokens = Tokens, kChunks = Tokens / kChunk;
  // A narrow tile has the registers to sum a segment in float32.
  static constexpr bool kNarrow = Tokens <= 128;
  // A run of MXFP4 fits fp16 as it is, which saves a multiplication for every element.
  static constexpr bool kRatiosShrink = Fp4 && !kNarrow;
  // MXFP4 blocks that are decoded while the run before theirs ends. They take the last registers that there are.
  static constexpr int kAhead = Fp4 && Tokens == 256 ? 2 : 0;
  static constexpr int kWeightBytes = Fp4 ? 4224 : 8192, kTokenBytes = Tokens * kTileK;
  static constexpr int kStageBytes = kGroups * kWeightBytes + kTokenBytes;
  static constexpr int kOutSlots = kChunks < 4 || Fp4 ? 2 : 4;
  static constexpr int kStages = (224 * 1024 - kGroups * kOutSlots * kChunkBytes) / kStageBytes;
  using State = cutlass::PipelineState<kStages>;

  // Moves registers from the last warpgroup to the consumers, which would otherwise have 168.
  template <bool Consumer>
  static CUTLASS_DEVICE void share_registers() {
    constexpr int kGiven = kAhead ? 240 : 232;
    if constexpr (Tokens > 64 && Consumer) cutlass::arch::warpgroup_reg_alloc<kGiven>();
    if constexpr (Tokens > 64 && !Consumer) cutlass::arch::warpgroup_reg_dealloc<3 * 168 - kGroups * kGiven>();
  }

  // What the scale warp hands the consumers for each segment. Tokens are in `token_slot` order.
  struct alignas(16) Scales {
    __half ratio[Tokens];
    float largest[Tokens];
    float2 row[kRows];  // scale and bias
    int first_token, first_row;
  };

  struct Storage {
    alignas(1024) uint8_t out[kGroups][kOutSlots][kChunkBytes];
    alignas(1024) uint8_t x[kStages][kTokenBytes];
    alignas(1024) uint8_t weight[kStages][kGroups][kWeightBytes];
    Scales scales;
    TransactionBarrier full[kStages], summed;
    Barrier empty[kStages], scales_full, scales_empty, drained;
  };
};

// Orders a chunk's tokens so that the eight of one thread's accumulators are adjacent.
CUTLASS_DEVICE int token_slot(int token) { return (token & ~30) | (token & 6) << 2 | (token & 24) >> 2; }

// The grid sweeps all weight rows for a band of token tiles at a time, so that the band stays in L2.
struct BandOrder {
  int band, width, inside;  // the band's first token tile, its number of them, and the index within it

  CUTLASS_DEVICE BandOrder(int index, int token_tiles, int row_groups, int widest)
      : band(index / (widest * row_groups) * widest),
        width(min(widest, token_tiles - band)),
        inside(index - band * row_groups) {}

  CUTLASS_DEVICE int in_band() const { return inside % width; }
  CUTLASS_DEVICE int row_group() const { return inside / width; }
};

// This block's place in its cluster, and its part of K in tiles.
struct Place {
  int rank, member, part, begin, end;

  CUTLASS_DEVICE explicit Place(const Params& p) : rank(cute::block_rank_in_cluster()) {
    member = rank & (p.args.pair - 1);
    part = rank >> (p.args.pair - 1);
    begin = p.stages / kRun * part / p.args.split * kRun;
    end = p.stages / kRun * (part + 1) / p.args.split * kRun;
  }

  CUTLASS_DEVICE int segment_end(int k_tile) const { return min(end, (k_tile | (kSegment / kTileK - 1)) + 1); }
};

// The shuffle keeps the address in a register. Otherwise ptxas reads a slow special register inside the main loop.
template <class Storage>
CUTLASS_DEVICE Storage& storage_at(char* shared) {
  return *static_cast<Storage*>(__cvta_shared_to_generic(__shfl_sync(~0u, cute::cast_smem_ptr_to_uint(shared), 0)));
}

template <class Barrier>
CUTLASS_DEVICE uint64_t* raw(Barrier& barrier) {
  return reinterpret_cast<uint64_t*>(&barrier);
}

}  // namespace mx
