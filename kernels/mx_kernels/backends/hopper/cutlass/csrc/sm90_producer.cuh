// The two warps that feed the consumers: one copies operands, the other prepares scales.
#pragma once

#include <cuda_bf16.h>

#include <cutlass/arch/grid_dependency_control.h>

#include "sm90_storage.cuh"

namespace mx {

// A tile of the output.
template <class T>
struct Work {
  int first_token, first_row;

  CUTLASS_DEVICE Work(const Params& p, const Place& place, int index) {
    const BandOrder order(index, p.token_tiles, p.row_groups, 2048 / T::kTokens);
    first_token = (order.band + order.in_band()) * T::kTokens;
    first_row = (order.row_group() * p.args.pair + place.member) * kRows;
  }
};

template <class Body>
CUTLASS_DEVICE void for_each_tile(const Params& p, Body body) {
#pragma unroll 1
  for (int index = cute::cluster_id_in_grid().x; index < p.token_tiles * p.row_groups; index += p.args.clusters) {
    body(index);
  }
}

// Begins to fill a stage, which the caller completes with `tokens` rows of the activation.
template <class T>
CUTLASS_DEVICE void load_weights(const Params& p, typename T::Storage& s, int stage, int first_row, int k_tile,
                                 uint64_t hint, int tokens = T::kTokens) {
  s.full[stage].arrive_and_expect_tx(kGroups * T::kWeightBytes + tokens * kTileK);
#pragma unroll
  for (int group = 0; group < kGroups; ++group) {
    const int64_t row_tile = min(first_row / kTileN + group, p.row_tiles - 1);  // past N, the store is clipped
    asm volatile(
        "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint [%0], [%1], %2, [%3], %4;" ::
            "r"(cute::cast_smem_ptr_to_uint(s.weight[stage][group])),
        "l"(p.args.weight + (row_tile * p.k_tiles + min(k_tile, p.k_tiles - 1)) * T::kWeightBytes),
        "n"(T::kWeightBytes), "r"(cute::cast_smem_ptr_to_uint(&s.full[stage])), "l"(hint)
        : "memory");
  }
}

// Run by one thread. Weights never depend on the preceding kernel, so they fill the pipeline before it has ended.
template <class T>
CUTLASS_DEVICE void copy_operands(const Params& p, typename T::Storage& s) {
  const Place place(p);
  int early = min(T::kStages, place.end - place.begin);
  const int first_row = Work<T>(p, place, cute::cluster_id_in_grid().x).first_row;
#pragma unroll 1
  for (int stage = 0; stage < early; ++stage)
    load_weights<T>(p, s, stage, first_row, place.begin + stage, p.weight_hint);
  cutlass::arch::wait_on_dependent_grids();

  typename T::State state(0, 1, 0);
  const auto hint = uint64_t(cute::TMA::CacheHintSm90::EVICT_NORMAL);
  for_each_tile(p, [&](int index) {
    const Work<T> work(p, place, index);
#pragma unroll 1
    for (int k_tile = place.begin; k_tile < place.end; ++k_tile, ++state) {
      const int stage = state.index();
      if (early > 0) {
        --early;
      } else {
        s.empty[stage].wait(state.phase());
        load_weights<T>(p, s, stage, work.first_row, k_tile, p.weight_hint);
      }
      if (p.args.pair == 1) {
        cute::SM90_TMA_LOAD_2D::copy(&p.x_map, raw(s.full[stage]), hint, s.x[stage], k_tile * kTileK, work.first_token);
      } else {
        const int offset = place.member * (T::kTokens / 2);
        cute::SM90_TMA_LOAD_MULTICAST_2D::copy(&p.x_map, raw(s.full[stage]), 3 << 2 * place.part, hint,
                                               s.x[stage] + offset * kTileK, k_tile * kTileK,
                                               work.first_token + offset);
      }
    }
  });
  // The other block of a pair signals these barriers, so they must outlive its last release.
#pragma unroll 1
  for (int stage = 0; stage < T::kStages; ++stage, ++state) s.empty[state.index()].wait(state.phase());
}

CUTLASS_DEVICE float load_bias(const Arguments& args, int row) {
  switch (args.bias_dtype) {
    case kBf16:
      return __bfloat162float(static_cast<const __nv_bfloat16*>(args.bias)[row]);
    case kFp16:
      return __half2float(static_cast<const __half*>(args.bias)[row]);
    case kFp32:
      return static_cast<const float*>(args.bias)[row];
    default:
      return 0.f;
  }
}

constexpr int kScaleThreads = 96;

// Each thread reads its share of the next scales before it waits, so the consumers never wait for global memory.
template <class T>
CUTLASS_DEVICE void prepare_scales(const Params& p, typename T::Storage& s, int thread) {
  constexpr int kShare = cute::ceil_div(T::kTokens, kScaleThreads);
  const Place place(p);
  cutlass::arch::wait_on_dependent_grids();
  int phase = 1;
  for_each_tile(p, [&](int index) {
    const Work<T> work(p, place, index);
    const auto scale = [&](int share, int segment) {
      const int token = min(work.first_token + thread + share * kScaleThreads, p.args.m - 1);
      return p.args.x_scales[int64_t(token) * p.segments + segment];
    };
    float2 rows[2];
#pragma unroll
    for (int share = 0; share < 2; ++share) {
      const int row = min(work.first_row + thread + share * kScaleThreads, p.args.n - 1);
      rows[share] = {p.args.row_scales[row], load_bias(p.args, row)};
    }
    float largest[kShare] = {}, own[kShare];
#pragma unroll 2
    for (int segment = 0; segment < p.segments; ++segment) {
#pragma unroll
      for (int share = 0; share < kShare; ++share) largest[share] = fmaxf(largest[share], scale(share, segment));
    }
#pragma unroll 1
    for (int k_tile = place.begin; k_tile < place.end; k_tile = place.segment_end(k_tile), phase ^= 1) {
#pragma unroll
      for (int share = 0; share < kShare; ++share) own[share] = scale(share, k_tile * kTileK / kSegment);
      s.scales_empty.wait(phase);
#pragma unroll
      for (int share = 0, token = thread; share < kShare; ++share, token += kScaleThreads) {
        if (token >= T::kTokens) break;
        s.scales.ratio[token_slot(token)] = p.ratio<T>(own[share], largest[share]);
        s.scales.largest[token_slot(token)] = largest[share];
      }
      s.scales.row[thread] = rows[0];
      if (thread + kScaleThreads < kRows) s.scales.row[thread + kScaleThreads] = rows[1];
      if (thread == 0) s.scales.first_token = work.first_token, s.scales.first_row = work.first_row;
      s.scales_full.arrive();
    }
  });
}

}  // namespace mx
