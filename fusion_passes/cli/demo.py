"""Compile a small gated MLP, or a Hugging Face model, and show what the pass does to it."""

import argparse
import copy
import functools
import os
from collections import Counter
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

import fusion_passes
import mx_kernels as mx
from fusion_passes.catalog import configs
from fusion_passes.cli import arguments, generation
from fusion_passes.cli.recording import Recorder, print_profile, relative_error
from mx_kernels.build import machine
from mx_kernels.holder import Holder
from mx_kernels.models import files, selection
from mx_kernels.spec import formats
from mx_kernels.tools import timing

_HIDDEN, _INTERMEDIATE = 1024, 2816
_ROWS = (64, 1, 32, 33, 512)
_PREFILL = 64
_TIMED_CALLS = 50
_PROMPT = "In two or three sentences, and in words that a child would understand, explain why the sky is blue."


class GatedMLP(nn.Module):
    def __init__(self, hidden: int, intermediate: int) -> None:
        super().__init__()
        self.norm = nn.RMSNorm(hidden, eps=1e-6)
        self.gate_up = nn.Linear(hidden, 2 * intermediate, bias=False)
        self.down = nn.Linear(intermediate, hidden, bias=False)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        gate, up = self.gate_up(self.norm(x)).chunk(2, dim=-1)
        return self.down(F.silu(gate) * up)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--model", help="a Hugging Face name or folder, to quantize, compile and generate text with")
    arguments.add_formats(parser)
    parser.add_argument("--prompt", default=_PROMPT, help="what to ask the model")
    parser.add_argument("--max-new-tokens", type=arguments.positive, default=48, help="default: %(default)s")
    parser.add_argument("--profile", action="store_true", help="list the kernels of a prefill and of a decode step")


def _built_in(args: argparse.Namespace, device: torch.device) -> None:
    torch.manual_seed(0)
    original = GatedMLP(_HIDDEN, _INTERMEDIATE).to(device, torch.bfloat16)
    mx.quantize_model(model := copy.deepcopy(original), args.weights, args.activations)
    inputs = {m: torch.randn(m, _HIDDEN, device=device, dtype=torch.bfloat16) for m in _ROWS}
    for x in inputs.values():
        torch._dynamo.maybe_mark_dynamic(x, 0)
    print(f"Compiling a gated MLP of {_HIDDEN} x {_INTERMEDIATE} with {args.weights} weights ...", flush=True)
    recorder = Recorder()
    fused = recorder.compile(model)
    fused(inputs[_ROWS[0]])
    print(f"\nBefore:\n{recorder.before}\n\nAfter:\n{recorder.after}\n\n{recorder.report.summary()}\n")

    unfused = torch.compile(model, options=fusion_passes.inductor_options(disable="act,norm", strict=False))
    down = recorder.report.gemms[-1]
    table = []
    for m, x in sorted(inputs.items()):
        row, y = {"M": str(m), "backend": down.backend(m)}, fused(x)
        if device.type == "cpu":
            row["on sm_90"] = mx.select_backend("sm_90", args.weights, m, down.n, down.k)
        row["error vs unfused"] = f"{relative_error(y, model(x)):.1e}"
        row["error vs bf16"] = f"{relative_error(y, original(x)):.1e}"
        if device.type == "cuda":
            graphs = [timing.capture([functools.partial(each, x)] * _TIMED_CALLS) for each in (unfused, fused)]
            for title, total in zip(("unfused us", "fused us"), timing.replay_times(graphs), strict=True):
                row[title] = f"{total / _TIMED_CALLS:.1f}"
        table.append(row)
    for cells in (table[0], *(row.values() for row in table)):
        print("".join(cell.rjust(max(len(title), 9) + 2) for title, cell in zip(table[0], cells, strict=True)))
    print("\nErrors are relative L2." + (" Times are CUDA-graph replays." if device.type == "cuda" else ""))
    for m in (_PREFILL, 1) if args.profile else ():
        print_profile(f"a call with M = {m}", functools.partial(fused, inputs[m]), device)


def _load(args: argparse.Namespace, device: torch.device) -> Any:
    """An MX checkpoint keeps its own bytes, and any other is quantized."""
    folder = files.folder_of(args.model, None, weights=False)
    if files.quantization_config(folder):
        return mx.load_model(args.model, activations=args.activations).to(device)
    if any(folder.glob("model*.safetensors")):
        files.Tensors(folder)  # It names a damaged file, which transformers does not.
    loader = configs.transformers().AutoModelForCausalLM
    model = loader.from_pretrained(os.path.expanduser(args.model), dtype=torch.bfloat16).to(device)
    has_experts = any(map(selection.is_experts, model.modules()))
    for name, reason in mx.quantize_model(model, args.weights, args.activations, experts=has_experts).items():
        print(f"Left {name} alone: {reason}")
    return model


def _hugging_face(args: argparse.Namespace, device: torch.device) -> None:
    model = _load(args, device)
    tokenizer = configs.transformers().AutoTokenizer.from_pretrained(os.path.expanduser(args.model))
    if tokenizer.chat_template:
        chat = [{"role": "user", "content": args.prompt}]
        prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=True)["input_ids"]
    else:
        prompt = tokenizer(args.prompt)["input_ids"]
    if len(prompt) < generation.DECODE_TOKENS:
        raise ValueError(f"--prompt {args.prompt!r} is shorter than {generation.DECODE_TOKENS} tokens")

    weights = " and ".join(sorted({layer.weights for layer in model.modules() if isinstance(layer, Holder)}))
    if not weights:
        raise ValueError(f"{args.model} has no layer that can be an MXLinear")
    print(f"Compiling {type(model).__name__} with {weights} weights, once for prefill and decode ...", flush=True)
    decoder = generation.Decoder(model, formats.round_up(max(len(prompt) + args.max_new_tokens, _PREFILL), 16))
    expected = generation.feed(decoder, prompt, len(prompt), device)
    recorder = Recorder()
    compiled = recorder.compile(decoder)
    logits = generation.feed(compiled, prompt, len(prompt), device)
    report = recorder.report
    fused, found = (Counter(site.kind for site in sites) for sites in (report.fused, report.fused + report.skipped))
    print(f"Fused {fused['act']} of {found['act']} MLP sites and {fused['norm']} of {found['norm']} norm sites.")
    for reason, count in Counter(f"{site.reason} ({site.source})" for site in report.skipped).items():
        print(f"  {count} skipped: {reason}")
    for gemm, count in Counter(map(str, report.gemms)).items():
        print(f"  {count} GEMMs of {gemm}")
    print(f"The logits differ from the uncompiled MX model's by {relative_error(logits, expected):.1e} (relative L2).")

    stops = model.generation_config.eos_token_id
    stops = stops if isinstance(stops, list) else [stops]
    answer = list(generation.generate(compiled, prompt, args.max_new_tokens, stops, device))
    print(f"\n> {args.prompt}\n{tokenizer.decode(answer)}")
    for title, m in (("a prefill", _PREFILL), ("a decode step", generation.DECODE_TOKENS)) if args.profile else ():
        call = functools.partial(generation.feed, compiled, (prompt * _PREFILL)[:_PREFILL], m, device)
        print_profile(f"{title} (M = {m})", call, device)


@torch.no_grad()
def run(args: argparse.Namespace) -> None:
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    if device.type == "cpu":
        print("No GPU: the pass runs as it would on one, but the PyTorch reference computes every MX operator.")
    else:
        print(f"{torch.cuda.get_device_name()} ({machine.device_arch(device)}). The first run builds the kernels.")
    (_built_in if args.model is None else _hugging_face)(args, device)
