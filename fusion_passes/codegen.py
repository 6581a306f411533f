"""Has Inductor's generated code launch our kernels with no dispatcher, and with no checks after a site's first call.

Inductor has fixed each argument's dtype, device and strides, and its sizes up to a few symbols. A digest of all that,
with the symbols' values, therefore stands for a call's signature, in any process that loads the code.
"""

import dataclasses
import hashlib
from collections.abc import Callable, Iterable
from typing import Any

import sympy
import torch
from torch._inductor.codegen.custom_extern_kernel_codegen import CUSTOM_EXTERN_KERNEL_CODEGEN, CustomCodegen
from torch._inductor.codegen.wrapper import ExternKernelAllocLine
from torch._inductor.virtualized import V

from mx_kernels.plan import options as settings

DEVICES = ("cuda",)
"""A CPU has no kernels for a profile to show, so it keeps the operators."""


def _symbols(sizes: Iterable[Any]) -> set[sympy.Symbol]:
    return {symbol for size in sizes for symbol in V.graph.sizevars.simplify(sympy.sympify(size)).free_symbols}


def _key(node: Any) -> str | None:
    """None if more than the first argument's shape can change from call to call."""
    layouts = [(each.get_size(), each.get_stride(), each.get_dtype(), each.get_device()) for each in node.inputs]
    varying = _symbols(layouts[0][0])
    if any(_symbols([*size, *stride]) - varying for size, stride, *_ in layouts):
        return None
    if not all(isinstance(each, str | int | float | torch.dtype | None) for each in node.constant_args):
        return None
    arguments, _ = node.unflatten_args(layouts, node.constant_args)
    if node.op_overload._schema.arguments[-1].name == "options" and settings.environment(arguments[-1]):
        return None
    names = sorted(map(str, varying))
    return ", ".join([repr(hashlib.sha256(repr((arguments, names)).encode()).hexdigest()[:20]), *names])


@dataclasses.dataclass
class _DirectCall(ExternKernelAllocLine):
    function: str

    def codegen(self, code: Any) -> None:
        self.wrapper.writeline(f"{self.node.get_name()} = {self.function}({', '.join(self.node.codegen_args())})")


def _write_call(node: Any, writeline: Callable[[Any], None]) -> None:
    if node.get_device().type not in DEVICES or node.kwargs:
        return writeline(ExternKernelAllocLine(V.graph.wrapper_code, node))
    for result in (node, *node.outputs):  # They are allocated like their fakes, so a check could not fail.
        result.codegen_size_asserts = result.codegen_alignment_asserts = lambda *arguments: None
    entry = f"sites[{key}]" if (key := _key(node)) else "body"
    writeline(_DirectCall(V.graph.wrapper_code, node, f"{node.python_kernel_name}.{entry}"))


def call_directly(operators: Iterable[object]) -> None:
    for operator in operators:
        CUSTOM_EXTERN_KERNEL_CODEGEN[f"torch.ops.{operator}"] = CustomCodegen(python=_write_call)
