// The grouped GEMM for sm_90, and its C interface. It has the dense kernel's stages, main loop and running total, and
// takes its tiles from a table on the device. One library holds one variant, chosen by MX_FP4 and MX_TOKENS.
#include <cutlass/device_kernel.h>

#include "grouped_producer.cuh"
#include "sm90_epilogue.cuh"
#include "sm90_launch.cuh"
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
      T::template share_registers<true>();
      consume(p, s, list.size(), warp / 4, threadIdx.x % 128);
    } else {
      T::template share_registers<false>();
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
#pragma unroll 1
    for (int index = blockIdx.x; index < tiles; index += gridDim.x, ++turn) {
      typename Sums::Total total = {};
#pragma unroll 1
      for (int left = p.dense.stages;; ++turn) {
        const Sums sums{p.dense, s.slots[turn.index()], group, thread};
        sums.add_segment(mainloop, min(left, kSegment / kTileK), s.scales_full[turn.index()], turn.phase(), total);
        if ((left -= kSegment / kTileK) <= 0) break;
        s.scales_empty[turn.index()].arrive();
      }
      if (p.args.out_dtype == kBf16) {
        store<__nv_bfloat162>(p, s, s.slots[turn.index()], total, group, thread, buffer);
      } else {
        store<__half2>(p, s, s.slots[turn.index()], total, group, thread, buffer);
      }
      s.scales_empty[turn.index()].arrive();
    }
  }

  // Transposes each chunk through two buffers in turn. Eight threads then store a token's 128 bytes in its own row.
  template <class Pair>
  static CUTLASS_DEVICE void store(const Params& p, Storage& s, typename T::Slot& slot,
                                   const typename Sums::Total& total, int group, int thread, int& buffer) {
    const Sums sums{p.dense, slot, group, thread};
    const int size = slot.size, column = slot.scales.first_row + kTileN * group + thread % 8 * 8;
    const float2 rows[] = {sums.row(0), sums.row(1)};
#pragma unroll
    for (int chunk = 0; chunk < T::kChunks; ++chunk) {
      if (chunk * kChunk >= size) break;
      uint8_t* staged = s.out[group][buffer];
      sums.template stage_chunk<Pair>(total, chunk, rows, staged);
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

}  // namespace mx::grouped

// Both functions return null, or what went wrong.

// Loads the kernel on the current device.
extern "C" __attribute__((visibility("default"))) const char* mx_load() {
  using namespace mx::grouped;
  return mx::message(cudaFuncSetAttribute(cutlass::device_kernel<Kernel>, cudaFuncAttributeMaxDynamicSharedMemorySize,
                                          sizeof(Kernel::Storage)));
}

extern "C" __attribute__((visibility("default"))) const char* mx_grouped_gemm(const mx::grouped::Arguments* args,
                                                                              cudaStream_t stream) {
  using namespace mx;
  using grouped::Kernel;
  grouped::Params p{};
  if (!describe(p.dense.x_map, args->x, 1, args->k, args->rows, args->k, MX_TOKENS)) {
    return "the driver refused a tensor map";
  }
  p.args = *args;
  p.padded_n = cute::round_up(args->n, kTileN);
  p.dense.args.weight = args->weight;
  p.dense.row_tiles = args->experts * (p.padded_n / kTileN);
  p.dense.row_groups = cute::ceil_div(args->n, kRows);
  p.dense.set_depth(args->k, MX_FP4);
  using Hint = cute::TMA::CacheHintSm90;
  p.dense.weight_hint = uint64_t(args->streaming ? Hint::EVICT_FIRST : Hint::EVICT_NORMAL);
  const Launch<Kernel> launch(1, args->blocks, stream);
  return message(cudaLaunchKernelEx(&launch.config, cutlass::device_kernel<Kernel>, p));
}
