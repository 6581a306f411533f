"""The opening of ``explain``: how much of a model is ours, what fuses, and what would give more."""

import copy
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from fusion_passes.catalog import configs, expert_layers, families, projections, rewrites
from fusion_passes.catalog.placement import Model, Placed
from fusion_passes.cli.workload import print_section
from mx_kernels.plan import dispatch
from mx_kernels.plan.options import Options

TITLES = {
    "act": "activation with quantize",
    "norm": "norm with quantize",
    "router": "norm with router",
    "topk": "our choice of experts",
    "rotary": "rotary with KV cache write",
    "prefetch": "our GEMM for 16-bit projections",
}
_STATES = {True: "on", False: "off", None: "maybe"}


def _percent(share: float) -> str:
    """Only none and all read as 0% and 100%."""
    return f"{min(max(round(100 * share), 1), 99) if 0 < share < 1 else round(100 * share)}%"


@dataclass(frozen=True)
class Outcome:
    """What a server with these settings makes of a model. ``weights`` is a format to assume for it."""

    model: Model
    arch: str
    options: Options
    weights: str | None
    layers: Sequence[Placed]
    fusions: dict[str, rewrites.Verdict]

    @classmethod
    def of(cls, model: Model, arch: str, options: Options, weights: str | None = None) -> "Outcome":
        layers = list(model.layers(arch, options, weights))
        return cls(model, arch, options, weights, layers, rewrites.verdicts(model, layers, arch, options))

    @property
    def ours(self) -> list[Placed]:
        return [each for each in self.layers if each.refusal is None]

    @property
    def fused(self) -> set[str]:
        return {name for name, each in self.fusions.items() if each.is_on}

    def share(self, for_a_token: bool) -> float:
        """Of the weights that GEMMs multiply. A token uses only some of the experts.

        Each data-parallel rank has a copy of the dense layers, and a part of the experts.
        """
        config, count = self.model.config, families.expert_count(self.model.config)
        routed = (
            self.model.ranks / self.model.tp * (expert_layers.top_k(config) / count if count and for_a_token else 1)
        )
        ours, total = (
            sum(each.weights * (1 if each.linear else routed) for each in layers) for layers in (self.ours, self.layers)
        )
        if configs.size(config, "vocab_size") and not any(each.name == "lm_head" for each in self.layers):
            total += projections.output_head(config, self.model.tp).weights
        return ours / total if ours else 0

    def share_in_words(self) -> str:
        whole, used = (_percent(self.share(for_a_token)) for for_a_token in (False, True))
        return f"{whole} of the weights" + f", and {used} of those that a token uses" * (used != whole)


def _changes(now: Outcome) -> Iterator[tuple[str, Model, Options]]:
    """Each change that may give more."""
    model, options = now.model, now.options
    if options.disable:
        yield "unset MX_FUSION_DISABLE", model, replace(options, disable=())
    if options.activations == "auto" and any(
        each.scheme.is_supported and each.scheme.weight_only for each in now.layers
    ):
        words = "set MX_FUSION_ACTIVATIONS=mxfp8, since the checkpoint is weight-only"
        yield words, model, replace(options, activations="mxfp8")
    if model.ranks > 1 and not model.expert_parallel and any(each.refusal for each in now.layers if not each.linear):
        whole = copy.copy(model)
        whole.expert_parallel = True
        yield "serve with --enable-expert-parallel, so that experts stay whole", whole, options
    plain = (each.linear.kind for each in now.layers if each.linear and each.scheme.weights == "unquantized")
    has_plain_head = not (model.is_tied or any(each.name == "lm_head" for each in now.layers))
    kinds = {*filter(None, plain), *["head"] * bool(has_plain_head and configs.size(model.config, "vocab_size"))}
    if now.ours and kinds - {*options.quantize}:
        asked = tuple(sorted({*kinds, *options.quantize}))
        words = f"set MX_FUSION_QUANTIZE={','.join(asked)}, which quantizes those layers to MXFP8 as they load"
        yield words, model, replace(options, quantize=asked)


def _advice(now: Outcome) -> Iterator[str]:
    """A gain of under 1% in what a token uses is not worth a change."""
    for words, model, options in _changes(now):
        then = Outcome.of(model, now.arch, options, now.weights)
        gains = [then.share_in_words()] * (then.share(for_a_token=True) > now.share(for_a_token=True) + 0.01)
        gains += (TITLES[name] for name in TITLES if name in then.fused - now.fused)
        if gains:
            yield f"  {words}\n      gives {'; '.join(gains)}"
    (alone := copy.copy(now.model)).tp = 1
    whole = {each.name for each in alone.dense(now.arch, now.options, now.weights) if each.refusal is None}
    if any(each.refusal and each.name in whole for each in now.layers):
        yield "  use a smaller --tensor-parallel-size, so that each GPU holds whole blocks of the dense layers"
    if not any(each.scheme.is_supported for each in now.layers):
        yield "  serve an FP8, MXFP8, MXFP4 or NVFP4 checkpoint; `mx-fusion quantize` writes one from 16-bit weights"


def print_answer(now: Outcome) -> None:
    print(f"\nOn our kernels: {now.share_in_words()}")
    kinds = Counter(
        (
            "dense layers" if each.linear else "layers of experts",
            each.scheme.title,
            dispatch.default_activations(now.arch, each.scheme.format, now.options),
        )
        for each in now.ours
    )
    for (kind, weights, activations), count in kinds.items():
        print(f"  {count} {kind}: {weights}, with {activations} activations")
    if unknown := sum(not each.weights for each in now.layers):
        print(f"  That leaves out {unknown} blocks whose sizes the config does not give")
    rows = (
        f"  {_STATES[each.is_on]:6}{TITLES[name]}{': ' * bool(each.reason)}{each.reason}"
        for name, each in now.fusions.items()
    )
    print_section("Fusions in vLLM", list(rows))
    advice = list(_advice(now))
    print_section("To get more", advice and [*advice, "  Then check speed and accuracy with `mx-fusion compare`"])
