"""The MI355 rewrite on AITER's own Triton kernels, compiled for the Hopper card that is here.

Set MX_TEST_AITER to a checkout of ROCm/aiter; commit e4048607 is known to work. A block of vLLM's layers is traced with
a symbolic M, and its graph runs before and after the pass. AITER's two quantizers, its two Triton GEMMs and its weight
shuffle are real but for one cast, as are vLLM's operator and our kernels. The assembly GEMM and the HIP quantizer need
an AMD GPU, and stay stand-ins.
"""

import collections
import functools
import importlib
import importlib.util
import os
import sys
import types
from unittest import mock

import pytest
import torch
from torch import nn

from mx_kernels import ops
from mx_kernels.spec import reference
from mx_kernels.spec.formats import MXFP4
from tests import vendors
from tests.passes.helpers import Captured, assert_same_bytes, error

DEVICE, HIDDEN, INNER, EPS = "cuda", 2048, 2048, 1e-6
ROWS = (256, 65, 64, 33, 32, 31, 8, 1)
"""Both sides of each M at which vLLM changes its kernel or its layout of scales."""
WATCHED = {
    "aiter.ops.triton.activation": ("act_mul_and_mxfp4_quant",),
    "aiter.ops.triton.quant": ("dynamic_mxfp4_quant",),
    "aiter.ops.triton.gemm_afp4wfp4": ("gemm_afp4wfp4", "gemm_afp4wfp4_preshuffle"),
    "aiter": ("gemm_a4w4", "per_1x32_f4_quant_hip"),
}
pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif("MX_TEST_AITER" not in os.environ, reason="set MX_TEST_AITER to a checkout of AITER"),
    pytest.mark.skipif(importlib.util.find_spec("vllm") is None, reason="needs vLLM"),
]


def import_aiter(patch):
    """Its Triton half alone, with the tiles that it has for gfx950."""
    patch.syspath_prepend(os.environ["MX_TEST_AITER"])
    patch.setenv("AITER_TRITON_ONLY", "1")
    dtypes = types.SimpleNamespace(fp8=torch.float8_e4m3fn)  # These two modules would ask ROCm for the GPU.
    patch.setitem(sys.modules, "aiter.utility", types.SimpleNamespace(dtypes=dtypes))
    patch.setitem(sys.modules, "aiter.jit.utils.chip_info", types.SimpleNamespace(get_gfx=lambda: "gfx950"))
    aiter = importlib.import_module("aiter")
    aiter.dtypes = dtypes
    aiter.gemm_a4w4, aiter.per_1x32_f4_quant_hip = vendors.gemm_a4w4, vendors.per_1x32_f4_quant_hip
    importlib.import_module("aiter.ops.triton.utils._triton.arch_info")._CACHED_ARCH = "gfx950"


def drop_amds_launch_option(patch):
    def launch(run, *args, waves_per_eu, **kwargs):
        return run(*args, **kwargs)

    for kernel in (
        importlib.import_module("aiter.ops.triton.activation")._act_mul_and_dynamic_mxfp4_quant_kernel,
        importlib.import_module("aiter.ops.triton.quant.quant")._dynamic_mxfp4_quant_kernel,
    ):
        patch.setattr(kernel, "run", functools.partial(launch, kernel.run))


def cast_exponents_as_amd_does():
    """The quantizers cast a negative float to uint8, which is undefined. It wraps on gfx950, and gives 0 on NVIDIA."""
    function = importlib.import_module("aiter.ops.triton._triton_kernels.quant.quant")._mxfp4_quant_op
    cast = "scale_e8m0_unbiased.to(tl.uint8)"
    assert function.src.count(cast) == 1
    function._unsafe_update_src(function.src.replace(cast, "scale_e8m0_unbiased.to(tl.int32).to(tl.uint8)"))


