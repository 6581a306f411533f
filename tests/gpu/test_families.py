"""Whole vLLM engines of the large families, with the toggle and without, on the same random weights.

The engines that the selected tests need all start at once, so run this file without xdist. Random layers magnify any
rounding, so each block is given a fixed input, and engines run uncompiled for hooks to reach the blocks.
"""

import functools
import importlib.util
import json

import pytest
import torch
import torch.nn.functional as F

from fusion_passes.compare.random_weights import use_random_weights
from tests.gpu import engines
from tests.gpu.family_configs import FAMILIES, projection_outputs
from tests.vllm_plugin import cases
from tests.vllm_plugin.results import median_error

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(importlib.util.find_spec("vllm") is None, reason="needs vLLM")]

TOKENS = (2, 200)
"""A prompt for each of our backends."""
BLOCKS = ("mlp", "ffn", "block_sparse_moe")


def prepare(top_k):
    from benchmarks.peers import build_few_humming_kernels

    build_few_humming_kernels({*TOKENS, engines.SMALL["max_num_batched_tokens"]}, top_k)
    use_random_weights()


def block_outputs(llm):
    """By the name of the block or of attention's projection, and the number of tokens."""
    import vllm

    def fixed(block, inputs):
        x = torch.randn(inputs[0].shape, generator=torch.Generator().manual_seed(0))
        return x.to(inputs[0]), *inputs[1:]

    def keep(name, block, inputs, output):
        found[name, len(output)] = output.float().cpu()

    (model,), found = llm.apply_model(lambda model: model), {}
    for name, block in model.named_modules():
        if name.endswith(BLOCKS) or (name.endswith("mixer") and hasattr(block, "experts")):
            block.register_forward_pre_hook(fixed)
            block.register_forward_hook(functools.partial(keep, name))
    settings = vllm.SamplingParams(max_tokens=1, detokenize=False, logprobs=0)
    for count in TOKENS:
        (reply,) = llm.generate({"prompt_token_ids": (cases.tokens(count) + 3).tolist()}, settings, use_tqdm=False)
        assert reply.outputs[0].cumulative_logprob > -float("inf")
    for count in TOKENS:
        found |= {(name, count): each for name, each in projection_outputs(model, count).items()}
    return found


def start(name, folder):
    build, flags = FAMILIES[name]
    (folder / "config.json").write_text(json.dumps(config := build()))
    text = config.get("text_config", config)
    before = functools.partial(prepare, text.get("num_experts_per_tok") or text["num_experts_per_token"])
    arguments = {"load_format": "dummy", "language_model_only": True, "enforce_eager": True, **flags}
    arguments["kv_cache_memory_bytes"] = 1 << 30
    asked = {"MX_FUSION_ACTIVATIONS": "mxfp8"}  # Kimi K3 is weight-only.
    sides = {f"{name}-ours": True, f"{name}-stock": False}
    return [engines.Engine(each, folder, block_outputs, ours, arguments, asked, before) for each, ours in sides.items()]


@pytest.fixture(scope="module")
def started(request, tmp_path_factory):
    yield from engines.running(start, engines.selected_names(request), tmp_path_factory)


def cost_of_mxfp8_activations():
    """A gated MLP's error in the reference, if the inputs of its GEMMs are rounded. It is about 4.6% at any size."""
    x, gate, up, down = torch.randn(4, 512, 512, generator=torch.Generator().manual_seed(0))

    def mlp(take):
        return take(F.silu(take(x) @ gate / 512**0.5) * (take(x) @ up)) @ down

    return median_error(mlp(lambda each: cases.rounded(each, "mxfp8")), mlp(torch.clone))


@pytest.mark.parametrize("name", FAMILIES)
def test_each_block_agrees_with_stocks(started, name):
    """Stock rounds the activations of some families too, and we round NVFP4's weights, hence the half again."""
    ours, stock = (engine.result() for engine in started[name])
    assert "MoE layers run fused_experts" in started[name][0].log and "mx-fusion" not in started[name][1].log
    if name in ("deepseek_v32", "deepseek_v4"):
        assert "dense FP8 layers run on our GEMMs" in started[name][0].log
        assert any(each.endswith(".wq_b") for each, _ in ours)
    assert ours.keys() == stock.keys() and len(ours) >= 2 * len(TOKENS)
    errors, cost = {key: median_error(ours[key], stock[key]) for key in ours}, cost_of_mxfp8_activations()
    print(
        f"\n{name}: MXFP8 activations cost {cost:.3f}",
        *(f"{key}: {each:.3f}" for key, each in errors.items()),
        sep="\n",
    )
    assert all(each < 1.5 * cost for each in errors.values())
