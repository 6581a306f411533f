"""A server that speaks vLLM's protocol for a toy language model, in place of ``fusion_passes/compare/launch.py``.

Its flags say how it behaves: ``--SIDE-NAME VALUE`` applies to one side. Like vLLM, it has a worker process, which here
leaves the process group and ignores SIGTERM. It appends what it does to ``--journal``, a JSON object a line.
"""

import argparse
import functools
import itertools
import json
import math
import os
import random
import runpy
import signal
import subprocess
import sys
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

VOCABULARY, BOS = 64, 63
launch = runpy.run_path(str(Path(__file__).parents[2] / "fusion_passes/compare/launch.py"))
BEHAVIOURS = {
    "pace": 1.0,  # seconds a token, as a reply reports them
    "prefill-noise": 0.0,
    "decode-noise": 0.0,
    "fault": "",
    "signal": "",  # WHEN:NAME, sent to the parent
}
UNFUSED = " is switched on, but nothing is fused: a reason"
REPORTS = {"idle": [": report for Toy", UNFUSED], "eager": [": 8 dense MXFP8 layers run on our GEMMs", UNFUSED]}


@functools.cache
def logprobs(previous, noise):
    """The next token's, the likeliest first."""
    own, error = random.Random(previous), random.Random(previous + 1000)
    logits = [3 * own.gauss(0, 1) + noise * error.gauss(0, 1) for _ in range(VOCABULARY)]
    total = math.log(sum(map(math.exp, logits)))
    return dict(sorted(((token, each - total) for token, each in enumerate(logits)), key=lambda pair: -pair[1]))


def top(previous, token, noise, count):
    everything = logprobs(previous, noise)
    return {token: everything[token], **dict(list(everything.items())[:count])}


def note(**event):
    with open(args.journal, "a") as file:
        file.write(json.dumps(event) + "\n")


def reach(stage):
    if own["signal"].startswith(f"{stage}:"):
        os.kill(os.getppid(), getattr(signal, own["signal"].partition(":")[2]))
        time.sleep(60)
    if own["fault"] == f"{stage}:hang":
        time.sleep(60)
    if own["fault"] == f"{stage}:crash":
        print("(EngineCore pid=1) ERROR 01-01 00:00:00 [core.py:1] torch.OutOfMemoryError: CUDA out of memory")
        print("(APIServer pid=2) Traceback\n" * 50 + "RuntimeError: Engine core initialization failed")
        os._exit(3)


def choice(index, prompt, request):
    found = {"index": index, "text": "", "token_ids": [], "logprobs": {"top_logprobs": []}}
    if count := request.get("prompt_logprobs"):
        found["prompt_logprobs"] = [None] + [
            {i: {"logprob": x} for i, x in top(previous, token, own["prefill-noise"], count).items()}
            for previous, token in itertools.pairwise(prompt)
        ]
    previous, draw = prompt[-1], random.Random(f"{request.get('seed')} {prompt}")
    for _ in range(request["max_tokens"] - (own["fault"] == "short")):
        everything = logprobs(previous, own["decode-noise"])
        (token,) = draw.choices(list(everything), list(map(math.exp, everything.values())))
        likeliest = top(previous, token, own["decode-noise"], request.get("logprobs") or 0)
        nan = own["fault"] == "nan"
        found["logprobs"]["top_logprobs"].append({f"token_id:{i}": None if nan else x for i, x in likeliest.items()})
        found["token_ids"].append(previous := token)
    return found


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *arguments):
        pass

    def send(self, content, status=200):
        data = (content if isinstance(content, str) else json.dumps(content)).encode()
        self.send_response(status)
        self.send_header("Content-Length", str(len(data)))
        self.end_headers()
        self.wfile.write(data)

    def do_GET(self):
        name = "another" if own["fault"] == "impostor" else settings["name"]
        card = {"id": name, "max_model_len": args.max_model_len}
        self.send({"data": [card]}, 200 if self.path == "/v1/models" else 404)

    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        note(path=self.path, request=request, key=self.headers["Authorization"])
        if self.path == "/tokenize":
            tokens = [each % BOS for each in request["prompt"].encode()]
            return self.send({"tokens": [BOS] * request["add_special_tokens"] + tokens})
        reach(stage := "load" if request.get("stream") else "score")
        if own["fault"] == f"{stage}:refuse":
            return self.send({"error": {"message": "the engine is dead"}}, 500)
        if stage == "score":
            return self.send({"choices": [choice(*each, request) for each in enumerate(request["prompt"])]})
        length = request["max_tokens"] - (own["fault"] == "short")
        usage = {"prompt_tokens": len(request["prompt"]), "completion_tokens": length}
        chunks = [*[{"choices": [{"text": "a"}]}] * length, {"choices": [], "usage": usage, "pace": own["pace"]}]
        self.send("".join(f"data: {json.dumps(each)}\n\n" for each in chunks) + "data: [DONE]\n\n")


class Server(ThreadingHTTPServer):
    request_queue_size = 128


if __name__ == "__main__":
    launch["end_with_parent"]()
    settings, parser = json.loads(sys.argv[1]), argparse.ArgumentParser()
    for side in ("stock", "ours"):
        for name, default in BEHAVIOURS.items():
            parser.add_argument(f"--{side}-{name}", dest=f"{side}-{name}", type=type(default), default=default)
    parser.add_argument("--journal")
    parser.add_argument("--max-model-len", type=int, default=65)
    args, _ = parser.parse_known_args(sys.argv[3:])
    own = {name: getattr(args, f"{'ours' if settings['ours'] else 'stock'}-{name}") for name in BEHAVIOURS}
    worker = subprocess.Popen(["sh", "-c", "trap '' TERM; exec sleep 100"], process_group=0)
    config = json.loads(Path(sys.argv[2], "config.json").read_text()) if settings["random_weights"] else None
    note(**settings, words=sys.argv[2:], pids=[os.getpid(), worker.pid], config=config)
    print("non-default args:", [word for word in sys.argv[3:] if "{" in word])
    reach("start")
    if settings["ours"] != (own["fault"] == "toggle"):
        for line in REPORTS.get(own["fault"], [": fused 2 activation and 4 norm sites, skipped 0"]):
            print(f"(EngineCore pid=1) INFO [summary.py:1] mx-fusion{line}")
    Server((launch["HOST"], settings["port"]), Handler).serve_forever()
