"""Two-layer checkpoints, and the settings with which a simulated engine loads one."""

import json
from dataclasses import dataclass, field

import safetensors.torch
import torch
import torch.nn.functional as F

import mx_kernels as mx
from tests.checkpoints import compressed_tensors_config, quantize_projections
from tests.vllm_plugin import fp8_dialects, oracle

TOGGLE = "+act_mul_and_quant"
OPS_ON = ("+rms_norm", "+silu_and_mul", TOGGLE)
OPS_OFF = ("-rms_norm", "-silu_and_mul", TOGGLE)
LAYERS, HIDDEN, HEAD, VOCABULARY = 2, 256, 64, 512


@dataclass(frozen=True)
class Case:
    model: str = "Llama"
    format: str | None = "mxfp8"
    source: str = "compressed-tensors"
    custom_ops: tuple = OPS_ON
    intermediate: int = 512
    unfoldable: bool = False
    uneven: bool = False
    """Whether some inputs are huge, and meet columns that are as weak, or dead."""
    seed: int = 0
    generate_code: bool = False
    """Whether Inductor writes C++ for what is left of PyTorch's operators. Calling them instead is much quicker."""
    assembly: bool = False
    """Whether ROCm takes AITER's assembly GEMM, with every shape counted as tuned."""
    rows: tuple = (1, 32, 33, 256)
    compilation: dict = field(default_factory=dict)
    engine: dict = field(default_factory=dict)
    environment: dict = field(default_factory=dict)

    def checkpoint(self):
        """The contents of ``config.json``, and the tensors."""
        return quantized(self, float_config(self), float_weights(self), ["lm_head"])


def _quark(format):
    spec = {"qscheme": "per_group", "group_size": 32, "scale_format": "e8m0", "is_dynamic": False}
    spec["dtype"] = "fp4" if format == "mxfp4" else "fp8_e4m3"
    return {
        "quant_method": "quark",
        "export": {"kv_cache_group": [], "pack_method": "reorder"},
        "global_quant_config": {"weight": spec, "input_tensors": {**spec, "is_dynamic": True}},
        "layer_quant_config": {},
        "layer_type_quant_config": {},
    }


def _inc(format):
    sizes = {"bits": int(format[-1]), "group_size": 32, "data_type": "mx_fp", "sym": True}
    activations = {f"act_{name}": each for name, each in sizes.items()} | {"act_dynamic": True}
    return {"quant_method": "auto-round", "packing_format": "auto_round:llm_compressor", **sizes, **activations}


def _w4a8(format):
    config = compressed_tensors_config(format)
    config["config_groups"]["group_0"]["input_activations"]["num_bits"] = 8
    return config


QUANTIZATION = {
    "compressed-tensors": compressed_tensors_config,
    "weight-only": lambda format: compressed_tensors_config(format, weight_only=True),
    "w4a8": _w4a8,
    "modelopt": lambda format: {"quant_method": "modelopt", "quant_algo": "MXFP8"},
    "quark": _quark,
    "inc": _inc,
}


def float_weights(case):
    """The residual stream outweighs each layer's output, as in a trained model. Norm weights multiply exactly."""
    generator = torch.Generator().manual_seed(case.seed)

    def matrix(n, k, size=1.0):
        return torch.randn(n, k, generator=generator) * size / k**0.5

    def norm(size):
        return 2.0 ** torch.randint(-1, 1, (size,), generator=generator)

    tensors = {"model.embed_tokens.weight": matrix(VOCABULARY, HIDDEN, HIDDEN**0.5), "model.norm.weight": norm(HIDDEN)}
    for index in range(LAYERS):
        layer = {
            "input_layernorm": norm(HIDDEN),
            "post_attention_layernorm": norm(HIDDEN),
            "self_attn.q_proj": matrix(HIDDEN, HIDDEN),
            "self_attn.k_proj": matrix(2 * HEAD, HIDDEN),
            "self_attn.v_proj": matrix(2 * HEAD, HIDDEN),
            "self_attn.o_proj": matrix(HIDDEN, HIDDEN, 0.5),
            "mlp.gate_proj": matrix(case.intermediate, HIDDEN),
            "mlp.up_proj": matrix(case.intermediate, HIDDEN),
            "mlp.down_proj": matrix(HIDDEN, case.intermediate),
        }
        if case.model.startswith("Qwen3"):
            layer |= {"self_attn.q_norm": norm(HEAD), "self_attn.k_norm": norm(HEAD)}
        tensors |= {f"model.layers.{index}.{name}.weight": tensor for name, tensor in layer.items()}
    if case.unfoldable:
        tensors["model.layers.1.mlp.down_proj.weight"][0, 32:] *= 2.0**-20
    for start in (f"model.layers.{index}" for index in range(LAYERS) if case.uneven):
        tensors[f"{start}.mlp.up_proj.weight"][32:64] *= 2.0**18
        tensors[f"{start}.mlp.down_proj.weight"][:, 32:64] *= 2.0**-18
        tensors[f"{start}.mlp.up_proj.weight"][96:128] *= 2.0**20
        tensors[f"{start}.mlp.down_proj.weight"][:, 96:128] = 0
        tensors[f"{start}.input_layernorm.weight"][:32] *= 2.0**18
        for part in "qkv":
            tensors[f"{start}.self_attn.{part}_proj.weight"][:, :32] *= 2.0**-18
    return {name: tensor.bfloat16() for name, tensor in tensors.items()}


