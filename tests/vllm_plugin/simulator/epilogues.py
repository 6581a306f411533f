"""Runs a case as on a real Hopper: generated code binds its sites, and GEMMs take on their neighbours."""

import functools
from types import SimpleNamespace
from unittest import mock

import torch

from fusion_passes import codegen
from mx_kernels.plan import dispatch
from tests import vendors
from tests.passes import addressed
from tests.vllm_plugin.simulator import engine


def run(case, folder):
    backend = functools.partial(addressed.backend, seen=SimpleNamespace(built=[], launched=vendors.calls))
    with (
        mock.patch.object(dispatch, "load_backend", backend),
        mock.patch.object(codegen, "DEVICES", ("cpu",)),
        mock.patch.object(torch.cuda, "get_device_name"),
    ):
        return engine.run(case, folder)
