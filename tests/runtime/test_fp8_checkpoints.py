"""``load_model``, ``save_model`` and ``mx-fusion quantize`` on FP8 checkpoints, with partial blocks throughout."""

import copy
import re

import pytest
import torch
import transformers

import mx_kernels as mx
from fusion_passes.cli import main
from mx_kernels.models.experts import MXExperts
from tests.matrix import matrix
from tests.runtime.data import assert_same_bytes, row_error
from tests.runtime.fp8_dialects import opened, oracle, quantized, save, write
from tests.runtime.models import TOKENS, build, build_multimodal

SIZES = {"hidden_size": 160, "intermediate_size": 192, "num_hidden_layers": 1}
Q = "model.layers.0.self_attn.q_proj.weight"
BY_COLUMN = {"dtype": "fp8_e4m3", "qscheme": "per_channel", "ch_axis": 1}


def built(model_type, **more):
    experts = {"moe_intermediate_size": 160} if model_type in ("qwen3_moe", "nemotron_h") else {}
    return build(model_type, torch.float32, **SIZES | experts | more)


def loaded(folder, **options):
    return mx.load_model(folder, dtype=torch.float32, **options)


def assert_computes(model, twin, **more):
    """Rounding an input to MXFP8 now and then magnifies a difference in float32's last bit."""
    assert row_error(model(TOKENS).logits, oracle(twin, **more)(TOKENS).logits) < 2e-3


def assert_holds(folder, held):
    tensors, config = opened(folder)
    for key, (payload, scales) in held.items():
        assert_same_bytes([tensors[key], tensors[f"{key}_scale"].view(scales.shape)], [payload, scales])
    return config["quantization_config"]


def spoiled(folder, change):
    change(*(content := opened(folder / "fp8")))
    save(folder / "changed", *content)
    return folder / "changed"


@matrix(
    dialect=["fp8", "compressed-tensors", "modelopt", "quark"],
    how=["tensor", "channel", "block"],
    model_type=["llama", "qwen3_moe", "mixtral"],
)
def test_each_dialect_loads_and_is_saved_with_its_bytes_and_scales(tmp_path, dialect, how, model_type):
    dialect = "fbgemm_fp8" if (dialect, how) == ("fp8", "channel") else dialect
    held = write(built(model_type), tmp_path, dialect, how)
    assert_computes(model := loaded(tmp_path / "fp8", strict=True), tmp_path / "twin")
    mx.save_model(model, tmp_path / "saved")
    (group,) = assert_holds(tmp_path / "saved", held)["config_groups"].values()
    assert (group["weights"]["strategy"], group["input_activations"]["dynamic"]) == (how, True)
    assert torch.equal(loaded(tmp_path / "saved")(TOKENS).logits, model(TOKENS).logits)


@matrix(how=["tensor", "channel", "block"], form=["granitemoe", "compressed-tensors", "transposed"])
def test_stacked_experts(tmp_path, how, form):
    """Qwen3-VL's checkpoints have each stack as [E, K, N], and compressed-tensors' as the weight of a layer."""
    if form == "granitemoe":
        write(built(form, intermediate_size=128), tmp_path, "fp8" if how != "channel" else "quark", how)
    else:
        model = build_multimodal("qwen3_vl_moe", moe_intermediate_size=128).float()
        write(model, tmp_path, "compressed-tensors", how, chosen="")
        (tensors, config), (twin, plain) = opened(tmp_path / "fp8"), opened(tmp_path / "twin")
        for name, stack in model.named_parameters():
            if ".experts." in name:
                payload, scales, values = quantized(stack.detach(), how)
                del tensors[name]
                key, parts = (
                    (name, (payload.mT, scales.mT)) if form == "transposed" else (f"{name}.weight", (payload, scales))
                )
                tensors[key], tensors[f"{key}_scale_inv" if form == "transposed" else f"{key}_scale"] = parts
                twin[name] = values
        save(tmp_path / "fp8", tensors, config)
        save(tmp_path / "twin", twin, plain)
    rounded = ("_proj", ".experts") if form == "granitemoe" else (".experts",)
    assert_computes(model := loaded(tmp_path / "fp8", strict=True), tmp_path / "twin", rounded=rounded)
    mx.save_model(model, tmp_path / "saved")
    assert_same_bytes(loaded(tmp_path / "saved").state_dict().values(), model.state_dict().values())
    for source in ("fp8", "twin"):
        assert main(["quantize", str(tmp_path / source), str(tmp_path / f"mx-{source}")]) == 0
    ours, expected = (opened(tmp_path / f"mx-{source}")[0] for source in ("fp8", "twin"))
    assert_same_bytes(map(ours.get, expected), expected.values())


