"""Serving speed in vLLM, stock against ours: python -m benchmarks.serving --help

Every run is a fresh engine in its own process, and only one is ever measured at a time.
"""

import argparse
import json
import math
import multiprocessing
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import torch

import mx_kernels as mx
from benchmarks.servers import QUIET, TOGGLE, tail
from mx_kernels.models.stored import compressed_tensors

LLAMA_8B = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
    "max_position_embeddings": 8192,
    "rms_norm_eps": 1e-5,
    "dtype": "bfloat16",
}
LLAMA_8B_KV_GIB = 17
SIDES = {"A": "stock", "B": "ours"}
BATCHES = (1, 32, 64)


def use_random_weights(format: str) -> None:
    """vLLM's own dummy weights are zeros or uninitialised bytes, which give NaN or flattering times."""
    from vllm.model_executor.model_loader.dummy_loader import DummyModelLoader

    load_dummy = DummyModelLoader.load_weights

    def load(loader: Any, model: torch.nn.Module, config: Any) -> None:
        load_dummy(loader, model, config)
        torch.manual_seed(0)
        for name, module in model.named_modules():
            own = {key: each.data for key, each in module.named_parameters(recurse=False)}
            if (scales := own.get("weight_scale")) is not None:
                values = torch.randn(len(scales), scales.shape[1] * 32, dtype=torch.bfloat16, device=scales.device)
                targets = own.get("weight_packed", own.get("weight")), scales
                for target, quantized in zip(targets, mx.quantize(values * 0.02, format), strict=True):
                    target.copy_(quantized)
            elif "weight" in own:
                own["weight"].normal_(*((1, 0.1) if "norm" in name else (0, 0.02)))

    DummyModelLoader.load_weights = load


def wait_before_kv_cache(pipe: Connection) -> None:
    """Engines may load and compile side by side, but only the one being measured holds a KV cache."""
    from vllm.v1.executor.abstract import Executor

    initialize = Executor.initialize_from_config

    def gated(*args: Any, **kwargs: Any) -> Any:
        torch.cuda.empty_cache()
        pipe.send({"compiled": True})
        pipe.recv()
        return initialize(*args, **kwargs)

    Executor.initialize_from_config = gated


def generate(llm: Any, batch: int, prompt: int, output: int, **sampling: Any) -> tuple[float, list[Any]]:
    """Times one batch, and checks that every request was served in full."""
    from vllm import SamplingParams

    vocabulary = llm.llm_engine.model_config.get_vocab_size()
    prompts = [{"prompt_token_ids": [(i * 7919 + j * 31) % vocabulary for j in range(prompt)]} for i in range(batch)]
    settings = SamplingParams(temperature=0, max_tokens=output, ignore_eos=True, detokenize=False, **sampling)
    began = time.perf_counter()
    replies = llm.generate(prompts, settings, use_tqdm=False)
    elapsed = time.perf_counter() - began
    if (counts := [len(reply.outputs[0].token_ids) for reply in replies]) != [output] * batch:
        raise RuntimeError(f"asked for {batch} replies of {output} tokens, and got replies of {counts}")
    return elapsed, replies


def busiest_kernels(run: Callable[[], Any]) -> list[str]:
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        run()
    events = sorted(profile.key_averages(), key=lambda event: -event.device_time_total)[:14]
    return [f"{each.device_time_total / 1e3:8.2f} ms {each.count:6} calls  {each.key[:110]}" for each in events]


