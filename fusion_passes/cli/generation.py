"""Greedy generation with a Hugging Face model through a single compiled graph."""

import inspect
from collections.abc import Callable, Collection, Iterator
from typing import Any

import torch
from torch import Tensor

Forward = Callable[[Tensor, Tensor], Tensor]


class Decoder:
    """A model with a key-value cache of fixed size, so that only the number of tokens varies between calls."""

    def __init__(self, model: Any, capacity: int) -> None:
        self.model, self.capacity = model, capacity
        self.cache: dict[int, tuple[Tensor, Tensor]] = {}
        self.keyword = "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"

    def __call__(self, tokens: Tensor, positions: Tensor) -> Tensor:
        """The logits after the last token. The first call allocates the cache, and so should not be compiled."""
        visible = torch.arange(self.capacity, device=tokens.device) <= positions[:, None]
        mask = torch.where(visible, 0.0, -torch.inf).to(self.model.dtype)[None, None]
        cache = {self.keyword: _CacheAt(self, positions)}
        return self.model(
            tokens[None], attention_mask=mask, position_ids=positions[None], logits_to_keep=1, **cache
        ).logits[0, -1]


class _CacheAt:
    """What attention layers call on a transformers cache."""

    def __init__(self, decoder: Decoder, positions: Tensor) -> None:
        self.decoder, self.positions = decoder, positions

    def get_seq_length(self, layer: int = 0) -> int:
        return 0

    def update(self, keys: Tensor, values: Tensor, layer: int, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        cache, capacity = self.decoder.cache, self.decoder.capacity
        if layer not in cache:
            empty = [each.new_zeros(*each.shape[:2], capacity, each.shape[3]) for each in (keys, values)]
            cache[layer] = empty[0], empty[1]
        return cache[layer][0].index_copy_(2, self.positions, keys), cache[layer][1].index_copy_(
            2, self.positions, values
        )


def feed(forward: Forward, tokens: list[int], count: int, device: torch.device) -> Tensor:
    """Runs the last ``count`` tokens."""
    given = torch.tensor(tokens[-count:], device=device), torch.arange(len(tokens) - count, len(tokens), device=device)
    for each in given:
        torch._dynamo.maybe_mark_dynamic(each, 0)
    return forward(*given)


DECODE_TOKENS = 2
"""A step repeats the token before the new one, because Dynamo would compile the model again for a size of 1."""


def generate(
    forward: Forward, prompt: list[int], limit: int, stops: Collection[int], device: torch.device
) -> Iterator[int]:
    tokens = list(prompt)
    for step in range(limit):
        tokens.append(int(feed(forward, tokens, DECODE_TOKENS if step else len(tokens), device).argmax()))
        if tokens[-1] in stops:
            return
        yield tokens[-1]
