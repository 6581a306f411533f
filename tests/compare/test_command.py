"""``mx-fusion compare`` from end to end, on stand-in servers."""

import functools
import json
import math
import signal
import subprocess
import sys
import time

import pytest
import torch

from fusion_passes import cli
from fusion_passes.compare import bench, server
from tests.compare import stand_in
from tests.compare.harness import STAND_IN

FEW = ("--loads", 1, "--rounds", 1)


def test_a_faster_and_close_side_passes(compare):
    odd = ["--chat-template", "a 'b' $(c); {{ d }}", "--api-key", "secret-1", "secret-2", "--hf_token=secret-3"]
    odd += ["--model-loader-extra-config", '{"password": "secret-4"}']
    flags = ["--ours-pace", 0.8, "--ours-prefill-noise", 0.1, "--ours-decode-noise", 0.2, *odd]
    assert compare("--stock-flags=--moe-backend 'a b'", flags=flags) == 0
    starts, results = compare.events("pids"), compare.results()
    assert [each["ours"] for each in starts] == [False, True, True, False]
    assert starts[1]["words"][-len(odd) :] == odd
    assert starts[0]["words"] == [*starts[1]["words"], "--moe-backend", "a b"]
    assert "secret" not in "".join(each.read_text() for each in compare.output.iterdir()) + compare.out
    assert "password" in (compare.output / "1-stock.log").read_text()

    assert [(each["load"], each["reading"]) for each in results["speed"]] == [(1, "faster")] * 3 + [(3, "faster")] * 3
    assert [each["gain"]["value"] for each in results["speed"]] == pytest.approx([1.25] * 6)
    prefill, decode = results["accuracy"]["prefill"], results["accuracy"]["decode"]
    assert (prefill["ours"]["tokens"], decode["ours"]["tokens"]) == (8 * 63, 8 * 32)
    assert 0 < prefill["ours"]["kl_mean"]["high"] < decode["ours"]["kl_mean"]["low"] < 0.05
    for control in (prefill["stock"], decode["stock"]):
        figures = [control[name]["value"] for name in ("kl_p99", "agreement", "perplexity_ratio")]
        assert figures == pytest.approx([0, 1, 1])

    lines = compare.out.splitlines()
    assert len(lines) <= 30 and max(map(len, lines)) <= 100
    assert "Ours: fused 2 activation and 4 norm sites, skipped 0" in lines
    assert "3 Output tok/s 3,000 3,750 1.25 (1.25 to 1.25) faster" in [" ".join(line.split()) for line in lines]
    assert lines[-1].startswith("PASS: ours is faster in 6 of 6 figures") and results["passed"]
    assert "server 3 of 4, ours: load 3, round 2 of 2" in compare.err
    assert "TTFT, ms" in (compare.output / "compare.svg").read_text()

    requests = [each["request"] for each in compare.events("request")]
    timed = [tuple(each["prompt"]) for each in requests if each.get("stream")]
    assert timed == timed[: len(timed) // 4] * 4 and len(set(timed)) == len(timed) // 4
    assert [len(each["prompt"]) for each in requests if "seed" in each] == [1, 2, 4, 1] * 2

    assert compare() == 1 and "holds an earlier comparison" in compare.err
    assert compare.results() == results


@pytest.mark.parametrize(
    ("flags", "verdict"),
    [
        (["--ours-pace", 1.1], "FAIL: ours is slower in Output tok/s at load 1, TTFT at load 1, TPOT at load 1."),
        pytest.param(["--ours-prefill-noise", 1], "FAIL: the mean KL in prefill is 0.", marks=pytest.mark.full),
        (["--ours-decode-noise", 1], "FAIL: the mean KL in decode is 0."),
    ],
)
def test_a_slower_or_damaged_side_fails(compare, flags, verdict):
    assert compare(*FEW, flags=flags) == 1
    assert verdict in compare.out and ";" not in compare.results()["verdict"] and not compare.results()["passed"]


def test_stock_against_stock_is_level_and_scores_the_users_text(compare, tmp_path):
    (path := tmp_path / "text").write_text(content := "Some words of one's own. " * 12 + "End.")
    assert compare(*FEW, "--stock-only", "--text", path, flags=["--ours-pace", 9]) == 0
    assert "PASS: ours is level with stock in every figure." in compare.out
    tokens = [each % stand_in.BOS for each in content.encode()]
    previous = [stand_in.BOS if at % 38 == 0 else tokens[at - 1] for at in range(len(tokens))]
    surprise = -sum(stand_in.logprobs(a, 0.0)[b] for a, b in zip(previous, tokens, strict=True)) / len(tokens)
    assert compare.results()["accuracy"]["prefill"]["ours"]["perplexity"]["value"] == pytest.approx(math.exp(surprise))


@pytest.fixture
def config(tmp_path):
    fields = {"num_hidden_layers": 4, "layer_types": list("abab"), "vocab_size": 64}
    (path := tmp_path / "some.json").write_text(json.dumps(fields))
    return path


def test_random_weights_need_only_a_config(compare, config):
    assert compare(*FEW, "--random-weights", "--layers", 2, flags=["--ours-fault", "eager"], model=config) == 0
    assert "Ours: switched on, but nothing is fused: a reason" in compare.out
    starts = compare.events("pids")
    assert [each["ours"] for each in starts] == [False, True, True, False]
    assert starts[0]["config"] == {"num_hidden_layers": 2, "layer_types": ["a", "b"], "vocab_size": 64}
    assert {each["path"] for each in compare.events("path")} == {"/v1/completions"}
    assert "random weights, first 2 layers" in compare.out and "Accuracy was not measured" in compare.out


@pytest.mark.full
def test_each_cycle_adds_four_servers(compare):
    assert compare(*FEW, "--cycles", 2) == 0
    assert [each["ours"] for each in compare.events("pids")] == [False, True, True, False] * 2
    assert "4 fresh servers a side" in compare.out and compare.results()["accuracy"]


def test_random_weights_that_give_nan_are_not_timed(compare, config):
    assert compare(*FEW, "--random-weights", flags=["--stock-fault", "nan"], model=config) == 1
    assert "not finite" in compare.err and len(compare.events("request")) == 1


@pytest.mark.parametrize(
    ("side", "fault", "cause"),
    [
        ("ours", "start:crash", "2-ours exited with status 3 as it started"),
        pytest.param("stock", "start:hang", "was not up within the timeout of 2 s", marks=pytest.mark.full),
        ("stock", "impostor", "was not up within the timeout"),
        ("ours", "toggle", "never loaded the plugin"),
        ("ours", "idle", "nothing to compare, since the plugin is switched on, but nothing is fused: a reason"),
        ("stock", "toggle", "should be stock, but the plugin ran in it"),
        ("stock", "load:crash", "failed 4 of 4 requests"),
        ("ours", "load:refuse", "failed 4 of 4 requests: HTTP Error 500"),
        pytest.param("stock", "load:hang", "did not serve 4 requests within the timeout", marks=pytest.mark.full),
        ("stock", "short", "took and gave (32, 12) tokens, where (32, 16) were asked for"),
        ("stock", "score:crash", "failed a request to /v1/completions"),
        ("stock", "score:refuse", "the engine is dead"),
        ("ours", "nan", "not finite"),
    ],
)
def test_a_failure_shows_its_cause_and_keeps_what_was_measured(compare, side, fault, cause):
    timeout = 2 if "hang" in fault or fault == "impostor" else 60
    assert compare(*FEW, "--timeout", timeout, flags=[f"--{side}-fault", fault, '{"api_key": "secret"}']) == 1
    assert cause in compare.err and "secret" not in compare.err and not compare.out
    assert ("CUDA out of memory" in compare.err) == ("crash" in fault)
    if side == "ours":
        assert [run["side"] for run in compare.results()["runs"]] == ["stock"] and "passed" not in compare.results()
    else:
        assert not (compare.output / "compare.json").exists()
    if fault.startswith("score"):
        assert not any(each["request"].get("stream") for each in compare.events("request"))


def test_a_folder_is_taken_while_the_first_server_runs(compare, monkeypatch):
    def start_another(*_):
        raise ValueError(f"it exits with {cli.main(['compare', 'm', '--output', str(compare.output)])}")

    monkeypatch.setattr(bench, "run", start_another)
    assert compare(*FEW) == 1 and "or a running one" in compare.err and len(compare.events("pids")) == 1


def test_replies_that_come_in_one_piece_give_no_verdict(compare, monkeypatch):
    timed = bench.run
    monkeypatch.setattr(bench, "run", lambda *arguments: timed(*arguments) | {"mean_tpot_ms": 0})
    assert compare(*FEW) == 1 and "no time between its tokens" in compare.err


@pytest.mark.parametrize("when", ["start:SIGINT", "load:SIGTERM", "score:SIGINT", "score:SIGHUP"])
def test_an_interrupt_leaves_no_server(compare, request, when):
    """Tests that run under nohup ignore SIGHUP, and those in a shell's background ignore SIGINT."""
    for number, usual in ((signal.SIGHUP, signal.SIG_DFL), (signal.SIGINT, signal.default_int_handler)):
        request.addfinalizer(functools.partial(signal.signal, number, signal.signal(number, usual)))
    assert compare(*FEW, flags=["--stock-signal", when]) == 130
    assert "interrupted" in compare.err and len(compare.events("pids")) == 1


def test_a_server_ends_when_its_parent_is_killed(compare):
    settings = json.dumps({"ours": False, "port": 0, "name": "", "random_weights": False})
    command = [*STAND_IN, settings, "model", "--journal", str(compare.journal), "--stock-signal", "start:SIGKILL"]
    parent = "import subprocess as s, sys; p = s.Popen(sys.argv[1:], stdin=s.PIPE, start_new_session=True); p.wait()"
    assert subprocess.run([sys.executable, "-c", parent, *command]).returncode == -9
    deadline = time.monotonic() + 20
    while compare.living() and time.monotonic() < deadline:
        time.sleep(0.05)
    assert compare.events("pids") and not compare.living()


def test_a_server_that_ignores_sigterm_is_killed(compare, monkeypatch):
    monkeypatch.setattr(server, "COMMAND", ("sh", "-c", "trap '' TERM; exec \"$@\"", "sh", *STAND_IN))
    monkeypatch.setattr(server, "GRACE_SECONDS", 0.1)
    assert compare("--input-len", 62) == 1
    assert "a request has 66 tokens, and the server takes 65" in compare.err


@pytest.mark.parametrize(
    ("model", "options", "cause"),
    [
        ("./absent", [], "./absent does not exist"),
        ("{config}", [], "is a config with no weights"),
        ("{config}", ["--random-weights", "--layers", 5], "--layers 5 is more than the model's 4"),
        ("{config}", ["--random-weights", "--text", "x"], "--text has no use"),
        ("m", ["--layers", 2], "--layers needs --random-weights"),
        ("m", ["--text", "absent"], "No such file"),
        ("m", ["--passages", 2], "8 or more"),
        ("m", ["--output-len", 1], "2 or more"),
    ],
)
def test_bad_arguments_start_no_server(compare, config, model, options, cause):
    is_about_a_file = any(words in cause for words in ("exist", "config", "model's", "file"))
    assert compare(*options, model=model.format(config=config)) == (1 if is_about_a_file else 2)
    assert cause in compare.err and not compare.events("pids") and not compare.output.exists()


def test_a_flag_of_vllms_before_the_dashes_is_told_where_to_go(capsys):
    with pytest.raises(SystemExit, match="2"):
        cli.main(["compare", "org/model", "--api-key=secret"])
    assert "compare does not take --api-key; the flags of vllm serve go after --" in capsys.readouterr().err


@pytest.mark.parametrize(("installed", "cause"), [(False, "vllm is not installed"), (True, "GPU, and none was found")])
def test_a_machine_that_cannot_serve_is_told_at_once(monkeypatch, capsys, tmp_path, installed, cause):
    monkeypatch.setattr("importlib.util.find_spec", lambda name: installed or None)
    monkeypatch.setattr(torch.cuda, "device_count", int)
    monkeypatch.chdir(tmp_path)
    assert cli.main(["compare", "org/model", "--", "-tp", "2"]) == 1
    assert cause in capsys.readouterr().err and not list(tmp_path.iterdir())
