// What every part of the kernel shares: its arguments, the tile that a block works on, and a few helpers.
#pragma once

#include <cmath>

#include <cuda.h>
#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cutlass/arch/barrier.h>
#include <cutlass/arch/grid_dependency_control.h>
#include <cutlass/arch/reg_reconfig.h>
#include <cutlass/fast_math.h>
#include <cute/tensor.hpp>
#include <cutlass/pipeline/sm90_pipeline.hpp>

namespace mx {

MX_LAYOUT  // the constants and `Arguments` of hopper/layout.py

    using Element = cutlass::float_e4m3_t;
using Barrier = cutlass::arch::ClusterBarrier;
using TransactionBarrier = cutlass::arch::ClusterTransactionBarrier;
using Hint = cute::TMA::CacheHintSm90;

constexpr int kChunkBytes = kChunk * kTileN * 2;  // of one warpgroup's total, and of a buffer for its output
constexpr int kChunkPairs = kChunk / 4;           // of sums, in one thread
constexpr int kSegmentTiles = kSegment / kTileK;
constexpr int kScaleThreads = 96;

// A block has two consumer warpgroups, each with its own weight tile, and a third that feeds them.
constexpr int kGroups = kRows / kTileN, kConsumerWarps = 4 * kGroups;

// The arguments, and what follows from them.
struct Sizes : Arguments {
  int row_tiles, k_tiles, segments, token_tiles, row_groups;
  int whole, tiles;    // of a dense output. Those from `whole` on are halves
  int tail;            // stages before a tile's end at which the next is found
  unsigned per_split;  // 2^31 / split, rounded up, since a division would leave the uniform registers
  cutlass::FastDivmod band_tiles;
  float shrink, grow;  // powers of two: into units where any sum fits fp16, and out to those of the row scales
};

// A tile of the output: `size` tokens from row `first` of x, and a block's rows of one weight from `first_row`.
struct Work {
  int expert, first, size, first_row;  // `size` is 0 once none are left
  bool sole;                           // no other tile reads these weights
};

// Passes a block's tiles from the thread that finds them to the other warps. The stages keep that thread within a lap.
template <int Size>
struct WorkRing {
  Work works[Size];
  Barrier sent[Size];

  CUTLASS_DEVICE void send(unsigned count, const Work& work) {
    works[count % Size] = work;
    sent[count % Size].arrive();
  }

  CUTLASS_DEVICE const Work& receive(unsigned count) const {
    sent[count % Size].wait(count / Size % 2);
    return works[count % Size];
  }
};

// A block's place in its cluster, and its part of K in tiles.
struct Place {
  int pair, rank, member, part, begin, end;
};

// The grid sweeps all weight rows for a band of token tiles at a time, so that the band stays in L2.
struct BandOrder {
  int token_tile, row_group;

