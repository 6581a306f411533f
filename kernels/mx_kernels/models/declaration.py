"""Derives a ``quantization_config`` from the keys of a checkpoint and the format that each one holds."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

from torch import nn

from mx_kernels.models import drafts, families, selection, stored
from mx_kernels.models.fp8 import Format
from mx_kernels.models.names import JOINED, Matrix, Names, joined_in

_STACK = re.compile(r"(.*\.experts)\.")
_ALL_EXPERTS = r"re:.*\.experts\..*"
Spellings = dict[Format, set[str]]
"""Every name of the layers that are in each format."""


def layer_in(key: str) -> str:
    """The checkpoint's name for the layer that holds a key. A stack of experts is one layer."""
    return stack[1] if (stack := _STACK.match(key)) else key.removesuffix(".weight")


def half_joined(quantized: Iterable[str], plain: Iterable[str]) -> dict[str, str]:
    """The layers that vLLM would have to join with a plain one, each with that one."""
    wholes = {whole: name for name in plain if (whole := joined_in(name)) != name}
    return {name: wholes[joined_in(name)] for name in quantized if joined_in(name) in wholes}


def _ending_in(name: str) -> str:
    return rf"re:(.*\.)?{re.escape(name.rpartition('.')[2])}$"


class _Ignore:
    """Entries of an ignore list, none of which matches a quantized layer under any name that a loader has for it."""

    def __init__(self, quantized: set[str]) -> None:
        self._quantized = quantized
        paths = [name.split(".") for name in {*quantized, *map(joined_in, quantized)}]
        paths += [[*parts[:-1], each] for parts in paths for each in JOINED.get(parts[-1], ())]  # vLLM asks for these.
        self._starts = {".".join(parts[: end + 1]) for parts in paths for end in range(len(parts))}
        self._runs = {name.split(".", cut)[-1] for name in self._starts for cut in range(name.count(".") + 1)}
        self.entries: dict[str, None] = {}

    def layer(self, name: str) -> None:
        if name in self._quantized:
            raise ValueError(f"{name} is quantized under one loader's names and not under another's")
        self.entries[name] = None
        parts = name.split(".")
        wholes = (".".join(parts[:end]) for end in range(1, len(parts)))
        if whole := next((each for each in wholes if each not in self._starts), None):
            self.everything_in(whole)  # vLLM may join or rename what is in it.
        elif name != "lm_head" and not any(map(str.isdigit, parts)) and parts[-1] not in self._runs:
            self.entries[_ending_in(name)] = None  # Outside the blocks, vLLM's layers often have another parent.

    def everything_in(self, name: str) -> None:
        """Loaders put different things before a block, so the pattern has the shortest end of ``name`` that is safe."""
        if name in self._starts:
            raise ValueError(f"only a part of {name} is quantized, and loaders take it in one format")
        parts = name.split(".")
        block = next((max(at - 1, 0) for at, part in enumerate(parts) if part.isdigit()), len(parts) - 1)
        ends = (".".join(parts[at:]) for at in range(block, -1, -1))
        end = next((each for each in ends if each not in self._runs), None)
        self.entries[rf"re:(.*\.)?{re.escape(end)}\..*" if end else rf"re:{re.escape(name)}\..*"] = None

    def has_quantized(self, part: str) -> bool:
        return part in self._runs


def _check_readable(model: Any, quantized: set[str]) -> None:
    """Refuses MX in a layer where some loader would not take it."""
    for name, reason in sorted(selection.sixteen_bit(model, quantized).items()):
        raise ValueError(f"a checkpoint cannot hold {name} quantized, since {reason}")
    plain = [name for name, each in model.named_modules() if isinstance(each, nn.Linear) and name not in quantized]
    for name, other in half_joined(sorted(quantized), plain).items():
        raise ValueError(f"vLLM joins {name} with {other}, so both must be quantized or neither")


def _spellings(model: Any, name: str) -> Iterator[str]:
    """vLLM reads a model that has no head into one that has, where its layers have a prefix."""
    yield name
    prefix = model.base_model_prefix
    if prefix and name.partition(".")[0] in model.base_model._modules and not name.startswith(f"{prefix}."):
        yield f"{prefix}.{name}"


