"""Where each tensor of a checkpoint belongs in a transformers model, which renames and stacks them as it loads."""

import copy
import re
import tempfile
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from mx_kernels.models import files, selection

EXPERT_NAMES = ("gate_proj", "up_proj", "down_proj")
HALVES = {"gate_up_proj": ("gate_proj", "up_proj"), "w13": ("w1", "w3")}
"""The two matrices of an expert that are stored as one, with the gate's rows first."""
JOINED = {
    "qkv_proj": ("q_proj", "k_proj", "v_proj"),
    "gate_up_proj": ("gate_proj", "up_proj"),
    "fused_qkv_a_proj": ("q_a_proj", "kv_a_proj_with_mqa"),
}
"""vLLM's layers that hold several of a checkpoint's matrices."""
_ALSO_JOINED = {
    "in_proj_qkvz": ("in_proj_qkv", "in_proj_z"),
    "in_proj_ba": ("in_proj_b", "in_proj_a"),
    "fused_wqa_wkv": ("wq_a", "wkv"),
    "w13": ("w1", "w3"),
}
_ATTENTION_INPUTS = {
    *(*JOINED["qkv_proj"], *JOINED["fused_qkv_a_proj"], "kv_proj", "query", "key", "value", "wq", "wk", "wv"),
    *("g_proj", "b_proj", "f_a_proj", "g_a_proj", "r_proj", "index_qk_proj"),
}
"""vLLM joins some of these, and which depends on the family."""
ONE_EXPERT = re.compile(r"(.*)\.(\d+)\.(\w+)\.weight")
PARTS = dict(zip((*EXPERT_NAMES, "w1", "w3", "w2"), EXPERT_NAMES * 2, strict=True))


def joined_in(layer: str) -> str:
    """The name of vLLM's layer that holds this one."""
    parent, dot, name = layer.rpartition(".")
    if parent.endswith(".self") and name in ("query", "key", "value"):  # BERT and its kin
        return f"{parent}.qkv_proj"
    return parent + dot + next((whole for whole, parts in (JOINED | _ALSO_JOINED).items() if name in parts), name)


def scale_sharers(layer: str) -> str:
    """The same for all layers that vLLM may join. It keeps only one of their NVFP4 global scales."""
    parent, dot, name = layer.replace(".forget_gate.", ".").rpartition(".")
    is_input = name in _ATTENTION_INPUTS or (name == "gate_proj" and parent.endswith("attn"))
    return f"{parent}{dot}qkv_proj" if is_input else joined_in(layer)


def transformers() -> ModuleType:
    try:
        import transformers
    except ImportError as problem:
        raise ImportError("models need transformers: pip install 'mx-fusion-passes[transformers]'") from problem
    return transformers


def skeleton(model_class: Any, config: Any) -> Any:
    """An unquantized model with no weights."""
    config = copy.deepcopy(config)
    for each in (config, config.get_text_config()):
        vars(each).pop("quantization_config", None)
    with torch.device("meta"):
        return model_class._from_config(config, dtype=torch.bfloat16, experts_implementation="eager")


def _model_class(config: Any) -> Any:
    """The class that ``architectures`` names, as in vLLM, or else the one that transformers' auto classes give."""
    library = transformers()
    for name in config.architectures or ():
        if isinstance(config, getattr(named := getattr(library, name, None), "config_class", None) or ()):
            return named
    mappings = library.MODEL_FOR_CAUSAL_LM_MAPPING, library.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    if not (classes := [mapping[type(config)] for mapping in mappings if type(config) in mapping]):
        raise ValueError(f"architectures={config.architectures} names none of its classes")
    return next((each for each in classes if each.config_class is type(config)), classes[0])


def skeleton_of(content: dict[str, Any], origin: object) -> Any:
    """The skeleton of the model that the content of a ``config.json`` describes. ``origin`` is for messages."""
    library = transformers()
    if not isinstance(kind := content.get("model_type"), str) or kind not in library.CONFIG_MAPPING:
        raise ValueError(f"{origin} has model_type={kind!r}, which transformers {library.__version__} does not have")
    try:
        with tempfile.TemporaryDirectory() as clean:  # transformers does not read a file with a byte order mark.
            files.write_json(Path(clean, files.CONFIG), content)
            config = library.AutoConfig.from_pretrained(clean, trust_remote_code=False)
        return skeleton(_model_class(config), config)
    except Exception as problem:  # A mistake in a config surfaces as any kind of error.
        cause = f"{type(problem).__name__}: {problem}"
        raise ValueError(f"{origin} does not describe a {kind} model: {cause}") from problem


def read_skeleton(folder: Path) -> Any:
    model = skeleton_of(files.read_json(folder / files.CONFIG), folder / files.CONFIG)
    model.config.name_or_path = folder
    return model


@dataclass(frozen=True)
class Matrix:
    """A checkpoint's tensor that is a linear layer's weight, one expert's, or a stack of them."""

    layer: str
    part: str
    """"weight", or for experts "gate_proj", "up_proj", "gate_up_proj" or "down_proj"."""
    shape: tuple[int, ...]
    """``[N, K]``, or ``[E, N, K]`` for a stack."""
    expert: int | None = None
    transposed: bool = False
    """Whether a stack is stored as ``[E, K, N]``."""
    native: bool = True
    """Whether transformers' own loader knows this name."""


