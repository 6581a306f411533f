"""Tiny transformers models, and what they compute with MX rounding when none of our layers is involved."""

import copy

import torch
import torch.nn.functional as F
import transformers
from torch import nn
from torch.overrides import TorchFunctionMode

import mx_kernels as mx

SIZES = {
    "vocab_size": 96,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 32,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
_LOCAL = {"num_local_experts": 4, "num_experts_per_tok": 2}
_QWEN = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 96}
MIXTURES = {
    "gpt_oss": _LOCAL,
    "mixtral": _LOCAL,
    "granitemoe": _LOCAL,
    "qwen3_moe": _QWEN,
    "nemotron_h": {
        "layers_block_type": ["attention", "moe"],
        "n_routed_experts": 4,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 96,
        "moe_shared_expert_intermediate_size": 64,
    },
    "qwen2_moe": _QWEN | {"shared_expert_intermediate_size": 64},
}
TOKENS = torch.arange(3, 15).view(2, 6)


def fill_experts(module):
    """Values large enough that a clamp acts, and that a misplaced bias shows."""
    for name, parameter in module.named_parameters(recurse=False):
        nn.init.normal_(parameter, std=0.02 if name == "down_proj" else 0.5)


def build(model_type, dtype=torch.bfloat16, **more):
    config = transformers.AutoConfig.for_model(model_type, **SIZES | MIXTURES.get(model_type, {}) | more)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype).eval()
    for name, module in model.named_modules():
        if name.endswith(".experts"):
            fill_experts(module)
    return model


def build_multimodal(model_type, **more):
    vision = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
    qwen = {"depth": 1, "hidden_size": 64, "intermediate_size": 64, "num_heads": 2, "out_hidden_size": 64}
    text, vision = {
        "gemma3": ({}, vision | {"image_size": 32}),
        "qwen3_5": ({"layer_types": ["full_attention"] * 2}, qwen),
        "qwen3_vl_moe": (_QWEN, qwen | {"deepstack_visual_indexes": []}),
    }[model_type]
    config = transformers.AutoConfig.for_model(model_type, text_config=SIZES | text | more, vision_config=vision)
    return transformers.AutoModelForImageTextToText.from_config(config, dtype=torch.bfloat16).eval()


def rounded(x, format="mxfp8", rounding="rceil"):
    """With no format, the values as they are."""
    if format is None:
        return x.detach().double()
    return mx.dequantize(*mx.quantize(x.detach(), format, rounding), format, dtype=torch.float64)


class RoundedProducts(TorchFunctionMode):
    """Rounds the input of each matrix product to MXFP8, and its weight to ``weights``."""

    def __init__(self, weights, rounding="rceil"):
        super().__init__()
        self.how = weights, rounding

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function is F.linear:
            x, weight, *bias = args
            bias = [each.double() for each in bias if each is not None]
            return F.linear(rounded(x), rounded(weight, *self.how), *bias).to(x.dtype)
        if function in (torch.matmul, torch.Tensor.matmul, torch.Tensor.__matmul__):
            return (rounded(args[0]) @ rounded(args[1].T, *self.how).T).to(args[0].dtype)
        return function(*args, **kwargs or {})


def oracle(model, chosen, weights, rounding="rceil"):
    """A copy whose modules with a name that ends in one of ``chosen`` run transformers' own code on rounded values."""
    model = copy.deepcopy(model)
    model.set_experts_implementation("eager")
    for name, module in model.named_modules():
        if name.endswith(chosen):

            def forward(*args, original=module.forward):
                with RoundedProducts(weights, rounding):
                    return original(*args)

            module.forward = forward
    return model
