// The warps that feed the grouped GEMM's consumers: one copies operands, and three take turns to prepare scales.
#pragma once

#include "grouped_storage.cuh"
#include "sm90_producer.cuh"

namespace mx::grouped {

// Run by one thread, in a block that has work. The down GEMM's first weights do not wait for the preceding kernel.
template <class T>
CUTLASS_DEVICE void copy_operands(const Params& p, typename T::Storage& s, const WorkList<T>& list) {
  const auto first_row = [&](const Work& work) { return work.expert * p.padded_n + work.first_row; };
  Work next = list[blockIdx.x];
  int early = min(T::kStages, p.dense.stages) * p.args.down;
#pragma unroll 1
  for (int stage = 0; stage < early; ++stage) load_weights<T>(p.dense, s, stage, first_row(next), stage);
  cutlass::arch::wait_on_dependent_grids();

  typename T::State state(0, 1, 0);
  const auto hint = uint64_t(cute::TMA::CacheHintSm90::EVICT_NORMAL);
#pragma unroll 1
  for (int index = blockIdx.x; index < list.size(); index += gridDim.x) {
    const Work work = next;
    next = list[min(index + int(gridDim.x), list.size() - 1)];
#pragma unroll 1
    for (int k_tile = 0; k_tile < p.dense.stages; ++k_tile, ++state) {
      const int stage = state.index();
      if (early > 0) {
        --early;
      } else {
        s.empty[stage].wait(state.phase());
        load_weights<T>(p.dense, s, stage, first_row(work), k_tile);
      }
      // The box may run on into other experts' rows. Each token has its own accumulators, and theirs are not stored.
      cute::SM90_TMA_LOAD_2D::copy(&p.dense.x_map, raw(s.full[stage]), hint, s.x[stage], k_tile * kTileK, work.first);
    }
  }
}

// Each warp fills its own slot for every third segment, since a short K leaves one no time to reach global memory.
template <class T>
CUTLASS_DEVICE void prepare_scales(const Params& p, typename T::Storage& s, const WorkList<T>& list, int warp) {
  const int lane = threadIdx.x % 32, segments = p.dense.segments;
  auto& slot = s.slots[warp];
  cutlass::arch::wait_on_dependent_grids();
#pragma unroll 1
  for (int item = warp, phase = 1;; item += kScaleWarps, phase ^= 1) {
    const int index = blockIdx.x + item / segments * gridDim.x, segment = item % segments;
    if (index >= list.size()) break;
    const Work work = list[index];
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
    if (lane == 0) slot.scales.first_row = work.first_row, slot.size = work.size;
    s.scales_full[warp].arrive();
  }
}

}  // namespace mx::grouped
