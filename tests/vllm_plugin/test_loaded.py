"""A load that leaves a tensor unfilled fails with its name, on a simulated sm_90."""

import re
from dataclasses import dataclass, replace

import pytest
import torch

from tests.matrix import matrix
from tests.vllm_plugin.cases import Case
from tests.vllm_plugin.gpt_oss import GptOss
from tests.vllm_plugin.moe_cases import MoeCase
from tests.vllm_plugin.test_weights import DIRECT, EAGER

ARCH = "sm_90"
LAYER = "model.layers.1"
SOURCES = {
    "mxfp8": MoeCase(source="modelopt"),
    "mxfp4": MoeCase(format="mxfp4"),
    "nvfp4": MoeCase(format="nvfp4", source="modelopt"),
    "packed nvfp4": MoeCase(format="nvfp4"),
}


@dataclass(frozen=True)
class Edited(Case):
    """The checkpoint of ``whole``, where ``change`` is made to the tensors whose names match ``names``."""

    whole: Case | None = None
    names: str = ""
    change: str = "left out"

    def checkpoint(self):
        config, tensors = self.whole.checkpoint()
        chosen = {name: tensors.pop(name) for name in list(tensors) if re.fullmatch(self.names, name)}
        assert chosen
        return config, tensors | dict(filter(None, (CHANGES[self.change](*each) for each in chosen.items())))


