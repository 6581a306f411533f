import json
import os
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
import tokenizers
import torch
import transformers

import mx_kernels as mx
from fusion_passes.cli import demo, doctor, generation, main
from mx_kernels.backends import cpu
from mx_kernels.build import machine

CONFIG = {
    "model_type": "llama",
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "num_hidden_layers": 2,
    "vocab_size": 26,
    "bos_token_id": None,
    "eos_token_id": None,
}


@pytest.fixture
def run(capsys):
    def run(*argv, status=0):
        torch._dynamo.reset()
        assert main(list(map(str, argv))) == status, capsys.readouterr()
        captured = capsys.readouterr()
        return " ".join((captured.out + captured.err).split())

    return run


@pytest.fixture
def config(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(CONFIG))
    return tmp_path / "config.json"


def test_demo(run, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(demo, "_INTERMEDIATE", 128)
    before, after = run("demo", "--weights", " MXFP4", "--profile").split("After:")
    assert "the PyTorch reference computes" in before and "aten.exp" in before and "aten.exp" not in after
    assert "32 reference cutedsl" in after and "33 reference cutlass" in after
    assert "mx_kernels::act_mul_and_quant" in after and "mx_kernels::quantize" not in after


def test_generation_with_the_fixed_cache_matches_transformers(config):
    model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.from_pretrained(config)).eval()
    prompt = [3, 1, 4, 1, 5]
    with torch.no_grad():
        expected = model.generate(torch.tensor([prompt]), max_new_tokens=8, do_sample=False)[0, 5:].tolist()
        assert list(generation.generate(generation.Decoder(model, 16), prompt, 8, [], model.device)) == expected
        assert list(generation.generate(generation.Decoder(model, 16), prompt, 8, expected, model.device)) == []


@pytest.mark.full
def test_demo_compiles_a_hugging_face_model_once(run, config):
    model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.from_pretrained(config))
    letters = tokenizers.Tokenizer(tokenizers.models.BPE({chr(97 + index): index for index in range(26)}, []))
    model.save_pretrained(config.parent)
    transformers.PreTrainedTokenizerFast(tokenizer_object=letters).save_pretrained(config.parent)
    with torch._dynamo.config.patch(error_on_recompile=True):
        text = run("demo", "--model", config.parent, "--prompt", "hello", "--max-new-tokens", 3, "--profile")
    assert "Fused 2 of 2 MLP sites and 4 of 4 norm sites" in text and "of a decode step" in text


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (["--arch", "SM90"], "N=128 K=256: cutedsl for M <= "),
        (["--arch", "sm_100"], "N=128 K=256: cutedsl for M <= 32, cutlass above"),
        (["--arch", "gfx950", "--weights", "mxfp4"], "silu*mul -> mxfp4 model.layers.*.mlp"),
        (["--arch", "sm_90", "--weights", "nvfp4"], "silu*mul -> mxfp8 model.layers.*.mlp"),
        (["--arch", "sm_80"], "14 GEMMs on triton at every M"),
    ],
)
def test_explain_needs_only_a_config(run, config, arguments, expected):
    text = run("explain", config, *arguments)
    assert expected in text and "modeling_llama.py:" in text and "lm_head: it is the output head" in text
    assert "fused 2 activation and 4 norm sites, skipped 0" in text


def test_explain_gives_the_reason_for_a_skip_and_obeys_the_settings(run, config, monkeypatch):
    config.write_text(json.dumps(CONFIG | {"hidden_act": "relu", "hidden_size": 8192, "intermediate_size": 1 << 17}))
    monkeypatch.setenv("MX_FUSION_GEMM_BACKEND", "cutlass")
    text = run("explain", config.parent, "--layers", 1, "--arch", "sm_90")
    assert "Skipped: 1 x" in text and "it comes from relu, mul" in text and "7 GEMMs on cutlass at every M" in text


def test_errors_are_one_line(run, tmp_path, monkeypatch):
    assert "error: /no/such/folder does not exist" in run("explain", "/no/such/folder", status=1)
    assert "has no config.json" in run("demo", "--model", tmp_path, status=1)
    monkeypatch.setenv("MX_FUSION_LOW_M_MAX", "many")
    assert "MX_FUSION_LOW_M_MAX='many'" in run("doctor", status=1)


@pytest.mark.parametrize("argv", [[], ["explain", "x", "--arch", "hopper"], ["demo", "--max-new-tokens", "0"]])
def test_bad_arguments(argv):
    with pytest.raises(SystemExit, match="2"):
        main(argv)


@pytest.mark.parametrize("arch", ["sm_90", "sm_100", "sm_120", "gfx950"])
def test_doctor_checks_each_usable_backend(run, simulate, arch, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    calls = simulate(arch)
    assert "FAILED" not in (text := run("doctor")) and "triton GEMM, fp8_block x mxfp8 ok" in text
    chosen = {mx.select_backend(arch, weights, m, 384, 512) for weights in ("mxfp8", "mxfp4") for m in (1, 4096)}
    assert {name for name, _ in calls} == chosen | {"triton"}


@pytest.mark.parametrize(
    ("version", "verdict"), [("0.36.1", "supported"), ("0.34.0", "not supported; the plugin needs 0.35 or 0.36")]
)
def test_doctor_says_whether_vllm_is_supported(run, monkeypatch, version, verdict):
    monkeypatch.setattr(doctor, "_version", lambda package: version)
    assert f"vllm {version} ({verdict})" in run("doctor", "--no-check")


def test_doctor_reports_a_missing_backend_and_a_wrong_one(run, simulate, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    simulate("sm_90")
    monkeypatch.setattr(machine, "missing", lambda module: "install nvcc" if module == "hopper.cutlass" else None)
    monkeypatch.setattr(cpu, "_launch", lambda *given: given[-1].out.zero_())
    text = run("doctor", status=1)
    assert "cutlass install nvcc" in text and "cutlass GEMM" not in text and "FAILED: error 1.0e+00" in text


@pytest.mark.parametrize("script", ["compile_mlp.py", "operators.py"])
def test_examples(script, capsys):
    torch._dynamo.reset()
    runpy.run_path(str(Path(__file__).parents[2] / "examples" / script))
    assert float(capsys.readouterr().out.split()[-1]) < 0.1


def test_a_reader_that_stops_early_is_no_error_message(config):
    reading, writing = os.pipe()
    os.close(reading)
    command = [sys.executable, "-m", "fusion_passes.cli", "explain", config, "--arch", "sm_90"]
    with os.fdopen(writing) as closed:
        ended = subprocess.run(command, stdout=closed, stderr=subprocess.PIPE, text=True)
    assert ended.returncode == 141 and "pipe" not in ended.stderr.lower()
