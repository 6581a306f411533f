"""The expert benchmark measures what it is asked to. Our kernels run interpreted, and a stand-in keeps the time."""

import contextlib
import dataclasses
import json
import os
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch

import mx_kernels as mx
from benchmarks import benchmark_cutlass_moe_fp8 as benchmark
from benchmarks.experts import bench as moe_bench
from benchmarks.experts import build as moe_build
from benchmarks.experts import flashinfer_peer
from benchmarks.experts import gates as moe_gates
from benchmarks.experts import peers as moe_peers
from benchmarks.experts import tuning as moe_tuning
from benchmarks.experts.layers import Checkpoint, Recipe, Shape, random_tokens
from mx_kernels.backends.triton import grouped
from mx_kernels.build import machine
from mx_kernels.plan import tuning
from mx_kernels.spec import reference
from mx_kernels.spec.experts import SILU, Gating, activate
from mx_kernels.tools import timing
from tests.moe.test_interpreted import interpret, pytestmark  # noqa: F401
from tests.runtime.data import row_error

TINY = Shape(experts=2, top_k=1, hidden=64, intermediate=32)
CPU = torch.device("cpu")


class Graph(list):
    def replay(self):
        pass


def stand_in_for_time(monkeypatch):
    monkeypatch.setitem(benchmark.MODELS, "tiny", TINY)
    monkeypatch.setattr(timing, "COLD_BYTES", 1)
    monkeypatch.setattr(timing, "capture", Graph)
    monkeypatch.setattr(timing, "replay_times", lambda graphs: [7.0 * len(calls) for calls in graphs])
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: "an interpreter")


@pytest.fixture
def device(monkeypatch):
    stand_in_for_time(monkeypatch)
    return interpret(monkeypatch, "sm_90", 90)


@pytest.mark.parametrize("per_channel", [False, True])
@pytest.mark.parametrize("per_token", [False, True])
def test_each_switch_reaches_the_kernels(device, per_token, per_channel):
    flags = ["--per-act-token-opts", str(per_token), "--per-out-ch-opts", str(per_channel).lower()]
    (recipe,) = benchmark.recipes(benchmark.parse(flags))
    bench = benchmark.Bench(benchmark.Layer("tiny", 1, TINY, recipe), device, ["Triton"], [2], {})
    checkpoint, run = bench.checkpoint, bench.contenders["Triton"].load()
    for payload, scales in ((checkpoint.gate_up, checkpoint.gate_up_scales), (checkpoint.down, checkpoint.down_scales)):
        assert (payload.float().abs().amax(-1) == 448).all() == per_channel
        assert scales[0].numel() == (payload.shape[1] if per_channel else 1)
        assert (scales[0].max() > 2 * scales[0].min()) == per_channel

    x, ids, weights = random_tokens(2, TINY, device)
    x[1] *= 2.0**-20
    out, expected = run(x, ids, weights), checkpoint.expected(x, ids, weights)
    assert out[1].any() == per_token and row_error(out[: 1 + per_token], expected[: 1 + per_token]) < 0.01


def test_block_scales_reach_the_kernels_and_have_their_own_peers(device):
    args = benchmark.parse(["--formats", "fp8-block"])
    layer = benchmark.Layer("tiny", 1, Shape(2, 1, 160, 160), *benchmark.recipes(args))
    assert list(moe_peers.contenders(layer.recipe, args.only)) == [
        *("CUTLASS", "Triton", "vLLM Triton", "DeepGEMM", "FlashInfer")
    ]
    bench = benchmark.Bench(layer, device, ["Triton", "vLLM Triton"], [2], {})
    checkpoint, batch = bench.checkpoint, random_tokens(2, layer.shape, device)
    assert checkpoint.gate_up_scales.unique().shape == (2 * 4 * 2,) and checkpoint.prepare().format == "fp8_block"
    assert row_error(bench.contenders["Triton"].load()(*batch), checkpoint.expected(*batch)) < 0.01
    with pytest.raises(NotImplementedError, match="whole blocks"):
        bench.contenders["vLLM Triton"].load()


