"""Runs the Triton kernels on CPU tensors, through Triton's interpreter and the product's own launch code.

The interpreter is given what it lacks: bfloat16, the PTX instructions that the kernels use, and a check that every
access lies inside an argument and that every promise of alignment holds. An argument that is an address stands for the
tensor, still allocated, whose ``data_ptr`` gave that address, or else for the latest one that contains it.
"""

import dataclasses
import functools
import itertools
import re
from types import SimpleNamespace

import numpy as np
import torch
import triton
import triton.language as tl
from torch.multiprocessing.reductions import StorageWeakRef
from triton.runtime import interpreter
from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

from mx_kernels.backends.triton import launch

E4M3 = torch.float8_e4m3fn
TORCH = {tl.bfloat16: torch.bfloat16, tl.float16: torch.float16, tl.float32: torch.float32, tl.float8e4nv: E4M3}


def floats(handle):
    return torch.from_numpy(handle.data.copy()).view(TORCH[handle.dtype.scalar])


def convert(self, source, target, *_):
    if source.dtype.scalar not in TORCH or target.scalar not in TORCH:
        return TensorHandle(source.data.astype(interpreter._get_np_dtype(target)), target.scalar)
    data = floats(source).to(TORCH[target.scalar]).contiguous().view(torch.uint8).numpy()
    return TensorHandle(data.view(interpreter._get_np_dtype(target)), target.scalar)


def dot(self, a, b, total, *_):
    return TensorHandle((floats(a).float() @ floats(b).float()).numpy() + total.data, total.dtype.scalar)


def saturate(x):
    return x.float().clamp(-448, 448).to(E4M3)


def pair(high, low):
    return torch.cat([low.view(torch.float32), high.view(torch.float32)], 1)


def permute_bytes(low, high, selectors):
    nibbles = selectors.view(torch.int32) >> torch.arange(0, 16, 4) & 15
    assert (nibbles < 8).all(), "a selector asks for the sign of its byte"
    return torch.cat([low, high], 1).gather(1, nibbles.long())


PTX = {
    "prmt.b32": permute_bytes,
    "cvt.rn.satfinite.e4m3x2.f32": lambda a, b: saturate(pair(a, b)),
    "cvt.rn.satfinite.e4m3x2.f16x2": lambda a: saturate(a.view(torch.float16)),
    "cvt.rn.f16x2.e4m3x2": lambda a: a.view(E4M3).half(),
    "cvt.rn.f16x2.f32": lambda a, b: pair(a, b).half(),
    "cvt.f32.f16": lambda a: a.view(torch.float16).float(),
    "cvt.rn.bf16x2.f32": lambda a, b: pair(a, b).bfloat16(),
    "mul.rn.f16x2": lambda a, b: a.view(torch.float16) * b.view(torch.float16),
    "rcp.approx.ftz.f32": lambda a: a.view(torch.float32).reciprocal(),
    "mov.b32": lambda low, high: torch.cat([low, high], 1),
    "shl.b32": lambda a, bits: a.view(torch.int32) << bits,
    "and.b32": lambda a, mask: a.view(torch.int32) & mask - (mask >> 31 << 32),
}


def inline_asm(self, asm, constraints, values, types, pure, pack):
    """A register is a ``[threads, bytes]`` tensor."""
    inputs = [torch.from_numpy(each.data.copy()).view(torch.uint8).reshape(-1, pack, 4) for each in values]
    registers = {f"${pack + i}": each.contiguous() for i, each in enumerate(r for x in inputs for r in x.unbind(1))}
    for line in re.sub(r"[{},]", " ", asm.replace("mov.b32 {", "split ")).split(";"):
        if line.split()[:1] == ["split"]:
            _, low, high, whole = line.split()
            registers[low], registers[high] = (each.contiguous() for each in registers[whole].chunk(2, 1))
        elif line.strip() and ".reg" not in line:
            name, target, *sources = line.split()
            result = PTX[name](*(registers[each] if each in registers else int(each, 0) for each in sources))
            registers[target] = result.view(torch.uint8)
    data = torch.cat([registers[f"${i}"] for i in range(pack)], 1).numpy().view(interpreter._get_np_dtype(types[0]))
    return SimpleNamespace(get_result=lambda i: TensorHandle(data.reshape(values[0].data.shape), types[0].scalar))


