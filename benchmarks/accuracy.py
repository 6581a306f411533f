"""Perplexity and KL divergence under `vllm serve`, stock against ours: python -m benchmarks.accuracy --help"""

import argparse
import contextlib
import json
import math
import shlex
import statistics
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

from benchmarks.servers import Server
from mx_kernels.models.stream import quantize_checkpoint

TOP = 20
SIDES = ("stock", "ours")
Scores = list[tuple[int, dict[int, float]]]
"""For each position, the true token, and the log-probabilities of it and of the likeliest tokens."""


def passages(model: Path | str, count: int, length: int = 512, text: str | None = None) -> list[list[int]]:
    """Token ids. The default text is Python's language reference, which every installation has."""
    from transformers import AutoTokenizer

    text = text or "\n".join(topics[name] for name in ("types", "objects", "execmodel", "compound"))
    ids = AutoTokenizer.from_pretrained(model)(text, add_special_tokens=False, verbose=False)["input_ids"]
    if len(ids) < count * length:
        raise ValueError(f"the text has {len(ids)} tokens, too few for {count} passages of {length}")
    return [ids[start : start + length] for start in range(0, count * length, length)]


def score(server: Server, prompts: list[list[int]], **request: object) -> Scores:
    choices = server.post("completions", prompt=prompts, max_tokens=1, prompt_logprobs=TOP, **request)
    return [
        (token, {int(each): entry["logprob"] for each, entry in position.items()})
        for prompt, choice in zip(prompts, choices, strict=True)
        for token, position in zip(prompt[1:], choice["prompt_logprobs"][1:], strict=True)
    ]


def perplexity(scores: Scores) -> float:
    return math.exp(-statistics.fmean(position[token] for token, position in scores))


def kl_divergence(reference: Scores, other: Scores) -> float:
    """The mean over positions, with the tokens outside either side's likeliest counted as one: a close lower bound."""

    def at(left: dict[int, float], right: dict[int, float]) -> float:
        p, q = ([math.exp(side[token]) for token in sorted(left.keys() & right.keys())] for side in (left, right))
        pairs = zip([*p, 1 - sum(p)], [*q, 1 - sum(q)], strict=True)
        return sum(a * math.log(a / max(b, 1e-7)) for a, b in pairs if a > 1e-7)

    return statistics.fmean(at(left, right) for (_, left), (_, right) in zip(reference, other, strict=True))


def ask(server: Server, question: str, tokens: int = 48) -> str:
    messages = [{"role": "user", "content": question}]
    return server.post("chat/completions", messages=messages, max_tokens=tokens)[0]["message"]["content"]


def compare(
    model: Path | str,
    prompts: list[list[int]],
    logs: Path,
    groups: Sequence[Sequence[str]] = (SIDES,),
    questions: Sequence[str] = (),
    flags: Sequence[str] = (),
    environment: Mapping[str, str] | None = None,
    timeout: float = 900,
) -> dict[str, Any]:
    """The servers of each group of sides start at once."""
    scores = {}
    result: dict[str, Any] = {}
    for group in groups:
        with contextlib.ExitStack() as stack:
            servers = {
                side: stack.enter_context(Server(model, logs / f"{side}.log", side == "ours", flags, environment))
                for side in group
            }
            for side, server in servers.items():
                server.wait(timeout)
                scores[side] = score(server, prompts)
                result[f"perplexity, {side}"] = perplexity(scores[side])
                result |= {f"{question} ({side})": ask(server, question) for question in questions}
    if len(scores) == len(SIDES):
        result["KL of ours from stock"] = kl_divergence(scores["stock"], scores["ours"])
    return result


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="an MX checkpoint, or with --quantize the folder of an unquantized one")
    parser.add_argument("--quantize", choices=["mxfp8", "mxfp4"], help="measure a copy of the model in this format")
    parser.add_argument("--text", type=Path, help="a text file to score, in place of Python's language reference")
    parser.add_argument("--passages", type=int, default=16, help="how many passages of 512 tokens to score")
    parser.add_argument("--ask", nargs="+", default=[], metavar="QUESTION", help="also print a chat model's answers")
    parser.add_argument("--sides", nargs="+", choices=SIDES, default=SIDES)
    parser.add_argument("--together", action="store_true", help="start both servers at once, if the GPU holds two")
    parser.add_argument("--flags", default="", help="more flags for `vllm serve`")
    parser.add_argument("--timeout", type=float, default=900, help="seconds for a server to start")
    parser.add_argument("--output", type=Path, default=Path("accuracy-results"), help="a folder for JSON and logs")
    arguments = parser.parse_args()
    arguments.output.mkdir(parents=True, exist_ok=True)
    prompts = passages(arguments.model, arguments.passages, text=arguments.text and arguments.text.read_text())
    groups = [arguments.sides] if arguments.together else [[side] for side in arguments.sides]
    with tempfile.TemporaryDirectory() as scratch:
        model = arguments.model
        if arguments.quantize:
            quantize_checkpoint(model, model := Path(scratch, "model"), arguments.quantize)
        flags = shlex.split(arguments.flags)
        result = compare(model, prompts, arguments.output, groups, arguments.ask, flags, timeout=arguments.timeout)
    (arguments.output / "accuracy.json").write_text(json.dumps(result, indent=1))
    for name, each in result.items():
        print(f"{name}: {each:.4f}" if isinstance(each, float) else f"{name}: {each!r}")


if __name__ == "__main__":
    main()
