"""One vLLM engine of the serving benchmark, in a process of its own.

It reports "compiled", and waits for its turn to take a KV cache. Then it reports "warm", and waits to be timed.
"""

import argparse
import functools
import importlib
import json
import math
import os
import sys
import time
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import torch

from benchmarks import random_models
from benchmarks.random_models import RandomModel
from benchmarks.servers import QUIET, TOGGLE

MEASURES = ("decode", "prefill", "output", "first-token")
BATCHES, EAGER_BATCHES = (1, 8, 32, 64), (1, 64)
FIRST_TOKEN_PROMPTS = (600, 1024, 2048)


@dataclass(frozen=True)
class Side:
    settings: dict[str, Any] = field(default_factory=dict)
    environment: dict[str, str] = field(default_factory=dict)
    marks: tuple[str, ...] = ()
    """What ``kernels_of`` must show."""


SIDES = {
    "stock": Side(),
    "humming": Side({"moe_backend": "humming"}, marks=("Humming", "bfloat16")),
    "humming-fp8": Side(
        {"moe_backend": "humming"},
        {"VLLM_HUMMING_INPUT_QUANT_CONFIG": '{"dtype": "float8e4m3"}'},
        ("Humming", "float8e4m3"),
    ),
    "fp8": Side({"quantization": "fp8"}, marks=("Fp8",)),
    "ours": Side(),
}


@dataclass(frozen=True)
class Job:
    name: str
    folder: str
    side: str
    eager: bool
    random: RandomModel | None
    kv_gib: float | None


def build_few_humming_kernels(token_counts: Collection[int], top_k: int) -> None:
    """Humming builds a kernel for every range of sizes, for minutes. Only a step that is not timed needs the others."""
    from humming import tune

    choose = tune._get_heuristics_config

    def few(layer: Any, size: int | None, *rest: Any) -> Any:
        if size is not None:
            return choose(layer, size, *rest)
        rows, last = (top_k, 65408) if layer.num_experts else (1, 8128)  # where its own tables end
        sizes = sorted({min(rows * tokens, last) for tokens in token_counts})
        edges = [0, *sizes[:-1], 1 << 30]
        return [
            [low, high, choose(layer, each, *rest)] for low, high, each in zip(edges, edges[1:], sizes, strict=False)
        ]

    tune._get_heuristics_config = few


def wait_before_kv_cache(pipe: Connection, job: Job) -> None:
    from vllm.v1.executor.abstract import Executor

    initialize = Executor.initialize_from_config

    def gated(*args: Any, **kwargs: Any) -> Any:
        if job.random:  # These take long to build, and serve no router with a bias.
            warmup: Any = importlib.import_module("vllm.model_executor.warmup.kernel_warmup")
            warmup._warmup_ll_bf16_router_gemm = lambda *_: None
        torch.cuda.empty_cache()
        pipe.send({"compiled": True})
        while pipe.recv() == "free":
            pipe.send({"free": torch.cuda.mem_get_info()[0]})
        return initialize(*args, **kwargs)

    Executor.initialize_from_config = gated


def kernels_of(model: torch.nn.Module) -> str:
    """The classes that run the quantized layers, and for Humming's experts the type of their activations."""
    found = set()
    for layer in model.modules():
        method = getattr(layer, "scheme", None) or getattr(layer, "quant_method", None)
        if method is None or "Unquantized" in type(method).__name__:
            continue
        parts = method, *(getattr(method, name, None) for name in ("kernel", "fp8_linear", "experts_cls"))
        found |= {getattr(each, "__name__", type(each).__name__) for each in parts if each is not None}
        for name in ("humming_configs", "humming_metas"):
            found |= {f"{each.a_dtype} activations" for each in getattr(layer, name, {}).values()}
    return ", ".join(sorted(found))


def check_kernels(job: Job, kernels: str, log: str) -> str:
    """Raises unless the engine runs what its side is named for. Returns what the plugin logged."""
    fusion = "; ".join(
        dict.fromkeys(line.partition("mx-fusion: ")[2] for line in log.splitlines() if "mx-fusion: " in line)
    )
    if job.side == "ours" and not fusion and "MxFusion" not in kernels:
        raise RuntimeError("the plugin did not run: install the package, so that vLLM finds its entry point")
    if job.side == "ours" and job.random and job.random.top_k and "run fused_experts" not in fusion:
        raise RuntimeError(f"the experts are not ours: {fusion}")
    if (job.side != "ours" and "MxFusion" in kernels) or not all(each in kernels for each in SIDES[job.side].marks):
        raise RuntimeError(f"the side {job.side} runs {kernels}")
    return fusion


def generate(
    llm: Any, temperature: float, batch: int, prompt: int, output: int, **sampling: Any
) -> tuple[float, list[Any]]:
    """Times one batch, and checks that every request was served in full."""
    from vllm import SamplingParams

    vocabulary = llm.llm_engine.model_config.get_vocab_size()
    prompts = [{"prompt_token_ids": [(i * 7919 + j * 31) % vocabulary for j in range(prompt)]} for i in range(batch)]
    settings = SamplingParams(temperature=temperature, max_tokens=output, ignore_eos=True, detokenize=False, **sampling)
    began = time.perf_counter()
    replies = llm.generate(prompts, settings, use_tqdm=False)
    elapsed = time.perf_counter() - began
    if (counts := [len(reply.outputs[0].token_ids) for reply in replies]) != [output] * batch:
        raise RuntimeError(f"asked for {batch} replies of {output} tokens, and got replies of {counts}")
    return elapsed, replies


