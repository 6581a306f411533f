// The high-M GEMM for sm_90: a persistent, warp-specialised CUTLASS kernel, and its C interface.
// One library holds one variant, chosen by MX_FP4 and MX_TOKENS.
#include <cutlass/device_kernel.h>

#include "sm90_epilogue.cuh"
#include "sm90_launch.cuh"
#include "sm90_mainloop.cuh"
#include "sm90_producer.cuh"

namespace mx {

template <bool Fp4, int Tokens>
struct HighMGemm {
  using T = Tile<Fp4, Tokens>;
  using Params = mx::Params;
  using Storage = typename T::Storage;
  static constexpr int MaxThreadsPerBlock = 128 * (kGroups + 1), MinBlocksPerMultiprocessor = 1;
  static_assert(sizeof(Storage) <= 227 * 1024);

  CUTLASS_DEVICE void operator()(const Params& p, char* shared) const {
    Storage& s = storage_at<Storage>(shared);
    const int warp = cutlass::canonical_warp_idx_sync();
    if (warp == kConsumerWarps && cute::elect_one_sync()) initialize(p, s);
    __syncthreads();
    if (p.args.pair * p.args.split > 1) {
      cute::cluster_arrive_relaxed();
      cute::cluster_wait();
    }
    cutlass::arch::launch_dependent_grids();

    if (warp < kConsumerWarps) {
      T::template share_registers<true>();
      consume(p, s, warp / 4, threadIdx.x % 128);
    } else {
      T::template share_registers<false>();
      if (warp > kConsumerWarps) {
        prepare_scales<T>(p, s, threadIdx.x - 32 * (kConsumerWarps + 1));
      } else if (cute::elect_one_sync()) {
        copy_operands<T>(p, s);
      }
    }
  }

  static CUTLASS_DEVICE void initialize(const Params& p, Storage& s) {
    cute::prefetch_tma_descriptor(&p.x_map);
    cute::prefetch_tma_descriptor(&p.out_map);
    for (int stage = 0; stage < T::kStages; ++stage) {
      s.full[stage].init(1);
      s.empty[stage].init(kConsumerWarps * p.args.pair);
    }
    s.scales_full.init(kScaleThreads);
    s.scales_empty.init(128 * kGroups);
    if (const int split = p.args.split; split > 1) {
      s.drained.init(kConsumerWarps * split);
      s.summed.init(1);
      s.summed.arrive_and_expect_tx(__popc(Epilogue<T>::owned_chunks(Place(p).part, split)) * split * kGroups *
                                    kChunkBytes);
    }
    cutlass::arch::fence_barrier_init();
  }

  static CUTLASS_DEVICE void consume(const Params& p, Storage& s, int group, int thread) {
    const Place place(p);
    const int lane = thread % 32;
    Mainloop<T> mainloop{s, group, thread, lane < p.args.pair ? place.rank - place.member + lane : -1};
    const Epilogue<T> epilogue{p, s, group, thread};
    int phase = 0, slot = 0;
    for_each_tile(p, [&](int) {
      typename Epilogue<T>::Total total = {};
#pragma unroll 1
      for (int k_tile = place.begin;;) {
        const int end = place.segment_end(k_tile);
        epilogue.add_segment(mainloop, end - k_tile, s.scales_full, phase, total);
        phase ^= 1;
        if ((k_tile = end) == place.end) break;
        s.scales_empty.arrive();
      }
      uint32_t owned = ~0u;
      if (p.args.split > 1) {
        owned = Epilogue<T>::owned_chunks(place.part, p.args.split);
        epilogue.add_parts(total, place, owned);
      }
      if (p.args.out_dtype == kBf16) {
        epilogue.template store<__nv_bfloat162>(total, owned, slot);
      } else {
        epilogue.template store<__half2>(total, owned, slot);
      }
      s.scales_empty.arrive();
    });
    if (thread == 0) cute::tma_store_wait<0>();
  }
};

using Kernel = HighMGemm<MX_FP4, MX_TOKENS>;

}  // namespace mx

// Both functions return null, or what went wrong.

// Loads the kernel on the current device, and counts the clusters of each size from 1 to 8 that run at once there.
extern "C" __attribute__((visibility("default"))) const char* mx_load(int* capacities) {
  using namespace mx;
  const auto kernel = cutlass::device_kernel<Kernel>;
  cudaError_t status =
      cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, sizeof(Kernel::Storage));
  for (int size = 1; size <= 8 && status == cudaSuccess; ++size) {
    Launch<Kernel> launch(size, 1, nullptr);
    launch.config.numAttrs = 1;
    status = cudaOccupancyMaxActiveClusters(&capacities[size - 1], kernel, &launch.config);
  }
  return message(status);
}

extern "C" __attribute__((visibility("default"))) const char* mx_gemm(const mx::Arguments* args, cudaStream_t stream) {
  using namespace mx;
  Params p;
  if (!describe(p.x_map, args->x, 1, args->k, args->m, args->k, MX_TOKENS / args->pair) ||
      !describe(p.out_map, args->out, 2, args->n, args->m, args->out_stride, kChunk)) {
    return "the driver refused a tensor map";
  }
  p.args = *args;
  p.row_tiles = cute::ceil_div(args->n, kTileN);
  p.token_tiles = cute::ceil_div(args->m, MX_TOKENS);
  p.row_groups = cute::ceil_div(args->n, kRows * args->pair);
  p.set_depth(args->k, MX_FP4);
  using Hint = cute::TMA::CacheHintSm90;
  p.weight_hint = uint64_t(p.token_tiles == 1 ? Hint::EVICT_FIRST : Hint::EVICT_NORMAL);
  const Launch<Kernel> launch(args->pair * args->split, args->clusters, stream);
  return message(cudaLaunchKernelEx(&launch.config, cutlass::device_kernel<Kernel>, p));
}
