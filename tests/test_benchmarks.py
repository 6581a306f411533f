"""A benchmark does not reward a wrong result, or hide a contender that did not run."""

import pytest
import torch

from benchmarks import mlp, mlp_report


@pytest.mark.parametrize(
    "spoil", [torch.zeros_like, lambda x: x * torch.nan, lambda x: x.index_fill(0, torch.tensor(63), 0)]
)
def test_a_wrong_result_is_rejected(spoil):
    exact = torch.randn(64, 256)
    assert mlp.wrong(exact.bfloat16(), exact) is None
    assert mlp.wrong(spoil(exact), exact).startswith("wrong result")


def test_the_report_compares_with_the_best_peer_that_ran():
    times = {"ours": 20.0, "ours, unfused": 10.0, "twin": 20.0, "slow": 80.0}
    cell = {"model": "m", "weights": "mxfp8", "part": "block", "m": 1, "microseconds": times}
    text = mlp_report.text({"gpu": "GPU", "torch": "2", "cells": [cell | {"skipped": {"absent": "not installed"}}]})
    assert "| best peer / ours | 1.00x |" in text
    assert "| absent | skipped |" in text and "absent skipped: not installed" in text
