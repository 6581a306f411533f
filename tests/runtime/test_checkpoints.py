"""mx-fusion quantize and save_model, read back by load_model and by transformers."""

import functools
import json
import os
import re
import subprocess
import sys
from importlib import metadata

import pytest
import safetensors.torch
import torch
import transformers
from transformers import conversion_mapping
from transformers.core_model_loading import Concatenate, MergeModulelist, WeightConverter

import mx_kernels as mx
from fusion_passes.cli import main
from mx_kernels.models import files, output, stream
from tests.checkpoints import quantize_projections
from tests.runtime.data import assert_same_bytes, row_error
from tests.runtime.models import TOKENS, build, build_multimodal, oracle, rounded

UP = "model.layers.0.mlp.up_proj.weight"
HEAD, NORM = "lm_head.weight", "model.norm.weight"


def tensors_in(folder):
    return {
        key: each for path in folder.glob("*.safetensors") for key, each in safetensors.torch.load_file(path).items()
    }


def scheme_in(folder):
    return json.loads((folder / "config.json").read_text())["quantization_config"]


def assert_same_tensors(found, expected):
    assert sorted(found) == sorted(expected)
    assert_same_bytes([found[key] for key in expected], expected.values())


@pytest.fixture
def source(tmp_path):
    build("llama").save_pretrained(tmp_path / "in")
    return tmp_path / "in"


@pytest.fixture
def quantize(tmp_path):
    def run(model, *flags, status=0):
        if not isinstance(model, os.PathLike):
            model.save_pretrained(tmp_path / "in", max_shard_size="200KB")
        assert main(["quantize", str(tmp_path / "in"), str(tmp_path / "out"), *flags]) == status
        return tmp_path / "out"

    return run


@pytest.mark.parametrize(("model_type", "weights"), [("llama", "mxfp8"), ("llama", "mxfp4"), ("qwen2_moe", "mxfp4")])
def test_the_command_writes_what_an_independent_writer_does(quantize, tmp_path, monkeypatch, model_type, weights):
    monkeypatch.setattr(output, "SHARD_BYTES", 30_000)
    out = quantize(build(model_type), "--weights", weights, "--rounding", "rceil")
    assert_same_tensors(tensors_in(out), quantize_projections(tensors_in(tmp_path / "in"), weights, weights == "mxfp4"))
    index = json.loads((out / files.INDEX).read_text())
    assert set(index["weight_map"].values()) == {path.name for path in out.glob("*.safetensors")}
    assert index["metadata"]["total_size"] == sum(each.nbytes for each in tensors_in(out).values())
    assert max(path.stat().st_size for path in out.iterdir()) < 35_000
    routers = [f"model.layers.{i}.mlp.{each}" for i in (0, 1) for each in ("gate", "shared_expert_gate")]
    assert set(scheme_in(out)["ignore"]) == {"lm_head", *(routers if "moe" in model_type else ())}


@pytest.mark.parametrize(
    ("model_type", "weights", "only", "key"),
    [
        ("llama", "mxfp8", False, f"{UP}_scale"),
        ("mixtral", "mxfp8", False, "model.layers.1.block_sparse_moe.experts.3.w3.weight_scale"),
        ("qwen3_moe", "mxfp4", True, "model.layers.1.mlp.experts.3.up_proj.weight_packed"),
        ("granitemoe", "mxfp4", True, "model.layers.1.block_sparse_moe.experts.3.up_proj.weight_packed"),
        ("nemotron_h", "mxfp4", False, "backbone.layers.1.mixer.experts.3.up_proj.weight_packed"),
        ("gpt_oss", "mxfp4", True, "model.layers.1.mlp.experts.gate_up_proj_blocks"),
    ],
)
@torch.no_grad()
def test_both_writers_agree_and_load_as_the_model(quantize, tmp_path, simulate, model_type, weights, only, key):
    model = build(model_type, torch.float32, tie_word_embeddings=model_type not in ("mixtral", "nemotron_h"))
    expected = oracle(model, (".experts",) if only else (".experts", "_proj"), weights, "even")(TOKENS).logits
    out = quantize(model, "--weights", weights, *(["--only", "experts"] if only else []))
    assert key in tensors_in(out)
    loaded = mx.load_model(out, dtype=torch.float32)
    assert row_error(loaded(TOKENS).logits, expected) < 1e-4
    simulate("sm_90")
    mx.quantize_model(model, weights, rounding="even", experts=True, ignore=["self_attn.*"] if only else [])
    for name, each in (("loaded", loaded), ("folded", model)):
        mx.save_model(each, saved := tmp_path / name)
        assert_same_tensors(tensors_in(saved), tensors_in(out))
        ours, theirs = ({k: sorted(v) if k == "ignore" else v for k, v in scheme_in(x).items()} for x in (saved, out))
        assert ours == theirs
    simulate("cpu")
    assert torch.equal(mx.load_model(saved, dtype=torch.float32)(TOKENS).logits, loaded(TOKENS).logits)


