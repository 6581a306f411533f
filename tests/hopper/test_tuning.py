"""Tuning tables, and the cut-off and tiles that come from them."""

import json
import re
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import transformers

import mx_kernels as mx
from fusion_passes import cli
from fusion_passes.catalog import projections
from mx_kernels.backends import Problem
from mx_kernels.backends.hopper.cutedsl import tiles as cutedsl_tiles
from mx_kernels.backends.hopper.cutlass import grouped
from mx_kernels.backends.hopper.cutlass import tiles as cutlass_tiles
from mx_kernels.backends.triton import grouped as triton_grouped
from mx_kernels.plan import dispatch, options, tuning
from mx_kernels.spec.formats import FOLDED
from mx_kernels.tools import tuner

VERSION_1 = """{"version": 1, "arch": "sm_90", "gpu": "NVIDIA H200", "shapes": [
  {"weights": "mxfp4", "n": 512, "k": 1024, "low_m_max": 64, "tiles": [{"backend": "cutlass", "m": 128, "split": 2}]}
]}
"""


@pytest.fixture
def table(tmp_path):
    path = tmp_path / "table.json"
    path.write_text(VERSION_1)
    return path


def backends(ms, n=512, **settings):
    return [mx.select_backend("sm_90", "mxfp4", m, n, 1024, **settings) for m in ms]


def test_the_user_beats_the_table_which_beats_32(table):
    assert backends([32, 33]) == ["cutedsl", "cutlass"]
    assert backends([64, 65], tuning_table=table) == ["cutedsl", "cutlass"]
    assert backends([32, 33], n=768, tuning_table=table) == ["cutedsl", "cutlass"]
    assert backends([8, 9], tuning_table=table, low_m_max=8) == ["cutedsl", "cutlass"]


def test_block_scales_follow_mxfp8s_cut_off_no_further_than_32_unless_they_were_measured(table):
    def cut_offs():
        settings = options.resolve(tuning_table=table)
        problems = (Problem("sm_90", each, "mxfp8", 512, 1024, FOLDED) for each in ("mxfp8", "fp8", "fp8_block"))
        return [tuning.low_m_max(each, settings) for each in problems]

    table.write_text(VERSION_1.replace("mxfp4", "mxfp8"))
    assert cut_offs() == [64, 64, 32]
    table.write_text(VERSION_1.replace("mxfp4", "fp8_block"))
    assert cut_offs() == [32, 32, 64]


def test_a_stored_table_is_written_back_unchanged(table, tmp_path):
    tuning.write(tmp_path / "copy.json", tuning.read(table))
    assert (tmp_path / "copy.json").read_text() == VERSION_1
    assert {path.name for path in tmp_path.iterdir()} == {"table.json", "copy.json"}


def test_a_table_that_the_first_release_wrote_opens_and_its_tiles_are_used(monkeypatch, tmp_path, caplog):
    path = Path(__file__).with_name("table_0.1.0.json")
    table, settings = tuning.read(path), options.resolve(tuning_table=path)
    tuning.write(tmp_path / "copy.json", table)
    assert (tmp_path / "copy.json").read_text() == path.read_text()

    experts = Problem("sm_90", "mxfp8-experts", "mxfp8", 1536, 2048, FOLDED)
    assert [dispatch.choose(experts, settings).at(m).name for m in (8, 9)] == ["triton", "cutlass"]
    dense = Problem("sm_90", "mxfp4", "mxfp8", 4096, 14336, FOLDED)
    assert [dispatch.choose(dense, settings).at(m).name for m in (64, 65)] == ["cutedsl", "cutlass"]

    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: table.gpu)
    for name, tiles, room, m, expected in (
        ("cutedsl", cutedsl_tiles, 132, 16, (16, 4, 4, 64, 4)),
        ("cutlass", cutlass_tiles, (132, 66, 42, 32, 24, 18, 16, 16), 256, (128, 1, 2)),
    ):
        gemm = SimpleNamespace(
            problem=dense, device=None, candidates=lambda m, t=tiles, r=room: t.candidates(dense, m, r)
        )
        assert tuning.tile_chooser(gemm, settings, name)(m) == tiles.Tile(*expected)
    for name, tiles, m, tokens in (("triton", triton_grouped._HOPPER, 8, 32), ("cutlass", grouped.TILES, 64, 192)):
        gemm = SimpleNamespace(problem=experts, device=None, candidates=lambda m, tiles=tiles: tiles)
        assert tuning.tile_chooser(gemm, settings, name)(m).tokens == tokens
    assert not caplog.text


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_table_saved_by_a_windows_editor(table, encoding):
    expected = tuning.read(table)
    table.write_text(VERSION_1, encoding=encoding, newline="\r\n")
    assert tuning.read(table) == expected


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        (VERSION_1[70:], "", "line 2 column"),
        (VERSION_1, "[]", "list indices"),
        ('"version": 1', '"version": 2', "version 2, and this release reads version 1"),
        ('"low_m_max": 64, ', "", "lacks the field 'low_m_max'"),
        ("64", '"64"', "low_m_max is '64'"),
        ("mxfp4", "int4", "weights='int4'"),
        ("cutlass", "marlin", "backend='marlin'"),
        ("sm_90", "sm_100", "measured on sm_100, not sm_90"),
        ("}]}\n", '}]}, {"weights": "mxfp4", "n": 512, "k": 1024}', "twice"),
    ],
)
def test_an_unusable_table_is_named_with_the_cause(table, old, new, cause):
    table.write_text(VERSION_1.replace(old, new))
    with pytest.raises(ValueError, match=f"{re.escape(str(table))}.*{cause}.*mx-fusion tune"):
        backends([1], tuning_table=table)


