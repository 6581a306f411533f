"""The expert benchmark measures what it is asked to. Our kernels run interpreted, and a stand-in keeps the time."""

import json
import subprocess
import sys

import pytest

from benchmarks import benchmark_cutlass_moe_fp8 as benchmark
from benchmarks import moe_peers
from benchmarks.moe_layers import Recipe, Shape, random_tokens
from mx_kernels.backends.triton import grouped
from mx_kernels.build import machine
from mx_kernels.plan import pipeline, tuning
from mx_kernels.tools import timing
from tests.moe.test_interpreted import interpret, pytestmark  # noqa: F401
from tests.runtime.data import row_error

TINY = Shape(experts=2, top_k=1, hidden=64, intermediate=32)


@pytest.fixture
def device(monkeypatch):
    monkeypatch.setitem(benchmark.MODELS, "tiny", TINY)
    monkeypatch.setattr(timing, "COLD_BYTES", 1)
    monkeypatch.setattr(timing, "capture", lambda calls: calls)
    monkeypatch.setattr(timing, "replay_times", lambda graphs: [7.0 * len(calls) for calls in graphs])
    return interpret(monkeypatch, "sm_90", 90)


@pytest.mark.parametrize("per_channel", [False, True])
@pytest.mark.parametrize("per_token", [False, True])
def test_each_switch_reaches_the_kernels(device, per_token, per_channel):
    flags = ["--per-act-token-opts", str(per_token), "--per-out-ch-opts", str(per_channel).lower()]
    (recipe,) = benchmark.recipes(benchmark.parse(flags))
    bench = benchmark.Bench(TINY, recipe, device, ["Triton"])
    checkpoint, (run,) = bench.checkpoint, bench.runs["Triton"]
    for payload, scales in ((checkpoint.gate_up, checkpoint.gate_up_scales), (checkpoint.down, checkpoint.down_scales)):
        assert (payload.float().abs().amax(-1) == 448).all() == per_channel
        assert scales[0].numel() == (payload.shape[1] if per_channel else 1)
        assert (scales[0].max() > 2 * scales[0].min()) == per_channel

    x, ids, weights = random_tokens(2, TINY, device)
    x[1] *= 2.0**-20
    out, expected = run(x, ids, weights), checkpoint.expected(x, ids, weights)
    assert out[1].any() == per_token and row_error(out[: 1 + per_token], expected[: 1 + per_token]) < 0.01


def test_a_backend_that_cannot_run_or_is_wrong_shows_nan_and_the_rest_are_timed(device, monkeypatch, capsys, tmp_path):
    monkeypatch.setattr(machine, "missing", {"hopper.cutlass": "nvcc was not found"}.get)
    monkeypatch.setitem(moe_peers.FP8_PEERS, "vLLM CUTLASS", lambda checkpoint: lambda x, ids, weights: x * 0)
    flags = "--model tiny --tp-sizes 1 --batch-size 2 --per-act-token-opts true --per-out-ch-opts false --output"
    benchmark.run(benchmark.parse([*flags.split(), str(tmp_path / "out.json")]), device)
    text = capsys.readouterr().out
    assert "per-tensor weights, per-token activations" in text
    assert ["2", "NaN", "7.0", "NaN", "NaN"] in map(str.split, text.splitlines())
    (cell,) = json.loads((tmp_path / "out.json").read_text())["cells"]
    for name, reason in {"CUTLASS": "nvcc", "vLLM Triton": "one switch", "vLLM CUTLASS": "wrong result"}.items():
        assert reason in cell["skipped"][name] and f"NaN for {name}: {cell['skipped'][name]}" in text


def test_tuning_writes_the_cut_off_and_the_tiles_that_beat_the_rule(device, monkeypatch, tmp_path):
    def time(runs, batches):
        winner = ("triton", 32) if len(batches[0][0]) == 2 else ("cutlass", 32)
        return {each: 1.0 if isinstance(each, str) or (each[0], each[1].tokens) == winner else 2.0 for each in runs}

    monkeypatch.setattr(pipeline, "load_gemm", lambda name, *rest: grouped.Gemm(*rest))
    monkeypatch.setattr(benchmark.Bench, "time", staticmethod(time))
    flags = "--model tiny --tp-sizes 1 --batch-size 2 17 --formats MXFP8 --only Triton --tune"
    benchmark.run(benchmark.parse([*flags.split(), str(tmp_path / "table.json")]), device)
    entry = tuning.read(tmp_path / "table.json").entries["mxfp8-experts", 64, 64]
    assert entry.low_m_max == 8 and list(entry.tiles) == ["triton"] and entry.tiles["triton"][8]["tokens"] == 32


def test_models_and_formats_as_people_type_them():
    args = benchmark.parse(
        ["--model", "meta-llama/Llama-4-Maverick-17B-128E-Instruct-FP8", "mixtral-8x7b", "--formats", "mxfp4"]
    )
    assert [benchmark.MODELS[name].experts for name in args.model] == [128, 8]
    assert benchmark.recipes(args) == [Recipe("mxfp4")]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--model gpt2", "'gpt2' is not one of"),
        ("--model qwen3 --tp-sizes 16", "does not split Qwen3-30B-A3B's 768 columns"),
        ("--per-out-ch-opts maybe", "'maybe' is not true or false"),
        ("--formats mxfp8 --per-act-token-opts true", "apply to fp8"),
    ],
)
def test_bad_flags_are_named(capsys, flags, message):
    with pytest.raises(SystemExit):
        benchmark.parse(flags.split())
    assert message in capsys.readouterr().err


def test_it_runs_as_a_script_from_anywhere(tmp_path):
    text = subprocess.check_output([sys.executable, benchmark.__file__, "--help"], cwd=tmp_path, text=True)
    assert "--per-act-token-opts" in text
