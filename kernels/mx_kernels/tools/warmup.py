"""Lists the kernels that a model's layers will launch on an architecture, and builds them with no GPU."""

import dataclasses
import itertools
from collections.abc import Collection, Iterator
from concurrent.futures import ThreadPoolExecutor, as_completed
from typing import Any

import torch

from mx_kernels.backends import Fused, Problem
from mx_kernels.backends.experts import Layer
from mx_kernels.backends.hopper.cutedsl import plain
from mx_kernels.backends.hopper.cutlass import grouped as cutlass_grouped
from mx_kernels.backends.triton import expand, gemm, grouped, launch, moe, producers, rotary, router, top_k
from mx_kernels.backends.triton.launch import Variant
from mx_kernels.build import jit, machine
from mx_kernels.ops.router import is_wanted, takes
from mx_kernels.plan import dispatch
from mx_kernels.plan.options import Options
from mx_kernels.plan.support import Candidate
from mx_kernels.spec import formats
from mx_kernels.spec.experts import Gating

VENDORS = {"flashinfer": "FlashInfer", "aiter": "AITER"}
"""The backends that build their own kernels, on a GPU."""

Producer = str | tuple[str, float | None, float, float]
"""``norm``, or an activation with its limit, alpha and beta."""


def _require(module: str) -> None:
    if reason := machine.missing(module):
        raise RuntimeError(f"cannot build the kernels of {module}: {reason}")


def dense_problem(arch: str, weights: str, n: int, k: int, dtype: torch.dtype, options: Options) -> Problem:
    """That of a projection on this machine, if its weight folds."""
    activations = dispatch.default_activations(arch, weights, options)
    layout = dispatch.weight_layout(arch, weights, activations, n, k, options, machine.missing)
    stored = formats.payload_format(formats.get_format(activations), layout).name
    return Problem(arch, weights, stored, n, k, layout, dtype)


def libraries(problem: Problem, options: Options, **step: Any) -> list[jit.Build]:
    """The CUTLASS and CuTeDSL kernels that a problem's plan loads on this machine, or that of its ``Fused`` form."""
    chosen = dispatch.choose(problem, options, machine.missing)
    backends: Collection[Candidate] = chosen.reached if isinstance(problem, Layer) else (chosen.high, chosen.low)
    if step:
        backends = dispatch.fusing(problem := Fused(**vars(problem), **step), chosen, options)
    found = []
    for module in (
        dispatch.load_backend(each.kernels or each.module) for each in backends if each.layout == formats.FOLDED
    ):
        more = {"epilogue": "epilogue" not in options.disable} if module is cutlass_grouped else {}
        found += module.builds(problem, **more)
    return found


