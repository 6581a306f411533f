"""In a decode step of few tokens, fetches the weights that follow attention into L2 while attention leaves memory idle.

The fetch is a side branch of the step's CUDA graph, and writes nothing. Its hooks exist only while vLLM captures, so a
step that runs from Python pays nothing.
"""

import contextlib
import functools
import logging
from collections.abc import Callable
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch import Tensor, nn
from vllm.config import CUDAGraphMode
from vllm.forward_context import get_forward_context
from vllm.model_executor.layers.attention import Attention

from fusion_passes.integrations.vllm import compat, state
from fusion_passes.integrations.vllm.layers import weights
from fusion_passes.schemes import Refusal
from mx_kernels.backends.triton.prefetch import Prefetcher, spread

logger = logging.getLogger("fusion_passes")

MOST_TOKENS = 2
"""A branch costs about 1 us a layer even if it fetches nothing, and a larger batch seldom has so little context."""
MOST_CACHE_BYTES = 8_000_000
"""Attention that reads more keys and values than this needs the memory and the multiprocessors itself."""
BEFORE_AN_MLP, BEFORE_EXPERTS = (24_000_000, 12), (40_000_000, 9)
"""The bytes, and the blocks that fetch them. Routing leaves more time. Fewer bytes than the first do not pay."""


class Site(NamedTuple):
    """A decoder layer's attention, and the next two dense weights that are read."""

    attention: Any
    first: Tensor
    second: Tensor
    size: int
    blocks: int


def _weight(module: nn.Module | None, path: str) -> Tensor | None:
    layer: Any = functools.reduce(lambda each, name: getattr(each, name, None), path.split("."), module)
    return getattr(layer, "weight", None)


def sites(model: nn.Module) -> list[Site]:
    """Those of plain attention, in layers whose MLP or experts are ours. Our GEMMs leave what is in L2 alone."""
    names = [name.split(".") for name, each in model.named_modules() if isinstance(each, Attention)]
    paths = [[model.get_submodule(".".join(name[: len(name) - up])) for up in range(3)] for name in names if name[1:]]
    found = []
    for (attention, block, layer), following in zip(paths, [*(path[1] for path in paths[1:]), None], strict=False):
        first, second, amount = _weight(block, "o_proj"), _weight(layer, "mlp.gate_up_proj"), BEFORE_AN_MLP
        if second is None:
            second, amount = _weight(following, "qkv_proj"), BEFORE_EXPERTS
        is_ours = any(hasattr(each, "mx_layout") for each in {*layer.modules()} - {*block.modules()})
        if first is None or second is None or not is_ours or not compat.is_flash_attention(attention):
            continue
        if first.nbytes + second.nbytes >= BEFORE_AN_MLP[0]:
            found.append(Site(attention, first, second, *amount))
    return found


class _Branch:
    """A second stream, which joins the captured one only at its end, so that no kernel ever waits for a fetch."""

    def __init__(self, device: torch.device) -> None:
        self.fetch, self.stream, self.is_forked = Prefetcher(device), torch.cuda.Stream(device), False
        self.tokens: set[int] = set()

    def write_cache(self, site: Site, original: Callable[..., None], first: Any, key: Tensor, *rest: Any) -> None:
        is_piece = get_forward_context().cudagraph_runtime_mode == CUDAGraphMode.PIECEWISE
        if len(key) <= MOST_TOKENS and not is_piece and torch.cuda.is_current_stream_capturing():
            self._fork(site, len(key))
        original(first, key, *rest)

    def _fork(self, site: Site, tokens: int) -> None:
        lengths, token_bytes = compat.cached_sequences(site.attention)
        runs = spread(site.first, site.size), spread(site.second, site.size - site.first.nbytes)
        window = site.attention.sliding_window or 1 << 24
        self.stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self.stream):
            self.fetch(site.blocks, *runs, lengths[:tokens], window, MOST_CACHE_BYTES // token_bytes)
        self.is_forked = True
        self.tokens.add(tokens)

    def end_capture(self, original: Callable[[Any], None], graph: Any) -> None:
        if self.is_forked:
            torch.cuda.current_stream().wait_stream(self.stream)
            self.is_forked = False
        original(graph)


def concerns(model: nn.Module, load: state.Load) -> bool:
    return bool(weights.prepared_layers(model)) and not load.is_draft


def obstacle(model: nn.Module, load: state.Load) -> Refusal | None:
    """Offloaded weights lie on the host, or move. Ranks that wait for each other have not been measured."""
    parallel, megabytes = load.config.parallel_config, BEFORE_AN_MLP[0] // 1_000_000
    reasons = {
        f"the GPU is {load.arch}, not sm_90": load.arch != "sm_90",
        "the engine has several ranks or microbatches": parallel.world_size_across_dp > 1 or parallel.use_ubatching,
        "weights are offloaded": compat.offloads(load.config),
        "there are no full CUDA graphs": not load.config.compilation_config.cudagraph_mode.has_full_cudagraphs(),
        f"no layer has FlashAttention with {megabytes} MB of dense weights after it": not sites(model),
    }
    return next((Refusal(reason, False) for reason, holds in reasons.items() if holds), None)


def capture(original: Callable[..., Any], worker: Any) -> Any:
    engine = state.of(worker.vllm_config)
    if not (found := sites(worker.get_model()) if engine and engine.is_on("prefetch") else []):
        return original(worker)
    branch, end = _Branch(found[0].first.device), torch.cuda.CUDAGraph.capture_end
    with contextlib.ExitStack() as stack:
        stack.enter_context(
            mock.patch.object(torch.cuda.CUDAGraph, "capture_end", lambda graph: branch.end_capture(end, graph))
        )
        for site in found:
            for owner, name in ((site.attention.impl, "do_kv_cache_update"), (site.attention, "mx_rotary")):
                if hasattr(owner, name):
                    write = functools.partial(branch.write_cache, site, getattr(owner, name))
                    stack.enter_context(mock.patch.object(owner, name, write))
        result = original(worker)
    if branch.tokens:
        line = "mx-fusion: %d layers prefetch weights during attention, in steps of up to %d tokens"
        logger.info(line, len(found), max(branch.tokens))
    return result