def test_deepseek_v4s_spelling_with_powers_of_two_and_4_bit_experts(tmp_path):
    write(built("qwen3_moe"), tmp_path, "fp8", "block", chosen=".*attn.*_proj.weight", powers=True)
    (tensors, config), (twin, plain) = opened(tmp_path / "fp8"), opened(tmp_path / "twin")
    for key in [each for each in tensors if each.endswith("_scale_inv")]:
        tensors[key.replace("weight_scale_inv", "scale")] = tensors.pop(key).to(torch.float8_e8m0fnu)
    for key in [each for each in tensors if ".experts." in each]:
        codes = torch.randint(0, 16, twin[key].shape)
        sizes = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
        twin[key] = sizes[codes % 8] * (1 - 2 * (codes // 8)) * 2.0**-6
        tensors[key] = (codes[:, ::2] + 16 * codes[:, 1::2]).to(torch.uint8).view(torch.int8)
        tensors[key.replace("weight", "scale")] = torch.full((160, 5), 2.0**-6).to(torch.float8_e8m0fnu)
    save(tmp_path / "fp8", tensors, config)
    save(tmp_path / "twin", twin, plain)
    assert_computes(model := loaded(tmp_path / "fp8"), tmp_path / "twin")
    layer = model.model.layers[0]
    assert (layer.self_attn.q_proj.format, layer.mlp.experts.mx.format) == ("mxfp8", "mxfp4")
    assert main(["quantize", str(tmp_path / "fp8"), str(tmp_path / "out")]) == 1


def test_modelopts_mixture_of_fp8_and_nvfp4(tmp_path):
    held = write(built("llama"), tmp_path, "modelopt", "tensor", chosen=".*attn.*_proj.weight")
    (tensors, config), (twin, plain) = opened(tmp_path / "fp8"), opened(tmp_path / "twin")
    layers = {key.removesuffix(".weight"): {"quant_algo": "FP8"} for key in held}
    for key in [each for each in tensors if ".mlp." in each]:
        n, k = twin[key].shape
        codes, scales = torch.randint(0, 4, (n, k)), torch.randint(1, 8, (n, k // 16)).float()
        tensors[key] = (codes[:, ::2] + 16 * codes[:, 1::2]).to(torch.uint8)
        tensors[f"{key}_scale"], tensors[f"{key}_scale_2"] = scales.to(torch.float8_e4m3fn), torch.tensor(2.0**-9)
        twin[key] = codes / 2 * scales.repeat_interleave(16, 1) * 2.0**-9
        layers[key.removesuffix(".weight")] = {"quant_algo": "NVFP4"}
    config["quantization_config"] |= {"quant_algo": "MIXED_PRECISION", "quantized_layers": layers}
    save(tmp_path / "fp8", tensors, config)
    save(tmp_path / "twin", twin, plain)
    assert_computes(model := loaded(tmp_path / "fp8"), tmp_path / "twin")
    mx.save_model(model, tmp_path / "saved")
    groups = {
        each["format"]: each["targets"] for each in assert_holds(tmp_path / "saved", held)["config_groups"].values()
    }
    assert all(".mlp." in each for each in groups["nvfp4-pack-quantized"])
    assert "model.layers.0.self_attn.qkv_proj" in groups["float-quantized"]
    assert torch.equal(loaded(tmp_path / "saved")(TOKENS).logits, model(TOKENS).logits)


@pytest.mark.parametrize("how", ["tensor", "channel", "block"])
def test_transformers_reads_a_saved_dense_model(tmp_path, how):
    write(built("llama", hidden_size=128, intermediate_size=256, head_dim=128), tmp_path, "quark", how)
    mx.save_model(loaded(tmp_path / "fp8"), tmp_path / "saved")
    plain = transformers.CompressedTensorsConfig(dequantize=True)
    theirs = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "saved", quantization_config=plain)
    for key, values in opened(tmp_path / "twin")[0].items():
        torch.testing.assert_close(theirs.get_parameter(key), values, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda x: None, f"lacks {Q}_scale_inv"),
        (lambda x: x[:, :1], rf"{Q}_scale_inv has shape \[1, 1\]; expected \[1, 2\] for fp8 in blocks of 128 x 128"),
        (lambda x: x.T, rf"{Q}_scale_inv has shape \[2, 1\]"),
        (lambda x: x * torch.tensor([1, -1]), rf"{Q}_scale_inv\[0, 1\] is -"),
        (lambda x: x * torch.nan, rf"{Q}_scale_inv\[0, 0\] is nan"),
        (lambda x: x * torch.inf, rf"{Q}_scale_inv\[0, 0\] is inf"),
        (lambda x: torch.full_like(x, 255, dtype=torch.uint8), rf"{Q}_scale_inv\[0, 0\] is nan"),
        (lambda x: x.int(), f"{Q}_scale_inv has dtype torch.int32"),
    ],
)
def test_a_bad_scale_is_named(tmp_path, capsys, change, message):
    def spoil(tensors, config):
        if (scales := change(tensors.pop(f"{Q}_scale_inv"))) is not None:
            tensors[f"{Q}_scale_inv"] = scales

    write(built("llama"), tmp_path, "fp8", "block")
    with pytest.raises((ValueError, TypeError), match=message):
        loaded(folder := spoiled(tmp_path, spoil))
    assert main(["quantize", str(folder), str(tmp_path / "out")]) == 1
    assert re.search(message, capsys.readouterr().err) and not (tmp_path / "out").exists()


def scheme(**fields):
    return lambda tensors, config: config["quantization_config"].update(fields)


@pytest.mark.parametrize(
    ("dialect", "how", "change", "message"),
    [
        ("quark", "channel", lambda x, _: x.update({f"{Q}_scale": torch.ones(1, 64)}), r"has shape \[1, 64\]"),
        ("quark", "tensor", lambda x, _: x.update({f"{Q}_scale": torch.ones(64)}), r"has shape \[64\]"),
        ("quark", "tensor", lambda x, _: x.update({Q: x[Q].float()}), f"{Q} is torch.float32"),
        ("quark", "tensor", lambda x, _: x.pop(Q), f"{Q}_scale, but no weight"),
        ("quark", "tensor", lambda x, _: x.update({f"{Q}_scale_inv": torch.ones(())}), "has both"),
        ("quark", "tensor", scheme(algo_config=[{"name": "rotation"}]), "rotation at run time"),
        ("quark", "tensor", scheme(global_quant_config={"weight": {"dtype": "fp8_e5m2"}}), "neither MXFP8"),
        ("quark", "tensor", scheme(layer_quant_config=[1]), "malformed"),
        ("fp8", "block", scheme(weight_block_size=[128]), r"weight_block_size=\[128\]"),
        ("quark", "channel", scheme(global_quant_config={"weight": BY_COLUMN}), "a scale for each column"),
        ("fp8", "block", scheme(fmt="e5m2"), "fmt='e5m2'"),
        ("modelopt", "tensor", scheme(quant_algo="W4A8_AWQ"), "quant_algo='W4A8_AWQ'"),
    ],
)
def test_other_faults_are_named(tmp_path, dialect, how, change, message):
    write(built("llama"), tmp_path, dialect, how)
    with pytest.raises(ValueError, match=message):
        loaded(spoiled(tmp_path, change))


@pytest.mark.parametrize(
    ("dialect", "fields"),
    [
        ("fp8", {"fmt": "float8_e4m3fn"}),
        ("compressed-tensors", {"quant_method": "compressed_tensors"}),
        ("modelopt", {"quant_method": "modelopt_mixed"}),
        ("modelopt", {"quant_method": None}),
    ],
)
def test_other_spellings_of_a_config(tmp_path, dialect, fields):
    write(built("llama"), tmp_path, dialect, "tensor")
    assert_computes(loaded(spoiled(tmp_path, scheme(**fields))), tmp_path / "twin")


@pytest.mark.parametrize("method", ["fp8", "mxfp8"])
def test_e8m0_scales_for_blocks_of_1_x_32_are_mxfp8(tmp_path, method):
    def respell(tensors, config):
        config["quantization_config"].update(quant_method=method, weight_block_size=[1, 32])
        tensors |= {key: (x.log2() + 127).byte() for key, x in tensors.items() if key.endswith("_scale_inv")}

    write(built("llama"), tmp_path, "fp8", "block", block=(1, 32), powers=True)
    assert_computes(model := loaded(spoiled(tmp_path, respell)), tmp_path / "twin")
    mx.save_model(model, tmp_path / "saved")
    assert opened(tmp_path / "saved")[1]["quantization_config"]["format"] == "mxfp8-quantized"


CACHE = {"type": "float", "num_bits": 8}


def with_cache(folder, spelling, shape=(), **fields):
    def add(tensors, config):
        config["quantization_config"].update(fields)
        for part, scale in (("k", 0.25), ("v", 0.75)):
            tensors[f"model.layers.0.self_attn.{spelling.format(part)}"] = torch.full(shape, scale)

    return spoiled(folder, add)


@pytest.mark.parametrize(
    ("dialect", "spelling", "shape", "fields"),
    [
        ("fp8", "{0}_scale", (), {"kv_cache_scheme": "static"}),
        ("fp8", "kv_scale", (), {}),
        ("modelopt", "{0}_proj.{0}_scale", (), {"kv_cache_quant_algo": "FP8"}),
        ("quark", "{0}_proj.output_scale", (), {}),
        ("compressed-tensors", "{0}_scale", (2, 1, 1), {"kv_cache_scheme": CACHE | {"strategy": "attn_head"}}),
    ],
)
def test_a_copy_keeps_the_kv_caches_scales(tmp_path, dialect, spelling, shape, fields):
    write(built("llama", num_key_value_heads=2), tmp_path, dialect, "tensor")
    mx.save_model(loaded(source := with_cache(tmp_path, spelling, shape, **fields)), tmp_path / "saved")
    assert main(["quantize", str(source), str(tmp_path / "mx")]) == 0
    mx.save_model(loaded(tmp_path / "mx"), tmp_path / "again")
    for tensors, config in (opened(tmp_path / each) for each in ("saved", "mx", "again")):
        for part, scale in (("k", 0.75 if spelling == "kv_scale" else 0.25), ("v", 0.75)):
            assert torch.equal(tensors[f"model.layers.0.self_attn.{part}_scale"], torch.full(shape or (1,), scale))
        declared = config["quantization_config"]
        strategy = {"modelopt": "tensor", "compressed-tensors": "attn_head"}.get(dialect)
        assert declared.get("kv_cache_scheme", {}).get("strategy") == strategy, "vLLM's default cache is the same"
        assert not [each for each in declared["ignore"] if "self_attn" in each]


def test_transformers_gets_a_scale_of_1_for_a_layer_that_had_none(tmp_path):
    write(built("llama", num_hidden_layers=2), tmp_path, "modelopt", "tensor")
    mx.save_model(loaded(with_cache(tmp_path, "{0}_proj.{0}_scale", kv_cache_quant_algo="FP8")), tmp_path / "saved")
    theirs = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "saved")
    scales = [(each.self_attn.k_scale.item(), each.self_attn.v_scale.item()) for each in theirs.model.layers]
    assert scales == [(0.25, 0.75), (1, 1)]


