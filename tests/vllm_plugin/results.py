"""What a simulated engine reports, and the checks that several tests make of it."""

import functools
from collections import Counter
from dataclasses import dataclass, field
from typing import NamedTuple

import torch

from tests.vllm_plugin import cases

BOUNDS = {"mxfp8": 3e-2, "mxfp4": 6e-2}
"""The relative error against a model that rounds after each operator, by the format of the activations."""
EVERY_SITE = f"fused {cases.LAYERS} activation and {2 * cases.LAYERS} norm sites, skipped 0"
GEMMS = 4 * cases.LAYERS


class Routed(NamedTuple):
    """One call of a layer of experts."""

    layer: int
    x: torch.Tensor
    ids: torch.Tensor
    shares: torch.Tensor
    output: torch.Tensor


@dataclass
class Result:
    log: list = field(default_factory=list)
    graphs: list = field(default_factory=list)
    """The operators of each piece that Inductor compiled, after all of vLLM's passes."""
    kernels: set = field(default_factory=set)
    weight_bytes: int = 0
    originals_kept: int = 0
    """How many of the checkpoint's payloads and scales are still in memory."""
    expert_layers: set = field(default_factory=set)
    """What ``fused_experts`` would build its kernels for."""
    expert_layouts: list = field(default_factory=list)
    methods: set = field(default_factory=set)
    """The names of the experts' quantization methods."""
    routed: list = field(default_factory=list)
    cache_key: str | None = None
    operators: list = field(default_factory=list)
    """Those that one run of generated code called."""
    outputs: dict = field(default_factory=dict)
    """By M, as are the rest."""
    calls: dict = field(default_factory=dict)
    """``(kernel, M)`` for each call of a stand-in."""
    eager: dict = field(default_factory=dict)
    eager_calls: dict = field(default_factory=dict)

    def lines(self, *levels):
        return [text for own, text in self.log if own in levels and text.startswith("mx-fusion")]

    @property
    def summary(self):
        (line,) = (line for line in self.lines("INFO") if line.startswith("mx-fusion: fused"))
        return line.removeprefix("mx-fusion: ")

    def count(self, m, eager=False):
        calls = (self.eager_calls if eager else self.calls)[m]
        assert {rows for _, rows in calls} == {m}
        return dict(Counter(name for name, _ in calls))

    def assert_every_site_fused(self, activations):
        assert self.summary.startswith(EVERY_SITE)
        assert not self.lines("WARNING")
        assert not [text for _, text in self.log if "act_mul_and_quant" in text and "no effect" in text]
        assert self.outputs
        for m, output in self.outputs.items():
            assert error(output, self.eager[m]) < BOUNDS[activations], m


def error(actual, expected):
    return ((actual - expected).norm() / expected.norm()).item()


def median_error(actual, expected):
    """A token near a tie may reach another expert, so the median token is judged."""
    return ((actual - expected).norm(dim=-1) / expected.norm(dim=-1)).median().item()


def transformers_output(case, m, activations, rotate=None):
    """The same model with no vLLM in it: dequantized weights, and each projection's input rounded.

    ``rotate`` first turns the weight and the input of each down projection.
    """
    import transformers

    def project(weight, factors, turn, x):
        y = cases.rounded(turn(x), activations) @ weight.T
        return y + x @ factors[0].T @ factors[1].T if factors else y

    config = transformers.AutoConfig.for_model(**cases.float_config(case))
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.load_state_dict(cases.float_weights(case), strict=False)
    adapter = cases.adapter(case) if case.engine.get("enable_lora") else {}
    with torch.no_grad():
        for name, layer in model.named_modules():
            if name.endswith("_proj"):
                turn = rotate if rotate and name.endswith("down_proj") else torch.clone
                weight = cases.as_multiplied(case, name, turn(layer.weight))
                layer.forward = functools.partial(project, weight, adapter.get(name), turn)
        return model.model(cases.tokens(m)[None]).last_hidden_state[0].float()
