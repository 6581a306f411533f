// The warpgroup that feeds the consumers: one thread copies operands, and three warps prepare scales.
#pragma once

#include "common.cuh"

namespace mx {

// What the thread that copies operands keeps of a tile. It has few registers.
template <class T>
struct Source {
  static constexpr int kBytes = T::Format::kTileBytes;
  // The tensor cores read FP8 where it lies, so the copy must pair it. A line of the map is eight rows of a tile.
  static constexpr bool kByMap = T::kPairsRows && !T::Format::kInRegisters;
  unsigned tile, second;  // the next, and how far on the second warpgroup's is
  unsigned earlier;       // with factors, which follow each expert's tiles: the tiles of the experts before
  int first, map;         // -1 once no tiles are left
  bool streaming;

  static bool describe(typename T::Params& p) {
    const cuuint64_t half = cuuint64_t(p.row_tiles / 2) * p.k_tiles;
    return encode<3>(p.paired_map, p.weight, 4, {256, 2, 8 * half}, {half * kBytes, 1024}, {256, 2, 8},
                     CU_TENSOR_MAP_SWIZZLE_NONE);
  }

  // Past N the last rows are read again, and nothing is stored.
  CUTLASS_DEVICE Source(const Sizes& p, const Work& work, int k_tile)
      : earlier(T::Format::kHasFactors && T::Scheduler::kRagged ? work.expert * p.row_tiles * p.k_tiles : 0),
        first(work.first),
        map(work.size ? T::Scheduler::map(T::kTokens, work.size) : -1),
        streaming(p.streaming && work.sole) {
    const unsigned count = p.row_tiles >> T::kPairsRows;
    const unsigned row_tile = min(unsigned(work.first_row) / kTileN >> T::kPairsRows, count - 1);
    tile = (work.expert * count + row_tile) * p.k_tiles + k_tile;
    second = T::kPairsRows ? count * p.k_tiles : row_tile + 1 < count ? p.k_tiles : 0;
  }

  CUTLASS_DEVICE int tokens() const { return T::kMaps > 1 ? T::Scheduler::box(T::kTokens, map) : T::kTokens; }

  // Begins to fill a stage, which the caller completes with the activation.
  CUTLASS_DEVICE void load_weights(const typename T::Params& p, typename T::Storage& s, int stage) {
    const auto hint = uint64_t(streaming ? Hint::EVICT_FIRST : Hint::EVICT_NORMAL);
    const auto copy = [&](void* target, uint64_t offset, int bytes) {
      asm volatile(
          "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint [%0], [%1], %2, [%3], "
          "%4;" ::"r"(cute::cast_smem_ptr_to_uint(target)),
          "l"(p.weight + offset), "r"(bytes), "r"(cute::cast_smem_ptr_to_uint(&s.full[stage])), "l"(hint)
          : "memory");
    };
    s.full[stage].arrive_and_expect_tx(kGroups * kBytes + 4 * T::kFactors + tokens() * kTileK);
    if constexpr (kByMap) {
      cute::SM90_TMA_LOAD_3D::copy(&p.paired_map, raw(s.full[stage]), hint, s.weight[stage], 0, 0, 8 * tile);
    }
#pragma unroll
    for (int group = 0; group < kGroups; ++group) {
      const uint64_t own = tile + group * second;
      if constexpr (!kByMap) copy(s.weight[stage][group], own * kBytes + uint64_t(earlier) * kFactorBytes, kBytes);
      if constexpr (T::Format::kHasFactors) {
        const uint64_t through = earlier + p.row_tiles * p.k_tiles;
        copy(s.factors[stage] + group * kFactorBytes / 4, through * kBytes + own * kFactorBytes, kFactorBytes);
      }
    }
  }

