"""DeepSeek V3.2 and V4 on a simulated sm_90, from narrow forms of the configs that the tests on a GPU serve."""

import copy
import tempfile
from dataclasses import dataclass

import pytest
import safetensors.torch
import torch

from tests.gpu.family_configs import FAMILIES, PROJECTIONS, projection_input
from tests.vllm_plugin import oracle
from tests.vllm_plugin.cases import TOGGLE, Case
from tests.vllm_plugin.results import error
from tests.vllm_plugin.test_experts import EXACT, STRICT, assert_ours

ARCH = "sm_90"
NARROW = dict.fromkeys(("moe_intermediate_size", "intermediate_size", "q_lora_rank", "o_lora_rank"), 128)
NARROW |= {"hidden_size": 256, "n_routed_experts": 8, "num_hidden_layers": 2, "first_k_dense_replace": 0}
NARROW |= {"num_attention_heads": 8, "o_groups": 2, "index_n_heads": 32, "max_position_embeddings": 512}


@dataclass(frozen=True)
class Whole(Case):
    def checkpoint(self):
        return FAMILIES[self.model][0]() | NARROW, {}


def values(payload, scales):
    return payload.double() * torch.kron(scales, torch.ones(128, 128))[: len(payload), : payload.shape[1]]


@pytest.mark.parametrize(
    ("name", "left", "reason", "derived"),
    [
        ("deepseek_v32", "wk", "the model turns their weights to 16 bits", {"kv_b_proj", "wk"}),
        ("deepseek_v4", "wo_a", "DeepSeek V4 multiplies wo_a group by group", set()),
    ],
)
def test_every_dense_layer_is_ours_but_those_that_the_model_reads(gpu, name, left, reason, derived):
    flags = {"enforce_eager": True, "load_format": "dummy"} | FAMILIES[name][1]
    found = gpu.call("whole:load", Whole(name, custom_ops=(TOGGLE,), engine=flags, environment=STRICT), gpu.folder)
    assert_ours(found.result)
    assert found.ours == {each for each in found.stored if not each.endswith(f".{left}")}
    assert f"2 dense FP8 layers keep vLLM's kernel, since {reason}" in "\n".join(found.result.lines("INFO"))
    assert found.outputs.keys() == {each for each in found.ours if each.endswith(PROJECTIONS)} != set()
    for layer, output in found.outputs.items():
        weight = values(*found.stored[layer])
        assert error(output, oracle.mxfp8(projection_input(2, weight.shape[1])) @ weight.T) < EXACT
    assert len(found.shared) == 2
    for mlp, (output, is_fused) in found.shared.items():
        gate_up, down = (values(*found.stored[f"{mlp}.{part}_proj"])[None] for part in ("gate_up", "down"))
        expected = oracle.Experts("plain", *gate_up.chunk(2, 1), down).each(projection_input(2, down.shape[1]))
        assert is_fused and error(output, expected[:, 0]) < EXACT
    assert {each.rpartition(".")[2] for each in found.derived} == derived
    for layer, weight in found.derived.items():
        assert torch.equal(weight.double(), values(*found.stored[layer]))


class Written(Whole):
    """With the tensors that transformers saves, and scales that are no powers of two, as GLM-5's are."""

    def checkpoint(self):
        import transformers

        config, _ = super().checkpoint()
        del config["quantization_config"]["scale_fmt"]
        plain = transformers.AutoConfig.for_model(**copy.deepcopy(config))
        del plain.quantization_config
        with torch.random.fork_rng(devices=[]), tempfile.TemporaryDirectory() as folder:
            torch.manual_seed(0)
            transformers.AutoModelForCausalLM.from_config(plain, dtype=torch.bfloat16).save_pretrained(folder)
            tensors = {
                name: x.clone() for name, x in safetensors.torch.load_file(f"{folder}/model.safetensors").items()
            }
        for name in list(tensors):
            if name.removesuffix(".weight").endswith(("_proj", "_mqa", "wq_b", "wk")) and "weights_proj" not in name:
                tensors[name], tensors[f"{name}_scale_inv"], _ = oracle.fp8(tensors[name], name, "block")
        return config, tensors


@pytest.mark.full
def test_latent_attention_gets_a_checkpoints_weights_back_whole(gpu):
    """The 576 rows of ``kv_a_proj_with_mqa`` end inside a block."""
    case = Written("deepseek_v32", custom_ops=(TOGGLE,), engine={"enforce_eager": True}, environment=STRICT)
    found, tensors = gpu.call("whole:load", case, gpu.folder), case.checkpoint()[1]

    def stored(name):
        return values(tensors[f"{name}.weight"], tensors[f"{name}.weight_scale_inv"])

    assert len(found.derived) == 4
    for name, weight in found.derived.items():
        assert torch.equal(weight, stored(name).float().bfloat16())
    parent = "model.layers.1.self_attn"
    joined = torch.cat([stored(f"{parent}.{part}") for part in ("q_a_proj", "kv_a_proj_with_mqa")])
    expected = oracle.mxfp8(projection_input(2, joined.shape[1])) @ joined.T
    assert error(found.outputs[f"{parent}.fused_qkv_a_proj"], expected) < EXACT
