"""`mx-fusion warmup` builds, with no GPU, what a later start would."""

import json
import os
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
import transformers
from functorch.compile import make_boxed_func
from torch._inductor.runtime.compile_tasks import _set_triton_ptxas_path
from torch.utils._python_dispatch import TorchDispatchMode

import mx_kernels as mx
from fusion_passes.catalog import expert_layers, projections
from fusion_passes.cli import main
from mx_kernels.backends import Fused, cpu
from mx_kernels.backends.hopper import cutedsl, cutlass
from mx_kernels.backends.hopper.cutlass import library
from mx_kernels.backends.triton import expand, gemm, launch, producers
from mx_kernels.build import jit, machine
from mx_kernels.ops import moe
from mx_kernels.ops.experts import prepare_in_layout
from mx_kernels.plan import dispatch, options
from mx_kernels.spec import formats
from mx_kernels.spec.experts import SILU
from mx_kernels.tools import warmup
from tests.passes.helpers import Captured

CONFIG = {
    "hidden_size": 128,
    "intermediate_size": 384,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "num_hidden_layers": 1,
    "vocab_size": 8,
}


class AsOnAGpu(TorchDispatchMode):
    """Sends each producer down its GPU path as well."""

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator.namespace == "mx_kernels" and "quant" in operator.__name__:
            with mock.patch.object(torch.Tensor, "is_cuda", True):
                operator.body(*args)
        return operator(*args, **kwargs or {})


class Watched(Captured):
    def keep(self, module):
        def run(*inputs):
            with AsOnAGpu():
                return module(*inputs)

        return make_boxed_func(run)


@pytest.fixture
def built(monkeypatch):
    """Receives each kernel in place of the compilers."""
    kernels = []
    monkeypatch.setattr(warmup.Kernels, "_build_one", lambda self, kernel: kernels.append(kernel))
    return kernels


@pytest.mark.parametrize(
    ("family", "arch", "weights", "activations", "dtype"),
    [
        ("llama", "sm_90", "mxfp4", "mxfp8", "bfloat16"),
        ("gemma", "sm_90", "mxfp4", "mxfp4", "float16"),
        ("qwen3", "sm_89", "mxfp8", "mxfp8", "bfloat16"),
        ("llama", "sm_89", "nvfp4", "mxfp8", "bfloat16"),
    ],
)
def test_a_start_needs_nothing_more(built, monkeypatch, tmp_path, family, arch, weights, activations, dtype):
    (tmp_path / "config.json").write_text(json.dumps(CONFIG | {"model_type": family, "dtype": dtype}))
    flags = ["--weights", weights, "--activations", activations]
    assert main(["warmup", str(tmp_path), "--unmerged", "--arch", arch, *flags]) == 0
    asked, backend_of = set(), dispatch.load_backend

    def prepare(module, problem, *rest):
        backend = backend_of(module)
        backend.prepare(problem, *rest) if module == "triton" else asked.update(backend.builds(problem))
        return cpu.prepare(problem, *rest)

    def stand_in(module):
        return mock.Mock(prepare=lambda *x: prepare(module, *x), fuses=getattr(backend_of(module), "fuses", None))

    monkeypatch.setattr(dispatch, "load_backend", stand_in)
    monkeypatch.setattr(machine, "device_arch", lambda device: arch)
    monkeypatch.setattr(launch, "load", lambda variant, device: asked.add(variant) or (lambda *arguments: None))
    monkeypatch.setattr(producers, "_plan", producers._plan.__wrapped__)
    model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.from_pretrained(tmp_path)).eval()
    tokens = torch.zeros(1, 5, dtype=torch.long)
    torch._dynamo.reset()
    with torch.no_grad():
        with AsOnAGpu():
            mx.quantize_model(model, weights, activations)
            model(tokens)
        Watched(model)(tokens, use_cache=False)
    names = {each.kernel.__name__ for each in asked if isinstance(each, launch.Variant)}
    assert names >= {"mx_quantize", "mx_act_mul_and_quant", "mx_rms_norm_and_quant"}
    assert ("mx_gemm" in names) != any(isinstance(each, jit.Build) for each in asked)
    assert asked <= set(built) and len(built) == len(set(built))


