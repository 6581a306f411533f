"""A two-layer Qwen mixture-of-experts checkpoint and its output with no vLLM involved.

Qwen2Moe has a shared expert and biases. Qwen3Moe has neither, and norms its heads.
"""

import re
from dataclasses import dataclass
from typing import ClassVar

import torch
import torch.nn.functional as F

from tests.checkpoints import quantize_projections
from tests.vllm_plugin import cases

EXPERTS, TOP_K = 4, 2
NOT_QUANTIZED = ["lm_head", "re:.*mlp.gate$", "re:.*shared_expert_gate$"]


@dataclass(frozen=True)
class MoeCase(cases.Case):
    model: str = "Qwen2Moe"
    intermediate: int = 256
    rows: tuple = (1, 33)
    spared: tuple = ()
    """Expressions, after ``re:``, for projections that stay in 16 bits."""

    def checkpoint(self):
        return checkpoint(self)


@dataclass(frozen=True)
class Spoilable(MoeCase):
    spoiled: str = ""
    """The name of a tensor that ``change`` replaces."""
    change: str = ""
    """One of ``changes``, or "missing"."""
    changes: ClassVar[dict]

    def checkpoint(self):
        config, tensors = super().checkpoint()
        if self.spoiled:
            tensor = tensors.pop(self.spoiled)
            if self.change != "missing":
                tensors[self.spoiled] = self.changes[self.change](tensor).contiguous()
        return config, tensors


def float_config(case):
    sizes = {"moe_intermediate_size": case.intermediate, "shared_expert_intermediate_size": case.intermediate}
    routing = {"num_experts": EXPERTS, "num_experts_per_tok": TOP_K, "norm_topk_prob": True}
    rest = {"model_type": "qwen2_moe", "qkv_bias": True, "tie_word_embeddings": False}
    if case.model == "Qwen3Moe":
        sizes, rest = {"moe_intermediate_size": case.intermediate}, rest | {"model_type": "qwen3_moe"}
    return cases.float_config(case) | sizes | routing | rest


def float_weights(case):
    """Each expert is the dense case's MLP with its rows rolled."""
    generator, tensors = torch.Generator().manual_seed(2), {}
    for name, tensor in cases.float_weights(case).items():
        start, is_mlp, end = name.partition("mlp.")
        if is_mlp:
            tensors |= {f"{start}mlp.experts.{each}.{end}": tensor.roll(each + 1, 0) for each in range(EXPERTS)}
            tensors[f"{start}mlp.shared_expert.{end}"] = tensor
            for router, rows in (("gate", EXPERTS), ("shared_expert_gate", 1)):
                weight = torch.randn(rows, cases.HIDDEN, generator=generator) / 8
                tensors[f"{start}mlp.{router}.weight"] = weight.bfloat16()
        else:
            tensors[name] = tensor
            if name.endswith(("q_proj.weight", "k_proj.weight", "v_proj.weight")):
                tensors[name.replace("weight", "bias")] = torch.zeros_like(tensor[:, 0])
    if case.model == "Qwen3Moe":
        tensors = {name: each for name, each in tensors.items() if not re.search("shared|bias", name)}
    return tensors | {"lm_head.weight": tensors["model.embed_tokens.weight"].flip(1) / 16}


def checkpoint(case):
    config, tensors = float_config(case), float_weights(case)
    if case.source == "experts-only":
        dense = [name.removesuffix(".weight") for name in tensors if ".experts." not in name]
        scheme = {"quant_method": "fp8", "activation_scheme": "dynamic", "store_dtype": case.format}
        config["quantization_config"] = scheme | {"ignored_layers": dense}
        tensors |= quantize_projections(
            {name: tensors[name] for name in tensors if ".experts." in name}, case.format, False
        )
        return config, tensors
    return cases.quantized(case, config, tensors, [*NOT_QUANTIZED, *case.spared])


def transformers_model(case, quantized=True):
    """With ``quantized``, its weights and each projection's input are rounded."""
    import transformers

    weights = float_weights(case)

    def projection(name):
        weight = weights[f"{name}.weight"]
        is_spared = any(re.match(each.removeprefix("re:"), name) for each in case.spared)
        if not quantized or is_spared or (case.source == "experts-only" and ".experts." not in name):
            return lambda x: x @ weight.T
        weight = cases.as_multiplied(case, name, weight)
        return lambda x: cases.rounded(x, "mxfp8") @ weight.T

    def experts(name):
        def run(x, ids, shares):
            total = torch.zeros_like(x)
            for each in range(EXPERTS):
                gate, up, down = (projection(f"{name}.{each}.{part}_proj") for part in ("gate", "up", "down"))
                total += down(F.silu(gate(x)) * up(x)) * (shares * (ids == each)).sum(-1, keepdim=True)
            return total

        return run

    config = transformers.AutoConfig.for_model(**float_config(case))
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).requires_grad_(False)
    model.load_state_dict(weights, strict=False)
    for name, layer in model.named_modules():
        if name.endswith(("_proj", ".experts")):
            layer.forward = projection(name) if name.endswith("_proj") else experts(name)
    return model
