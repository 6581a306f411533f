"""MXLinear and quantize_model, with the weight in each architecture's form."""

import base64
import copy
import functools
import io
import json
import logging
import sys
import zlib
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx

import mx_kernels as mx
from mx_kernels import linear
from mx_kernels.build import machine
from mx_kernels.models.experts import MXExperts
from mx_kernels.ops.functional import dequantize_stored, quantize_weight
from mx_kernels.spec import nvfp4
from mx_kernels.spec.experts import SILU
from mx_kernels.spec.formats import FOLDED, WEIGHT_FORMATS
from tests.runtime.data import FORMATS, assert_same_bytes, row_error, varied
from tests.runtime.uneven_weights import lopsided, operands, product


@pytest.fixture(params=["cpu", "sm_90", "sm_100"])
def arch(request, simulate):
    simulate(request.param)
    return request.param


@pytest.fixture(params=WEIGHT_FORMATS)
def saved(request):
    """Bytes of which folding alters a few."""
    weight = varied(160, 128, spread=1)
    weight[0, :32] *= 2.0**-16
    stored = zip(("weight", "weight_scale", "global_scale"), quantize_weight(weight, request.param), strict=False)
    return {**dict(stored), "bias": torch.randn(160).bfloat16()}


def values_of(layer, saved):
    *stored, _ = saved.values()
    is_rounded = (layer.weights, layer.layout) == ("nvfp4", FOLDED)
    return nvfp4.rounded(*stored).float() if is_rounded else dequantize_stored(stored, torch.float32)


@pytest.fixture
def layer(arch, saved):
    return mx.MXLinear(**copy.deepcopy(saved))


@pytest.fixture
def x():
    return torch.randn(2, 3, 128).bfloat16()


def assert_holds(layer, saved):
    assert list(layer.state_dict()) == list(saved)
    assert_same_bytes(layer.state_dict().values(), saved.values())


def test_forward_is_the_product_of_the_mx_operands(arch, layer, saved, x):
    native = arch == "sm_100" and layer.weights in FORMATS
    assert layer.layout == (FOLDED if arch == "sm_90" else "swizzle_128x4" if native else "row_major")
    assert layer.activations == (layer.weights if native else "mxfp8")
    values = mx.dequantize(*mx.quantize(x, layer.activations), layer.activations)
    weight = values_of(layer, saved)
    assert layer(x).dtype == x.dtype
    assert row_error(layer(x), values @ weight.T + saved["bias"]) < 5e-3


def test_one_graph_of_two_operators_serves_every_m(simulate, saved):
    calls, graphs = simulate("sm_90"), []
    layer = mx.MXLinear(**saved, low_m_max=32)
    torch.compiler.reset()
    compiled = torch.compile(
        lambda x: layer(x.to(layer.weight.dtype)),
        backend=lambda graph, _: graphs.append(graph) or graph,
        fullgraph=True,
    )
    for m in (2048, 2, 32, 33):
        x = torch.randn(m, 128)
        torch._dynamo.mark_dynamic(x, 0)
        assert compiled(x).dtype == torch.bfloat16
    assert [name for name, _ in calls] == ["cutlass", "cutedsl", "cutedsl", "cutlass"]
    (graph,) = graphs
    ours = [str(node.target) for node in graph.graph.nodes if str(node.target).startswith("mx_kernels.")]
    assert ours == ["mx_kernels.quantize.default", "mx_kernels.gemm.default"]


def test_state_dict_round_trip(layer, saved, x):
    assert_holds(layer, saved)
    other = mx.MXLinear.from_linear(nn.Linear(128, 160, dtype=torch.bfloat16), layer.weights)
    address = other.packed.data_ptr()
    torch.save(layer.state_dict(), file := io.BytesIO())
    other.load_state_dict(torch.load(io.BytesIO(file.getvalue())))
    assert_holds(other, saved)
    assert torch.equal(other(x), layer(x))
    assert other.packed.data_ptr() == address


