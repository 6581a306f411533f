"""GEMMs that take on the activation after them, or the quantization before them."""

import pytest
import torch
import torch.nn.functional as F

import fusion_passes
import mx_kernels as mx
from fusion_passes import codegen
from mx_kernels import ops
from mx_kernels.build import jit, machine
from mx_kernels.plan import calls, dispatch
from mx_kernels.spec import reference
from mx_kernels.spec.formats import FOLDED
from tests.passes.helpers import MLP, Captured, K, linear, randn

UNJOINED = ["quantize", "gemm", "act_mul_and_quant", "gemm"]
HALVES = {
    "chunk": lambda x: x.chunk(2, -1),
    "slices": lambda x: (x[..., :128], x[..., 128:]),
    "sizes": lambda x: x.split([128, 128], -1),
    "reshaped before": lambda x: x.view(1, -1, 256).chunk(2, -1),
    "reshaped after": lambda x: [each.reshape(-1, 128) for each in x.chunk(2, -1)],
}
NOT_HALVES = {
    "swapped": lambda x: x.chunk(2, -1)[::-1],
    "interleaved": lambda x: (x[..., ::2], x[..., 1::2]),
    "gate twice": lambda x: (x[..., :128], x[..., :128]),
    "shifted": lambda x: (x[..., :128], x[..., 64:192]),
    "halves of the rows": lambda x: x.view(-1, 128).chunk(2, 0),
    "halves of two rows": lambda x: [each.reshape(-1, 128) for each in x.view(-1, 512).chunk(2, -1)],
    "transposed": lambda x: x.transpose(0, 1).chunk(2, -1),
    "scaled": lambda x: (x * 2).chunk(2, -1),
}


def block(halves):
    """A model, and its result with the product rounded once."""
    mlp = MLP()

    def model(x, widen=lambda x: x):
        gate, up = map(widen, halves(mlp.gate_up(x)))
        return mlp.down((F.silu(gate) * up).to(x.dtype))

    return model, lambda x: model(x, torch.Tensor.float)


@pytest.mark.parametrize("generated", [False, True])
def test_one_graph_chooses_its_kernels_by_m_and_builds_them_at_its_first_call(hopper, monkeypatch, generated):
    monkeypatch.setattr(codegen, "DEVICES", ("cpu",) * generated)
    first, mlp, gain = linear(K, K, bias=True), MLP(weights="mxfp4", bias=True), randn(K)
    options = fusion_passes.inductor_options(low_m_max=32) | {"fx_graph_cache": False, "size_asserts": False}
    options["guard_filter_fn"] = lambda guards: [False] * len(guards)
    compiled = torch.compile(lambda x: mlp(F.rms_norm(first(x), (K,), gain, 1e-5)), options=options)
    torch._dynamo.mark_dynamic(x := randn(40, K), 0)
    compiled(x)
    for m, launched in 2 * [
        (1, ["cutedsl rounding", "cutedsl gated", "cutedsl rounding"]),
        (2, ["cutedsl rounding", "cutedsl gated", "cutedsl rounding"]),
        (3, ["cutedsl", "cutedsl gated", "cutedsl"]),
        (17, ["cutedsl"] * 3),
        (64, ["cutlass"] * 3),
        (65, ["cutlass", "cutlass gated", "cutlass"]),
    ]:
        hopper.launched.clear()
        hopper.built.clear()
        y = compiled(x := randn(m, K))
        assert hopper.launched == launched and not hopper.built
        assert torch.equal(y, mlp.oracle(reference.rms_norm(first(x), gain, 1e-5)[0]))
    assert len(ops.gated_mlp.sites) == len(ops.linear.sites) == 7 * generated


@pytest.mark.parametrize("name", [*HALVES, *NOT_HALVES])
def test_only_the_two_halves_of_each_row_are_joined(hopper, name):
    model, oracle = block((HALVES | NOT_HALVES)[name])
    captured, x = Captured(model), randn(2, 4, K)
    torch._dynamo.maybe_mark_dynamic(x, 0)
    assert torch.equal(captured(x), oracle(x))
    assert len(captured.calls(ops.gated_mlp)) == (name in HALVES)
    assert [site.kind for site in captured.report.fused] == ["act"]
    assert name not in HALVES or captured.operators() == ["quantize", "gated_mlp"]


