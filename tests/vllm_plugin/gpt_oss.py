"""A two-layer gpt-oss in the published format, and transformers' model with the same values."""

from dataclasses import dataclass

import torch

from tests.vllm_plugin import cases, oracle
from tests.vllm_plugin.cases import HEAD, HIDDEN, LAYERS
from tests.vllm_plugin.moe_cases import EXPERTS, TOP_K, MoeCase


@dataclass(frozen=True)
class GptOss(MoeCase):
    model: str = "GptOss"
    format: str = "mxfp4"
    intermediate: int = 160
    """Five blocks, of which two ranks get three and two."""

    def config(self):
        rope = {"rope_type": "yarn", "factor": 2.0, "original_max_position_embeddings": 256, "truncate": False}
        return cases.float_config(self) | {
            "model_type": "gpt_oss",
            "num_local_experts": EXPERTS,
            "num_experts_per_tok": TOP_K,
            "rope_scaling": rope | {"beta_fast": 32.0, "beta_slow": 1.0},
            "rope_theta": 150000,
            "sliding_window": 256,
            "swiglu_limit": 7.0,
            "tie_word_embeddings": False,
        }

    def matrices(self, layer):
        """gate_up, whose results often pass the clamp, down, and biases about as large as those results."""
        generator = torch.Generator().manual_seed(10 * self.seed + layer)
        gate_up = oracle.matrix(generator, "mxfp4", (EXPERTS, 2 * self.intermediate, HIDDEN), gain=6)
        down = oracle.matrix(generator, "mxfp4", (EXPERTS, HIDDEN, self.intermediate), gain=0.03)
        if self.unfoldable and layer == 1:
            oracle.spoil_last(down)
        biases = (
            (size * torch.randn(each.values.shape[:2], generator=generator)).bfloat16()
            for size, each in ((2, gate_up), (0.3, down))
        )
        return gate_up, down, *biases

    def experts(self, layer):
        gate_up, down, first, second = self.matrices(layer)
        biases = first[:, ::2], first[:, 1::2], second
        return oracle.Experts("openai", gate_up.values[:, ::2], gate_up.values[:, 1::2], down.values, biases)

    def unquantized(self):
        generator = torch.Generator().manual_seed(3)
        tensors = {name: each for name, each in cases.float_weights(self).items() if ".mlp." not in name}
        for layer in range(LAYERS):
            shapes = {"mlp.router.weight": (EXPERTS, HIDDEN), "mlp.router.bias": (EXPERTS,)}
            shapes |= {f"self_attn.{part}_proj.bias": (HIDDEN if part in "qo" else 2 * HEAD,) for part in "qkvo"}
            for name, shape in (shapes | {"self_attn.sinks": (HIDDEN // HEAD,)}).items():
                tensors[f"model.layers.{layer}.{name}"] = (torch.randn(shape, generator=generator) / 16).bfloat16()
        return tensors | {"lm_head.weight": tensors["model.embed_tokens.weight"].flip(1) / 16}

    def checkpoint(self):
        tensors = self.unquantized()
        for layer in range(LAYERS):
            gate_up, down, *biases = self.matrices(layer)
            for part, stored, bias in zip(("gate_up", "down"), (gate_up, down), biases, strict=True):
                parts = {"blocks": stored.payload.unflatten(-1, (-1, 16)), "scales": stored.scales, "bias": bias}
                tensors |= {f"model.layers.{layer}.mlp.experts.{part}_proj_{end}": each for end, each in parts.items()}
        spared = ["model.layers.*.self_attn", "model.layers.*.mlp.router", "model.embed_tokens", "lm_head"]
        quantization = {"quant_method": "mxfp4", "modules_to_not_convert": spared}
        return self.config() | {"quantization_config": quantization}, tensors

    def expected(self, tokens):
        """transformers' hidden states, in float32, with no activation rounded."""
        import transformers

        tensors = self.unquantized()
        for layer in range(LAYERS):
            gate_up, down, *biases = self.matrices(layer)
            for part, stored, bias in zip(("gate_up", "down"), (gate_up, down), biases, strict=True):
                name = f"model.layers.{layer}.mlp.experts.{part}_proj"
                tensors |= {name: stored.values.mT, f"{name}_bias": bias}
        config = transformers.AutoConfig.for_model(**self.config())
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32).requires_grad_(False)
        model.load_state_dict(tensors)
        return model.model(tokens[None]).last_hidden_state[0]