@pytest.mark.parametrize("kind", ["linear", "experts"])
@pytest.mark.parametrize("method", ["state_dict", "load_state_dict", "to", "share_memory", "copy", "deepcopy"])
def test_another_thread_could_run_the_layer_at_any_line_of(method, kind, arch):
    if kind == "linear":
        layer = mx.MXLinear.from_linear(nn.Linear(32, 8))
    else:
        names = ("gate_up", "gate_up_scales", "down", "down_scales")
        stacks = (*mx.quantize(torch.randn(2, 64, 32), "mxfp8"), *mx.quantize(torch.randn(2, 32, 32), "mxfp8"))
        layer = MXExperts(dict(zip(names, stacks, strict=True)), SILU, torch.float32)
    state = copy.deepcopy(layer.state_dict())
    arguments = {"load_state_dict": [state], "to": ["cpu", torch.float32]}.get(method, [])
    run = functools.partial(getattr(copy, method), layer) if "copy" in method else getattr(layer, method)

    def held():
        return layer.layout, *(id(layer._buffers.get(name)) for name in layer.KEYS), *layer._non_persistent_buffers_set

    seen, tracer = {held()}, sys.gettrace()

    def trace(*event):
        seen.add(held())
        return trace

    sys.settrace(trace)
    try:
        run(*arguments)
    finally:
        sys.settrace(tracer)
    assert seen == {held()}
    assert_holds(layer, state)


def test_a_buffer_that_a_user_adds_is_saved_loaded_and_cast():
    layer = mx.MXLinear.from_linear(nn.Linear(32, 8, bias=False))
    layer.register_buffer("gain", torch.ones(8))
    state = layer.state_dict()
    assert list(state) == ["weight", "weight_scale", "gain"]
    layer.load_state_dict(state | {"gain": torch.full((8,), 2.0)})
    assert (layer.half().gain.dtype, layer.gain.tolist()) == (torch.half, [2] * 8)
    with pytest.raises(RuntimeError, match=r'Unexpected key.*"packed"'):
        layer.load_state_dict(state | {"packed": layer.packed})


def test_copies_are_equal_and_apart(layer, saved, x):
    file = io.BytesIO()
    torch.save(layer, file)
    for other in (copy.deepcopy(layer), torch.load(io.BytesIO(file.getvalue()), weights_only=False)):
        assert_holds(other, saved)
        assert torch.equal(other(x), layer(x))
        assert other.packed.data_ptr() != layer.packed.data_ptr()


def test_a_pickle_is_prepared_for_the_machine_that_loads_it(simulate, saved):
    layer = mx.MXLinear(**saved)
    simulate("sm_90")
    assert (layer.layout, copy.deepcopy(layer).layout) == ("row_major", FOLDED)


def test_casting_leaves_the_weights_bytes_alone(layer, x):
    before = [each.clone() for each in layer.buffers()]
    for cast, dtype in [(layer.half, torch.half), (layer.float, torch.float), (lambda: layer.to(x.dtype), x.dtype)]:
        assert cast() is layer
        assert_same_bytes(layer.buffers(), before)
        assert layer.bias.dtype == layer.weight.dtype == layer(x.to(dtype)).dtype == dtype


def test_moving_prepares_the_weight_for_the_new_device(simulate, monkeypatch, saved):
    simulate("cpu")
    monkeypatch.setattr(machine, "device_arch", lambda device: "sm_90" if device.type == "meta" else "cpu")
    layer = nn.Sequential(mx.MXLinear(**saved)).to("meta")[0]
    assert layer.layout == FOLDED and layer.packed.is_meta and layer.bias.is_meta


@pytest.mark.parametrize("how", ["assign", "to_empty"])
def test_built_on_the_meta_device_and_loaded_later(layer, saved, x, how):
    empty = mx.MXLinear.from_linear(nn.Linear(128, 160, dtype=torch.bfloat16, device="meta"), layer.weights)
    assert empty(x.to("meta")).shape == (2, 3, 160)
    with pytest.raises(RuntimeError, match="pass assign=True"):
        empty.load_state_dict(saved)
    (empty.to_empty(device="cpu") if how == "to_empty" else empty).load_state_dict(saved, assign=how == "assign")
    assert_holds(empty, saved)
    assert torch.equal(empty(x), layer(x))


def test_a_bad_state_dict_is_named_and_changes_nothing(saved):
    layer = mx.MXLinear(**copy.deepcopy(saved))
    for bad, message in [
        (nn.Linear(128, 160).state_dict(), "weight_scale is missing"),
        (saved | {"weight": torch.zeros(160, 128)}, "weight has dtype torch.float32"),
        (saved | {"weight": saved["weight"][:8]}, r"weight has shape \[8, "),
        (saved | {"weight_scale": saved["weight_scale"][:, :1]}, r"weight_scale has shape \[160, 1\]"),
        (saved | {"extra": torch.zeros(1)}, "Unexpected key.*extra"),
    ]:
        with pytest.raises(RuntimeError, match=message):
            layer.load_state_dict(bad)
        assert_holds(layer, saved)


