"""A written config agrees with its tensors, and load_model makes of the tensors what other loaders do."""

import contextlib
import re

import pytest
import torch
import transformers
from torch import nn

import mx_kernels as mx
from mx_kernels.models import files
from mx_kernels.models.stream import quantize_checkpoint
from tests.runtime import families
from tests.runtime.families import FAMILIES, outputs, tensors_in
from tests.runtime.models import build, build_multimodal, oracle
from tests.runtime.test_checkpoints import UP, assert_same_tensors, scheme_in
from tests.runtime.test_nvfp4_checkpoints import as_modelopt, write


def config_in(folder):
    return files.read_json(folder / files.CONFIG)


def saved(model, folder, weights="mxfp8", **more):
    mx.quantize_model(model, weights, **more)
    mx.save_model(model, folder)
    return folder


def ignored(folder):
    """Which quantized layers the ignore list matches."""
    layers = [key.removesuffix(".weight_scale") for key in tensors_in(folder) if key.endswith(".weight_scale")]
    patterns = [each[3:] if each.startswith("re:") else f"{re.escape(each)}$" for each in scheme_in(folder)["ignore"]]
    return [name for name in layers if any(re.match(each, name) for each in patterns)]


@pytest.mark.parametrize(
    "prefix", ["mtp.layers.0", "model.mtp.layers.1", "model.mtp_layers.0", "model.layers.2", "layers.0.x"]
)
def test_what_is_ignored_for_a_draft_layer_is_no_other_layer(tmp_path, prefix):
    build("qwen3_moe").save_pretrained(tmp_path / "plain")
    tensors = tensors_in(tmp_path / "plain")
    draft = {key.replace("model.layers.1", prefix): x for key, x in tensors.items() if ".layers.1." in key}
    write(tmp_path / "in", tensors | draft, config_in(tmp_path / "plain") | {"num_nextn_predict_layers": 1})
    outcome = quantize_checkpoint(tmp_path / "in", out := tmp_path / "out", "mxfp4")
    assert set(outcome.other_tensors) == (set(draft) if prefix == "layers.0.x" else set())
    mx.save_model(mx.load_model(out), again := tmp_path / "again")
    for folder in (out, again):
        assert not ignored(folder)
        assert_same_tensors({key: tensors_in(folder)[key] for key in draft}, draft)
        patterns = [each[3:] for each in scheme_in(folder)["ignore"] if each.startswith("re:")]
        assert all(any(re.match(each, key) for each in patterns) for key in draft)
        assert config_in(folder)["num_nextn_predict_layers"] == (prefix != "layers.0.x")


def test_no_pattern_matches_the_parts_that_vllm_sees_in_a_joined_layer(tmp_path):
    build("phi3").save_pretrained(tmp_path / "plain")
    more = {f"{each}.weight": torch.ones(8, 32) for each in ("model.up_proj", "merger.q_proj")}
    source = write(tmp_path / "in", tensors_in(tmp_path / "plain") | more, config_in(tmp_path / "plain"))
    quantize_checkpoint(source, tmp_path / "out", "mxfp4")
    assert set(scheme_in(tmp_path / "out")["ignore"]) == {
        *("lm_head", "model.up_proj", r"re:(.*\.)?merger\..*"),
        *(f"merger.{each}_proj" for each in "qkv"),
    }


def test_mxfp8_layers_are_listed_if_others_are_left(tmp_path):
    """vLLM would cast a plain weight to FP8 with no error, in a layer that it took for quantized."""
    (group,) = scheme_in(saved(build("phi3"), tmp_path, ignore=["layers.0.*", "mlp.*"]))["config_groups"].values()
    assert group["targets"] == [f"model.layers.1.self_attn.{each}_proj" for each in ("o", "qkv")]


def test_a_quantized_draft_layer_is_saved_again(tmp_path):
    folder = saved(build("qwen3_moe", num_hidden_layers=3), tmp_path / "three", "nvfp4", experts=True)
    config = config_in(folder) | {"num_hidden_layers": 2, "num_nextn_predict_layers": 1}
    mx.save_model(mx.load_model(write(tmp_path / "two", tensors_in(folder), config)), out := tmp_path / "out")
    assert_same_tensors(tensors_in(out), tensors_in(folder))
    assert not ignored(out) and config_in(out)["num_nextn_predict_layers"] == 1


def test_a_draft_layer_that_was_never_loaded_is_not_declared(tmp_path, caplog):
    assert config_in(saved(build("llama", num_nextn_predict_layers=1), tmp_path))["num_nextn_predict_layers"] == 0
    assert "declares a draft layer and holds none" in caplog.text


def test_mxfp4_declares_the_activations_that_load_model_gives_it(tmp_path, simulate):
    (group,) = scheme_in(saved(model := build("llama"), tmp_path, "mxfp4"))["config_groups"].values()
    assert [group["input_activations"][key] for key in ("num_bits", "group_size", "dynamic")] == [8, 32, True]
    with torch.compiler.set_stance("force_eager"):
        assert families.error(outputs(type(model).from_pretrained(tmp_path)), outputs(model)) < 0.02
    simulate("sm_100")
    chosen = (mx.load_model(tmp_path, activations=each) for each in (None, "mxfp4"))
    assert [each.model.layers[0].mlp.up_proj.activations for each in chosen] == ["mxfp8", "mxfp4"]


