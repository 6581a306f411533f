"""A benchmark does not reward a wrong result, or hide a contender that did not run."""

from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import transformers

import mx_kernels as mx
from benchmarks import engines, host_time, mlp, mlp_report, random_models, serving
from benchmarks.moe_layers import Shape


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


def planned(flags):
    return serving.plan(serving.parse(flags.split()), Path("models"))


def test_each_side_runs_on_the_models_that_it_applies_to():
    jobs = planned("--shapes llama-8b gpt-oss-20b --formats mxfp4 --sides humming fp8 ours ours-eager")
    assert [(job.name, job.side, job.eager) for job in jobs] == [
        *(("mxfp4", "ours", False), ("mxfp4", "ours", True), ("bf16", "fp8", False)),
        *(("gpt-oss-20b", "humming", False), ("gpt-oss-20b", "ours", False), ("gpt-oss-20b", "ours", True)),
    ]
    assert [job.side for job in planned("")] == ["stock", "ours", "ours", "stock"] * 2
    assert [len(wave) for wave in serving.waves(planned("--shapes gpt-oss-20b --order AAABBB"), 16, 79)] == [4, 2]
    with pytest.raises(SystemExit, match="humming applies to none"):
        serving.main(["--sides", "ours", "humming"])


def test_engines_warm_up_together_as_memory_allows_and_one_failure_loses_no_other():
    heard = []

    def engine(name):
        run = SimpleNamespace(name=name, began=0, job=SimpleNamespace(kv_gib=5), stop=lambda: None)
        run.result, run.tell = {"error": "lost"} if name == "x" else {}, lambda word: heard.append(f"{word} {name}")
        run.until = lambda key, deadline: run.result.update({key: 16 << 30})
        return run

    assert [run.name for run in serving.time_in_turn([*map(engine, "axbc")], 1)] == list("xabc")
    assert ", ".join(heard) == "free a, warm a, warm b, measure a, measure b, free c, warm c, measure c"


def test_the_serving_table_compares_with_the_best_rival_and_with_fp8():
    sides = {("mxfp4", "stock"): 6.0, ("mxfp4", "humming"): 4.0, ("mxfp4", "ours"): 2.0, ("bf16", "fp8"): 3.0}
    text = serving.table(
        [{"model": model, "side": side, "ms": ms, "tok/s": 12 / ms} for (model, side), ms in sides.items()]
    )
    assert text.splitlines()[2:] == [
        "| mxfp4 | ms | 6.00 | 4.00 | 3.00 | 2.00 | 2.00x | 1.50x |",
        "| mxfp4 | tok/s | 2 | 3 | 4 | 6 | 2.00x | 1.50x |",
    ]


def test_only_the_chosen_measures_are_timed():
    def figures(eager):
        arguments = serving.parse(["--measures", "first-token", "prefill"])
        found = engines.figures(
            lambda batch, prompt, output, tries: batch * prompt / 1e6 + output / 1e3, eager, arguments
        )
        return {name: round(figure, 1) for each in found for name, figure in each.items()}

    assert list(figures(False).values()) == [1.6, 2.0, 3.0, round(32768 / 0.033768, 1)]
    assert figures(True) == {"eager decode ms/token, batch 1": 1, "eager decode ms/token, batch 64": 1}


@pytest.mark.parametrize(
    ("side", "kernels", "log"),
    [
        ("ours", "OAITritonExperts", ""),
        ("ours", "OAITritonExperts", "mx-fusion: 24 MoE layers keep vLLM's kernel"),
        ("stock", "MxFusionExperts", ""),
        ("humming-fp8", "HummingIndexedExperts, bfloat16 activations", ""),
    ],
)
def test_a_side_that_runs_other_kernels_is_refused(side, kernels, log):
    (job,) = planned(f"--shapes gpt-oss-20b --sides {side}")
    with pytest.raises(RuntimeError):
        engines.check_kernels(job, kernels, log)


def test_random_weights_have_a_trained_models_size():
    shapes = {"w13_weight": (2, 8, 32), "w13_weight_scale": (2, 8, 2), "weight": (8, 64), "weight_scale": (8, 2)}
    tensors = {name: torch.full(shape, 255, dtype=torch.uint8) for name, shape in shapes.items()}
    tensors["weight"] = tensors["weight"].view(torch.float8_e4m3fn)
    random_models.randomize(
        torch.nn.ParameterDict({name: torch.nn.Parameter(each, False) for name, each in tensors.items()})
    )
    for name, format in {"w13_weight": "mxfp4", "weight": "mxfp8"}.items():
        assert 0.015 < mx.dequantize(tensors[name], tensors[f"{name}_scale"], format).std() < 0.025


def test_host_times_cover_the_operators_that_a_compiled_block_calls(monkeypatch):
    for name, value in {"WIDTH": 32, "EXPERTS": Shape(2, 1, 32, 32), "CALLS": 1, "ROUNDS": 1}.items():
        monkeypatch.setattr(host_time, name, value)
    monkeypatch.setattr("fusion_passes.codegen.DEVICES", ("cpu",))
    monkeypatch.setattr(torch._inductor.config, "fx_graph_cache", False)
    arguments = host_time.parse(["--only", "lowered", "eager", "experts", "--tokens", "3"])
    assert [name.removesuffix(", mxfp4") for name in host_time.run(arguments, torch.device("cpu"))] == [
        *("lowered quantize", "lowered act_mul_and_quant", "lowered add_rms_norm_and_quant", "lowered gemm"),
        *("MXLinear", "fused_experts", "fused_experts_into"),
    ]
