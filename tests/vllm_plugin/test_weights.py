"""Prepared weights under vLLM's reloads, offloading and saving, on a simulated sm_90."""

from dataclasses import replace
from importlib.metadata import version

import pytest
import torch

import mx_kernels as mx
from tests.vllm_plugin import cases
from tests.vllm_plugin.cases import Case
from tests.vllm_plugin.gpt_oss import GptOss
from tests.vllm_plugin.moe_cases import MoeCase
from tests.vllm_plugin.results import error

ARCH = "sm_90"
EAGER = {"enforce_eager": True}
DIRECT = {"weight_transfer_config": {"backend": "ipc"}}
needs_model_share = pytest.mark.skipif(version("vllm").startswith("0.35."), reason="vLLM 0.35 has no model_share")
MODELS = {
    "mxfp8": MoeCase(),
    "mxfp4 in padded tiles": MoeCase(format="mxfp4", intermediate=160),
    "biases": GptOss(),
}
"""The first two have dense MX layers as well as experts."""


def fresh(machine, case):
    result = machine.call("moe:run", replace(case, rows=(33,), engine=EAGER), machine.folder)
    return result.outputs[33], result.calls[33]


def assert_reloads(machine, first, steps):
    """Every parameter stays where a captured graph would read it, and results are those of a new start."""
    result, moved = machine.call("reloads:run", first, steps, machine.folder)
    assert not moved
    for step, (case, _) in enumerate(steps):
        output, calls = fresh(machine, case)
        assert torch.equal(result.outputs[step], output) and result.calls[step] == calls
    return result


@pytest.mark.parametrize("directly", [False, True], ids=["layerwise", "direct"])
@pytest.mark.parametrize("model", MODELS)
def test_dummy_weights_and_then_real_ones(gpu, model, directly):
    case = MODELS[model]
    flags = EAGER | {"load_format": "dummy"} | (DIRECT if directly else {})
    steps = [(case, directly), (replace(case, seed=1), False), (case, directly)][: 3 if directly else 1]
    result = assert_reloads(gpu, replace(case, engine=flags, environment={"MX_FUSION_STRICT": "1"}), steps)
    assert not result.lines("WARNING") and not [text for _, text in result.log if "folding" in text]


def test_weights_that_are_quantized_as_they_load(gpu):
    case = MoeCase(source="online", engine=EAGER)
    assert_reloads(gpu, case, [(replace(case, seed=1), False)])


def test_dense_weights_that_share_allocations_are_served_and_reloaded(gpu):
    case = Case("Qwen3", engine=EAGER)
    steps = [(new := replace(case, seed=1), False)]
    result, moved, groups = gpu.call("reloads:in_shared_memory", case, steps, gpu.folder)
    weights, allocations = zip(*groups, strict=True)
    assert sum(weights) == 4 * cases.LAYERS > len(groups) > 1 and set(allocations) == {1}
    assert not moved and torch.equal(result.outputs[0], fresh(gpu, new)[0])


def test_a_compiled_model_serves_the_new_weights(gpu):
    case = Case("Qwen3", engine=DIRECT)
    result, moved = gpu.call("reloads:run", case, [(new := replace(case, seed=1), True)], gpu.folder)
    assert not moved and torch.equal(result.outputs[0], gpu.run(replace(new, rows=(33,))).outputs[33])


def test_new_weights_that_cannot_be_folded_are_refused(gpu):
    case = MoeCase(engine=EAGER)
    with pytest.raises(RuntimeError, match=r"folding .* but the layer must stay folded"):
        gpu.call("reloads:run", case, [(replace(case, unfoldable=True), False)], gpu.folder)


def test_new_weights_with_weak_and_dead_columns_are_served_as_after_a_start(gpu):
    case = Case(engine=EAGER)
    assert_reloads(gpu, case, [(replace(case, uneven=True), False), (case, False)])


@pytest.mark.parametrize("directly", [False, True], ids=["layerwise", "direct"])
def test_a_layer_that_began_exact_takes_any_weights(gpu, directly):
    first = MoeCase(unfoldable=True, engine=EAGER | (DIRECT if directly else {}))
    result, moved = gpu.call("reloads:run", first, [(new := MoeCase(seed=1), directly)], gpu.folder)
    assert not moved and error(result.outputs[0], fresh(gpu, new)[0]) < 1e-2


