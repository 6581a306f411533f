"""The producers' operators, made to launch their Triton kernels whatever the device."""

from unittest import mock

import torch

from mx_kernels import ops
from mx_kernels.backends.triton import fold  # noqa: F401
from mx_kernels.spec.formats import Format


def _launching(operator):
    def run(*arguments):
        with mock.patch.object(torch.Tensor, "is_cuda", True):
            return operator(*(each.name if isinstance(each, Format) else each for each in arguments))

    return run


quantize = _launching(ops.quantize)
act_mul_and_quant = _launching(ops.act_mul_and_quant)
rms_norm_and_quant = _launching(ops.rms_norm_and_quant)
add_rms_norm_and_quant = _launching(ops.add_rms_norm_and_quant)
