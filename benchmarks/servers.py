"""Runs `vllm serve` on the loopback interface, several at once on one GPU."""

import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
import time
import urllib.error
import urllib.request
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Self

TOGGLE = "+act_mul_and_quant"
QUIET = {"VLLM_NO_USAGE_STATS": "1", "DO_NOT_TRACK": "1", "VLLM_HOST_IP": "127.0.0.1", "PYTHONUNBUFFERED": "1"}
COMMAND = (sys.executable, "-m", "vllm.entrypoints.cli.main", "serve")

_direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def tail(log: Path, lines: int = 40) -> str:
    """The end of a log. An engine's own traceback comes before its front end's, so it takes the place of that."""
    everything = log.read_text(errors="replace").splitlines() if log.exists() else []
    errors = [line for line in everything if "EngineCore" in line and " ERROR " in line]
    return "\n".join(f"    {line[:260]}" for line in (errors or everything)[-lines:])


class Server:
    """Starts at once. Its KV cache has a fixed size, because vLLM's memory profiling cannot share a GPU."""

    def __init__(
        self,
        model: Path | str,
        log: Path,
        ours: bool,
        flags: Sequence[str] = (),
        environment: Mapping[str, str] | None = None,
    ) -> None:
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        compilation: dict[str, Any] = {"cudagraph_capture_sizes": [1, 32, 64]}
        if ours:
            compilation |= {
                "cudagraph_mode": "FULL_AND_PIECEWISE",
                "custom_ops": ["+rms_norm", "+silu_and_mul", TOGGLE],
            }
        options = {
            "--host": "127.0.0.1",
            "--port": port,
            "--served-model-name": "model",
            "--max-model-len": 1024,
            "--max-num-seqs": 64,
            "--max-num-batched-tokens": 2048,
            "--gpu-memory-utilization": 0.02,
            "--kv-cache-memory-bytes": 1 << 30,
            "--compilation-config": json.dumps(compilation),
        }
        words = [str(word) for pair in options.items() for word in pair]
        self.url, self.log, self.began = f"http://127.0.0.1:{port}", log, time.monotonic()
        with log.open("w") as file:
            self.process = subprocess.Popen(
                [*COMMAND, str(model), *words, "--no-enable-prefix-caching", *flags],
                env={"OMP_NUM_THREADS": "2", **os.environ, **QUIET, **(environment or {})},
                stdout=file,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )

    def failure(self, what: str) -> RuntimeError:
        return RuntimeError(f"{self.log.stem} {what}; {self.log} ends:\n{tail(self.log)}")

    def wait(self, timeout: float) -> None:
        """Returns once it answers, within ``timeout`` seconds of its start."""
        while self.process.poll() is None:
            with contextlib.suppress(OSError), _direct.open(f"{self.url}/health", timeout=5):
                return print(f"{self.log.stem} is up after {time.monotonic() - self.began:.0f} s", flush=True)
            if time.monotonic() > self.began + timeout:
                raise self.failure(f"was not up after {timeout:.0f} s")
            time.sleep(0.5)
        raise self.failure(f"exited with status {self.process.returncode}")

    def post(self, path: str, timeout: float = 120, **body: Any) -> list[dict[str, Any]]:
        """The choices of a greedy request."""
        data = json.dumps({"model": "model", "temperature": 0, **body}).encode()
        request = urllib.request.Request(f"{self.url}/v1/{path}", data, {"Content-Type": "application/json"})
        try:
            with _direct.open(request, timeout=timeout) as reply:
                return json.load(reply)["choices"]
        except OSError as error:
            detail = error.read().decode()[:500] if isinstance(error, urllib.error.HTTPError) else ""
            raise self.failure(f"failed a request: {error} {detail}") from None

    def stop(self) -> None:
        if self.process.returncode is None:
            os.killpg(self.process.pid, signal.SIGKILL)
            self.process.wait()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.stop()
