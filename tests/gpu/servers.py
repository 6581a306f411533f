"""Small vLLM servers, several of which fit on one GPU."""

import json

from fusion_passes.compare import text
from fusion_passes.compare.server import Server


def start(model, log, ours, timeout, flags=(), environment=None):
    """The KV cache has a fixed size, because vLLM's memory profiling cannot share a GPU."""
    compilation = {"cudagraph_capture_sizes": [1, 32, 64]}
    if ours:
        compilation |= {"cudagraph_mode": "FULL_AND_PIECEWISE", "custom_ops": ["+rms_norm", "+silu_and_mul"]}
    options = {
        "--max-model-len": 1024,
        "--max-num-seqs": 64,
        "--max-num-batched-tokens": 2048,
        "--gpu-memory-utilization": 0.02,
        "--kv-cache-memory-bytes": 1 << 30,
        "--compilation-config": json.dumps(compilation),
    }
    words = [*(str(word) for pair in options.items() for word in pair), "--no-enable-prefix-caching", *flags]
    return Server(model, log, ours, words, {"OMP_NUM_THREADS": "2", **(environment or {})}, timeout=timeout)


def passages(model, count):
    from transformers import AutoTokenizer

    tokens = AutoTokenizer.from_pretrained(model)(text.bundled(), add_special_tokens=False, verbose=False)["input_ids"]
    assert len(tokens) >= count * text.LONGEST
    return text.cut(tokens, count)


def ask(server, question, tokens=48):
    messages = [{"role": "user", "content": question}]
    reply = server.post("/v1/chat/completions", messages=messages, max_tokens=tokens, temperature=0)
    return reply["choices"][0]["message"]["content"]