@pytest.mark.parametrize("fields", [{"kv_cache_quant_algo": "NVFP4"}, {"kv_cache_scheme": CACHE | {"type": "int"}}])
def test_the_scales_of_another_kind_of_cache_are_not_passed_off_as_fp8s(tmp_path, caplog, fields):
    write(built("llama"), tmp_path, "modelopt", "tensor")
    mx.save_model(loaded(with_cache(tmp_path, "{0}_proj.{0}_scale", **fields)), tmp_path / "saved")
    tensors, config = opened(tmp_path / "saved")
    assert "kv_cache_scheme" not in config["quantization_config"] and not [x for x in tensors if "k_scale" in x]
    assert "self_attn.k_scale and any like it are not kept" in caplog.text


def test_a_block_that_holds_rows_of_both_the_gate_and_up_is_refused(tmp_path):
    write(built("granitemoe", intermediate_size=96), tmp_path, "fp8", "block")
    with pytest.raises(ValueError, match=r"input_linear.weight is fp8 in blocks .* do not end where a block does"):
        loaded(tmp_path / "fp8")


def test_what_no_kernel_takes_is_dequantized_with_a_warning(tmp_path, caplog):
    write(built("qwen3_moe"), tmp_path, "fp8", "block", chosen=r".*(_proj|\.gate)\.weight", block=(64, 64))
    folder = spoiled(tmp_path, scheme(weight_block_size=[64, 64]))
    assert_computes(loaded(folder), tmp_path / "twin", rounded=())
    assert "dequantizes model.layers.0.mlp.gate.weight" in caplog.text and "block=(64, 64) is not" in caplog.text
    with pytest.raises(RuntimeError, match=r"strict mode: .* is FP8, but"):
        loaded(folder, strict=True)


