"""The host's microseconds for one call, which bound a step that no CUDA graph replays: python -m benchmarks.host_time

Calls are queued without waiting for the GPU, and few enough that its queue never fills.
"""

import argparse
import contextlib
import functools
import json
import os
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch
from torch import Tensor

import mx_kernels as mx
from benchmarks import arguments
from benchmarks.dense import blocks
from benchmarks.experts.layers import Checkpoint, Recipe, random_tokens
from benchmarks.experts.models import FAMILIES
from fusion_passes.compare.server import QUIET
from fusion_passes.fusion_pass import GENERATED
from mx_kernels.ops.moe import BoundExperts
from mx_kernels.plan import calls

CALLS, ROUNDS = 50, 15
WIDTH = 4096
EXPERTS = FAMILIES["gpt-oss-20b"].shape

Calls = Iterator[tuple[str, Callable[[], object]]]


def microseconds(call: Callable[[], object], device: torch.device) -> float:
    times = []
    for _ in range(ROUNDS):
        began = time.perf_counter()
        for _ in range(CALLS):
            call()
        times.append((time.perf_counter() - began) / CALLS * 1e6)
        torch.get_device_module(device).synchronize()
    return statistics.median(times)


def _linear(n: int, format: str, device: torch.device) -> mx.MXLinear:
    return mx.MXLinear(*mx.quantize(torch.randn(n, WIDTH, device=device, dtype=torch.bfloat16) * WIDTH**-0.5, format))


def _rows(tokens: int, device: torch.device) -> Tensor:
    return torch.randn(tokens, WIDTH, device=device, dtype=torch.bfloat16)


def _as_generated(operator: Any, key: object, given: tuple[Any, ...]) -> Callable[[], object]:
    return lambda: operator.sites[key](*given)


def lowered(format: str, tokens: int, device: torch.device) -> Calls:
    """Each of our operators in a compiled decoder layer, less its attention, called as the generated code calls it."""
    sizes = {"o": WIDTH, "gate_up": 2 * WIDTH, "down": WIDTH, "qkv": WIDTH}
    layers, gain = {name: _linear(n, format, device) for name, n in sizes.items()}, _rows(1, device)[0]

    def layer(x: Tensor, residual: Tensor) -> tuple[Tensor, Tensor]:
        x, residual = blocks.add_norm(*blocks.forward(layers, gain, layers["o"](x), residual), gain)
        return layers["qkv"](x), residual

    inputs = _rows(tokens, device), _rows(tokens, device)
    for each in inputs:
        torch._dynamo.maybe_mark_dynamic(each, 0)
    calls.forget()
    torch._dynamo.reset()
    with contextlib.ExitStack() as stack:
        spies = {
            each: stack.enter_context(mock.patch.object(each.sites, "bind", wraps=each.bind)) for each in GENERATED
        }
        torch.compile(layer, backend="mx_fusion", fullgraph=True)(*inputs)
    for operator, spy in spies.items():
        if spy.called:
            key, given = next(iter(operator.sites)), spy.call_args_list[0].args
            yield f"lowered {operator.overloadpacket.__name__}", _as_generated(operator, key, given)


def eager(format: str, tokens: int, device: torch.device) -> Calls:
    yield "MXLinear", functools.partial(_linear(WIDTH, format, device), _rows(tokens, device))


def experts(format: str, tokens: int, device: torch.device) -> Calls:
    """gpt-oss-20b's layer. vLLM calls a ``BoundExperts``, from inside its own operator."""
    layer = Checkpoint.random(EXPERTS, Recipe(format), device, distinct=2).prepare()
    (x, *routing), gating = random_tokens(tokens, EXPERTS, device), EXPERTS.gating._asdict()
    yield "fused_experts", functools.partial(mx.fused_experts, x, layer, *routing, **gating)
    yield "BoundExperts", functools.partial(BoundExperts(layer, gating=EXPERTS.gating), x.clone(), x, *routing)


@functools.cache
def _vllm_layer(device: torch.device) -> torch.nn.Module:
    os.environ.update(QUIET)
    from vllm import distributed
    from vllm.config import CompilationConfig, VllmConfig, set_current_vllm_config
    from vllm.model_executor.layers.linear import ReplicatedLinear
    from vllm.model_executor.layers.quantization.fp8 import Fp8Config
    from vllm.utils.torch_utils import set_default_torch_dtype

    config: Any = VllmConfig(compilation_config=CompilationConfig(mode=0, custom_ops=["all"]))
    with set_current_vllm_config(config), set_default_torch_dtype(torch.bfloat16):
        if not distributed.model_parallel_is_initialized():
            distributed.init_distributed_environment(1, 0, Path(tempfile.mkdtemp(), "ranks").as_uri(), 0, "gloo")
            distributed.initialize_model_parallel(backend="gloo")
        config.model_config = SimpleNamespace(dtype=torch.bfloat16)
        with device:
            layer = ReplicatedLinear(WIDTH, WIDTH, False, quant_config=Fp8Config(True, "dynamic"), return_bias=False)
        layer.weight.data.copy_(_rows(WIDTH, device))
        layer.weight_scale.data.fill_(WIDTH**-0.5)
        layer.quant_method.process_weights_after_loading(layer)
    return layer


def vllm(format: str, tokens: int, device: torch.device) -> Calls:
    """It quantizes each token and multiplies, as under ``--enforce-eager``."""
    yield "vLLM's linear layer", functools.partial(_vllm_layer(device), _rows(tokens, device))


GROUPS = {each.__name__: each for each in (lowered, eager, experts, vllm)}


def run(args: argparse.Namespace, device: torch.device) -> dict[str, dict[int, float]]:
    """A group that fails is reported, and the others go on."""
    results: dict[str, dict[int, float]] = {}
    for group in args.only:
        try:
            for format in ["fp8"] if group == "vllm" else args.formats:
                for tokens in args.tokens:
                    with torch.no_grad():
                        found = list(GROUPS[group](format, tokens, device))
                    with torch.no_grad() if args.no_grad else torch.inference_mode():
                        for name, call in found:
                            results.setdefault(f"{name}, {format}", {})[tokens] = round(microseconds(call, device), 1)
        except Exception as failure:
            print(f"{group} failed: {failure!r:.500}", flush=True)
        if args.output:
            args.output.write_text(json.dumps(results, indent=1))
    return results


def parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=list(GROUPS), default=list(GROUPS))
    parser.add_argument("--formats", nargs="+", choices=["mxfp8", "mxfp4"], default=["mxfp4"])
    parser.add_argument("--tokens", nargs="+", type=arguments.positive, default=[8, 1024])
    parser.add_argument(
        "--no-grad", action="store_true", help="call under no_grad, and not inference_mode as vLLM does"
    )
    parser.add_argument("--output", type=Path, help="a JSON file for the results")
    return parser.parse_args(argv)


def main(argv: Sequence[str] | None = None) -> None:
    args = parse(argv)
    if not torch.cuda.is_available():
        raise SystemExit("this benchmark needs a GPU")
    results = run(args, torch.device("cuda", torch.cuda.current_device()))
    print(f"{'host microseconds, by tokens':44}" + "".join(f"{tokens:8}" for tokens in args.tokens))
    for name, times in results.items():
        print(f"{name:44}" + "".join(f"{each:8.1f}" for each in times.values()))


if __name__ == "__main__":
    main()
