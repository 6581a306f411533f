"""One vLLM engine with captured CUDA graphs, started on dummy weights and then sent two sets of real ones."""

import importlib.util
import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from unittest import mock

import pytest
import torch

from fusion_passes.compare.launch import TOGGLE
from fusion_passes.compare.random_weights import use_random_weights
from fusion_passes.compare.server import QUIET
from tests.gpu.test_moe_vllm import scores_of
from tests.vllm_plugin import cases, moe_cases

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(importlib.util.find_spec("vllm") is None, reason="needs vLLM")]

PROMPT, DECODED = 8, 64
CASES = [moe_cases.MoeCase(format="mxfp4", seed=seed) for seed in (0, 1)]
"""Their attention and shared experts are dense MX layers."""


def reload_layerwise(worker, case):
    from vllm.config import set_current_vllm_config
    from vllm.model_executor.model_loader import reload

    with set_current_vllm_config(worker.vllm_config):
        reload.initialize_layerwise_reload(model := worker.get_model())
        model.load_weights(case.checkpoint()[1].items())
        reload.finalize_layerwise_reload(model, worker.model_config)


def reload_as_configured(worker, case):
    """In vLLM 0.35 this is direct."""
    worker.reload_weights(weights_iterator=case.checkpoint()[1].items())
    return hasattr(worker.get_model(), "_ckpt_param_names")


def addresses(model):
    return {name: each.data_ptr() for name, each in model.named_parameters()}


def draw_scales_that_fold_badly(model):
    """vLLM leaves dummy scales uninitialised, so they could be NaN."""
    for name, each in model.named_parameters():
        if name.endswith("weight_scale"):
            each.data.view(torch.uint8).random_(90, 120)


def serve(folder):
    """For each set of weights, the sampled tokens, their log-probabilities, and how many graphs were replayed."""
    os.environ.update(QUIET, VLLM_ENABLE_V1_MULTIPROCESSING="0", VLLM_RELOAD_MODE="direct", MX_FUSION_STRICT="1")
    import vllm

    use_random_weights(draw_scales_that_fold_badly)
    llm = vllm.LLM(
        str(folder),
        load_format="dummy",
        skip_tokenizer_init=True,
        enable_prefix_caching=False,
        max_num_seqs=8,
        max_num_batched_tokens=512,
        gpu_memory_utilization=0.01,
        kv_cache_memory_bytes=1 << 26,
        compilation_config={"cudagraph_capture_sizes": [1, PROMPT], "custom_ops": [TOGGLE]},
    )
    settings = vllm.SamplingParams(seed=0, max_tokens=DECODED, ignore_eos=True, detokenize=False, logprobs=0)
    prompt, captured, runs = cases.tokens(PROMPT).tolist(), llm.apply_model(addresses), []
    for case, how in zip(CASES, (reload_as_configured, reload_layerwise), strict=True):
        (directly,) = llm.collective_rpc(how, args=(case,))
        assert bool(directly) == (how is reload_as_configured)
        assert llm.apply_model(addresses) == captured
        graph = torch.cuda.CUDAGraph
        with mock.patch.object(graph, "replay", autospec=True, side_effect=graph.replay) as replay:
            (output,) = llm.generate({"prompt_token_ids": prompt}, settings)[0].outputs
        scores = [position[token].logprob for token, position in zip(output.token_ids, output.logprobs, strict=True)]
        runs.append(([*prompt, *output.token_ids], scores, replay.call_count))
    return runs


def test_captured_graphs_serve_reloaded_weights(tmp_path, capfd):
    """Medians, since a token near a tie may reach another expert."""
    cases.write(CASES[0], tmp_path)
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        runs = pool.submit(serve, tmp_path).result()
    assert f"{cases.LAYERS} MoE layers run fused_experts" in "".join(capfd.readouterr())
    for case, other, (tokens, scores, replays) in zip(CASES, reversed(CASES), runs, strict=True):
        rounded, exact, wrong = (
            scores_of(moe_cases.transformers_model(each, quantized), tokens)[-DECODED:]
            for each, quantized in ((case, True), (case, False), (other, True))
        )
        off, own_error, from_other = ((rounded - each).abs().median() for each in (torch.tensor(scores), exact, wrong))
        print(
            f"\n{replays} replays: off by {off:.3f}; the format by {own_error:.3f}; other weights by {from_other:.3f}"
        )
        assert replays >= DECODED - 1
        assert off < 2 * own_error < from_other / 2