@pytest.mark.parametrize("weights", ["mxfp4", "nvfp4"])
def test_quantize_rounds_the_exact_values_once_and_keeps_what_it_leaves(tmp_path, caplog, weights):
    held = write(built("qwen3_moe"), tmp_path, "fp8", "block", chosen=r".*(_proj|\.gate)\.weight")
    for source in ("fp8", "twin"):
        words = [str(tmp_path / source), str(tmp_path / f"mx-{source}"), "--weights", weights, "--only", "experts"]
        assert main(["quantize", *words]) == 0
    ours, expected = (opened(tmp_path / f"mx-{source}")[0] for source in ("fp8", "twin"))
    experts = [key for key in expected if ".experts." in key]
    assert_same_bytes(map(ours.get, experts), map(expected.get, experts))
    assert_holds(tmp_path / "mx-fp8", {key: each for key, each in held.items() if "attn" in key})
    assert torch.equal(ours[router := "model.layers.0.mlp.gate.weight"], expected[router].bfloat16())
    assert f"{router} and any like it are written in bfloat16" in caplog.text
    layer = loaded(tmp_path / "mx-fp8").model.layers[0]
    assert (layer.self_attn.q_proj.weights, layer.mlp.experts.mx.weights) == ("fp8", weights)


@matrix(arch=["cpu", "sm_90"], how=["tensor", "block"])
def test_a_model_is_copied_reloaded_and_offloaded(tmp_path, simulate, arch, how):
    import accelerate
    from accelerate.hooks import remove_hook_from_module

    simulate(arch)
    for name in "ab":
        write(built("qwen3_moe"), tmp_path / name, "fp8", how)
    model, other = copy.deepcopy(loaded(tmp_path / "a/fp8")), loaded(tmp_path / "b/fp8")
    (experts,) = (each for each in model.modules() if isinstance(each, MXExperts))
    addresses, logits = [each.data_ptr() for each in experts.buffers()], other(TOKENS).logits
    model.load_state_dict(state := other.state_dict())
    assert torch.equal(model(TOKENS).logits, logits) and [each.data_ptr() for each in experts.buffers()] == addresses
    places = dict.fromkeys(("model.embed_tokens", "model.norm", "model.rotary_emb", "lm_head"), "cpu")
    accelerate.dispatch_model(model, places | {"model.layers.0": "disk"}, offload_dir=tmp_path, offload_buffers=True)
    assert row_error(model(TOKENS).logits, logits) < 0.02
    remove_hook_from_module(model, recurse=True)
    assert_same_bytes(model.state_dict().values(), state.values())
    assert torch.equal(model(TOKENS).logits, logits)