def _plain(names: Names, layers: Iterable[str], keys: Iterable[str]) -> dict[str, bool]:
    """Each name that a loader may have for an unquantized layer, and whether that is a stack of experts.

    vLLM goes by the checkpoint's ``keys``, and also takes routers and draft layers for linear layers.
    """
    model, plain = names.model, {}
    quantized = set(map(model.get_submodule, layers))
    for layer, module in model.named_modules(remove_duplicate=False):
        is_stack = selection.is_experts(module) or families.has_unrolled_experts(module)
        if module not in quantized and (is_stack or isinstance(module, nn.Linear)):
            plain[layer] = is_stack
    for key in keys:
        name = names.parameter(key)
        if not (name and isinstance(model.get_submodule(name.rpartition(".")[0]), nn.Embedding)):
            plain[layer_in(key)] = bool(_STACK.match(key))
    for layer in [each for each in plain if each.endswith(".q_proj")]:  # vLLM asks for all three, though v may be k.
        plain |= dict.fromkeys((f"{layer.rpartition('.')[0]}.{each}" for each in JOINED["qkv_proj"]), False)
    return {each: is_stack for layer, is_stack in plain.items() for each in _spellings(model, layer)}


def _targets(model: Any, format: Format, dense: set[str], heads: set[str]) -> list[str]:
    """``dense`` has every name of each quantized linear layer. vLLM's class for a head is not that of the others.

    vLLM misses a layer in the ignore list if its name there is none that a checkpoint has. It then casts a plain weight
    to FP8, and runs with no scales. So if some are left, the others are listed, and a miss is an error.
    """
    plain = (
        {name for name, each in model.named_modules() if isinstance(each, nn.Linear)} - dense - selection.heads(model)
    )
    is_listed = format not in ("mxfp4", "nvfp4") and plain - selection.sixteen_bit(model, plain).keys()
    return _listed(dense, heads) if is_listed else ["Linear", *_listed(set(), heads)]


def _listed(dense: set[str], heads: set[str]) -> list[str]:
    return sorted(dense | set(map(joined_in, dense))) + sorted(set(map(_ending_in, heads)))


def _groups(model: Any, dense: Spellings, stacks: Spellings, heads: set[str]) -> dict[Format, list[str]]:
    """Each format's targets. Among several formats of one kind of layer, every layer is named."""
    joined: dict[str, Format] = {}
    for format, name in ((format, name) for format, each in dense.items() for name in sorted(each)):
        if (other := joined.setdefault(joined_in(name), format)) != format:
            raise ValueError(f"vLLM joins {name}, which is {format}, with a layer that is {other}")
    groups = {
        format: [_ALL_EXPERTS] if len(stacks) == 1 else sorted(rf"re:{re.escape(name)}(\..*)?$" for name in each)
        for format, each in stacks.items()
    }
    for format, each in dense.items():
        own = _targets(model, format, each, heads) if len(dense) == 1 else _listed(each, heads & each)
        # For vLLM, the class of linear layers takes in the experts.
        groups[format] = own + ([] if "Linear" in own else groups.get(format, []))
    return groups


def quantization_config(
    names: Names, config: dict[str, Any], formats: dict[str, Format | None], matrices: dict[str, Matrix]
) -> dict[str, Any]:
    """``formats`` has the key of each tensor with two dimensions or more, and None for one that is plain."""
    model, held = names.model, {key: format for key, format in formats.items() if format}
    layers = {matrices[key].layer: format for key, format in held.items() if key in matrices}
    stacks = {name for name, each in model.named_modules() if selection.is_experts(each)}
    if stored.is_gpt_oss(model):
        if layers != dict.fromkeys(stacks, "mxfp4"):
            raise ValueError(
                "the loaders of gpt-oss read only MXFP4 in every layer's experts and nowhere else; quantize it with "
                "--weights mxfp4 --only experts, or with weights='mxfp4', experts=True, ignore='self_attn.*'"
            )
        return stored.GPT_OSS
    _check_readable(model, set(layers))
    dense: Spellings = defaultdict(set)
    experts: Spellings = defaultdict(set)
    heads, outputs = set(), selection.heads(model)
    for key, format in held.items():
        layer = matrices[key].layer if key in matrices else layer_in(key)
        (experts if layer in stacks or _STACK.match(key) else dense)[format] |= {
            *_spellings(model, layer),
            *_spellings(model, layer_in(key)),
        }
        heads |= {layer, layer_in(key)} if layer in outputs else set()

    ignore = _Ignore(set().union(*dense.values(), *experts.values()))
    if not heads:
        ignore.layer("lm_head")
    for tower in selection.towers(model):
        ignore.everything_in(tower)
    for name, is_stack in _plain(names, layers, sorted(formats.keys() - held.keys())).items():
        (ignore.everything_in if is_stack else ignore.layer)(name)
    declared = drafts.numbers(config)
    if not any(drafts.is_draft(key, declared) for key in held.keys() - matrices.keys()):
        for layer in (f"layers.{number}" for number in declared):  # vLLM's name for most, whatever the checkpoint's.
            if not ignore.has_quantized(layer):
                ignore.everything_in(layer)
    return stored.compressed_tensors(_groups(model, dense, experts, heads), ignore.entries)