@pytest.mark.parametrize("model", MODELS)
def test_offloaded_weights_stay_on_the_host(gpu, model):
    case = replace(MODELS[model], engine=EAGER | {"cpu_offload_gb": 1})
    result, on_host = gpu.call("reloads:offload", case, gpu.folder)
    assert len(on_host) >= 6 * cases.LAYERS and not [name for name, stays in on_host.items() if not stays]
    assert torch.equal(result.outputs[33], fresh(gpu, case)[0])


@pytest.mark.parametrize("tensorized", [False, True], ids=["sharded state", "tensorizer"])
@pytest.mark.parametrize("case", [Case("Qwen3", engine=EAGER), GptOss(engine=EAGER)], ids=["dense", "experts"])
def test_saving_prepared_weights_is_refused_before_anything_is_written(gpu, tmp_path, case, tensorized):
    with pytest.raises(RuntimeError, match=r"mx-fusion has rearranged .* without \+act_mul_and_quant"):
        gpu.call("reloads:save", case, gpu.folder, tmp_path, tensorized)
    assert not list(tmp_path.iterdir())


def test_an_engine_without_the_toggle_still_saves_its_state(gpu, tmp_path):
    gpu.run(case := Case("Qwen3", engine=EAGER, rows=()))
    gpu.call("reloads:save", replace(case, custom_ops=()), gpu.folder, tmp_path)
    assert [path.suffix for path in tmp_path.iterdir()] == [".safetensors"]


@pytest.mark.parametrize("case", [Case("Qwen3"), GptOss()], ids=["dense", "experts"])
def test_a_sharded_state_is_never_taken_for_a_checkpoint(gpu, case):
    case = replace(case, engine=EAGER | {"load_format": "sharded_state"}, environment={"MX_FUSION_STRICT": "1"})
    with pytest.raises(RuntimeError, match="would keep vLLM's kernel, since --load-format sharded_state may deliver"):
        gpu.run(case)


@needs_model_share
@pytest.mark.parametrize("case", [Case("Qwen3", "nvfp4", "modelopt"), GptOss()], ids=["dense", "experts"])
def test_model_share_never_exports_a_prepared_weight(gpu, case):
    with pytest.raises(RuntimeError, match=r"mx-fusion has rearranged .* model_share"):
        gpu.call("reloads:share", replace(case, engine=EAGER), gpu.folder)


@needs_model_share
def test_an_engine_that_is_told_to_export_keeps_vllms_kernels(gpu):
    case = Case("Qwen3", "nvfp4", "modelopt", engine=EAGER | {"model_share_config": {"export": True}})
    result, is_shared = gpu.call("reloads:share", case, gpu.folder)
    assert is_shared and not any(name.startswith("MxFusion") for name in result.kernels)
    assert any("since model_share exports the weights" in line for line in result.lines("WARNING"))


def test_a_model_that_another_loader_builds_keeps_vllms_kernels(gpu):
    result, kernels = gpu.call("reloads:build_for_another_loader", Case("Qwen3", engine=EAGER), gpu.folder)
    (kernel,), (warning,) = kernels, result.lines("WARNING")
    assert kernel.startswith(("Marlin", "Humming")) and "built outside vLLM's usual loader" in warning


@pytest.mark.parametrize(
    "case",
    [GptOss(environment={"MX_FUSION_QUANTIZE": "attention,head"}), MoeCase(format="nvfp4", source="modelopt")],
    ids=["quantized at load", "nvfp4"],
)
def test_a_default_engine_keeps_no_room_for_the_checkpoints_bytes(gpu, case):
    used, held = gpu.call("reloads:held_bytes", replace(case, engine=EAGER), gpu.folder)
    assert held == used


@pytest.mark.parametrize("format", ["mxfp8", "mxfp4"])
def test_mla_can_read_a_weight_back(gpu, format):
    case, name = Case("Qwen3", format, engine=EAGER), "model.layers.0.mlp.down_proj"
    stored = mx.dequantize(*mx.quantize(cases.float_weights(case)[f"{name}.weight"], format), format)
    assert error(gpu.call("reloads:read_back", case, gpu.folder, name).float(), stored.float()) < 1e-3