def test_the_weight_attribute_reads_like_a_linears(layer, saved):
    weight = layer.weight
    assert (weight.shape, weight.dtype, weight.device) == ((160, 128), torch.bfloat16, torch.device("cpu"))
    assert (layer.out_features, layer.in_features) == (160, 128)
    assert row_error(weight.float(), values_of(layer, saved).bfloat16()) < 1e-3
    for write in (weight.zero_, weight.data.zero_, lambda: weight[0].zero_(), lambda: weight.T.mul_(2)):
        with pytest.raises(RuntimeError, match="read-only"):
            write()


def test_every_way_of_writing_the_weight_is_refused(saved):
    layer, zeros = mx.MXLinear(**copy.deepcopy(saved)), torch.zeros(160, 128).bfloat16()
    for write in (
        lambda: setattr(layer.weight, "data", zeros),
        lambda: setattr(layer, "weight", nn.Parameter(zeros)),
        lambda: setattr(layer, "weight", zeros),
        lambda: layer.weight.__setitem__(0, 1),
        lambda: layer.weight.data.copy_(zeros),
        lambda: torch.add(zeros, 1, out=layer.weight),
        lambda: torch.max(zeros, 0, out=(layer.weight[0], torch.empty(128, dtype=torch.long))),
        lambda: torch._foreach_zero_([layer.weight]),
        lambda: nn.init.normal_(layer.weight),
    ):
        with pytest.raises((RuntimeError, AttributeError), match="read-only"):
            write()
    assert_holds(layer, saved)


def test_every_way_of_reading_the_weight_gives_its_values():
    values = torch.arange(-16, 16).float().repeat(4, 1) / 8
    layer = mx.MXLinear(*mx.quantize(values, "mxfp8"), dtype=torch.float32)
    weight, file = layer.weight, io.BytesIO()
    torch.save(weight, file)
    assert (repr(weight), str(weight[0, :17]), f"{weight[0, 1]:.3f}") == (repr(values), str(values[0, :17]), "-1.875")
    assert weight.tolist() == weight.numpy().tolist() == weight.__array__().tolist() == values.tolist()
    for other in (copy.deepcopy(weight), torch.load(io.BytesIO(file.getvalue())), torch.from_dlpack(weight)):
        assert type(other) is torch.Tensor and torch.equal(other, values)
    assert torch.equal(torch.zeros(4, 32).add_(weight), values)
    with pytest.raises(ValueError, match="read-only"):
        weight.numpy()[0] = 0
    with pytest.raises(RuntimeError, match="no memory of its own"):
        weight.data_ptr()


def mx_state(weight):
    return dict(zip(("weight", "weight_scale"), mx.quantize(weight, "mxfp8"), strict=True))


@pytest.mark.parametrize("starts_folded", [False, True])
def test_a_captured_layer_reads_new_weights_that_need_shifts(simulate, starts_folded):
    simulate("sm_90")
    x, sizes = torch.randn(4, 128), torch.tensor([1e-7, 1, 1, 1]).repeat_interleave(32)
    old, new, x = torch.randn(64, 128) if starts_folded else lopsided(64, 128), torch.randn(64, 128) * sizes, x / sizes
    layer = mx.MXLinear(**mx_state(old))
    captured = make_fx(layer)(x := x.bfloat16())  # Like a CUDA graph, it holds on to the tensors that it saw.
    layer.load_state_dict(mx_state(new))
    assert starts_folded == (layer.layout == FOLDED)
    assert row_error(captured(x), product(x, operands(tuple(mx_state(new).values()), FOLDED))) < 5e-3
    assert_holds(layer, mx_state(new))
    layer.load_state_dict(mx_state(new), assign=True)
    assert layer.layout == FOLDED


