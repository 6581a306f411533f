"""Puts a load on a server with ``vllm bench serve``, called in this process so that vLLM is imported only once.

Prompts are sent as token ids, so a server needs no tokenizer. No two rounds share one, so a prefix cache cannot help.
"""

import asyncio
import contextlib
import json
import logging
import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest import mock

from fusion_passes.compare.launch import HOST
from fusion_passes.compare.server import QUIET, Server
from fusion_passes.compare.speed import METRICS


def requests_for(load: int) -> int:
    """Two waves, so that the second's prompts arrive among other requests' decode steps."""
    return max(2 * load, 4)


@contextlib.contextmanager
def _output_to(log: Path) -> Iterator[None]:
    with (
        log.open("a", encoding="utf-8") as file,
        contextlib.redirect_stdout(file),
        contextlib.redirect_stderr(file),
        mock.patch.object(logging.getLogger("vllm"), "handlers", [logging.StreamHandler(file)]),
    ):
        yield


def run(words: Sequence[str], log: Path, timeout: float) -> dict[str, Any]:
    """The results of ``vllm bench serve WORDS``."""
    # Its client obeys a proxy's variables, and sends any OpenAI key that it finds.
    with mock.patch.dict(os.environ, QUIET, no_proxy=HOST, OPENAI_API_KEY=""):
        from vllm.benchmarks import serve
        from vllm.utils.argparse_utils import FlexibleArgumentParser

        with _output_to(log):
            serve.add_cli_args(parser := FlexibleArgumentParser())
            return asyncio.run(asyncio.wait_for(serve.main_async(parser.parse_args(list(words))), timeout))


@dataclass(frozen=True)
class Bench:
    folder: Path
    """Scratch space."""
    log: Path
    input_length: int
    output_length: int

    def use_tokens(self, tokens: Iterable[int]) -> None:
        """vLLM draws prompts from a tokenizer's vocabulary, so it is given one with just these ids."""
        vocabulary = {f"t{each}": each for each in sorted(set(tokens))}
        model = {"type": "WordLevel", "vocab": vocabulary, "unk_token": next(iter(vocabulary))}
        (self.folder / "tokenizer.json").write_text(json.dumps({"version": "1.0", "added_tokens": [], "model": model}))
        (self.folder / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": "PreTrainedTokenizerFast"}))

    def measure(self, server: Server, load: int, round: int) -> dict[str, float]:
        """Keeps ``load`` requests in flight. Every server gets the same prompts for one load and round."""
        count, trace = requests_for(load), self.folder / "trace.jsonl"
        request = {"timestamp": 0, "input_length": self.input_length, "output_length": self.output_length}
        trace.write_text("\n".join(json.dumps(request | {"hash_ids": [f"{load}-{round}-{i}"]}) for i in range(count)))
        options = {
            "base-url": server.url,
            "model": server.name,
            "tokenizer": self.folder,
            "dataset-name": "timed_trace",
            "dataset-path": trace,
            "timed-trace-chunk-hash-size": self.input_length,
            "num-prompts": count,
            "max-concurrency": load,
        }
        words = [word for name, each in options.items() for word in (f"--{name}", str(each))]
        try:
            result = run([*words, "--no-self-timed", "--save-detailed", "--disable-tqdm"], self.log, server.timeout)
        except TimeoutError:
            raise server.failure(f"did not serve {count} requests within the timeout of {server.timeout:g} s") from None
        if result["completed"] != count:
            cause = next(filter(None, result["errors"]), "no cause was given").strip().splitlines()[-1]
            raise server.failure(f"failed {count - result['completed']} of {count} requests: {cause}")
        served = result["total_input_tokens"], result["total_output_tokens"]
        if served != (asked := (count * self.input_length, count * self.output_length)):
            raise server.failure(f"took and gave {served} tokens, where {asked} were asked for")
        if not all(result[name] > 0 for name in METRICS):
            raise ValueError("each reply came in one piece, with no time between its tokens; raise --output-len")
        return {name: float(result[name]) for name in METRICS}
