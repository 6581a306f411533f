"""One reader for each kind of ``quantization_config``. Each matches names by the rules that vLLM has for that kind."""

import dataclasses
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

from fusion_passes.schemes.scheme import FP8_BLOCK, UNQUANTIZED, Activations, Scheme
from mx_kernels.spec.formats import BLOCK

Config = Mapping[str, Any]


class Projection(NamedTuple):
    """One matrix of a checkpoint, with every spelling of its name and of the layer that vLLM joins it into."""

    own: Sequence[str]
    joined: Sequence[str]
    is_expert: bool

    @property
    def names(self) -> list[str]:
        return [*self.joined, *self.own]

    @property
    def is_head(self) -> bool:
        return self.own[0].endswith("lm_head")


class Dialect(NamedTuple):
    find: Callable[[Projection], Scheme]
    schemes: Sequence[Scheme]
    """Every scheme that the config declares."""


def _listed(config: Config, *keys: str) -> list[str]:
    """The names under the first of ``keys`` that has any."""
    key = next((key for key in keys if config.get(key)), None)
    names = config[key] if key else []
    if not isinstance(names, list | tuple) or not all(isinstance(name, str) for name in names):
        raise TypeError(f"{key} is not a list of names")
    return list(names)


def _block(config: Config, key: str) -> tuple[int, int] | None:
    """The shape of FP8 blocks. Older releases of compressed-tensors write it as "128x128"."""
    if not (given := config.get(key)):
        return None
    sizes = [int(each) for each in given.split("x")] if re.fullmatch(r"\d+x\d+", str(given)) else given
    if not isinstance(sizes, list | tuple) or [type(each) for each in sizes] != [int, int] or min(sizes) < 1:
        raise TypeError(f"{key} is {given!r}, not two positive whole numbers")
    return sizes[0], sizes[1]


def _named(names: Sequence[str], patterns: Iterable[str]) -> bool:
    """Each pattern is a whole name, or ``re:`` and an expression for the start of one."""
    return any(
        any(re.match(pattern[3:], name) for name in names) if pattern.startswith("re:") else pattern in names
        for pattern in patterns
    )


def _has_class(matrix: Projection, target: str) -> bool:
    return not matrix.is_head and target in (
        ("Linear", "RoutedExperts", "FusedMoE") if matrix.is_expert else ["Linear"]
    )


def _group_scheme(group: Config, format: str) -> Scheme:
    if not (weights := group.get("weights")):
        return UNQUANTIZED
    bits, size, is_float = weights.get("num_bits", 8), weights.get("group_size"), weights.get("type") == "float"
    name = f"{'fp' if is_float else 'int'}{bits}"
    strategy = weights.get("strategy") or ("tensor" if size is None else "channel" if size == -1 else "group")
    activations: Activations = "quantized" if group.get("input_activations") else "16-bit"
    is_float &= weights.get("symmetric", True)
    if is_float and bits == 8 and strategy in ("tensor", "channel", "block"):
        return Scheme("fp8", activations, block=_block(weights, "block_structure") if strategy == "block" else None)
    if is_float and strategy in ("group", "tensor_group"):
        scales = weights.get("scale_dtype")
        powers = "uint8" in str(scales) if scales else (group.get("format") or format) != "float-quantized"
        if size == BLOCK and (bits == 4 or (bits == 8 and powers)):
            name = f"mx{name}"
        elif (size, bits) == (16, 4):
            name = "nvfp4"
    if name == "fp8":
        name = f"fp8 with a scale for each {strategy}" if is_float else "fp8 with zero points"
    return Scheme(name, activations)


def compressed_tensors(config: Config, model: Config) -> Dialect:
    """A target that names a layer wins over one that names its class. Of two groups with one target, the last wins."""
    groups, ignore = (config.get("config_groups") or {}).values(), _listed(config, "ignore")
    targets = {
        target: _group_scheme(group, config.get("format") or "")
        for group in groups
        for target in _listed(group, "targets")
    }
    transforms = ((config.get("transform_config") or {}).get("config_groups") or {}).values()
    rotations = [step for each in transforms for step in each.get("apply") or () if step["location"] == "input"]

    def rotates(step: Config, matrix: Projection) -> bool:
        chosen, spared = (
            [step[key]] if isinstance(step.get(key), str) else _listed(step, key) for key in ("targets", "ignore")
        )
        by_class = any(_has_class(matrix, target) for target in chosen)
        return (by_class or _named(matrix.own, chosen)) and not _named(matrix.own, spared)

    def find(matrix: Projection) -> Scheme:
        names = matrix.own if matrix.is_expert else matrix.names
        found = [each for target, each in targets.items() if _named(names, [target])]
        found += (each for target, each in targets.items() if _has_class(matrix, target))
        if not found or _named(names, ignore):
            return UNQUANTIZED
        return dataclasses.replace(found[0], rotated=any(rotates(step, matrix) for step in rotations))

    return Dialect(find, [dataclasses.replace(each, rotated=bool(rotations)) for each in targets.values()])


