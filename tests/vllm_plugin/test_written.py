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
from tests.runtime import families, fp8_dialects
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
WHOLE_BLOCKS = SIZES | QWEN | {"head_dim": 128}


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


@pytest.mark.parametrize("how", ["block", *(pytest.param(x, marks=pytest.mark.full) for x in ("tensor", "channel"))])
def test_fp8_that_was_loaded_and_saved(gpu, tmp_path, how):
    fp8_dialects.write(build("qwen3_moe", **WHOLE_BLOCKS), tmp_path, "modelopt", how)
    mx.save_model(mx.load_model(tmp_path / "fp8"), tmp_path / "saved")
    assert gpu.call("loading:differences", [tmp_path / "saved"], tmp_path / "twin") == ([8], [])


@pytest.mark.parametrize("declared", [None, "FP8"])
def test_vllm_gets_the_kv_caches_scales_from_a_copy(gpu, tmp_path, declared):
    fp8_dialects.write(build("qwen3_moe", **WHOLE_BLOCKS), tmp_path, "modelopt", "tensor")
    tensors, config = fp8_dialects.opened(tmp_path / "fp8")
    config["quantization_config"]["kv_cache_quant_algo"] = declared
    scales = {(0, "k"): 0.25, (0, "v"): 0.5, (1, "k"): 0.75, (1, "v"): 1.5}
    tensors |= {f"model.layers.{at}.self_attn.{x}_proj.{x}_scale": torch.tensor(scales[at, x]) for at, x in scales}
    fp8_dialects.save(tmp_path / "fp8", tensors, config)
    assert main(["quantize", str(tmp_path / "fp8"), str(tmp_path / "out")]) == 0
    assert gpu.call("loading:cache_scales", tmp_path / "out") == list(scales.values())


@pytest.mark.parametrize("left", ["layers.0.*", pytest.param("self_attn.*", marks=pytest.mark.full)])
def test_fp8_beside_mxfp4_among_the_linear_layers_and_the_experts(gpu, tmp_path, left):
    fp8_dialects.write(build("qwen3_moe", **WHOLE_BLOCKS), tmp_path, "fp8", "block")
    assert main(["quantize", str(tmp_path / "fp8"), str(tmp_path / "out"), "--weights", "mxfp4", "--ignore", left]) == 0
    (twin, config), (written, _) = fp8_dialects.opened(tmp_path / "twin"), fp8_dialects.opened(tmp_path / "out")
    for key in (each for each in twin if f"{each}_packed" in written):
        twin[key] = mx.dequantize(written[f"{key}_packed"], written[f"{key}_scale"], "mxfp4")
    fp8_dialects.save(tmp_path / "twin", twin, config)
    assert gpu.call("loading:differences", [tmp_path / "out"], tmp_path / "twin") == ([8], [])


@pytest.mark.full
@pytest.mark.parametrize(
    "name",
    [
        *("llama, tied", "phi3", "mixtral", "nemotron_h", "granitemoe", "llama4_text", "qwen3_5", "deepseek_v32"),
        *("qwen3_next, draft", "glm4_moe, draft", "deepseek_v3, draft"),
    ],
)
def test_a_family_in_fp8_is_saved_and_quantized(gpu, tmp_path, name):
    """Indexers and draft layers are FP8 too, as they are published."""
    (model := families.build(family := FAMILIES[name])).save_pretrained(twin := tmp_path / "twin")
    families.save_plain(model, twin, family.draft and families.draft_tensors(family.draft, families.tensors_in(twin)))
    chosen = r".*layers.*(?<!eh)(?<!weights)(_proj\w*|\.w[123k]|wq_b|put_linear)\.weight"
    fp8_dialects.write(None, tmp_path, "quark", "channel", chosen)
    mx.save_model(loaded := mx.load_model(tmp_path / "fp8"), tmp_path / "saved")
    assert error(outputs(loaded), outputs(type(model).from_pretrained(twin, dtype=torch.bfloat16))) < 0.1
    for draft in {False, bool(family.draft)}:
        counts, wrong = gpu.call("loading:differences", [tmp_path / "saved"], twin, draft)
        assert min(counts) > 0 and not wrong
    assert main(["quantize", str(tmp_path / "fp8"), str(tmp_path / "out")]) == 0
    assert error(outputs(mx.load_model(tmp_path / "out")), outputs(loaded)) < 0.15
    if family.draft:
        assert gpu.call("loading:differences", [tmp_path / "out"], twin, True) == ([0], [])
