import copy
import json
import logging
import os
import pickle
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch._dynamo.eval_frame import _debug_get_cache_entry_list
from torch._dynamo.utils import counters
from torch._inductor.custom_graph_pass import CustomGraphPass

import fusion_passes
import mx_kernels as mx
from fusion_passes import fusion_pass
from fusion_passes.backend import SLOT
from fusion_passes.fusion_pass import FusionPass
from mx_kernels.build import machine
from mx_kernels.plan import tuning
from tests.passes.helpers import MLP, Captured, K, assert_same_bytes, error, quantize, randn


class Counting(CustomGraphPass):
    def __init__(self, identity=None):
        self.identity, self.runs = identity, []

    def __call__(self, graph):
        self.runs.append(graph)

    def __deepcopy__(self, memo):
        return self

    def uuid(self):
        return self.identity


def test_the_backend_takes_our_options_and_inductors(simulate):
    calls, model, x, theirs = simulate("sm_90"), MLP(), randn(40, K), Counting()
    y = torch.compile(model, backend="mx_fusion", options={"low_m_max": 40, SLOT: theirs})(x)
    assert (calls, len(theirs.runs)) == ([("cutedsl", 40)] * 2, 1)
    assert torch.equal(y, model.oracle(x)) and not torch.equal(y, model(x))


def test_the_backend_takes_a_mode():
    seen, model, x = [], MLP(), randn(5, K)
    with torch._inductor.config.patch({SLOT: lambda graph: seen.append(torch._inductor.config.max_autotune)}):
        assert torch.equal(torch.compile(model, backend="mx_fusion", mode="max-autotune")(x), model.oracle(x))
    assert seen == [True]


def test_installing_twice_keeps_each_other_pass_once(caplog):
    early, late, model, x = Counting(), Counting(), MLP(), randn(5, K)
    with torch._inductor.config.patch(fusion_passes.inductor_options({SLOT: early})):
        options = fusion_passes.inductor_options(fusion_passes.inductor_options({SLOT: late}), strict=True)
        with caplog.at_level(logging.INFO, "fusion_passes"):
            assert torch.equal(torch.compile(model, backend="mx_fusion", options=options)(x), model.oracle(x))
    assert (len(early.runs), len(late.runs), caplog.text.count("fused 1 activation")) == (1, 1, 1)


def test_running_twice_changes_nothing_more(simulate):
    class Twice(FusionPass):
        def run(self, graph):
            super().run(graph)
            once, report = str(graph), super().run(graph)
            assert str(graph) == once
            return report

    simulate("sm_90")
    model, x = MLP(), randn(5, K)
    assert torch.equal(Captured(model, fusion=Twice(strict=True))(x), model.oracle(x))


def test_equal_options_share_one_compilation():
    x, theirs = randn(5, K), Counting()
    for _ in range(3):
        torch.compile(MLP(), options=fusion_passes.inductor_options({SLOT: theirs}))(x)
    assert len(theirs.runs) == 1


def test_the_options_pickle_and_copy_after_use():
    options = fusion_passes.inductor_options(low_m_max=8)
    Captured(MLP(), fusion=options[SLOT])(randn(5, K))
    for clone in (pickle.loads(pickle.dumps(options)), copy.deepcopy(options)):
        assert clone == options and clone[SLOT].uuid() == options[SLOT].uuid()


def test_the_uuid_covers_all_that_changes_a_graph(monkeypatch):
    monkeypatch.setattr(machine, "missing", lambda module: None)
    uuids = [FusionPass(**each).uuid() for each in ({}, {"low_m_max": 8}, {"disable": "act"}, {"strict": True})]
    uuids += [fusion_passes.inductor_options({SLOT: Counting(each)})[SLOT].uuid() for each in ("one", "two", None)]
    assert FusionPass().uuid() == uuids[0] and uuids[-1] is None
    monkeypatch.setenv("MX_FUSION_GEMM_BACKEND", "triton")
    uuids.append(FusionPass().uuid())
    for module, name in [(tuning, "fingerprint"), (machine, "missing"), (fusion_pass, "_code_hash")]:
        monkeypatch.setattr(module, name, lambda argument: "changed")
        uuids.append(FusionPass().uuid())
    assert len(set(uuids)) == len(uuids)


