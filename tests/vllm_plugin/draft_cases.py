"""A small model whose logits are worth comparing, and the draft models that speculate for it."""

from dataclasses import dataclass, replace

import torch

from tests.vllm_plugin import cases
from tests.vllm_plugin.cases import HIDDEN, VOCABULARY, Case

FIRST = "model.layers.0."


def _first_layer(weights, name):
    return {key.replace(FIRST, name): each for key, each in weights.items() if key.startswith(FIRST)}


@dataclass(frozen=True)
class Target(Case):
    """A Qwen2 with a head of its own. With ``has_mtp`` it is a MiMo, which is that with an MTP layer."""

    model: str = "Qwen2"
    has_mtp: bool = False

    def weights(self):
        tensors = cases.float_weights(self)
        biased = (name for name in list(tensors) if name.endswith(("q_proj.weight", "k_proj.weight", "v_proj.weight")))
        tensors |= {name.replace("weight", "bias"): tensors[name][:, 0].clone() for name in biased}
        return tensors | {"lm_head.weight": tensors["model.embed_tokens.weight"].flip(1) / 8}

    def config(self):
        return cases.float_config(self) | {"tie_word_embeddings": False}

    def checkpoint(self):
        config, tensors, mtp = self.config(), self.weights(), "model.mtp_layers.0."
        if self.has_mtp:
            config |= {"architectures": ["MiMoForCausalLM"], "num_nextn_predict_layers": 1}
            tensors |= _first_layer(replace(self, seed=self.seed + 1).weights(), mtp)
            for norm in ("token", "hidden", "final"):
                tensors[f"{mtp}{norm}_layernorm.weight"] = tensors["model.norm.weight"].clone()
        config, tensors = cases.quantized(self, config, tensors, ["lm_head"])
        joining = {f"{mtp}input_proj.weight": torch.eye(HIDDEN, dtype=torch.bfloat16).repeat(1, 2)}
        return config, tensors | (joining if self.has_mtp else {})


@dataclass(frozen=True)
class Eagle3(Case):
    """One layer, whose attention reads an embedding beside the target's hidden state."""

    def checkpoint(self):
        weights = cases.float_weights(self)
        tensors, embedding = _first_layer(weights, "midlayer."), weights["model.embed_tokens.weight"]
        for name in (f"midlayer.self_attn.{part}_proj.weight" for part in "qkv"):
            tensors[name] = tensors[name].repeat(1, 2)
        tensors |= {"embed_tokens.weight": embedding, "lm_head.weight": embedding.flip(1) / 8}
        tensors |= {f"{name}.weight": weights["model.norm.weight"].clone() for name in ("norm", "midlayer.hidden_norm")}
        tensors["fc.weight"] = torch.eye(HIDDEN, dtype=torch.bfloat16).repeat(1, 2)
        layers = {"eagle_aux_hidden_state_layer_ids": [0, 1]}
        config = cases.float_config(self) | {
            "architectures": ["LlamaForCausalLMEagle3"],
            "num_hidden_layers": 1,
            "draft_vocab_size": VOCABULARY,
            "tie_word_embeddings": False,
            **layers,  # vLLM's runner reads them here, and its model below.
            "eagle_config": layers,
        }
        return cases.quantized(self, config, tensors, ["lm_head", "re:.*fc$"])


def speculation(method, folder=None):
    """The engine's arguments. ``folder`` holds an EAGLE3 draft."""
    more = {"eagle3": {"model": str(folder)}, "ngram": {"prompt_lookup_max": 3, "prompt_lookup_min": 1}, "mtp": {}}
    return {
        "speculative_config": {"method": method, "num_speculative_tokens": 1 if method == "mtp" else 3} | more[method]
    }
