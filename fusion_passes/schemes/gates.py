"""The activations that our kernels compute, under each name that a config or vLLM has for them."""

from typing import Any, NamedTuple

from mx_kernels.spec.experts import Gating


class Gate(NamedTuple):
    usual: Gating
    """With the constants that hold where a model gives none."""
    constants: tuple[str, ...] = ()
    """The fields of ``usual`` that a model may set."""
    in_configs: tuple[str, ...] = ()
    operators: tuple[str, ...] = ()
    """vLLM's, for a dense MLP."""
    layer: tuple[str, str | None] | None = None
    """The class of vLLM's module for a dense MLP, and its ``approximate``."""
    interleaved: bool = False
    """Whether the rows of gate and up alternate."""

    def given(self, **constants: Any) -> Gating:
        """Those that are None, or that this gate does not take, are passed over."""
        taken = {name: each for name in self.constants if (each := constants.get(name)) is not None}
        values: dict[str, Any] = {name: each if name == "situ" else float(each) for name, each in taken.items()}
        return self.usual._replace(**values)


_CLAMP = "limit", "alpha", "beta"
GATES = {
    "silu": Gate(Gating(), ("limit",), ("swish",), ("silu_and_mul", "mul_and_silu"), ("SiluAndMul", None)),
    "swigluoai": Gate(Gating("silu", 7.0, 1.702, 1.0), _CLAMP, operators=("swigluoai_and_mul",), interleaved=True),
    "swigluoai_uninterleave": Gate(
        Gating(), _CLAMP, ("swigluoai",), ("silu_and_mul_with_clamp",), ("SiluAndMulWithClamp", None)
    ),
    "gelu": Gate(Gating("gelu"), (), ("gelu_python",), ("gelu_and_mul",), ("GeluAndMul", "none")),
    "gelu_tanh": Gate(
        Gating("gelu_tanh"),
        in_configs=("gelu_pytorch_tanh", "gelu_python_tanh", "gelu_new"),
        operators=("gelu_tanh_and_mul",),
        layer=("GeluAndMul", "tanh"),
    ),
    "situ": Gate(Gating("situ"), ("situ",)),
    "relu2_no_mul": Gate(Gating("relu2"), in_configs=("relu2",)),
}
"""By vLLM's names for the activations of experts."""


def gate_named(in_config: str) -> str:
    """vLLM's name for a config's ``hidden_act``."""
    return next((name for name, gate in GATES.items() if in_config in gate.in_configs), in_config)