  CUTLASS_DEVICE BandOrder(const Sizes& p, int index, int token_tiles) {
    token_tile = p.band_tiles.divmod(row_group, index) * p.band;
    const unsigned width = min(p.band, token_tiles - token_tile);
    if (width > 1) token_tile += row_group % width, row_group /= width;
  }
};

// The row of the checkpoint that a row of the tiles holds, counting the gate's first.
CUTLASS_DEVICE int unpaired(const Sizes& p, unsigned row) {
  const unsigned group = row / kPairedRows;
  return p.paired ? group / 2 * kPairedRows + row % kPairedRows + group % 2 * (p.n >> 1) : row;
}

// Orders a chunk's tokens so that the eight of one thread's accumulators are adjacent.
CUTLASS_DEVICE int token_slot(int token) { return (token & ~30) | (token & 6) << 2 | (token & 24) >> 2; }

// Stops the compiler from computing ahead of a loop what follows from a number. There are no registers to keep it in.
CUTLASS_DEVICE unsigned afresh(unsigned number) {
  asm volatile("" : "+r"(number));
  return number;
}

template <class Barrier>
CUTLASS_DEVICE uint64_t* raw(Barrier& barrier) {
  return reinterpret_cast<uint64_t*>(&barrier);
}

template <class Pair>
CUTLASS_DEVICE uint32_t bits(Pair pair) {
  return reinterpret_cast<uint32_t&>(pair);
}

// Two numbers rounded to the output's type, and back.
template <class Pair>
CUTLASS_DEVICE uint32_t narrowed(float2 values) {
  return std::is_same_v<Pair, __half2> ? bits(__float22half2_rn(values)) : bits(__float22bfloat162_rn(values));
}

template <class Pair>
CUTLASS_DEVICE float2 widened(uint32_t word) {
  if constexpr (std::is_same_v<Pair, __half2>) return __half22float2(reinterpret_cast<__half2&>(word));
  return {__uint_as_float(word << 16), __uint_as_float(word & 0xFFFF0000u)};
}

// Stores four 8 x 8 matrices. Each lane gives the place of one token's eight rows.
CUTLASS_DEVICE void store_transposed(const uint32_t (&words)[4], uint4* place) {
  cute::SM90_U16x8_STSM_T::copy(words[0], words[1], words[2], words[3], *reinterpret_cast<cute::uint128_t*>(place));
}

template <int Width>
using MmaShape = cute::Shape<cute::Int<kTileN>, cute::Int<Width>, cute::Int<kTileK>>;

template <int Rows, int Slots>
CUTLASS_DEVICE auto swizzled(void* data) {
  using namespace cute;
  return make_tensor(make_smem_ptr(static_cast<Element*>(data)),
                     tile_to_shape(GMMA::Layout_K_SW128_Atom<Element>{}, Shape<Int<Rows>, Int<kTileK>, Int<Slots>>{}));
}

// Returns whether the driver took a tensor map. Its elements are of 1, 2 or 4 bytes, and `strides` are in bytes.
template <int Rank>
bool encode(cute::TmaDescriptor& map, const void* data, unsigned element_bytes, const cuuint64_t (&shape)[Rank],
            const cuuint64_t (&strides)[Rank - 1], const cuuint32_t (&box)[Rank], CUtensorMapSwizzle swizzle) {
  const cuuint32_t steps[] = {1, 1, 1};
  const CUtensorMapDataType types[] = {CU_TENSOR_MAP_DATA_TYPE_UINT8, CU_TENSOR_MAP_DATA_TYPE_UINT16,
                                       CU_TENSOR_MAP_DATA_TYPE_UINT32};
  // CUTLASS's wrapper would look this up in the driver at every call.
  static const auto tiled = [] {
    void* function = nullptr;
#if __CUDACC_VER_MAJOR__ > 12
    cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &function, 12000, cudaEnableDefault);
#else
    cudaGetDriverEntryPoint("cuTensorMapEncodeTiled", &function, cudaEnableDefault);
#endif
    return reinterpret_cast<decltype(&cuTensorMapEncodeTiled)>(function);
  }();
  return tiled && tiled(&map, types[element_bytes / 2], Rank, const_cast<void*>(data), shape, strides, box, steps,
                        CU_TENSOR_MAP_INTERLEAVE_NONE, swizzle, CU_TENSOR_MAP_L2_PROMOTION_L2_256B,
                        CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE) == CUDA_SUCCESS;
}

// A tensor map over rows, whose boxes are 64 or 128 bytes wide and swizzled.
inline bool describe(cute::TmaDescriptor& map, const void* data, unsigned element_bytes, uint64_t columns,
                     uint64_t rows, uint64_t stride, unsigned box_columns, unsigned box_rows) {
  const auto swizzle = box_columns * element_bytes == 128 ? CU_TENSOR_MAP_SWIZZLE_128B : CU_TENSOR_MAP_SWIZZLE_64B;
  return encode<2>(map, data, element_bytes, {columns, rows}, {stride * element_bytes}, {box_columns, box_rows},
                   swizzle);
}

}  // namespace mx
