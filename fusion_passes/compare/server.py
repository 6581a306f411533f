"""A vLLM server on the loopback, which never outlives the process that started it."""

import contextlib
import http.client
import json
import os
import re
import socket
import subprocess
import sys
import time
import urllib.error
import urllib.request
import uuid
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, Self

from fusion_passes.compare import credentials, launch

QUIET = {"VLLM_NO_USAGE_STATS": "1", "DO_NOT_TRACK": "1", "VLLM_HOST_IP": launch.HOST, "PYTHONUNBUFFERED": "1"}
COMMAND: Sequence[str] = (sys.executable, "-P", launch.__file__)
GRACE_SECONDS = 15
"""How long a server gets to release its shared memory and its workers, before it is killed."""

_READABLE_LOG = {"VLLM_LOGGING_LEVEL": "INFO", "VLLM_LOGGING_COLOR": "0", "VLLM_CONFIGURE_LOGGING": "1"}
_UNSET = ("VLLM_API_KEY", "VLLM_LOGGING_CONFIG_PATH")
_direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def _lines(log: Path) -> list[str]:
    return log.read_text("utf-8", "replace").splitlines() if log.exists() else []


def tail(log: Path, lines: int = 20) -> str:
    """The end of the first traceback that a worker or an engine logged, or else the end of the log.

    The front end's own traceback comes last, and says only that the engine failed.
    """
    everything = _lines(log)
    errors = [line for line in everything if re.match(r"\((Worker|EngineCore)[^)]*\).* ERROR ", line)]
    first = [line for line in errors if line.startswith(errors[0].partition(")")[0])]
    return "\n".join(f"    {line[:400]}" for line in (first or everything)[-lines:])


def plugin_lines(log: Path) -> list[str]:
    """What the plugin logged, each line once."""
    found = (re.search(r"mx-fusion(?:: | (?=is switched on))(.*)", line) for line in _lines(log))
    return list(dict.fromkeys(each[1].replace("is switched on", "switched on") for each in found if each))


class Server:
    """Starts at once, in a session of its own. Leaving a ``with`` block stops it."""

    def __init__(
        self,
        model: Path | str,
        log: Path,
        ours: bool,
        flags: Sequence[str] = (),
        environment: Mapping[str, str] | None = None,
        random_weights: bool = False,
        timeout: float = 1800,
        tokens: int = 0,
    ) -> None:
        """``timeout`` is the seconds allowed for the start, and then for each request, which may have ``tokens``."""
        with socket.create_server((launch.HOST, 0)) as probe:
            port = probe.getsockname()[1]
        self.name = f"compare-{uuid.uuid4().hex[:8]}"
        """The served model's name, which tells this server from any other that takes the port first."""
        self.url, self.log, self.timeout = f"http://{launch.HOST}:{port}", log, timeout
        self.began, self.max_model_len, self._stopped = time.monotonic(), 0, False
        settings = {"ours": ours, "port": port, "name": self.name, "random_weights": random_weights, "tokens": tokens}
        variables = {**os.environ, **QUIET, **_READABLE_LOG, **(environment or {})}
        variables = {name: each for name, each in variables.items() if name not in _UNSET}
        with log.open("wb") as file:
            self.process = subprocess.Popen(
                [*COMMAND, json.dumps(settings), str(model), *flags],
                env=variables,
                stdin=subprocess.PIPE,
                stdout=file,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )

    def failure(self, what: str) -> RuntimeError:
        credentials.hide_in_log(self.log)
        return RuntimeError(f"the server {self.log.stem} {what}\n{self.log} says:\n{tail(self.log)}")

    def wait(self, tick: Callable[[], object] = lambda: None) -> None:
        """Returns once it serves the model. ``tick`` is called while it does not."""
        hidden = 0
        while self.process.poll() is None:
            if (size := self.log.stat().st_size) > hidden:
                credentials.hide_in_log(self.log)
                hidden = size
            with (
                contextlib.suppress(OSError, ValueError, http.client.HTTPException),
                _direct.open(f"{self.url}/v1/models", timeout=2) as reply,
            ):
                for card in json.load(reply).get("data", ()):
                    if card.get("id") == self.name:
                        self.max_model_len = card["max_model_len"]
                        return
            if time.monotonic() > self.began + self.timeout:
                raise self.failure(f"was not up within the timeout of {self.timeout:g} s")
            tick()
            time.sleep(0.1)
        raise self.failure(f"exited with status {self.process.returncode} as it started")

    def post(self, path: str, **body: Any) -> dict[str, Any]:
        data = json.dumps({"model": self.name, **body}).encode()
        request = urllib.request.Request(self.url + path, data, {"Content-Type": "application/json"})
        try:
            with _direct.open(request, timeout=self.timeout) as reply:
                return json.load(reply)
        except (OSError, ValueError, http.client.HTTPException) as error:
            detail = error.read(500).decode(errors="replace") if isinstance(error, urllib.error.HTTPError) else ""
            raise self.failure(f"failed a request to {path}: {error} {detail}".rstrip()) from None

    def complete(self, prompts: Sequence[Sequence[int]], **request: Any) -> list[dict[str, Any]]:
        """A choice for each prompt of token ids, in their order."""
        return self.post("/v1/completions", prompt=prompts, **request)["choices"]

    def stop(self) -> None:
        """Returns once all its processes have gone, also those that it left behind by crashing."""
        if self._stopped:
            return
        try:
            self.process.terminate()
            with contextlib.suppress(subprocess.TimeoutExpired):
                self.process.wait(GRACE_SECONDS)
        finally:  # A second Ctrl-C only cuts the grace short.
            launch.kill_session(self.process.pid)
            self.process.communicate()
            self._stopped = True
            credentials.hide_in_log(self.log)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.stop()
