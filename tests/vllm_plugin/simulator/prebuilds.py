"""Compares the kernels that the plugin would begin to build with those that a model's plans then ask for."""

import contextlib
import importlib
from unittest import mock

import torch

from mx_kernels.backends.hopper.cutedsl import plain
from mx_kernels.build import jit, machine
from mx_kernels.plan import dispatch
from tests.vllm_plugin.simulator import moe


def _real(module):
    return importlib.import_module(f"mx_kernels.backends.{module}")


def run(case, folder):
    """The names of both. The real backends say what they fuse and build, and the reference multiplies."""
    from fusion_passes.integrations.vllm import prebuild
    from fusion_passes.integrations.vllm.passes import projections

    foreseen, needed, stand_in = [], [], dispatch.load_backend

    def backend(module):
        def prepare(problem, *rest):
            needed.extend(_real(module).builds(problem) if "hopper" in module else ())
            return stand_in(module).prepare(problem, *rest)

        return mock.Mock(wraps=_real(module), spec=[*vars(_real(module)), "prepare"], prepare=prepare)

    def begin(model, load, begin=prebuild.begin):
        begin(model, load)
        with mock.patch.object(dispatch, "load_backend", _real):
            foreseen.extend(prebuild.builds(model, load))

    with contextlib.ExitStack() as stack:
        for owner, name, value in (
            (prebuild, "begin", begin),
            (dispatch, "load_backend", backend),
            (machine, "nvcc_obstacle", lambda: "the simulator has no compiler"),
            (projections, "LEAST_BYTES", 0),
            (jit, "begin", None),
        ):
            stack.enter_context(mock.patch.object(owner, name, value))
        offered = stack.enter_context(mock.patch.object(projections.compat, "set_unquantized_gemm"))
        result = moe.run(case, folder)
        for layer in result.expert_layers:
            for each in dispatch.choose(layer, dispatch.Options()).reached:
                needed.extend(_real(each.kernels).builds(layer))
        needed.extend(plain.builds(torch.bfloat16) if offered.called else ())
    return [each.name for each in foreseen], {each.name for each in needed}
