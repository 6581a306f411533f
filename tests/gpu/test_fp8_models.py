"""Trained models written as block FP8: ours is no further from the 16-bit model than stock is.

MX_TEST_MODEL names the folder of a dense 16-bit chat model, such as SmolLM2-135M-Instruct, and MX_TEST_PLAIN_MOE_MODEL
that of granite-3.1-1b-a400m-instruct. Each has three servers, which all start at once, so run this file without xdist.
Logs go to the folder MX_TEST_OUTPUT, and a server gets MX_TEST_TIMEOUT seconds to start.
"""

import contextlib
import importlib.util
import json
import os
import statistics
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from fusion_passes.compare import accuracy, scores
from tests import block_fp8
from tests.gpu import engines, servers
from tests.gpu.engines import selected_names

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(importlib.util.find_spec("vllm") is None, reason="needs vLLM")]

MODELS = {"dense": "MX_TEST_MODEL", "experts": "MX_TEST_PLAIN_MOE_MODEL"}
SIDES, PASSAGES = ("stock", "ours"), 24
FLAGS = "--kernel-config", json.dumps(engines.SMALL["kernel_config"])
SETTINGS = {"MX_FUSION_STRICT": "1", "VLLM_DEEP_GEMM_WARMUP": "skip"}


def divergences(reference, other):
    """The mean KL of each passage."""
    return [
        statistics.fmean(accuracy.kl(a.logprobs, b.logprobs) for a, b in zip(*pair, strict=True))
        for pair in zip(reference, other, strict=True)
    ]


def measure(name, model, folder):
    """By phase and side, each passage's KL from the 16-bit model. Then our log, and our answer to a question."""
    (logs := Path(os.environ.get("MX_TEST_OUTPUT", folder))).mkdir(parents=True, exist_ok=True)
    passages, found = servers.passages(model, PASSAGES), {"prefill": {}, "decode": {}}
    with contextlib.ExitStack() as stack:

        def start(side, checkpoint):
            log = logs / f"fp8-{name}-{side}.log"
            return stack.enter_context(servers.start(checkpoint, log, side == "ours", engines.TIMEOUT, FLAGS, SETTINGS))

        plain, copy = start("16-bit", model), block_fp8.write_copy(model, folder / "fp8")
        running = {side: start(side, copy) for side in SIDES}
        plain.wait()
        reference = scores.prefill(plain, passages)
        for side, server in running.items():
            server.wait()
            found["prefill"][side] = divergences(reference, scores.prefill(server, passages))
            decoded = scores.decode(server, passages)
            found["decode"][side] = divergences(scores.rescore(plain, passages, decoded), decoded)
        return found, running["ours"].log.read_text(), servers.ask(running["ours"], "What is the capital of France?")


@pytest.fixture(scope="module")
def measured(request, tmp_path_factory):
    names = selected_names(request)
    with ThreadPoolExecutor(len(MODELS)) as threads:
        jobs = {
            name: threads.submit(measure, name, Path(model), tmp_path_factory.mktemp(name))
            for name in names
            if (model := os.environ.get(MODELS[name]))
        }
        yield lambda name: jobs[name].result() if name in jobs else pytest.skip(f"needs {MODELS[name]}")


@pytest.mark.parametrize("phase", ["prefill", "decode"])
@pytest.mark.parametrize("name", MODELS)
def test_ours_is_no_further_from_the_16_bit_model_than_stock(measured, name, phase):
    """The error is twice the standard error of the difference, passage by passage."""
    stock, ours = (measured(name)[0][phase][side] for side in SIDES)
    excess = [own - theirs for own, theirs in zip(ours, stock, strict=True)]
    mean, error = statistics.fmean(excess), 2 * statistics.stdev(excess) / len(excess) ** 0.5
    kl = f"stock {statistics.fmean(stock):.5f}, ours {statistics.fmean(ours):.5f}"
    print(f"\n{name}, {phase}: KL from 16 bits is {kl}; ours less stock's is {mean:+.5f} +- {error:.5f}")
    assert mean <= error


@pytest.mark.parametrize("name", MODELS)
def test_the_layers_are_ours_and_it_answers(measured, name):
    _, log, answer = measured(name)
    assert "run on our GEMMs" in log and "layers keep vLLM's kernel" not in log
    assert ("MoE layers run fused_experts" in log) == (name == "experts")
    assert "Paris" in answer
