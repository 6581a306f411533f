"""quantize_model and load_model on transformers' models."""

import copy
import json
import sys

import pytest
import torch
from torch import nn

import mx_kernels as mx
from tests.runtime.data import FORMATS, assert_same_bytes, row_error

transformers = pytest.importorskip("transformers")
safetensors = pytest.importorskip("safetensors.torch")

SIZES = {
    "vocab_size": 96,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 32,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
TOKENS = torch.arange(3, 15).view(2, 6)


def build(model_type, **more):
    config = transformers.AutoConfig.for_model(model_type, **SIZES, **more)
    return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()


def rounded(x):
    return mx.dequantize(*mx.quantize(x, "mxfp8"), "mxfp8", dtype=torch.float64)


def mx_layers(model):
    return {name: each for name, each in model.named_modules() if isinstance(each, mx.MXLinear)}


def save(model, folder, weights="mxfp4", shards=1, edit=lambda tensors, scheme: None):
    """Quantizes a model and writes it as llm-compressor does."""
    mx.quantize_model(model, weights)
    tensors = {name: each.clone() for name, each in model.state_dict().items()}
    if model.config.tie_word_embeddings:
        del tensors["lm_head.weight"]
    if weights == "mxfp4":
        tensors.update({f"{name}.weight_packed": tensors.pop(f"{name}.weight") for name in mx_layers(model)})
    group = {"targets": ["Linear"], "weights": {"type": "float", "num_bits": int(weights[-1]), "group_size": 32}}
    scheme = {"quant_method": "compressed-tensors", "config_groups": {"group_0": group}, "ignore": ["lm_head"]}
    edit(tensors, scheme)
    (folder / "config.json").write_text(json.dumps(model.config.to_dict() | {"quantization_config": scheme}))
    files = {
        name: f"part-{i % shards}.safetensors" if shards > 1 else "model.safetensors" for i, name in enumerate(tensors)
    }
    for file in set(files.values()):
        safetensors.save_file({name: tensors[name] for name in tensors if files[name] == file}, folder / file)
    if shards > 1:
        (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))


@pytest.mark.parametrize(
    ("model_type", "per_layer"), [("llama", 7), ("qwen3", 7), ("gemma", 7), ("gemma3_text", 7), ("phi3", 4)]
)
def test_quantize_model(model_type, per_layer):
    model = build(model_type)
    oracle = copy.deepcopy(model)
    for layer in oracle.model.modules():
        if isinstance(layer, nn.Linear):
            layer.forward = lambda x, layer=layer: (rounded(x) @ rounded(layer.weight.detach()).T).to(x.dtype)
    assert mx.quantize_model(model) == {"lm_head": "it is the output head"}
    assert len(mx_layers(model)) == 2 * per_layer
    assert model.dtype == torch.bfloat16
    assert torch.equal(model(TOKENS).logits, oracle(TOKENS).logits)
    assert model.generate(TOKENS, min_new_tokens=2, max_new_tokens=2, do_sample=False).shape == (2, 8)


@pytest.mark.parametrize(
    ("model_type", "weights", "shards", "more"),
    [
        ("llama", "mxfp8", 1, {"mlp_bias": True}),
        ("qwen3", "mxfp4", 3, {"tie_word_embeddings": True}),
        ("gemma3_text", "mxfp8", 2, {}),
        ("phi3", "mxfp4", 1, {}),
    ],
)
def test_load_model_keeps_the_checkpoints_bytes(tmp_path, monkeypatch, model_type, weights, shards, more):
    original = build(model_type, **more)
    save(original, tmp_path, weights, shards)
    transformers.GenerationConfig(max_new_tokens=3).save_pretrained(tmp_path)
    monkeypatch.setitem(sys.modules, "compressed_tensors", None)
    model = mx.load_model(str(tmp_path))
    assert mx_layers(model).keys() == mx_layers(original).keys()
    assert_same_bytes(model.state_dict().values(), original.state_dict().values())
    assert torch.equal(model(TOKENS).logits, original(TOKENS).logits)
    assert model.generation_config.max_new_tokens == 3