def test_a_missing_table(tmp_path):
    with pytest.raises(ValueError, match="No such file"):
        backends([1], tuning_table=tmp_path / "absent.json")


def test_the_fingerprint_follows_the_contents(table):
    settings = options.resolve(tuning_table=table)
    before = tuning.fingerprint(settings)
    table.write_text(json.dumps(json.loads(VERSION_1)))
    assert tuning.fingerprint(settings) == before
    table.write_text(VERSION_1.replace("64", "16"))
    assert tuning.fingerprint(settings) != before


@dataclass(frozen=True)
class Tile:
    split: int


def launched_splits(monkeypatch, gpu, splits, **settings):
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: gpu)
    launched = []
    gemm = SimpleNamespace(
        problem=Problem("sm_90", "mxfp4", "mxfp8", 512, 1024, FOLDED),
        device=None,
        default=lambda m: Tile(1),
        invariant=lambda: Tile(0),
        candidates=lambda m: map(Tile, splits),
        run=lambda tile, call: launched.append(tile.split),
    )
    monkeypatch.setattr(dispatch, "load_backend", lambda module: SimpleNamespace(Gemm=lambda *arguments: gemm))
    plan = dispatch.plan(gemm.problem, options.resolve(gemm_backend="cutlass", **settings), None)
    for m in (64, 65, 128, 129):
        plan.at(m)(None)
    return launched


def test_a_measured_tile_serves_its_own_bucket_only(monkeypatch, table):
    assert launched_splits(monkeypatch, "NVIDIA H200", [1, 2], tuning_table=table) == [1, 2, 2, 1]
    assert launched_splits(monkeypatch, "NVIDIA H200", [1, 2], tuning_table=table, batch_invariant=True) == [0] * 4


def test_a_tile_that_this_card_cannot_launch_is_reported_and_not_used(monkeypatch, table, caplog):
    assert launched_splits(monkeypatch, "NVIDIA H200", [1], tuning_table=table) == [1] * 4
    assert "M=128" in caplog.text


def test_a_table_for_another_gpu_is_refused(monkeypatch, table):
    with pytest.raises(ValueError, match="measured on NVIDIA H200, not NVIDIA H20"):
        launched_splits(monkeypatch, "NVIDIA H20", [1, 2], tuning_table=table)


@pytest.mark.parametrize(
    ("cutedsl", "cut"),
    [([9, 9, 9, 20], 64), ([9, 12, 15, 20], 8), ([12, 12, 15, 20], 0), ([9, 9, 9.95, 20], 32)],
)
def test_the_cut_off_moves_only_for_a_clear_gain(cutedsl, cut):
    results = {
        m: {"cutedsl": tuner.Timing(time, Tile(3)), "cutlass": tuner.Timing(10, None)}
        for m, time in zip((8, 32, 64, 128), cutedsl, strict=True)
    }
    entry = tuner.summarize(results)
    assert entry.low_m_max == cut
    assert entry.tiles.get("cutedsl", {}) == {m: {"split": 3} for m in results if m <= cut}


def test_projections_of_llama_70b_at_tp_8():
    config = transformers.LlamaConfig(
        hidden_size=8192, intermediate_size=28672, num_attention_heads=64, num_key_value_heads=8
    )
    expected = {"qkv": (1280, 8192), "gate_up": (7168, 8192), "o": (8192, 1024), "down": (8192, 3584)}
    assert projections.of_config(config, 8) == expected
    with pytest.raises(ValueError, match="tp=3 does not divide 64 heads"):
        projections.of_config(config, 3)


@pytest.mark.parametrize(("arguments", "cause"), [([], "name a model"), (["--shape", "64x48"], "K=48")])
def test_tune_refuses_bad_shapes(capsys, arguments, cause):
    assert cli.main(["tune", *arguments]) == 1
    assert cause in capsys.readouterr().err


def test_m_is_rounded_up_to_its_bucket():
    assert [tuning.bucket(m) for m in (1, 8, 9, 24, 32, 33, 40, 64, 65, 70001)] == [
        8,
        8,
        16,
        32,
        32,
        64,
        64,
        64,
        128,
        70016,
    ]