def busiest_kernels(run: Callable[[], Any]) -> list[str]:
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        run()
    events = sorted(profile.key_averages(), key=lambda event: -event.device_time_total)[:24]
    return [f"{each.device_time_total / 1e3:8.2f} ms {each.count:6} calls  {each.key[:110]}" for each in events]


def figures(seconds: Callable[..., float], eager: bool, arguments: argparse.Namespace) -> Iterator[dict[str, float]]:
    """``seconds`` takes a batch size, the lengths of prompts and replies, and how many tries to take the best of."""
    length, repeats, measures = arguments.length, arguments.repeats, ("decode",) if eager else arguments.measures
    steps = max(1, length // (32 if eager else 8))
    for batch in (EAGER_BATCHES if eager else BATCHES) if "decode" in measures else ():
        decode = seconds(batch, 16, 8 + steps, repeats) - seconds(batch, 16, 8, repeats)
        yield {f"{'eager ' * eager}decode ms/token, batch {batch}": decode / steps * 1e3}
    for prompt in FIRST_TOKEN_PROMPTS if "first-token" in measures else ():
        yield {f"first token ms, prompt of {prompt}": seconds(1, prompt, 1, 3 * repeats) * 1e3}
    if "prefill" in measures:
        yield {"prefill tok/s": 32 * length / seconds(32, length, 1, repeats)}
    if "output" in measures:
        yield {"output tok/s": 64 * length / seconds(64, length, length, 1)}


def measure(llm: Any, job: Job, arguments: argparse.Namespace, pipe: Connection) -> None:
    """A greedy random model repeats one token, which would leave most experts idle. So one with experts samples."""
    run = functools.partial(generate, llm, float(bool(job.random and job.random.top_k)))
    for reply in run(8, 64, 4, logprobs=1)[1]:
        if not all(math.isfinite(each.logprob) for step in reply.outputs[0].logprobs for each in step.values()):
            raise RuntimeError("the logits are not finite")
    list(figures(lambda batch, prompt, output, _: run(batch, prompt, min(output, 3))[0], job.eager, arguments))
    pipe.send({"warm": True})
    pipe.recv()
    for figure in figures(lambda *shape: min(run(*shape[:3])[0] for _ in range(shape[3])), job.eager, arguments):
        pipe.send(figure)
    shapes = {"decode, batch 1": (1, 1, 16), "decode, batch 64": (64, 1, 16), "prefill": (8, arguments.length, 1)}
    for name, shape in shapes.items() if arguments.profile == [] or job.side in (arguments.profile or ()) else ():
        pipe.send({f"kernels in {name}": busiest_kernels(functools.partial(run, *shape))})


def settings_of(job: Job, arguments: argparse.Namespace) -> dict[str, Any]:
    """The arguments of ``vllm.LLM``."""
    first_token = "first-token" in arguments.measures
    settings = {
        "skip_tokenizer_init": True,
        "max_model_len": max(2 * arguments.length, max(FIRST_TOKEN_PROMPTS) * first_token, 64) + 32,
        "max_num_seqs": max(BATCHES),
        "enable_prefix_caching": False,
        "enforce_eager": job.eager,
        **SIDES[job.side].settings,
        **json.loads(arguments.engine),
    }
    captured = [*BATCHES, *(job.random.captured if job.random and first_token else ())]
    compilation = ({} if job.eager else {"cudagraph_capture_sizes": captured}) | settings.get("compilation_config", {})
    if job.side == "ours":
        compilation["custom_ops"] = [*compilation.get("custom_ops", []), TOGGLE]
    if job.random:
        settings["load_format"] = "dummy"
    if job.kv_gib:
        settings |= {"kv_cache_memory_bytes": int(job.kv_gib * 2**30), "gpu_memory_utilization": 0.01}
    return settings | {"compilation_config": compilation}


def serve(job: Job, arguments: argparse.Namespace, pipe: Connection, log: Path) -> None:
    """Strict mode stops ours if any layer is on a fallback or nothing fuses, as nothing need when it is eager."""
    with log.open("w") as file:
        for stream in (sys.stdout, sys.stderr):
            os.dup2(file.fileno(), stream.fileno())
    os.environ.update(QUIET | SIDES[job.side].environment, VLLM_ENABLE_V1_MULTIPROCESSING="0", MX_FUSION_STRICT="1")
    if job.eager:
        del os.environ["MX_FUSION_STRICT"]
    from vllm import LLM

    if job.random:
        random_models.use_random_weights()
        if arguments.few_humming_kernels and job.side not in ("ours", "fp8"):
            steps = {*BATCHES, *FIRST_TOKEN_PROMPTS, *job.random.captured, 128, 32 * arguments.length}
            build_few_humming_kernels(steps, job.random.top_k)
    wait_before_kv_cache(pipe, job)
    llm = LLM(job.folder, **settings_of(job, arguments))
    kernels, memory = llm.collective_rpc(
        lambda worker: (kernels_of(worker.get_model()), worker.model_runner.model_memory_usage)
    )[0]
    fusion = check_kernels(job, kernels, log.read_text())
    pipe.send({"kernels": kernels, "weights GiB": memory / 2**30} | ({"fusion": fusion} if fusion else {}))
    measure(llm, job, arguments, pipe)
    pipe.send({"done": True})
