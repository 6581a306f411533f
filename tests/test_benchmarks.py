"""A benchmark does not reward a wrong result, or hide a contender that did not run."""

import pytest
import torch
import transformers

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


def test_a_models_mlp_comes_from_its_config(tmp_path):
    transformers.LlamaConfig().save_pretrained(tmp_path)
    assert mlp.mlp_sizes(str(tmp_path), 2) == (4096, 5504)
    transformers.AutoConfig.for_model("qwen3_5_moe_text").save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="no dense MLP to time"):
        mlp.mlp_sizes(str(tmp_path), 2)
