"""The parts of ``mx-fusion compare`` that call vLLM, on a simulated GPU."""

import os
from unittest import mock

from vllm.engine.arg_utils import AsyncEngineArgs
from vllm.model_executor.model_loader.dummy_loader import DummyModelLoader

from fusion_passes.compare import bench, launch, server
from fusion_passes.compare.random_weights import use_random_weights
from fusion_passes.integrations.vllm import is_requested
from tests.compare.harness import STAND_IN
from tests.vllm_plugin.simulator import moe


def parse(words):
    """For each side, what the server would be started with, or why it would not be."""
    found = []
    for ours in (False, True):
        with mock.patch.dict(os.environ):
            try:
                settings = {"ours": ours, "port": 1234, "name": "m", "random_weights": False, "tokens": 96}
                _, args = launch.parse(words, settings)
            except SystemExit as refusal:
                return str(refusal)
        args.model = args.model_tag
        config = AsyncEngineArgs.from_cli_args(args).create_engine_config()
        compilation = config.compilation_config
        found.append(
            {
                "switched on": (
                    is_requested(config),
                    "post_grad_custom_post_pass" in compilation.inductor_compile_config,
                ),
                "rms_norm": "+rms_norm" in compilation.custom_ops,
                "address": (args.host, args.port, args.uds, args.api_key, args.ssl_keyfile),
                "shared": (compilation.cache_dir, config.kv_events_config, args.middleware),
                "log": (config.logging_config.log_level, config.logging_config.formatter, args.enable_log_requests),
                "max_logprobs": config.model_config.max_logprobs,
                "max_model_len": config.model_config.max_model_len,
            }
        )
    return found


def load(folder, flags):
    """Two rounds of the real ``vllm bench serve`` on a stand-in server, with a proxy and a key that it must not use."""
    load = bench.Bench(folder, folder / "bench.log", 8, 4)
    load.use_tokens([5, 9, 40])
    with (
        mock.patch.object(server, "COMMAND", STAND_IN),
        server.Server("m", folder / "server.log", False, flags) as running,
        mock.patch.dict(os.environ, http_proxy=f"{running.url}/proxy", no_proxy="", OPENAI_API_KEY="secret"),
    ):
        running.wait()
        return [load.measure(running, 3, round) for round in (0, 1)]


def run_with_random_weights(case, folder):
    with mock.patch.object(DummyModelLoader, "load_weights", DummyModelLoader.load_weights):
        use_random_weights()
        return moe.run(case, folder)
