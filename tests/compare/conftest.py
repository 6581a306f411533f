import json
import urllib.error
import urllib.request
import zlib
from pathlib import Path

import pytest

from fusion_passes.compare import bench, server
from tests.compare.harness import Harness


def stand_in_bench(words, log, timeout):
    """``vllm bench serve``, with the times that the server says it took. The plugin's tests run the real one."""
    options = dict(zip(words[::2], words[1::2], strict=False))
    ids = list(json.loads(Path(options["--tokenizer"], "tokenizer.json").read_text())["model"]["vocab"].values())
    replies, errors = [], []
    for line in map(json.loads, Path(options["--dataset-path"]).read_text().splitlines()):
        prompt = [ids[zlib.crc32(f"{line['hash_ids']}{i}".encode()) % len(ids)] for i in range(line["input_length"])]
        body = {"prompt": prompt, "max_tokens": line["output_length"], "stream": True}
        request = urllib.request.Request(f"{options['--base-url']}/v1/completions", json.dumps(body).encode())
        try:
            with server._direct.open(request, timeout=timeout) as reply:
                replies.append(json.loads(reply.read().split(b"data: ")[-2]))
        except (urllib.error.URLError, ConnectionError) as error:
            errors.append(str(error))
    pace = max((each["pace"] for each in replies), default=1)
    return {
        "completed": len(replies),
        "errors": errors,
        "total_input_tokens": sum(each["usage"]["prompt_tokens"] for each in replies),
        "total_output_tokens": sum(each["usage"]["completion_tokens"] for each in replies),
        "output_throughput": 1000 * int(options["--max-concurrency"]) / pace,
        "mean_ttft_ms": 20 * pace,
        "mean_tpot_ms": pace,
    }


@pytest.fixture
def compare(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(bench, "run", stand_in_bench)
    return Harness(tmp_path, monkeypatch, capsys)