def fast_reduce(self, inputs):
    """The kernels' other reductions are a maximum, and the exclusive or with which ``tl.sort`` swaps."""
    (x,), reduce = inputs, np.bitwise_xor.reduce if "xor" in self.combine_fn.fn.__name__ else np.max
    data = reduce(x.handle.data, axis=self.axis, keepdims=self.keep_dims)
    return self.to_tensor(data, x.dtype)


def argument(value, kind):
    number = extent(value)[0] if isinstance(value, torch.Tensor) else value
    assert not kind.endswith(":16") or number % 16 == 0
    dtype = tl.str_to_ty(kind.removesuffix(":16"), None)
    return tl.tensor(TensorHandle(np.array([number], dtype=interpreter._get_np_dtype(dtype)), dtype), dtype)


def extent(tensor):
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    start = torch._C.TensorBase.data_ptr(tensor)
    return start, start + (last + 1) * tensor.element_size()


def watch_addresses(monkeypatch):
    """Returns a function that gives the extent of a pointer argument."""
    seen = {}

    def data_ptr(tensor):
        start, end = extent(tensor)
        seen.pop(start, None)
        seen[start] = end, StorageWeakRef(tensor.untyped_storage())
        return start

    def extent_of(pointer):
        if isinstance(pointer, torch.Tensor):
            return extent(pointer)
        live = {start: end for start, (end, storage) in reversed(seen.items()) if not storage.expired()}
        holders = [(start, end) for start, end in live.items() if start <= pointer < end]
        assert holders or not pointer, "an address lies in no live tensor"
        return (pointer, live[pointer]) if pointer in live else holders[0] if holders else (0, 0)

    monkeypatch.setattr(torch.Tensor, "data_ptr", data_ptr, raising=False)
    return extent_of


@functools.cache
def rewritten(function):
    return interpreter.InterpretedFunction(function).rewrite()


def call(kernel, *args, **kwargs):
    return rewritten(kernel.fn)(*args, **kwargs)


def install(monkeypatch, sm):
    """Makes ``launch.load`` interpret kernels, as for the compute capability ``sm``."""
    extents, extent_of = [], watch_addresses(monkeypatch)

    def checked(access, mask_at):
        def run(self, pointers, *rest):
            mask = rest[mask_at]
            mask.data = mask.data.astype(bool)  # The interpreter broadcasts a scalar comparison as integers.
            used = pointers.data[np.broadcast_to(mask.data, pointers.data.shape)]
            size = pointers.get_element_ty().primitive_bitwidth // 8
            inside = np.any([(used >= start) & (used + size <= end) for start, end in extents], axis=0)
            assert inside.all(), "an access is out of bounds"
            return access(self, pointers, *rest)

        return run

    def load(variant, device):
        def run(grid, *arguments):
            typed = list(zip(arguments, variant.signature, strict=True))
            extents[:] = [extent_of(each) for each, kind in typed if kind.startswith("*")]
            values = [argument(*each) for each in typed]
            scope = interpreter._patch_lang(SimpleNamespace(__globals__={"tl": tl, "core": tl.core}))
            try:
                interpreter.interpreter_builder.set_grid_dim(*grid)
                for index in itertools.product(*map(range, grid)):
                    interpreter.interpreter_builder.set_grid_idx(*index)
                    with np.errstate(all="ignore"):
                        call(variant.kernel, *values, *variant.constants, sm)
            finally:
                scope.restore()

        return run

    for name in ("reduce", "associative_scan"):
        monkeypatch.setattr(tl, name, getattr(tl, name))
        monkeypatch.setattr(tl.core, name, getattr(tl.core, name))
    for name, method in {
        "cast_impl": convert,
        "create_fp_to_fp": convert,
        "create_dot": dot,
        "create_inline_asm": inline_asm,
        "create_masked_load": checked(InterpreterBuilder.create_masked_load, 0),
        "create_masked_store": checked(InterpreterBuilder.create_masked_store, 1),
    }.items():
        monkeypatch.setattr(InterpreterBuilder, name, method)
    monkeypatch.setattr(interpreter.ReduceOps, "generic_reduce", fast_reduce)
    monkeypatch.setattr(triton.JITFunction, "__call__", call)
    builder = interpreter.interpreter_builder
    monkeypatch.setattr(builder, "options", dataclasses.replace(builder.options, sanitize_overflow=False))
    monkeypatch.setattr(launch, "load", load)
    for name in ("gdc_launch_dependents", "gdc_wait"):
        monkeypatch.setattr(tl.extra.cuda, name, lambda: None)
