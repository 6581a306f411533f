"""The expert layers of published models."""

from dataclasses import replace
from typing import NamedTuple

from benchmarks.experts.gates import CLAMPED, OAI, SITU
from benchmarks.experts.layers import Shape
from mx_kernels.spec.formats import BLOCK, ceil_div


class Family(NamedTuple):
    shape: Shape
    format: str
    usual_tp: tuple[int, ...]


FP8_MODELS = {
    "Llama-4-Maverick-17B-128E-Instruct-FP8": Shape(experts=128, top_k=1, hidden=5120, intermediate=8192),
    "Mixtral-8x7B-Instruct-v0.1": Shape(experts=8, top_k=2, hidden=4096, intermediate=14336),
    "Qwen3-30B-A3B": Shape(experts=128, top_k=8, hidden=2048, intermediate=768),
    "DeepSeek-V3": Shape(experts=256, top_k=8, hidden=7168, intermediate=2048),
}
FAMILIES = {
    "gpt-oss-20b": Family(Shape(32, 4, 2880, 2880, OAI, biases=True, interleaved=True), "mxfp4", (2,)),
    "gpt-oss-120b": Family(Shape(128, 4, 2880, 2880, OAI, biases=True, interleaved=True), "mxfp4", (4, 8)),
    "Qwen3-30B-A3B": Family(FP8_MODELS["Qwen3-30B-A3B"], "mxfp4", (2,)),
    "DeepSeek-V4-Flash": Family(Shape(256, 6, 4096, 2048, CLAMPED), "mxfp4", (4,)),
    "DeepSeek-V4-Pro": Family(Shape(384, 6, 7168, 3072, CLAMPED), "mxfp4", (8,)),
    "DeepSeek-V4.1-Flash": Family(Shape(384, 6, 5120, 2304, CLAMPED), "mxfp4", (8,)),
    "MiniMax-M3": Family(Shape(128, 4, 6144, 3072, OAI), "mxfp8", (8,)),
    "Kimi-K3": Family(Shape(896, 16, 3584, 3072, SITU), "mxfp4", (8,)),
}
MODELS = FP8_MODELS | {name: each.shape for name, each in FAMILIES.items()}


def shards(model: str, tp: int) -> list[Shape]:
    """The ranks' distinct shapes. gpt-oss's loader deals out whole blocks, so that its last rank may get fewer."""
    shape = MODELS[model]
    first = ceil_div(shape.intermediate, tp * BLOCK) * BLOCK
    last = shape.intermediate - (tp - 1) * first
    if last != first and (last <= 0 or not model.startswith("gpt-oss")):
        raise ValueError(f"TP {tp} does not split {model}'s {shape.intermediate} columns into multiples of {BLOCK}")
    return [replace(shape, intermediate=size) for size in dict.fromkeys((first, last))]
