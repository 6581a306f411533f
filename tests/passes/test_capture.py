"""``capture`` and ``fuse``, and the same sites in the graphs of ``make_fx`` and ``torch.export``."""

import io
import itertools

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx

import fusion_passes
import mx_kernels as mx
from mx_kernels import ops
from tests.passes import test_activation, test_near_misses, test_norm
from tests.passes.helpers import MLP, K, assert_same_bytes, error, fused, quantize, randn


class Module(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *inputs):
        return self.function(*inputs)


def export(model, *inputs):
    return torch.export.export(Module(model), inputs)


def export_dynamic(model, *inputs):
    rows = tuple({0: torch.export.Dim.AUTO} if x.dim() > 1 else None for x in inputs)
    return torch.export.export(Module(model), inputs, dynamic_shapes=(rows,))


def traced(mode, **settings):
    return lambda model, *inputs: make_fx(Module(model), tracing_mode=mode, _allow_non_fake_inputs=True, **settings)(
        *inputs
    )


TRACERS = {
    "make_fx": traced("real"),
    "make_fx, fake": traced("fake"),
    "make_fx, pre-dispatch": traced("fake", pre_dispatch=True),
    "export": export,
    "export, dynamic": export_dynamic,
    "export's module": lambda *given: export(*given).module(),
    "export, decomposed": lambda *given: export(*given).run_decompositions(),
}


def across(tracers, name, cases, every=1):
    """By default each case, or one in ``every``, meets one tracer. With ``--full`` all meet all."""
    params = []
    for (row, case), (column, tracer) in itertools.product(enumerate(cases), enumerate(tracers)):
        marks = () if row % (every * len(tracers)) == every * column else pytest.mark.full
        params.append(pytest.param(tracer, case, marks=marks))
    return pytest.mark.parametrize(("tracer", name), params)


def run(graph, *inputs):
    return (graph.module() if isinstance(graph, torch.export.ExportedProgram) else graph)(*inputs)


def patterns(report):
    return [[site.pattern for site in sites] for sites in (report.fused, report.skipped, report.plain)]


def assert_fuses_as_under_compile(tracer, model, *inputs):
    expected, expected_report = fused(model, *inputs)
    graph = TRACERS[tracer](model, *inputs)
    report = fusion_passes.fuse(graph)
    assert report.fused and patterns(report) == patterns(expected_report)
    assert_same_bytes(run(graph, *inputs), expected(*inputs))
    return graph, report


@across(TRACERS, "case", zip(test_activation.FORMS, itertools.cycle(test_activation.SPLITS)))
def test_each_activation_fuses_in_each_kind_of_graph(tracer, case):
    function, halves = test_activation.FORMS[case[0]][0], test_activation.SPLITS[case[1]]
    assert_fuses_as_under_compile(tracer, lambda x: quantize(function(*halves(x))), randn(5, 2 * K))


@across(TRACERS, "case", itertools.product((True, False), test_norm.NORMS))
def test_each_norm_fuses_in_each_kind_of_graph(tracer, case):
    add, norm = case

    def model(x, residual, weight):
        total = x + residual if add else x.sin()
        return *quantize(norm(total, weight).flatten(0, 1)), total

    assert_fuses_as_under_compile(tracer, model, randn(2, 3, K), randn(2, 3, K), randn(K))


@across(TRACERS, "name", test_activation.UNCHANGED)
def test_an_operator_that_changes_nothing_hides_no_site(tracer, name):
    keep = test_activation.UNCHANGED[name]
    assert_fuses_as_under_compile(tracer, lambda g, u: quantize(keep(keep(F.silu(g)) * u)), randn(5, K), randn(5, K))


@across(["make_fx", "export"], "name", test_near_misses.MISSES, every=4)
def test_a_near_miss_is_reported_and_keeps_its_values(tracer, name):
    function, inputs = test_near_misses.MISSES[name][0], (randn(K, K), randn(K, K))
    graph = TRACERS[tracer](lambda g, u: quantize(function(g, u)), *inputs)
    report = fusion_passes.fuse(graph)
    assert (len(report.fused), len(report.skipped)) == (0, 1)
    got, expected = (mx.dequantize(*each, "mxfp8") for each in (run(graph, *inputs), quantize(function(*inputs))))
    assert error(got, expected) < 3e-2


@pytest.mark.parametrize("tracer", ["make_fx", "export"])
def test_a_write_that_others_can_see_stays(tracer):
    def model(x, weight):
        gate, up = (both := x * 2).chunk(2, -1)
        return *quantize(F.silu(gate, inplace=True) * up), both, *quantize(F.rms_norm(x.add_(1), (2 * K,), weight))

    x, weight = randn(5, 2 * K), randn(2 * K)
    graph, ours, theirs = TRACERS[tracer](model, x.clone(), weight), x.clone(), x.clone()
    assert patterns(fusion_passes.fuse(graph)) == [["rms_norm"], ["act"], []]
    assert_same_bytes((*run(graph, ours, weight)[:3], ours), (*model(theirs, weight)[:3], theirs))


