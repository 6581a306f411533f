"""Loads a case as a vLLM worker does, compiles it at the largest batch, and runs it."""

import contextlib
import gc
import logging
import os
import pickle
import weakref
from unittest import mock

import torch
import vllm.logger
from torch.nn.modules.module import register_module_forward_hook
from torch.overrides import TorchFunctionMode
from vllm._aiter_ops import rocm_aiter_ops
from vllm.compilation.passes.pass_manager import PostGradPassManager
from vllm.config import set_current_vllm_config
from vllm.distributed import get_tp_group, get_world_group
from vllm.engine.arg_utils import EngineArgs
from vllm.forward_context import set_forward_context
from vllm.logger import _print_warning_once
from vllm.model_executor.layers.layernorm import RMSNorm
from vllm.model_executor.layers.rotary_embedding import _ROPE_DICT
from vllm.model_executor.model_loader import get_model
from vllm.model_executor.model_loader.default_loader import DefaultModelLoader
from vllm.plugins import load_general_plugins
from vllm.v1.worker.lora_model_runner_mixin import LoRAModelRunnerMixin
from vllm.v1.worker.worker_base import WorkerBase

from mx_kernels.plan.calls import forget
from mx_kernels.spec import reference
from tests import vendors
from tests.vllm_plugin import cases
from tests.vllm_plugin.results import Result

LARGEST = 256
LIMITS = {"max_model_len": LARGEST, "max_num_batched_tokens": LARGEST, "max_num_seqs": 8}
ASSEMBLY_SWITCHES = (
    "is_asm_fp4_gemm_dynamic_quant_enabled",
    "is_asm_fp4_gemm_supported",
    "is_asm_fp4_gemm_tuned",
    "is_triton_gemm_afp4wfp4_presh_ws_tuned",
)


@contextlib.contextmanager
def recording(result):
    handler = logging.Handler()
    handler.emit = lambda record: result.log.append((record.levelname, record.getMessage()))
    passes = PostGradPassManager.__call__

    def record(self, graph):
        passes(self, graph)
        result.graphs.append([str(node.target) for node in graph.nodes if node.op == "call_function"])

    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.object(PostGradPassManager, "__call__", record))
        for logger in map(logging.getLogger, ("vllm", "mx_kernels", "fusion_passes")):
            logger.addHandler(handler)
            stack.callback(logger.removeHandler, handler)
        _print_warning_once.cache_clear()
        yield


def configure(case, folder):
    """The configuration as the front end sends it to a worker."""
    group = get_world_group()
    group.barrier()
    if group.is_first_rank:
        cases.write(case, folder / "model")
    group.barrier()
    compilation = {"cudagraph_mode": "NONE", "custom_ops": [*case.custom_ops], **case.compilation}
    inductor = compilation.get("inductor_compile_config", {})
    compilation["inductor_compile_config"] = inductor | {"fallback_by_default": not case.generate_code}
    arguments = EngineArgs(
        model=str(folder / "model"),
        skip_tokenizer_init=True,
        tensor_parallel_size=get_tp_group().world_size,
        compilation_config=compilation,
        **LIMITS | {"quantization": case.format if case.source == "online" else None} | case.engine,
    )
    return pickle.dumps(arguments.create_engine_config())


def _load(case, config, result):
    gc.freeze()  # The collection below then has only this model's objects to visit.
    load_general_plugins()
    WorkerBase(config, 0, get_tp_group().rank, "")
    loaded, load_weights = [], DefaultModelLoader.load_weights

    def load_and_watch(loader, model, model_config):
        load_weights(loader, model, model_config)
        loaded.extend(
            weakref.ref(each.untyped_storage()) for each in model.parameters() if (each.itemsize, each.dim()) == (1, 2)
        )

    with set_current_vllm_config(config), mock.patch.object(DefaultModelLoader, "load_weights", load_and_watch):
        model = get_model(vllm_config=config)
        for layer in model.modules():
            holder = getattr(layer, "scheme", None) or getattr(layer, "quant_method", None)
            holder = getattr(holder, "scheme", holder)
            holder, names = getattr(holder, "linear_method", holder), ("ocp_mx_linear", "fp8_linear", "linear_kernel")
            if kernel := next(filter(None, (getattr(holder, name, None) for name in ("kernel", *names))), None):
                result.kernels.add(type(kernel).__name__)
        if config.lora_config:
            model = LoRAModelRunnerMixin().load_lora_model(model, config, torch.device("cpu"))
            for name, layer in model.named_modules():
                for wanted, factors in cases.adapter(case).items():
                    if name.endswith(wanted.removeprefix("model")):
                        layer.set_lora(0, *factors)
    gc.collect()
    result.originals_kept = sum(each() is not None for each in loaded)
    result.weight_bytes = sum(
        each.untyped_storage().nbytes() for name, each in model.named_parameters() if "proj" in name
    )
    return model


def forward(model, config, m, **context):
    """The hidden states, and the stand-ins that were called."""
    vendors.calls.clear()
    with set_forward_context(None, config, num_tokens=m, **context), torch.inference_mode():
        return model(input_ids=cases.tokens(m), positions=torch.arange(m)).float(), list(vendors.calls)


class UnroundedSums(TorchFunctionMode):
    """Has each norm read the residual sum before it is rounded, as vLLM's fused norm, Inductor and ours all do.

    Only vLLM's transformers backend rounds it, when eager. That alone moves a W4A4 model's output by 8%.
    """

    terms = None

    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        if function is torch.Tensor.add and all(getattr(each, "dtype", None) == torch.bfloat16 for each in args):
            self.terms = result, *args
        return result

    def norm(self, layer, inputs, output):
        if isinstance(layer, RMSNorm) and self.terms and len(inputs) == 1 and inputs[0] is self.terms[0]:
            return reference.rms_norm(self.terms[1], layer.weight, layer.variance_epsilon, self.terms[2])[0]


def _uncompiled(model, config, m):
    with UnroundedSums() as sums, register_module_forward_hook(sums.norm):
        return forward(model, config, m, skip_compiled=True)


def _is_outermost_operator(event):
    parent = event.cpu_parent
    while parent and "::" not in parent.name:
        parent = parent.cpu_parent
    return "::" in event.name and parent is None


@contextlib.contextmanager
def loaded(case, folder, pickled_config=None):
    """Gives the model, its configuration, and a result that goes on recording."""
    result = Result()
    torch._dynamo.reset()
    _ROPE_DICT.clear()  # A shared layer would keep an earlier case's custom_ops.
    forget()
    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.dict(os.environ, case.environment))
        for name in ASSEMBLY_SWITCHES if case.assembly else ():
            stack.enter_context(mock.patch.object(rocm_aiter_ops, name, lambda *shape: True, create=True))
        config = pickle.loads(pickled_config or configure(case, folder))
        vllm.logger.configure_logging_if_needed(config.logging_config)
        stack.enter_context(recording(result))
        model = _load(case, config, result)
        result.cache_key = config.compilation_config.inductor_compile_config.get("post_grad_custom_post_pass")
        result.cache_key = result.cache_key and result.cache_key.uuid()
        yield model, config, result


def run(case, folder, pickled_config=None):
    with loaded(case, folder, pickled_config) as (model, config, result):
        if case.rows:
            forward(model, config, LARGEST)
        for m in case.rows:
            result.outputs[m], result.calls[m] = forward(model, config, m)
            result.eager[m], result.eager_calls[m] = _uncompiled(model, config, m)
        if case.generate_code:
            with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
                forward(model, config, 1)
            result.operators = [event.name for event in profile.events() if _is_outermost_operator(event)]
    return result
