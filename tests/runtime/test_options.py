"""Settings, as people type them."""

import os
import re

import pytest

from mx_kernels.plan import options


@pytest.mark.parametrize(
    ("name", "typed", "clean"),
    [
        ("gemm_backend", " CuTe-DSL ", "cutedsl"),
        ("gemm_backend", "cute_dsl\r", "cutedsl"),
        ("gemm_backend", "TRITON", "triton"),
        ("low_m_max", " 64 ", 64),
        ("low_m_max", "0", 0),
        ("activations", "MXFP4", "mxfp4"),
        ("disable", "Norm, act,", ("act", "norm")),
        ("disable", "moe act act", ("act", "moe")),
        ("quantize", "Head, attention", ("attention", "head")),
        ("strict", " True", True),
        ("strict", "OFF", False),
        ("batch_invariant", "1", True),
        ("cache_dir", " ~/my cache ", os.path.expanduser("~/my cache")),
        ("tuning_table", "table.json", os.path.abspath("table.json")),
        ("tuning_table", " ", None),
    ],
)
def test_a_setting_is_cleaned_as_an_option_and_as_a_variable(monkeypatch, name, typed, clean):
    assert getattr(options.resolve(**{name: typed}), name) == clean
    monkeypatch.setenv(f"MX_FUSION_{name.upper()}", typed)
    assert getattr(options.resolve(), name) == clean


@pytest.mark.parametrize(
    ("name", "typed", "advice"),
    [
        ("gemm_backend", "marlin", "auto, cutedsl, cutlass, triton"),
        ("low_m_max", "-1", "whole number"),
        ("low_m_max", "3.5", "whole number"),
        ("activations", "bf16", "auto, mxfp8, mxfp4"),
        ("disable", "act,rope", "act, norm, moe"),
        ("quantize", "router", "attention, head"),
        ("strict", "2", "0 or 1"),
    ],
)
def test_a_bad_setting_is_named_with_its_value_and_the_choices(monkeypatch, name, typed, advice):
    with pytest.raises(ValueError, match=f"^{name}={re.escape(repr(typed))} .*{advice}"):
        options.resolve(**{name: typed})
    monkeypatch.setenv(f"MX_FUSION_{name.upper()}", typed)
    with pytest.raises(ValueError, match=f"^MX_FUSION_{name.upper()}={re.escape(repr(typed))} .*{advice}"):
        options.resolve()


def test_an_option_beats_its_variable_and_an_empty_variable_is_unset(monkeypatch):
    monkeypatch.setenv("MX_FUSION_LOW_M_MAX", "8")
    monkeypatch.setenv("MX_FUSION_STRICT", "1")
    monkeypatch.setenv("MX_FUSION_GEMM_BACKEND", "")
    monkeypatch.setenv("MX_FUSION_CACHE_DIR", "")
    assert options.resolve(low_m_max=None, strict=False) == options.Options(low_m_max=8)


def test_json_carries_every_setting_to_another_environment(monkeypatch):
    resolved = options.resolve(disable=["norm"], strict=True)
    monkeypatch.setenv("MX_FUSION_LOW_M_MAX", "8")
    assert options.from_json(resolved.to_json()) == resolved


def test_unknown_names_are_not_ignored_in_silence(monkeypatch, caplog):
    with pytest.raises(TypeError, match="backend='triton' is not an option"):
        options.resolve(backend="triton")
    monkeypatch.setenv("mx_fusion_strict", "1")
    options._resolve.cache_clear()
    assert not options.resolve().strict
    assert "mx_fusion_strict is not a setting" in caplog.text
