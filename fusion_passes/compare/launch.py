"""Runs ``vllm serve`` for one side of a comparison: ``python launch.py SETTINGS MODEL [FLAGS]``.

A flag can be spelled in many ways, or stand in a YAML file, so the settings are applied after vLLM has parsed them all.
This file runs as a script and imports nothing of ours, so that a server loads what ``vllm serve`` would, in its order.
"""

import argparse
import contextlib
import json
import os
import sys
import threading
import time
from collections.abc import Sequence
from typing import Any

TOGGLE = "+act_mul_and_quant"
PASS_NAME = "fusion_passes.vllm_pass"
HOST = "127.0.0.1"
_PLAIN_HTTP = {
    "host": HOST,
    "enable_ssl_refresh": False,
    **dict.fromkeys(("uds", "grpc_port", "api_key", "ssl_keyfile", "ssl_certfile", "ssl_ca_certs", "root_path")),
}
_RANDOM_WEIGHTS = {
    "load_format": "dummy",
    "skip_tokenizer_init": True,
    "language_model_only": True,
    "worker_cls": "fusion_passes.compare.worker.Worker",
}
_NOT_ONE_HTTP_SERVER = ("grpc", "headless", "data_parallel_multi_port_external_lb")


def kill_session(session: int, patience: float = 60) -> None:
    """Kills the other processes of a session, and returns when they have given their GPU memory back."""
    import psutil

    deadline = time.monotonic() + patience
    while True:
        living = []
        for pid in set(psutil.pids()) - {os.getpid()}:
            with contextlib.suppress(psutil.Error, OSError):
                # A killed process shows as a zombie before its last thread has released its memory.
                if os.getsid(pid) == session and (
                    (process := psutil.Process(pid)).status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1
                ):
                    living.append(pid)
                    process.kill()
        if not living:
            return
        if time.monotonic() > deadline:
            raise RuntimeError(f"the server's processes {living} are still there {patience:.0f} s after being killed")
        time.sleep(0.02)


def end_with_parent() -> None:
    """The parent holds the other end of standard input, which therefore closes however the parent dies."""

    def watch() -> None:
        while os.read(0, 1):
            pass
        try:
            kill_session(os.getpid())
        finally:
            os._exit(1)

    threading.Thread(target=watch, daemon=True).start()


def adjust(args: argparse.Namespace, *, ours: bool, port: int, name: str, random_weights: bool) -> None:
    """Sets the toggle one way or the other, and has the server answer plain HTTP on the loopback alone."""
    for flag in _NOT_ONE_HTTP_SERVER:
        if getattr(args, flag):
            sys.exit(f"error: a comparison needs one HTTP server, so drop --{flag.replace('_', '-')}")
    if args.logprobs_mode != "raw_logprobs":
        sys.exit("error: a comparison reads the model's own log-probabilities, so drop --logprobs-mode")
    if random_weights and args.worker_cls != "auto":
        sys.exit("error: --random-weights has a worker of its own, so drop --worker-cls")
    vars(args).update(_PLAIN_HTTP | (_RANDOM_WEIGHTS if random_weights else {}), port=port, served_model_name=[name])
    compilation = args.compilation_config
    others = [each for each in compilation.custom_ops if each[1:] != TOGGLE[1:]]
    compilation.custom_ops = [*others, TOGGLE] if ours else others
    if not ours:
        passes = {slot: each for slot, each in compilation.inductor_passes.items() if each != PASS_NAME}
        for slot in compilation.inductor_passes.keys() - passes.keys():
            compilation.inductor_compile_config.pop(slot, None)  # Parsing has already put the pass there.
        compilation.inductor_passes = passes


def parse(words: Sequence[str], settings: dict[str, Any]) -> tuple[Any, argparse.Namespace]:
    """vLLM's ``serve`` subcommand, and its arguments for this side."""
    from vllm.entrypoints.cli.serve import ServeSubcommand
    from vllm.entrypoints.common.startup import cli_env_setup
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    cli_env_setup()
    command, parser = ServeSubcommand(), FlexibleArgumentParser(prog="vllm")
    command.subparser_init(parser.add_subparsers(dest="subparser"))
    args = parser.parse_args(["serve", *words])
    adjust(args, **settings)
    return command, args


def main() -> None:
    end_with_parent()
    from vllm.logger import configure_logging_from_args

    command, args = parse(sys.argv[2:], json.loads(sys.argv[1]))
    configure_logging_from_args(args)
    command.validate(args)
    command.cmd(args)


if __name__ == "__main__":
    main()
