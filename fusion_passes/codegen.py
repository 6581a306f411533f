"""Has Inductor's generated code call the operators' bodies, and not the dispatcher.

The arguments there are plain tensors that need no gradient, so the dispatcher would only convert them twice.
"""

from collections.abc import Callable, Iterable
from typing import Any

from torch._inductor.codegen.custom_extern_kernel_codegen import CUSTOM_EXTERN_KERNEL_CODEGEN, CustomCodegen
from torch._inductor.codegen.wrapper import ExternKernelAllocLine
from torch._inductor.virtualized import V

DEVICES = ("cuda",)
"""A CPU has no kernels for a profile to show, so it keeps the operators."""


def _write_call(node: Any, writeline: Callable[[Any], None]) -> None:
    if node.get_device().type in DEVICES:
        node.set_python_kernel_name(f"{node.python_kernel_name}.body")
    writeline(ExternKernelAllocLine(V.graph.wrapper_code, node))


def call_directly(operators: Iterable[object]) -> None:
    for operator in operators:
        CUSTOM_EXTERN_KERNEL_CODEGEN[f"torch.ops.{operator}"] = CustomCodegen(python=_write_call)
