"""Single sites built from vLLM's own layers and operators, and faults put into vLLM, for cases that no model covers."""

import contextlib
import dataclasses
import functools
import importlib
import json
import sys
from unittest import mock

import torch
from torch._dynamo.utils import counters
from vllm import ir
from vllm.compilation.passes.inductor_pass import InductorPass, pass_context
from vllm.config import CompilationConfig, VllmConfig, set_current_vllm_config
from vllm.config.utils import Range
from vllm.model_executor.layers import activation
from vllm.model_executor.layers.quantization.utils import mxfp8_utils
from vllm.plugins import load_general_plugins

import mx_kernels as mx
from tests import vendors
from tests.vllm_plugin.cases import TOGGLE
from tests.vllm_plugin.results import Result
from tests.vllm_plugin.simulator import engine

SLOT = "post_grad_custom_post_pass"


class UsersPass(InductorPass):
    def __call__(self, graph):
        vendors.calls.append(("user's pass", 0))


def _config(*custom_ops, **compilation):
    load_general_plugins()
    return VllmConfig(compilation_config=CompilationConfig(mode=3, custom_ops=list(custom_ops), **compilation))


def _compile(config, function, *inputs):
    """The function's result, eager and compiled, and the pass's report."""
    from fusion_passes.integrations.vllm.passes.graph_pass import VllmFusionPass

    reports, run = [], VllmFusionPass.run

    def record(fusion, graph):
        reports.append(run(fusion, graph))
        return reports[-1]

    torch._dynamo.reset()
    options = {**config.compilation_config.inductor_compile_config, "fallback_by_default": True}
    with pass_context(Range(1, 64)), ir.enable_torch_wrap(True), torch.inference_mode():
        with torch.compiler.config.patch(force_disable_caches=True), mock.patch.object(VllmFusionPass, "run", record):
            compiled = torch.compile(function, options=options, fullgraph=True)(*inputs)
        return function(*inputs), compiled, reports.pop()


def _round_trip(x):
    return mx.dequantize(*mx.quantize(x, "mxfp8"), "mxfp8")


def _input(*shape):
    return (torch.randn(shape, generator=torch.Generator().manual_seed(0)) * 4).bfloat16()


def activations(layers, enabled):
    """``layers`` holds the name and arguments of each of vLLM's activation layers."""
    config = _config("all" if enabled else "none", TOGGLE)
    with set_current_vllm_config(config):
        built = [getattr(activation, name)(*arguments) for name, arguments in layers]
    calls = [each.forward_cuda if enabled else each.forward_native for each in built]
    inputs = [_input(5, 128) for _ in calls]
    return _compile(config, lambda *xs: [_round_trip(call(x)) for call, x in zip(calls, xs, strict=True)], *inputs)


def odd_norms():
    def function(x, weight):
        return [_round_trip(ir.ops.rms_norm(x, *rest)) for rest in ((None, 1e-6), (weight, 1e-6, 32))]

    return _compile(_config(TOGGLE), function, _input(5, 64), _input(64))


def mxfp8_quantizer(layout):
    """Silu and vLLM's stand-alone quantizer, whose ROCm kernel has a PyTorch twin."""

    def function(x):
        quantized = torch.ops.vllm.mxfp8_quantize(activation.SiluAndMul.forward_native(x), layout != "row_major")
        return mx.dequantize(*quantized, "mxfp8", layout)

    with mock.patch.object(mxfp8_utils, "_mxfp8_e4m3_quantize_triton", mxfp8_utils._mxfp8_e4m3_quantize_torch):
        return _compile(_config(TOGGLE), function, _input(5, 320))


def nvfp4_graph():
    """The operators of an NVFP4 layer's graph, before and after the pass. NVFP4 shares its GEMM with MXFP4."""
    from torch.fx.experimental.proxy_tensor import make_fx
    from vllm._custom_ops import scaled_fp4_quant

    def function(x, weight, scales, one):
        payload, own = scaled_fp4_quant(activation.SiluAndMul.forward_native(x), one)
        operands = payload, weight.T, own, scales.T, one
        return torch.ops.vllm.flashinfer_mm_fp4(*operands, x.dtype, False, "cute-dsl", 16, True)

    weight, scales = torch.zeros(128, 64, dtype=torch.uint8), torch.zeros(128, 8).to(torch.float8_e4m3fn)
    graph = make_fx(function, tracing_mode="fake")(_input(5, 256), weight, scales, torch.ones(1)).graph
    before = [str(node.target) for node in graph.nodes]
    with pass_context(Range(1, 64)):
        _config(TOGGLE).compilation_config.inductor_compile_config[SLOT](graph)
    return before, [str(node.target) for node in graph.nodes]


