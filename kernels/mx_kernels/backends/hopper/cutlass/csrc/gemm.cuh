// The high-M GEMM for sm_90: one persistent, warp-specialised kernel for dense layers and for experts.
//
//   Format     how a stage of weights becomes wgmma's operand   format_*.cuh
//   Scheduler  where a block's next tile comes from             scheduler_*.cuh
//   Output     what becomes of the total                        output_*.cuh, values.cuh
#pragma once

#include "config.cuh"
#include "producer.cuh"
#include "total.cuh"

namespace mx {

template <class Format, class Scheduler, class Output, int Tokens, int Blocks = 1>
struct Gemm {
  using T = Config<Format, Scheduler, Output, Tokens, Blocks>;
  using Params = typename T::Params;
  using Storage = typename T::Storage;
  using Turn = cutlass::PipelineState<T::kSlots>;
  static constexpr int MaxThreadsPerBlock = 128 * (kGroups + 1), MinBlocksPerMultiprocessor = Blocks;

  // Returns whether the driver took the tensor maps.
  static bool prepare(const Arguments& args, Params& p) {
    static_cast<Arguments&>(p) = args;
    p.row_tiles = cute::ceil_div(args.n, kTileN);
    p.k_tiles = cute::ceil_div(args.k, kTileK);
    p.segments = cute::ceil_div(args.k, kSegment);
    p.token_tiles = cute::ceil_div(args.m, Tokens);
    p.row_groups = cute::ceil_div(args.n, kRows * args.pair);
    Scheduler::template plan<T>(p);
    p.band_tiles = cutlass::FastDivmod(args.band * p.row_groups);
    p.per_split = (1u << 31) / args.split + 1;
    const int summed = T::kHalfRuns ? std::min(args.k, kSegment) : args.k;  // `prepare_scales` sees to the rest
    const double largest_sum = 448. * Format::kMeanMagnitude * cute::round_up(summed, kRun * kTileK);
    p.shrink = std::exp2(-std::ceil(std::log2(largest_sum / 32000.)));
    p.grow = Format::kUnit / p.shrink;
    for (int index = 0; index < T::kMaps; ++index) {
      const int box = Scheduler::box(Tokens, index) / args.pair;
      if (!describe(p.x_maps[index], args.x, 1, args.k, args.m, args.k, kTileK, box)) return false;
    }
    if (Source<T>::kByMap && !Source<T>::describe(p)) return false;
    return p.output.describe(args);
  }

  CUTLASS_DEVICE void operator()(const Params& p, char* shared) const {
    // The shuffle keeps the address in a register. Otherwise ptxas reads a slow special register in the main loop.
    const uint32_t address = __shfl_sync(~0u, cute::cast_smem_ptr_to_uint(shared), 0);
    Storage& s = *static_cast<Storage*>(__cvta_shared_to_generic(address));
    const int warp = cutlass::canonical_warp_idx_sync();
    if (warp == kConsumerWarps && cute::elect_one_sync()) initialize(p, s);
    __syncthreads();
    Scheduler::begin(p);
    cutlass::arch::launch_dependent_grids();

    if (warp < kConsumerWarps) {
      T::template share_registers<true>();
      consume(p, s, warp, threadIdx.x % 128);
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
    for (const auto& map : p.x_maps) cute::prefetch_tma_descriptor(&map);
    if constexpr (Source<T>::kByMap) cute::prefetch_tma_descriptor(&p.paired_map);
    p.output.prefetch();
    for (Barrier& sent : s.ring.sent) sent.init(1);
    for (int stage = 0; stage < T::kStages; ++stage) {
      s.full[stage].init(1);
      s.empty[stage].init(kConsumerWarps * p.pair);
    }
    for (int slot = 0; slot < T::kSlots; ++slot) {
      s.scales_full[slot].init(T::kTeam);
      s.scales_empty[slot].init(128 * kGroups);
    }
    Scheduler::template initialize<T>(p, s.scheduler);
    cutlass::arch::fence_barrier_init();
  }

  static CUTLASS_DEVICE void consume(const Params& p, Storage& s, int warp, int thread) {
    const Place place = Scheduler::place(p);
    const int group = warp / 4, lane = thread % 32;
    Mainloop<T> mainloop({s, warp, group, thread, lane < place.pair ? place.rank - place.member + lane : -1});
    Turn turn;
    int buffer = 0;
#pragma unroll 1
    for (int count = 0;; ++count, ++turn) {
      const int size = Scheduler::template size<T>(p, s.ring, count);
      if (size == 0) break;
      Total<T> total{{p, group, thread}};
      accumulate<Tokens>(s, place, size, mainloop, turn, total);
      const uint32_t owned = Scheduler::complete(p, s, size, total);
      if (p.out_dtype == kBfloat16) {
        Output::template store<__nv_bfloat162>(p, s, s.slots[turn.index()], total, owned, buffer);
      } else {
        Output::template store<__half2>(p, s, s.slots[turn.index()], total, owned, buffer);
      }
      s.scales_empty[turn.index()].arrive();
    }
    Output::finish(thread);
  }

  // Sums a tile with the narrowest instructions that cover its tokens. The last segment's slot stays in use.
  template <int Width>
  static CUTLASS_DEVICE void accumulate(Storage& s, const Place& place, int size, Mainloop<T>& mainloop, Turn& turn,
                                        Total<T>& total) {
    if constexpr (constexpr int kNarrower = Scheduler::narrower(Tokens, Width); kNarrower > 0) {
      if (size <= kNarrower) return accumulate<kNarrower>(s, place, size, mainloop, turn, total);
    }
#pragma unroll 1
    for (int k_tile = place.begin;; ++turn) {
      const int end = min(place.end, (k_tile | (kSegmentTiles - 1)) + 1), slot = turn.index();
      total.template add_segment<Width>(mainloop, end - k_tile, s.slots[slot], s.scales_full[slot], turn.phase());
      if ((k_tile = end) == place.end) break;
      s.scales_empty[slot].arrive();
    }
  }
};

}  // namespace mx
