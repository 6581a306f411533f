"""The serving benchmark's vLLM worker. It waits its turn for a KV cache, and times steps where they run."""

import contextlib
import cProfile
import importlib
import pstats
import statistics
import time
from collections import Counter, defaultdict
from pathlib import Path
from typing import Any

import torch

import mx_kernels
from benchmarks import peers
from benchmarks.serving import engines
from fusion_passes.compare import worker
from fusion_passes.compare.random_weights import randomize
from fusion_passes.compare.server import plugin_lines

SETTLING_STEPS = 4
CYCLES_PER_SECOND = 2e9


def kernels_of(model: torch.nn.Module) -> str:
    """The classes that run the quantized layers, and for Humming's experts the type of their activations."""
    found = set()
    for layer in model.modules():
        method = getattr(layer, "scheme", None) or getattr(layer, "quant_method", None)
        method = getattr(method, "old_quant_method", method)  # LoRA wraps that of experts.
        if method is None or "Unquantized" in type(method).__name__:
            continue
        parts = method, *(getattr(method, name, None) for name in ("kernel", "fp8_linear", "experts_cls"))
        found |= {getattr(each, "__name__", type(each).__name__) for each in parts if each is not None}
        for name in ("humming_configs", "humming_metas"):
            found |= {f"{each.a_dtype} activations" for each in getattr(layer, name, {}).values()}
    return ", ".join(sorted(found))


def busy_times(spans: list[tuple[float, float, str]]) -> Counter[str]:
    """By name, from each kernel's start and end. One that overlaps an earlier one counts only for what it adds."""
    times: Any = Counter()
    reached = 0.0
    for start, end, name in sorted(spans):
        times[name] += max(0, end - max(start, reached))
        reached = max(reached, end)
    return times


def busiest_functions(profile: cProfile.Profile, requests: int) -> list[str]:
    """For one request: each function's own time, without that of what it calls."""
    found = pstats.Stats(profile).stats.items()  # type: ignore[attr-defined]
    rows = [(own, calls, f"{name} {Path(file).name}:{line}") for (file, line, name), (_, calls, own, *_) in found]
    rows.append((sum(row[0] for row in rows), sum(row[1] for row in rows), "in all"))
    rows.sort(reverse=True)
    return [f"{own / requests * 1e6:9.1f} us {calls / requests:8.1f} calls  {name}" for own, calls, name in rows[:40]]


class Worker(worker.Worker):
    watched, delay, current = 0, 0.0, None

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.launches: defaultdict[str, float] = defaultdict(float)
        self.host_profile: Any = contextlib.nullcontext()

    def load_model(self, **options: Any) -> None:
        """vLLM's warm-ups are skipped: the benchmark warms up what it will time."""
        job, code = engines.current_job(), Path(mx_kernels.__file__).resolve()
        if job.side == engines.BEFORE:
            if not code.is_relative_to(job.arguments.before.resolve()):
                raise RuntimeError(f"the side {job.side} runs {code}")
            self.fill = randomize  # The same values, with no call into the other checkout's reader of configs.
        if job.arguments.few_humming_kernels and job.side in engines.HUMMING_SIDES:
            peers.build_few_humming_kernels(engines.step_sizes(job), job.random.top_k)
        warmup: Any = importlib.import_module("vllm.model_executor.warmup.kernel_warmup")
        warmup._warmup_ll_bf16_router_gemm = lambda *_: None  # It serves no router with a bias.
        self.model_runner._dummy_sampler_run = lambda *_, **__: None
        super().load_model(**options)
        if hasattr(self.vllm_config.kernel_config, "enable_jit_warmup"):
            self.vllm_config.kernel_config.enable_jit_warmup = False
        if not job.measures and self.rank == 0:
            with engines.current_pipe() as pipe:
                pipe.send(self.describe() | {"done": True})
                pipe.recv()

    def initialize_from_config(self, kv_cache_config: Any) -> None:
        if self.rank == 0:
            torch.cuda.empty_cache()
            with engines.current_pipe() as pipe:
                pipe.send({"compiled": True})
                while pipe.recv() == "free":
                    pipe.send({"free": torch.cuda.mem_get_info()[0]})
        super().initialize_from_config(kv_cache_config)

    def describe(self) -> dict[str, Any]:
        job, kernels = engines.current_job(), kernels_of(self.get_model())
        fusion = engines.check_kernels(job, kernels, plugin_lines(job.log))
        found = {"kernels": kernels, "weights GiB": self.model_runner.model_memory_usage / 2**30}
        return found | ({"fusion": fusion} if fusion else {})

    def watch(self, batch: int, delay: float) -> None:
        """Records the steps that give one token to each of ``batch`` requests.

        With a delay, the GPU spins for so many seconds before each. The host then has the whole step queued before it
        begins, so that the time between its two events is the GPU's alone.
        """
        self.watched, self.delay = batch, delay
        self.starts: list[float] = []
        self.spans: list[tuple[Any, Any]] = []

    def execute_model(self, scheduler_output: Any) -> Any:
        tokens, requests = scheduler_output.total_num_scheduled_tokens, len(scheduler_output.num_scheduled_tokens)
        if 0 < self.watched == tokens == requests:
            self.starts.append(time.perf_counter())
            if self.delay:
                torch.cuda._sleep(int(self.delay * CYCLES_PER_SECOND))
                self.current = torch.cuda.Event(enable_timing=True)
                self.current.record()
        began = time.perf_counter()
        with self.host_profile:
            output = super().execute_model(scheduler_output)
        if requests == 1:
            self.launches[next(iter(scheduler_output.num_scheduled_tokens))] += time.perf_counter() - began
        return output

    def sample_tokens(self, grammar_output: Any) -> Any:
        output = super().sample_tokens(grammar_output)
        if (start := self.current) is not None:
            self.current, end = None, torch.cuda.Event(enable_timing=True)
            end.record()
            if not start.query():
                self.spans.append((start, end))
        return output

    def step_seconds(self) -> tuple[int, float | None]:
        """How many steps were seen, and the time of one. With a delay it is None if the host was never far ahead."""
        self.watched, starts = 0, self.starts[SETTLING_STEPS:]
        if not self.delay:
            return len(self.starts), (starts[-1] - starts[0]) / (len(starts) - 1) if len(starts) > 1 else None
        torch.cuda.synchronize()
        times = [start.elapsed_time(end) / 1e3 for start, end in self.spans]
        return len(self.starts), statistics.median(times) if 2 * len(times) > len(self.starts) else None

    def launch_seconds(self, requests: int) -> float:
        """The least time that the host took to queue the model's work for one of the last lone requests."""
        return min([*self.launches.values()][-requests:])

    def begin_host_profile(self) -> None:
        self.host_profile = cProfile.Profile()

    def end_host_profile(self, requests: int) -> list[str]:
        profile, self.host_profile = self.host_profile, contextlib.nullcontext()
        return busiest_functions(profile, requests)

    def begin_profile(self) -> None:
        self.kernel_profile = torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA])
        self.kernel_profile.start()

    def end_profile(self, steps: int) -> tuple[float, list[str]]:
        """For one step: the ms in which some kernel runs, and the busiest kernels."""
        torch.cuda.synchronize()
        self.kernel_profile.stop()
        events = [each for each in self.kernel_profile.events() if each.device_type.name == "CUDA"]
        times = busy_times([(each.time_range.start, each.time_range.end, each.name[:110]) for each in events])
        if not times:
            raise RuntimeError("the profiler saw no kernel")
        return times.total() / steps / 1e3, [f"{us / steps:9.1f} us  {name}" for name, us in times.most_common(24)]