@pytest.mark.parametrize("weights", FORMATS)
def test_what_the_first_release_stored_still_opens(arch, weights):
    """The fixture holds ``torch.save`` of a layer folded on Hopper, and of its state dict, by version 0.1.0."""
    record = json.loads(Path(__file__).with_name("stored_by_0_1_0.json").read_text())[weights]

    def stored(name, **options):
        return torch.load(io.BytesIO(zlib.decompress(base64.b85decode(record[name]))), **options)

    layer, state = stored("pickle", weights_only=False), stored("state_dict")
    fresh = mx.MXLinear.from_linear(nn.Linear(32, 4), weights, "mxfp8", "even")
    fresh.load_state_dict(state)
    assert (layer.weights, layer.rounding, layer.activations) == (weights, "even", "mxfp8")
    for each in (layer, fresh):
        assert_holds(each, state)
        assert each(torch.linspace(-2, 2, 32)).tolist() == pytest.approx(record["output"], rel=1e-5)


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("activations", FORMATS)
def test_a_gradient_is_refused_even_beside_a_residual(compiled, activations):
    layer = mx.MXLinear.from_linear(nn.Linear(32, 32), "mxfp4", activations)

    def run(x):
        return layer(x).add_(x)

    torch.compiler.reset()
    out = (torch.compile(run, backend="aot_eager", fullgraph=True) if compiled else run)(
        torch.ones(2, 32).requires_grad_()
    )
    with pytest.raises(RuntimeError, match="is an inference operator and has no gradient"):
        out.sum().backward()


def test_wider_activations_are_logged_once(simulate, caplog):
    simulate("sm_90")
    linear._log_wider_activations.cache_clear()
    with caplog.at_level(logging.INFO, "mx_kernels"):
        assert mx.MXLinear.from_linear(nn.Linear(32, 8), "mxfp4", "mxfp4").activations == "mxfp4"
        assert not caplog.text
        mx.quantize_model(nn.Sequential(nn.Linear(32, 32), nn.Linear(32, 8)), "mxfp4")
    assert caplog.text.count("MXFP4 weights take MXFP8 activations on sm_90") == 1


def test_quantize_model_reports_each_layer_that_it_leaves(caplog):
    shared, hooked, tied, table = nn.Linear(32, 8), nn.Linear(32, 8), nn.Linear(32, 8), nn.Embedding(8, 32)
    hooked.register_forward_hook(lambda *_: None)
    tied.weight = table.weight
    model = nn.ModuleDict(
        {
            "first": shared,
            "inner": nn.ModuleDict({"again": shared, "gate": nn.Linear(32, 8), "my_gate": nn.Linear(32, 8)}),
            "odd": nn.Linear(48, 8),
            "wide": nn.Linear(32, 8).double(),
            "hooked": hooked,
            "table": table,
            "tied": tied,
            "conv": nn.Conv1d(32, 8, 1),
            "lm_head": nn.Linear(32, 8),
        }
    )
    with caplog.at_level(logging.INFO, "mx_kernels"):
        left = mx.quantize_model(model, ignore="gate")
    assert left == {
        "inner.gate": "it matches ignore='gate'",
        "odd": "in_features=48 is not a multiple of 32",
        "wide": "its weight has dtype torch.float64",
        "hooked": "it has hooks, which its replacement would lose",
        "tied": "its weight is tied to table.weight",
        "conv": "it is a Conv1d, not a plain torch.nn.Linear",
        "lm_head": "it is the output head",
    }
    assert all(f"left {name} alone: {reason}" in caplog.text for name, reason in left.items())
    assert model.first is model.inner.again
    assert [name for name, each in model.named_modules() if isinstance(each, mx.MXLinear)] == ["first", "inner.my_gate"]
    assert mx.quantize_model(model)["first"] == "it is an MXLinear already"


@pytest.mark.parametrize(
    "bad", [{"weights": "fp8"}, {"activations": "bf16"}, {"rounding": "up"}, {"low_m_max": -1}, {"backend": "triton"}]
)
def test_bad_arguments_change_nothing(bad):
    model = nn.Sequential(nn.Linear(32, 8))
    ((name, value),) = bad.items()
    for convert, target in ((mx.quantize_model, model), (mx.MXLinear.from_linear, model[0])):
        with pytest.raises((ValueError, TypeError), match=f"{name}={value!r}"):
            convert(target, **bad)
    assert type(model[0]) is nn.Linear


def test_each_entry_point_names_what_it_cannot_take():
    with pytest.raises(TypeError, match=r"use MXLinear\.from_linear"):
        mx.quantize_model(nn.Linear(32, 8))
    with pytest.raises(ValueError, match=r"linear\.weight has K=48"):
        mx.MXLinear.from_linear(nn.Linear(48, 8))


@pytest.mark.parametrize("weights", FORMATS)
def test_an_input_of_the_wrong_width_is_refused_though_it_fills_the_same_tiles(simulate, weights):
    simulate("sm_90")
    with pytest.raises(ValueError, match=r"x has shape \[1, 64\]; expected \[\.\.\., 32\]"):
        mx.MXLinear.from_linear(nn.Linear(32, 8), weights)(torch.ones(1, 64))
