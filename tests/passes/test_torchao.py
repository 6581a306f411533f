import contextlib

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._inductor.codegen.cpp_utils import DTYPE_TO_CPP

import fusion_passes
from mx_kernels import ops
from mx_kernels.spec import formats
from tests.matrix import matrix
from tests.passes.helpers import Captured, K, error, randn

quantization = pytest.importorskip("torchao.quantization")
workflow = pytest.importorskip("torchao.prototype.mx_formats.inference_workflow")
ELEMENTS = {"mxfp8": torch.float8_e4m3fn, "mxfp4": torch.float4_e2m1fn_x2}


class MLP(nn.Module):
    def __init__(self, format, rounding="rceil", bias=False, **config):
        super().__init__()
        self.gate, self.up, self.down = nn.Linear(K, 96, bias), nn.Linear(K, 96, bias), nn.Linear(96, K, bias)
        config = workflow.MXDynamicActivationMXWeightConfig(
            activation_dtype=ELEMENTS[format],
            weight_dtype=ELEMENTS[format],
            kernel_preference=workflow.KernelPreference.EMULATED,
            scaling_mode=workflow.ScaleCalculationMode(rounding),
            **config,
        )
        quantization.quantize_(self.bfloat16(), config)

    def forward(self, x):
        return self.down(F.silu(self.gate(x)) * self.up(x))

    def oracle(self, x):
        return self.down((F.silu(self.gate(x).float()) * self.up(x).float()).to(x.dtype))


@matrix(format=list(ELEMENTS), rounding=formats.ROUNDINGS, bias=[False, True], dynamic=[False, True])
def test_a_torchao_model_fuses_with_its_own_scale_rule(format, rounding, bias, dynamic):
    model, x = MLP(format, rounding, bias), randn(2, 9, K)
    if dynamic:
        torch._dynamo.mark_dynamic(x, 1)
    captured = Captured(model)
    assert torch.equal(captured(x), model.oracle(x))
    (call,) = captured.calls(ops.act_mul_and_quant)
    assert (call["format"], call["rounding"], call["layout"]) == (format, rounding, "swizzle_128x4")
    assert len(captured.calls(ops.quantize)) == 1


@matrix(given=[torch.float32, torch.float16, torch.bfloat16], bias=[False, True], inside=[False, True])
def test_autocast_narrows_the_input_before_it_is_quantized(given, bias, inside):
    model, x = MLP("mxfp8", bias=bias), randn(2, 9, K, dtype=given)

    def run(x):
        with torch.autocast("cpu", torch.bfloat16) if inside else contextlib.nullcontext():
            return model(x)

    captured = Captured(run)
    with torch.autocast("cpu", torch.bfloat16, enabled=not inside):
        got = captured(x)
    assert torch.equal(got, model.oracle(x.bfloat16())) and len(captured.report.fused) == 1


@pytest.mark.skipif(torch.float8_e8m0fnu not in DTYPE_TO_CPP, reason="Inductor cannot compile torchao's GEMM for a CPU")
def test_through_the_backend():
    model, x = MLP("mxfp8", "floor"), randn(9, K)
    assert error(torch.compile(model, backend="mx_fusion", options={"strict": True})(x), model.oracle(x)) < 5e-3


def test_another_block_size_is_left_to_torchao():
    model = MLP("mxfp8")
    for layer in model.children():
        layer.weight.act_quant_kwargs.block_size, layer.weight.act_quant_kwargs.is_swizzled_scales = 16, False
    report = fusion_passes.explain(model, randn(9, K))
    assert report.fused == report.plain == []