@pytest.mark.parametrize("disable", ["", "epilogue"])
def test_it_builds_the_gemms_that_take_on_a_step(built, monkeypatch, tmp_path, disable):
    monkeypatch.setenv("MX_FUSION_DISABLE", disable)
    (tmp_path / "config.json").write_text(json.dumps(CONFIG | {"model_type": "llama"}))
    assert main(["warmup", str(tmp_path), "--arch", "sm_90", "--weights", "mxfp4"]) == 0
    gate_up = Fused("sm_90", "mxfp4", "mxfp8", 768, 128, formats.FOLDED, gating=SILU)
    down = Fused("sm_90", "mxfp4", "mxfp8", 128, 384, formats.FOLDED, rounding="rceil")
    fused = {*cutlass.builds(gate_up), *cutedsl.builds(gate_up), *cutedsl.builds(down)}
    assert fused & set(built) == (set() if disable else fused)


def test_nvfp4_on_hopper_needs_the_expansion_too(built):
    assert main(["warmup", "--shape", "128x128", "--arch", "sm_90", "--weights", "nvfp4"]) == 0
    assert set(expand.variants("nvfp4")) <= set(built)


EXPERTS = {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
GPT_OSS = {"model_type": "gpt_oss", "num_local_experts": 6, "num_experts_per_tok": 2, "intermediate_size": 160}
SITU = {"model_type": "unknown", "hidden_act": "situ", "activation_situ_beta": 4, "activation_situ_linear_beta": 25}
OAI = {"limit": 7.0, "alpha": 1.702, "beta": 1.0}


@pytest.mark.parametrize("layout", [formats.FOLDED, formats.MIXED])
@pytest.mark.parametrize(
    ("config", "flags", "count", "width", "ids", "call"),
    [
        (EXPERTS | {"model_type": "qwen3_moe"}, [], 6, 64, torch.int32, {}),
        (GPT_OSS, [], 6, 160, torch.int32, OAI),
        (GPT_OSS | {"intermediate_size": 2048}, [], 6, 2048, torch.int32, OAI),
        (GPT_OSS | {"intermediate_size": 2048, "disable": "epilogue"}, [], 6, 2048, torch.int32, OAI),
        (GPT_OSS, ["--tp", "2"], 6, 96, torch.int32, OAI),
        (GPT_OSS, ["--tp", "2", "--dp", "2"], 6, 64, torch.int64, OAI),
        (GPT_OSS, ["--dp", "2", "--expert-parallel"], 3, 160, torch.int64, OAI),
        (GPT_OSS | {"delivered": 1}, ["--dp", "2", "--expert-parallel"], 3, 160, torch.int64, OAI),
        (EXPERTS | SITU, ["--tp", "2"], 6, 32, torch.int32, {"activation": "situ"}),
        (EXPERTS | {"model_type": "unknown", "hidden_act": "relu2"}, [], 6, 64, torch.int32, {"activation": "relu2"}),
    ],
)
def test_experts_need_nothing_more(built, monkeypatch, tmp_path, config, flags, count, width, ids, call, layout):
    """A layer is called as vLLM would call it on one rank, with no token, which loads its kernels and launches none."""
    monkeypatch.setenv("MX_FUSION_DISABLE", config.get("disable", ""))
    (tmp_path / "config.json").write_text(
        json.dumps(CONFIG | config | {"quantization_config": {"quant_method": "mxfp4"}})
    )
    assert main(["warmup", str(tmp_path), "--arch", "sm_90", *flags]) == 0

    asked, gated = set(), call.get("activation") != "relu2"
    monkeypatch.setattr(machine, "device_arch", lambda device: "sm_90")
    monkeypatch.setattr(moe, "runs_kernels", lambda x: True)
    monkeypatch.setattr(launch, "load", lambda variant, device: asked.add(variant))
    monkeypatch.setattr(library, "load", lambda variants, *_: [asked.add(each.build()) for each in variants])
    monkeypatch.setattr(jit, "ensure", lambda builds, cache: [asked.add(each) for each in builds])
    monkeypatch.setattr("mx_kernels.backends.hopper.cutedsl.library.load", mock.Mock())
    monkeypatch.setattr("mx_kernels.backends.hopper.cutedsl.grouped.stream_getter", mock.Mock())
    monkeypatch.setattr(torch.cuda, "get_device_properties", mock.Mock())
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: "H100")
    matrices = torch.randn(count, (1 + gated) * width, 128), torch.randn(count, 128, width)
    biases = {"gate_up_bias": matrices[0][..., 0], "down_bias": matrices[1][..., 0]} if call is OAI else {}
    tensors = (tensor for each in matrices for tensor in mx.quantize(each, "mxfp4"))
    prepared = prepare_in_layout(layout, *tensors, "mxfp4", gated=gated, interleaved=call is OAI, **biases)
    slots = config.get("delivered", 2)  # DeepEP v2 may deliver a row for each pair of token and expert.
    routing = torch.zeros(0, slots, dtype=ids), torch.ones(0, slots)
    expert_map = torch.arange(6, dtype=torch.int32) if count == 3 else None
    mx.fused_experts(torch.ones(0, 128, dtype=torch.bfloat16), prepared, *routing, expert_map=expert_map, **call)
    assert any(isinstance(each, jit.Build) for each in asked) and len(asked) > 8 and asked <= set(built)
    assert not {each.kernel for each in built if isinstance(each, launch.Variant)} & {*producers._KERNELS.values()}


