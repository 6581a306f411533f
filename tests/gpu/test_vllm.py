"""`vllm serve` with the flag, beside stock, on MX and NVFP4 copies of a small chat model such as SmolLM2-135M-Instruct.

Set MX_TEST_MODEL to its folder, and run this file without xdist. The servers that the selected tests need all start at
once. Logs and figures go to the folder MX_TEST_OUTPUT, and a server gets MX_TEST_TIMEOUT seconds to start.
"""

import contextlib
import json
import os
import re
import statistics
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path

import pytest

from fusion_passes.compare import accuracy, scores
from mx_kernels.build import jit
from mx_kernels.models.stream import quantize_checkpoint
from mx_kernels.plan import options
from tests.gpu import servers
from tests.gpu.engines import selected_names

MODEL = Path(os.environ.get("MX_TEST_MODEL", ""))
TIMEOUT = float(os.environ.get("MX_TEST_TIMEOUT", 600))
PASSAGES = 16
pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif("MX_TEST_MODEL" not in os.environ, reason="set MX_TEST_MODEL to a small chat model's folder"),
]


@dataclass(frozen=True)
class Setup:
    format: str
    stock: str | None = None
    """The setup to compare with; None for a stock one."""
    flags: tuple = ()
    environment: dict = field(default_factory=dict)


STRICT = {"MX_FUSION_STRICT": "1"}
SETUPS = {
    "stock8": Setup("mxfp8"),
    "stock4": Setup("mxfp4"),
    "stock_nv": Setup("nvfp4"),
    "mxfp8": Setup("mxfp8", "stock8", environment=STRICT),
    "mxfp4": Setup("mxfp4", "stock4", environment=STRICT),
    "nvfp4": Setup("nvfp4", "stock_nv", environment={**STRICT, "MX_FUSION_ACTIVATIONS": "mxfp8"}),
    "w4a4": Setup("mxfp4", "stock4", environment={**STRICT, "MX_FUSION_ACTIVATIONS": "mxfp4"}),
    "eager": Setup("mxfp8", "stock8", ("--enforce-eager",)),
    "invariant": Setup("mxfp8", "stock8", environment={**STRICT, "VLLM_BATCH_INVARIANT": "1"}),
    "no_rotary": Setup("mxfp8", "stock8", environment={**STRICT, "MX_FUSION_DISABLE": "rotary"}),
    "rotary": Setup("mxfp8", "no_rotary", environment=STRICT),
}


class Fleet:
    """Each server is scored as soon as it is up. One that fails fails only the tests that need it."""

    def __init__(self, names, folder, stack):
        self.folder, self.stack, self.figures = folder, stack, {}
        self.output = Path(os.environ.get("MX_TEST_OUTPUT", folder))
        self.output.mkdir(parents=True, exist_ok=True)
        self.layers = json.loads((MODEL / "config.json").read_text())["num_hidden_layers"]
        for format in {SETUPS[name].format for name in names}:
            quantize_checkpoint(MODEL, folder / format, format)
        pool = stack.enter_context(ThreadPoolExecutor(len(names)))
        self.servers = {name: self.start(name, name) for name in names}
        self.prompts = servers.passages(MODEL, PASSAGES)
        self.scores = {name: pool.submit(self.score, name) for name in names}

    def start(self, name, label):
        setup = SETUPS[name]
        flags = [*setup.flags, "--kv-cache-memory-bytes", str(1 << 28)]
        caches = {"VLLM_CACHE_ROOT": str(self.folder / "vllm"), "TRITON_HOME": str(self.folder)}
        log, ours = self.output / f"{label}.log", setup.stock is not None
        return self.stack.enter_context(
            servers.start(self.folder / setup.format, log, ours, TIMEOUT, flags, caches | setup.environment)
        )

    def score(self, name):
        self.servers[name].wait()
        return scores.prefill(self.servers[name], self.prompts)

    def ready(self, name):
        self.scores[name].result()
        return self.servers[name]

    def record(self, name, **figures):
        print(f"\n{name}: {figures}", flush=True)
        self.figures.setdefault(name, {}).update(figures)
        (self.output / "vllm.json").write_text(json.dumps(self.figures, indent=1))


@pytest.fixture(scope="module")
def fleet(request, tmp_path_factory):
    wanted = selected_names(request)
    names = [name for name in SETUPS if name in wanted | {SETUPS[each].stock for each in wanted}]
    with contextlib.ExitStack() as stack:
        yield Fleet(names, tmp_path_factory.mktemp("vllm"), stack)


def ask(server):
    return servers.ask(server, "What is the capital of France?", 24)


def fusion_line(server):
    return "\n".join(re.findall(r"mx-fusion: (fused .*)", server.log.read_text()))


