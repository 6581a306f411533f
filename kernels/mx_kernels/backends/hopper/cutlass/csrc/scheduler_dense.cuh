// One weight's tiles, dealt out in a fixed order. A cluster's blocks may share their tokens, or a tile's K.
#pragma once

#include "total.cuh"

namespace mx {

struct DenseOrder {
  static constexpr bool kRagged = false;
  static constexpr int scale_teams(int) { return 1; }

  // The next width of instruction under `width`, or 0. The widest tile has a half.
  static constexpr CUTLASS_HOST_DEVICE int narrower(int, int width) { return width == 256 ? 128 : 0; }

  // A tile's tokens are copied in the box of the narrowest instruction that covers them.
  static constexpr int maps(int tokens) { return 1 + (narrower(tokens, tokens) > 0); }
  static CUTLASS_DEVICE int map(int tokens, int size) { return tokens == 256 && size <= 128; }
  static CUTLASS_HOST_DEVICE int box(int tokens, int map) { return tokens >> map; }

  // A last round that would leave half the blocks idle is cut into halves.
  template <class T>
  static void plan(Sizes& p) {
    const int count = p.token_tiles * p.row_groups, last = count % p.clusters;
    const int cut = T::kMaps > 1 && 2 * last <= p.clusters ? last : 0;
    p.whole = count - cut, p.tiles = count + cut, p.tail = 0;
  }

  struct Shared {
    TransactionBarrier summed;
    Barrier drained;
  };

  static CUTLASS_DEVICE Place place(const Sizes& p) {
    const int rank = cute::block_rank_in_cluster(), part = rank >> (p.pair - 1);
    const auto bound = [&](unsigned part) { return int(__umulhi(((p.k_tiles + 1) & ~1) * part, p.per_split)) * kRun; };
    return {p.pair, rank, rank & (p.pair - 1), part, bound(part), min(bound(part + 1), p.k_tiles)};
  }

  template <class T>
  static CUTLASS_DEVICE void initialize(const Sizes& p, Shared& shared) {
    if (p.split == 1) return;
    shared.drained.init(kConsumerWarps * p.split);
    shared.summed.init(1);
    shared.summed.arrive_and_expect_tx(__popc(owned_chunks<T>(p, place(p))) * p.split * kGroups * kChunkBytes);
  }

  // Run by every thread, before the next kernel may start.
  static CUTLASS_DEVICE void begin(const Sizes& p) {
    if (p.pair * p.split == 1) return;
    cute::cluster_arrive_relaxed();
    cute::cluster_wait();
  }

  static CUTLASS_DEVICE bool starts_early(const Sizes& p) { return p.settled; }

  // The tokens of tile number `count`, or 0. With one width any number will do, and this one stays uniform.
  template <class T>
  static CUTLASS_DEVICE int size(const Sizes& p, const typename T::Ring& ring, int count) {
    if constexpr (T::kMaps > 1) return __shfl_sync(~0u, ring.receive(count).size, 0);
    return int(cute::cluster_id_in_grid().x) + count * p.clusters < p.tiles ? T::kTokens : 0;
  }

  // A block's first tile. `ticket` is the scheduler's own, and is here the index of the latest.
  template <class T>
  static CUTLASS_DEVICE Work first(const Sizes& p, const Shared&, int& ticket) {
    return at<T>(p, ticket = cute::cluster_id_in_grid().x);
  }

  template <class T, class Send>
  static CUTLASS_DEVICE void next(const Sizes& p, const Shared&, int& ticket, Send send) {
    send(at<T>(p, ticket += p.clusters));
  }

  template <class T>
  static CUTLASS_DEVICE Work at(const Sizes& p, int index) {
    if (index >= p.tiles) return {};
    const int past = index - p.whole, cut = T::kMaps > 1 && past >= 0;
    const BandOrder order(p, cut ? p.whole + (past >> 1) : index, p.token_tiles);
    const int first = order.token_tile * T::kTokens + (cut & past) * (T::kTokens / 2);
    const int row_group = order.row_group * p.pair + place(p).member;
    return {0, first, max(0, min(T::kTokens >> cut, p.m - first)), row_group * kRows, p.token_tiles == 1 && !cut};
  }

  // A bit for each chunk that a block finishes: every `split`th one.
  template <class T>
  static CUTLASS_DEVICE uint32_t owned_chunks(const Sizes& p, const Place& place) {
    uint32_t owned = 0;
#pragma unroll 1
    for (int chunk = place.part; chunk < T::kChunks; chunk += p.split) owned |= 1 << chunk;
    return owned;
  }

  // Returns the chunks that this block stores. If K is split, each is first sent to its owner, into the drained
  // pipeline's memory, and owners add the parts in the order of K.
  template <class T>
  static CUTLASS_DEVICE uint32_t complete(const Sizes& p, typename T::Storage& s, int size, Total<T>& total) {
    const uint32_t real = (1u << box(T::kTokens, map(T::kTokens, size)) / kChunk) - 1;
    if (p.split == 1) return real;
    const Place place = DenseOrder::place(p);
    constexpr int kThreads = 128 * kGroups;
    const uint32_t owned = owned_chunks<T>(p, place);
    if (const int lane = total.thread % 32; lane < p.split)
      s.scheduler.drained.arrive(lane * p.pair + place.member, true);
    s.scheduler.drained.wait(0);

    uint4* inbox = reinterpret_cast<uint4*>(s.x) + 128 * total.group + total.thread;
    int owner = 0, first = 0;
#pragma unroll
    for (int chunk = 0; chunk < T::kChunks; ++chunk) {
      const uint32_t rank = owner * p.pair + place.member;
      const uint32_t barrier = cute::set_block_rank(cute::cast_smem_ptr_to_uint(&s.scheduler.summed), rank);
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const uint4* slot = inbox + (2 * (first + place.part) + half) * kThreads;
        const auto word = [&](int index) { return bits(total.in_half(chunk * kChunkPairs + 4 * half + index)); };
        asm volatile("st.async.shared::cluster.mbarrier::complete_tx::bytes.v4.b32 [%0], {%2, %3, %4, %5}, [%1];" ::"r"(
                         cute::set_block_rank(cute::cast_smem_ptr_to_uint(slot), rank)),
                     "r"(barrier), "r"(word(0)), "r"(word(1)), "r"(word(2)), "r"(word(3))
                     : "memory");
      }
      if (++owner == p.split) owner = 0, first += p.split;
    }

    s.scheduler.summed.wait(0);
#pragma unroll
    for (int chunk = 0; chunk < T::kChunks; ++chunk) {
      if (!(owned >> chunk & 1)) continue;
      __half2 pairs[kChunkPairs] = {};
#pragma unroll 1
      for (int sender = 0; sender < p.split; ++sender, inbox += 2 * kThreads) {
        const uint4 received[2] = {inbox[0], inbox[kThreads]};
#pragma unroll
        for (int inside = 0; inside < kChunkPairs; ++inside) {
          pairs[inside] += reinterpret_cast<const __half2*>(received)[inside];
        }
      }
#pragma unroll
      for (int inside = 0; inside < kChunkPairs; ++inside) total.set(chunk * kChunkPairs + inside, pairs[inside]);
    }
    return owned & real;
  }
};

}  // namespace mx