def tie_by_hand(model):
    model.lm_head.weight = model.model.embed_tokens.weight


def untie_by_hand(model):
    model.lm_head = nn.Linear(64, 96, bias=False, dtype=torch.bfloat16)


def share_an_mlp(model):
    model.model.layers[1].mlp = model.model.layers[0].mlp


@pytest.mark.parametrize(
    ("model_type", "tied", "change"),
    [
        ("llama", False, tie_by_hand),
        ("llama", True, untie_by_hand),
        ("llama", True, share_an_mlp),
        ("qwen3_moe", False, share_an_mlp),
    ],
)
def test_a_model_that_was_changed_by_hand_loads_as_it_was(tmp_path, model_type, tied, change):
    change(model := build(model_type, tie_word_embeddings=tied))
    saved(model, tmp_path, "mxfp4", experts=True)
    assert config_in(tmp_path)["tie_word_embeddings"] == (tied and change is share_an_mlp)
    assert torch.equal(outputs(mx.load_model(tmp_path)), outputs(model))


@pytest.mark.parametrize(
    ("make", "layer", "message"),
    [
        (lambda: families.build(FAMILIES["qwen3, classifier"]), "score", "since it is a head"),
        (lambda: build("qwen2_moe"), "model.layers.0.mlp.shared_expert_gate", "since it is a router"),
        (lambda: build_multimodal("qwen3_5"), "model.visual.blocks.0.attn.qkv", "outside the language model"),
        (lambda: build("llama"), "model.layers.0.self_attn.k_proj", "vLLM joins .*k_proj with .*v_proj"),
    ],
)
def test_mx_where_a_loader_would_not_take_it_is_refused(tmp_path, make, layer, message):
    model = make()
    model.set_submodule(layer, mx.MXLinear.from_linear(model.get_submodule(layer)))
    with pytest.raises(ValueError, match=message):
        mx.save_model(model, tmp_path / "out")
    assert not list(tmp_path.iterdir())


def test_a_model_at_odds_with_its_config_is_not_saved(tmp_path):
    narrow, extra, broken = (build("llama") for _ in range(3))
    narrow.model.layers[0].mlp.down_proj = nn.Linear(32, 64, bias=False)
    extra.model.layers[0].mlp.more = nn.Linear(32, 32, bias=False)
    broken.model.norm.weight.data[3] = torch.nan
    for model, message in [
        (narrow, "mlp.down_proj, and its config implies no layer of that name and shape"),
        (extra, "mlp.more, and its config implies no layer"),
        (broken, "model.norm.weight holds NaN or Inf"),
    ]:
        with pytest.raises(ValueError, match=message):
            saved(model, tmp_path / "out")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(("rows", "message"), [(None, None), (8, "has shape"), (0, "do not have the shapes")])
def test_tensors_that_transformers_joins_are_checked_as_it_joins_them(tmp_path, rows, message):
    hybrid = {"layer_types": ["linear_attention", "full_attention"]}
    build("olmo_hybrid", **hybrid).save_pretrained(tmp_path / "plain")
    tensors, key = tensors_in(tmp_path / "plain"), "model.layers.0.linear_attn.k_conv1d.weight"
    tensors[key] = tensors[key][0] if rows == 0 else tensors[key][:rows]
    source = write(tmp_path / "in", tensors, config_in(tmp_path / "plain"))
    with pytest.raises(ValueError, match=message) if message else contextlib.nullcontext():
        quantize_checkpoint(source, tmp_path / "out")
    assert (tmp_path / "out").exists() == (message is None)


def test_a_tower_is_saved_under_the_names_that_it_was_loaded_from(tmp_path):
    """transformers drops ``vision_model`` from them, and vLLM does not."""
    build_multimodal("gemma3").save_pretrained(tmp_path / "plain")
    published = {
        k.replace("vision_tower.", "vision_tower.vision_model."): x for k, x in tensors_in(tmp_path / "plain").items()
    }
    source = write(tmp_path / "in", published, config_in(tmp_path / "plain"))
    quantize_checkpoint(source, out := tmp_path / "out", rounding="rceil")
    for name, model in (
        ("loaded", mx.load_model(out)),
        ("theirs", transformers.AutoModelForImageTextToText.from_pretrained(source)),
    ):
        assert_same_tensors(tensors_in(saved(model, tmp_path / name)), tensors_in(out))


def test_rwkv_runs_and_is_saved_as_it_was_before_it_ran(tmp_path):
    model = build("rwkv", torch.float32, rescale_every=1)
    model.save_pretrained(tmp_path / "in")
    expected = outputs(oracle(model, ("attention.key", "attention.value", "receptance", "forward.key"), "mxfp8"))
    assert mx.quantize_model(model)["rwkv.blocks.1.attention.output"] == "the model rescales its weight in place"
    assert families.error(outputs(model), expected) < 1e-4
    mx.save_model(model, tmp_path / "saved")
    quantize_checkpoint(tmp_path / "in", tmp_path / "out", rounding="rceil")
    assert_same_tensors(tensors_in(tmp_path / "saved"), tensors_in(tmp_path / "out"))
    assert torch.equal(outputs(mx.load_model(tmp_path / "out", dtype=torch.float32)), outputs(model))


