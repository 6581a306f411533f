// MXFP4 weights, which each thread decodes to e5m2 in its registers, at 2^-8 of their folded size.
#pragma once

#include "decoding.cuh"

namespace mx {

struct Mxfp4 : Decoded<Mxfp4, cutlass::float_e5m2_t> {
  static constexpr int kTileBytes = kFp4TileBytes;
  static constexpr float kMeanMagnitude = .5f;  // at most, over a run: folding sees to that
  static constexpr float kUnit = 256;           // what the tensor cores' 1 stands for
  static constexpr bool kRunFitsHalf = true;

  // One row's exponents for a tile's blocks.
  template <int First, int Count>
  struct Scales {
    uint32_t word;
    int half;

    CUTLASS_DEVICE Scales(const uint8_t* scales, int quad, int half)
        : word(reinterpret_cast<const uint32_t*>(scales)[quad]), half(half) {}

    // The block's eight magnitudes, times 2^(exponent - 13).
    CUTLASS_DEVICE uint2 table(int block, int) const {
      const uint32_t exponent = __byte_perm(word >> 4 * half & 0x0F0F0F0Fu, 0, 0x4440 + block);
      return {exponent * 0x04040400u + 0x0A080400u, exponent * 0x04040404u + 0x12100E0Cu};
    }
  };

  static CUTLASS_DEVICE uint32_t with_signs(uint32_t magnitudes, uint32_t signs) { return magnitudes | signs & kSigns; }
};

}  // namespace mx