def test_a_backend_that_cannot_run_or_is_wrong_shows_nan_and_the_rest_are_timed(device, monkeypatch, capsys, tmp_path):
    monkeypatch.setattr(machine, "missing", {"hopper.cutlass": "nvcc was not found"}.get)
    monkeypatch.setitem(
        moe_peers.FP8_PEERS, "vLLM CUTLASS", lambda *_: moe_peers.Contender(lambda: lambda x, *_: x * 0)
    )
    flags = "--model tiny --tp-sizes 1 --batch-size 2 --per-act-token-opts true --per-out-ch-opts false --output"
    benchmark.run(benchmark.parse([*flags.split(), str(tmp_path / "out.json")]), device)
    text = capsys.readouterr().out
    assert "per-tensor weights, per-token activations" in text
    assert ["2", "NaN", "7.0", "NaN", "NaN", "0.0"] in map(str.split, text.splitlines())
    (cell,) = json.loads((tmp_path / "out.json").read_text())["cells"]
    for name, reason in {"CUTLASS": "nvcc", "vLLM Triton": "one switch", "vLLM CUTLASS": "wrong result"}.items():
        assert reason in cell["skipped"][name] and f"NaN for {name}: {cell['skipped'][name]}" in text


def test_tuning_writes_the_cut_off_and_the_tiles_that_beat_the_rule(device, monkeypatch, tmp_path):
    def time(runs, calls):
        winner = ("triton", 32) if len(next(iter(runs.values()))[0].args[0]) == 2 else ("cutlass", 32)
        return {each: 1.0 if isinstance(each, str) or (each[0], each[1].tokens) == winner else 2.0 for each in runs}

    monkeypatch.setattr(moe_tuning.cutlass, "Gemm", grouped.Gemm)
    monkeypatch.setattr(benchmark.Bench, "time", staticmethod(time))
    flags = "--model tiny --tp-sizes 1 --batch-size 2 17 --formats MXFP8 --only Triton --tune"
    benchmark.run(benchmark.parse([*flags.split(), str(tmp_path / "table.json")]), device)
    entry = tuning.read(tmp_path / "table.json").entries["mxfp8-experts", 64, 64]
    assert entry.low_m_max == 8 and list(entry.tiles) == ["triton"] and entry.tiles["triton"][8]["tokens"] == 32


@pytest.mark.parametrize("format", ["mxfp8", "mxfp4", "nvfp4"])
@pytest.mark.parametrize("interleaved", [False, True])
def test_repeated_and_padded_experts_give_the_same_result(format, interleaved):
    shape = Shape(13, 2, 96, 32, moe_gates.OAI, biases=True, interleaved=interleaved)
    few = Checkpoint.random(shape, Recipe(format), CPU, distinct=3)
    x, ids, weights = random_tokens(9, shape, CPU)
    expected, padded = few.expected(x, ids % 3, weights), few.padded(128, 64)
    assert (padded.shape.hidden, padded.shape.intermediate) == (128, 64)
    assert 0 < row_error(expected, few.exact(x, ids, weights)) < moe_bench.MAX_ERROR
    for checkpoint in (few, padded):
        out = moe_peers.ours(checkpoint, [9]).load()(*moe_peers.padding(checkpoint)(x, ids, weights))
        assert row_error(out[:, :96], expected) < 1e-2 and not out[:, 96:].any()
    plain = mx.fused_experts(
        x, dataclasses.replace(few, down_bias=None).prepare(), ids, weights, **shape.gating._asdict()
    )
    assert row_error(plain, expected) > moe_bench.MAX_ERROR


@pytest.mark.parametrize("recipe", [Recipe("mxfp8"), Recipe("nvfp4"), Recipe("fp8", per_channel=False)])
def test_a_builds_checkpoint_repeats_a_few_rows_in_the_full_shape(recipe):
    full, light = (Checkpoint.random(TINY, recipe, CPU, rows=rows) for rows in (None, 24))
    assert (light.gate_up.shape, light.down_scales.shape) == (full.gate_up.shape, full.down_scales.shape)
    gate_up, _ = light.values(1)
    assert torch.equal(gate_up[:24], gate_up[24:48]) and not torch.equal(gate_up[0], gate_up[1])


def test_a_transposed_tensor_is_spread_in_its_own_layout():
    few = torch.arange(18).view(3, 2, 3).mT
    whole = Checkpoint.random(Shape(8, 1, 32, 32), Recipe("mxfp4"), CPU).spread(few)
    assert torch.equal(whole, few[torch.arange(8) % 3]) and whole.stride() == few.stride()