@pytest.mark.parametrize(
    ("model_type", "weights"),
    [("llama", "mxfp8"), *((each, "mxfp4") for each in ("llama", "qwen3_moe", "gpt_oss", "granitemoe"))],
)
def test_plain_transformers_reads_the_same_weights(quantize, request, model_type, weights):
    model, is_gpt_oss = build(model_type), model_type == "gpt_oss"
    out = quantize(model, "--weights", weights, *(["--only", "experts"] if is_gpt_oss else []))
    if model_type == "granitemoe":  # As docs/checkpoints.md has it.
        own = conversion_mapping.get_checkpoint_conversion_mapping(model_type)
        register = functools.partial(conversion_mapping.register_checkpoint_conversion_mapping, overwrite=True)
        request.addfinalizer(lambda: register(model_type, own))
        halves, stack = ["experts.*.gate_proj.weight", "experts.*.up_proj.weight"], MergeModulelist(0)
        gate_up = WeightConverter(halves, "experts.gate_up_proj", [stack, Concatenate(1)])
        register(
            model_type, [*own, gate_up, WeightConverter("experts.*.down_proj.weight", "experts.down_proj", [stack])]
        )
    asked = (transformers.Mxfp4Config if is_gpt_oss else transformers.CompressedTensorsConfig)(dequantize=True)
    with torch.compiler.set_stance("force_eager"):
        loaded = transformers.AutoModelForCausalLM.from_pretrained(out, quantization_config=asked)
    for name, weight in model.named_parameters():
        if is_gpt_oss and name.endswith("_proj"):
            weight = rounded(weight.mT, weights, "even").mT
        elif not is_gpt_oss and "_proj" in name:
            weight = rounded(weight, weights, "even")
        assert torch.equal(loaded.get_parameter(name).double(), weight.double()), name


@pytest.mark.parametrize("model_type", ["gemma3", "qwen3_5", "qwen3_vl_moe"])
@torch.no_grad()
def test_a_vision_tower_is_left_alone_and_loads(quantize, tmp_path, model_type):
    out = quantize(model := build_multimodal(model_type))
    tower = "vision_tower" if model_type == "gemma3" else "visual"
    assert not [key for key in tensors_in(out) if tower in key and key.endswith("_scale")]
    assert rf"re:(.*\.)?{tower}\..*" in scheme_in(out)["ignore"]
    mx.quantize_model(model, rounding="even", ignore=f"{tower}.*", experts="moe" in model_type)
    assert_same_tensors(mx.load_model(out).state_dict(), model.state_dict())
    mx.save_model(model, tmp_path / "saved")
    assert_same_tensors(tensors_in(tmp_path / "saved"), tensors_in(out))
    config = json.loads((out / "config.json").read_text())
    config["text_config"]["quantization_config"] = config.pop("quantization_config")
    (out / "config.json").write_text(json.dumps(config))
    assert torch.equal(mx.load_model(out, rounding="even")(input_ids=TOKENS).logits, model(input_ids=TOKENS).logits)


def test_experts_and_linear_layers_may_differ_in_format(tmp_path):
    mx.quantize_model(model := build("qwen3_moe"), "mxfp8")
    mx.quantize_model(model, "mxfp4", experts=True)
    mx.save_model(model, tmp_path)
    groups = {each["targets"][0]: each["format"] for each in scheme_in(tmp_path)["config_groups"].values()}
    assert groups == {r"re:.*\.experts\..*": "mxfp4-pack-quantized", "Linear": "mxfp8-quantized"}
    assert_same_tensors(mx.load_model(tmp_path).state_dict(), model.state_dict())


