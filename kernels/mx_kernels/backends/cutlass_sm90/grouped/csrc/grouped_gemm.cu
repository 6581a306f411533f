// The grouped GEMM for sm_90, and its C interface. It has the dense kernel's stages, main loop and running total, and
// takes its tiles from a table on the device. One library holds one variant, chosen by MX_FP4 and MX_TOKENS.
#include <cmath>

#include <cutlass/arch/reg_reconfig.h>
#include <cutlass/device_kernel.h>
#include <cutlass/cuda_host_adapter.hpp>

#include "grouped_producer.cuh"
#include "sm90_epilogue.cuh"
#include "sm90_mainloop.cuh"

namespace mx::grouped {

template <bool Fp4, int Tokens>
struct GroupedGemm {
  using T = Tile<Fp4, Tokens>;
  using Params = grouped::Params;
  using Storage = typename T::Storage;
  struct OneSlot : T {
    using Storage = typename T::Slot;
  };
  using Sums = Epilogue<OneSlot>;
  static constexpr int MaxThreadsPerBlock = 128 * (kGroups + 1), MinBlocksPerMultiprocessor = 1;
  static_assert(sizeof(Storage) <= 227 * 1024);

  CUTLASS_DEVICE void operator()(const Params& p, char* shared) const {
    Storage& s = storage_at<Storage>(shared);
    const int warp = cutlass::canonical_warp_idx_sync();
    if (warp == kConsumerWarps && cute::elect_one_sync()) initialize(p, s);
    __syncthreads();
    // Gate_up lets no later kernel start until the table is written. So down may read it before its own wait.
    if (!p.args.down) cutlass::arch::wait_on_dependent_grids();
    cutlass::arch::launch_dependent_grids();
    const WorkList<T> list(p);

    if (warp < kConsumerWarps) {
      if constexpr (Tokens > 128) cutlass::arch::warpgroup_reg_alloc<232>();
      consume(p, s, list.size(), warp / 4, threadIdx.x % 128);
    } else {
      if constexpr (Tokens > 128) cutlass::arch::warpgroup_reg_dealloc<40>();
      if (warp > kConsumerWarps) {
        prepare_scales<T>(p, s, list, warp - kConsumerWarps - 1);
      } else if (blockIdx.x < list.size() && cute::elect_one_sync()) {
        copy_operands<T>(p, s, list);
      }
    }
  }

  static CUTLASS_DEVICE void initialize(const Params& p, Storage& s) {
    cute::prefetch_tma_descriptor(&p.dense.x_map);
    for (int stage = 0; stage < T::kStages; ++stage) {
      s.full[stage].init(1);
      s.empty[stage].init(kConsumerWarps);
    }
    for (int slot = 0; slot < kScaleWarps; ++slot) {
      s.scales_full[slot].init(32);
      s.scales_empty[slot].init(128 * kGroups);
    }
    cutlass::arch::fence_barrier_init();
  }

  static CUTLASS_DEVICE void consume(const Params& p, Storage& s, int tiles, int group, int thread) {
    Mainloop<T> mainloop{s, group, thread, thread % 32 == 0 ? 0 : -1};
    cutlass::PipelineState<kScaleWarps> turn;
    int buffer = 0;
    auto acc = Mainloop<T>::make_accumulator();
#pragma unroll 1
    for (int index = blockIdx.x; index < tiles; index += gridDim.x, ++turn) {
      __half2 total[Sums::kPairs] = {};
#pragma unroll 1
      for (int left = p.dense.k_tiles;; ++turn) {
        mainloop.multiply(acc, min(left, kSegment / kTileK));
        s.scales_full[turn.index()].wait(turn.phase());
        Sums{p.dense, s.slots[turn.index()], group, thread}.add_total(acc, total);
        if ((left -= kSegment / kTileK) <= 0) break;
        s.scales_empty[turn.index()].arrive();
#pragma unroll
        for (int pair = 0; pair < Sums::kPairs; ++pair)
          total[pair] = __floats2half2_rn(acc(2 * pair), acc(2 * pair + 1));
      }
      if (p.args.out_dtype == kBf16) {
        store<__nv_bfloat162>(p, s, s.slots[turn.index()], acc, group, thread, buffer);
      } else {
        store<__half2>(p, s, s.slots[turn.index()], acc, group, thread, buffer);
      }
      s.scales_empty[turn.index()].arrive();
    }
  }

