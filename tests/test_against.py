"""The comparison of two checkouts runs each one's own code, and fails on a slower cell or another result."""

import shutil

import pytest

from benchmarks import against


@pytest.fixture
def other(tmp_path):
    for package in ("fusion_passes", "kernels"):
        shutil.copytree(against.HERE / package, tmp_path / package)
    return tmp_path


@pytest.mark.parametrize("mlp", [False, pytest.param(True, marks=pytest.mark.full)])
def test_the_sides_agree_except_where_the_other_checkout_is_wrong(other, mlp):
    with (other / "kernels/mx_kernels/__init__.py").open("a") as file:
        file.write("_right = fused_experts\n")
        file.write("fused_experts = lambda x, **rest: _right(x, **rest) * (2 if len(x) == 3 else 1)\n")
    with against.sides(other, "cpu") as workers:
        for format in ["mxfp4"] if mlp else against.FORMATS:
            against.ask(workers, "load", format, 64, 32, *((0, 0) if mlp else (4, 2)), 2)
            assert against.disagreement(workers, 5) is None
            assert against.disagreement(workers, 3) == (None if mlp else "wrong result: relative error 0.5")
        with pytest.raises(SystemExit, match="failed, with the error above"):
            against.ask(workers, "load", "int8", 64, 32, 0, 0, 1)


def test_turns_alternate_and_the_first_does_not_count(monkeypatch):
    order, readings = [], {"ours": iter([99, 1, 2, 9]), "theirs": iter([99, 4, 3, 5])}
    monkeypatch.setattr(against, "ask", lambda one, method: order.extend(one) or [next(readings[one[0]])])
    assert against.times(list(readings), 3) == [2, 4]
    assert order == ["theirs", "ours", "ours", "theirs"] * 2


def test_the_report_names_each_cell_that_fails():
    cells = [(1, 101.9, None), (8, 102.1, None), (32, 50.0, "wrong result")]
    found = [{"model": "m", "format": "fp8", "m": m, "ours": t, "theirs": 100, "wrong": why} for m, t, why in cells]
    table, failures = against.report(found, 2)
    assert table.splitlines()[-1] == "| m, fp8 | 1.019 | 1.021 | 0.500 |"
    assert failures == ["m, fp8, M = 8: 2.1% slower", "m, fp8, M = 32: wrong result"]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("docs", "docs is not a checkout"),
        (". --experts gpt", "'gpt' is not one of"),
        (". --experts DeepSeek-V3/7", "TP 7 does not split"),
        (". --experts --formats fp8", "nothing is left to time"),
    ],
)
def test_bad_flags_are_named(capsys, monkeypatch, flags, message):
    monkeypatch.chdir(against.HERE)
    with pytest.raises(SystemExit):
        against.parse(flags.split())
    assert message in capsys.readouterr().err