def float_config(case):
    return {
        "architectures": [f"{case.model}ForCausalLM"],
        "model_type": case.model.lower(),
        "hidden_size": HIDDEN,
        "intermediate_size": case.intermediate,
        "num_hidden_layers": LAYERS,
        "num_attention_heads": HIDDEN // HEAD,
        "num_key_value_heads": 2,
        "head_dim": HEAD,
        "vocab_size": VOCABULARY,
        "max_position_embeddings": 512,
        "tie_word_embeddings": True,
        "dtype": "bfloat16",
    }


def _nvfp4(source, tensors, spared):
    """The quantization config, and the tensors. ``source`` may end in " weight-only"."""
    is_modelopt, weight_only = source.startswith("modelopt"), source.endswith("weight-only")
    if is_modelopt:
        config = {"quant_method": "modelopt", "quant_algo": "W4A16_" * weight_only + "NVFP4", "group_size": 16}
        config["ignore"] = [name.replace("re:.*", "*").rstrip("$") for name in spared]
        names = "weight", "weight_scale", "weight_scale_2", "input_scale"
    else:
        weights = {"num_bits": 4, "type": "float", "strategy": "tensor_group", "group_size": 16, "symmetric": True}
        inputs = None if weight_only else weights | {"dynamic": "local"}
        group = {"targets": ["Linear"], "weights": weights, "input_activations": inputs}
        config = {"quant_method": "compressed-tensors", "format": "nvfp4-pack-quantized", "ignore": spared}
        config["config_groups"] = {"group_0": group}
        names = "weight_packed", "weight_scale", "weight_global_scale", "input_global_scale"
    for layer in [name.removesuffix(".weight") for name in tensors if name.endswith("_proj.weight")]:
        matrix, overall = oracle.nvfp4(tensors.pop(f"{layer}.weight"), layer)
        parts = matrix.payload, matrix.scales, overall if is_modelopt else 1 / overall[None], torch.ones(1)
        tensors |= {f"{layer}.{name}": part for name, part in zip(names[: 4 - weight_only], parts, strict=False)}
    return config, tensors


def in_whole_blocks(x):
    return F.pad(x, (0, -x.shape[-1] % 32))


def rounded(x, format):
    """An input as a GEMM takes it."""
    return mx.dequantize(*mx.quantize(in_whole_blocks(x), format), format, dtype=x.dtype)[..., : x.shape[-1]]


def as_multiplied(case, name, weight):
    """A projection's weight, once it has been through the case's format."""
    if case.format == "fp8":
        return fp8_dialects.values(case.source, name, weight).to(weight.dtype)
    if case.format == "nvfp4":
        return oracle.nvfp4(weight, name)[0].values.to(weight.dtype)
    return mx.dequantize(*mx.quantize(weight, case.format), case.format, dtype=weight.dtype)


def quantized(case, config, tensors, spared):
    """A checkpoint in the form of the case's source. ``spared`` names the linear layers that stay in 16 bits."""
    if case.format is None or case.source.startswith("online"):
        return config, tensors
    if case.format == "fp8":
        quantization, tensors = fp8_dialects.checkpoint(case.source, tensors, spared)
        return config | {"quantization_config": quantization}, tensors
    if case.format == "nvfp4":
        quantization, tensors = _nvfp4(case.source, tensors, spared)
        return config | {"quantization_config": quantization}, tensors
    quantization = QUANTIZATION[case.source](case.format)
    if case.source == "inc":
        quantization["extra_config"] = {name.removeprefix("re:"): {"bits": 16} for name in spared}
    else:
        quantization["exclude" if case.source == "quark" else "ignore"] = spared
    packed = case.format == "mxfp4" and case.source != "quark"
    return config | {"quantization_config": quantization}, quantize_projections(tensors, case.format, packed)


def write(case, folder):
    config, tensors = case.checkpoint()
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    safetensors.torch.save_file(tensors, folder / "model.safetensors")


def adapter(case):
    """LoRA factors of rank 8 for each down projection, by module name."""
    generator = torch.Generator().manual_seed(1)
    shapes = (8, case.intermediate), (HIDDEN, 8)
    return {
        f"model.layers.{index}.mlp.down_proj": [
            (torch.randn(shape, generator=generator) / shape[1] ** 0.5).bfloat16() for shape in shapes
        ]
        for index in range(LAYERS)
    }


def tokens(m):
    return torch.arange(m) * 37 % VOCABULARY
