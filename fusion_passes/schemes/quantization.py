"""Reads a config's ``quantization_config``, and answers for one layer at a time."""

import contextlib
import dataclasses
import re
from collections.abc import Iterator, Sequence

from fusion_passes.schemes import dialects
from fusion_passes.schemes.dialects import Config, Dialect, Projection
from fusion_passes.schemes.scheme import UNQUANTIZED, Scheme
from mx_kernels.models.files import method_of, quantization_in
from mx_kernels.models.names import JOINED

_ROOTS = ("language_model.model.", "model.language_model.", "model.", "backbone.")
"""What comes before ``layers`` in a multimodal model, in vLLM and in transformers, and in text models."""


def _spellings(name: str) -> list[str]:
    root = next((root for root in _ROOTS if name.startswith(f"{root}layers.")), None)
    if root is None:
        return list(dict.fromkeys([name, name.removeprefix("language_model.")]))
    return list(dict.fromkeys(each + name.removeprefix(root) for each in (root, *_ROOTS, "")))


@contextlib.contextmanager
def _well_formed() -> Iterator[None]:
    try:
        yield
    except (AttributeError, KeyError, TypeError, re.error) as error:
        problem = f"it lacks {error}" if isinstance(error, KeyError) else str(error)
        problem += f" in {error.pattern!r}" if isinstance(error, re.error) else ""
        raise ValueError(f"the quantization_config is malformed: {problem}") from error


@dataclasses.dataclass(frozen=True)
class Quantization:
    """A checkpoint's quantization. Layers go by vLLM's names for them, or by the checkpoint's.

    A caller that knows which ``format`` a layer holds passes it, and gets a scheme of that format even if the name
    is unknown or leads elsewhere: the most cautious that the config declares, or that of a layer quantized at load.
    """

    method: str | None
    """The ``quant_method``, or None if the checkpoint is not quantized."""
    _dialect: Dialect

    @property
    def schemes(self) -> Sequence[Scheme]:
        return self._dialect.schemes

    def dense(self, name: str | None, format: str | None = None, parts: Sequence[str] | None = None) -> Scheme:
        """``parts`` are the checkpoint's names for the matrices that the layer joins, if ``JOINED`` lacks them."""
        parent, dot, last = (name or "").rpartition(".")
        return self._find(name, [parent + dot + part for part in parts or JOINED.get(last, [last])], False, format)

    def experts(
        self, name: str | None, format: str | None = None, parts: Sequence[str] = ("gate_proj", "up_proj", "down_proj")
    ) -> Scheme:
        """``name`` is the whole layer's, such as ``model.layers.0.mlp.experts``."""
        return self._find(name, [f"{name}.0.{part}" for part in parts], True, format)

    def _find(self, name: str | None, parts: Sequence[str], is_expert: bool, format: str | None) -> Scheme:
        with _well_formed():
            matrices = [Projection(_spellings(part), _spellings(name), is_expert) for part in parts] if name else []
            found = [self._dialect.find(matrix) for matrix in matrices]
        formats = sorted({each.title for each in found})
        if format is not None and {each.weights for each in found} != {format}:
            found = [each for each in self.schemes if each.weights == format] or [Scheme(format)]
        elif format is None and len(formats) != 1:
            raise ValueError(
                f"vLLM needs one format for all of {name}, and the config gives it {' and '.join(formats)}"
            )
        cautious = max(found, key=lambda each: each.weight_only)
        return dataclasses.replace(cautious, rotated=any(each.rotated for each in found))


def read(config: Config) -> Quantization:
    """``config`` is all of a ``config.json``, as ``hf_config.to_dict()`` gives it."""
    with _well_formed():
        if not (found := quantization_in(config)):
            return Quantization(None, Dialect(lambda matrix: UNQUANTIZED, []))
        if not isinstance(method := method_of(found), str) or not method:
            raise KeyError("quant_method")
        reader = dialects.READERS.get(method, dialects.other)
        if config.get("model_type") == "kimi_k3" and found.get("format") == "mxfp4-pack-quantized":
            reader = dialects.mxfp4
        return Quantization(
            method, reader({**found, "quant_method": method}, {**(config.get("text_config") or {}), **config})
        )