def test_flashinfers_w4a8_runs_only_when_named_and_says_why_it_cannot(device, capsys):
    usual = moe_peers.contenders(Recipe("mxfp4"), benchmark.parse(["--families"]).only)
    assert "FlashInfer W4A8" not in usual and {"Humming grouped A8", "Humming grouped A16"} <= usual.keys()
    flags = "--model tiny --tp-sizes 1 --batch-size 2 --formats nvfp4 --only"
    benchmark.run(benchmark.parse([*flags.split(), "FlashInfer W4A8", "Humming grouped A8/128"]), device)
    header, row, *notes = capsys.readouterr().out.splitlines()[2:]
    assert header.index("A8/128") + len("A8/128") == row.rindex("NaN") + len("NaN")
    assert notes[0].startswith("NaN for FlashInfer W4A8") and "MXFP4 only" in notes[0]
    assert notes[1].startswith("NaN for Humming grouped A8/128")


def w4a8_on_the_cpu(out, x, ids, weights, first, first_bias, second, second_bias, dtype, scales, _, *gate, **options):
    """What FlashInfer documents of its kernel, on weights whose bytes are not interleaved."""

    def values(payload, folded, residuals):
        experts, rows, _ = payload.shape
        shifts = folded.view(torch.uint8).unflatten(4, (4, 4)).permute(0, 1, 4, 3, 2, 5).reshape(experts * rows, -1)
        fp8 = reference.dequantize(payload.flatten(0, 1), shifts + (127 - 6), "row_major", torch.float64)
        return fp8.view(experts, rows, -1) * residuals.view(-1, 1, 1)

    assert options["use_w4_group_scaling"] and options["use_wfp4afp8_humming"]
    alpha, beta, limit, _, *situ = (each if each is None else each[len(first) - 1].item() for each in gate[:6])
    gatings = {"Swiglu": Gating("silu", limit, alpha or 1.0, beta or 0.0), "Situ": Gating("situ", situ=tuple(situ))}
    rows = torch.einsum("th,tknh->tkn", x.double(), values(first, *scales[:2])[ids])
    up, gate = (rows if first_bias is None else rows + first_bias[ids]).chunk(2, -1)
    rows = activate(torch.cat([gate, up], -1), gatings[options["activation_type"].name])
    rows = torch.einsum("tki,tkhi->tkh", rows, values(second, *scales[3:])[ids])
    return [out.copy_(((rows if second_bias is None else rows + second_bias[ids]) * weights[..., None]).sum(1))]


@pytest.mark.parametrize(
    ("gating", "gpt_oss"), [(SILU, False), (moe_gates.CLAMPED, False), (moe_gates.SITU, False), (moe_gates.OAI, True)]
)
def test_flashinfer_gets_the_checkpoints_values(monkeypatch, gating, gpt_oss):
    fused_moe = pytest.importorskip("flashinfer.fused_moe")
    library = SimpleNamespace(
        interleave_moe_weights_for_sm90_mixed_gemm=lambda weight, out, kind: out.copy_(weight),
        cutlass_fused_moe=w4a8_on_the_cpu,
    )
    monkeypatch.setattr(fused_moe.core, "get_cutlass_fused_moe_module", lambda arch: library)
    monkeypatch.setattr(fused_moe.core, "device_support_pdl", lambda device: True)
    for module in (fused_moe.core, fused_moe.prepare):
        monkeypatch.setattr(module, "get_compute_capability", lambda device: (9, 0))
    monkeypatch.setattr(torch.cuda, "device", contextlib.nullcontext)
    monkeypatch.setattr(torch.Tensor, "is_cuda", True)
    shape = Shape(7, 2, 160, 96, gating, biases=gpt_oss, interleaved=gpt_oss)
    few = Checkpoint.random(shape, Recipe("mxfp4"), CPU, distinct=3)
    x, ids, weights = random_tokens(5, shape, CPU)
    x *= 8  # past every gate's limit
    load, inputs, _ = flashinfer_peer.w4a8(few, [5])
    out = load()(*inputs(x, ids, weights))
    assert row_error(out[:, :160], few.exact(x, ids, weights)) < 5e-3 and not out[:, 160:].any()


def test_routing_bits_name_each_tokens_experts():
    bits = moe_peers._routing_bits(torch.tensor([[0, 31], [33, 64]], dtype=torch.int32), 65)
    assert bits.tolist() == [[1 + 2**31, 0, 0], [0, 2, 1]]


def test_skewed_routing_has_steady_favourites():
    torch.manual_seed(0)
    shape, skew = Shape(128, 4, 32, 32), moe_bench.ROUTINGS["skewed"]
    even, first, second = (
        random_tokens(4096, shape, CPU, skew=each)[1].flatten().bincount() for each in (0, skew, skew)
    )
    assert even.max() < 1.4 * 128 and 5 * 128 < first.max() < 8 * 128 and first.argmax() == second.argmax()


