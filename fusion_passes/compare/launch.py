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
TOP = 20
"""How many of the likeliest tokens are asked for. vLLM allows no more by default."""
_PLAIN_HTTP: dict[str, Any] = {
    "host": HOST,
    "enable_ssl_refresh": False,
    "middleware": [],
    "max_tokenize_tokens": None,
    **dict.fromkeys(("uds", "grpc_port", "api_key", "ssl_keyfile", "ssl_certfile", "ssl_ca_certs", "root_path")),
}
_OWN_LOG = {
    "enable_log_requests": False,
    "enable_log_outputs": False,
    **dict.fromkeys(("logging_config", "otlp_traces_endpoint", "collect_detailed_traces")),
    **dict.fromkeys(("kv_events_config", "ec_events_config")),
}
"""The plugin's lines must reach the log. The user's text must not, nor may their monitoring hear of this server."""
_RANDOM_WEIGHTS = {
    "load_format": "dummy",
    "skip_tokenizer_init": True,
    "language_model_only": True,
    "worker_cls": "fusion_passes.compare.worker.Worker",
}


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


def too_long(tokens: int, max_model_len: int) -> str:
    return (
        f"a request has {tokens} tokens, and the server takes {max_model_len}; "
        "lower --input-len or --output-len, or raise --max-model-len"
    )


def _refuse(args: argparse.Namespace, random_weights: bool, tokens: int) -> None:
    """Ends before the model loads. With some of these flags, a server would wait for its peers until the timeout."""
    by_reason = {
        "a comparison needs one HTTP server": {
            "--grpc": args.grpc,
            "--headless": args.headless,
            "--api-server-count": args.api_server_count == 0,
            "--data-parallel-multi-port-external-lb": args.data_parallel_multi_port_external_lb,
        },
        "a comparison starts all its ranks itself, on this machine": {
            "--nnodes": args.nnodes > 1,
            "--data-parallel-rank": args.data_parallel_rank is not None and args.data_parallel_size > 1,
            "--data-parallel-size-local": args.data_parallel_size_local not in (None, args.data_parallel_size),
        },
        "every server gets the same prompts, and none may read what another has cached": {
            "--kv-transfer-config": args.kv_transfer_config,
        },
        "a comparison reads the model's own log-probabilities": {
            "--logprobs-mode": args.logprobs_mode != "raw_logprobs"
        },
        "--random-weights has a worker of its own": {"--worker-cls": random_weights and args.worker_cls != "auto"},
    }
    for reason, flags in by_reason.items():
        if given := [flag for flag, is_given in flags.items() if is_given]:
            sys.exit(f"error: {reason}, so drop {' and '.join(given)}")
    if 0 < (args.max_model_len or 0) < tokens:
        sys.exit(f"error: {too_long(tokens, args.max_model_len)}")


def adjust(args: argparse.Namespace, *, ours: bool, port: int, name: str, random_weights: bool, tokens: int) -> None:
    """Sets the toggle one way or the other, and has the server answer plain HTTP on the loopback alone."""
    _refuse(args, random_weights, tokens)
    vars(args).update(_PLAIN_HTTP | _OWN_LOG, port=port, served_model_name=[name])
    vars(args).update(_RANDOM_WEIGHTS if random_weights else {})
    vars(args).pop("log_level", None)
    if 0 <= args.max_logprobs < TOP:
        args.max_logprobs = TOP
    compilation = args.compilation_config
    compilation.cache_dir = ""  # vLLM loads whatever graph a named folder holds, so both sides would run stock's.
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
