import importlib.util

import pytest

from tests.vllm_plugin.simulator import Machine

pytest.register_assert_rewrite("tests.vllm_plugin.moe_checks", "tests.vllm_plugin.results")

if importlib.util.find_spec("vllm") is None:
    collect_ignore_glob = ["*"]


@pytest.fixture(scope="module")
def gpu(request, tmp_path_factory):
    """The simulated GPU that the test module names in ``ARCH``."""
    with Machine(request.module.ARCH, tmp_path_factory.mktemp(request.module.ARCH)) as machine:
        yield machine