CHANGES = {
    "left out": lambda name, tensor: None,
    "too few rows": lambda name, tensor: (name, tensor[:-32].clone()),
    "too few columns": lambda name, tensor: (name, tensor[:, : tensor.shape[1] // 2].clone()),
    "e5m2": lambda name, tensor: (name, (tensor.float() * 64).to(torch.float8_e5m2)),
    "fnuz": lambda name, tensor: (name, (tensor.float() / 2).to(torch.float8_e4m3fnuz)),
    "bytes": lambda name, tensor: (name, tensor.view(torch.uint8)),
    "bfloat16": lambda name, tensor: (name, tensor.bfloat16() / 3),
    "float powers": lambda name, tensor: (name, 2 ** (tensor.float() - 127)),
    "other floats": lambda name, tensor: (name, 3 * 2 ** (tensor.float() - 127)),
    "zeros": lambda name, tensor: (name, torch.zeros_like(tensor)),
    "w1, w3 and w2": lambda name, tensor: (
        name.replace("gate_proj", "w1").replace("up_proj", "w3").replace("down_proj", "w2"),
        tensor,
    ),
}


def edited(whole, names, change="left out", **flags):
    given = {"format": whole.format, "source": whole.source, "environment": whole.environment, "engine": EAGER | flags}
    return Edited(whole=whole, names=names, change=change, rows=(), **given)


def start(machine, case):
    return machine.call("moe:run", case, machine.folder)


@matrix(
    whole=[SOURCES["mxfp8"], MoeCase(format="fp8", source="fp8 block")],
    projection=["self_attn.o_proj", "mlp.experts"],
    change=["e5m2", "fnuz", "bytes", "bfloat16"],
)
def test_elements_of_another_dtype_are_not_cast(gpu, whole, projection, change):
    with pytest.raises(RuntimeError, match=f"has {LAYER}.{projection} quantized, .* cannot hold these values"):
        start(gpu, edited(whole, rf"{LAYER}.{projection}.*\.weight", change))


@pytest.mark.parametrize("source", ["mxfp8", pytest.param("mxfp4", marks=pytest.mark.full)])
def test_mx_scales_that_are_stored_as_floats_keep_their_values(gpu, source):
    whole = replace(SOURCES[source], engine=EAGER, rows=(3,))
    floats = replace(edited(whole, ".*weight_scale", "float powers"), rows=whole.rows)
    assert torch.equal(start(gpu, floats).outputs[3], start(gpu, whole).outputs[3])
    with pytest.raises(RuntimeError, match="has powers of two for scales"):
        start(gpu, replace(floats, change="other floats"))


@matrix(
    source=list(SOURCES),
    projection=["self_attn.o_proj", "self_attn.k_proj", "mlp.experts.2.down_proj", "mlp.experts.3.up_proj"],
    tensor=["weight(_packed)?", "weight_scale"],
)
def test_a_missing_payload_or_scale_is_named(gpu, source, projection, tensor):
    name = f"{LAYER}.{projection}.{tensor}"
    with pytest.raises(RuntimeError, match=f"is missing from the checkpoint.* Look for {name}:"):
        start(gpu, edited(SOURCES[source], name))


@pytest.mark.parametrize(
    ("whole", "name"),
    [
        (MoeCase(source="online"), "self_attn.v_proj.weight"),
        (MoeCase(source="online", format="mxfp4"), "mlp.experts.1.gate_proj.weight"),
        (MoeCase(), "self_attn.k_proj.bias"),
        (MoeCase(), "post_attention_layernorm.weight"),
        (MoeCase(), "mlp.gate.weight"),
        (Case("Qwen3", None, environment={"MX_FUSION_QUANTIZE": "attention"}), "self_attn.k_proj.weight"),
    ],
    ids=["quantized by vLLM", "an expert that vLLM quantizes", "a bias", "a norm", "a router", "quantized by us"],
)
def test_a_missing_16_bit_tensor_is_named(gpu, whole, name):
    with pytest.raises(RuntimeError, match=rf"(?=.*missing from the checkpoint).*{LAYER}\.{name}"):
        start(gpu, edited(whole, f"{LAYER}.{name}"))


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [("gate_up_proj_scales", "w13_weight_scale"), ("down_proj_blocks", "w2_weight"), ("down_proj_bias", "w2_bias")],
)
def test_a_missing_stack_of_experts_is_named(gpu, theirs, ours):
    with pytest.raises(RuntimeError, match=rf"1.mlp.experts.{ours}\[0, 0\] is missing"):
        start(gpu, edited(GptOss(), f"{LAYER}.mlp.experts.{theirs}"))


@pytest.mark.parametrize("change", ["too few rows", "too few columns"])
@pytest.mark.parametrize("tensor", ["weight_packed", "weight_scale"])
def test_an_experts_tensor_that_is_too_small_is_named(gpu, tensor, change):
    name = f"{LAYER}.mlp.experts.1.down_proj.{tensor}"
    with pytest.raises(RuntimeError, match=f"Look for {name}: it may be absent or too small"):
        start(gpu, edited(SOURCES["mxfp4"], name, change))


def test_weights_that_are_zero_are_not_missing(gpu):
    case = edited(SOURCES["mxfp4"], rf"{LAYER}\.(mlp.experts.1|self_attn)\..*_proj.weight_packed", "zeros")
    assert start(gpu, replace(case, rows=(3,))).outputs[3].isfinite().all()


def test_experts_under_names_that_vllm_passes_over(gpu, tmp_path):
    """Granite's, as the first release could write them."""
    from fusion_passes.cli import main
    from tests.runtime.models import build
    from tests.vllm_plugin.test_written import SIZES, Written

    build("granitemoe", **SIZES).save_pretrained(tmp_path / "in")
    assert main(["quantize", str(tmp_path / "in"), str(tmp_path / "out"), "--weights", "mxfp4"]) == 0
    with pytest.raises(RuntimeError, match=r"experts.w13_weight_\w+\[0, 0\] is missing from the checkpoint"):
        start(gpu, edited(Written(folder=tmp_path / "out"), r".*\.experts\..*", "w1, w3 and w2"))


@pytest.mark.parametrize("directly", [False, True], ids=["layerwise", "direct"])
@pytest.mark.parametrize("name", ["self_attn.k_proj.weight_scale", "mlp.experts.2.up_proj.weight_packed"])
def test_a_reload_that_leaves_a_shard_out_fails(gpu, name, directly):
    first = replace(SOURCES["mxfp4"], engine=EAGER | (DIRECT if directly else {}))
    with pytest.raises(RuntimeError, match=f"Look for {LAYER}.{name}:"):
        gpu.call("reloads:run", first, [(edited(first, f"{LAYER}.{name}"), directly)], gpu.folder)
