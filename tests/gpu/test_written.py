"""What `mx-fusion quantize` writes, in whole vLLM engines. They start at once, so run this file without xdist."""

import importlib.util

import pytest
import torch

import mx_kernels as mx
from mx_kernels.models.stream import quantize_checkpoint
from tests.gpu import engines
from tests.gpu.test_engine_features import generate
from tests.gpu.test_moe_vllm import scores_of

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(importlib.util.find_spec("vllm") is None, reason="needs vLLM")]

SIDES = "stock", "ours"


def write(folder, huge):
    """With ``huge``, one channel out of each norm is 10^6 times the rest, and meets only zeros."""
    import transformers

    sizes = {"hidden_size": 256, "intermediate_size": 512, "num_hidden_layers": 2, "num_attention_heads": 4}
    config = transformers.LlamaConfig(vocab_size=1024, initializer_range=0.05, **sizes)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).requires_grad_(False)
    for name, weight in model.model.layers.named_parameters() if huge else ():
        if "layernorm" in name:
            weight[40] = 1e6
        elif not name.endswith(("o_proj.weight", "down_proj.weight")):
            weight[:, 32:64] = 0
    model.save_pretrained(folder / "plain")
    quantize_checkpoint(folder / "plain", folder / "mxfp4", "mxfp4", device="cpu")
    return folder


@pytest.fixture(scope="module")
def started(tmp_path_factory):
    found = {}
    for side in SIDES:
        folder, ours = write(tmp_path_factory.mktemp(side), side == "ours"), side == "ours"
        arguments = {"compilation_config": {"cudagraph_capture_sizes": [1]}} if ours else {"enforce_eager": True}
        found[side] = folder, engines.Engine(f"written-{side}", folder / "mxfp4", generate, ours, arguments)
    yield found
    for _, engine in found.values():
        engine.stop()


def references(folder):
    """The checkpoint with MXFP8 activations, and its weights with 16-bit ones."""
    rounded, exact = (mx.load_model(folder / "mxfp4") for _ in range(2))
    for name, layer in rounded.named_modules():
        if isinstance(layer, mx.MXLinear):
            exact.set_submodule(name, plain := torch.nn.Linear(layer.in_features, layer.out_features, bias=False))
            plain.weight = torch.nn.Parameter(layer.weight.clone(), requires_grad=False)
    return rounded, exact


@pytest.mark.parametrize("side", SIDES)
def test_an_mxfp4_checkpoint_serves_as_load_model_reads_it(started, side):
    folder, engine = started[side]
    run = engine.result()
    rounded, exact = (scores_of(model, run.tokens) for model in references(folder))
    off, cost = ((each - rounded).abs().median() for each in (run.scores, exact))
    print(f"\n{side}: off by {off:.4f}; the format costs {cost:.4f}")
    assert off < 2 * cost
