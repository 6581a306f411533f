"""How a checkpoint holds MX matrices, and the ``quantization_config`` that says so.

The format is compressed-tensors. gpt-oss has one of its own, which is the only one that its loaders read.
"""

import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from torch import Tensor, nn

from mx_kernels.models import selection
from mx_kernels.models.names import EXPERT_NAMES, Matrix
from mx_kernels.ops.functional import Stored
from mx_kernels.spec import formats

_FORMATS = {"mxfp8": "mxfp8-quantized", "mxfp4": "mxfp4-pack-quantized", "nvfp4": "nvfp4-pack-quantized"}
_PRESETS = {"mxfp8": "MXFP8", "mxfp4": "MXFP4", "nvfp4": "NVFP4A16"}
"""NVFP4 activations would need a global scale from calibration, so its weights are written alone."""
GPT_OSS = {
    "quant_method": "mxfp4",
    "modules_to_not_convert": [
        "model.layers.*.self_attn",
        "model.layers.*.mlp.router",
        "model.embed_tokens",
        "lm_head",
    ],
}


def is_gpt_oss(model: Any) -> bool:
    return model.config.model_type == "gpt_oss"


def unfit_experts(model: Any, experts: Any) -> str | None:
    """Why no loader would read this stack of experts from an MX checkpoint, or None."""
    if not is_gpt_oss(model) and (experts.has_bias or not experts.is_concatenated):
        return "compressed-tensors has no form for experts with biases or interleaved rows"
    return selection.unfit_experts(experts)


def compressed_tensors(format: str, ignore: Iterable[str] = ("lm_head",), experts: str | None = None) -> dict[str, Any]:
    """The ``quantization_config`` of a model whose layers are all in ``format``, but ``ignore`` and the ``experts``."""
    try:
        from compressed_tensors.quantization import QuantizationConfig, preset_name_to_scheme
    except ImportError as problem:
        raise ImportError("writing needs compressed-tensors: pip install 'mx-fusion-passes[quantize]'") from problem
    targets, groups = {experts or format: r"re:.*\.experts\..*", format: "Linear"}, {}
    for number, (each, target) in enumerate(targets.items()):
        groups[f"group_{number}"] = scheme = preset_name_to_scheme(_PRESETS[each], [target])
        scheme.format = _FORMATS[each]
    overall = _FORMATS[format] if len(groups) == 1 else "mixed-precision"
    config = QuantizationConfig(
        config_groups=groups, format=overall, quantization_status="compressed", ignore=list(ignore)
    )
    return config.model_dump(mode="json", exclude_none=True)


def _everything_in(name: str) -> str:
    """A pattern for a module's contents, whatever a loader puts before the block that it is in."""
    tail = re.search(r"\w+\.\d+\..*", name)
    return rf"re:(.*\.)?{re.escape(tail[0] if tail else name.rpartition('.')[2])}\..*"


def towers(model: Any) -> list[str]:
    """The modules of a multimodal model that lie beside its language model."""
    if model.config.get_text_config() is model.config:
        return []
    decoder = next(name for name, module in model.named_modules() if module is model.get_decoder())
    parts = decoder.split(".") if decoder else []
    paths = [
        (*parts[:depth], name)
        for depth, part in enumerate(parts)
        for name, child in model.get_submodule(".".join(parts[:depth])).named_children()
        if name != part and child is not model.get_output_embeddings()
    ]
    return [".".join(path) for path in paths]


def quantization_config(model: Any, chosen: dict[str, str], plain: dict[str, str | None]) -> dict[str, Any]:
    """``chosen`` gives each MX layer's format, and ``plain`` the model's name for each other matrix's key.

    What is left out is named as the checkpoint has it, for vLLM, and as transformers has it. That includes matrices
    which only vLLM takes for linear layers, such as routers and draft layers.
    """
    stacks = {name for name, each in model.named_modules() if selection.is_experts(each)}
    if is_gpt_oss(model):
        if chosen != dict.fromkeys(stacks, "mxfp4"):
            raise ValueError(
                "the loaders of gpt-oss read only MXFP4 in every layer's experts and nowhere else; quantize it with "
                "--weights mxfp4 --only experts, or with weights='mxfp4', experts=True, ignore='self_attn.*'"
            )
        return GPT_OSS
    dense, experts = ({each for name, each in chosen.items() if (name in stacks) == kind} for kind in (False, True))
    if len(dense) > 1 or len(experts) > 1:
        raise ValueError("a checkpoint has one format for its linear layers and one for its experts; these are mixed")
    ignore = ["lm_head"]
    ignore += [_everything_in(each) for each in towers(model) if not any(x.startswith(f"{each}.") for x in chosen)]
    for name, module in model.named_modules():
        if name not in chosen and (isinstance(module, nn.Linear) or selection.is_experts(module)):
            ignore.append(name if isinstance(module, nn.Linear) else _everything_in(name))
    for key, name in plain.items():
        if stack := re.match(r"(.*\.experts)\.", key):
            ignore.append(_everything_in(stack[1]))
        elif not (name and isinstance(model.get_submodule(name.rpartition(".")[0]), nn.Embedding)):
            ignore.append(key.removesuffix(".weight"))
    return compressed_tensors(min(dense or experts), dict.fromkeys(ignore), min(experts, default=None))


def split(key: str, matrix: Matrix, expert: int, names: Sequence[str] = EXPERT_NAMES) -> list[str]:
    """The keys under which an expert of a stack is written: its gate's and its up's, or the one of another part."""
    prefix = key.rpartition(".")[0] if key.endswith(f".{matrix.part}") else matrix.layer
    parts = names[:2] if matrix.part == "gate_up_proj" else [names[EXPERT_NAMES.index(matrix.part)]]
    return [f"{prefix}.{expert}.{part}.weight" for part in parts]


def tensors(
    model: Any, key: str, matrix: Matrix, stored: Stored, names: Sequence[str] = EXPERT_NAMES
) -> Iterator[tuple[str, Tensor]]:
    """What stands for ``key`` in the checkpoint, from the MX bytes of ``matrix.shape``."""
    payload, scales, *overall = stored
    if payload.dim() == 2:
        yield f"{key}_packed" if formats.format_of(payload) == formats.MXFP4 else key, payload
        yield f"{key}_scale", scales
        for each in overall:
            if len(distinct := each.unique()) > 1:
                raise ValueError(f"{key} has several global scales, and a checkpoint holds one for a matrix")
            yield f"{key}_global_scale", distinct.reciprocal()
    elif is_gpt_oss(model):
        yield f"{key}_blocks", payload.unflatten(-1, (scales.shape[-1], -1))
        yield f"{key}_scales", scales
    else:
        for expert in range(len(payload)):
            keys = split(key, matrix, expert, names)
            for part, *own in zip(keys, *(each[expert].chunk(len(keys)) for each in stored), strict=True):
                yield from tensors(model, part, matrix, tuple(own))