def register_vllms_operator():
    """vLLM does so itself only under ROCm."""
    from vllm import _aiter_ops
    from vllm.utils.torch_utils import direct_register_custom_op

    name = "rocm_aiter_mxfp4_gemm_dynamic_quant"
    body, fake = (getattr(_aiter_ops, f"_{name}_{each}") for each in ("impl", "fake"))
    direct_register_custom_op(name, body, [], fake, dispatch_key=DEVICE.upper())


@pytest.fixture(scope="module")
def calls():
    """Counts the calls of AITER's functions."""
    counted = collections.Counter()

    def count(function, *args, **kwargs):
        counted[function.__name__] += 1
        return function(*args, **kwargs)

    with pytest.MonkeyPatch.context() as patch:
        register_vllms_operator()
        import_aiter(patch)
        drop_amds_launch_option(patch)
        cast_exponents_as_amd_does()
        for path, names in WATCHED.items():
            importlib.import_module(path)
            for name in names:
                patch.setattr(sys.modules[path], name, functools.partial(count, getattr(sys.modules[path], name)))
        yield counted
    for name in [name for name in sys.modules if name.partition(".")[0] == "aiter"]:
        del sys.modules[name]


def randn(*shape):
    return torch.randn(shape).bfloat16().to(DEVICE)


def rounded(x, rounding):
    return reference.dequantize(*reference.quantize(x, MXFP4, rounding, "row_major"), "row_major", torch.float64)


class Projection(nn.Module):
    """An MXFP4 weight, which vLLM's kernel for AITER prepares and multiplies."""

    def __init__(self, n, k, assembly):
        from vllm._aiter_ops import rocm_aiter_ops
        from vllm.model_executor.kernels.linear.mxfp4.aiter import AiterMxfp4LinearKernel

        super().__init__()
        parts = reference.quantize(randn(n, k) * k**-0.5, MXFP4, "even", "row_major")
        self.values = reference.dequantize(*parts, "row_major", torch.float64)
        self.weight, self.weight_scale = (nn.Parameter(each, requires_grad=False) for each in parts)
        self.kernel = AiterMxfp4LinearKernel.__new__(AiterMxfp4LinearKernel)  # Its constructor insists on ROCm.
        vars(self.kernel).update(
            asm_gemm_supported=assembly, use_asm_gemm=False, is_hadamard_fused=False, out_dtype=torch.bfloat16
        )
        with mock.patch.object(rocm_aiter_ops, "is_asm_fp4_gemm_tuned", lambda *shape: True, create=True):
            self.kernel.process_weights_after_loading(self)
        assert self.kernel.use_asm_gemm == assembly

    def forward(self, x):
        return self.kernel.apply_weights(self, x)


class Sites(nn.Module):
    """The three kinds of site in a decoder layer. Each has its own input, so that no error reaches another."""

    NAMES = ("norm", "add and norm", "activation")

    def __init__(self, assembly):
        super().__init__()
        shapes = (1024, HIDDEN), (2 * INNER, HIDDEN), (HIDDEN, INNER)
        self.layers = nn.ModuleList(Projection(n, k, assembly) for n, k in shapes)
        self.norm_weight = nn.Parameter(1 + randn(HIDDEN) / 4, requires_grad=False)

    def forward(self, x, residual, gate_up):
        from vllm import ir
        from vllm.model_executor.layers.activation import SiluAndMul

        added, total = ir.ops.fused_add_rms_norm(x, residual, self.norm_weight, EPS)
        inputs = ir.ops.rms_norm(x, self.norm_weight, EPS), added, SiluAndMul.forward_native(gate_up)
        return [layer(each) for layer, each in zip(self.layers, inputs, strict=True)], total

    def specified(self, x, residual, gate_up, assembly):
        """Each site's product in float64: with its input as it is, and with that quantized by the reference.

        AITER's fused activation quantizes from float32, where ours rounds to 16 bits first.
        """
        rounding, gate_up = ("rceil", gate_up) if assembly else ("even", gate_up.float())
        norms = (reference.rms_norm(x, self.norm_weight, EPS, each)[0] for each in (None, residual))
        pairs = zip((*norms, reference.act_mul(*gate_up.chunk(2, -1))), self.layers, strict=True)
        return [(x.double() @ layer.values.T, rounded(x, rounding) @ layer.values.T) for x, layer in pairs]


