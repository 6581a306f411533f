"""The prefetch's branch of a CUDA graph, on a simulated sm_90."""

from dataclasses import replace

import pytest

from tests.vllm_plugin.cases import HEAD, LAYERS, Case
from tests.vllm_plugin.gpt_oss import GptOss
from tests.vllm_plugin.test_weights import EAGER

ARCH = "sm_90"
DENSE, SIZE = Case(engine=EAGER), 160 << 10
PLAIN = ["write"] * LAYERS + ["end"]


def capture(gpu, case, *steps, size=SIZE):
    return gpu.call("capture:run", case, gpu.folder, steps, size)


def test_only_a_whole_graph_of_few_tokens_has_the_branch(gpu):
    result, (few, many, piece, eager, later) = capture(
        gpu, DENSE, (2, "FULL"), (4, "FULL"), (1, "PIECEWISE"), (1, None)
    )
    assert [each for each in few if isinstance(each, str)] == ["side waits", "write"] * LAYERS + ["main waits", "end"]
    for index, (fetched, sequences, _, most_context) in enumerate(few[1 : 3 * LAYERS : 3]):
        ends = [(name.partition("layers.")[2], size >> 10) for name, size in fetched]
        assert ends == [(f"{index}.self_attn.o_proj.weight", 64), (f"{index}.mlp.gate_up_proj.weight", 96)]
        assert (sequences, most_context) == (2, 8_000_000 // (2 * 2 * HEAD * 2))
    assert many == piece == later == PLAIN and eager == PLAIN[:-1]
    assert f"mx-fusion: {LAYERS} layers prefetch weights during attention, in steps of up to 2 tokens" in result.lines(
        "INFO"
    )


def test_before_experts_it_takes_the_next_layers_qkv(gpu):
    case = GptOss(engine=EAGER)
    _, ((_, (fetched, _, window, _), *rest), _) = capture(gpu, case, (1, "FULL"))
    assert [name.partition("layers.")[2] for name, _ in fetched] == ["0.attn.o_proj.weight", "1.attn.qkv_proj.weight"]
    assert window == case.config()["sliding_window"] and rest == ["write", "write", "main waits", "end"]


@pytest.mark.parametrize(
    ("case", "size"),
    [
        (replace(DENSE, environment={"MX_FUSION_DISABLE": "prefetch"}), SIZE),
        (replace(DENSE, engine=EAGER | {"cpu_offload_gb": 1}), SIZE),
        (replace(DENSE, format=None), SIZE),
        (replace(DENSE, format=None, custom_ops=()), SIZE),
        (DENSE, 1 << 20),
    ],
    ids=["disabled", "offloaded", "not ours", "no toggle", "small"],
)
def test_other_engines_capture_as_before(gpu, case, size):
    result, events = capture(gpu, case, (1, "FULL"), size=size)
    assert events == [PLAIN] * 2 and not any("prefetch weights" in line for line in result.lines("INFO"))