def test_save_model_refuses_what_no_loader_would_read(tmp_path):
    plain, mixed, gpt_oss, changed = build("llama"), build("llama"), build("gpt_oss"), build("llama")
    mx.quantize_model(mixed, "mxfp4", ignore="k_proj")
    for model in (mixed, gpt_oss, changed):
        mx.quantize_model(model, experts=model is gpt_oss)
    changed.adapter = torch.nn.Linear(4, 4)
    for model, message in [
        (plain, "has no MX layers"),
        (mixed, r"joins .*k_proj, which is mxfp8, with a layer that is mxfp4"),
        (gpt_oss, "read only MXFP4 in every layer's experts"),
        (changed, "has adapter.weight"),
        (mixed.model.layers, "expected a transformers model"),
    ]:
        with pytest.raises((ValueError, TypeError), match=message):
            mx.save_model(model, tmp_path / "out")
    assert not list(tmp_path.iterdir())


def test_the_report_and_the_files_beside_the_weights(quantize, source, capsys):
    (source / "tokenizer.json").write_text("{}", "utf-8-sig")
    (source / "pytorch_model.bin").write_text("stale")
    out = quantize(source, "--weights", "MXFP4", "--ignore", "layers.1.*", "--ignore", "q_proj")
    assert {path.name for path in out.iterdir()} == {
        "config.json",
        "generation_config.json",
        "model.safetensors",
        "tokenizer.json",
    }
    assert (out / "tokenizer.json").read_text() == "{}"
    assert (out / "model.safetensors").stat().st_mode == (out / "config.json").stat().st_mode
    weights = {key: each.double() for key, each in tensors_in(source).items() if f"{key}_scale" in tensors_in(out)}
    error, key = max(((rounded(x.float(), "mxfp4", "even") - x).norm() / x.norm(), key) for key, x in weights.items())
    said = capsys.readouterr().out
    assert "4 layers are mxfp4" in said and f"L2):\n  {error:.2%}  {key.removesuffix('.weight')}\n" in said
    assert "k_proj and 1 more alone: vLLM joins it with q_proj" in said and "this model: pytorch_model.bin" in said


@pytest.mark.parametrize(
    ("edit", "flags", "message"),
    [
        (None, ["--ignore", "dwon_proj"], "ignore='dwon_proj' matches no layer"),
        (None, ["--only", "experts"], "has no experts to quantize"),
        (lambda tensors, config: tensors[UP][3].fill_(torch.inf), [], f"{UP} holds NaN or Inf"),
        (lambda tensors, config: tensors.update({UP: tensors[UP].to(torch.int8)}), [], f"{UP} has dtype torch.int8"),
        (lambda tensors, config: tensors[HEAD][3].fill_(torch.nan), [], f"{HEAD} holds NaN or Inf"),
        (lambda tensors, config: tensors[NORM].fill_(-torch.inf), [], f"{NORM} holds NaN or Inf"),
        (lambda tensors, config: tensors.update({HEAD: tensors[HEAD].to(torch.int8)}), [], f"{HEAD} has dtype"),
        (lambda tensors, config: tensors.update({NORM: torch.ones(8)}), [], rf"{NORM} has shape \[8\], but config"),
        (lambda tensors, config: config.update(vocab_size=90), [], r"has shape \[96, 64\], but config.json implies"),
        (lambda tensors, config: config.update(mlp_bias=True), [], "lacks model.layers.0.mlp.down_proj.bias"),
        (lambda tensors, config: tensors.pop(UP), [], f"lacks {UP}"),
        (lambda tensors, config: config.update(intermediate_size=64), [], "but config.json implies"),
        (lambda tensors, config: config.update(hidden_act="sillu"), [], "config.json does not describe.*sillu"),
        (lambda tensors, config: config.update(model_type="lama"), [], "model_type='lama'"),
        (lambda tensors, config: config.update(quantization_config={"quant_method": "awq"}), [], "quantized already"),
        (lambda tensors, config: config.update(quantization_config={"quant_method": "fp8"}), [], "holds none"),
    ],
)
def test_a_bad_source_is_named_and_leaves_nothing(quantize, source, capsys, edit, flags, message):
    if edit:
        edit(
            tensors := {key: x.clone() for key, x in tensors_in(source).items()},
            config := files.read_json(source / "config.json"),
        )
        safetensors.torch.save_file(tensors, source / "model.safetensors")
        files.write_json(source / "config.json", config)
    assert not quantize(source, *flags, status=1).exists()
    assert re.search(f"error: .*{message}", capsys.readouterr().err)


