"""The fused-experts operator on the CPU: its meaning, its checks and its dispatch."""

import dataclasses
import functools
import json
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F

import mx_kernels as mx
from benchmarks.experts.layers import Checkpoint, random_tokens
from mx_kernels.build import machine
from mx_kernels.ops import moe as ops
from mx_kernels.ops.experts import problem_of
from mx_kernels.plan import dispatch, options, tuning
from mx_kernels.spec import experts as reference
from mx_kernels.spec.formats import FOLDED
from tests.moe.cases import MODULES, RECIPES, SMALL, recipes
from tests.runtime.data import row_error

CPU = torch.device("cpu")


def checkpoint_of(name):
    return Checkpoint.random(SMALL, RECIPES[name], CPU)


@recipes()
@pytest.mark.parametrize("weight_on_input", [False, True])
def test_it_is_an_unquantized_layer_within_the_error_of_its_activations(recipe, weight_on_input):
    checkpoint = Checkpoint.random(SMALL, recipe, CPU)
    x, ids, weights = random_tokens(9, SMALL, CPU)
    exact = torch.zeros(x.shape, dtype=torch.float64)
    for token, slot in torch.cartesian_prod(*map(torch.arange, ids.shape)).tolist():
        (gate_up, down), weight = checkpoint.values(ids[token, slot]), weights[token, slot].item()
        gate, up = (gate_up @ x[token].double() * (weight if weight_on_input else 1)).chunk(2)
        exact[token] += down @ (F.silu(gate) * up) * (1 if weight_on_input else weight)
    out = mx.fused_experts(x, checkpoint.prepare(), ids, weights, weight_on_input=weight_on_input)
    assert torch.equal(out, checkpoint.expected(x, ids, weights, weight_on_input=weight_on_input))
    assert row_error(out.flatten(), exact.flatten()) < (0.3 if recipe.activations == "mxfp4" else 0.07)


def test_the_ranks_of_expert_parallelism_add_up():
    checkpoint, (x, ids, weights) = checkpoint_of("w4a8"), random_tokens(9, SMALL, CPU, torch.float32)
    tensors, total = (checkpoint.gate_up, checkpoint.gate_up_scales, checkpoint.down, checkpoint.down_scales), 0
    for own in ([3, 0], [1, 2, 4]):
        expert_map = torch.tensor([own.index(each) if each in own else -1 for each in range(SMALL.experts)])
        experts = mx.prepare_experts(*(each[own] for each in tensors), "mxfp4")
        total += mx.fused_experts(x, experts, ids, weights, expert_map=expert_map)
    torch.testing.assert_close(total, checkpoint.expected(x, ids, weights))


def test_gate_and_up_may_each_have_a_scale():
    checkpoint, scales = checkpoint_of("fp8-token-tensor"), torch.rand(SMALL.experts, 2)
    experts = dataclasses.replace(checkpoint, gate_up_scales=scales).prepare()
    for half, values, scale in zip(
        experts.values(3)[0].chunk(2), checkpoint.gate_up[3].chunk(2), scales[3], strict=True
    ):
        assert torch.equal(half, values.double() * scale)


def test_a_token_has_its_own_scale_only_when_asked():
    x = torch.randn(2, 64) * torch.tensor([[1.0], [2.0**-20]])
    assert row_error(reference.rounded(x, "fp8"), x) < 0.04
    assert not reference.rounded(x, "fp8", x.abs().max() / 448)[1].any()


def test_it_is_a_well_formed_operator_and_compiles_once_for_every_batch():
    experts, batch = checkpoint_of("fp8-tensor-channel").prepare(), random_tokens(4, SMALL, CPU)
    fields = [getattr(experts, field.name) for field in dataclasses.fields(experts)]
    arguments = (*batch, None, *fields, False, *reference.SILU[:4], *reference.SITU)
    # The schema test cannot compare float8 inputs.
    torch.library.opcheck(ops.operator, arguments, test_utils=("test_faketensor", "test_autograd_registration"))
    layer = torch.compile(mx.fused_experts, backend="aot_eager", fullgraph=True, dynamic=True)
    layer(batch[0], experts, *batch[1:])
    x, ids, weights = random_tokens(700, SMALL, CPU)
    with torch.compiler.set_stance("fail_on_recompile"):
        assert torch.equal(layer(x, experts, ids, weights), mx.fused_experts(x, experts, ids, weights))
    with pytest.raises(RuntimeError, match="fused_experts is an inference operator"):
        mx.fused_experts(x[:1].requires_grad_(), experts, ids[:1], weights[:1]).sum().backward()


