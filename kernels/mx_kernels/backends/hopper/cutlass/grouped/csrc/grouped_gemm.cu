// The grouped GEMM for sm_90, and its C interface. It has the dense kernel's stages, main loop and running total, and
// takes its tiles from a table on the device. One library holds one variant, chosen by MX_FP4 and MX_TOKENS.

// Without this, CuTe makes a width of 160 or 224 tokens from instructions of 32.
#define CUTE_SM90_EXTENDED_MMA_SHAPES_ENABLED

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
  template <int Width>
  using Sums = Epilogue<typename T::template Part<Width>>;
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

    if (warp < kConsumerWarps) {
      T::template share_registers<true>();
      consume(p, s, warp / 4, threadIdx.x % 128);
    } else {
      T::template share_registers<false>();
      if (warp > kConsumerWarps) {
        prepare_scales<T>(p, s, warp - kConsumerWarps - 1);
      } else if (cute::elect_one_sync()) {
        copy_operands<T>(p, s);
      }
    }
  }

  static CUTLASS_DEVICE void initialize(const Params& p, Storage& s) {
    for (int map = 0; map < T::kChunks; ++map) cute::prefetch_tma_descriptor(&p.x_maps[map]);
    for (Barrier& sent : s.ring.sent) sent.init(1);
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

  // Where a consumer is among the scale slots and its two output buffers.
  struct Position {
    cutlass::PipelineState<kScaleWarps> turn;
    int buffer = 0;
  };

  static CUTLASS_DEVICE void consume(const Params& p, Storage& s, int group, int thread) {
    Mainloop<T> mainloop{s, group, thread, thread % 32 == 0 ? 0 : -1};
    Position position;
#pragma unroll 1
    for (int count = 0;; ++count, ++position.turn) {
      const int size = __shfl_sync(~0u, s.ring.receive(count).size, 0);  // shows the compiler that branches are uniform
      if (size == 0) break;
      compute<Tokens>(p, s, mainloop, size, position);
    }
  }

  // Computes a tile with the narrowest instructions that cover its tokens.
  template <int Width>
  static CUTLASS_DEVICE void compute(const Params& p, Storage& s, Mainloop<T>& mainloop, int size, Position& position) {
    if constexpr (Width > kChunk) {
      if (size <= Width - kChunk) return compute<Width - kChunk>(p, s, mainloop, size, position);
    }
    auto& turn = position.turn;
    const auto sums = [&] { return Sums<Width>{p.dense, s.slots[turn.index()], mainloop.group, mainloop.thread}; };
    typename Sums<Width>::Total total = {};
#pragma unroll 1
    for (int left = p.dense.stages;; ++turn) {
      sums().add_segment(mainloop, min(left, kSegment / kTileK), s.scales_full[turn.index()], turn.phase(), total);
      if ((left -= kSegment / kTileK) <= 0) break;
      s.scales_empty[turn.index()].arrive();
    }
    if (p.args.out_dtype == kBf16) {
      store<__nv_bfloat162, Width>(p, s, sums(), total, position.buffer);
    } else {
      store<__half2, Width>(p, s, sums(), total, position.buffer);
    }
    s.scales_empty[turn.index()].arrive();
  }

  // Transposes each chunk through two buffers in turn. Eight threads then store a token's 128 bytes in its own row.
  template <class Pair, int Width>
  static CUTLASS_DEVICE void store(const Params& p, Storage& s, const Sums<Width>& sums,
                                   const typename Sums<Width>::Total& total, int& buffer) {
    const int group = sums.group, thread = sums.thread;
    const int column = sums.s.scales.first_row + kTileN * group + thread % 8 * 8;
    const float2 rows[] = {sums.row(0), sums.row(1)};
#pragma unroll
    for (int chunk = 0; chunk < Width / kChunk; ++chunk) {
      uint8_t* staged = s.out[group][buffer];
      sums.template stage_chunk<Pair>(total, chunk, rows, staged);
      cutlass::arch::NamedBarrier::sync(128, group);
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const int token = 16 * half + thread / 8, row = sums.s.destination[chunk * kChunk + token];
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
  for (int map = 0; map < Kernel::T::kChunks; ++map) {
    if (!describe(p.x_maps[map], args->x, 1, args->k, args->rows, args->k, (map + 1) * kChunk)) {
      return "the driver refused a tensor map";
    }
  }
  p.args = *args;
  p.padded_n = cute::round_up(args->n, kTileN);
  p.dense.args.weight = args->weight;
  p.dense.row_tiles = args->experts * (p.padded_n / kTileN);
  p.dense.row_groups = cute::ceil_div(args->n, kRows);
  p.dense.set_depth(args->k, MX_FP4);
  const Launch<Kernel> launch(1, args->blocks, stream);
  return message(cudaLaunchKernelEx(&launch.config, cutlass::device_kernel<Kernel>, p));
}
