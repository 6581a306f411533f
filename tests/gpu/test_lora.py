"""Whether our kernels add anything to what MXFP8 activations cost, on a model that a strong adapter has made sensitive.

One server and the plain PyTorch reference score the same tokens, and are compared passage by passage. Set
MX_TEST_MODEL to the folder of a small chat model of Llama's shape, such as SmolLM2-135M-Instruct, and run this file
without xdist. The server's log goes to the folder MX_TEST_OUTPUT, and it gets MX_TEST_TIMEOUT seconds to start.
"""

import functools
import json
import math
import os
from pathlib import Path
from pydoc_data.topics import topics
from typing import NamedTuple

import pytest
import safetensors.torch
import torch
import torch.nn.functional as F

from fusion_passes.compare import text
from mx_kernels.models.stream import quantize_checkpoint
from mx_kernels.spec import reference
from mx_kernels.spec.formats import MXFP8
from tests.gpu import engines, servers

MODEL = Path(os.environ.get("MX_TEST_MODEL", ""))
PASSAGES, BATCH, RANK = 192, 4, 8
ERRORS = 4
"""The bound, in standard errors. Noise alone passes it in one run of 10,000."""
pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif("MX_TEST_MODEL" not in os.environ, reason="set MX_TEST_MODEL to a small chat model's folder"),
]


def write_adapter(folder):
    """Returns the two factors of each layer that it adapts."""
    config = json.loads((MODEL / "config.json").read_text())
    hidden, inner = config["hidden_size"], config["intermediate_size"]
    draw = functools.partial(torch.randn, generator=torch.Generator().manual_seed(0))
    factors = {
        f"model.layers.{layer}.{name}": (draw(RANK, k) * k**-0.5, draw(hidden, RANK) * 0.3)
        for layer in range(config["num_hidden_layers"])
        for name, k in (("self_attn.q_proj", hidden), ("mlp.down_proj", inner))
    }
    tensors = {
        f"base_model.model.{name}.lora_{letter}.weight": factor
        for name, pair in factors.items()
        for letter, factor in zip("AB", pair, strict=True)
    }
    folder.mkdir()
    safetensors.torch.save_file(tensors, folder / "adapter_model.safetensors")
    settings = {"peft_type": "LORA", "r": RANK, "lora_alpha": RANK, "target_modules": ["q_proj", "down_proj"]}
    (folder / "adapter_config.json").write_text(json.dumps(settings | {"bias": "none"}))
    return factors


def passages():
    """The bundled text is too short, so this takes all of Python's language reference, each paragraph once."""
    from transformers import AutoTokenizer

    paragraphs = dict.fromkeys("\n\n".join(topics[name] for name in sorted(topics)).split("\n\n"))
    tokens = AutoTokenizer.from_pretrained(MODEL)("\n\n".join(paragraphs), add_special_tokens=False, verbose=False)
    return text.cut(tokens["input_ids"], PASSAGES)


def to_mxfp8(x):
    return reference.dequantize(*reference.quantize(x, MXFP8, "rceil", "row_major"), "row_major", x.dtype)


@torch.inference_mode()
def reference_surprise(checkpoint, factors, prompts, rounding, dtype, device):
    """Each token's negative log-probability in transformers, where ``rounding`` is what a GEMM does to its input."""
    from transformers import AutoModelForCausalLM

    def project(weight, pair, x):
        y = F.linear(rounding(x), weight)
        return y + functools.reduce(F.linear, pair, x) if pair else y

    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=dtype).to(device)
    stored = {}
    for file in checkpoint.glob("*.safetensors"):
        stored |= safetensors.torch.load_file(file, device)
    for name, layer in model.named_modules():
        if name.endswith("_proj"):
            weight = reference.dequantize(stored[f"{name}.weight"], stored[f"{name}.weight_scale"], "row_major", dtype)
            pair = [each.bfloat16().to(device, dtype) for each in factors.get(name, ())]
            layer.forward = functools.partial(project, weight, pair)
    found = []
    for batch in torch.tensor(prompts, device=device).split(4 * BATCH):
        for tokens, logits in zip(batch, model(batch, use_cache=False).logits, strict=True):
            found.append(F.cross_entropy(logits[:-1].float(), tokens[1:], reduction="none"))
    return torch.stack(found).double().cpu()


def served_surprise(server, prompts):
    found = []
    for batch in (prompts[start : start + BATCH] for start in range(0, len(prompts), BATCH)):
        choices = server.complete(batch, model="adapter", max_tokens=1, temperature=0, prompt_logprobs=0)
        for prompt, choice in zip(batch, choices, strict=True):
            pairs = zip(prompt[1:], choice["prompt_logprobs"][1:], strict=True)
            found.append([-top[str(token)]["logprob"] for token, top in pairs])
    return torch.tensor(found, dtype=torch.float64)


class Mean(NamedTuple):
    value: float
    error: float

    @classmethod
    def of(cls, values):
        """A passage's tokens are far from independent, so each passage counts once."""
        means = values.mean(1)
        return cls(means.mean().item(), means.std().item() / math.sqrt(len(means)))

    def __str__(self):
        return f"{self.value:+.2%} ± {self.error:.2%}"


def assert_adds_nothing(ours, rounded, exact, unadapted):
    cost, added = Mean.of(rounded - exact), Mean.of(ours - rounded)
    scatter = (rounded - exact).square()
    added_scatter = Mean.of(((ours - exact).square() - scatter) / scatter.mean())
    print(f"\nLoRA: {ours.numel()} tokens in {len(ours)} passages; each ± is one standard error")
    for name, each in {"exact activations": exact, "MXFP8 activations": rounded, "ours": ours}.items():
        print(f"  perplexity, {name}: {each.mean().exp():.3f}")
    print(f"  log perplexity: MXFP8 costs {cost} in the reference, and ours {Mean.of(ours - exact)}; we add {added}")
    print(f"  a token's squared error is {scatter.mean():.4f} in the reference; we add {added_scatter} of that")
    print(f"  the adapter itself moves log perplexity by {(moved := Mean.of(exact - unadapted))}", flush=True)
    assert ERRORS * added.error < cost.value / 2, "too few tokens to tell the kernels from the format"
    assert moved.value > 10 * ERRORS * added.error, "the adapter is too weak to show"
    assert abs(added.value) < ERRORS * added.error
    assert added_scatter.value < ERRORS * added_scatter.error


def test_our_kernels_add_nothing_to_what_mxfp8_activations_cost(tmp_path):
    (output := Path(os.environ.get("MX_TEST_OUTPUT", tmp_path))).mkdir(parents=True, exist_ok=True)
    checkpoint, factors = tmp_path / "mxfp8", write_adapter(tmp_path / "adapter")
    quantize_checkpoint(MODEL, checkpoint, "mxfp8")
    flags = ["--enable-lora", "--max-lora-rank", str(RANK), "--lora-modules", f"adapter={tmp_path / 'adapter'}"]
    with servers.start(checkpoint, output / "lora.log", True, engines.TIMEOUT, flags) as server:
        prompts = passages()
        exact = reference_surprise(checkpoint, factors, prompts, torch.clone, torch.float32, "cuda")
        unadapted = reference_surprise(checkpoint, {}, prompts, torch.clone, torch.float32, "cuda")
        rounded = reference_surprise(checkpoint, factors, prompts, to_mxfp8, torch.bfloat16, "cuda")
        server.wait()
        ours = served_surprise(server, prompts)
        assert_adds_nothing(ours, rounded, exact, unadapted)
        assert "run on our GEMMs" in server.log.read_text()
        assert "Paris" in servers.ask(server, "What is the capital of France?", 24)
