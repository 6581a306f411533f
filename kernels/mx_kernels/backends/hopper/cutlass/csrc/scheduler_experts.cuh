// The tiles of a layer's experts, from the table on the device that `backends/experts.py` describes.
//
// Multiprocessors get memory at unequal rates, so each draws a tile when it needs one. Blocks that share an operand
// then also read it at about the same time, while it is in L2.
#pragma once

#include "total.cuh"

namespace mx {

struct ExpertTable {
  static constexpr bool kRagged = true;  // a tile is only as wide as its tokens

  // A short K would leave one team no time to reach global memory. The widest tile gives a slot's room to a stage.
  static constexpr int scale_teams(int tokens) { return tokens < 256 ? 3 : 2; }

  // The next width of instruction under `width`, or 0.
  static constexpr CUTLASS_HOST_DEVICE int narrower(int tokens, int width) {
    return width > kChunk ? width - kChunk : tokens <= 64 && width > 8 ? width / 2 : 0;
  }

  // A tile's tokens are copied in the box of the narrowest instruction that covers them.
  static constexpr int maps(int tokens) { return tokens / kChunk + (tokens <= 64 ? 2 : 0); }
  static CUTLASS_DEVICE int map(int tokens, int size) {
    return unsigned(size - 1) / kChunk + (tokens <= 64 ? (size > 8) + (size > 16) : 0);
  }
  static CUTLASS_HOST_DEVICE int box(int tokens, int map) { return tokens <= 64 ? 8 << map : (map + 1) * kChunk; }

  template <class T>
  static void plan(Sizes& p) {
    p.tail = p.k_tiles > 4 ? 3 : 0;
  }

  struct Shared {
    int listed, tiles;  // token tiles in the table, and tiles of the output
    int first_drawn, last_ticket;
  };

  static CUTLASS_DEVICE bool is_down(const Sizes& p) { return p.pairs != nullptr; }
  static CUTLASS_DEVICE Place place(const Sizes& p) { return {1, 0, 0, 0, 0, p.k_tiles}; }

  template <class T>
  static CUTLASS_DEVICE void initialize(const Sizes&, Shared&) {}

  // Gate_up lets no later kernel start until the table is written. So down may read it before its own wait.
  static CUTLASS_DEVICE void begin(const Sizes& p) {
    if (!is_down(p)) cutlass::arch::wait_on_dependent_grids();
  }

  static CUTLASS_DEVICE bool starts_early(const Sizes& p) { return is_down(p); }

  // The shuffle shows the compiler that branches on this are uniform.
  template <class T>
  static CUTLASS_DEVICE int size(const Sizes&, const typename T::Ring& ring, int count) {
    return __shfl_sync(~0u, ring.receive(count).size, 0);
  }

  // `ticket` counts from the third round of tiles.
  template <class T>
  static CUTLASS_DEVICE Work first(const Sizes& p, Shared& shared, int& ticket) {
    const int listed = __ldcg(p.table).x;
    shared = {listed, listed * p.row_groups, 2 * p.clusters, listed * p.row_groups - p.clusters - 1};
    ticket = int(blockIdx.x) - p.clusters;
    return at<T, true>(p, shared, blockIdx.x);
  }

  // A block's first two tiles are fixed, and it draws whenever it learns of a next one. So the number of draws is
  // known, and the last wraps the counter back to 0.
  template <class T, class Send>
  static CUTLASS_DEVICE void next(const Sizes& p, const Shared& shared, int& ticket, Send send) {
    const Work work = at<T, false>(p, shared, shared.first_drawn + ticket);
    send(work);
    unsigned* counter = reinterpret_cast<unsigned*>(p.table) + 2 + is_down(p);
    if (work.size > 0) ticket = atomicInc(counter, shared.last_ticket);
  }

  // Before the preceding kernel has ended, L1 may hold an earlier table.
  template <class T, bool Early>
  static CUTLASS_DEVICE Work at(const Sizes& p, const Shared& shared, int index) {
    if (index >= shared.tiles) return {};
    const BandOrder order(p, index, shared.listed);
    const int4* place = p.table + 1 + order.token_tile;
    const int4 entry = Early ? __ldcg(place) : __ldca(place);
    return {entry.x, entry.y, entry.z, order.row_group * kRows, entry.w == 1};
  }

  // The chunks that this block stores.
  template <class T>
  static CUTLASS_DEVICE uint32_t complete(const Sizes&, typename T::Storage&, int size, Total<T>&) {
    return (2u << (size - 1) / kChunk) - 1;
  }
};

}  // namespace mx