def test_strict_mode_has_no_use_for_the_kernels_of_weights_that_do_not_fold(built, monkeypatch):
    def has_triton_gemm():
        built.clear()
        assert main(["warmup", "--shape", "256x512", "--arch", "sm_90"]) == 0
        return any(getattr(each, "kernel", None) is gemm.gemm_kernels.mx_gemm for each in built)

    assert has_triton_gemm()
    monkeypatch.setenv("MX_FUSION_STRICT", "1")
    assert not has_triton_gemm()


@pytest.mark.parametrize(
    ("family", "layer", "downs"),
    [
        ("mixtral", (8, 2, 7168, False), {}),
        ("qwen3_moe", (128, 8, 384, False), {}),
        ("qwen2_moe", (60, 4, 704, False), {"shared down": 2816}),
        ("deepseek_v3", (256, 8, 1024, False), {"down": 9216, "shared down": 1024}),
        ("llama4_text", (16, 1, 4096, True), {"shared down": 4096}),
    ],
)
def test_each_familys_experts_on_two_ranks(family, layer, downs):
    config = transformers.AutoConfig.for_model(family)
    (found,) = expert_layers.layers(config, 2, False, "mxfp8", "sm_90", torch.bfloat16, options.resolve())
    assert (found.experts, found.top_k, found.intermediate, found.weight_on_input) == layer
    assert {name: k for name, (_, k) in projections.of_config(config, 2).items() if "down" in name} == downs


@pytest.mark.parametrize(
    ("family", "cause"),
    [
        ("gpt2", "has no intermediate_size"),
        ("mamba", "has no num_attention_heads"),
        ("gemma3n_text", "intermediate_size of a gemma3n_text model varies between layers"),
    ],
)
def test_a_model_whose_config_does_not_give_its_shapes(built, tmp_path, capsys, family, cause):
    transformers.AutoConfig.for_model(family).save_pretrained(tmp_path)
    assert main(["warmup", str(tmp_path), "--arch", "sm_90"]) == 1
    assert f"{cause}; give its shapes with --shape" in capsys.readouterr().err and not built


def test_experts_that_the_ranks_do_not_divide():
    config, rest = transformers.AutoConfig.for_model("qwen2_moe"), ("mxfp8", "sm_90", torch.bfloat16, options.resolve())
    found = expert_layers.layers(config, 8, True, *rest)
    assert [(each.experts, each.mapped, each.intermediate) for each in found] == [(7, 60, 1408), (8, 60, 1408)]
    with pytest.raises(ValueError, match="tp=8 does not split an expert's 1408 columns"):
        expert_layers.layers(config, 8, False, *rest)
    assert [each.intermediate for each in expert_layers.layers(config, 8, False, "nvfp4", *rest[1:])] == [192]


KEYS = """
import sys, triton
from mx_kernels.backends.triton import gemm_kernels, grouped_kernels, launch, moe_kernels, producer_kernels

names = vars(producer_kernels) | vars(gemm_kernels) | vars(moe_kernels) | vars(grouped_kernels)
kernels = [each for name, each in names.items() if name.startswith("mx_") and isinstance(each, triton.JITFunction)]
print(*sorted(launch.Variant(each, (), (), 1).kernel.cache_key for each in kernels[:: int(sys.argv[1])]))
"""