@across(["export", *(each for each in TRACERS if each != "export")], "arch", ["sm_90", "sm_100"])
def test_whole_blocks_are_lowered_alike(simulate, tracer, arch):
    simulate(arch)
    model, x = nn.Sequential(test_norm.Block(), test_norm.Block()), randn(5, K)
    expected, expected_report = fused(model, x)
    report = fusion_passes.fuse(graph := TRACERS[tracer](model, x))
    assert report.summary() == expected_report.summary() and len(report.fused) == 4
    assert torch.equal(run(graph, x), expected(x))
    if tracer == "export":
        assert [site.module for site in report.fused[:2]] == ["function.0.norm", "function.0.mlp"]


def test_a_fused_export_of_a_transformers_model_saves_and_loads():
    sizes = {"hidden_size": K, "intermediate_size": 128, "num_attention_heads": 2, "num_hidden_layers": 2}
    config = transformers.LlamaConfig(vocab_size=50, use_cache=False, return_dict=True, **sizes)
    model, ids = transformers.LlamaModel(config).bfloat16().eval(), torch.randint(50, (2, 9))
    mx.quantize_model(model)
    program, file = torch.export.export(model, (ids,)), io.BytesIO()
    assert fusion_passes.fuse(program).summary().startswith("fused 2 activation and 4 norm sites, skipped 0")
    torch.export.save(program, file)
    assert error(torch.export.load(file).module()(ids).last_hidden_state, model(ids).last_hidden_state) < 3e-2


def test_a_captured_graph_runs_before_and_after_the_pass():
    model, x = MLP(), randn(5, K)
    graph = fusion_passes.capture(model, x)
    assert "exp" in graph.operators() and "mx_kernels.quantize" in str(graph)
    assert error(graph(x), model(x)) < 3e-2
    assert len(fusion_passes.fuse(graph).fused) == 1
    assert graph.operators() == ["quantize", "gemm", "act_mul_and_quant", "gemm"]
    assert torch.equal(graph(x), model.oracle(x))
    assert fusion_passes.fuse(graph, strict=True).fused == []
    with pytest.raises(RuntimeError, match="recompile"):
        graph(randn(6, K))


def test_the_branches_of_a_condition_fuse():
    model, x = MLP(), randn(5, K)
    graph, report = fused(lambda x: torch.cond(x.sum() > 0, model, lambda x: -model(x), (x,)), x)
    assert len(report.fused) == 2 and not graph.graph.find_nodes(op="call_function", target=ops.gemm)
    assert torch.equal(graph(x.abs()), model.oracle(x.abs()))


def test_a_trace_with_real_tensors_may_have_sizes_that_depend_on_values():
    model, x = MLP(), randn(9, K)
    graph = make_fx(lambda x: model(x[x[:, 0] > 0]))(x)
    assert len(fusion_passes.fuse(graph).fused) == 1
    assert torch.equal(graph(x), model.oracle(x[x[:, 0] > 0]))


def test_a_model_of_torchs_own_modules_is_not_located_in_our_tracer():
    mx.quantize_model(model := nn.Sequential(nn.RMSNorm(K), nn.Linear(K, K)).bfloat16())
    for report in (fusion_passes.explain(model, x := randn(5, K)), fused(model, x)[1]):
        assert [site.module for site in report.fused] == ["0"] and "/fusion_passes/" not in report.fused[0].source


def test_what_would_give_an_empty_report_is_refused():
    with pytest.raises(TypeError, match="before unflatten"):
        fusion_passes.fuse(torch.export.unflatten(export(MLP(), randn(5, K))))
    for trace in (fusion_passes.capture, fusion_passes.explain):
        with pytest.raises(ValueError, match="meta device"):
            trace(quantize, randn(5, K).to("meta"))


def test_what_is_no_captured_graph_is_refused():
    with pytest.raises(TypeError, match="fuse takes a graph of"):
        fusion_passes.fuse(MLP())
    with pytest.raises(ValueError, match="not from symbolic_trace"):
        fusion_passes.fuse(torch.fx.symbolic_trace(nn.Sequential(nn.SiLU())))
    with pytest.raises(ValueError, match="no graph to capture"):
        fusion_passes.capture(lambda x: None, randn(1))
    with pytest.raises(RuntimeError, match="strict mode: nothing was fused"):
        fusion_passes.fuse(fusion_passes.capture(quantize, randn(5, K)), strict=True)
