"""Mixture-of-experts models in real vLLM engines, with the toggle and without.

The engines that the selected tests need all start at once, so run this file without xdist. Logs go to the folder
MX_TEST_OUTPUT. MX_TEST_MOE_MODEL names a trained chat model with MX experts, such as the result of
`mx-fusion quantize ibm-granite/granite-3.1-1b-a400m-instruct OUTPUT --weights mxfp4 --only experts`, and
MX_TEST_NVFP4_MOE_MODEL one with NVFP4 experts.
"""

import importlib.util
import multiprocessing
import os
import re
import shutil
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

from fusion_passes.compare import accuracy, scores
from fusion_passes.compare.launch import TOGGLE
from fusion_passes.compare.server import QUIET, tail
from tests.gpu import servers
from tests.gpu.engines import selected_names
from tests.gpu.gpt_oss import GptOss
from tests.vllm_plugin import cases, moe_cases

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(importlib.util.find_spec("vllm") is None, reason="needs vLLM")]

PROMPT = cases.tokens(400).tolist()
TRAINED = {"trained": "MX_TEST_MOE_MODEL", "trained-nvfp4": "MX_TEST_NVFP4_MOE_MODEL"}
TIMEOUT = float(os.environ.get("MX_TEST_TIMEOUT", 600))
ANSWERS = {"What is the capital of France?": "Paris", "Which planet is the largest in the solar system?": "Jupiter"}


def engine_scores(folder, prompt, ours):
    """The log-probability of each prompt token after the first, and of eight decoded ones.

    Padding the router's GEMM, which Inductor decides by a timing, misroutes tokens. The plugin must prevent it.
    """
    with (folder / f"{'ours' if ours else 'stock'}.log").open("w") as log:
        for stream in (1, 2):
            os.dup2(log.fileno(), stream)
    os.environ.update(QUIET, VLLM_ENABLE_V1_MULTIPROCESSING="0", MX_FUSION_STRICT="1")
    import vllm

    llm = vllm.LLM(
        str(folder),
        skip_tokenizer_init=True,
        max_num_seqs=8,
        max_model_len=512,
        max_num_batched_tokens=512,
        gpu_memory_utilization=0.01,
        kv_cache_memory_bytes=1 << 27,
        compilation_config={
            "cudagraph_capture_sizes": [1],
            "custom_ops": [TOGGLE] if ours else [],
            "inductor_compile_config": {"force_shape_pad": True} if ours else {"shape_padding": False},
        },
    )
    settings = vllm.SamplingParams(
        temperature=0, max_tokens=8, ignore_eos=True, detokenize=False, logprobs=0, prompt_logprobs=0
    )
    (result,) = llm.generate({"prompt_token_ids": prompt}, settings)
    tokens = [*prompt, *result.outputs[0].token_ids]
    positions = [*result.prompt_logprobs[1:], *result.outputs[0].logprobs]
    return tokens, [position[token].logprob for token, position in zip(tokens[1:], positions, strict=True)]


def trained_figures(model, folder):
    """The command writes NVFP4 as weight-only, so the activations are asked for."""
    prompts, settings = servers.passages(model, 16), {"MX_FUSION_STRICT": "1", "MX_FUSION_ACTIVATIONS": "mxfp8"}
    figures, scored = {}, {}
    for side in ("stock", "ours"):
        with servers.start(model, folder / f"{side}.log", side == "ours", TIMEOUT, environment=settings) as server:
            server.wait()
            scored[side] = scores.prefill(server, prompts)
            figures[f"perplexity, {side}"] = accuracy.perplexity(scored[side])
            figures |= {f"{question} ({side})": servers.ask(server, question) for question in ANSWERS}
    return figures | {"KL of ours from stock": accuracy.distance(scored["stock"], scored["ours"]).kl_mean.value}


@pytest.fixture(scope="module")
def started(request, tmp_path_factory):
    """For each selected name, its folder and its jobs."""
    names = selected_names(request)
    engines = ProcessPoolExecutor(2 * len(names), multiprocessing.get_context("spawn"), max_tasks_per_child=1)
    threads, found = ThreadPoolExecutor(len(TRAINED)), {}
    for name in sorted(names - TRAINED.keys()):
        folder = tmp_path_factory.mktemp(name)
        GptOss().write(folder) if name == "gpt-oss" else cases.write(moe_cases.MoeCase(format=name), folder)
        sides = (True,) if name == "nvfp4" else (True, False)
        found[name] = folder, [engines.submit(engine_scores, folder, PROMPT, ours) for ours in sides]
    for name in names & TRAINED.keys():
        if model := os.environ.get(TRAINED[name]):
            found[name] = (folder := tmp_path_factory.mktemp(name)), [threads.submit(trained_figures, model, folder)]
    yield found
    engines.shutdown(), threads.shutdown()


