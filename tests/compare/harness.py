"""Runs ``mx-fusion compare`` on stand-in servers."""

import contextlib
import json
import sys
from pathlib import Path

import psutil

from fusion_passes import cli
from fusion_passes.compare import server

STAND_IN = (sys.executable, "-P", str(Path(__file__).with_name("stand_in.py")))
SMALL = ["--passages", "8", "--loads", "1", "3", "--input-len", "8", "--output-len", "4", "--rounds", "2"]


def is_alive(pid):
    with contextlib.suppress(psutil.NoSuchProcess):
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    return False


class Harness:
    def __init__(self, folder, monkeypatch, capsys):
        self.journal, self.output, self.capsys = folder / "journal", folder / "output", capsys
        self.journal.touch()
        self.flags = ["--journal", self.journal]
        monkeypatch.setattr(server, "COMMAND", STAND_IN)
        monkeypatch.setattr(cli.compare, "machine", lambda: {"gpu": "a stand-in", "vllm": "0.36.0"})

    def __call__(self, *options, flags=(), model="org/model"):
        """The exit status. No server may be left, whatever happened."""
        words = [model, *SMALL, "--output", self.output, *options, "--", *self.flags, *flags]
        status = cli.main(["compare", *map(str, words)])
        self.out, self.err = self.capsys.readouterr()
        assert not self.living()
        return status

    def events(self, key):
        return [event for line in self.journal.read_text().splitlines() if key in (event := json.loads(line))]

    def living(self):
        return [pid for start in self.events("pids") for pid in start["pids"] if is_alive(pid)]

    def results(self):
        return json.loads((self.output / "compare.json").read_text())
