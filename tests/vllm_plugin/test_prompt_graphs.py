"""Which prompts a CUDA graph replays, on a simulated sm_90."""

from dataclasses import replace

import pytest

from tests.vllm_plugin.cases import TOGGLE, Case
from tests.vllm_plugin.gpt_oss import GptOss

ARCH = "sm_90"
TITLE = "graphs for longer prompts"
PROMPTS = (500, 513, 1025, 2048, 2049)
SERVER = {"max_num_batched_tokens": 8192, "max_num_seqs": 1024}
STOCK = [512, None, None, None, None]


def replayed(gpu, case, engine=(), **compilation):
    compilation = {"cudagraph_mode": "FULL_AND_PIECEWISE"} | compilation
    case = replace(case, engine=SERVER | dict(engine), compilation=compilation)
    sizes, known, lines = gpu.call("graphs:replayed", case, gpu.folder, PROMPTS)
    return sizes, known, next((line.removeprefix("mx-fusion: ") for line in lines if TITLE in line), "")


@pytest.mark.parametrize(
    ("case", "engine", "sizes", "known"),
    [
        (Case(), {}, [512, 576, 1088, 2048, None], 512),
        (Case(), {"max_num_seqs": 4}, [512, 576, None, None, None], 8),
        (Case(), {"max_num_batched_tokens": 1100}, [512, 576, 1088, None, None], 512),
        (GptOss(custom_ops=(TOGGLE,)), {}, [512, 528, 1088, 2048, None], 1024),
    ],
)
def test_ours_go_on_where_vllms_end_and_attention_keeps_its_limit(gpu, case, engine, sizes, known):
    found = replayed(gpu, case, engine)
    assert found[:2] == (sizes, known) and found[2].startswith("on:")


@pytest.mark.parametrize(
    ("setting", "value"),
    [
        ("cudagraph_capture_sizes", [512]),
        ("max_cudagraph_capture_size", 512),
        ("prefill_cudagraph_capture_token_sizes", [512]),
        ("max_prefill_cudagraph_capture_tokens", 512),
    ],
)
def test_the_users_sizes_win(gpu, setting, value):
    assert replayed(gpu, Case(), **{setting: value}) == (STOCK, 512, f"off: {TITLE}, since {setting} is set")


def test_whole_graphs_get_no_more(gpu):
    sizes, _, line = replayed(gpu, Case(), cudagraph_mode="FULL")
    assert sizes == STOCK and line.endswith("since cudagraph_mode is FULL")


@pytest.mark.parametrize(
    ("case", "line"),
    [
        (Case(environment={"MX_FUSION_DISABLE": "graphs"}), f"off: {TITLE}, since MX_FUSION_DISABLE names graphs"),
        (Case(custom_ops=()), ""),
        (Case(format=None), ""),
    ],
)
def test_other_engines_have_stocks(gpu, case, line):
    assert replayed(gpu, case) == (STOCK, 512, line)
