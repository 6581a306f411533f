"""Takes a problem, the options and a device to a plan: the backend and the tile for each M."""

import functools
import importlib
import logging
import sys
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any

import torch

from mx_kernels.backends import Direct, Fused, Launcher, Problem
from mx_kernels.backends.experts import Layer
from mx_kernels.build import jit, machine
from mx_kernels.plan import options as settings
from mx_kernels.plan import support, tuning
from mx_kernels.plan.options import Options
from mx_kernels.plan.support import Candidate
from mx_kernels.spec import formats

logger = logging.getLogger("mx_kernels")
_every_plan: list["Plan"] = []
"""Plans outlive ``forget``, since a captured graph may read a tensor that a backend's launcher holds."""


@dataclass(frozen=True)
class Buckets:
    """The backend for ``M <= low_m_max``, the one above, and why any that comes first was passed over."""

    low: Candidate
    high: Candidate
    low_m_max: int
    passed_over: tuple[str, ...] = ()
    few_tokens: int = 0
    """Up to this many tokens, a layer of experts goes to ``support.FEW_TOKENS`` instead."""

    def at(self, m: int) -> Candidate:
        return self.low if m <= self.low_m_max else self.high

    def over(self, lowest: int, highest: float) -> str:
        """The backend for a whole range of M, or "auto" if the choice must wait until run time."""
        if highest <= self.low_m_max:
            return self.low.name
        return self.high.name if lowest > self.low_m_max or self.low == self.high else "auto"

    @property
    def reached(self) -> tuple[Candidate, ...]:
        """The backends that some M goes to."""
        return (*dict.fromkeys([self.at(1), self.high]), *[support.FEW_TOKENS] * bool(self.few_tokens))

    def wanted(self, weight_layout: str) -> str | None:
        """The layout that an activation must have, or None if any will do. A folded weight needs one folded for it."""
        return weight_layout if weight_layout == formats.FOLDED else self.high.layout

    @property
    def fell_back(self) -> bool:
        return bool(self.passed_over)

    def for_experts(self) -> str:
        """In words, where M is the mean tokens for an expert."""
        low = f"{self.low.name} up to {self.low_m_max} tokens an expert, then " if self.low_m_max else ""
        few = f", or {support.FEW_TOKENS.name} for a batch of up to {self.few_tokens}" if self.few_tokens else ""
        return low + self.high.name + few


def _describe(problem: Problem) -> str:
    return f"{problem.weights} weights of N={problem.n}, K={problem.k} on {problem.arch}"


def _lack(candidate: Candidate, problem: Problem, options: Options, missing: Callable[[str], str | None]) -> str | None:
    """What this machine lacks for a backend. It needs no nvcc if the cache holds all the problem's kernels."""
    reason = missing(candidate.module)
    if reason is None or reason != machine.nvcc_obstacle():
        return reason
    builds = load_backend(candidate.kernels or candidate.module).builds(problem)
    if all(jit.cached(each, options.cache_dir) for each in builds):
        return None
    return f"{reason}; or fill the cache {jit.cache_dir(options.cache_dir)} with `mx-fusion warmup` on another machine"


def choose(problem: Problem, options: Options, missing: Callable[[str], str | None] = lambda module: None) -> Buckets:
    """The buckets of a problem. ``missing`` says why a backend's module cannot run; by default all can."""
    known = support.candidates(problem.arch, problem.weights)
    reasons = {each.name: _lack(each, problem, options, missing) or support.refusal(each, problem) for each in known}
    usable = [each for each in known if reasons[each.name] is None]
    if (forced := options.gemm_backend) != "auto":
        if reason := reasons.get(forced, f"{problem.arch} has no such backend"):
            raise RuntimeError(f"gemm_backend={forced!r} cannot run {_describe(problem)}: {reason}")
        usable = [each for each in usable if each.name == forced]
        return Buckets(usable[0], usable[0], 0)
    # A backend that has no kernel for the format was never in the running, so leaving it out is no fallback.
    expected = [each.name for each in known if problem.weights in each.formats]
    passed_over = tuple(f"{name}: {reasons[name]}" for name in expected if reasons[name])
    if not usable:
        raise RuntimeError(f"no backend can run {_describe(problem)}: {'; '.join(passed_over)}")
    high = next((each for each in usable if each.name == "cutlass"), usable[0])
    low = high if options.batch_invariant else usable[0]
    low_m_max = tuning.low_m_max(problem, options) if low != high else 0
    few = 0 if options.batch_invariant or low_m_max else support.few_tokens(problem)
    if few and (reason := missing(support.FEW_TOKENS.module)):
        few, passed_over = 0, (*passed_over, f"{support.FEW_TOKENS.name}: {reason}")
    return Buckets(low, high, low_m_max, passed_over, few)


