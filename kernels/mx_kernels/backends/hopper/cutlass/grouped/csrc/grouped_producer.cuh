// The warps that feed the grouped GEMM's consumers: one copies operands, and three take turns to prepare scales.
#pragma once

#include "grouped_storage.cuh"
#include "sm90_producer.cuh"

namespace mx::grouped {

// Run by one thread. The down GEMM's first weights do not wait for the preceding kernel.
template <class T>
CUTLASS_DEVICE void copy_operands(const Params& p, typename T::Storage& s) {
  using Hint = cute::TMA::CacheHintSm90;
  const WorkList list(p.args.table, p.args.down, p.dense.row_groups, p.args.band);
  Work work = list.at<true>(blockIdx.x), next;
  int sent = 0;
  s.ring.send(sent++, work);
  const auto chunks = [&] { return (work.size + kChunk - 1) / kChunk; };
  const auto begin_stage = [&](int stage, int k_tile) {
    const auto hint = uint64_t(p.args.streaming && work.sole ? Hint::EVICT_FIRST : Hint::EVICT_NORMAL);
    load_weights<T>(p.dense, s, stage, work.expert * p.padded_n + work.first_row, k_tile, hint, chunks() * kChunk);
  };
  int early = work.size > 0 && p.args.down ? min(T::kStages, p.dense.stages) : 0;
#pragma unroll 1
  for (int stage = 0; stage < early; ++stage) begin_stage(stage, stage);
  cutlass::arch::wait_on_dependent_grids();

  typename T::State state(0, 1, 0);
  int ticket = int(blockIdx.x) - int(gridDim.x);  // counts from the third round of tiles
#pragma unroll 1
  for (; work.size > 0; work = next) {
#pragma unroll 1
    for (int k_tile = 0; k_tile < p.dense.stages; ++k_tile, ++state) {
      const int stage = state.index();
      if (early > 0) {
        --early;
      } else {
        s.empty[stage].wait(state.phase());
        begin_stage(stage, k_tile);
      }
      // The box may run on into other experts' rows. Each token has its own accumulators, and theirs are not stored.
      cute::SM90_TMA_LOAD_2D::copy(&p.x_maps[chunks() - 1], raw(s.full[stage]), uint64_t(Hint::EVICT_NORMAL),
                                   s.x[stage], k_tile * kTileK, work.first);
      // Late, so that a slow block takes on little, but in time for the scale warps.
      if (k_tile == max(p.dense.stages - 4, 1)) {
        s.ring.send(sent++, next = list.at(2 * gridDim.x + ticket));
        if (next.size > 0) ticket = list.draw();
      }
    }
  }
  for (int warp = 1; warp < kScaleWarps; ++warp) s.ring.send(sent++, work);  // each may look one further for the end
}

// Each warp fills its own slot for every third segment, since a short K leaves one no time to reach global memory.
template <class T>
CUTLASS_DEVICE void prepare_scales(const Params& p, typename T::Storage& s, int warp) {
  const int lane = threadIdx.x % 32, segments = p.dense.segments;
  auto& slot = s.slots[warp];
  cutlass::arch::wait_on_dependent_grids();
#pragma unroll 1
  for (int item = warp, phase = 1;; item += kScaleWarps, phase ^= 1) {
    const Work work = s.ring.receive(item / segments);
    const int segment = item % segments;
    if (work.size == 0) break;
    s.scales_empty[warp].wait(phase);
    float row_scales[kRows / 32];
#pragma unroll
    for (int part = 0; part < kRows / 32; ++part) {
      const int row = min(work.first_row + 32 * part + lane, p.args.n - 1);
      const int scale = p.args.scales == p.args.n ? row : row * p.args.scales >= p.args.n;
      row_scales[part] = p.args.weight_scales[work.expert * p.args.scales + scale];
    }
#pragma unroll 2
    for (int token = lane; token < T::kTokens; token += 32) {
      const int row = work.first + min(token, work.size - 1);
      const float* scales = p.args.x_scales + row * segments;
      const float own = __ldcg(scales + segment), factor = p.args.down ? __ldcg(p.args.factors + row) : 1.f;
      const int destination = p.args.down ? __ldcg(p.args.pairs + row) : row;
      float largest = own;
#pragma unroll 1
      for (int step = 1; step < segments; ++step) largest = fmaxf(largest, __ldcg(scales + step - (step <= segment)));
      slot.scales.ratio[token_slot(token)] = p.dense.ratio<T>(own, largest);
      slot.scales.largest[token_slot(token)] = largest * factor;
      slot.destination[token] = token < work.size ? destination : -1;
    }
#pragma unroll
    for (int part = 0; part < kRows / 32; ++part) slot.scales.row[32 * part + lane] = {row_scales[part], 0.f};
    if (lane == 0) slot.scales.first_row = work.first_row;
    s.scales_full[warp].arrive();
  }
}

}  // namespace mx::grouped
