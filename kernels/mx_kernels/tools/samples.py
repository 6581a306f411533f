"""Weights in each format that a GEMM takes, for the commands that time and check the kernels."""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from mx_kernels.ops.functional import dequantize_stored, quantize_weight
from mx_kernels.spec import formats, fp8, nvfp4
from mx_kernels.spec.formats import FP8, FP8_BLOCK


class Sample(NamedTuple):
    arguments: dict[str, Any]
    """Those of ``prepare_weight``."""

    def values(self, layout: str) -> Tensor:
        """In float64, as a GEMM multiplies them in this layout."""
        if self.arguments["format"] == FP8.name:
            payload, scales, _, block = self.arguments.values()
            return fp8.dequantize(payload, scales, block, torch.float64)
        stored = tuple(each for each in self.arguments.values() if isinstance(each, Tensor))
        is_rounded = self.arguments["format"] == formats.NVFP4.name and layout == formats.FOLDED
        return nvfp4.rounded(*stored) if is_rounded else dequantize_stored(stored, torch.float64)


def _in_fp8(values: Tensor, block: fp8.Block | None) -> Sample:
    """The scales are no powers of two, or blocks would become MXFP8."""
    (n, k), (rows, columns) = values.shape, block or (1, values.shape[1])
    padded = F.pad(values.float(), (0, -k % columns, 0, -n % rows))
    blocks = padded.unflatten(0, (-1, rows)).unflatten(2, (-1, columns))
    scales = blocks.abs().amax((1, 3)) / (FP8.largest - 1)
    payload = (blocks / scales[:, None, :, None]).view(padded.shape)[:n, :k].to(FP8.dtype)
    return Sample({"payload": payload, "scales": scales if block else scales[:, 0], "format": FP8.name, "block": block})


def quantized(values: Tensor, format: str) -> Sample:
    """``format`` is one of ``GEMM_FORMATS``. No block of ``values`` may be all zeros."""
    if format in formats.FP8_FORMATS:
        return _in_fp8(values, (FP8_BLOCK.block,) * 2 if format == FP8_BLOCK.name else None)
    stored = quantize_weight(values, format)
    return Sample(dict(zip(("payload", "scales", "global_scale"), stored, strict=False), format=format))
