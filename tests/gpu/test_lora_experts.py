"""A small gpt-oss with two adapters on its experts, in one engine with CUDA graphs, against plain PyTorch.

The requests of both adapters and of none share every step. Run this file without xdist, and with -s for its figures.
"""

import functools
import importlib.util
import re
from typing import NamedTuple
from unittest import mock

import pytest
import torch

from benchmarks.serving import adapters
from mx_kernels.spec import experts as reference
from tests.gpu import engines
from tests.gpu.gpt_oss import DISTINCT, GptOss
from tests.gpu.test_moe_vllm import scores_of

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(importlib.util.find_spec("vllm") is None, reason="needs vLLM")]

BATCHES = {"mixed": (1, 0, 2, 2, 1, 0), "alone": (2,), "no adapter": (0, 0)}
"""Each request's adapter, or 0. vLLM has other kernels for a token or two, and other graphs for no adapter."""
PROMPT, DECODED, GAINS = 80, 48, (1.0, 1.0)
PHASES = {"prefill": (slice(-DECODED), 2), "decode": (slice(-DECODED, None), 4)}
"""The scores of each, and their bound in units of what MXFP8 activations cost in the reference."""


class Reply(NamedTuple):
    adapter: int
    tokens: list
    scores: torch.Tensor
    """The log-probability of each token after the first."""


def generate(folder, llm):
    """Each batch's replies, and how many graphs it replayed in decode."""
    import vllm
    from vllm.lora.request import LoRARequest

    settings = {"temperature": 0, "ignore_eos": True, "detokenize": False}
    graph, generator, found = torch.cuda.CUDAGraph, torch.Generator().manual_seed(0), {}
    for name, owners in BATCHES.items():
        prompts = torch.randint(1024, (len(owners), PROMPT), generator=generator).tolist()
        requests = [LoRARequest(str(each), each, str(folder / str(each))) if each else None for each in owners]
        given = [{"prompt_token_ids": each} for each in prompts]
        ask = functools.partial(llm.generate, given, lora_request=requests, use_tqdm=False)
        with mock.patch.object(graph, "replay", autospec=True, side_effect=graph.replay) as replay:
            scored, replies = ask(vllm.SamplingParams(max_tokens=1, prompt_logprobs=0, **settings)), []
            pieces = replay.call_count
            decoded = ask(vllm.SamplingParams(max_tokens=DECODED, logprobs=0, **settings))
        for owner, prompt, first, second in zip(owners, prompts, scored, decoded, strict=True):
            (output,) = second.outputs
            tokens, positions = [*prompt, *output.token_ids], [*first.prompt_logprobs[1:], *output.logprobs]
            scores = [position[token].logprob for token, position in zip(tokens[1:], positions, strict=True)]
            replies.append(Reply(owner, tokens, torch.tensor(scores)))
        found[name] = replies, replay.call_count - 2 * pieces  # Both calls replay the prompts.
    return found


def adapted(model, layers, quantized):
    """transformers' model in float32, with each layer's factors. One that is absent adds nothing."""

    def mlp(router, experts, factors, x):
        scores, ids = (x[0] @ router.weight.T + router.bias).topk(model.shape.top_k)
        out, biases = torch.zeros_like(x[0], dtype=torch.float64), experts.biases
        weights = [experts.values(each) for each in range(DISTINCT)]

        def project(rows, expert, down):
            inputs = reference.rounded(rows.float(), "mxfp8") if quantized else rows
            result = inputs @ weights[expert % DISTINCT][down].T + biases[down][expert]
            if pair := factors.get("down" if down else "gate_up"):
                a, b = (each[expert].to(rows) for each in pair)
                result += rows @ a.T @ (b if down else torch.cat([b[::2], b[1::2]])).T
            return result

        for expert in ids.unique().tolist():
            tokens, slots = torch.where(ids == expert)
            inner = reference.activate(project(x[0, tokens].double(), expert, False), model.shape.gating)
            out[tokens] += project(inner, expert, True) * scores.softmax(-1)[tokens, slots, None]
        return out[None].to(x.dtype), None

    found = model.reference(quantized)
    for layer, experts, factors in zip(found.model.layers, model.experts, layers, strict=True):
        layer.mlp.forward = functools.partial(mlp, layer.mlp.router, experts, factors)
    return found


def failures(model, drawn, batches):
    """Prints every figure. Medians, since a token near a tie may reach another expert.

    The engine must also be far nearer to the reference than to one with another adapter, or with half of the right one.
    """
    halves = {
        f"only {part} of {number}": [{part: each[part]} for each in drawn[number]]
        for number in (1, 2)
        for part in ("gate_up", "down")
    }
    rounded = {name: adapted(model, layers, True) for name, layers in (drawn | halves).items()}
    exact, found = {name: adapted(model, layers, False) for name, layers in drawn.items()}, []
    for batch, (replies, _) in batches.items():
        for number in sorted({each.adapter for each in replies}):
            own = [each for each in replies if each.adapter == number]
            rivals = [name for name in rounded if name != number and (name in drawn or name.endswith(str(number)))]
            models = exact[number], rounded[number], *(rounded[name] for name in rivals)
            plain, right, *wrong = (torch.stack([scores_of(each, reply.tokens) for reply in own]) for each in models)
            ours, cost = torch.stack([each.scores for each in own]), (right - plain)[:, :-DECODED].abs().median()
            for phase, (part, bound) in PHASES.items():
                error, *others = ((ours - each)[:, part].abs().median() for each in (right, *wrong))
                line = f"{batch}, adapter {number}, {phase}: {error:.4f} from the reference"
                print(f"{line}, and {min(others):.4f} from a wrong one; the format costs {cost:.4f}", flush=True)
                found += [] if error < bound * cost and 2 * error < min(others) else [line]
    return found


def test_each_request_gets_its_own_adapter(tmp_path):
    (model := GptOss()).write(tmp_path)
    drawn = {0: [{}, {}]} | {number: adapters.draw(model.config, number, GAINS) for number in (1, 2)}
    for number in (1, 2):
        adapters.write(tmp_path / str(number), drawn[number])
    arguments = {"enable_lora": True, "max_loras": 2, "max_lora_rank": adapters.RANK}
    arguments["compilation_config"] = engines.OUR_GRAPHS
    engine = engines.Engine("lora-experts", tmp_path, functools.partial(generate, tmp_path), True, arguments)
    try:
        batches = engine.result()
    finally:
        engine.stop()
    replays = {name: count for name, (_, count) in batches.items()}
    print("", *(line for line in engine.log.splitlines() if "mx-fusion" in line), f"replays: {replays}", sep="\n")
    assert not failures(model, drawn, batches)
    assert min(replays.values()) >= DECODED // 4
    assert re.search("on: .*graphs for longer prompts", engine.log)
    assert "2 MoE layers run fused_experts on cutlass, with vLLM's LoRA kernels" in engine.log