def mxfp4(config: Config, model: Config) -> Dialect:
    """gpt-oss's, where only the experts are quantized. vLLM gives Kimi K3's compressed-tensors config this name too."""
    groups = compressed_tensors(config, model).schemes
    experts = groups[0] if groups else Scheme("mxfp4", "quantized" if "activation_scheme" in config else "undeclared")
    return Dialect(lambda matrix: experts if matrix.is_expert else UNQUANTIZED, [experts])


_ALGORITHMS = {
    "MXFP8": Scheme("mxfp8"),
    "NVFP4": Scheme("nvfp4"),
    "W4A16_NVFP4": Scheme("nvfp4", "16-bit"),
    "FP8": Scheme("fp8"),
    "FP8_PER_CHANNEL_PER_TOKEN": Scheme("fp8"),
    "W8A16_FP8": Scheme("fp8", "16-bit"),
    "FP8_PB_WO": Scheme("fp8", block=FP8_BLOCK),  # vLLM quantizes its activations, whatever the name says.
    "FP8_BLOCK_SCALES": Scheme("fp8", block=FP8_BLOCK),
}


def _algorithm(name: str) -> Scheme:
    return _ALGORITHMS.get(name.upper(), Scheme(f"ModelOpt {name}"))


def modelopt(config: Config, model: Config) -> Dialect:
    """MiniMax's ``mxfp8`` is this with other keys. An excluded name is any part of a layer's, or a wildcard."""
    inner = config.get("quantization") or config
    algorithm = "MXFP8" if config.get("quant_method") == "mxfp8" else inner["quant_algo"]
    groups = (config.get("config_groups") or {}).values()
    if algorithm == "NVFP4" and groups and not any(each.get("input_activations") for each in groups):
        algorithm = "W4A16_NVFP4"
    excluded = _listed(inner, "ignore", "exclude_modules", "ignored_layers")
    mixed = {name: _algorithm(each["quant_algo"]) for name, each in (inner.get("quantized_layers") or {}).items()}
    dense, experts = _algorithm(algorithm), _algorithm(inner.get("moe_quant_algo") or algorithm)

    def find(matrix: Projection) -> Scheme:
        if any(each in name or fnmatchcase(name, each) for each in excluded for name in matrix.names):
            return UNQUANTIZED
        if mixed:
            return next((mixed[name] for name in matrix.names if name in mixed), UNQUANTIZED)
        return experts if matrix.is_expert else dense

    return Dialect(find, list(dict.fromkeys(mixed.values() or (dense, experts))))


def _quark_scheme(layer: Config) -> Scheme:
    if not (weight := layer.get("weight")):
        return UNQUANTIZED
    activations: Activations = "quantized" if layer.get("input_tensors") else "16-bit"
    if not isinstance(weight, Mapping):
        name = "Quark's NVFP4" if weight[0].get("group_size") == 16 else "Quark's two-stage format"
    else:
        in_groups = (weight.get("group_size"), weight.get("scale_format")) == (BLOCK, "e8m0")
        block, powers = _block(weight, "block_size"), weight.get("scale_type") == "float8_e8m0fnu"
        is_mx = in_groups or (powers and block and block[1] == BLOCK)
        name = ("mx" if is_mx else "") + weight["dtype"].removesuffix("_e4m3")
        if name == "fp8" and weight.get("qscheme") == "per_block":
            return Scheme(name, activations, block=block, powers_of_two=powers)
        if name == "fp8" and weight.get("qscheme") == "per_channel" and weight.get("ch_axis") in (1, -1):
            raise ValueError("Quark's ch_axis gives FP8 weights a scale for each column, which vLLM would read as rows")
        if name == "fp8" and weight.get("qscheme") == "per_group":
            name = "fp8 with a scale for each group"
    return Scheme(name, activations)