def _fall_back(message: str, options: Options) -> None:
    if options.strict:
        raise RuntimeError(f"strict mode: {message}")
    logger.warning(message)


def follow_table(options: Options) -> None:
    """Keeps a new layer or graph from inheriting the plan that an older version of the table gave its shape."""
    if options.tuning_table:
        tuning.follow(options.tuning_table)


def buckets(problem: Problem, options: Options) -> Buckets:
    """The buckets on this machine, by the tuning table as it is now.

    A fallback is logged once, or is an error in strict mode.
    """
    follow_table(options)
    return _buckets(problem, options)


@functools.cache
def _buckets(problem: Problem, options: Options) -> Buckets:
    chosen = choose(problem, options, machine.missing)
    if chosen.fell_back:
        names = " and ".join(dict.fromkeys([chosen.low.name, chosen.high.name]))
        _fall_back(f"{_describe(problem)} fall back to {names} ({'; '.join(chosen.passed_over)})", options)
    return chosen


def weight_layout(
    arch: str,
    weights: str,
    activations: str,
    n: int,
    k: int,
    options: Options,
    missing: Callable[[str], str | None] = lambda module: None,
) -> str:
    """The layout in which to prepare a weight: that of the first backend that will be able to run it."""
    follow_table(options)
    for each in support.candidates(arch):
        layout = each.layout or "row_major"
        problem = Problem(arch, weights, activations, n, k, layout)
        if options.gemm_backend in ("auto", each.name) and not (support.refusal(each, problem) or missing(each.module)):
            return layout
    return "row_major"


def default_activations(arch: str, weights: str, options: Options) -> str:
    """MXFP4 activations only where the hardware multiplies them natively: elsewhere they are no faster, and coarser."""
    if options.activations != "auto":
        return options.activations
    native = any(each.module in ("flashinfer", "aiter") for each in support.candidates(arch))
    return weights if native and weights in formats.FORMATS else "mxfp8"


def select_backend(
    arch: str, weights: str, m: int, n: int, k: int, *, activations: str | None = None, **options: object
) -> str:
    """The name of the backend that runs an ``[m, k]`` by ``[n, k]`` GEMM on ``arch``, with everything installed.

    This depends on its arguments and the settings alone, and needs no GPU.
    """
    arch, resolved = support.canonical_arch(arch), settings.resolve(activations=activations, **options)
    formats.gemm_format(weights)
    for name, value, least in (("m", m, 0), ("n", n, 1), ("k", k, 1)):
        if not isinstance(value, int) or value < least:
            raise ValueError(f"{name}={value!r} is not a whole number of {least} or more")
    if k % formats.BLOCK:
        raise ValueError(f"k={k} is not a multiple of {formats.BLOCK}")
    activations = default_activations(arch, weights, resolved)
    layout = weight_layout(arch, weights, activations, n, k, resolved)
    return choose(Problem(arch, weights, activations, n, k, layout), resolved).at(m).name


def problem_of(
    arch: str, payload: torch.Tensor, weight_format: str, weight_layout: str, n: int, out_dtype: torch.dtype
) -> Problem:
    """The problem that the ``gemm`` operator's arguments pose."""
    stored = formats.format_of(payload)
    k = int(payload.shape[-1]) * stored.per_byte
    return Problem(arch, weight_format, stored.name, int(n), k, weight_layout, out_dtype)


def load_backend(module: str) -> Any:
    """A ``Backend``, or a module whose ``Gemm`` is ``Tunable``."""
    return importlib.import_module(f"mx_kernels.backends.{module}")


def overlaps(first: Iterable[range], second: Sequence[range]) -> tuple[range, ...]:
    return tuple(filter(None, (range(max(a.start, b.start), min(a.stop, b.stop)) for a in first for b in second)))


