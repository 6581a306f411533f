"""Asks a server for log-probabilities, as prefill computes them and as decode does."""

import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from fusion_passes.compare.launch import TOP
from fusion_passes.compare.server import Server

REPLY = 128


class Position(NamedTuple):
    token: int
    logprobs: dict[int, float]
    """Of that token, and of the likeliest ones."""


Scores = list[list[Position]]
"""For each passage, its positions."""


def _position(server: Server, token: int, logprobs: dict[int, Any]) -> Position:
    if not all(isinstance(each, int | float) and math.isfinite(each) for each in logprobs.values()):
        raise server.failure("gave log-probabilities that are not finite")
    return Position(token, logprobs)


def prefill(server: Server, passages: Sequence[Sequence[int]], **request: Any) -> Scores:
    """Every token but the first. One passage goes at a time, since vLLM sets no memory aside for a prompt's logits."""
    found = []
    for passage in passages:
        (choice,) = server.complete([passage], max_tokens=1, temperature=0, prompt_logprobs=TOP, **request)
        pairs = zip(passage[1:], choice["prompt_logprobs"][1:], strict=True)
        found.append([_position(server, token, {int(i): x["logprob"] for i, x in top.items()}) for token, top in pairs])
    return found


def replies(server: Server, prompts: Sequence[Sequence[int]], length: int, seed: int = 0) -> Scores:
    """Samples from the model's whole distribution, in one batch. Greedy replies would soon repeat themselves."""
    sampling = {"temperature": 1, "top_p": 1, "top_k": 0, "min_p": 0, "repetition_penalty": 1, "seed": seed}
    wanted = {"logprobs": TOP, "return_token_ids": True, "return_tokens_as_token_ids": True}
    found = []
    for choice in server.complete(prompts, max_tokens=length, ignore_eos=True, **sampling, **wanted):
        if len(choice["token_ids"]) != length:
            raise server.failure(f"gave {len(choice['token_ids'])} tokens of the {length} that were asked for")
        tops = (
            {int(name.removeprefix("token_id:")): each for name, each in top.items()}
            for top in choice["logprobs"]["top_logprobs"]
        )
        found.append([_position(server, *pair) for pair in zip(choice["token_ids"], tops, strict=True)])
    return found


def _opening(passage: Sequence[int]) -> Sequence[int]:
    return passage[: len(passage) // 2]


def decode(server: Server, passages: Sequence[Sequence[int]]) -> Scores:
    """Continues each passage's first half, in batches of 1, 2, 4 and so on, since the kernels differ by batch size."""
    length, found = min(REPLY, len(passages[0]) // 2), Scores()
    for power in itertools.count():
        if not (batch := passages[len(found) :][: 2**power]):
            break
        found += replies(server, [_opening(each) for each in batch], length, seed=power)
    return found


def rescore(server: Server, passages: Sequence[Sequence[int]], decoded: Scores) -> Scores:
    """What this server's prefill makes of the replies that ``decode`` got from another."""
    texts = [[*_opening(each), *(at.token for at in reply)] for each, reply in zip(passages, decoded, strict=True)]
    return [whole[-len(reply) :] for whole, reply in zip(prefill(server, texts), decoded, strict=True)]
