"""Whole vLLM engines, each in a process of its own, which share the one GPU.

Logs go to the folder MX_TEST_OUTPUT, and an engine gets MX_TEST_TIMEOUT seconds.
"""

import multiprocessing
import os
import pickle
import socket
import time
import traceback
from pathlib import Path

from fusion_passes.compare.launch import HOST, TOGGLE
from fusion_passes.compare.server import QUIET, tail

TIMEOUT = float(os.environ.get("MX_TEST_TIMEOUT", 600))
SMALL = {
    "skip_tokenizer_init": True,
    "enable_prefix_caching": False,
    "max_num_seqs": 8,
    "max_model_len": 512,
    "max_num_batched_tokens": 512,
    "gpu_memory_utilization": 0.01,
    "kv_cache_memory_bytes": 1 << 27,
    "kernel_config": {"enable_jit_warmup": False, "enable_flashinfer_autotune": False},
}
"""The KV cache has a fixed size, because vLLM's memory profiling cannot share a GPU."""
OUR_GRAPHS = {"max_decode_cudagraph_capture_requests": 8}
"""Leaves every step of over 16 tokens to the plugin's graphs. With no setting, vLLM gives gpt-oss more of its own."""


def _run(log, result, environment, before, arguments, measure):
    with log.open("w") as file:
        for stream in (1, 2):
            os.dup2(file.fileno(), stream)
    os.environ.update(QUIET | environment, VLLM_ENABLE_V1_MULTIPROCESSING="0")
    try:
        import vllm

        before and before()
        result.write_bytes(pickle.dumps(measure(vllm.LLM(**arguments))))
    except Exception:
        traceback.print_exc()
        os._exit(1)
    if "RANK" in environment:  # A rank that left early would break the other's last step.
        time.sleep(5)
    os._exit(0)


class Engine:
    """Starts at once. It calls ``before()``, builds the engine, and keeps ``measure(llm)``."""

    def __init__(self, name, folder, measure, ours=True, arguments=None, environment=None, before=None):
        (output := Path(os.environ.get("MX_TEST_OUTPUT", folder))).mkdir(parents=True, exist_ok=True)
        self.log_file, self.result_file = output / f"{name}.log", folder / f"{name}.pickle"
        given = {"model": str(folder), **SMALL, **(arguments or {})}
        given["compilation_config"] = given.get("compilation_config", {}) | {"custom_ops": [TOGGLE] if ours else []}
        variables = {"OMP_NUM_THREADS": "2", "MX_FUSION_STRICT": "1", **(environment or {})}
        work = self.log_file, self.result_file, variables, before, given, measure
        self.process = multiprocessing.get_context("spawn").Process(target=_run, args=work)
        self.process.start()
        self.deadline = time.monotonic() + TIMEOUT

    def result(self):
        self.process.join(max(0, self.deadline - time.monotonic()))
        if self.process.exitcode != 0:
            raise RuntimeError(f"the engine's status is {self.process.exitcode}; its log ends:\n{tail(self.log_file)}")
        return pickle.loads(self.result_file.read_bytes())

    @property
    def log(self):
        return self.log_file.read_text()

    def stop(self):
        self.process.kill()
        self.process.join()


def two_ranks(name, folder, measure, arguments):
    """NCCL takes two processes on one GPU for two hosts if their ids differ, and joins them over the loopback.

    vLLM's own all-reduces need a GPU for each rank, so they are off.
    """
    with socket.create_server((HOST, 0)) as probe:
        port = probe.getsockname()[1]
    shared = {"MASTER_ADDR": HOST, "MASTER_PORT": str(port), "WORLD_SIZE": "2", "LOCAL_RANK": "0"}
    shared |= {"NCCL_SOCKET_IFNAME": "lo", "GLOO_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1", "NCCL_RAS_ENABLE": "0"}
    shared |= {"VLLM_ALLREDUCE_USE_SYMM_MEM": "0", "VLLM_ALLREDUCE_USE_FLASHINFER": "0"}
    given = arguments | {"distributed_executor_backend": "external_launcher", "disable_custom_all_reduce": True}
    given["compilation_config"] = given.get("compilation_config", {}) | {"pass_config": {"fuse_allreduce_rms": False}}
    own = ({"RANK": str(rank), "NCCL_HOSTID": f"{name}-{rank}"} for rank in range(2))
    return [Engine(each["NCCL_HOSTID"], folder, measure, True, given, shared | each) for each in own]


def selected_names(request):
    """The ``name`` of each selected test that uses the fixture which got ``request``."""
    items = (each for each in request.session.items if each.module is request.module)
    return {each.callspec.params["name"] for each in items if request.fixturename in each.fixturenames}


def running(start, names, tmp_path_factory):
    """A fixture's body. It yields the engines of ``start(name, folder)`` by name, and then stops them."""
    found = {name: start(name, tmp_path_factory.mktemp(name)) for name in sorted(names)}
    yield found
    for engine in (engine for group in found.values() for engine in group):
        engine.stop()