def quark(config: Config, model: Config) -> Dialect:
    """Only the checkpoint's tensors say which layers are rotated, so a config that may rotate marks every dense one."""
    default, excluded = _quark_scheme(config.get("global_quant_config") or {}), _listed(config, "exclude")
    layers = {pattern: _quark_scheme(each) for pattern, each in (config.get("layer_quant_config") or {}).items()}
    rotated = any(
        step.get("name") == "rotation" and (step.get("online_r1_rotation") or step.get("r4", True))
        for step in config.get("algo_config") or ()
    )

    def find(matrix: Projection) -> Scheme:
        if _named(matrix.names, excluded):
            return UNQUANTIZED
        found = (each for pattern, each in layers.items() if any(fnmatchcase(name, pattern) for name in matrix.names))
        return dataclasses.replace(next(found, default), rotated=rotated and not matrix.is_expert)

    return Dialect(find, [dataclasses.replace(each, rotated=rotated) for each in (default, *layers.values())])


def _inc_scheme(layer: Config) -> Scheme:
    if (bits := layer["bits"]) >= 16:
        return UNQUANTIZED
    kind, wide = layer.get("data_type", "int"), layer.get("act_bits")
    activations: Activations = "undeclared" if wide is None else "16-bit" if wide >= 16 else "quantized"
    family = "mxfp" if "mx_fp" in kind else "AutoRound's NVFP" if "nv_fp" in kind else kind.rstrip("0123456789")
    if (family, bits) == ("fp", 8):
        return Scheme("fp8", block=_block(layer, "group_size"))
    return Scheme(f"{family}{bits}", activations)


def inc(config: Config, model: Config) -> Dialect:
    """AutoRound's. A key of ``extra_config`` is a name, the end of one, or an expression."""
    default, blocks = _inc_scheme(config), config.get("block_name_to_quantize") or config.get("to_quant_block_names")
    starts = tuple(blocks.split(",") if isinstance(blocks, str) else blocks or [""])
    extra = {key: _inc_scheme({**config, **each}) for key, each in (config.get("extra_config") or {}).items()}
    expressions = [key for key in extra if set(key) & set("*+?^$()[]{}|\\")]

    def find(matrix: Projection) -> Scheme:
        keys = [key for key in extra for name in matrix.names if f".{name}".endswith(f".{key}")]
        keys += (key for key in expressions for name in matrix.names if re.search(key, name))
        if keys:
            return extra[keys[0]]
        return default if not matrix.is_head and any(name.startswith(starts) for name in matrix.names) else UNQUANTIZED

    return Dialect(find, list(dict.fromkeys([default, *extra.values()])))


def fp8(config: Config, model: Config) -> Dialect:
    """FP8, but for DeepSeek V4's experts, V4.1's blocks of 32 x 32, and experts that say they are stored as MXFP4."""
    family, stored = str(model.get("model_type")), config.get("store_dtype") or config.get("expert_dtype")
    has_fp4 = family.startswith("deepseek_v4") and (model.get("expert_dtype") or stored or "fp4") == "fp4"
    block = _block(config, "weight_block_size")
    powers = block is not None and (has_fp4 or config.get("scale_fmt") == "ue8m0")
    dense = experts = Scheme("fp8", block=block, powers_of_two=powers)
    if has_fp4 or stored == "mxfp4":
        experts = _algorithm(algorithm) if (algorithm := config.get("moe_quant_algo")) else Scheme("mxfp4")
    if has_fp4 and family.startswith("deepseek_v41") and block == (BLOCK, BLOCK):
        dense = Scheme("mxfp8")
    return _all_but_ignored(config, dense, experts)


def fbgemm_fp8(config: Config, model: Config) -> Dialect:
    """A scale for each row. vLLM has no method for its experts."""
    return _all_but_ignored(config, Scheme("fp8"), UNQUANTIZED)


def _all_but_ignored(config: Config, dense: Scheme, experts: Scheme) -> Dialect:
    ignored = set(_listed(config, "ignored_layers", "modules_to_not_convert"))

    def find(matrix: Projection) -> Scheme:
        if matrix.is_head or ignored.intersection(matrix.names):
            return UNQUANTIZED
        return experts if matrix.is_expert else dense

    return Dialect(find, [each for each in dict.fromkeys((dense, experts)) if each != UNQUANTIZED])


def other(config: Config, model: Config) -> Dialect:
    """A method that holds no weights of ours, such as AWQ or GPTQ."""
    scheme = Scheme(config["quant_method"], "undeclared")
    return Dialect(lambda matrix: UNQUANTIZED if matrix.is_head else scheme, [scheme])


READERS: dict[str, Callable[[Config, Config], Dialect]] = {
    "compressed-tensors": compressed_tensors,
    "mxfp4": mxfp4,
    "gpt_oss_mxfp4": mxfp4,
    "modelopt": modelopt,
    "mxfp8": modelopt,
    "quark": quark,
    "auto-round": inc,
    "inc": inc,
    "fp8": fp8,
    "deepseek_v4_fp8": fp8,
    "fbgemm_fp8": fbgemm_fp8,
}
