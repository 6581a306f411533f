"""Stock vLLM takes every MX byte of what mx-fusion quantize and save_model write."""

import json
from dataclasses import dataclass
from pathlib import Path

import pytest
import safetensors.torch
import torch

import mx_kernels as mx
from fusion_passes.cli import main
from mx_kernels.spec.formats import FOLDED
from tests.runtime.models import build
from tests.vllm_plugin.cases import Case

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
    assert main(["quantize", str(tmp_path / "in"), str(tmp_path / "out"), *flags.split()]) == 0
    assert_all_loaded(gpu, tmp_path / "out")


@dataclass(frozen=True)
class Written(Case):
    folder: Path | None = None

    def checkpoint(self):
        config = json.loads((self.folder / "config.json").read_text())
        return config, safetensors.torch.load_file(self.folder / "model.safetensors")


@pytest.mark.parametrize("model_type", ["granitemoe", pytest.param("mixtral", marks=pytest.mark.full)])
def test_the_commands_nvfp4_is_ours_with_every_scale_in_its_place(gpu, tmp_path, model_type):
    """A global scale that vLLM's loader passed over would stop the start."""
    build(model_type, **SIZES).save_pretrained(tmp_path / "in")
    flags = ["--weights", "nvfp4"]
    assert main(["quantize", str(tmp_path / "in"), str(tmp_path / "out"), *flags]) == 0
    assert_all_loaded(gpu, tmp_path / "out")
    settings = {"MX_FUSION_STRICT": "1", "MX_FUSION_ACTIVATIONS": "mxfp8"}
    case = Written(folder=tmp_path / "out", rows=(), engine={"enforce_eager": True}, environment=settings)
    result = gpu.call("moe:run", case, gpu.folder)
    assert result.kernels == {"MxFusionNvfp4LinearKernel"} and set(result.expert_layouts) == {FOLDED}


def test_save_model_with_two_formats(gpu, tmp_path):
    mx.quantize_model(model := build("qwen3_moe", **SIZES, **QWEN), "mxfp8")
    mx.quantize_model(model, "mxfp4", experts=True)
    mx.save_model(model, tmp_path)
    assert_all_loaded(gpu, tmp_path)