@pytest.mark.parametrize("name", ["mxfp8", "mxfp4", "nvfp4", "w4a4"])
def test_every_site_fuses(fleet, name):
    fleet.record(name, log=(line := fusion_line(fleet.ready(name))))
    assert f"fused {fleet.layers} activation and {2 * fleet.layers} norm sites, skipped 0" in line
    assert "cutedsl" in line or "cutlass" in line
    assert "Op 'act_mul_and_quant'" not in fleet.servers[name].log.read_text()


@pytest.mark.parametrize(
    ("name", "bound"),
    [
        ("mxfp8", 1.02),
        ("mxfp4", 1.04),
        ("nvfp4", 1.03),
        ("w4a4", 3),
        ("eager", 1.02),
        ("invariant", 1.02),
    ],
)
def test_perplexity_is_near_stock(fleet, name, bound):
    """Stock keeps 16-bit activations on Hopper. 4-bit ones alone double a model this small's perplexity."""
    ours, stock = (fleet.scores[each].result() for each in (name, SETUPS[name].stock))
    figures = {"perplexity": accuracy.perplexity(ours), "stock_perplexity": accuracy.perplexity(stock)}
    fleet.record(name, **figures, kl=accuracy.distance(stock, ours).kl_mean.value)
    assert 1 / bound < figures["perplexity"] / figures["stock_perplexity"] < bound


@pytest.mark.parametrize("name", ["mxfp8", "mxfp4", "nvfp4", "eager", "invariant"])
def test_it_answers(fleet, name):
    fleet.record(name, answer=(answer := ask(fleet.ready(name))))
    assert "Paris" in answer


def continuations(server, prompts):
    """Each prompt's next tokens, and their log-probabilities."""
    choices = server.complete(prompts, temperature=0, max_tokens=16, logprobs=0, ignore_eos=True, return_token_ids=True)
    return [(choice["token_ids"], choice["logprobs"]["token_logprobs"]) for choice in choices]


@pytest.mark.parametrize(("name", "bound"), [("mxfp8", 0.25), ("mxfp4", 0.25), ("nvfp4", 0.25), ("w4a4", 1.5)])
def test_decode_agrees_with_prefill(fleet, name, bound):
    """Perplexity comes from large M alone. Decoding takes the other bucket, under CUDA graphs."""
    server = fleet.ready(name)
    for batch in (1, 16, 48):
        prompts = [fleet.prompts[index % PASSAGES][index : index + 64] for index in range(batch)]
        decoded = continuations(server, prompts)
        whole = scores.prefill(server, [prompt + tokens for prompt, (tokens, _) in zip(prompts, decoded, strict=True)])
        prefilled = [logprobs[token] for passage in whole for token, logprobs in passage[-16:]]
        pairs = zip((each for _, logprobs in decoded for each in logprobs), prefilled, strict=True)
        fleet.record(name, **{f"decode_gap_{batch}": (gap := statistics.fmean(abs(a - b) for a, b in pairs))})
        assert gap < bound


@pytest.mark.parametrize("name", ["rotary"])
def test_the_rotary_kernel_keeps_the_perplexity_and_the_answer(fleet, name):
    names = name, SETUPS[name].stock
    fused, apart = (accuracy.perplexity(fleet.scores[each].result()) for each in names)
    fleet.record(name, perplexity=fused, without=apart, answer=(answer := ask(fleet.ready(name))))
    logged = ["one kernel rotates" in fleet.servers[each].log.read_text() for each in names]
    assert logged == [True, False]
    assert fused == pytest.approx(apart, rel=0.01) and "Paris" in answer


@pytest.mark.parametrize("name", ["invariant"])
def test_a_reply_does_not_depend_on_its_batch(fleet, name):
    server = fleet.ready(name)
    prompts = [fleet.prompts[index % PASSAGES][index : index + 20] for index in range(48)]
    alone, *together = (continuations(server, prompts[:batch])[0] for batch in (1, 8, 48))
    assert together == [alone, alone]


def built_kernels():
    files = jit.cache_dir(options.resolve().cache_dir).rglob("*")
    return {path: path.stat().st_mtime_ns for path in files if path.suffix in (".cubin", ".o", ".so")}


@pytest.mark.parametrize("name", ["mxfp8"])
def test_a_warm_restart_compiles_no_kernel_of_ours(fleet, name):
    cold = fleet.ready(name)
    answer = ask(cold)
    for server in fleet.servers.values():
        server.stop()
    before = built_kernels()
    warm = fleet.start(name, f"{name}-warm")
    warm.wait()
    assert ask(warm) == answer
    changed = [path.name for path, written in built_kernels().items() if before.get(path) != written]
    fleet.record(name, kernel_files=len(before), built_on_warm_start=changed, warm_log=fusion_line(warm))
    assert before and not changed
    assert "] building " not in warm.log.read_text()
    assert fusion_line(warm) == fusion_line(cold)
