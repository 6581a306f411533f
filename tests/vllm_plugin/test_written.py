"""Stock vLLM takes every MX byte of what mx-fusion quantize and save_model write."""

from importlib import metadata

import pytest
import safetensors.torch
import torch

import mx_kernels as mx
from fusion_passes.cli import main
from tests.runtime.models import build

ARCH = "sm_90"
SIZES = {
    "hidden_size": 256,
    "intermediate_size": 256,
    "head_dim": 64,
    "num_attention_heads": 4,
    "max_position_embeddings": 131072,
}
QWEN = {"moe_intermediate_size": 256}


def counts(tensors):
    """How often each byte occurs, but for the zero that pads."""
    return sum(torch.as_tensor(each).view(torch.uint8).flatten().bincount(minlength=256)[1:] for each in tensors)


def assert_all_loaded(gpu, folder):
    written = [
        each for each in safetensors.torch.load_file(folder / "model.safetensors").values() if each.itemsize == 1
    ]
    assert torch.equal(counts(gpu.call("loading:mx_bytes", folder).values()), counts(written))


@pytest.mark.parametrize(
    ("model_type", "more", "flags"),
    [
        ("llama", {}, "--weights mxfp8 --ignore layers.0.mlp.*"),
        ("qwen2_moe", QWEN | {"shared_expert_intermediate_size": 256}, "--weights mxfp4 --ignore 0.mlp.experts"),
        ("mixtral", {}, "--weights mxfp8"),
        ("granitemoe", {}, "--weights mxfp4 --only experts"),
        ("gpt_oss", {}, "--weights mxfp4 --only experts"),
    ],
)
def test_the_command(gpu, tmp_path, model_type, more, flags):
    build(model_type, **SIZES, **more).save_pretrained(tmp_path / "in")
    if model_type == "granitemoe" and metadata.version("vllm").startswith("0.26"):
        flags += " --expert-names w1"
    assert main(["quantize", str(tmp_path / "in"), str(tmp_path / "out"), *flags.split()]) == 0
    assert_all_loaded(gpu, tmp_path / "out")


def test_save_model_with_two_formats(gpu, tmp_path):
    mx.quantize_model(model := build("qwen3_moe", **SIZES, **QWEN), "mxfp8")
    mx.quantize_model(model, "mxfp4", experts=True)
    mx.save_model(model, tmp_path)
    assert_all_loaded(gpu, tmp_path)