@dataclasses.dataclass
class Kernels:
    """What an architecture needs under some settings, for activations and outputs in ``dtype``."""

    arch: str
    dtype: torch.dtype
    options: Options
    needed: dict[jit.Build | Variant, None] = dataclasses.field(default_factory=dict)
    left_to: set[str] = dataclasses.field(default_factory=set)
    """The vendors whose GEMMs are needed too."""
    shares_inputs: bool = False
    """Whether projections such as q, k and v are separate, and so share a producer."""

    def add(self, weights: str, n: int, k: int, after: Collection[Producer]) -> None:
        """Adds a projection. ``after`` is what may be fused with its quantization.

        One that follows an activation is taken for an MLP's down, whose gate_up may apply that activation.
        """
        activations = dispatch.default_activations(self.arch, weights, self.options)
        layout = dispatch.weight_layout(self.arch, weights, activations, n, k, self.options)
        for each in (layout, "row_major") if self._may_stay_exact(layout) else (layout,):
            self._add_in_layout(weights, activations, n, k, each, after)

    def _may_stay_exact(self, layout: str) -> bool:
        """Whether a weight folds is known only from its values, so one that may not needs the kernels of both."""
        return layout == formats.FOLDED and not self.options.strict and self.options.gemm_backend == "auto"

    def forms(self, layer: Layer) -> list[Layer]:
        """A layer of experts, and the two halves in which it runs if some of them do not fold."""
        if not self._may_stay_exact(layer.weight_layout):
            return [layer]
        dtypes = *layer.routing_dtypes[:2], torch.int32
        folded = dataclasses.replace(layer, mapped=layer.mapped or layer.experts, routing_dtypes=dtypes)
        return [layer, folded, dataclasses.replace(folded, weight_layout="row_major")]

    def _add_in_layout(
        self, weights: str, activations: str, n: int, k: int, layout: str, after: Collection[Producer]
    ) -> None:
        stored = formats.payload_format(formats.get_format(activations), layout).name
        self._add_gemm(problem := Problem(self.arch, weights, stored, n, k, layout, self.dtype))
        if activations == "mxfp8":
            self._add_fused(problem, rounding="rceil")

        written = self.dtype, k, activations, layout
        sharing = dict.fromkeys([False, self.shares_inputs and layout == formats.FOLDED])
        variants = [each for shared in sharing for each in producers.variants("quantize", *written, shared=shared)]
        if weights in formats.FORMATS:
            variants += producers.variants("quantize", self.dtype, k, weights, "row_major")  # quantize_model's
        for gating in (each for each in after if isinstance(each, tuple)):
            variants += producers.variants("act", *written, more_constants=gating)
            self._add_fused(
                dataclasses.replace(problem, n=2 * k, k=formats.round_up(n, formats.BLOCK)), gating=Gating(*gating)
            )
        for weight_dtype in (self.dtype, torch.float32) if "norm" in after else ():  # Gemma's 1 + w is float32
            types = producers.norm_types(self.dtype, weight_dtype)
            for residual, shared in itertools.product((False, True), sharing):
                variants += producers.variants("norm", *written, "dense", types, (residual,), shared)
        self.needed |= dict.fromkeys(variants)

    def add_experts(self, layer: Layer) -> None:
        self.needed |= dict.fromkeys(moe.variants(layer, cutlass_grouped.activates(layer)).values())
        for backend in dispatch.choose(layer, self.options).reached:
            _require(backend.module)
            if backend.module == "triton":
                self.needed |= dict.fromkeys(grouped.variants(layer).values())
            else:
                self.needed |= dict.fromkeys(dispatch.load_backend(backend.kernels or backend.module).builds(layer))

    def add_projections(self, hidden: int) -> None:
        """The GEMM of 16-bit weights, and the norm before it."""
        is_chosen = self.options.gemm_backend in ("auto", "cutedsl") and not self.options.batch_invariant
        if self.arch == "sm_90" and is_chosen and "prefetch" not in self.options.disable:
            _require("hopper.cutedsl")
            self.needed |= dict.fromkeys(plain.builds(self.dtype))
            if takes(self.dtype, hidden):
                self.needed[router.variants(self.dtype, hidden)[0]] = None

    def add_rotary(self) -> None:
        if self.arch == "sm_90" and "rotary" not in self.options.disable:
            kinds = itertools.product((self.dtype, torch.float32), rotary.HEAD_SIZES, (False, True), (False, True))
            self.needed |= dict.fromkeys(rotary.variant(self.dtype, *each) for each in kinds)

    def add_router(self, k: int) -> None:
        if self.arch == "sm_90" and is_wanted(self.options) and takes(self.dtype, k):
            self.needed |= dict.fromkeys(router.variants(self.dtype, k))

    def add_top_k(self) -> None:
        if self.arch == "sm_90" and "topk" not in self.options.disable:
            kinds = itertools.product((self.dtype, torch.float32), top_k.WIDTHS)
            self.needed |= dict.fromkeys(itertools.starmap(top_k.variant, kinds))

    def _add_gemm(self, problem: Problem) -> None:
        chosen = dispatch.choose(problem, self.options)
        for module in (chosen.high.module, chosen.low.module):
            if module in VENDORS:
                self.left_to.add(VENDORS[module])
                continue
            _require(module)
            if module == "triton":
                self.needed |= dict.fromkeys(gemm.variants(problem, self.options))
            else:
                backend: Any = dispatch.load_backend(module)
                self.needed |= dict.fromkeys(backend.builds(problem))
            if (module, problem.weights) == ("hopper.cutlass", "nvfp4"):
                self.needed |= dict.fromkeys(expand.variants(problem.weights))

    def _add_fused(self, unfused: Problem, **step: Any) -> None:
        problem = Fused(**vars(unfused), **step)
        for each in dispatch.fusing(problem, dispatch.choose(unfused, self.options), self.options):
            self.needed |= dict.fromkeys(dispatch.load_backend(each.module).builds(problem))

    def _build_one(self, kernel: jit.Build | Variant) -> None:
        if isinstance(kernel, Variant):
            launch.compile_variant(kernel, self.arch)
        else:
            next(jit.ensure([kernel], self.options.cache_dir))

    def build(self, jobs: int) -> Iterator[None]:
        """Yields once for each kernel, when it is in its cache. The first failure stops those that have not begun."""
        slowest_first = sorted(self.needed, key=lambda kernel: isinstance(kernel, Variant))
        with launch.cached(), ThreadPoolExecutor(jobs) as pool:
            try:
                for done in as_completed([pool.submit(self._build_one, kernel) for kernel in slowest_first]):
                    yield done.result()
            finally:
                pool.shutdown(cancel_futures=True)