def measure(llm: Any, arguments: argparse.Namespace, report: Callable[[dict[str, Any]], None]) -> None:
    def seconds(*shape: int) -> float:
        return min(generate(llm, *shape)[0] for _ in range(arguments.repeats))

    length, steps = arguments.length, max(1, arguments.length // 8)
    report({"weights GiB": llm.collective_rpc(lambda worker: worker.model_runner.model_memory_usage)[0] / 2**30})
    for reply in generate(llm, 8, length, 4, logprobs=1)[1]:
        if not all(math.isfinite(each.logprob) for step in reply.outputs[0].logprobs for each in step.values()):
            raise RuntimeError("the logits are not finite")
    for batch in BATCHES:
        generate(llm, batch, 16, 4)
        decode = seconds(batch, 16, 16 + steps) - seconds(batch, 16, 16)
        report({f"decode ms/token, batch {batch}": decode / steps * 1e3})
    report({"prefill tok/s": 32 * length / seconds(32, length, 1)})
    report({"output tok/s": 64 * length / generate(llm, 64, length, length)[0]})
    if arguments.profile:
        shapes = {"decode, batch 1": (1, 1, 16), "decode, batch 64": (64, 1, 16), "prefill": (8, length, 1)}
        for name, shape in shapes.items():
            report({f"kernels in {name}": busiest_kernels(lambda shape=shape: generate(llm, *shape))})


def serve(
    model: str, format: str | None, side: str, arguments: argparse.Namespace, pipe: Connection, log: Path
) -> None:
    """The body of one engine's process. Strict mode stops ours if any layer is on a fallback or nothing fuses."""
    with log.open("w") as file:
        for stream in (sys.stdout, sys.stderr):
            os.dup2(file.fileno(), stream.fileno())
    os.environ.update(QUIET, VLLM_ENABLE_V1_MULTIPROCESSING="0", MX_FUSION_STRICT="1")
    from vllm import LLM

    settings = {
        "skip_tokenizer_init": True,
        "max_model_len": 2 * arguments.length + 32,
        "max_num_seqs": max(BATCHES),
        "enable_prefix_caching": False,
        **json.loads(arguments.engine),
    }
    compilation = {"cudagraph_capture_sizes": list(BATCHES), **settings.pop("compilation_config", {})}
    if side == "ours":
        compilation["custom_ops"] = [*compilation.get("custom_ops", []), TOGGLE]
    if format:
        use_random_weights(format)
        settings["load_format"] = "dummy"
    if arguments.kv_cache_gib:
        settings |= {"kv_cache_memory_bytes": int(arguments.kv_cache_gib * 2**30), "gpu_memory_utilization": 0.05}
    wait_before_kv_cache(pipe)
    llm = LLM(model, compilation_config=compilation, **settings)
    if side == "ours":
        lines = [line.partition("mx-fusion: ")[2] for line in log.read_text().splitlines() if "mx-fusion: " in line]
        if not lines:
            raise RuntimeError("the plugin did not run: install the package, so that vLLM finds its entry point")
        pipe.send({"fusion": lines[-1]})
    measure(llm, arguments, pipe.send)
    pipe.send({"done": True})


class Run:
    """One engine, as the parent process sees it."""

    def __init__(self, number: int, name: str, model: str, side: str, arguments: argparse.Namespace) -> None:
        self.label, self.began = f"{number}-{name}-{side}", time.monotonic()
        self.result: dict[str, Any] = {"model": name, "side": side}
        self.log = arguments.output / f"{self.label}.log"
        context = multiprocessing.get_context("spawn")
        self.pipe, theirs = context.Pipe()
        format = None if arguments.model else name
        self.process = context.Process(target=serve, args=(model, format, side, arguments, theirs, self.log))
        self.process.start()
        theirs.close()

    def until(self, key: str, deadline: float) -> None:
        """Collects figures until the engine reports ``key``. A failure is recorded, and ends only this run."""
        try:
            while not self.result.keys() & {key, "error"}:
                if not self.pipe.poll(max(0, deadline - time.monotonic())):
                    raise TimeoutError(f"timed out before it was {key}")
                self.result |= (news := self.pipe.recv())
                for name, each in news.items():
                    shown = "\n    ".join(["", *each]) if isinstance(each, list) else each
                    print(f"[{time.monotonic() - self.began:4.0f} s] {self.label} {name}: {shown}", flush=True)
        except (EOFError, OSError) as error:
            self.result["error"] = str(error) or "the engine exited"
            print(f"{self.label} FAILED: {self.result['error']}\n{tail(self.log)}", flush=True)
            self.stop()

    def stop(self) -> None:
        import psutil

        if self.process.is_alive():
            for child in psutil.Process(self.process.pid).children(recursive=True):
                child.kill()
            self.process.kill()
        self.process.join()


def table(results: list[dict[str, Any]]) -> str:
    """Means over each side's runs. The ratio is above 1 where ours is better."""
    lines = ["| Model | Measure | Stock | Ours | Ratio |", "|---|---|---|---|---|"]
    cells: dict[tuple[str, str], dict[str, list[float]]] = {}
    for result in results:
        for name, figure in result.items():
            if isinstance(figure, float):
                cells.setdefault((result["model"], name), {}).setdefault(result["side"], []).append(figure)
    for (model, name), sides in cells.items():
        stock, ours = (statistics.mean(sides.get(side, [math.nan])) for side in SIDES.values())
        ratio, digits = (ours / stock, 0) if "tok/s" in name else (stock / ours, 2)
        lines.append(f"| {model} | {name} | {stock:,.{digits}f} | {ours:,.{digits}f} | {ratio:.2f}x |")
    return "\n".join(lines)


def parse(argv: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("--model", help="an MX checkpoint, in place of Llama-3.1-8B's shapes with random weights")
    parser.add_argument("--formats", nargs="+", choices=["mxfp8", "mxfp4"], default=["mxfp8", "mxfp4"])
    parser.add_argument("--order", default="ABBA", help="the runs of each format: A is stock and B is ours")
    parser.add_argument("--together", type=int, default=1, help="how many engines load and compile at once")
    parser.add_argument(
        "--kv-cache-gib", type=float, help=f"{LLAMA_8B_KV_GIB} for the random model, else vLLM's choice"
    )
    parser.add_argument("--length", type=int, default=1024, help="tokens in each prompt, and in each long reply")
    parser.add_argument("--repeats", type=int, default=2, help="prefill and decode take the best of this many")
    parser.add_argument("--engine", default="{}", help="more arguments for vllm.LLM, as JSON")
    parser.add_argument("--profile", action="store_true", help="also list the busiest GPU kernels")
    parser.add_argument("--timeout", type=float, default=900, help="seconds for engines to compile, or one to measure")
    parser.add_argument("--output", type=Path, default=Path("serving-results"), help="a folder for JSON and logs")
    arguments = parser.parse_args(argv)
    if not arguments.order or set(arguments.order) - SIDES.keys():
        parser.error(f"--order {arguments.order!r} is not a string of A and B")
    if min(arguments.together, arguments.length, arguments.repeats) < 1:
        parser.error("--together, --length and --repeats must be 1 or more")
    arguments.kv_cache_gib = arguments.kv_cache_gib or (None if arguments.model else LLAMA_8B_KV_GIB)
    if arguments.together > 1 and not arguments.kv_cache_gib:
        parser.error("--together needs --kv-cache-gib, since engines that share a GPU cannot size their own caches")
    return arguments


def main(argv: list[str] | None = None) -> int:
    arguments = parse(argv)
    arguments.output.mkdir(parents=True, exist_ok=True)
    results: list[dict[str, Any]] = []
    with tempfile.TemporaryDirectory() as scratch:
        models = {Path(arguments.model).name: arguments.model} if arguments.model else {}
        for format in () if arguments.model else arguments.formats:
            (folder := Path(scratch, format)).mkdir()
            config = {**LLAMA_8B, "quantization_config": compressed_tensors(format)}
            (folder / "config.json").write_text(json.dumps(config))
            models[format] = str(folder)
        plan = list(enumerate((*model, SIDES[letter]) for model in models.items() for letter in arguments.order))
        for start in range(0, len(plan), arguments.together):
            runs = [Run(number, *each, arguments) for number, each in plan[start : start + arguments.together]]
            try:
                for run in runs:
                    run.until("compiled", run.began + arguments.timeout)
                for run in runs:
                    if "error" not in run.result:
                        run.pipe.send("measure")
                    run.until("done", time.monotonic() + arguments.timeout)
                    run.stop()
                    results.append(run.result)
                    (arguments.output / "serving.json").write_text(json.dumps(results, indent=1))
            finally:
                for run in runs:
                    run.stop()
    print(table(results))
    return int(any("error" in result for result in results))


if __name__ == "__main__":
    sys.exit(main())