def stacked(tensors, fuse):
    """As compressed-tensors' MoEExpertPacker has them."""
    result = {key: each for key, each in tensors.items() if not re.search(r"experts\.\d", key)}
    for key in (key for key in tensors if ".experts.0." in key):
        result[key.replace("experts.0.", "experts.")] = torch.stack(
            [tensors[key.replace("experts.0.", f"experts.{expert}.")] for expert in range(4)]
        )
    for key in [key for key in result if fuse and "experts.gate_proj" in key]:
        halves = result.pop(key), result.pop(key.replace("gate_proj", "up_proj"))
        result[key.replace("gate_proj", "gate_up_proj")] = torch.cat(halves, 1)
    return result


@pytest.mark.parametrize(
    ("model_type", "weights", "fuse"),
    [
        ("qwen3_moe", "mxfp4", True),
        ("qwen3_moe", "nvfp4", True),
        ("granitemoe", "mxfp8", True),
        ("mixtral", "nvfp4", False),
        ("nemotron_h", "mxfp4", False),
    ],
)
def test_stacked_experts_load(tmp_path, model_type, weights, fuse):
    """Those of the first layer are stacked too, and not quantized, where the family has several layers of them."""
    ignore = [] if model_type == "nemotron_h" else ["layers.0.*"]
    folder = saved(model := build(model_type), tmp_path / "each", weights, experts=True, ignore=ignore)
    tensors = stacked(tensors_in(folder), fuse)
    assert_same_tensors(
        mx.load_model(write(tmp_path / "all", tensors, config_in(folder))).state_dict(), model.state_dict()
    )
    key = next(key for key in tensors if "experts." in key and key.endswith("weight_scale") and tensors[key].dim() == 3)
    with pytest.raises(ValueError, match=r"experts\.3\.|expert 3"):
        mx.load_model(write(tmp_path / "short", tensors | {key: tensors[key][:3]}, config_in(folder)))


@pytest.mark.parametrize("dialect", ["modelopt", "compressed-tensors"])
def test_a_dead_expert_adds_nothing(tmp_path, dialect):
    """Its largest value is zero, and so its scales are 0, 1 / 0 or 0 / 0."""
    model = build("qwen3_moe")
    for each in model.model.layers[1].mlp.experts.parameters():
        each.data[2] = 0
    tensors, config = tensors_in(folder := saved(model, tmp_path / "saved", "nvfp4", experts=True)), config_in(folder)
    for key in (key for key in tensors if "1.mlp.experts.2." in key and key.endswith("scale")):
        tensors[key] = torch.full_like(tensors[key], torch.inf if "global" in key else torch.nan)
    if dialect == "modelopt":
        tensors, config["quantization_config"] = as_modelopt(tensors), {"quant_method": dialect, "quant_algo": "NVFP4"}
    assert torch.equal(outputs(mx.load_model(write(tmp_path / "dead", tensors, config))), outputs(model))


def test_experts_that_the_kernels_lack_are_dequantized_unless_strict(tmp_path, caplog):
    (model := build("mixtral", torch.float32, hidden_act="relu")).save_pretrained(tmp_path / "in")
    quantize_checkpoint(tmp_path / "in", out := tmp_path / "out", "mxfp4", only_experts=True)
    loaded = mx.load_model(out, dtype=torch.float32)
    assert "dequantizes the experts of model.layers.0.mlp.experts: its gate" in caplog.text
    for name, weight in model.named_parameters():
        expected = mx.dequantize(*mx.quantize(weight, "mxfp4", "even"), "mxfp4") if "experts" in name else weight
        assert torch.equal(loaded.get_parameter(name), expected.float())
    with pytest.raises(RuntimeError, match="strict mode"):
        mx.load_model(out, strict=True)


def test_a_layer_with_two_weights_is_refused(tmp_path):
    tensors = tensors_in(folder := saved(build("llama"), tmp_path / "saved"))
    tensors |= {key.removeprefix("model."): each for key, each in tensors.items() if key.startswith(UP)}
    with pytest.raises(ValueError, match=r"two weights for model\.layers\.0\.mlp\.up_proj"):
        mx.load_model(write(tmp_path / "twice", tensors, config_in(folder)))


def test_global_scales_that_vllm_would_merge_are_named(tmp_path, caplog):
    model = build("llama")
    for name in ("gate_proj", "up_proj"):
        (layer := model.model.layers[0].mlp.get_submodule(name)).weight.data *= len(name)
        model.model.layers[0].mlp.set_submodule(name, mx.MXLinear.from_linear(layer, "nvfp4"))
    mx.save_model(model, tmp_path)
    assert re.search("stock vLLM keeps one global scale .*gate_proj.weight and .*up_proj.weight", caplog.text)