def beside_a_users_pass():
    """The calls of the user's pass, the sites fused, and the cache keys with and without that pass."""
    configs = _config(TOGGLE, inductor_compile_config={SLOT: UsersPass()}), _config(TOGGLE)
    for config in configs:
        config.__post_init__()
    vendors.calls.clear()
    *_, report = _compile(configs[0], lambda x: _round_trip(activation.SiluAndMul.forward_native(x)), _input(5, 64))
    keys = [config.compilation_config.inductor_compile_config[SLOT].uuid() for config in configs]
    return len(vendors.calls), len(report.fused), keys


def loaded_while_off(*custom_ops):
    """The modules of the plugin that a configuration has imported, and whether it holds a pass."""
    config = _config(*custom_ops)
    return _plugin_modules(), SLOT in config.compilation_config.inductor_compile_config


def in_another_vllm(version, lacks, *custom_ops):
    """The log of a first configuration, as if vLLM had another version and lacked an attribute of its kernels."""
    from vllm.model_executor.kernels import linear

    from fusion_passes.integrations.vllm import compat, patches
    from fusion_passes.integrations.vllm import engine as plugin

    result = Result()
    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.object(compat, "version", lambda: version))
        stack.enter_context(mock.patch.dict(vars(linear)))
        vars(linear).pop(lacks, None)
        for owner, name in ((plugin, "_check_version"), (patches, "apply_for_engines")):
            stack.enter_context(mock.patch.object(owner, name, getattr(owner, name).__wrapped__))
        stack.enter_context(engine.recording(result))
        _config(*custom_ops)
    return result


def manual_scales(case, folder):
    """For a model's first MLP, the scales that its producer writes, and those of vLLM's own swizzling quantizer."""
    with engine.loaded(case, folder) as (model, _, result):
        producer = next(each.mx_producer for each in model.modules() if hasattr(each, "mx_producer"))
        up = _input(128, case.intermediate) * 4.0 ** (torch.arange(128)[:, None] % 5).bfloat16()
        x = torch.cat([torch.full_like(up, 32), up], 1)  # silu(32) is 32, so nothing is rounded.
        _, theirs = mxfp8_utils._mxfp8_e4m3_quantize_torch(producer.act.forward_native(x), True)
        return result.kernels, producer(x).scale.flatten(), theirs.flatten()


def inputs_that_vllm_would_quantize(case, folder):
    """The layers that vLLM's own producers would give an input in its layout."""
    from vllm.model_executor.layers.fusion.quant_activation import get_input_quant_key
    from vllm.model_executor.layers.quantization.utils.quant_utils import kMxfp8Dynamic

    with engine.loaded(case, folder) as (model, _, _):
        return [name for name, each in model.named_modules() if get_input_quant_key(each) == kMxfp8Dynamic]


def cache_key(environment):
    with mock.patch.dict("os.environ", environment):
        return _config(TOGGLE).compilation_config.inductor_compile_config[SLOT].uuid()


def mm_mxfp8_backends(m, widths):
    """The FlashInfer calls that vLLM's CuTeDSL GEMMs become, for weights of these N."""

    def function(payload, scales, weights):
        mm = torch.ops.vllm.mm_mxfp8
        return [mm(payload, weight.T, scales, own, torch.bfloat16, "cute-dsl") for weight, own in weights]

    x, *weights = (mx.quantize(_input(rows, 256), "mxfp8", layout="swizzle_128x4") for rows in (m, *widths))
    vendors.calls.clear()
    eager, compiled, _ = _compile(_config(TOGGLE), function, *x, weights)
    assert all(map(torch.equal, eager, compiled))
    return [name for name, rows in vendors.calls if rows == m][: len(widths)]