@pytest.mark.parametrize(
    ("recipe", "name", "change", "message"),
    [
        ("w8a8", "format", lambda _: "int8", "format='int8' is not one of mxfp8, mxfp4, nvfp4, fp8"),
        ("w8a8", "format", lambda _: "mxfp4", "gate_up has dtype torch.float8_e4m3fn"),
        ("w8a8", "gate_up", lambda w: w[0], r"gate_up has shape \[192, 160\]"),
        ("w8a8", "gate_up", lambda w: w[:, 1:], r"gate_up has shape \[5, 191, 160\]; expected \[5, 192, 160\]"),
        ("w8a8", "down", lambda w: w[..., :48], "down has K=48"),
        ("w8a8", "down", lambda w: w[:, :128], r"down has shape \[5, 128, 96\]"),
        ("w4a8", "down", lambda w: w.to("meta"), "down is on device meta"),
        ("w4a8", "down_scales", lambda s: s[:4], r"down_scales has shape \[4, 160, 3\]"),
        ("w4a8", "activation_scales", lambda _: torch.ones(2), "applies to format='fp8' only"),
        ("fp8-token-channel", "down_scales", lambda s: s[:, :2], r"expected \[5, 1\] or \[5, 160\]"),
        ("fp8-token-channel", "gate_up_scales", lambda s: s.int(), "gate_up_scales has dtype torch.int32"),
        ("fp8-tensor-tensor", "activation_scales", lambda s: s * 0, "not both positive"),
    ],
)
def test_bad_weights_are_named(recipe, name, change, message):
    arguments = {**vars(checkpoint_of(recipe)), "format": RECIPES[recipe].format}
    del arguments["shape"], arguments["recipe"]
    with pytest.raises((TypeError, ValueError), match=message):
        mx.prepare_experts(**arguments | {name: change(arguments[name])})


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("x", lambda x: x[:, :128], r"x has shape \[4, 128\]; expected \[tokens, 160\]"),
        ("x", lambda x: x.double(), "x has dtype torch.float64"),
        ("experts", lambda experts: experts.down, "pass the result of mx_kernels.prepare_experts"),
        ("experts", lambda experts: dataclasses.replace(experts, intermediate=64), "gate_up has shape"),
        ("topk_ids", lambda ids: ids.float(), "topk_ids has dtype torch.float32"),
        ("topk_ids", lambda ids: ids[:3], r"topk_ids has shape \[3, 2\]"),
        ("topk_ids", lambda ids: ids[:, :0], "top_k of 1 or more"),
        ("topk_weights", lambda weights: weights[:, :1], r"topk_weights has shape \[4, 1\]"),
        ("expert_map", lambda _: torch.zeros(5, 1).int(), r"expert_map has shape \[5, 1\]"),
        ("activation", lambda _: "relu", "activation='relu'"),
    ],
)
def test_bad_calls_are_named(name, change, message):
    x, ids, weights = random_tokens(4, SMALL, CPU)
    arguments = {"x": x, "experts": checkpoint_of("w8a8").prepare(), "topk_ids": ids, "topk_weights": weights}
    with pytest.raises((TypeError, ValueError), match=message):
        mx.fused_experts(**arguments | {name: change(arguments.get(name))})


def test_a_forced_backend_that_cannot_run_is_an_error_at_load(simulate):
    simulate("sm_90")
    checkpoint = checkpoint_of("w8a8")
    with pytest.raises(RuntimeError, match="gemm_backend='cutedsl' cannot run mxfp8-experts"):
        checkpoint.prepare(gemm_backend="cutedsl")
    checkpoint.down_scales[2, 0, 1] += 20
    with pytest.raises(RuntimeError, match="strict mode: folding down of expert 2"):
        checkpoint.prepare(strict=True)


def test_forcing_triton_at_load_leaves_mx_experts_unfolded(simulate):
    simulate("sm_90")
    assert checkpoint_of("w4a8").prepare().layout == FOLDED
    assert checkpoint_of("w4a8").prepare(gemm_backend="triton").layout == "row_major"


def test_without_nvcc_triton_takes_every_batch_and_says_so(monkeypatch, caplog):
    monkeypatch.setattr(machine, "missing", {"hopper.cutlass": "nvcc was not found"}.get)
    settings = options.resolve()
    buckets = dispatch.buckets(problem_of("sm_90", "fp8", FOLDED, 5120, 1024, torch.bfloat16, settings), settings)
    assert buckets.at(1).name == buckets.at(999).name == "triton" and "nvcc was not found" in caplog.text


def test_a_table_chooses_backend_and_tile_by_tokens_per_expert(simulate, monkeypatch, tmp_path):
    @dataclasses.dataclass(frozen=True)
    class Tile:
        tokens: int

    class Gemm:
        def __init__(self, name, layer, settings, device):
            self.problem, self.device = layer, device
            self.default, self.candidates = lambda m: Tile(1), lambda m: [Tile(1), Tile(2)]
            self.run = lambda tile, call: ran.append((name, tile.tokens))

    simulate("sm_90")
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: "H100")
    monkeypatch.setattr(ops, "runs_kernels", lambda x: True)
    modules = {module: SimpleNamespace(Gemm=functools.partial(Gemm, name)) for name, module in MODULES.items()}
    monkeypatch.setattr(dispatch, "load_backend", modules.get)
    path, ran = tmp_path / "table.json", []
    entry = tuning.Entry(8, {"triton": {8: {"tokens": 2}}, "cutlass": {32: {"tokens": 2}}})
    tuning.write(path, tuning.Table("sm_90", "H100", {("mxfp8-experts", 192, 160): entry}))
    assert json.loads(path.read_text())["shapes"][0]["weights"] == "mxfp8-experts"
    experts = checkpoint_of("w8a8").prepare(tuning_table=path, low_m_max=64)
    for tokens, expert_map in ((20, None), (21, None), (41, None), (41, torch.arange(20))):
        x, *choices = random_tokens(tokens, SMALL, CPU)
        mx.fused_experts(x, experts, *choices, expert_map=expert_map)
    assert ran == [("triton", 2), ("cutlass", 1), ("cutlass", 2), ("triton", 2)]