def test_a_missing_expert_is_named_by_the_writer_and_the_loader(quantize, tmp_path):
    out = quantize(build("qwen3_moe"))
    for folder in (tmp_path / "in", out):
        tensors = {key: x.clone() for key, x in tensors_in(folder).items() if "1.mlp.experts.2.up" not in key}
        (folder / files.INDEX).unlink(missing_ok=True)
        safetensors.torch.save_file(tensors, folder / "model.safetensors")
    with pytest.raises(ValueError, match=r"lacks some of the experts of model\.layers\.1\.mlp"):
        stream.quantize_checkpoint(tmp_path / "in", tmp_path / "new")
    with pytest.raises(ValueError, match=r"lacks an MX up_proj for expert 2 of model\.layers\.1\.mlp"):
        mx.load_model(out)


def test_nothing_is_overwritten(source, tmp_path):
    before = {path: path.read_bytes() for path in source.iterdir()}
    mx.quantize_model(model := build("llama"))
    for target in (source, source / "config.json"):
        with pytest.raises(FileExistsError, match="not an empty folder"):
            stream.quantize_checkpoint(source, target)
        with pytest.raises(FileExistsError, match="not an empty folder"):
            mx.save_model(model, target)
    assert {path: path.read_bytes() for path in source.iterdir()} == before
    with output.staged(tmp_path / "out") as stage:
        (stage / "first").touch()
        with pytest.raises(FileExistsError, match="another process is writing"):
            stream.quantize_checkpoint(source, tmp_path / "out")
    assert os.listdir(tmp_path / "out") == ["first"]


@pytest.mark.full
def test_a_killed_run_leaves_no_checkpoint_and_the_next_one_works(quantize, source, tmp_path):
    script = (
        "import os, pathlib, sys; from mx_kernels.models import output\n"
        "with output.staged(pathlib.Path(sys.argv[1])) as stage:\n"
        "    (stage / 'model-00001-of-00002.safetensors').touch(); os.kill(os.getpid(), 9)"
    )
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    assert subprocess.run([sys.executable, "-c", script, tmp_path / "out"], env=environment).returncode == -9
    assert os.listdir(tmp_path / "out") == [".incomplete"]
    assert sorted(os.listdir(quantize(source))) == sorted(os.listdir(source))


def test_version(capsys):
    with pytest.raises(SystemExit, match="0"):
        main(["--version"])
    assert capsys.readouterr().out == f"mx-fusion {metadata.version('mx-fusion-passes')}\n"


@pytest.mark.parametrize(
    ("command", "mistake", "named"),
    [
        (["explain"], {"hidden_act": "sillu"}, "sillu"),
        (["explain"], {"rope_parameters": {"rope_type": "yarn"}}, "factor"),
        (["warmup", "--arch", "sm_90"], {"hidden_size": "64"}, "hidden_size"),
        (["demo", "--model"], {}, "git lfs pull"),
    ],
)
def test_a_mistake_in_a_model_folder_is_a_message(source, capsys, command, mistake, named):
    files.write_json(source / "config.json", files.read_json(source / "config.json") | mistake)
    (source / "model.safetensors").write_text("version https://git-lfs.github.com/spec/v1\n")
    assert main([*command, str(source)]) == 1
    assert re.search(f"(?s)mx-fusion {command[0]}: error: .*{named}", capsys.readouterr().err)
    with pytest.raises(Exception, match=named):
        main(["--traceback", *command, str(source)])
