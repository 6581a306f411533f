"""Goes through a worker's graph capture with stand-ins for CUDA's streams, and records what the prefetch does."""

import contextlib
import os
from types import SimpleNamespace
from unittest import mock

import torch
from vllm.config import CUDAGraphMode
from vllm.forward_context import set_forward_context
from vllm.model_executor.layers.attention import Attention

from fusion_passes.integrations.vllm import compat
from mx_kernels.backends.triton import launch
from tests.vllm_plugin import cases
from tests.vllm_plugin.simulator import engine, kernels, moe


class Stream:
    def __init__(self, name, events):
        self.name, self.events = name, events

    def wait_stream(self, other):
        self.events.append(f"{self.name} waits")


def run(case, folder, steps, size):
    """Each step is a number of tokens and "FULL", "PIECEWISE" or None. The events of a later call come last.

    ``size`` stands for the bytes that a layer of real size would fetch.
    """
    from fusion_passes.integrations.vllm.passes import prefetch

    events, state = [], SimpleNamespace(capturing=False)
    main, side = Stream("main", events), Stream("side", events)

    def fetch(grid, *arguments):
        ends = [
            (at, at + (number - 1) * period + 8192, number) for at, number, period in (arguments[:3], arguments[3:6])
        ]
        inside = [
            (name, number * 8192)
            for start, end, number in ends
            for name, each in model.named_parameters()
            if number and each.data_ptr() <= start and end <= each.data_ptr() + each.nbytes
        ]
        events.append((inside, *arguments[7:]))

    def step(tokens, mode):
        state.capturing, names = mode is not None, [each.layer_name for each in layers]
        metadata = dict.fromkeys(names, SimpleNamespace(seq_lens=torch.ones(tokens, dtype=torch.int32)))
        context = {"slot_mapping": dict.fromkeys(names, torch.arange(tokens)), "num_tokens": tokens}
        with set_forward_context(metadata, config, cudagraph_runtime_mode=CUDAGraphMode[mode or "NONE"], **context):
            model(input_ids=cases.tokens(tokens), positions=torch.arange(tokens))
        if mode:
            torch.cuda.CUDAGraph.capture_end(None)
        done, events[:] = events.copy(), []
        return done

    cuda = {
        "Stream": lambda device: side,
        "stream": lambda stream: contextlib.nullcontext(),
        "current_stream": lambda: main,
        "is_current_stream_capturing": lambda: state.capturing,
    }
    with mock.patch.dict(os.environ, case.environment):
        config = engine.configure(case, folder)
    with (
        moe.watching(),
        mock.patch.multiple(prefetch, BEFORE_AN_MLP=(size, 1), BEFORE_EXPERTS=(2 * size, 1)),
        mock.patch.object(torch.cuda.CUDAGraph, "capture_end", lambda graph: events.append("end")),
        mock.patch.object(
            kernels.CausalAttention, "do_kv_cache_update", lambda *_: events.append("write"), create=True
        ),
        mock.patch.object(compat, "is_flash_attention", lambda attention: True),
        mock.patch.object(CUDAGraphMode, "has_full_cudagraphs", lambda mode: True),
        engine.loaded(case, folder, config) as (model, config, result),
        mock.patch.multiple(torch.cuda, **cuda),
        mock.patch.object(launch, "load", lambda variant, device: fetch),
        torch.inference_mode(),
    ):
        layers = [each for each in model.modules() if isinstance(each, Attention)]
        for each in layers:
            each.kv_cache = torch.empty(0, dtype=torch.bfloat16)
        worker = SimpleNamespace(vllm_config=config, get_model=lambda: model)
        during = prefetch.capture(lambda worker: [step(*each) for each in steps], worker)
        return result, [*during, step(1, "FULL")]
