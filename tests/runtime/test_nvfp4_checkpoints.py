"""NVFP4 models and checkpoints, against compressed-tensors, torchao and transformers."""

import copy
import json

import pytest
import safetensors.torch
import torch
import transformers
from compressed_tensors.compressors.nvfp4.helpers import unpack_fp4_from_uint8
from compressed_tensors.quantization import preset_name_to_scheme
from compressed_tensors.quantization.lifecycle.forward import dequantize
from compressed_tensors.quantization.utils import generate_gparam
from torchao.prototype.mx_formats.nvfp4_tensor import NVFP4Tensor

import mx_kernels as mx
from fusion_passes.cli import main
from mx_kernels.spec import nvfp4
from tests.runtime.data import assert_same_bytes, row_error, varied
from tests.runtime.models import TOKENS, build, oracle
from tests.runtime.nvfp4_cases import random_weight
from tests.runtime.test_checkpoints import UP, assert_same_tensors, quantize, scheme_in, tensors_in  # noqa: F401

ARGUMENTS = preset_name_to_scheme("NVFP4", []).weights


def by_compressed_tensors(payload, scales, divisor):
    elements = unpack_fp4_from_uint8(payload, len(payload), 2 * payload.shape[1], torch.float32)
    return dequantize(elements, scales.float(), args=ARGUMENTS, global_scale=divisor, dtype=torch.float32)


def test_the_reference_dequantizes_as_both_libraries_do():
    """They multiply the two scales first, which can move float32's last bit unless one is a power of two."""
    payload, scales, overall = random_weight(128, 256, scales=(0, 127))
    for scale, tolerance in ((torch.tensor(2.0**-7), 0), (overall[0], 2.0**-22)):
        by_torchao = NVFP4Tensor(payload, scales, 16, torch.float32, scale).dequantize(torch.float32)
        for theirs in (by_torchao, by_compressed_tensors(payload, scales, 1 / scale[None])):
            torch.testing.assert_close(nvfp4.dequantize(payload, scales, scale), theirs, rtol=tolerance, atol=0)


def test_the_quantizer_gives_torchaos_bytes_and_the_global_scale_of_compressed_tensors():
    weight = varied(64, 256, torch.float32, spread=3)
    payload, scales, overall = nvfp4.quantize(weight)
    theirs = NVFP4Tensor.to_nvfp4(weight, per_tensor_scale=overall)
    assert_same_bytes((payload, scales), (theirs.qdata, theirs.scale))
    assert overall == 1 / generate_gparam(*weight.aminmax()) == 1 / (1 / overall)


def test_the_quantizer_takes_zeros_and_refuses_what_is_not_finite():
    assert not nvfp4.dequantize(*nvfp4.quantize(torch.zeros(2, 32))).any()
    for bad in (torch.nan, -torch.inf):
        model = build("llama")
        model.get_parameter(UP).data[0, 0] = bad
        with pytest.raises(ValueError, match=r"layers\.0\.mlp\.up_proj holds NaN or Inf"):
            mx.quantize_model(model, "nvfp4")
        assert not any(isinstance(each, mx.MXLinear) for each in model.modules())


def plain_copy(folder, target):
    """The checkpoint's model with the values that compressed-tensors gives, in float32."""
    tensors = tensors_in(folder)
    for key in [key.removesuffix("_packed") for key in tensors if key.endswith("_packed")]:
        stored = (tensors.pop(f"{key}_{end}") for end in ("packed", "scale", "global_scale"))
        tensors[key] = by_compressed_tensors(*stored)
    config = json.loads((folder / "config.json").read_text())
    del config["quantization_config"]
    write(target, tensors, config)
    return transformers.AutoModelForCausalLM.from_pretrained(target, dtype=torch.float32)


def write(folder, tensors, config):
    folder.mkdir()
    safetensors.torch.save_file({key: each.clone() for key, each in tensors.items()}, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config))
    return folder


@pytest.mark.parametrize(
    "model_type",
    ["qwen3_moe", "granitemoe", *(pytest.param(x, marks=pytest.mark.full) for x in ("mixtral", "nemotron_h"))],
)
@torch.no_grad()
def test_both_writers_agree_and_share_the_scales_that_vllm_joins(quantize, tmp_path, simulate, model_type):  # noqa: F811
    model = build(model_type, torch.float32, tie_word_embeddings=False)
    tensors = tensors_in(out := quantize(model, "--weights", "nvfp4"))
    shared = [("q_proj", "k_proj"), ("q_proj", "v_proj"), ("gate_proj", "up_proj"), ("w1", "w3")]
    pairs = [(x, x.replace(*pair)) for x in tensors for pair in shared if x.endswith(f"{pair[0]}.weight_global_scale")]
    assert pairs and all(torch.equal(tensors[first], tensors[second]) for first, second in pairs)
    assert scheme_in(out)["format"] == "nvfp4-pack-quantized"
    loaded = mx.load_model(out, dtype=torch.float32)
    simulate("sm_90")
    mx.quantize_model(model, "nvfp4", experts=True)
    assert_same_tensors(loaded.state_dict(), model.state_dict())
    for name, each in (("loaded", loaded), ("folded", copy.deepcopy(model))):
        mx.save_model(each, tmp_path / name)
        assert_same_tensors(tensors_in(tmp_path / name), tensors)


