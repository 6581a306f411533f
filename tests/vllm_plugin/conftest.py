import importlib.util

import pytest

from tests.vllm_plugin.simulator import Machine

pytest.register_assert_rewrite("tests.vllm_plugin.results")

if importlib.util.find_spec("vllm") is None:
    collect_ignore_glob = ["*"]


@pytest.fixture(scope="session")
def hopper(tmp_path_factory):
    with Machine("sm_90", tmp_path_factory.mktemp("sm_90")) as machine:
        yield machine


@pytest.fixture(scope="module")
def gpu(request, tmp_path_factory):
    """The simulated GPU that the test module names in ``ARCH``. All modules share one sm_90."""
    if (arch := request.module.ARCH) == "sm_90":
        yield request.getfixturevalue("hopper")
        return
    with Machine(arch, tmp_path_factory.mktemp(arch)) as machine:
        yield machine


@pytest.fixture(scope="session")
def pair(tmp_path_factory):
    """Two ranks, each a simulated sm_90."""
    with Machine("sm_90", tmp_path_factory.mktemp("pair"), ranks=2) as machine:
        yield machine
