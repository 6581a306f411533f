"""A table that is extended by a later run, or rewritten while a process is using it."""

import json
from pathlib import Path
from unittest import mock

import pytest
import torch

import fusion_passes
import mx_kernels as mx
from fusion_passes.cli import main
from fusion_passes.fusion_pass import FusionPass
from mx_kernels.backends.hopper.cutlass.tiles import Tile
from mx_kernels.plan import tuning
from mx_kernels.tools import tuner
from mx_kernels.tools.tuner import record

H100 = "NVIDIA H100 80GB HBM3"
TILE, OTHER = Tile(128, 1, 2), Tile(64, 2, 1)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "table.json"


@pytest.fixture
def tune(monkeypatch, simulate, path):
    """Tunes a shape on a GPU where CUTLASS takes 20 us, and CuTeDSL ``low(m)``. Returns the shape's entry."""
    simulate("sm_90")
    for name, result in (("is_available", True), ("current_device", 0), ("get_device_name", H100)):
        monkeypatch.setattr(torch.cuda, name, mock.Mock(return_value=result))

    def run(*ms, low=lambda m: m / 4, tile=TILE, shape=("mxfp8", 64, 64), status=0):
        measurer = mock.Mock(
            measure=lambda m: {"cutedsl": tuner.Timing(low(m), None), "cutlass": tuner.Timing(20, tile)}
        )
        monkeypatch.setattr(tuner, "Tuner", lambda *arguments: measurer)
        flags = ["--weights", shape[0], "--shape", f"{shape[1]}x{shape[2]}", "--output", str(path)]
        assert main(["tune", *flags, "--m", *map(str, ms)]) == status
        return tuning.read(path).entries[shape]

    return run


def summary(entry):
    return entry.low_m_max, {m: Tile(**tile) for m, tile in entry.tiles.get("cutlass", {}).items()}


@pytest.mark.parametrize("has_times", [True, False])
@pytest.mark.parametrize(
    ("ms", "changes", "cut", "tiles"),
    [
        ([4096], {}, 64, {128: TILE, 256: TILE, 4096: TILE}),
        ([8], {}, 64, {128: TILE, 256: TILE}),
        ([256], {"tile": OTHER}, 64, {128: TILE, 256: OTHER}),
        ([256], {"tile": None}, 64, {128: TILE}),
        ([128], {"low": lambda m: 10}, 128, {256: TILE}),
        ([64], {"low": lambda m: 30}, 32, {64: TILE, 128: TILE, 256: TILE}),
    ],
)
def test_a_second_run_replaces_only_what_it_measured(tune, path, has_times, ms, changes, cut, tiles):
    assert summary(tune(32, 64, 128, 256)) == (64, {128: TILE, 256: TILE})
    if not has_times:  # As earlier releases wrote it.
        document = json.loads(path.read_text())
        del document["shapes"][0]["measured"]
        path.write_text(json.dumps(document))
    path.chmod(0o640)
    assert summary(tune(*ms, **changes)) == (cut, tiles)
    assert path.stat().st_mode & 0o777 == 0o640


def test_one_stray_time_does_not_outweigh_an_earlier_run(tune):
    tune(32, 64, 128, 256)
    assert tune(4096, low=lambda m: 19).low_m_max == 64


def test_a_count_that_changes_backend_gets_the_tile_measured_for_it(tune):
    assert summary(tune(64, 128, low=lambda m: 19)) == (128, {})
    assert summary(tune(64, low=lambda m: 40)) == (32, {64: TILE, 128: TILE})


def test_a_cut_off_set_by_hand_stays_unless_the_run_contradicts_it(tune, path):
    tune(32, 64, 128, 256)
    path.write_text(path.read_text().replace('"low_m_max": 64', '"low_m_max": 16'))
    assert tune(4096).low_m_max == 16


def test_a_first_run_keeps_what_the_shipped_table_has_for_other_counts(tune):
    shipped = tuning.read(tuning._SHIPPED).entries[shape := ("mxfp4", 1280, 8192)]
    entry = tune(4096, shape=shape, tile=None)
    assert (entry.low_m_max, entry.tiles) == (128, shipped.tiles)


def test_an_interrupted_run_keeps_what_it_measured(tune):
    low = mock.Mock(side_effect=[10, 30, KeyboardInterrupt])
    assert summary(tune(64, 128, 256, low=low, status=130)) == (64, {128: TILE})


def test_experts_are_merged_in_the_same_way(path):
    def run(times):
        results = {m: {"triton": tuner.Timing(t, None), "cutlass": tuner.Timing(2, TILE)} for m, t in times.items()}
        return summary(record(path, tuning.Table("sm_90", H100, {}), ("mxfp8-experts", 64, 64), results))

    assert run({8: 1, 16: 3}) == (8, {16: TILE})
    assert run({256: 3}) == (8, {16: TILE, 256: TILE})


def write(path: Path, cut: int) -> None:
    tuning.write(path, tuning.Table("sm_90", H100, {("mxfp8", 64, 64): tuning.Entry(cut)}))


def layer_of(**options):
    return mx.MXLinear.from_linear(torch.nn.Linear(64, 64).bfloat16(), **options)


@pytest.mark.parametrize("named_by", ["pass", "layer", "variable"])
def test_the_pass_and_its_cache_key_follow_a_rewritten_table(simulate, monkeypatch, path, named_by):
    simulate("sm_90")
    write(path, 8)
    if named_by == "variable":
        monkeypatch.setenv("MX_FUSION_TUNING_TABLE", str(path))
    options = {named_by: {"tuning_table": path}}
    layer, x, keys = layer_of(**options.get("layer", {})), torch.randn(48, 64).bfloat16(), set()
    for cut, backend in ((8, "cutlass"), (128, "cutedsl")):
        write(path, cut)
        keys.add(FusionPass(**options.get("pass", {})).uuid())
        with torch.no_grad():
            assert fusion_passes.explain(layer, x, **options.get("pass", {})).gemms[0].backend(48) == backend
    assert len(keys) == 2


def test_a_new_layer_follows_a_rewritten_table_and_a_running_one_outlives_its_file(simulate, path):
    launched, x = simulate("sm_90"), torch.randn(48, 64).bfloat16()
    for cut in (8, 128):
        write(path, cut)
        (layer := layer_of(tuning_table=path))(x)
    path.unlink()
    layer(x[:40])
    assert launched == [("cutlass", 48), ("cutedsl", 48), ("cutedsl", 40)]
    with pytest.raises(ValueError, match="No such file"):
        layer_of(tuning_table=path)