def fusing(problem: Fused, chosen: Buckets, options: Options) -> dict[Candidate, range]:
    """The backends that take on a neighbouring step, each with the M at which it does. This needs no GPU."""
    if options.batch_invariant or "epilogue" in options.disable:
        return {}
    spans, cut = {}, chosen.low_m_max + 1
    for each, bucket in ((chosen.low, range(1, cut)), (chosen.high, range(cut, sys.maxsize))):
        # Asking the others would import their vendors' packages.
        fuses = each.layout == formats.FOLDED and getattr(load_backend(each.module), "fuses", None)
        if fuses and (both := overlaps([bucket], [fuses(replace(problem, weight_layout=formats.FOLDED))])):
            spans[each] = both[0]
    return spans


@dataclass(frozen=True)
class Plan:
    """How a problem runs on a device. Every kernel is loaded, so that a launch never compiles or synchronises."""

    buckets: Buckets
    launchers: dict[str, Callable[[int], Launcher]]
    """For each backend's name, its launcher at a given M."""
    binders: dict[str, Callable[[int, torch.dtype | None], Direct]]
    """The same, given the bias's dtype too, for the backends that take addresses."""

    def _name(self, m: int, backend: str) -> str:
        if backend == "auto":
            return self.buckets.at(m).name
        formats.check_choice("backend", backend, self.launchers)
        return backend

    def at(self, m: int, backend: str = "auto") -> Launcher:
        """Runs a call of this M on the current device. For experts M is the mean tokens per expert."""
        return self.launchers[self._name(m, backend)](m)

    def direct(self, m: int, backend: str, bias_dtype: torch.dtype | None) -> Direct | None:
        bind = self.binders.get(self._name(m, backend))
        return bind(m, bias_dtype) if bind else None

    def add(self, candidate: Candidate, problem: Problem, options: Options, device: torch.device) -> None:
        name, backend = candidate.name, load_backend(candidate.kernels or candidate.module)
        if hasattr(backend, "prepare"):
            launch = backend.prepare(problem, options, device, name)
            self.launchers[name] = lambda m: launch
            return
        gemm = backend.Gemm(problem, options, device)
        # The low-M kernel divides a fused problem in its own way, which no table has measured.
        untuned = isinstance(problem, Fused) and name == "cutedsl"
        choose_tile = gemm.default if untuned else tuning.tile_chooser(gemm, options, name)
        exact = untuned or problem.weights in formats.EXPERT_FORMATS

        def tile(m: int) -> Any:
            return choose_tile(m if exact else tuning.bucket(m))

        self.launchers[name] = lambda m: functools.partial(gemm.run, tile(m))
        if hasattr(gemm, "bind"):
            self.binders[name] = lambda m, bias_dtype: gemm.bind(tile(m), m, bias_dtype)

    def for_tokens(self, layer: Layer, tokens: int) -> Launcher:
        if tokens <= self.buckets.few_tokens:
            return self.at(tokens, support.FEW_TOKENS.name)
        return self.at(layer.tokens_per_expert(tokens))


def _load(
    chosen: Buckets, needed: Iterable[Candidate], problem: Problem, options: Options, device: torch.device
) -> Plan:
    loaded = Plan(chosen, {}, {})
    for each in needed:
        loaded.add(each, problem, replace(options, low_m_max=chosen.low_m_max), device)
    _every_plan.append(loaded)
    return loaded


@functools.cache
def plan(problem: Problem, options: Options, device: torch.device) -> Plan:
    """Builds both buckets' kernels at a problem's first call, whatever its M, so that graph capture finds them."""
    chosen = buckets(problem, options)
    # The gemm operator may name either backend, even one that no M reaches.
    needed = chosen.reached if problem.weights in formats.EXPERT_FORMATS else dict.fromkeys([chosen.low, chosen.high])
    return _load(chosen, needed, problem, options, device)


@functools.cache
def fused_plan(problem: Fused, options: Options, device: torch.device) -> tuple[Plan, tuple[range, ...]]:
    """A plan that serves only some ranges of M, and those. Each M keeps the backend that the plain problem gives it."""
    chosen = buckets(Problem(*(getattr(problem, each.name) for each in fields(Problem))), options)
    spans = fusing(problem, chosen, options)
    for each in list(spans):
        if reason := _lack(each, problem, options, machine.missing):
            _fall_back(f"{_describe(problem)} fall back to {each.name}'s unfused kernel ({reason})", options)
            del spans[each]
    return _load(chosen, spans, problem, options, device), tuple(spans.values())


def forget() -> None:
    """Makes each problem's next call choose its backends and tiles again."""
    for function in (plan, fused_plan, _buckets):
        function.cache_clear()
