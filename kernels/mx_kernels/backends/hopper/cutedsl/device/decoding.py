"""Expands a thread's share of a packed 4-bit tile into wgmma's e4m3 register fragment. ``packing`` has the formats.

Each block gets a table of its eight magnitudes, already scaled, and a byte permute looks up four codes at a time.
"""

import cutlass.cute as cute
from cutlass import Int32

from .access import evaluate, shared_vector
from .sizes import CODE_BYTES

_SIGNS = 0x80808080 - (1 << 32)


def _permute(low: Int32, high: Int32, selector: Int32) -> Int32:
    return evaluate(Int32, "prmt.b32 $0, $1, $2, $3;", "=r,r,r,r", Int32(low), Int32(high), Int32(selector))


def _with_signs(magnitudes: Int32, signs: Int32) -> Int32:
    """Takes the top bit of each byte from ``signs``."""
    return evaluate(Int32, "lop3.b32 $0, $1, $2, 0x80808080, 0xD8;", "=r,r,r", magnitudes, signs)


def decode_mxfp4(tile: Int32, thread: Int32, fragment: cute.Tensor) -> None:
    registers = cute.recast_tensor(fragment, Int32)
    exponents = shared_vector(Int32, tile + CODE_BYTES + thread // 4 * 4, 1)[0]
    for half in range(2):
        words = shared_vector(Int32, tile + CODE_BYTES // 2 * half + 16 * thread, 4).load()
        row_exponents = (exponents >> 4 * half) & 0x0F0F0F0F
        for block in range(4):
            exponent = _permute(row_exponents, 0, 0x4440 + block)
            small, large = exponent * 0x08080800 + 0x14100800, exponent * 0x08080808 + 0x24201C18
            word = words[block]
            codes = word & 0x77777777
            registers[4 * block + half] = _permute(small, large, codes) | (word & _SIGNS)
            registers[4 * block + half + 2] = _permute(small, large, codes >> 16) | (word * 16 & _SIGNS)


def decode_nvfp4(tile: Int32, thread: Int32, fragment: cute.Tensor) -> None:
    registers = cute.recast_tensor(fragment, Int32)
    all_scales = shared_vector(Int32, tile + CODE_BYTES + thread // 4 * 16, 4).load()
    for half in range(2):
        words = shared_vector(Int32, tile + CODE_BYTES // 2 * half + 16 * thread, 4).load()
        for block in range(4):
            word, scales = words[block], all_scales[2 * half + block // 2]
            codes, raised = word & 0x77777777, scales + (scales >> 7 & 0x01010101)
            for high in range(2):
                both = _permute(scales, raised, 0x4040 + 0x1111 * (block % 2 * 2 + high))
                magnitudes = _permute(both * 256 + 0x0003F800, both + 0x14100C08, codes >> 16 * high)
                registers[4 * block + half + 2 * high] = _with_signs(magnitudes, word * 16**high)


DECODERS = {"mxfp4": decode_mxfp4, "nvfp4": decode_nvfp4}
