"""The serving benchmark's settings and worker, with vLLM's own configuration under them."""

from types import SimpleNamespace
from unittest import mock

from vllm.engine.arg_utils import EngineArgs
from vllm.v1.worker import gpu_worker

from benchmarks.serving import engines, worker


def prompt_graphs(folder, compilation):
    """The size of the graph that replays each timed prompt, or None."""
    config = EngineArgs(
        model=str(folder),
        skip_tokenizer_init=True,
        max_model_len=4096,
        max_num_batched_tokens=8192,
        compilation_config=compilation,
    ).create_engine_config()
    sizes = config.compilation_config.prefill_cudagraph_capture_token_sizes
    return [min((size for size in sizes if size >= prompt), default=None) for prompt in engines.FIRST_TOKEN_PROMPTS]


def launches(earlier, steps, requests):
    """A step is its tokens by request, and takes a second for each. Only ``steps`` are profiled."""
    clock = SimpleNamespace(now=0)

    def run_step(_, step):
        clock.now += step.total_num_scheduled_tokens

    def run(steps):
        for step in steps:
            ours.execute_model(
                SimpleNamespace(num_scheduled_tokens=step, total_num_scheduled_tokens=sum(step.values()))
            )

    with (
        mock.patch.multiple(gpu_worker.Worker, __init__=lambda _: None, execute_model=run_step),
        mock.patch.object(worker, "time", SimpleNamespace(perf_counter=lambda: clock.now)),
    ):
        ours = worker.Worker()
        run(earlier)
        ours.begin_host_profile()
        run(steps)
    return ours.launch_seconds(requests), ours.end_host_profile(requests)