def test_families_come_whole_and_in_their_shards():
    layers = benchmark.layers(benchmark.parse(["--families", "gpt-oss-120b", "m3"]))
    assert [(each.tp, each.shape.intermediate) for each in layers[:5]] == [
        (1, 2880),
        (4, 736),
        (4, 672),
        (8, 384),
        (8, 192),
    ]
    assert [each.recipe.format for each in layers] == ["mxfp4"] * 5 + ["mxfp8"] * 2
    for model, format in {"qwen3": "fp8", "deepseek": "fp8", "k3": "mxfp4"}.items():
        assert [(each.tp, each.recipe.format) for each in benchmark.layers(benchmark.parse(["--model", model]))] == [
            (8, format)
        ]


def test_a_cell_has_its_limit_and_its_best_peer_when_few_fit_in_memory(monkeypatch):
    stand_in_for_time(monkeypatch)
    layer, times = benchmark.Layer("tiny", 1, TINY, Recipe("mxfp4")), iter([[1, 4], [3]])
    monkeypatch.setattr(moe_peers, "MX_PEERS", {"slow": moe_peers.ours, "fast": moe_peers.ours})
    monkeypatch.setattr(moe_bench, "_room", lambda device: 2.5 * layer.bytes)
    monkeypatch.setattr(moe_bench, "BYTES_PER_MICROSECOND", 1)
    monkeypatch.setattr(timing, "replay_times", lambda graphs: next(times))
    bench = benchmark.Bench(layer, CPU, ["ours", "slow", "fast"], [1], {})
    cell = bench.measure(bench.batches(1))
    assert cell["microseconds"] == {"ours": 1, "slow": 4, "fast": 3} and (cell["best_peer"], cell["ratio"]) == (
        "fast",
        3,
    )
    assert (cell["limit"], cell["limited_by"]) == (3 * 64 * 32 * 17 / 32, "memory")


def run_with_a_peer_that_crashes(args, *rest):
    def crashing(checkpoint, token_counts):
        def fatal(x):
            return len(x) == 2 and checkpoint.recipe.format == "mxfp4"

        run = moe_peers.ours(checkpoint, token_counts).load()
        return moe_peers.Contender(lambda: lambda x, *rest: os._exit(9) if fatal(x) else run(x, *rest))

    stand_in_for_time(pytest.MonkeyPatch())
    moe_peers.MX_PEERS["Marlin"], torch.cuda.synchronize = crashing, lambda: None
    benchmark.run(args, CPU, *rest)


@pytest.mark.full
@pytest.mark.parametrize(("jobs", "first"), [("1", 7), ("2", None)])
def test_a_contender_that_ends_the_process_loses_only_its_own_cells(monkeypatch, tmp_path, jobs, first):
    stand_in_for_time(monkeypatch)
    flags = (
        f"--model tiny --tp-sizes 1 --batch-size 1 2 --formats mxfp4 mxfp8 --only ours Marlin --jobs {jobs} --output"
    )
    benchmark.supervise(benchmark.parse([*flags.split(), str(tmp_path / "out.json")]), run_with_a_peer_that_crashes)
    cells = json.loads((tmp_path / "out.json").read_text())["cells"]
    assert [list(cell["microseconds"].values()) for cell in cells] == [[7, first], [7, None], [7, 7], [7, 7]]
    assert "status 9" in cells[1]["skipped"]["Marlin"]


def test_building_calls_a_contender_at_every_size_and_gives_its_memory_back(monkeypatch):
    sizes, room = [], moe_build.Room(100)
    contender = moe_peers.Contender(lambda: lambda x, *_: sizes.append((len(x), room.free.value)))
    monkeypatch.setattr(torch.cuda, "synchronize", lambda: None)
    for each in (contender, contender._replace(built=True)):
        moe_build.warm(benchmark.Layer("tiny", 1, TINY, Recipe("mxfp4")), each, [1, 5], room, CPU)
    assert sizes == [(5, 0), (1, 0)] and room.free.value == 100


def test_kernels_that_layers_share_are_built_by_one_process_and_first():
    layers = benchmark.layers(benchmark.parse(["--families", "k3", "qwen3"]))
    lanes = moe_build.lanes(layers, ["Humming A8", "vLLM Triton", "Marlin"])
    assert [[name for _, name in lane] for lane in lanes] == [["Marlin"] * 4, *[["Humming A8"]] * 4]
    assert [lane[0][0] for lane in lanes] == [layers[3], *layers]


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
        ("--model gpt-oss-20b --formats fp8-block", "does not apply to gpt-oss"),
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