@pytest.mark.parametrize("m", [256, 31, 1])
def test_our_quantizer_writes_aiters_bytes(calls, m):
    from aiter.ops.triton.quant import dynamic_mxfp4_quant

    sizes = 2.0 ** torch.randint(-12, 13, (m, HIDDEN // 32)).repeat_interleave(32, 1)
    x = randn(m, HIDDEN) * sizes.bfloat16().to(DEVICE)
    ours, theirs = ops.quantize(x, "mxfp4", "even", "row_major"), dynamic_mxfp4_quant(x)
    differing = [int((a != b).sum()) for a, b in zip(ours, theirs, strict=True)]
    print(f"\nAITER, M={m}: {differing[0]} bytes of the payload and {differing[1]} scales differ from ours")
    assert_same_bytes(ours, theirs)


def expected_calls(assembly, m):
    """Before the pass, and after it."""
    if not assembly:
        return {"dynamic_mxfp4_quant": 3, "gemm_afp4wfp4": 3}, {"act_mul_and_mxfp4_quant": 1, "gemm_afp4wfp4": 3}
    gemms = {"gemm_afp4wfp4_preshuffle" if m <= 64 else "gemm_a4w4": 3}
    return {"per_1x32_f4_quant_hip": 3, **gemms}, gemms


@pytest.mark.parametrize("assembly", [False, True], ids=["triton", "preshuffled"])
def test_the_pass_leaves_each_product_as_it_was(calls, monkeypatch, assembly):
    """A fused kernel rounds less often, which flips a few elements that lie near a tie. A wrong layout is 100% off."""
    from vllm import ir
    from vllm._aiter_ops import rocm_aiter_ops

    from fusion_passes.integrations.vllm.passes.graph_pass import VllmFusionPass

    monkeypatch.setattr(rocm_aiter_ops, "is_triton_gemm_afp4wfp4_presh_ws_tuned", lambda *shape: True)
    torch._dynamo.reset()
    model, faults = Sites(assembly), []
    graphs = [Captured(model, fusion=VllmFusionPass(None, True, False, disable=off)) for off in (("act", "norm"), ())]
    print(f"\nAITER's {'preshuffled' if assembly else 'Triton'} GEMM; relative errors")
    print("   M  site          after-before  after-reference | from unquantized: before   after")
    for m in ROWS:
        inputs, results, seen = (randn(m, HIDDEN), randn(m, HIDDEN), randn(m, 2 * INNER) * 2), [], []
        for each in inputs:
            torch._dynamo.maybe_mark_dynamic(each, 0)
        for graph in graphs:
            calls.clear()
            with torch.no_grad(), ir.enable_torch_wrap(True):
                results.append(graph(*inputs))
            seen.append(dict(calls))
        (before, first_sum), (after, second_sum) = results
        if tuple(seen) != expected_calls(assembly, m) or not torch.equal(first_sum, second_sum):
            faults.append((m, seen, error(second_sum, first_sum)))
        specified = model.specified(*inputs, assembly)
        for name, old, new, (exact, spec) in zip(Sites.NAMES, before, after, specified, strict=True):
            old, new = old.double(), new.double()
            moved, off, cost, new_cost = error(new, old), error(new, spec), error(old, exact), error(new, exact)
            print(f"{m:4}  {name:13} {moved:12.4f}  {off:15.4f} | {cost:24.4f} {new_cost:7.4f}", flush=True)
            if not (off < 2e-2 and moved < cost and new_cost < 1.1 * cost):
                faults.append((m, name))
    assert not faults
    assert [len(graph.graphs) for graph in graphs] == [2, 2], "one graph serves every M but 1, which Dynamo sets apart"
    assert [(len(graph.report.fused), len(graph.report.skipped)) for graph in graphs] == [(0, 6), (6, 0)]