@pytest.mark.parametrize(
    ("options", "message"),
    [({"low_m_max": -1}, "low_m_max=-1"), ({"gemm_backend": "fast"}, "'fast'"), ({"low_m": 3}, "low_m")],
)
def test_an_invalid_setting_is_refused(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        fusion_passes.inductor_options(**options)
    with pytest.raises(RuntimeError, match=message):
        torch.compile(MLP(), backend="mx_fusion", options=options)(randn(5, K))


@pytest.mark.parametrize(
    ("model", "x", "message"),
    [
        (lambda x: quantize(F.silu(x) * x), randn(5, 48), "K=48"),
        (lambda x: mx.act_mul_and_quant(x, "mxfp8"), randn(5, 65), "must be even"),
        (lambda x: quantize(F.silu(x) * x, "mxfp6"), randn(5, K), "format='mxfp6'"),
        (lambda x: quantize(F.silu(x) * x), randn(5, K).double(), "torch.float64"),
    ],
)
def test_bad_input_is_named_when_compiled(model, x, message):
    with pytest.raises((RuntimeError, ValueError), match=message):
        torch.compile(model, backend="mx_fusion")(x)


def test_generated_code_around_fused_operators():
    mlp, weight = MLP(), randn(K)

    def model(x, residual):
        total = (x * 2).transpose(0, 1) + residual
        y = mlp(F.rms_norm(total, (K,), weight))
        residual.zero_()
        return y + total

    x, residual = randn(3, 5, K), randn(5, 3, K)
    expected = model(x, residual.clone())
    assert error(torch.compile(model, backend="mx_fusion")(x, residual), expected) < 3e-2
    assert not residual.any()


def test_a_cached_graph_for_a_narrow_range_of_m_does_not_serve_a_wider_one(simulate):
    calls, model = simulate("sm_90"), MLP()
    for bounds, m in [({"min": 2, "max": 32}, 9), ({}, 64)]:
        torch._dynamo.reset()
        compiled = torch.compile(model, options=fusion_passes.inductor_options(low_m_max=32))
        torch._dynamo.mark_dynamic(x := randn(8, K), 0, **bounds)
        compiled(x)
        compiled(randn(m, K))
    assert calls[-1] == ("cutlass", 64)


PROCESS = """
import json, sys, torch
from torch._dynamo.utils import counters
from torch.profiler import profile
from tests.passes.helpers import K, linear, randn

outcomes = []
for options, rounding in json.loads(sys.argv[1]):
    torch._dynamo.reset(), counters.clear()
    q, k = linear(K, 32, rounding=rounding), linear(K, 64, rounding=rounding)
    model = lambda x: (q(x), k(x))
    compiled = torch.compile(model, **({} if options is None else {"backend": "mx_fusion", "options": options}))
    with torch.no_grad():
        compiled(randn(5, K))
        with profile() as recorded:
            compiled(randn(5, K))
    quantizations = sum(event.name == "mx_kernels::quantize" for event in recorded.events())
    outcomes.append([quantizations, bool(counters["inductor"]["fxgraph_cache_hit"])])
print(json.dumps(outcomes))
"""


def test_processes_that_share_a_cache_each_run_their_own_graph(tmp_path):
    def run(*steps):
        environment = os.environ | {"TORCHINDUCTOR_CACHE_DIR": str(tmp_path), "PYTHONPATH": os.pathsep.join(sys.path)}
        environment["TORCHINDUCTOR_VEC_ISA_OK"] = "1"  # Spares each new cache a probe of the CPU.
        command = [sys.executable, "-c", PROCESS, json.dumps(steps)]
        done = subprocess.run(command, env=environment, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return [tuple(each) for each in json.loads(done.stdout)]

    off, on = (None, "rceil"), ({}, "rceil")
    assert run(off, on) == [(2, False), (1, False)]
    changed = [({"low_m_max": 8}, "rceil"), ({}, "floor")]
    assert run(on, *changed, off) == [(1, True), (1, False), (1, False), (2, True)]


def test_explain_reports_each_site(simulate):
    simulate("sm_90")
    first, second = MLP(), MLP()

    def model(x, *, scale):
        gate, up = second.gate_up(first(x)).chunk(2, -1)
        return second.down(F.silu(gate) * up * scale)

    report = fusion_passes.explain(model, randn(5, K), kwargs={"scale": 2}, low_m_max=16)
    (fused,), (skipped,) = report.fused, report.skipped
    assert (fused.kind, fused.pattern, fused.reason) == ("act", "silu*mul", None) and "helpers.py:" in fused.source
    assert [fused.gemms[0].backend(m) for m in (1, 16, 17)] == ["cutedsl", "cutedsl", "cutlass"]
    assert skipped.source == f"{__file__}:{model.__code__.co_firstlineno + 2}"
    assert skipped.reason in str(report) and "cutedsl for M <= 16, cutlass above" in str(report)


def test_explain_on_a_warm_cache_leaves_the_compiled_model_as_it_was():
    model, x = MLP(), randn(5, K)
    compiled = torch.compile(model, backend="mx_fusion")
    expected = compiled(x)
    for m in range(2, 12):
        assert len(fusion_passes.explain(compiled if m % 2 else model, randn(m, K)).fused) == 1
    graphs = counters["stats"]["unique_graphs"]
    assert torch.equal(compiled(x), expected) and counters["stats"]["unique_graphs"] == graphs
    assert len(_debug_get_cache_entry_list(MLP.forward.__code__)) == 1


def test_explain_counts_layers_that_share_a_graph_after_a_break():
    class Breaking(MLP):
        def forward(self, x):
            torch._dynamo.graph_break()
            return MLP.forward(self, x)

    model = torch.nn.Sequential(Breaking(), Breaking(), Breaking())
    for _ in range(2):
        assert len(fusion_passes.explain(model, randn(5, K)).fused) == 3
    assert _debug_get_cache_entry_list(Breaking.forward.__code__) == []


def test_the_documented_extension_works():
    page, names = (Path(__file__).parents[2] / "docs/extending.md").read_text(), {}
    exec(page.split("```python")[1].split("```")[0], names)
    x = randn(5, 2 * K)
    captured = Captured(lambda g, u: quantize(0.5 * g * (1 + torch.tanh(g * 0.5)) * u), fusion=names["MyPass"]())
    assert_same_bytes(captured(*x.chunk(2, -1)), mx.act_mul_and_quant(x, "mxfp8"))