@pytest.mark.parametrize("dialect", ["quark", "modelopt"])
def test_mx_layers_beside_fp8_ones(tmp_path, dialect):
    """Quark's are MXFP4, and ModelOpt's MXFP8."""
    write(built("llama"), tmp_path, dialect, "channel", chosen=".*attn.*_proj.weight")
    (tensors, config), (twin, plain) = opened(tmp_path / "fp8"), opened(tmp_path / "twin")
    for key in [each for each in tensors if ".mlp." in each]:
        n, k = twin[key].shape
        codes, powers = torch.randint(0, 4, (n, k)), torch.randint(-8, -5, (n, k // 32))
        packed = (codes[:, ::2] + 16 * codes[:, 1::2]).to(torch.uint8)
        tensors[key] = packed if dialect == "quark" else (codes / 2).to(torch.float8_e4m3fn)
        tensors[f"{key}_scale"] = (powers + 127).to(torch.uint8)
        twin[key] = codes / 2 * 2.0 ** powers.repeat_interleave(32, 1)
    mxfp4 = {"weight": {"dtype": "fp4", "qscheme": "per_group", "group_size": 32, "scale_format": "e8m0"}}
    algorithms = {"attention": {"quant_algo": "FP8_PER_CHANNEL_PER_TOKEN"}, "mlp": {"quant_algo": "MXFP8"}}
    mixed = {"quant_algo": "MIXED_PRECISION", "quantized_layers": algorithms}
    config["quantization_config"] |= {"layer_quant_config": {"*.mlp.*": mxfp4}} if dialect == "quark" else mixed
    save(tmp_path / "fp8", tensors, config)
    save(tmp_path / "twin", twin, plain)
    assert_computes(loaded(tmp_path / "fp8"), tmp_path / "twin")
