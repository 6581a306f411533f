import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn

import mx_kernels as mx
from mx_kernels import ops
from mx_kernels.spec import formats, reference
from tests.matrix import matrix
from tests.passes.helpers import MLP, Captured, K, assert_same_bytes, error, fused, linear, quantize, randn

EPS = 2.0**-4


def llama(x, weight):
    wide = x.float()
    return weight * (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + EPS)).to(x.dtype)


def gemma(x, weight):
    normed = x.float() * torch.rsqrt(x.float().pow(2).mean(-1, keepdim=True) + EPS)
    return (normed * (1.0 + weight.float())).type_as(x)


def functional(x, weight):
    return F.rms_norm(x, (K,), weight, EPS)


def functional_on_cuda(x, weight):
    return torch.ops.aten._fused_rms_norm(x, [K], weight, EPS)[0]


def narrow(x, weight):
    return x * (torch.rsqrt(EPS + (x * x).mean(-1, keepdim=True)) * weight)


NORMS = [llama, gemma, functional, functional_on_cuda, narrow]


@matrix(
    norm=NORMS,
    add=[False, True],
    dtype=formats.FLOAT_DTYPES,
    leading=[(5,), (2, 3)],
    dynamic=[False, True],
    format=list(formats.FORMATS),
)
def test_norm_fuses(norm, add, dtype, leading, dynamic, format):
    def model(x, residual, weight):
        total = x + residual if add else x
        return *quantize(norm(total, weight).reshape(-1, K), format), total

    x, residual, weight = randn(*leading, K, dtype=dtype), randn(*leading, K, dtype=dtype), randn(K, dtype=dtype)
    factor = 1 + weight.float() if norm is gemma else weight
    normed, total = reference.rms_norm(x, factor, EPS, residual if add else None)
    graph, report = fused(model, x, residual, weight, dynamic=dynamic)
    assert_same_bytes(graph(x, residual, weight), (*quantize(normed.reshape(-1, K), format), total))
    assert [site.pattern for site in report.fused] == ["add+rms_norm" if add else "rms_norm"]
    assert len(graph.operators()) == 1 or norm is gemma


def test_a_residual_added_in_float32():
    def model(x, residual, weight):
        total = x.float() + residual.float()
        normed = total * torch.rsqrt(total.pow(2).mean(-1, keepdim=True) + EPS)
        return *quantize(normed.to(x.dtype) * weight), total.to(x.dtype)

    x, residual, weight = randn(5, K), randn(5, K), randn(K)
    graph, _ = fused(model, x, residual, weight)
    normed, total = reference.rms_norm(x, weight, EPS, residual)
    assert_same_bytes(graph(x, residual, weight), (*quantize(normed), total))
    assert graph.operators() == ["add_rms_norm_and_quant"]


@pytest.mark.parametrize("add", [lambda x, r: x + r[0], lambda x, r: torch.add(x, r, alpha=2), lambda x, r: x + 1])
def test_an_add_that_is_no_residual_add_stays(add):
    x, other, weight = randn(5, K), randn(5, K), randn(K)
    graph, _ = fused(lambda x, other, weight: quantize(llama(add(x, other), weight)), x, other, weight)
    assert_same_bytes(graph(x, other, weight), quantize(reference.rms_norm(add(x, other), weight, EPS)[0]))
    assert graph.operators() == ["add", "rms_norm_and_quant"]


@pytest.mark.parametrize("weight_from_sum", [False, True])
def test_users_of_the_sum_that_come_before_the_norm(weight_from_sum):
    def model(x, residual, weight):
        total = x + residual
        early = total * 2
        return early, *quantize(llama(total, early[0] if weight_from_sum else weight)), total

    x, residual, weight = randn(5, K), randn(5, K), randn(K)
    graph, _ = fused(model, x, residual, weight)
    early = (x + residual) * 2
    normed, total = reference.rms_norm(x, early[0] if weight_from_sum else weight, EPS, residual)
    assert_same_bytes(graph(x, residual, weight), (early, *quantize(normed), total))
    assert ("add" in graph.operators()) == weight_from_sum


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.mlp = nn.RMSNorm(K, dtype=torch.bfloat16), MLP()

    def forward(self, x):
        return x + self.mlp(self.norm(x))


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_compile_without_no_grad_still_fuses(dynamic):
    model, x = nn.Sequential(Block(), Block()), randn(5, K)
    expected = Captured(model)(x)
    with torch.enable_grad():
        captured = Captured(model, dynamic=dynamic, strict=True)
        y = captured(x)
        assert y.requires_grad and torch.equal(y, expected)
        assert [site.pattern for site in captured.report.fused] == ["rms_norm", "silu*mul", "add+rms_norm", "silu*mul"]
        with pytest.raises(RuntimeError, match="inference operator"):
            y.sum().backward()


def test_a_norm_shared_by_three_projections_is_one_site():
    layers, weight = [linear(K, 32) for _ in range(3)], randn(K)

    def model(x):
        normed = llama(x, weight)
        return [layer(normed) for layer in layers]

    graph, report = fused(model, randn(5, K))
    assert graph.operators() == ["rms_norm_and_quant", "gemm", "gemm", "gemm"]
    assert [len(site.gemms) for site in report.fused] == [3]


@pytest.mark.parametrize(
    ("family", "activation"), [("llama", "silu"), ("qwen3", "silu"), ("phi3", "silu"), ("gemma", "gelu_tanh")]
)
def test_every_site_of_a_transformers_model_fuses(family, activation):
    sizes = {"hidden_size": K, "intermediate_size": 128, "num_attention_heads": 2, "num_key_value_heads": 2}
    tokens = {"vocab_size": 50, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
    config = transformers.AutoConfig.for_model(family, num_hidden_layers=2, head_dim=32, **sizes, **tokens)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    mx.quantize_model(model)
    captured, ids = Captured(model, dynamic=family == "llama"), torch.randint(50, (2, 9))
    assert error(captured(ids, use_cache=False).logits, model(ids).logits) < 3e-2
    layer = ["add+rms_norm", "add+rms_norm", f"{activation}*mul"]
    assert [site.pattern for site in captured.report.fused] == ["rms_norm", *layer[1:], *layer]
    assert (len(captured.calls(ops.quantize)), captured.report.skipped) == (2, [])
    assert f"modeling_{family}.py:" in captured.report.fused[2].source
