"""LoRA on our experts, on a simulated sm_90. Each batch has tokens of two adapters, and of none."""

from dataclasses import replace

import pytest
import torch

from benchmarks.serving import adapters
from tests.vllm_plugin import oracle
from tests.vllm_plugin.cases import HIDDEN, LAYERS
from tests.vllm_plugin.moe_cases import EXPERTS
from tests.vllm_plugin.results import error
from tests.vllm_plugin.test_experts import EXACT, GPT_OSS, with_flags
from tests.vllm_plugin.test_fp8 import MOE

ARCH = "sm_90"
LORA = {"enable_lora": True, "max_loras": 2, "max_lora_rank": adapters.RANK}
OWNERS = (1, 1, 0, 2, 2, 2, 0, 1, 2) * 3
BOUND = 2 * EXACT
"""An adapter doubles the number of roundings."""


def write_by_expert(folder, layers):
    """As for a model whose experts are modules."""
    tensors = {}
    for index, factors in enumerate(layers):
        a, b = factors["gate_up"]
        for part, pair in {"gate": (a, b[:, ::2]), "up": (a, b[:, 1::2]), "down": factors["down"]}.items():
            for expert in range(EXPERTS):
                stem = f"model.layers.{index}.mlp.experts.{expert}.{part}_proj"
                tensors |= {f"{stem}.lora_A": pair[0][expert].clone(), f"{stem}.lora_B": pair[1][expert].clone()}
    adapters.save(folder, tensors, target_modules=["gate_proj", "up_proj", "down_proj"])


def formula(experts, factors, call):
    """Every expert for every token. Each product and each sum is rounded to bfloat16."""

    def times(x, weight):
        return torch.einsum("tek,enk->ten", x.double(), weight.double())

    def project(x, weight, bias, a, b):
        return (times(oracle.mxfp8(x), weight) + bias).bfloat16() + times(times(x, a).bfloat16(), b).bfloat16()

    x, (a, b) = call.x[:, None].expand(-1, EXPERTS, -1), factors["gate_up"]
    gate, up = (project(x, experts[1 + half], experts.biases[half], a, b[:, half::2]).double() for half in (0, 1))
    inner = oracle.GATES[experts.activation](gate, up).bfloat16()
    each = project(inner, experts.down, experts.biases[2], *factors["down"]).double()
    return (each[torch.arange(len(x))[:, None], call.ids.long()] * call.shares[..., None]).sum(1)


def check(machine, case, folder, reloaded=False):
    sizes = {"num_local_experts": EXPERTS, "hidden_size": HIDDEN, "num_hidden_layers": LAYERS}
    gains = (3, 0.03) if case.model == "GptOss" else (0.5, 0.5)
    drawn = [
        adapters.draw(sizes | {"intermediate_size": case.intermediate}, seed, each)
        for seed, each in enumerate([(0, 0), gains, gains])
    ]
    for number in (1, 2):
        (adapters.write if case.model == "GptOss" else write_by_expert)(folder / str(number), drawn[number])
    results = machine.each(
        "adapters:run", with_flags(case, **LORA), machine.folder, [folder / "1", folder / "2"], OWNERS, reloaded
    )
    assert f"mx-fusion: {LAYERS} MoE layers run fused_experts on cutlass, with vLLM's LoRA kernels" in results[0].lines(
        "INFO"
    )
    assert [call.layer for call in results[0].routed] == list(range(LAYERS))
    for calls in zip(*(each.routed for each in results), strict=True):
        call, total = calls[0], sum(each.output.double() for each in calls)
        expected = [formula(case.experts(call.layer), each[call.layer], call) for each in drawn]
        for owner in range(3):
            own = torch.tensor(OWNERS) == owner
            errors = [error(total[own], each[own]) for each in expected]
            assert errors.pop(owner) < BOUND < min(errors) / 10


@pytest.mark.parametrize(
    "case",
    [GPT_OSS, MOE, pytest.param(replace(GPT_OSS, engine={}), marks=pytest.mark.full)],
    ids=["gpt-oss", "block FP8", "compiled"],
)
def test_each_token_gets_its_own_adapter(gpu, tmp_path, case):
    check(gpu, case, tmp_path)


def test_block_scales_can_be_reloaded_under_lora(gpu, tmp_path):
    check(gpu, MOE, tmp_path, reloaded=True)


@pytest.mark.parametrize("expert_parallel", [False, True])
def test_two_ranks(pair, tmp_path, expert_parallel):
    check(pair, with_flags(GPT_OSS, enable_expert_parallel=expert_parallel), tmp_path)


@pytest.mark.parametrize(
    ("case", "reason"),
    [
        (with_flags(GPT_OSS, fully_sharded_loras=True), "the LoRA adapters are fully sharded"),
        (
            replace(MOE, intermediate=384, spared=("re:.*shared_expert.*",)),
            "LoRA is enabled, and a rank's share .* no multiple of 128",
        ),
    ],
    ids=["fully sharded", "a cut block"],
)
def test_what_an_adapter_cannot_follow_keeps_vllms_kernel(pair, case, reason):
    with pytest.raises(RuntimeError, match=f"strict mode: .*experts would keep vLLM's kernel, since {reason}"):
        pair.call("moe:run", with_flags(case, **LORA), pair.folder)
