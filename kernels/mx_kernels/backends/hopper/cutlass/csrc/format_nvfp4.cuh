// NVFP4 weights, which each thread decodes to e4m3 in its registers. `folding.py` describes the scales.
#pragma once

#include "decoding.cuh"

namespace mx {

struct Nvfp4 : Decoded<Nvfp4, Element> {
  static constexpr int kTileBytes = kNvfp4TileBytes;
  static constexpr float kMeanMagnitude = 448;  // at most, over a run
  static constexpr float kUnit = 1;             // what the tensor cores' 1 stands for
  static constexpr bool kRunFitsHalf = false;

  // One row's scales for `Count` of a tile's blocks of 32 columns, from `First`.
  template <int First, int Count>
  struct Scales {
    cutlass::AlignedArray<uint32_t, Count / 2> words;

    CUTLASS_DEVICE Scales(const uint8_t* scales, int quad, int half)
        : words(*reinterpret_cast<const decltype(words)*>(scales + 16 * quad + 8 * half + 2 * First)) {}

    // Every magnitude is the scale or 1.5 times it, with a number added to the exponent. The top bits are spare.
    CUTLASS_DEVICE uint2 table(int block, int high) const {
      const uint32_t own = words[(block - First) / 2], more = own + ((own & kSigns) >> 7);
      const uint32_t both = __byte_perm(own, more, 0x4040 + 0x1111 * (block % 2 * 2 + high));
      return {both * 256 + 0x0003F800u, both + 0x14100C08u};
    }
  };

  static CUTLASS_DEVICE uint32_t with_signs(uint32_t magnitudes, uint32_t signs) {
    asm("lop3.b32 %0, %0, %1, 0x80808080, 0xD8;" : "+r"(magnitudes) : "r"(signs));
    return magnitudes;
  }
};

}  // namespace mx