  // Transposes each chunk through two buffers in turn. Eight threads then store a token's 128 bytes in its own row.
  template <class Pair, class Accumulator>
  static CUTLASS_DEVICE void store(const Params& p, Storage& s, const typename T::Slot& slot, Accumulator& acc,
                                   int group, int thread, int& buffer) {
    const int warp = thread / 32, lane = thread % 32, size = slot.size;
    const int column = slot.scales.first_row + kTileN * group + thread % 8 * 8;
    float rows[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      rows[half] = slot.scales.row[kTileN * group + 16 * warp + 8 * half + lane / 4].x * p.dense.grow;
    }
    const int offset = (lane / 16 * 8 + lane % 8) * 128 + ((2 * warp + lane / 8 % 2) ^ lane % 8) * 16;
#pragma unroll
    for (int chunk = 0; chunk < T::kChunks; ++chunk) {
      if (chunk * kChunk >= size) break;
      uint8_t* staged = s.out[group][buffer];
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const float4 largest = reinterpret_cast<const float4*>(slot.scales.largest)[8 * chunk + lane % 4 * 2 + half];
        const int pair = chunk * Sums::kChunkPairs + 4 * half;
#pragma unroll
        for (int index = 0; index < 8; ++index) {
          float& value = acc(2 * pair + index);
          value = value * rows[index / 2 % 2] * (&largest.x)[index / 4 * 2 + index % 2];
        }
        cute::SM90_U16x8_STSM_T::copy(Sums::template pack<Pair>(acc, pair), Sums::template pack<Pair>(acc, pair + 1),
                                      Sums::template pack<Pair>(acc, pair + 2),
                                      Sums::template pack<Pair>(acc, pair + 3),
                                      *reinterpret_cast<cute::uint128_t*>(staged + 2048 * half + offset));
      }
      cutlass::arch::NamedBarrier::sync(128, group);
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const int token = 16 * half + thread / 8, row = slot.destination[chunk * kChunk + token];
        const uint4 values = reinterpret_cast<const uint4*>(staged)[8 * token + (thread % 8 ^ token % 8)];
        uint16_t* out = static_cast<uint16_t*>(p.args.out) + int64_t(row) * p.args.n + column;
        if (row >= 0 && column < p.args.n) *reinterpret_cast<uint4*>(out) = values;
      }
      buffer ^= 1;
    }
  }
};

using Kernel = GroupedGemm<MX_FP4, MX_TOKENS>;

static const char* message(cudaError_t status) { return status == cudaSuccess ? nullptr : cudaGetErrorString(status); }

}  // namespace mx::grouped

// Both functions return null, or what went wrong.

// Loads the kernel on the current device.
extern "C" __attribute__((visibility("default"))) const char* mx_load() {
  using namespace mx::grouped;
  return message(cudaFuncSetAttribute(cutlass::device_kernel<Kernel>, cudaFuncAttributeMaxDynamicSharedMemorySize,
                                      sizeof(Kernel::Storage)));
}

extern "C" __attribute__((visibility("default"))) const char* mx_grouped_gemm(const mx::grouped::Arguments* args,
                                                                              cudaStream_t stream) {
  using namespace mx;
  using grouped::Kernel;
  grouped::Params p{};
  const cuuint64_t shape[] = {cuuint64_t(args->k), cuuint64_t(args->rows)}, strides[] = {cuuint64_t(args->k)};
  const cuuint32_t box[] = {kTileK, MX_TOKENS}, steps[] = {1, 1};
  if (CUTLASS_CUDA_DRIVER_WRAPPER_CALL(cuTensorMapEncodeTiled)(
          &p.dense.x_map, CU_TENSOR_MAP_DATA_TYPE_UINT8, 2, const_cast<void*>(args->x), shape, strides, box, steps,
          CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B, CU_TENSOR_MAP_L2_PROMOTION_L2_256B,
          CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE) != CUDA_SUCCESS) {
    return "the driver refused a tensor map";
  }
  p.args = *args;
  p.padded_n = cute::round_up(args->n, kTileN);
  p.dense.args.weight = args->weight;
  p.dense.row_tiles = args->experts * (p.padded_n / kTileN);
  p.dense.k_tiles = cute::ceil_div(args->k, kTileK);
  p.dense.segments = cute::ceil_div(args->k, kSegment);
  p.dense.row_groups = cute::ceil_div(args->n, kRows);
  p.dense.grow = std::exp2(std::ceil(std::log2(448. * 448. * args->k / 60000.)));
  p.dense.shrink = 1.f / p.dense.grow;
  using Hint = cute::TMA::CacheHintSm90;
  p.dense.weight_hint = uint64_t(args->streaming ? Hint::EVICT_FIRST : Hint::EVICT_NORMAL);
  cudaLaunchAttribute attributes[2];
  attributes[0].id = cudaLaunchAttributeClusterDimension;
  attributes[0].val.clusterDim = {1, 1, 1};
  attributes[1].id = cudaLaunchAttributeProgrammaticStreamSerialization;
  attributes[1].val.programmaticStreamSerializationAllowed = 1;
  const cudaLaunchConfig_t config{
      unsigned(args->blocks), Kernel::MaxThreadsPerBlock, sizeof(Kernel::Storage), stream, attributes, 2};
  return grouped::message(cudaLaunchKernelEx(&config, cutlass::device_kernel<Kernel>, p));
}