class Names:
    def __init__(self, model: Any, loaded_with: Iterable[Any] = ()) -> None:
        """``loaded_with`` has the transforms that a model met as it loaded, so its towers get their prefix back."""
        from transformers.conversion_mapping import get_model_conversion_mapping
        from transformers.core_model_loading import PrefixChange, WeightConverter

        self.model, self.tensors = model, model.state_dict()
        transforms = get_model_conversion_mapping(model)
        self._converters = [each for each in transforms if isinstance(each, WeightConverter)]
        self._renamings = [each for each in transforms if not isinstance(each, WeightConverter)]
        # What revert_weight_conversion would find by itself, with a walk over the whole model for each call.
        used = [(each.scope_prefix, each.source_patterns) for each in loaded_with if each.scope_prefix]
        model._weight_conversions = [
            each
            for each in get_model_conversion_mapping(model, add_legacy=False)
            if not isinstance(each, PrefixChange) or (each.scope_prefix, each.source_patterns) in used
        ]

    def _follow(self, key: str) -> tuple[str, str | None]:
        from transformers.core_model_loading import rename_source_key

        prefix = self.model.base_model_prefix
        name, pattern = rename_source_key(key, self._renamings, self._converters, prefix, self.tensors)
        return (key, None) if name not in self.tensors and key in self.tensors else (name, pattern)

    def parameter(self, key: str) -> str | None:
        """The name of the model's tensor that ``key`` is loaded into."""
        name, _ = self._follow(key)
        return name if name in self.tensors else None

    def is_converted(self, key: str) -> bool:
        """Whether transformers does more to a tensor than rename it."""
        return self._follow(key)[1] is not None

    def pieces(self, key: str) -> int:
        """How many tensors transformers makes of a layer's weight that it stacks, cuts or permutes. Otherwise 0."""
        name, pattern = self._follow(key)
        found = (each for each in self._converters if pattern in each.source_patterns and name in self.tensors)
        return next((len(each.target_patterns) for each in found if str(pattern).endswith(".weight")), 0)

    def ties(self) -> list[list[str]]:
        """The names of each parameter that has several."""
        groups = defaultdict(list)
        for name, parameter in self.model.named_parameters(remove_duplicate=False):
            groups[id(parameter)].append(name)
        return [each for each in groups.values() if len(each) > 1]

    def is_dropped(self, key: str) -> bool:
        """Whether transformers knowingly skips a key, as it does those of draft layers."""
        patterns = self.model._keys_to_ignore_on_load_unexpected or ()
        return self.parameter(key) is None and any(re.search(each, key) for each in patterns)

    def reverted(self, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        """Some of the model's tensors as the family's checkpoints hold them."""
        from transformers.core_model_loading import revert_weight_conversion

        return revert_weight_conversion(self.model, tensors)

    def keys(self, name: str) -> dict[str, Tensor]:
        """The same for one of them, with no values."""
        return self.reverted({name: self.tensors[name]})

    def matrix(self, key: str, shape: tuple[int, ...]) -> Matrix | None:
        """None for any other tensor, and for a matrix that transformers rearranges in a way of its family's own."""
        name, pattern = self._follow(key)
        one = ONE_EXPERT.fullmatch(key)
        if name not in self.tensors:
            stack = self.parameter(f"{one[1]}.down_proj") if one and one[3] in PARTS else None
            return self._one_expert(stack, PARTS[one[3]], int(one[2]), native=False) if one and stack else None
        layer, _, part = name.rpartition(".")
        module = self.model.get_submodule(layer)
        converter = next((each for each in self._converters if pattern in each.source_patterns), None)
        operations, sources = (converter.operations, converter.source_patterns) if converter else ([], [None])
        steps = [type(each).__name__ for each in operations]
        if isinstance(module, nn.Linear) and part == "weight" and not steps:
            return Matrix(layer, part, tuple(module.weight.shape))
        if not selection.is_experts(module) or selection.unfit_experts(module):
            return None
        if (wanted := selection.projections(module).get(part)) is None:
            return None
        if one and not module.is_transposed and steps in (["MergeModulelist"], ["MergeModulelist", "Concatenate"]):
            part = EXPERT_NAMES[sources.index(pattern)] if len(sources) == 2 else part
            return self._one_expert(name, part, int(one[2]), native=True)
        if steps == ["Transpose"] and {operations[0].dim0, operations[0].dim1} == {1, 2}:
            flipped = not operations[0].check_dims or shape != self.tensors[name].shape
            return Matrix(layer, part, wanted, transposed=flipped != module.is_transposed)
        return None if steps else Matrix(layer, part, wanted, transposed=module.is_transposed)

    def matrices(self, shapes: dict[str, tuple[int, ...]]) -> dict[str, Matrix]:
        return {key: found for key, shape in shapes.items() if (found := self.matrix(key, shape))}

    def _one_expert(self, stack: str, part: str, expert: int, native: bool) -> Matrix | None:
        module = self.model.get_submodule(layer := stack.rpartition(".")[0])
        if not selection.is_experts(module) or selection.unfit_experts(module):
            return None
        (count, rows, hidden), (*_, intermediate) = selection.projections(module).values()
        shape = {"down_proj": (hidden, intermediate), "gate_up_proj": (rows, hidden)}.get(part, (intermediate, hidden))
        return Matrix(layer, part, shape, expert, native=native) if expert < count else None
