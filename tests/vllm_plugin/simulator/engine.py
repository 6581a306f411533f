"""Loads a case as a vLLM worker does, compiles it at the largest batch, and runs it."""

import contextlib
import logging
import os
import pickle
from unittest import mock

import torch
from vllm.compilation.passes.pass_manager import PostGradPassManager
from vllm.config import set_current_vllm_config
from vllm.distributed import get_tensor_model_parallel_rank, get_tensor_model_parallel_world_size, get_tp_group
from vllm.engine.arg_utils import EngineArgs
from vllm.forward_context import set_forward_context
from vllm.model_executor.model_loader import get_model
from vllm.v1.worker.worker_base import WorkerBase

from mx_kernels import dispatch
from tests import vendors
from tests.vllm_plugin import cases
from tests.vllm_plugin.results import Result

LARGEST = 256


@contextlib.contextmanager
def _recording(result):
    handler = logging.Handler()
    handler.emit = lambda record: result.log.append((record.levelname, record.getMessage()))
    loggers = [logging.getLogger(name) for name in ("vllm", "mx_kernels", "fusion_passes")]
    passes = PostGradPassManager.__call__

    def record(self, graph):
        passes(self, graph)
        result.graphs.append([str(node.target) for node in graph.nodes if node.op == "call_function"])

    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.object(PostGradPassManager, "__call__", record))
        for logger in loggers:
            logger.addHandler(handler)
            stack.callback(logger.removeHandler, handler)
        yield


def _configure(case, folder):
    rank, ranks = get_tensor_model_parallel_rank(), get_tensor_model_parallel_world_size()
    if rank == 0:
        cases.write(case, folder / "model")
    get_tp_group().barrier()
    compilation = {"cudagraph_mode": "NONE", "custom_ops": [*case.custom_ops], **case.compilation}
    compilation["inductor_compile_config"] = {"fallback_by_default": not case.generate_code}
    config = EngineArgs(
        model=str(folder / "model"),
        skip_tokenizer_init=True,
        max_model_len=LARGEST,
        max_num_batched_tokens=LARGEST,
        max_num_seqs=8,
        tensor_parallel_size=ranks,
        quantization=case.format if case.source == "online" else None,
        compilation_config=compilation,
        **case.engine,
    ).create_engine_config()
    config = pickle.loads(pickle.dumps(config))
    WorkerBase(config, rank, rank, "")
    return config


def _forward(model, config, m, **context):
    ids, positions = cases.tokens(m), torch.arange(m)
    with set_forward_context(None, config, num_tokens=m, **context), torch.inference_mode():
        return model(input_ids=ids, positions=positions).float()


def run(case, folder):
    result = Result()
    torch._dynamo.reset()
    dispatch.buckets.cache_clear()
    dispatch.launchers.cache_clear()
    with mock.patch.dict(os.environ, case.environment):
        config = _configure(case, folder)
        with _recording(result):
            with set_current_vllm_config(config):
                model = get_model(vllm_config=config)
            result.weight_bytes = sum(each.untyped_storage().nbytes() for each in model.parameters())
            if case.rows:
                _forward(model, config, LARGEST)
            for m in case.rows:
                vendors.calls.clear()
                with torch.profiler.profile() as profile:
                    result.outputs[m] = _forward(model, config, m)
                result.calls[m] = list(vendors.calls)
                result.operators[m] = [event.name for event in profile.events() if _outermost(event)]
                vendors.calls.clear()
                result.eager[m] = _forward(model, config, m, skip_compiled=True)
                result.eager_calls[m] = list(vendors.calls)
    return result


def _outermost(event):
    parent = event.cpu_parent
    while parent and "::" not in parent.name:
        parent = parent.cpu_parent
    return "::" in event.name and parent is None
