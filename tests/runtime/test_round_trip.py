"""Both writers' checkpoints of many families, in load_model and in transformers. tests/vllm_plugin has vLLM's part."""

import pytest
import torch
import transformers

import mx_kernels as mx
from fusion_passes import schemes
from mx_kernels.models import files
from tests.runtime.families import FAMILIES, cases, error, outputs, tensors_in, write_all
from tests.runtime.test_checkpoints import assert_same_tensors

STACKED = ("granitemoe", "gemma4_text, experts only", "qwen3_vl_moe")
ONE_BY_ONE = (
    "mixtral",
    "qwen2_moe",
    "qwen3_moe",
    "qwen3_next",
    "glm4_moe",
    "deepseek_v3",
    "deepseek_v32",
    "nemotron_h",
)


def fault_of_transformers(name, weights):
    """What the writers must say, where transformers misreads the standard form."""
    if name in STACKED:
        return "has no rule for quantized"
    if FAMILIES[name].kind in ONE_BY_ONE and weights != "mxfp4":
        return {"mxfp8": "for plain factors", "nvfp4": "leaves out the global scales"}[weights]
    return "that it must rearrange" if name == "qwen2_moe, plain experts" else None


def parameters(model):
    """By the names that transformers has for them in a quantized model, where Llama 4's experts are linear layers."""
    found = dict(model.named_parameters(remove_duplicate=False))
    for name in [name for name in found if ".feed_forward.experts." in name]:
        (prefix, _, whole), stack = name.rpartition("."), found.pop(name)
        parts = ["gate_proj", "up_proj"] if whole == "gate_up_proj" else [whole]
        for part, matrices in zip(parts, stack.chunk(len(parts), -1), strict=True):
            found |= {f"{prefix}.{expert}.{part}.weight": each.T for expert, each in enumerate(matrices)}
    return found


def assert_declared(folder, loaded, weights):
    """The plugin's reading of the config agrees with the tensors."""
    scheme = schemes.read(files.read_json(folder / files.CONFIG))
    for name, module in loaded.named_modules():
        if isinstance(module, torch.nn.Linear | mx.MXLinear):
            found = scheme.dense(name, parts=[name.rpartition(".")[2]])
            assert found.weights == getattr(module, "weights", "unquantized"), name
        elif name.endswith(".experts"):
            assert scheme.experts(name).weights == (weights if hasattr(module, "mx") else "unquantized"), name


@cases(
    ("qwen2, tied MX head", "mxfp4"),
    ("qwen3, classifier", "mxfp8"),
    ("bert, embeddings", "nvfp4"),
    ("qwen3_next, draft", "mxfp4"),
    ("llama4_text", "mxfp8"),
    ("mixtral", "mxfp8"),
    ("granitemoe", "mxfp4"),
)
@torch.compiler.set_stance("force_eager")
def test_each_reader_gets_the_model_that_was_written(tmp_path, caplog, name, weights):
    quantized, written, twin = write_all(FAMILIES[name], weights, tmp_path)
    said = [each.message for each in caplog.records if "Read this checkpoint with" in each.message]
    assert_same_tensors(tensors_in(written[0]), tensors_in(written[-1]))
    for folder in written:
        loaded = mx.load_model(folder)
        assert type(loaded) is type(twin)
        assert_same_tensors(loaded.state_dict(), quantized.state_dict())
        assert torch.equal(outputs(loaded), outputs(quantized))
        assert_declared(folder, loaded, weights)
    if fault := fault_of_transformers(name, weights):
        assert sum(fault in each for each in said) == len(written)
        return
    assert not said
    asked = (transformers.Mxfp4Config if name == "gpt_oss" else transformers.CompressedTensorsConfig)(dequantize=True)
    for folder in written:
        theirs = type(twin).from_pretrained(folder, quantization_config=asked)
        for key, weight in parameters(twin).items():
            close = {"rtol": 2.0**-7 * (weights == "nvfp4"), "atol": 0}  # It rounds the product of NVFP4's scales.
            torch.testing.assert_close(theirs.get_parameter(key).float(), weight.float(), **close, msg=key)
        if name == "gpt_bigcode" and weights != "mxfp8":  # Its initializer reads a weight that is still packed.
            with pytest.raises(AttributeError, match="has no attribute 'weight'"):
                type(twin).from_pretrained(folder)
        else:  # It leaves the activations of experts and of NVFP4 layers unquantized.
            assert error(outputs(type(twin).from_pretrained(folder)), outputs(quantized)) < 0.15
