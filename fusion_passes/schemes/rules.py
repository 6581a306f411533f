"""Whether a layer runs on our kernels or stays with vLLM. The plugin and the command line both ask here."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from fusion_passes.schemes.gates import GATES
from fusion_passes.schemes.scheme import UNQUANTIZED, Scheme
from mx_kernels.plan.options import Options
from mx_kernels.spec.formats import BLOCK, weight_format

WEIGHT_ONLY = "the checkpoint is weight-only; set MX_FUSION_ACTIVATIONS=mxfp8 to quantize its activations"
_ASKED_16_BIT = "16-bit activations were asked for"


@dataclass(frozen=True)
class Refusal:
    reason: str
    is_fallback: bool
    """Whether strict mode makes it an error. Not if the user chose this, or the layer was never ours to take."""

    remedy: str = ""
    is_pinned: bool = False
    """Whether a backend flag is the cause. Published recipes set those for stock vLLM, so the user is warned."""

    def __str__(self) -> str:
        return self.reason

    def with_remedy(self) -> str:
        return "; ".join(filter(None, (self.reason, self.remedy)))


def _first(by_choice: dict[str, bool], fallbacks: dict[str, bool]) -> Refusal | None:
    refusals = (Refusal(reason, reason in fallbacks) for reason, holds in (by_choice | fallbacks).items() if holds)
    return next(refusals, None)


def _pinned(flag: str, backend: str) -> Refusal | None:
    refusal = Refusal(f"{flag} is {backend}", False, f"drop {flag} to run them on ours", is_pinned=True)
    return None if backend == "auto" else refusal


def _other_format(scheme: Scheme, arch: str, options: Options) -> dict[str, bool]:
    what = "not quantized" if scheme.weights == UNQUANTIZED.weights else f"{scheme.title}, which we do not read"
    return {
        f"the weights are {what}": not scheme.is_supported,
        f"NVFP4 is left alone on {arch}": scheme.weights == "nvfp4" and arch != "sm_90",
        f"FP8 is left alone on {arch}": scheme.weights == "fp8" and arch != "sm_90",
        "MX_FUSION_DISABLE names fp8": scheme.weights == "fp8" and "fp8" in options.disable,
    }


def _partial_blocks(sizes: Sequence[int], block: int) -> dict[str, bool]:
    return {f"a rank's {size} input features are not a multiple of {block}": size % block != 0 for size in sizes}


def _block(scheme: Scheme) -> int:
    """A shard of whole blocks can be padded to what our kernels need. One that cuts a block cannot."""
    return BLOCK if scheme.weights == "fp8" else weight_format(scheme.weights).block


def _expert_shards(scheme: Scheme, sizes: Sequence[int]) -> Refusal | None:
    """FP8 with no blocks is padded from any width. Of FP8's blocks a shard may cut one, which is then moved last."""
    if scheme.weights != "fp8":
        return _first({}, _partial_blocks(sizes, _block(scheme)))
    refusal = scheme.block and _first({}, _partial_blocks(sizes, max(BLOCK, scheme.block[1] // 2)))
    return replace(refusal, remedy="with --enable-expert-parallel, experts stay whole") if refusal else None


def dense_refusal(
    scheme: Scheme,
    arch: str,
    options: Options,
    *,
    backend: str = "auto",
    wants_16_bit: bool = False,
    sizes: Sequence[int] = (),
) -> Refusal | None:
    """Why a linear layer keeps vLLM's GEMM, or None if it takes ours.

    ``backend`` is the one that the user pinned in vLLM for this format, and ``wants_16_bit`` their request to leave
    activations unquantized. ``sizes`` holds this rank's K, if it is known.
    """
    forced = options.gemm_backend != "auto" or options.activations not in ("auto", scheme.weights)
    weight_only = {WEIGHT_ONLY: scheme.weight_only and options.activations == "auto"}
    return (
        _first(_other_format(scheme, arch, options), {})
        or _pinned("--linear-backend", backend)
        or _first({_ASKED_16_BIT: wants_16_bit}, weight_only)
        or _first({f"vLLM keeps its own GEMM on {arch}": arch != "sm_90" and not forced}, {})
        or _first({}, _partial_blocks(sizes, _block(scheme)))
    )


def experts_refusal(
    scheme: Scheme,
    arch: str,
    options: Options,
    *,
    activation: str = "silu",
    backend: str = "auto",
    wants_16_bit: bool = False,
    sizes: Sequence[int] = (),
) -> Refusal | None:
    """Why a layer of experts keeps vLLM's kernel, or None if it runs ``fused_experts``.

    ``activation`` is vLLM's name for it, and ``sizes`` holds this rank's H and I. The rest is as for a dense layer.
    """
    chosen = _other_format(scheme, arch, options) | {
        "MX_FUSION_DISABLE names moe": "moe" in options.disable,
        f"the GPU is {arch}, not sm_90": arch != "sm_90",
        _ASKED_16_BIT: wants_16_bit,
        "CuTeDSL is forced, and has no grouped GEMM": options.gemm_backend == "cutedsl",
    }
    fallbacks = {
        f"the activation is {activation}": activation not in GATES,
        "the experts' inputs are rotated": scheme.rotated,
        WEIGHT_ONLY: scheme.weight_only and options.activations == "auto",
    }
    return (
        _first(chosen, {})
        or _pinned("--moe-backend", backend)
        or _first({}, fallbacks | _partial_blocks(sizes[:1], BLOCK))
        or _expert_shards(scheme, sizes[1:])
    )


def quantize_refusal(k: int, is_tied: bool) -> Refusal | None:
    """Why a 16-bit layer that ``MX_FUSION_QUANTIZE`` names stays as it is, as far as a config can tell."""
    return _first(
        {}, {f"K = {k} is not a multiple of {BLOCK}": k % BLOCK != 0, "the weight is tied to another layer's": is_tied}
    )
