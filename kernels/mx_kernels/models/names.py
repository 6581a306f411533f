"""Where each tensor of a checkpoint belongs in a transformers model, which renames and stacks them as it loads."""

import copy
import re
import tempfile
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from mx_kernels.models import files, selection

EXPERT_NAMES = ("gate_proj", "up_proj", "down_proj")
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
_ONE_EXPERT = re.compile(r"(.*)\.(\d+)\.(\w+)\.weight")
_PARTS = dict(zip((*EXPERT_NAMES, "w1", "w3", "w2"), EXPERT_NAMES * 2, strict=True))


def joined_in(layer: str) -> str:
    """The name of vLLM's layer that holds this one. NVFP4 matrices there are expected to share their global scale."""
    parent, dot, name = layer.rpartition(".")
    return parent + dot + next((whole for whole, parts in (JOINED | _ALSO_JOINED).items() if name in parts), name)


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


def read_skeleton(folder: Path) -> Any:
    """The skeleton of the language model in a folder, with its vision or audio towers if it has any."""
    library, path = transformers(), folder / files.CONFIG
    content = files.read_json(path)
    if not isinstance(kind := content.get("model_type"), str) or kind not in library.CONFIG_MAPPING:
        raise ValueError(f"{path} has model_type={kind!r}, which transformers {library.__version__} does not have")
    mappings = library.MODEL_FOR_CAUSAL_LM_MAPPING, library.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    if not any(library.CONFIG_MAPPING[kind] in mapping for mapping in mappings):
        raise ValueError(f"{folder} has model_type={kind!r}, which is not a causal language model")
    try:
        with tempfile.TemporaryDirectory() as clean:  # transformers does not read a file with a byte order mark.
            files.write_json(Path(clean, files.CONFIG), content)
            config = library.AutoConfig.from_pretrained(clean, trust_remote_code=False)
        config.name_or_path = folder
        classes = [mapping[type(config)] for mapping in mappings if type(config) in mapping]
        return skeleton(next((each for each in classes if each.config_class is type(config)), classes[0]), config)
    except Exception as problem:  # A mistake in a config surfaces as any kind of error.
        raise ValueError(f"{path} does not describe a {kind} model: {type(problem).__name__}: {problem}") from problem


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
    def __init__(self, model: Any) -> None:
        from transformers.conversion_mapping import get_model_conversion_mapping
        from transformers.core_model_loading import WeightConverter

        self.model, self.tensors = model, model.state_dict()
        transforms = get_model_conversion_mapping(model)
        self._converters = [each for each in transforms if isinstance(each, WeightConverter)]
        self._renamings = [each for each in transforms if not isinstance(each, WeightConverter)]

    def _follow(self, key: str) -> tuple[str, str | None]:
        from transformers.core_model_loading import rename_source_key

        prefix = self.model.base_model_prefix
        name, pattern = rename_source_key(key, self._renamings, self._converters, prefix, self.tensors)
        return (key, None) if name not in self.tensors and key in self.tensors else (name, pattern)

    def parameter(self, key: str) -> str | None:
        """The name of the model's tensor that ``key`` is loaded into."""
        name, _ = self._follow(key)
        return name if name in self.tensors else None

    def is_cut(self, name: str) -> bool:
        """Whether one of the model's tensors may be a piece of a checkpoint's, and so have no key of its own."""
        return any(target in name for each in self._converters for target in each.target_patterns[1:])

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
        one = _ONE_EXPERT.fullmatch(key)
        if name not in self.tensors:
            stack = self.parameter(f"{one[1]}.down_proj") if one and one[3] in _PARTS else None
            return self._one_expert(stack, _PARTS[one[3]], int(one[2]), native=False) if one and stack else None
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

    def _one_expert(self, stack: str, part: str, expert: int, native: bool) -> Matrix | None:
        module = self.model.get_submodule(layer := stack.rpartition(".")[0])
        if not selection.is_experts(module) or selection.unfit_experts(module):
            return None
        (count, rows, hidden), (*_, intermediate) = selection.projections(module).values()
        shape = {"down_proj": (hidden, intermediate), "gate_up_proj": (rows, hidden)}.get(part, (intermediate, hidden))
        return Matrix(layer, part, shape, expert, native=native) if expert < count else None