def experts_with(change, case, folder):
    """Loads a case whose layers of experts have one thing that this vLLM, or this machine, would not give them."""
    from vllm.model_executor.layers.fused_moe import routed_experts
    from vllm.model_executor.layers.quantization import mxfp4

    create, theirs = routed_experts.RoutedExperts.__init__, mxfp4.GptOssMxfp4MoEMethod

    @functools.wraps(create)
    def changed(layer, name, dtype, moe, *args, **kwargs):
        if change == "dispatcher":
            exchange = {"use_ep": True, "dp_size": 2, "all2all_backend": "deepep_low_latency"}
            moe.moe_parallel_config = dataclasses.replace(moe.moe_parallel_config, **exchange)
        elif change == "setting":
            moe.__class__ = dataclasses.make_dataclass("Config", [("tomorrows_feature", int, 0)], bases=(type(moe),))
            moe.tomorrows_feature = 1
        elif change == "class":
            layer.__class__ = type("TomorrowsExperts", (type(layer),), {})
        create(layer, name, dtype, moe, *args, **kwargs)

    method = type("TomorrowsMxMethod", (theirs,), {}) if change == "method" else theirs
    with (
        mock.patch.object(routed_experts.RoutedExperts, "__init__", changed),
        mock.patch.object(mxfp4, theirs.__name__, method),
    ):
        engine.run(case, folder)


def norms_in_collectives():
    """The reasons for which the norms that vLLM's passes for tensor parallelism have moved are skipped."""
    from torch.fx.experimental.proxy_tensor import make_fx

    importlib.import_module("vllm.compilation.passes.fusion.allreduce_rms_fusion")
    fused = torch.ops.vllm.flashinfer_trtllm_fused_allreduce_norm.default
    required = [each for each in fused._schema.arguments[4:] if not each.has_default_value()]
    rest = {each.name: {"bool": False}.get(str(each.type), 2) for each in required}

    def function(x, weight):
        tensors = {"allreduce_in": x, "residual": x.clone(), "norm_out": None, "quant_out": None, "scale_out": None}
        reduced = torch.ops.higher_order.auto_functionalized(fused, **tensors, rms_gamma=weight, rms_eps=1e-6, **rest)
        return mx.quantize(reduced[1], "mxfp8")

    with ir.enable_torch_wrap(True):
        graph = make_fx(function, tracing_mode="fake")(_input(4, 64), _input(64)).graph
    with pass_context(Range(1, 64)):
        report = _config(TOGGLE).compilation_config.inductor_compile_config[SLOT].run(graph)
    return [site.reason for site in report.skipped]


def log_of_ranges(folder, tallies):
    """The log of a cold and a warm start, if each range of token counts has one piece with the given tally."""
    from fusion_passes.integrations.vllm import summary
    from fusion_passes.integrations.vllm.passes import graph_pass

    config, result, artifacts = _config(TOGGLE), Result(), []
    config.compilation_config.local_cache_dir = str(folder)

    def compile_piece(compile_range):
        counters["inductor"][graph_pass.COUNTER + json.dumps(tallies[compile_range.start, compile_range.end])] += 1
        artifacts.append(object())
        return artifacts[-1]

    with engine.recording(result):
        for ranges in (tallies, ()):
            with summary.watch_compilation(contextlib.nullcontext, config):
                for tokens in ranges:
                    summary.count_piece(compile_piece, compile_range=Range(*tokens))
    return result.lines("INFO")


def while_off_in_a_broken_vllm():
    """The log of the entry point if vLLM cannot be imported, after a start with a configuration that has nothing."""
    from fusion_passes.integrations import vllm as plugin
    from fusion_passes.integrations.vllm import patches

    result = Result()
    with engine.recording(result), mock.patch.object(patches, "_applied", set()):
        with mock.patch("pkgutil.resolve_name", side_effect=OSError("a library is missing")):
            plugin.register()
        plugin.finish_config(lambda config, extra: None, object(), extra=1)
        plugin.start_worker(lambda worker: None, object())
    return result.lines("WARNING")


def _plugin_modules():
    return sorted(
        name.rpartition(".")[2] for name in sys.modules if name.startswith("fusion_passes.integrations.vllm.")
    )
