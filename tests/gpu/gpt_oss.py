"""Two layers of gpt-oss-20b with random weights, in the published format and as transformers' model."""

import functools
import json

import safetensors.torch
import torch

from benchmarks.experts.layers import Checkpoint, Recipe
from benchmarks.experts.models import FAMILIES
from benchmarks.serving.models import GPT_OSS_20B

DISTINCT = 5


class GptOss:
    def __init__(self, shape=FAMILIES["gpt-oss-20b"].shape, device="cuda"):
        torch.manual_seed(0)
        self.shape, self.device = shape, torch.device(device)
        self.experts = [Checkpoint.random(shape, Recipe("mxfp4"), self.device, DISTINCT) for _ in range(2)]
        self.config = GPT_OSS_20B | {
            "hidden_size": shape.hidden,
            "intermediate_size": shape.intermediate,
            "num_hidden_layers": 2,
            "layer_types": GPT_OSS_20B["layer_types"][:2],
            "vocab_size": 1024,
        }
        self.others = {name: self.draw(name, each.shape) for name, each in self.skeleton().state_dict().items()}

    def skeleton(self):
        """The model with no experts."""
        import transformers

        config = {name: each for name, each in self.config.items() if name != "quantization_config"}
        config = transformers.AutoConfig.for_model(**json.loads(json.dumps(config)) | {"intermediate_size": 1})
        with self.device:
            model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32)
        for layer in model.model.layers:
            del layer.mlp.experts
        return model.requires_grad_(False).eval()

    def draw(self, name, shape):
        """The experts' outputs are about as large as the embeddings, and logits have a deviation of 2."""
        values = torch.randn(shape, device=self.device)
        if len(shape) == 1:
            return (values / 8 + ("norm" in name)).bfloat16()
        return (values * (2 if "embed" in name else (1 + ("lm_head" in name)) * shape[1] ** -0.5)).bfloat16()

    def write(self, folder):
        tensors = dict(self.others)
        for index, few in enumerate(self.experts):
            for part in ("gate_up", "down"):
                payload, scales, bias = (few.spread(getattr(few, part + end)) for end in ("", "_scales", "_bias"))
                stored = {"blocks": payload.unflatten(-1, (-1, 16)), "scales": scales, "bias": bias}
                tensors |= {f"model.layers.{index}.mlp.experts.{part}_proj_{end}": each for end, each in stored.items()}
        (folder / "config.json").write_text(json.dumps(self.config))
        safetensors.torch.save_file(tensors, folder / "model.safetensors")

    def reference(self, quantized):
        """In float32. With ``quantized``, the inputs of the experts' GEMMs are rounded to MXFP8."""

        def mlp(router, experts, x):
            scores, ids = (x[0] @ router.weight.T + router.bias).topk(self.shape.top_k)
            out = (experts.expected if quantized else experts.exact)(x[0], ids % DISTINCT, scores.softmax(-1))
            return out[None].to(x.dtype), None

        model = self.skeleton()
        model.load_state_dict(self.others)
        for layer, experts in zip(model.model.layers, self.experts, strict=True):
            layer.mlp.forward = functools.partial(mlp, layer.mlp.router, experts)
        return model
