"""Installing must leave a GPU vendor's own torch and Triton in place."""

import tomllib
from pathlib import Path

import pytest
from packaging.requirements import Requirement

PROJECT = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]


def test_only_the_tests_ask_for_triton():
    extras = [each for name, extra in PROJECT["optional-dependencies"].items() if name != "test" for each in extra]
    assert not [each for each in PROJECT["dependencies"] + extras if "triton" in Requirement(each).name]


@pytest.mark.parametrize("version", ["2.11.0+rocm7.1", "2.11.0a0+git1234abc", "2.11.0.dev20260101+rocm7.1", "2.14.0"])
def test_a_vendors_torch_is_accepted(version):
    (torch,) = (each for each in map(Requirement, PROJECT["dependencies"]) if each.name == "torch")
    assert torch.specifier.contains(version) and not torch.specifier.contains("2.10.1")
