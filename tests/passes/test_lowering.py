import json

import pytest
import torch
import torch.nn.functional as F

import fusion_passes
import mx_kernels as mx
from fusion_passes.fusion_pass import FusionPass
from mx_kernels import ops
from mx_kernels.build import machine
from mx_kernels.spec import reference
from mx_kernels.spec.formats import FOLDED
from tests.passes.helpers import MLP, Captured, K, assert_same_bytes, error, linear, quantize, randn
from tests.runtime.data import row_error
from tests.runtime.uneven_weights import BOUND, WEAK_COLUMNS, drawn, layer_of, leaning, product


def lowered(captured, argument="backend"):
    return {call[argument] for call in captured.calls(ops.gemm)}


def prepared(format="mxfp8", n=128, k=128, **options):
    return mx.prepare_weight(*mx.quantize(randn(n, k), format), format, **options)


@pytest.mark.parametrize("traced_at", [2048, 8])
def test_one_graph_with_its_guards_dropped_sends_each_m_to_its_backend(traced_at, simulate):
    calls, model, compilations = simulate("sm_90"), MLP(), []
    options = fusion_passes.inductor_options({"post_grad_custom_post_pass": compilations.append}, low_m_max=32)
    options["guard_filter_fn"] = lambda guards: [False] * len(guards)
    compiled, x = torch.compile(model, options=options | {"size_asserts": False}), randn(traced_at, K)
    torch._dynamo.mark_dynamic(x, 0)
    compiled(x)
    for m, backend in [(1, "cutedsl"), (32, "cutedsl"), (33, "cutlass"), (64, "cutlass"), (2048, "cutlass")]:
        calls.clear()
        y = compiled(x := randn(m, K))
        assert calls == [(backend, m)] * 2
        assert torch.equal(y, model.oracle(x))
    assert len(compilations) == 1


@pytest.mark.parametrize(
    ("shape", "bounds", "low_m_max", "backend"),
    [
        ((1,), None, 32, "cutedsl"),
        ((32,), None, 32, "cutedsl"),
        ((33,), None, 32, "cutlass"),
        ((3, 11), None, 32, "cutlass"),
        ((33,), None, 64, "cutedsl"),
        ((1,), None, 0, "cutlass"),
        ((8,), {}, 32, "auto"),
        ((8,), {}, 1, "auto"),
        ((8,), {"min": 2, "max": 32}, 32, "cutedsl"),
        ((8,), {"min": 2, "max": 33}, 32, "auto"),
        ((8, 2), {"min": 2, "max": 32}, 32, "auto"),
        ((40,), {"min": 33, "max": 4096}, 32, "cutlass"),
    ],
)
def test_the_backend_is_fixed_only_if_all_of_m_lies_in_one_bucket(shape, bounds, low_m_max, backend, simulate):
    simulate("sm_90")
    captured, x = Captured(MLP(), low_m_max=low_m_max), randn(*shape, K)
    if bounds is not None:
        torch._dynamo.mark_dynamic(x, 0, **bounds)
    captured(x)
    assert lowered(captured) == {backend}