def as_modelopt(tensors):
    renamed = {key.removesuffix("_packed"): each for key, each in tensors.items() if "global" not in key}
    for key in (key for key in tensors if "global" in key):
        renamed[key.replace("global_scale", "scale_2")] = 1 / tensors[key][0]
        renamed[key.replace("weight_global_scale", "input_scale")] = torch.tensor(0.1)
    return renamed


@pytest.fixture
def stored(tmp_path):
    """A mixture's tensors, in which no two global scales are alike, and its config."""
    mx.quantize_model(model := build("qwen2_moe", torch.float32), "nvfp4", experts=True)
    mx.save_model(model, tmp_path / "saved")
    tensors = {
        key: x * (0.5 + torch.rand(1)) if "global" in key else x for key, x in tensors_in(tmp_path / "saved").items()
    }
    return tensors, json.loads((tmp_path / "saved/config.json").read_text())


@torch.no_grad()
def test_both_kinds_of_checkpoint_load_with_each_matrixs_own_scale(stored, tmp_path):
    tensors, config = stored
    folders = [write(tmp_path / "divides", tensors, config)]
    expected = oracle(plain_copy(folders[0], tmp_path / "plain"), (".experts", "_proj"), None)(TOKENS).logits
    config["quantization_config"] = {"quant_method": "modelopt", "quant_algo": "NVFP4"}
    folders.append(write(tmp_path / "multiplies", as_modelopt(tensors), config))
    del config["quantization_config"]
    folders.append(write(tmp_path / "older", as_modelopt(tensors), config))
    (folders[-1] / "hf_quant_config.json").write_text('{"quantization":\r\n{"quant_algo": "NVFP4"}}', "utf-8-sig")
    for folder in folders:
        assert row_error(mx.load_model(folder, dtype=torch.float32)(TOKENS).logits, expected) < 1e-4


def test_a_bad_checkpoint_is_refused_with_the_tensors_name(stored, tmp_path):
    (tensors, config), key = stored, "model.layers.1.mlp.experts.2.up_proj.weight"
    theirs, scales = as_modelopt(tensors), tensors[f"{key}_scale"]
    cases = [
        (tensors, "_global_scale", None, "is missing"),
        (theirs, "_scale_2", None, "is missing"),
        (tensors, "_global_scale", torch.zeros(1), "holds 0.0"),
        (theirs, "_scale_2", torch.tensor(torch.inf), "holds inf"),
        (tensors, "_global_scale", torch.ones(2), "has shape"),
        (tensors, "_scale", scales.view(torch.uint8), "has dtype torch.uint8"),
        (tensors, "_scale", scales[:, :2], "has shape"),
    ]
    for index, (good, end, value, message) in enumerate(cases):
        bad = {name: each for name, each in (good | {key + end: value}).items() if each is not None}
        with pytest.raises((ValueError, TypeError), match=f"{key}{end} {message}"):
            mx.load_model(write(tmp_path / str(index), bad, config))
    smoothed = theirs | {key.replace("weight", "pre_quant_scale"): torch.ones(64)}
    with pytest.raises(ValueError, match="pre_quant_scale rescales"):
        mx.load_model(write(tmp_path / "smoothed", smoothed, config))


@pytest.mark.parametrize("model_type", ["llama", "qwen3_moe"])
def test_plain_transformers_reads_the_dense_weights(quantize, tmp_path, caplog, model_type):  # noqa: F811
    out = quantize(build(model_type), "--weights", "nvfp4")
    assert ("leaves out the global scales" in caplog.text) == (model_type != "llama")
    with torch.compiler.set_stance("force_eager"):
        asked = transformers.CompressedTensorsConfig(dequantize=True)
        loaded = transformers.AutoModelForCausalLM.from_pretrained(out, quantization_config=asked)
    for name, weight in plain_copy(out, tmp_path / "plain").named_parameters():
        if ".experts." not in name:
            torch.testing.assert_close(loaded.get_parameter(name).float(), weight, rtol=2.0**-7, atol=0)


def test_a_layer_may_have_a_global_scale_for_each_row_but_not_a_bad_one():
    payload, scales, overall = random_weight(8, 64)
    model = torch.nn.Sequential(mx.MXLinear(payload, scales, global_scale=overall, dtype=torch.float32))
    with pytest.raises(RuntimeError, match=r"0: global_scale holds 0\.0"):
        model.load_state_dict(model.state_dict() | {"0.global_scale": torch.zeros(8)})
    assert torch.equal(model[0].weight, nvfp4.dequantize(payload, scales, overall))
    with pytest.raises(ValueError, match="global_scale is missing"):
        mx.MXLinear(payload, scales)


def test_the_rule_for_mx_scales_is_refused(tmp_path, capsys):
    assert main(["quantize", str(tmp_path), str(tmp_path / "out"), "--weights", "nvfp4", "--rounding", "even"]) == 1
    assert "--rounding applies to MX weights only" in capsys.readouterr().err
