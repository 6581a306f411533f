"""Inline PTX, and memory by its address."""

from typing import Any

import cutlass
import cutlass.cute as cute
from cutlass import Float32, Int32, Int64
from cutlass._mlir.dialects import llvm


def ptx(code: str, constraints: str, *operands: Any) -> None:
    llvm.inline_asm(None, [operand.ir_value() for operand in operands], code, constraints, has_side_effects=True)


def evaluate(dtype: Any, code: str, constraints: str, *operands: Any, pure: bool = True) -> Any:
    """PTX whose result is ``$0``."""
    values = [operand.ir_value() for operand in operands]
    return dtype(llvm.inline_asm(dtype.mlir_type, values, code, constraints, has_side_effects=not pure))


def bits_of(value: Float32) -> Int32:
    return Int32(llvm.bitcast(Int32.mlir_type, value.ir_value()))


def from_bits(bits: Int32) -> Float32:
    return Float32(llvm.bitcast(Float32.mlir_type, Int32(bits).ir_value()))


def global_tensor(dtype: Any, address: Int64, layout: cute.Layout, align: int | None = None) -> cute.Tensor:
    return cute.make_tensor(cute.make_ptr(dtype, address, cute.AddressSpace.gmem, assumed_align=align), layout)


def global_vector(dtype: Any, address: Int64) -> cute.Tensor:
    return global_tensor(dtype, address, cute.make_layout(1 << 30))


def shared_vector(dtype: Any, address: Int32, size: int) -> cute.Tensor:
    pointer = cute.make_ptr(dtype, address, cute.AddressSpace.smem, assumed_align=4 * size)
    return cute.make_tensor(pointer, cute.make_layout(size))


@cute.jit
def load_float(address: Int64, kind: Int32, index: Int32) -> Float32:
    """``kind`` is from ``backends.DTYPE_CODES``. An absent tensor reads as zero."""
    value = Float32(0)
    if kind == 1:
        value = global_vector(cutlass.BFloat16, address)[index].to(Float32)
    elif kind == 2:
        value = global_vector(cutlass.Float16, address)[index].to(Float32)
    elif kind == 3:
        value = global_vector(Float32, address)[index]
    return value