@pytest.mark.parametrize(
    ("rows", "backend"),
    [
        (lambda m, n: m // (n - 2), "auto"),
        (lambda m, n: m % (n - 2) + m // 2, "auto"),
        (lambda m, n: int(m / (n - 2)), "auto"),
        (lambda m, n: m - n, "auto"),
        (lambda m, n: m // (n * n - 4), "auto"),
        (lambda m, n: torch.sym_min(m, 20), "cutedsl"),
        (lambda m, n: n + 40, "cutlass"),
        (lambda m, n: 60 // n, "auto"),  # A caller may pass an n of 1.
    ],
)
def test_a_row_count_that_is_derived_from_other_sizes(rows, backend, simulate):
    simulate("sm_90")
    layer = linear(K, 32)

    def model(x, other):
        return layer(x.new_ones(rows(len(x), len(other)), K) * x[0])

    captured, inputs = Captured(model, dynamic=True, low_m_max=32), (randn(70, K), randn(5))
    assert torch.equal(captured(*inputs), model(*inputs)) and lowered(captured) == {backend}


def test_a_row_count_that_depends_on_values(simulate):
    simulate("sm_90")
    model, x = MLP(), randn(9, K)
    captured = Captured(lambda x: model(x[x[:, 0] > 0][None]))
    assert torch.equal(captured(x), model.oracle(x[x[:, 0] > 0][None]))
    assert len(captured.report.fused) == 1 and lowered(captured) == {"cutedsl"}  # There are 9 rows at most.


def test_an_integration_can_supply_the_range(simulate):
    class Decode(FusionPass):
        def m_range(self, m):
            return 1, 32

    simulate("sm_90")
    captured = Captured(MLP(), dynamic=True, fusion=Decode(low_m_max=32))
    captured(randn(8, K))
    assert lowered(captured) == {"cutedsl"}


@pytest.mark.parametrize(
    ("own", "ours", "expected"), [({}, {}, 4), ({"low_m_max": 8}, {}, 8), ({"low_m_max": 8}, {"low_m_max": 16}, 16)]
)
def test_the_pass_beats_the_layer_which_beats_the_environment(own, ours, expected, simulate, monkeypatch):
    calls = simulate("sm_90")
    monkeypatch.setenv("MX_FUSION_LOW_M_MAX", "4")
    captured = Captured(linear(K, 32, **own), dynamic=True, **ours)
    captured(randn(expected, K))
    monkeypatch.setenv("MX_FUSION_GEMM_BACKEND", "triton")
    captured(randn(expected + 1, K))
    assert calls == [("cutedsl", expected), ("cutlass", expected + 1)]
    assert [json.loads(each)["low_m_max"] for each in lowered(captured, "options")] == [expected]


@pytest.mark.parametrize("activations", ["mxfp8", "mxfp4"])
@pytest.mark.parametrize("backend", ["cutedsl", "cutlass", "triton"])
def test_a_forced_backend_takes_every_call_in_the_layout_of_its_weight(backend, activations, simulate):
    calls, model = simulate("sm_90"), MLP(weights="mxfp4", activations=activations)
    captured = Captured(model, dynamic=True, gemm_backend=backend)
    outputs = [(captured(x), x) for x in (randn(2, K), randn(100, K))]
    assert {name for name, _ in calls} == lowered(captured) == {backend}
    assert lowered(captured, "layout") == {FOLDED}
    assert all(error(y, model.oracle(x)) < 5e-3 for y, x in outputs)


def test_batch_invariance_takes_one_backend(simulate):
    simulate("sm_90")
    captured = Captured(MLP(), dynamic=True, batch_invariant=True)
    captured(randn(8, K))
    assert lowered(captured) == {"cutlass"}


@pytest.mark.parametrize(("arch", "layout"), [("sm_90", FOLDED), ("sm_100", "swizzle_128x4"), ("sm_89", "row_major")])
@pytest.mark.parametrize("format", ["mxfp8", "mxfp4"])
def test_a_hand_written_producer_writes_the_layout_that_its_gemms_read(arch, layout, format, simulate):
    simulate(arch)
    weights = [prepared(format), prepared(format)]

    def model(x):
        payload, scales = mx.act_mul_and_quant(x, format)
        return mx.gemm(payload, scales, weights[0]), mx.gemm(payload.flatten(0, 1), scales.flatten(0, 1), weights[1])

    captured = Captured(model)
    for shape in [(2, 3), (5, 31)]:
        torch._dynamo.mark_dynamic(x := randn(*shape, 256), [0, 1])
        assert all(error(got, expected) < 1e-3 for got, expected in zip(captured(x), model(x), strict=True))
    assert captured.operators() == ["act_mul_and_quant", "gemm", "gemm"]
    assert lowered(captured, "layout") == {captured.calls(ops.act_mul_and_quant)[0]["layout"]} == {layout}


def test_the_residual_survives_a_change_of_layout(simulate):
    simulate("sm_90")
    weight, factor = prepared(), randn(128)

    def model(x, residual):
        total = x + residual
        return mx.gemm(*mx.quantize(F.rms_norm(total, (128,), factor, 0.5), "mxfp8"), weight), total

    x, residual, captured = randn(5, 128), randn(5, 128), Captured(model)
    normed, total = reference.rms_norm(x, factor, 0.5, residual)
    assert_same_bytes(captured(x, residual), (mx.gemm(*mx.quantize(normed, "mxfp8"), weight), total))
    assert (captured.operators(), lowered(captured, "layout")) == (["add_rms_norm_and_quant", "gemm"], {FOLDED})


@pytest.mark.parametrize(
    "use",
    [
        lambda p, s, w, exact: (mx.gemm(p, s, w), s),
        lambda p, s, w, exact: (mx.gemm(p, s + 1, w),),
        lambda p, s, w, exact: (mx.gemm(p[:2], s[:2], w),),
        lambda p, s, w, exact: (mx.gemm(p, s, w), mx.gemm(p, s, exact)),
        lambda p, s, w, exact: (mx.gemm(p, s, w), mx.dequantize(p, s, "mxfp8")),
        lambda p, s, w, exact: (
            ops.gemm(p, s, p, s, None, "row_major", "mxfp8", "row_major", torch.bfloat16, "auto", "{}"),
        ),
    ],
)
def test_a_layout_that_anything_else_can_see_is_kept(use, simulate):
    simulate("sm_90")
    weights = prepared(), prepared(gemm_backend="triton")

    def model(x):
        return use(*mx.quantize(x, "mxfp8"), *weights)

    x, captured = randn(5, 128), Captured(model)
    assert_same_bytes(captured(x), model(x))
    assert lowered(captured, "layout") == {"row_major"}


def test_a_backend_that_is_missing(simulate, monkeypatch):
    simulate("sm_90")
    model, x = MLP(), randn(64, K)
    monkeypatch.setattr(machine, "missing", lambda module: "nvcc was not found" if module == "hopper.cutlass" else None)
    (captured := Captured(model))(x)
    assert lowered(captured) == {"cutedsl"}
    for options in ({"strict": True}, {"gemm_backend": "cutlass"}):
        with pytest.raises(RuntimeError, match="nvcc was not found"):
            Captured(model, **options)(x)


@pytest.mark.parametrize("count", [2, 5])
@pytest.mark.parametrize("by_hand", [False, True])
def test_projections_that_share_an_input_each_get_it_folded_for_their_own_weight(count, by_hand, simulate):
    simulate("sm_90")
    layers, values = zip(
        *(layer_of(drawn(seed, 64, 736, *WEAK_COLUMNS), "mxfp8") for seed in range(count)), strict=True
    )
    weights = [mx.prepare_weight(*each.state_dict().values(), "mxfp8") for each in layers]

    def model(x):
        quantized = quantize(x)
        return (
            [mx.gemm(*quantized, each) for each in weights] if by_hand else [each(x) for each in (*layers, layers[0])]
        )

    captured = Captured(model, disable="epilogue")
    x = torch.stack([leaning(0, 6, each) for each in values])
    torch._dynamo.mark_dynamic(x, [0, 1])
    for out, own in zip(captured(x), values, strict=False):
        assert row_error(out, product(x, own)) < BOUND
    folded_for = [len(call["targets"] or ()) for call in captured.calls(ops.quantize)]
    assert folded_for == ([2] if count == 2 else [0] if by_hand else [4, 1])


def test_a_norm_fuses_with_all_the_projections_that_it_folds_for(simulate):
    simulate("sm_90")
    layers, factor = [layer_of(drawn(seed, 64, 736, *WEAK_COLUMNS), "mxfp4")[0] for seed in range(3)], randn(736)

    def model(x, residual):
        normed = F.rms_norm(total := x + residual, (736,), factor, 0.5)
        return *(layer(normed) for layer in layers), total

    x, residual, captured = randn(2, 5, 736), randn(2, 5, 736), Captured(model)
    normed, total = reference.rms_norm(x, factor, 0.5, residual)
    assert_same_bytes(captured(x, residual), (*(layer(normed) for layer in layers), total))
    assert captured.operators() == ["add_rms_norm_and_quant", "gemm", "gemm", "gemm"]
    assert [len(site.gemms) for site in captured.report.fused] == [3]