def test_cache_keys_do_not_depend_on_which_kernel_comes_first():
    forwards, backwards = (subprocess.check_output([sys.executable, "-c", KEYS, step]).split() for step in ("1", "-1"))
    assert forwards == backwards and len(forwards) > 8


def test_a_start_finds_the_kernels_wherever_inductor_has_pointed_triton(monkeypatch, tmp_path):
    monkeypatch.setenv("MX_FUSION_CACHE_DIR", str(tmp_path / "ours"))
    variants = producers.variants("quantize", torch.bfloat16, 4096, "mxfp8", "row_major")
    kernels = warmup.Kernels("sm_90", torch.bfloat16, options.resolve(), dict.fromkeys(variants))
    assert len(list(kernels.build(jobs=2))) == 2
    files = {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*.cubin")}
    with mock.patch.dict(os.environ, TRITON_CACHE_DIR=str(tmp_path / "vllm")):
        _set_triton_ptxas_path.__wrapped__()
        launch.get_ptxas_version.cache_clear()
        launch.get_ptxas_version(90)
        with launch.cached():
            found = {
                Path(launch.compile_variant(each, "sm_90").metadata_group["mx_quantize.cubin"]) for each in variants
            }
        assert os.environ["TRITON_CACHE_DIR"] == str(tmp_path / "vllm")
    assert len(found) == 2 and {path: path.stat().st_mtime_ns for path in found} == files

    for path in tmp_path.rglob("mx_quantize.json"):
        path.write_text("{")
    with pytest.raises(RuntimeError, match="delete that folder if it is damaged"):
        list(kernels.build(jobs=2))


@pytest.mark.full
def test_every_hopper_kernel_builds_and_a_second_run_writes_nothing(monkeypatch, tmp_path):
    monkeypatch.setenv("MX_FUSION_CACHE_DIR", str(tmp_path))
    states = []
    for _ in range(2):
        assert main(["warmup", "--shape", "256x512", "--weights", "mxfp8", "--arch", "sm_90"]) == 0
        states.append({path: path.stat().st_mtime_ns for path in tmp_path.rglob("*")})
    assert states[0] == states[1] and {path.suffix for path in states[0]} >= {".so", ".o", ".cubin"}


def test_it_shows_progress_and_names_what_a_vendor_builds(built, capsys):
    assert main(["warmup", "--shape", "256x512", "--arch", "SM100"]) == 0
    out, progress = capsys.readouterr()
    assert f"{len(built)} kernels" in out and f"{len(built)}/{len(built)}" in progress
    assert "FlashInfer builds its own GEMMs" in out
    assert {each.constants[3] for each in built} == {"swizzle_128x4", "row_major"}


def test_a_forced_backend_is_the_only_one_built(built, monkeypatch):
    monkeypatch.setenv("MX_FUSION_GEMM_BACKEND", "triton")
    assert main(["warmup", "--shape", "256x512", "--arch", "sm_90"]) == 0
    assert gemm.gemm_kernels.mx_gemm in {each.kernel for each in built}


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--shape", "64x64"], "--arch sm_90"),
        (["--shape", "64x64", "--arch", "cpu"], "no kernels to build"),
        (["--arch", "sm_90"], "name a model"),
        (["--shape", "64x48", "--arch", "sm_90"], "K=48"),
        (["--shape", "64x64", "--arch", "sm_90"], "nvcc was not found"),
    ],
)
def test_it_refuses_before_it_builds(built, monkeypatch, capsys, arguments, cause):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(machine, "nvcc", lambda: None)
    monkeypatch.setattr(machine, "missing", machine.missing.__wrapped__)
    assert main(["warmup", *arguments]) == 1
    assert cause in capsys.readouterr().err and not built


def test_a_cache_that_cannot_be_written_says_what_to_do(monkeypatch, tmp_path, capsys):
    (tmp_path / "file").touch()
    monkeypatch.setenv("MX_FUSION_CACHE_DIR", str(tmp_path / "file" / "cache"))
    assert main(["warmup", "--shape", "64x64", "--arch", "gfx950"]) == 1
    assert "point MX_FUSION_CACHE_DIR at a writable" in capsys.readouterr().err
