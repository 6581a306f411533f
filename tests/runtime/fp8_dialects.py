"""FP8 checkpoints as each tool writes them, and what they stand for. Nothing here comes from the package."""

import json
import re

import torch
import torch.nn.functional as F
import transformers
from safetensors.torch import load_file, save_file
from torch.overrides import TorchFunctionMode

from tests.block_fp8 import quantize

BLOCK = 128, 128
QUANTIZED = r".*(_proj|\.w[123]|put_linear)(\.weight)?"


def _group(how):
    weights = {"type": "float", "num_bits": 8, "symmetric": True, "strategy": how}
    return {"targets": ["Linear"], "weights": weights | ({"block_structure": list(BLOCK)} if how == "block" else {})}


def scheme_of(dialect, how):
    """``how`` is "tensor", "channel" or "block"."""
    algorithm = {"tensor": "FP8", "channel": "FP8_PER_CHANNEL_PER_TOKEN", "block": "FP8_PB_WO"}[how]
    quark = {"dtype": "fp8_e4m3", "qscheme": f"per_{how}", "block_size": list(BLOCK) if how == "block" else None}
    fields = {
        "fp8": {"activation_scheme": "dynamic", "weight_block_size": list(BLOCK) if how == "block" else None},
        "fbgemm_fp8": {},
        "compressed-tensors": {"format": "float-quantized", "config_groups": {"group_0": _group(how)}},
        "modelopt": {"quant_algo": algorithm},
        "quark": {"global_quant_config": {"weight": quark}},
    }
    return {"quant_method": dialect, **fields[dialect]}


def _spelled(dialect, how, scales):
    """The ending of the scales' key, and the scales in the dialect's shape and dtype."""
    if how == "tensor":
        scales = scales.view(scales.shape[:-2]) if dialect != "compressed-tensors" else scales[..., 0]
    elif how == "channel" and dialect in ("modelopt", "quark"):
        scales = scales[..., 0]
    elif how == "block" and dialect == "modelopt":
        scales = scales[..., None, :, None]
    ending = "_scale_inv" if (dialect, how) == ("fp8", "block") else "_scale"
    return ending, (scales.bfloat16() if dialect == "compressed-tensors" else scales).clone()


def quantized(weight, how, block=BLOCK, powers=False):
    """The payload, the scales as a grid, and the values. Scales differ widely, and fit bfloat16."""
    if weight.dim() == 3:
        return [torch.stack(each) for each in zip(*(quantized(x, how, block, powers) for x in weight), strict=True)]
    n, k = weight.shape
    rows, columns = {"tensor": (n, k), "channel": (1, k), "block": block}[how]
    payload, scales = quantize(weight, rows, columns)
    scales = (scales * torch.empty_like(scales).uniform_(0.5, 1.5)).bfloat16().float()
    scales = 2 ** scales.log2().round() if powers else scales
    return payload, scales, payload.float() * scales[torch.arange(n)[:, None] // rows, torch.arange(k) // columns]


def save(folder, tensors, config):
    folder.mkdir(exist_ok=True)
    save_file({key: each.contiguous() for key, each in tensors.items()}, folder / "model.safetensors", {"format": "pt"})
    (folder / "config.json").write_text(json.dumps(config))


def opened(folder):
    return load_file(folder / "model.safetensors"), json.loads((folder / "config.json").read_text())


def write(model, folder, dialect, how, chosen=QUANTIZED, **more):
    """Writes ``folder / "fp8"``, and its values as ``folder / "twin"``. Returns each payload and its grid of scales.

    With no ``model``, it starts from the checkpoint that is in ``folder / "twin"``.
    """
    if model is not None:
        model.save_pretrained(folder / "twin")
    (twin, config), tensors, held = opened(folder / "twin"), {}, {}
    for key, tensor in twin.items():
        tensors[key] = tensor
        if re.fullmatch(chosen, key) and tensor.dim() > 1:
            tensors[key], scales, twin[key] = quantized(tensor, how, **more)
            ending, spelled = _spelled(dialect, how, scales)
            tensors[key + ending] = spelled
            held[key] = tensors[key], scales
            if how == "tensor" and key.endswith(".weight"):
                tensors[f"{key.removesuffix('weight')}input_scale"] = torch.ones(())
    save(folder / "fp8", tensors, config | {"quantization_config": scheme_of(dialect, how)})
    save(folder / "twin", twin, config)
    return held


def in_mxfp8(x):
    """Each 32 values share the least power of two that brings them within 448."""
    blocks = x.double().unflatten(-1, (-1, 32))
    scales = 2 ** (blocks.abs().amax(-1, keepdim=True) / 448).clamp(min=2.0**-127).log2().ceil()
    return ((blocks / scales).float().to(torch.float8_e4m3fn).double() * scales).flatten(-2)


class _RoundedInputs(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function is F.linear:
            x, *rest = args
            return F.linear(in_mxfp8(x), *(each.double() for each in rest if each is not None)).to(x.dtype)
        return function(*args, **kwargs or {})


def oracle(folder, rounded=("_proj", ".experts")):
    """transformers' own float32 model, with MXFP8 inputs in the modules whose names end so."""
    config = transformers.AutoConfig.from_pretrained(folder)
    model = getattr(transformers, config.architectures[0]).from_pretrained(
        folder, dtype=torch.float32, experts_implementation="eager"
    )
    for name, module in model.named_modules():
        if name.endswith(rounded):

            def forward(*args, original=module.forward):
                with _RoundedInputs():
                    return original(*args)

            module.forward = forward
    return model
