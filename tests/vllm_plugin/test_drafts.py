"""Speculative decoding on a simulated sm_90: each model gets the kernels that its own config calls for."""

from dataclasses import dataclass, replace

import pytest
import torch

from tests.vllm_plugin import cases
from tests.vllm_plugin.cases import HIDDEN, VOCABULARY, Case
from tests.vllm_plugin.gpt_oss import GptOss

ARCH = "sm_90"
DRAFT = "mx-fusion: draft model: "


@dataclass(frozen=True)
class Eagle3(Case):
    """One layer, whose attention reads an embedding beside the target's hidden state."""

    def checkpoint(self):
        first, weights = "model.layers.0.", cases.float_weights(self)
        tensors = {name.replace(first, "midlayer."): each for name, each in weights.items() if name.startswith(first)}
        tensors |= {
            name: each.repeat(1, 2) for name, each in tensors.items() if "attn" in name and "o_proj" not in name
        }
        embedding = weights["model.embed_tokens.weight"]
        tensors |= {"embed_tokens.weight": embedding, "lm_head.weight": embedding / 16}
        tensors |= {f"{name}.weight": weights["model.norm.weight"].clone() for name in ("norm", "midlayer.hidden_norm")}
        tensors["fc.weight"] = torch.eye(HIDDEN, dtype=torch.bfloat16).repeat(1, 2)
        config = cases.float_config(self) | {
            "architectures": ["LlamaForCausalLMEagle3"],
            "num_hidden_layers": 1,
            "draft_vocab_size": VOCABULARY,
            "tie_word_embeddings": False,
            "eagle_config": {"eagle_aux_hidden_state_layer_ids": [0, 1]},
        }
        return cases.quantized(self, config, tensors, ["lm_head", "re:.*fc$"])


def load(gpu, target, draft):
    return gpu.call("drafts:load", target, draft, gpu.folder)


@pytest.mark.parametrize("target", [GptOss(), Case("Qwen3")], ids=["gpt-oss", "the same format"])
def test_a_weight_only_draft_keeps_vllms_kernel(gpu, target):
    result, (kernel,) = load(gpu, target, draft := Eagle3(source="weight-only"))
    (warning,) = result.lines("WARNING")
    assert kernel.startswith(("Marlin", "Humming"))
    assert warning.startswith(f"{DRAFT}4 dense MX layers keep vLLM's kernel, since the checkpoint is weight-only")
    with pytest.raises(RuntimeError, match=r"strict mode: .* since the checkpoint is weight-only"):
        load(gpu, replace(target, environment={"MX_FUSION_STRICT": "1"}), draft)


@pytest.mark.parametrize(
    ("target", "format"),
    [
        (Case("Qwen3", source="weight-only"), "mxfp8"),
        (Case("Qwen3", "nvfp4", "modelopt weight-only"), "nvfp4"),
        (Case("Qwen3", None), "mxfp4"),
    ],
    ids=["beside a weight-only target", "in NVFP4", "beside a 16-bit target"],
)
def test_a_draft_that_declares_quantized_activations_is_ours(gpu, target, format):
    result, kernels = load(gpu, target, Eagle3(format=format))
    assert kernels == {f"MxFusion{format.capitalize()}LinearKernel"} and not result.lines("WARNING")
    assert f"{DRAFT}4 dense {format.upper()} layers run on our GEMMs" in result.lines("INFO")