@pytest.mark.parametrize("m", [1, 20])
def test_the_gate_and_the_formats_are_kept(hopper, m):
    mlp, x = MLP(weights="mxfp4", activations="mxfp4", dtype=torch.float16), randn(m, K, dtype=torch.float16) * 4
    gating = {"limit": 1.0, "alpha": 1.702, "beta": 1.0}

    def model(x):
        gate, up = mlp.gate_up(x).chunk(2, -1)
        gate = gate.clamp(max=1)
        return mlp.down(gate * torch.sigmoid(1.702 * gate) * (up.clamp(-1, 1) + 1))

    y = (captured := Captured(model))(x)
    assert hopper.launched == ["cutedsl gated" if m == 1 else "cutedsl", "cutedsl"]
    assert torch.equal(y, mlp.down(reference.act_mul(*mlp.gate_up(x).chunk(2, -1), **gating)))
    assert captured.operators() == ["quantize", "gated_mlp"]


@pytest.mark.parametrize("shared", ["gate_up", "gate", "product", "input"])
def test_a_value_with_a_second_user_is_still_computed_once(hopper, shared):
    mlp, beside, before = MLP(), linear(128, K), linear(K, K)

    def model(x):
        gate, up = (both := mlp.gate_up(x)).chunk(2, -1)
        product = F.silu(gate) * up
        second = beside(product) if shared == "product" else before(x) if shared == "input" else None
        return mlp.down(product), {"gate_up": both, "gate": gate}.get(shared, second)

    y, _ = (captured := Captured(model))(x := randn(1, K))
    assert len(hopper.launched) == 2 + (shared in ("product", "input"))
    assert ("cutedsl gated" in hopper.launched) == ("gated_mlp" in captured.operators()) == (shared == "input")
    assert torch.equal(y, mlp.oracle(x))


def test_a_gemm_that_writes_another_dtype_does_not_quantize_its_input(hopper):
    weight, x = mx.prepare_weight(*mx.quantize(randn(K, K), "mxfp8"), "mxfp8"), randn(1, K)
    for dtype, operators in ((torch.bfloat16, ["linear"]), (torch.float16, ["quantize", "gemm"])):
        captured = Captured(lambda x, dtype=dtype: mx.gemm(*mx.quantize(x, "mxfp8"), weight, out_dtype=dtype))
        assert captured(x).dtype == dtype and captured.operators() == operators


@pytest.mark.parametrize(
    ("arch", "options"),
    [("sm_90", {"disable": "epilogue"}), ("sm_90", {"batch_invariant": True}), ("sm_80", {}), ("cpu", {})],
)
def test_the_graph_is_left_as_it_was(hopper, monkeypatch, arch, options):
    monkeypatch.setattr(machine, "device_arch", lambda device: arch)
    (captured := Captured(MLP(), **options))(randn(1, K))
    assert captured.operators() == UNJOINED and "with" not in captured.report.summary()


def test_the_report_names_the_steps_and_keeps_its_counts(hopper):
    first, mlp = linear(K, K), MLP()
    report = fusion_passes.explain(lambda x: mlp(first(x)), randn(8, K), low_m_max=8)
    assert report.summary() == (
        "fused 1 activation and 0 norm sites, skipped 0; 3 GEMMs on cutedsl for M <= 8, cutlass above; "
        "2 GEMMs with the input's quantization for M <= 2; 1 GEMMs with the activation for M <= 8 and M >= 65"
    )
    assert "N=256 K=64: cutedsl for M <= 8, cutlass above; with the activation for M <= 8" in str(report.plain[1])


@pytest.mark.parametrize("view", [lambda x: x[0, 1 : K + 1][None], lambda x: x[:, : 2 * K : 2], lambda x: x[:0, :K]])
def test_linear_takes_any_view(hopper, view):
    layer, x = linear(K, K), view(randn(2, 4 * K))
    weights = layer.packed, layer.packed_scales, None
    assert torch.equal(ops.linear(x, *weights, "mxfp8", "rceil", FOLDED, layer.weights, FOLDED, "auto", "{}"), layer(x))
    assert hopper.launched == ["cutedsl rounding", "cutedsl"][: 2 * len(x)]


def test_a_cache_that_lacks_the_fused_kernel_is_a_fallback(hopper, monkeypatch, caplog):
    load = dispatch.load_backend

    def with_builds(module):
        backend = load(module)
        backend.builds = lambda problem: [type(problem).__name__]
        return backend

    monkeypatch.setattr(dispatch, "load_backend", with_builds)
    monkeypatch.setattr(jit, "cached", lambda build, folder: build == "Problem")
    monkeypatch.setattr(machine, "nvcc_obstacle", lambda: "no nvcc")
    monkeypatch.setattr(machine, "missing", lambda module: "no nvcc" if module == "hopper.cutlass" else None)
    mlp, x = MLP(), randn(70, K)
    y = Captured(mlp)(x)
    assert hopper.launched == ["cutlass"] * 2 and "cutlass's unfused kernel (no nvcc" in caplog.text
    assert torch.equal(y, mlp.oracle(x))
    calls.forget()
    with pytest.raises(RuntimeError, match=r"strict mode: .* unfused kernel"):
        Captured(mlp, strict=True)(x)
