"""A rewrite leaves every value where it was in memory: with its strides, and sharing with the same others."""

import pytest
import torch
import torch.nn.functional as F

from fusion_passes import sites
from fusion_passes.fusion_pass import FusionPass
from fusion_passes.graph import results
from tests.passes.helpers import Captured, K, assert_same_bytes, error, linear, quantize, randn

LAYOUTS = {
    "contiguous": lambda: randn(3, 5, K),
    "transposed": lambda: randn(5, 3, K).transpose(0, 1),
    "columns": lambda: randn(K, 3, 5).permute(1, 2, 0),
    "sliced": lambda: randn(3, 7, 2 * K)[:, 1:6, K:],
}


@torch.library.custom_op("strides::clear", mutates_args=["x"])
def clear(x: torch.Tensor) -> None:
    x.zero_()


@torch.library.custom_op("strides::add_norm", mutates_args=[])
def add_norm(x: torch.Tensor, residual: torch.Tensor, weight: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    return norm(x + residual, weight).contiguous(), x + residual


add_norm.register_fake(lambda x, residual, weight: (x.new_empty(x.shape), x + residual))


def norm(x, weight):
    return F.rms_norm(x, (K,), weight, 1e-6)


def block(layer):
    def run(x, residual, weight):
        total = x + residual
        y, first = layer(norm(total, weight)), total.as_strided((3, K), (total.stride(0), total.stride(2))) * 2
        clear(total[:, 0])
        return y, first, total

    return run


def check(got, expected):
    assert error(got[0], expected[0]) < 3e-2
    assert_same_bytes(got[1:], expected[1:])
    assert [each.stride() for each in got] == [each.stride() for each in expected]


def shares(left, right):
    return left.untyped_storage().data_ptr() == right.untyped_storage().data_ptr()


@pytest.mark.parametrize("arch", ["cpu", "sm_90"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_users_of_the_sum_find_it_where_it_was(layout, arch, simulate):
    simulate(arch)
    run, inputs = block(linear(K, 32)), (LAYOUTS[layout](), LAYOUTS[layout](), randn(K))
    captured = Captured(run, dynamic=arch == "sm_90")
    check(captured(*inputs), run(*inputs))
    whole = (inputs[0] + inputs[1]).is_contiguous()
    assert [site.pattern for site in captured.report.fused] == ["add+rms_norm" if whole else "rms_norm"]


def test_a_transposed_sum_in_generated_code():
    run, inputs = block(linear(K, 32)), (LAYOUTS["transposed"](), LAYOUTS["transposed"](), randn(K))
    check(torch.compile(run, backend="mx_fusion", options={"strict": True})(*inputs), run(*inputs))


class WithAddNorm(FusionPass):
    """As an engine's pass knows that engine's operator."""

    def producers(self):
        def producer(node, dtype):
            call = node.args[0]
            x, residual, weight = call.args
            return sites.normed([node, call], x, weight, 1e-6, residual, results(call, 1))

        return [producer]


@pytest.mark.parametrize("layout", ["contiguous", "transposed"])
def test_an_engines_operator_keeps_a_strided_sum(layout):
    layer, inputs = linear(K, 32), (LAYOUTS[layout](), LAYOUTS[layout](), randn(K))

    def run(*inputs):
        normed, total = add_norm(*inputs)
        return layer(normed), total

    captured = Captured(run, fusion=WithAddNorm())
    check(captured(*inputs), run(*inputs))
    reasons = [site.reason for site in captured.report.skipped]
    assert reasons == ["the residual sum is not contiguous"] * (layout == "transposed")


def test_two_roundings_of_a_sum_stay_two_tensors():
    def run(x, residual, weight):
        total = x.float() + residual.float()
        normed = total * torch.rsqrt(total.pow(2).mean(-1, keepdim=True) + 1e-6)
        return quantize(normed.to(x.dtype) * weight), total.to(x.dtype), total.to(x.dtype)

    captured = Captured(run)
    _, first, second = captured(randn(5, K), randn(5, K), randn(K))
    assert len(captured.report.fused) == 1 and torch.equal(first, second) and not shares(first, second)


def test_an_early_view_of_the_sum_stays_a_view():
    def run(x, residual, weight):
        total = x + residual
        row = total[0]
        return quantize(norm(total, 1 + weight)), row, total

    captured = Captured(run)
    _, row, total = captured(randn(5, K), randn(5, K), randn(K))
    assert len(captured.report.fused) == 1 and shares(row, total)


@pytest.mark.parametrize("view", [torch.t, lambda q: q[1:], lambda q: q.view(torch.uint8), lambda q: q.chunk(2)[0]])
def test_returned_views_of_two_quantizations_share_nothing(view):
    def run(x):
        return [(view(payload), scales + 1) for payload, scales in (quantize(x), quantize(x))]

    (first, _), (second, _) = Captured(run)(randn(6, K))
    assert_same_bytes([first], [second])
    assert not shares(first, second)
