"""quantize_model and load_model on transformers' models."""

import copy
import json
import sys

import pytest
import torch
from torch import nn

import mx_kernels as mx
from mx_kernels.build import machine
from mx_kernels.spec.formats import FOLDED
from tests.runtime.data import FORMATS, assert_same_bytes, row_error
from tests.runtime.models import SIZES, TOKENS, build, rounded

transformers = pytest.importorskip("transformers")
safetensors = pytest.importorskip("safetensors.torch")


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
    import compressed_tensors as library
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
            "is mxfp4, but .* with nvfp4",
        ),
        (lambda tensors, scheme: scheme.update(transform_config=ONLINE), "transform R4 at run time"),
        (lambda tensors, scheme: tensors.pop("model.norm.weight"), "lacks model.norm.weight"),
        (lambda tensors, scheme: tensors.pop(f"{UP}.weight_scale"), f"lacks {UP}.weight"),
        (lambda tensors, scheme: tensors.pop(f"{UP}.weight_packed"), "but no weight for it"),
        (lambda tensors, scheme: tensors.update({f"{UP}.weight_g_idx": torch.arange(64)}), "reorders columns"),
        (
            lambda tensors, scheme: tensors.update({"model.norm.weight": torch.ones(8)}),
            r"model.norm.weight in .* has shape \[8\], but the config implies \[64\]",
        ),
        (
            lambda tensors, scheme: tensors.update({key: tensors[key][:32] for key in tensors if UP in key}),
            r"up_proj.weight in .* has shape \[32, 64\], but the config implies \[96, 64\]",
        ),
        (
            lambda tensors, scheme: tensors.update(
                {key.replace(".0.", ".7."): tensors[key].clone() for key in tensors if UP in key}
            ),
            "layers.7.mlp.up_proj.weight has MX weights, but is not a plain Linear",
        ),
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


def test_an_mxfp8_payload_with_no_scales_is_not_taken_for_a_weight(tmp_path):
    save(build("llama"), tmp_path, "mxfp8", edit=lambda tensors, scheme: tensors.pop(f"{UP}.weight_scale"))
    with pytest.raises(ValueError, match=f"lacks {UP}.weight_scale"):
        mx.load_model(tmp_path)


INDEX = "model.safetensors.index.json"


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        (INDEX, '{"weight_map": {"lm_head.weight"', f"{INDEX} is not valid JSON"),
        (INDEX, '{"metadata": {}}', f"{INDEX} needs a weight_map"),
        (INDEX, '{"weight_map": ["part-0.safetensors"]}', f"{INDEX} needs a weight_map"),
        (INDEX, '{"weight_map": {"a": 1}}', f"{INDEX} needs a weight_map"),
        (INDEX, "[]", f"{INDEX} holds a list"),
        (INDEX, '{"weight_map": {"a": "part-0.safetensors"}}', f"{INDEX} puts a in part-0.safetensors, which does not"),
        (INDEX, '{"weight_map": {"a": "part-9.safetensors"}}', "has no part-9.safetensors"),
        ("part-0.safetensors", "version https://git-lfs.github.com/spec/v1\n", "part-0.safetensors.*git lfs pull"),
        ("config.json", "", "config.json is not valid JSON"),
        ("generation_config.json", "{", "generation_config.json is not valid JSON"),
    ],
)
def test_load_model_names_the_file_that_is_wrong(tmp_path, name, content, message):
    save(build("llama"), tmp_path, shards=2)
    (tmp_path / name).write_text(content)
    with pytest.raises((ValueError, FileNotFoundError), match=message):
        mx.load_model(tmp_path)


def test_json_from_a_windows_editor_loads_as_the_same_model(tmp_path):
    save(model := build("llama"), tmp_path, shards=2)
    transformers.GenerationConfig(max_new_tokens=3).save_pretrained(tmp_path)
    for path in tmp_path.glob("*.json"):
        path.write_text(json.dumps(json.loads(path.read_text()), indent=2), "utf-8-sig", newline="\r\n")
    loaded = mx.load_model(tmp_path)
    assert torch.equal(loaded(TOKENS).logits, model(TOKENS).logits)
    assert loaded.generation_config.max_new_tokens == 3


def test_a_pattern_that_matches_nothing_is_named(caplog):
    model = build("llama")
    left = mx.quantize_model(model, ignore=["dwon_proj", "self_attn", "layers.0.*", "lm_head"])
    assert "ignore='dwon_proj', 'self_attn' matches no layer" in caplog.text
    assert len(left) == 8


@pytest.mark.parametrize("how", ["quantized", "loaded", "copied", "in part", "by hand"])
def test_save_pretrained_refuses_and_spoils_no_checkpoint(tmp_path, how):
    save(model := build("llama"), tmp_path)
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    whole = {
        "quantized": lambda: model,
        "loaded": lambda: mx.load_model(tmp_path),
        "copied": lambda: copy.deepcopy(model),
    }
    model, target = (whole[how](), tmp_path) if how in whole else (build("llama"), tmp_path / "new")
    if how == "in part":
        mx.quantize_model(model.model.layers[1])
    if how == "by hand":
        model.set_submodule(UP, mx.MXLinear.from_linear(model.get_submodule(UP)))
    with pytest.raises(RuntimeError, match="save_model"):
        model.save_pretrained(target)
    assert {path: path.read_bytes() for path in before} == before
    assert set(tmp_path.rglob("*.safetensors")) <= before.keys()


@pytest.mark.parametrize(
    ("model_type", "arch", "weights"),
    [("llama", "cpu", "mxfp8"), ("gpt_oss", "sm_90", "mxfp4"), ("gpt_oss", "cpu", "nvfp4")],
)
@torch.no_grad()
def test_accelerate_offloads_mx_layers_and_brings_them_back(tmp_path, simulate, model_type, arch, weights):
    import accelerate
    from accelerate.hooks import remove_hook_from_module

    simulate(arch)
    mx.quantize_model(model := build(model_type), weights, experts=True)
    layer, logits, state = model.model.layers[1], model(TOKENS).logits, copy.deepcopy(model.state_dict())
    layouts = [each.layout for each in layer.modules() if hasattr(each, "layout")]
    places = dict.fromkeys(("model.embed_tokens", "model.layers.0", "model.norm", "model.rotary_emb", "lm_head"), "cpu")
    accelerate.dispatch_model(model, places | {"model.layers.1": "disk"}, offload_dir=tmp_path, offload_buffers=True)
    assert row_error(model(TOKENS).logits, logits) < 0.02
    assert all(each.is_meta for each in (*layer.parameters(), *layer.buffers()))
    assert not any(getattr(each, "_residue", None) for each in layer.modules())
    with pytest.raises(ValueError, match="offloaded"):
        mx.save_model(model, tmp_path / "new")
    remove_hook_from_module(model, recurse=True)
    assert [each.layout for each in layer.modules() if hasattr(each, "layout")] == layouts
    assert list(model.state_dict()) == list(state)
    assert_same_bytes(model.state_dict().values(), state.values())
    assert torch.equal(model(TOKENS).logits, logits)


def test_a_layer_that_accelerate_moves_is_prepared_for_its_new_device(simulate, monkeypatch):
    from accelerate.hooks import AlignDevicesHook, add_hook_to_module

    simulate("cpu")
    monkeypatch.setattr(machine, "device_arch", lambda device: "sm_90" if device.type == "meta" else "cpu")
    layer = add_hook_to_module(mx.MXLinear.from_linear(nn.Linear(32, 8)), AlignDevicesHook("meta"))
    assert layer.layout == FOLDED
