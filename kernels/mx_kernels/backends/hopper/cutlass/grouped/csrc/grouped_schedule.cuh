// Which block computes which tile. Multiprocessors get memory at unequal rates, so each draws a tile when it needs one.
// Blocks that share an operand then also read it at about the same time, while it is in L2.
#pragma once

#include "sm90_storage.cuh"

namespace mx::grouped {

// A tile of the output: `size` of an expert's tokens from row `first`, and kRows of its weight from `first_row`.
struct Work {
  int expert, first, size, first_row;  // `size` is 0 once none are left
  bool sole;                           // no other tile reads these weights
};

class WorkList {
 public:
  CUTLASS_DEVICE WorkList(int4* table, bool down, int row_groups, int band)
      : table(table),
        counter(reinterpret_cast<unsigned*>(table) + 2 + down),
        listed(__ldcg(table).x),
        row_groups(row_groups),
        band(band) {}

  // A block's first two tiles are fixed, and it draws whenever it learns of a next one. So the number of draws is
  // known, and the last wraps the counter back to 0.
  CUTLASS_DEVICE int draw() const { return atomicInc(counter, listed * row_groups - gridDim.x - 1); }

  // Before the preceding kernel has ended, L1 may hold an earlier table.
  template <bool Early = false>
  CUTLASS_DEVICE Work at(int index) const {
    if (index >= listed * row_groups) return {};
    const BandOrder order(index, listed, row_groups, band);
    const int4* place = table + 1 + order.band + order.in_band();
    const int4 entry = Early ? __ldcg(place) : __ldca(place);
    return {entry.x, entry.y, entry.z, order.row_group() * kRows, entry.w == 1};
  }

 private:
  const int4* table;
  unsigned* counter;
  int listed, row_groups, band;
};

// Passes a block's tiles from the thread that draws them to the other warps. The stages keep that thread within a lap.
struct WorkRing {
  static constexpr int kSize = 16;
  Work works[kSize];
  Barrier sent[kSize];

  CUTLASS_DEVICE void send(unsigned count, const Work& work) {
    works[count % kSize] = work;
    sent[count % kSize].arrive();
  }

  CUTLASS_DEVICE Work receive(unsigned count) const {
    sent[count % kSize].wait(count / kSize % 2);
    return works[count % kSize];
  }
};

}  // namespace mx::grouped
