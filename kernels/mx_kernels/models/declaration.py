"""Derives a ``quantization_config`` from the keys of a checkpoint and the format that each one holds."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

from torch import nn

from mx_kernels.models import drafts, families, selection, stored
from mx_kernels.models.names import JOINED, Matrix, Names, joined_in

_STACK = re.compile(r"(.*\.experts)\.")


def layer_in(key: str) -> str:
    """The checkpoint's name for the layer that holds a key. A stack of experts is one layer."""
    return stack[1] if (stack := _STACK.match(key)) else key.removesuffix(".weight")


def half_joined(quantized: Iterable[str], plain: Iterable[str]) -> dict[str, str]:
    """The layers that vLLM would have to join with a plain one, each with that one."""
    wholes = {whole: name for name in plain if (whole := joined_in(name)) != name}
    return {name: wholes[joined_in(name)] for name in quantized if joined_in(name) in wholes}


class _Ignore:
    """Entries of an ignore list, none of which matches a quantized layer under any name that a loader has for it."""

    def __init__(self, quantized: set[str]) -> None:
        self._quantized, paths = quantized, [name.split(".") for name in quantized]
        self._starts = {".".join(parts[: end + 1]) for parts in paths for end in range(len(parts))}
        self._runs = {name.split(".", cut)[-1] for name in self._starts for cut in range(name.count(".") + 1)}
        self.entries: dict[str, None] = {}

    def layer(self, name: str) -> None:
        if name in self._quantized:
            raise ValueError(f"{name} is quantized under one loader's names and not under another's")
        self.entries[name] = None

    def everything_in(self, name: str) -> None:
        """Loaders put different things before a block, so the pattern has the shortest end of ``name`` that is safe."""
        if name in self._starts:
            raise ValueError(f"only a part of {name} is quantized, and loaders take it in one format")
        parts = name.split(".")
        block = next((max(at - 1, 0) for at, part in enumerate(parts) if part.isdigit()), len(parts) - 1)
        ends = (".".join(parts[at:]) for at in range(block, -1, -1))
        end = next((each for each in ends if each not in self._runs), None)
        self.entries[rf"re:(.*\.)?{re.escape(end)}\..*" if end else rf"re:{re.escape(name)}\..*"] = None

    def around(self, name: str) -> None:
        """The largest module around a layer that holds nothing quantized, if there is one."""
        parts = name.split(".")
        wholes = (".".join(parts[:end]) for end in range(1, len(parts)))
        if whole := next((each for each in wholes if each not in self._starts), None):
            self.everything_in(whole)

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


def quantization_config(
    names: Names, config: dict[str, Any], formats: dict[str, str | None], matrices: dict[str, Matrix]
) -> dict[str, Any]:
    """``formats`` has the key of each tensor with two dimensions or more, and None for one that is plain.

    What is left out is named as the checkpoint has it, for vLLM, and as transformers has it. That includes matrices
    which only vLLM takes for linear layers, such as routers and draft layers.
    """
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
    used = defaultdict(set)
    for key, format in held.items():
        used[matrices[key].layer in stacks if key in matrices else bool(_STACK.match(key))].add(format)
    if any(len(each) > 1 for each in used.values()):
        raise ValueError("a checkpoint has one format for its linear layers and one for its experts; these are mixed")

    ignore = _Ignore({each for name in (*layers, *map(layer_in, held)) for each in _spellings(model, name)})
    heads = selection.heads(model) & layers.keys()
    heads |= {layer_in(key) for key in held if key in matrices and matrices[key].layer in heads}
    if not heads:
        ignore.layer("lm_head")
    for tower in selection.towers(model):
        ignore.everything_in(tower)
    plain = {}
    quantized = set(map(model.get_submodule, layers))
    for name, module in model.named_modules(remove_duplicate=False):
        is_stack = name in stacks or families.has_unrolled_experts(module)
        if module not in quantized and (is_stack or isinstance(module, nn.Linear)):
            plain[name] = is_stack
    for key in sorted(formats.keys() - held.keys()):
        if (name := names.parameter(key)) is None:
            ignore.around(layer_in(key))
        if not (name and isinstance(model.get_submodule(name.rpartition(".")[0]), nn.Embedding)):
            plain[layer_in(key)] = bool(_STACK.match(key))
    for name in [name for name in plain if name.endswith(".q_proj")]:  # vLLM asks for all three, though one is shared.
        siblings = (f"{name.rpartition('.')[0]}.{each}" for each in JOINED["qkv_proj"])
        plain |= dict.fromkeys(siblings, False)
    for name, is_stack in plain.items():
        for each in _spellings(model, name):
            (ignore.everything_in if is_stack else ignore.layer)(each)
    declared = drafts.numbers(config)
    if not any(drafts.is_draft(key, declared) for key in held.keys() - matrices.keys()):
        for layer in (f"layers.{number}" for number in declared):  # vLLM's name for most, whatever the checkpoint's.
            if not ignore.has_quantized(layer):
                ignore.everything_in(layer)
    targets = sorted({rf"re:(.*\.)?{re.escape(name.rpartition('.')[2])}$" for name in heads})
    return stored.compressed_tensors(
        min(used[False] or used[True]), ignore.entries, min(used[True], default=None), targets
    )