def finished(started, name):
    """Our log, and the jobs' results."""
    folder, jobs = started[name]
    failures = [failure for job in jobs if (failure := job.exception(TIMEOUT))]
    logs = sorted(folder.glob("*.log"))
    for log in logs if "MX_TEST_OUTPUT" in os.environ else ():
        (output := Path(os.environ["MX_TEST_OUTPUT"])).mkdir(parents=True, exist_ok=True)
        shutil.copy(log, output / f"{name}-{log.name}")
    if failures:
        raise RuntimeError("\n".join(f"{log.name} ends:\n{tail(log, 15)}" for log in logs)) from failures[0]
    return (folder / "ours.log").read_text(), *(job.result() for job in jobs)


def scores_of(model, tokens):
    tokens = torch.tensor(tokens, device=model.device)
    logits = model(tokens[None]).logits[0, :-1]
    return logits.float().log_softmax(-1).gather(1, tokens[1:, None])[:, 0].cpu()


@pytest.mark.parametrize("name", ["mxfp8", "mxfp4"])
def test_log_probabilities_agree_with_stock_within_the_formats_own_error(started, name):
    """Medians, since a token near a tie may reach another expert."""
    log, (tokens, ours), (_, stock) = finished(started, name)
    assert log.count(f"{cases.LAYERS} MoE layers run fused_experts") == 1
    case = moe_cases.MoeCase(format=name)
    rounded, exact = (scores_of(moe_cases.transformers_model(case, quantized), tokens) for quantized in (True, False))
    ours, own_error = torch.tensor(ours), (rounded - exact).abs().median()
    from_stock = (ours - torch.tensor(stock))[:-8].abs().median()
    print(f"\n{name}: {from_stock:.3f} from stock; the format's own error is {own_error:.3f}")
    assert (ours - rounded)[:-8].abs().median() < own_error
    assert (ours - rounded)[-8:].abs().median() < 2 * own_error
    assert from_stock < own_error


@pytest.mark.parametrize("name", ["nvfp4"])
def test_nvfp4_projections_keep_their_own_global_scales(started, name):
    """Stock would give each fused projection one of them, so it is no reference for this checkpoint."""
    log, (tokens, ours) = finished(started, name)
    assert log.count(f"{cases.LAYERS} MoE layers run fused_experts") == 1 and "NVFP4 weights take MXFP8" in log
    case = moe_cases.MoeCase(format=name)
    rounded, exact = (scores_of(moe_cases.transformers_model(case, quantized), tokens) for quantized in (True, False))
    off, own_error = (torch.tensor(ours) - rounded).abs(), (rounded - exact).abs().median()
    print(f"\n{name}: off by {off[:-8].median():.3f}, in decode {off[-8:].median():.3f}; the format by {own_error:.3f}")
    assert off[:-8].median() < own_error and off[-8:].median() < 2 * own_error


@pytest.mark.parametrize("name", ["gpt-oss"])
def test_gpt_oss_is_as_near_to_stock_as_mxfp8_activations_allow(started, name):
    """Stock has the same weights and 16-bit activations, so the gap is that cost plus both engines' bf16 roundings."""
    log, (tokens, ours), (_, stock) = finished(started, name)
    assert "2 MoE layers run fused_experts on cutlass" in log and re.search("on: .*16-bit projections", log)
    assert "one kernel rotates" in log
    model = GptOss()
    rounded, exact = (scores_of(model.reference(quantized), tokens) for quantized in (True, False))
    ours, stock, cost = torch.tensor(ours), torch.tensor(stock), (rounded - exact).abs().median()
    gaps = {"ours from stock": ours - stock, "ours from exact": ours - exact, "stock from exact": stock - exact}
    gaps = {each: gap[:-8].abs().median().item() for each, gap in gaps.items()}
    decoded = (ours - exact)[-8:].abs().median()
    print(f"\nMXFP8 activations cost {cost:.3f}; {gaps}; ours from exact in decode: {decoded:.3f}")
    assert max(gaps.values()) < 1.5 * cost and decoded < 4 * cost


@pytest.mark.parametrize(("name", "bound"), [("trained", 1.02), ("trained-nvfp4", 1.03)], ids=list(TRAINED))
def test_a_trained_model_answers_and_keeps_stocks_perplexity(started, name, bound):
    if name not in started:
        pytest.skip(f"set {TRAINED[name]} to a chat model's folder")
    log, figures = finished(started, name)
    print("", *(f"{each}: {figure!r}" for each, figure in figures.items()), sep="\n")
    assert "MoE layers run fused_experts" in log
    assert all(word in figures[f"{question} (ours)"] for question, word in ANSWERS.items())
    assert 1 / bound < figures["perplexity, ours"] / figures["perplexity, stock"] < bound