def test_load_model_follows_transformers_renaming_of_keys(tmp_path):
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1}
    original = transformers.Gemma3ForConditionalGeneration._from_config(
        transformers.Gemma3Config(text_config=SIZES, vision_config=vision), dtype=torch.bfloat16
    ).eval()

    def use_the_published_names(tensors, scheme):
        for name in list(tensors):
            tensors[name.removeprefix("model.").replace("language_model", "language_model.model")] = tensors.pop(name)

    save(original, tmp_path, edit=use_the_published_names)
    assert torch.equal(mx.load_model(tmp_path)(TOKENS).logits, original(TOKENS).logits)


def test_load_model_takes_a_hub_name(tmp_path, monkeypatch):
    save(build("llama"), tmp_path)
    monkeypatch.setattr(
        "huggingface_hub.snapshot_download", lambda name, revision, **_: {"a/b@v1": tmp_path}[f"{name}@{revision}"]
    )
    layers = mx_layers(mx.load_model("a/b", revision="v1", activations="mxfp4", dtype=torch.float16))
    assert {(each.activations, each.weight.dtype) for each in layers.values()} == {("mxfp4", torch.float16)}


@pytest.mark.parametrize("weights", FORMATS)
def test_load_model_reads_what_compressed_tensors_writes(tmp_path, weights):
    library = pytest.importorskip("compressed_tensors")
    from compressed_tensors.quantization import apply_quantization_config
    from compressed_tensors.quantization.utils import calculate_qparams

    model = build("llama")
    original = copy.deepcopy(model)
    scheme = library.QuantizationConfig(config_groups={weights.upper(): ["Linear"]}, ignore=["lm_head"])
    apply_quantization_config(model, scheme)
    for layer in model.model.modules():
        if isinstance(layer, nn.Linear):
            blocks = layer.weight.unflatten(1, (-1, 32))
            scales, _ = calculate_qparams(blocks.amin(-1), blocks.amax(-1), layer.quantization_scheme.weights)
            layer.weight_scale.data = scales.detach()
    compressor = library.ModelCompressor.from_pretrained_model(model)
    with torch.compiler.set_stance("force_eager"):
        compressor.compress_model(model)
    model.save_pretrained(tmp_path)
    compressor.update_config(str(tmp_path))
    layers = mx_layers(mx.load_model(tmp_path))
    assert len(layers) == 14
    for name, layer in layers.items():
        assert row_error(layer.weight, original.get_submodule(name).weight) < (0.05 if weights == "mxfp8" else 0.2)


UP = "model.layers.0.mlp.up_proj"
ONLINE = {"config_groups": {"R4": {"apply": [{"location": "input"}]}}}


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda tensors, scheme: scheme.clear(), "quant_method=None.*call quantize_model"),
        (lambda tensors, scheme: scheme.update(quant_method="awq"), "quant_method='awq'"),
        (
            lambda tensors, scheme: scheme["config_groups"]["group_0"]["weights"].update(group_size=16),
            "'group_size': 16",
        ),
        (lambda tensors, scheme: scheme.update(transform_config=ONLINE), "transform R4 at run time"),
        (lambda tensors, scheme: tensors.pop("model.norm.weight"), "lacks model.norm.weight"),
        (lambda tensors, scheme: tensors.pop(f"{UP}.weight_scale"), f"lacks {UP}.weight"),
        (lambda tensors, scheme: tensors.pop(f"{UP}.weight_packed"), "but no weight for it"),
        (lambda tensors, scheme: tensors.update({f"{UP}.weight_g_idx": torch.arange(64)}), "reorders columns"),
        (lambda tensors, scheme: tensors[f"{UP}.weight_scale"].resize_(96, 1), r"weight_scale has shape \[96, 1\]"),
    ],
)
def test_load_model_refuses_what_it_would_get_wrong(tmp_path, edit, message):
    save(build("llama"), tmp_path, edit=edit)
    with pytest.raises(ValueError, match=message):
        mx.load_model(tmp_path)


def test_load_model_names_a_missing_folder_and_a_damaged_shard(tmp_path):
    with pytest.raises(FileNotFoundError, match="absent' is not a folder"):
        mx.load_model(tmp_path / "absent")
    save(build("llama"), tmp_path, shards=2)
    (tmp_path / "part-1.safetensors").write_bytes(b"cut short")
    with pytest.raises(ValueError, match=r"part-1\.safetensors is damaged"):
        mx.load_model(tmp_path)
