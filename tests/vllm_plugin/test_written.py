"""Stock vLLM's loader gets the same model as load_model from what mx-fusion quantize and save_model write."""

import json
from dataclasses import dataclass
from pathlib import Path

import pytest
import safetensors.torch
import torch

import mx_kernels as mx
from fusion_passes.cli import main
from mx_kernels.spec.formats import FOLDED
from tests.runtime.families import FAMILIES, TOKENS, cases, error, outputs, write_all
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


@cases(
    ("qwen2, tied MX head", "mxfp8"),
    ("qwen3, embeddings", "nvfp4"),
    ("qwen3_next, draft", "mxfp4"),
    ("granitemoe", "mxfp4"),
    ("gpt_oss", "mxfp4"),
)
def test_vllm_gets_the_model_that_was_written(gpu, tmp_path, name, weights):
    """Each of its parameters has the values that it gets from a plain checkpoint of the dequantized model."""
    _, written, twin = write_all(family := FAMILIES[name], weights, tmp_path)
    counts, wrong = gpu.call("loading:differences", written, tmp_path / "twin")
    assert min(counts) > 0 and not wrong
    if family.draft:
        assert gpu.call("loading:differences", written, tmp_path / "twin", True) == ([0, 0], [])
    for folder in written if family.runs else ():
        logits = torch.from_numpy(gpu.call("loading:logits", folder, TOKENS[0].tolist()))
        assert error(logits, outputs(twin)[0]) < 0.02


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
    assert main(["quantize", str(tmp_path / "in"), str(tmp_path / "out"), "--weights", "nvfp4"]) == 0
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