  CUTLASS_DEVICE void advance() { ++tile; }
};

// Run by one thread. Weights that do not depend on the preceding kernel fill the pipeline before it has ended.
template <class T>
CUTLASS_DEVICE void copy_operands(const typename T::Params& p, typename T::Storage& s) {
  using Scheduler = typename T::Scheduler;
  const Place place = Scheduler::place(p);
  int ticket;
  s.ring.send(0, Scheduler::template first<T>(p, s.scheduler, ticket));
  Source<T> source(p, s.ring.works[0], place.begin);
  const int early = source.map >= 0 && Scheduler::starts_early(p) ? min(T::kStages, place.end - place.begin) : 0;
#pragma unroll 1
  for (int stage = 0; stage < early; ++stage, source.advance()) source.load_weights(p, s, stage);
  cutlass::arch::wait_on_dependent_grids();

  // A tile is copied in two legs. Between them the next is found: late, so that a slow block takes on little, but in
  // time for the scale threads.
  typename T::State state(0, 1, 0);
  const auto hint = uint64_t(Hint::EVICT_NORMAL);
  unsigned leg = 0;
#pragma unroll 1
  for (;; leg += p.tail > 0 ? 1 : 2) {
    const int middle = place.end - p.tail, begin = leg % 2 ? middle : place.begin, end = leg % 2 ? place.end : middle;
    source = Source<T>(p, s.ring.receive(leg / 2), begin);
    if (source.map < 0) break;
#pragma unroll 1
    for (int k_tile = begin; k_tile < end; ++k_tile, ++state, source.advance()) {
      const int stage = state.index();
      if (leg > 1 || k_tile >= place.begin + T::kStages || !Scheduler::starts_early(p)) {
        s.empty[stage].wait(state.phase());
        source.load_weights(p, s, stage);
      }
      // The box may run on into other experts' rows. Each token has its own accumulators, and theirs are not stored.
      const auto* map = &p.x_maps[T::kMaps > 1 ? source.map : 0];
      if (place.pair == 1) {
        cute::SM90_TMA_LOAD_2D::copy(map, raw(s.full[stage]), hint, s.x[stage], k_tile * kTileK, source.first);
      } else {
        const int offset = place.member * (source.tokens() >> 1);
        cute::SM90_TMA_LOAD_MULTICAST_2D::copy(map, raw(s.full[stage]), 3 << 2 * place.part, hint,
                                               s.x[stage] + offset * kTileK, k_tile * kTileK, source.first + offset);
      }
    }
    if (leg % 2 == 0)
      Scheduler::template next<T>(p, s.scheduler, ticket, [&](const Work& next) { s.ring.send(leg / 2 + 1, next); });
  }
  for (int team = 1; team < T::kTeams; ++team)
    s.ring.send(leg / 2 + team, {});  // each may look one further for the end
  // The other block of a pair signals these barriers, so they must outlive its last release.
#pragma unroll 1
  for (int stage = 0; place.pair > 1 && stage < T::kStages; ++stage, ++state)
    s.empty[state.index()].wait(state.phase());
}

// The scale and the bias of a row of a block's weights.
CUTLASS_DEVICE float2 load_row(const Sizes& p, const Work& work, int offset) {
  const int row = unpaired(p, min(work.first_row + offset, p.n - 1)), at = work.expert * p.n + row;
  const float scale = p.weight_scales[int64_t(work.expert) * p.scale_stride + row];
  switch (p.bias_dtype) {
    case kBfloat16:
      return {scale, __bfloat162float(static_cast<const __nv_bfloat16*>(p.bias)[at])};
    case kFloat16:
      return {scale, __half2float(static_cast<const __half*>(p.bias)[at])};
    case kFloat32:
      return {scale, static_cast<const float*>(p.bias)[at]};
    default:
      return {scale, 0.f};
  }
}

// Teams of threads take turns to fill a slot for each segment. They work ahead, so that the consumers never wait for
// global memory.
template <class T>
CUTLASS_DEVICE void prepare_scales(const Sizes& p, typename T::Storage& s, int thread) {
  constexpr bool kLone = T::kTeams == 1;
  constexpr int kTeam = T::kTeam, kRowShare = cute::ceil_div(kRows, kTeam);
  constexpr int kShare = kLone ? cute::ceil_div(T::kTokens, kTeam) : T::kTokens > 32 && T::kTokens < 256 ? 2 : 1;
  const int team = kLone ? 0 : __shfl_sync(~0u, thread / kTeam, 0);
  if (team >= T::kTeams) return;
  cutlass::PipelineState<T::kSlots / T::kTeams> turn(0, 1, 0);
  cutlass::arch::wait_on_dependent_grids();
#pragma unroll 1
  for (int count = 0, passed = team;; passed += T::kTeams, ++turn) {
    const Place place = T::Scheduler::place(p);
    const int first_segment = place.begin / kSegmentTiles;
    const int segments = (place.end - 1) / kSegmentTiles + 1 - first_segment;
#pragma unroll 1
    for (; passed >= segments; ++count) passed -= segments;
    const int segment = first_segment + passed, index = kLone ? turn.index() : team;
    const Work& work = s.ring.receive(count);
    if (work.size == 0) break;
    const int member = afresh(thread) % (kLone ? 128 : kTeam);
    auto& slot = s.slots[index];
    float2 rows[kRowShare];
    const auto store_rows = [&] {
      s.scales_empty[index].wait(turn.phase());
#pragma unroll
      for (int share = 0, row = member; share < kRowShare; ++share, row += kTeam) {
        if (row < kRows) slot.row[row] = rows[share];
      }
      if (member == 0) slot.first_token = work.first, slot.first_row = work.first_row;
    };
#pragma unroll
    for (int share = 0; share < kRowShare; ++share) rows[share] = load_row(p, work, member + share * kTeam);

    // Where one pass takes all the tokens, their loads join the rows'. Otherwise there are not the registers.
    constexpr bool kOnePass = kShare * kTeam >= T::kTokens;
    if constexpr (!kOnePass) store_rows();
    // A thread's tokens are then adjacent, so that the first pass brings those of the others to L1.
    const int span = kOnePass ? 1 : unsigned(work.size + kShare * kTeam - 1) / (kShare * kTeam) * kShare;
    constexpr int kStep = kOnePass ? kTeam : 1;
#pragma unroll 1
    for (int first = member * span, left = span; left > 0; first += kShare, left -= kShare) {
      const auto row = [&](int share) { return work.first + min(first + share * kStep, work.size - 1); };
      const auto scale = [&](int share, int at) { return __ldca(p.x_scales + int64_t(row(share)) * p.segments + at); };
      float own[kShare], largest[kShare];
      typename T::Output::Token tokens[kShare];
#pragma unroll
      for (int share = 0; share < kShare; ++share) {
        largest[share] = own[share] = scale(share, segment);
        tokens[share] = T::Output::token(p, row(share));
      }
#pragma unroll
      for (int share = 0; share < kShare; ++share) {
        if constexpr (T::kHalfRuns) {
          // Here a ratio is shrunk too, and must not vanish in fp16. So a token makes room for the sum of its scales,
          // and not for so many times the largest. Every slot of a tile must add them in the same order.
          float sum = segment == 0 ? own[share] : scale(share, 0);
#pragma unroll 1
          for (int step = 1; step < p.segments; ++step) sum += scale(share, step);
          largest[share] = __uint_as_float(__float_as_uint(sum) & 0x7F800000);  // `shrink` has a factor 2 to spare
        } else {
#pragma unroll 1
          for (int step = 1; step < p.segments; ++step) {
            largest[share] = fmaxf(largest[share], scale(share, step - (step <= segment)));
          }
        }
      }
      if constexpr (kOnePass) store_rows();
#pragma unroll
      for (int share = 0, token = first; share < kShare; ++share, token += kStep) {
        if (token >= T::kTokens) break;
        float from = own[share], to = largest[share];
        if constexpr (T::kFloatTotal) {
          // A segment counts as no smaller than this, so that the total cannot overflow in its scale. NaN stays NaN.
          const float least = to * 0x1p-40f;
          from = from < least ? least : from;
          if (passed + 1 < segments) to = fmaxf(scale(share, segment + 1), least);
        }
        // Plain FP8 has one scale a row. It is no power of two, so a division might not give 1.
        slot.ratio[token_slot(token)] = (from == to ? 1.f : __fdividef(from, to)) * (T::kHalfRuns ? p.shrink : 1.f);
        slot.largest[token_slot(token)] = tokens[share].store(slot, token, token < work.size, largest[share]);
      }
    }
    s.scales_full[index].arrive();
  }
}

}  // namespace mx
