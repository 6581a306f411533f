"""Turns this process into a worker on a simulated GPU. It must run before anything else imports vLLM."""

import ctypes
import gc
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import torch
import torch._inductor.config

DRIVER_SYMBOLS = ("cuDriverGetVersion", "cuGetProcAddress_v2", "cuPointerGetAttribute", "cuTensorMapEncodeTiled")


def _link_driver(library):
    """vLLM's extension, which holds the real schemas of ``torch.ops._C``, loads only beside a libcuda."""
    source = "".join(f"int {name}(void) {{ return 100; }}" for name in DRIVER_SYMBOLS)
    command = ["cc", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", "-o", library, "-x", "c", "-"]
    subprocess.run(command, input=source, text=True, check=True)
    ctypes.CDLL(str(library), ctypes.RTLD_GLOBAL)


def _platform(arch):
    from vllm.platforms.interface import DeviceCapability

    if arch.startswith("gfx"):
        with mock.patch("torch.cuda.get_device_properties", return_value=SimpleNamespace(gcnArchName=arch)):
            from vllm.platforms.rocm import RocmPlatform as Base
        capability = DeviceCapability(9, 5)
    else:
        from vllm.platforms.cuda import NonNvmlCudaPlatform as Base

        capability = DeviceCapability(*divmod(int(arch.removeprefix("sm_")), 10))
    answers = {
        "get_device_capability": capability,
        "get_device_name": arch,
        "get_device_total_memory": 80 << 30,
        "num_compute_units": 132,
        "device_count": 2,
        "is_pin_memory_available": False,
        "is_integrated_gpu": False,
        "use_custom_allreduce": False,
        "get_attn_backend_cls": f"{__package__}.kernels.Attention",
        "get_punica_wrapper": f"{__package__}.kernels.Lora",
        "get_device_communicator_cls": f"{__package__}.kernels.Communicator",
    }
    methods = {name: staticmethod(lambda *_, answer=answer, **__: answer) for name, answer in answers.items()}
    return type(
        "Simulated", (Base,), {"device_type": "cpu", "dispatch_key": "CPU", "dist_backend": "gloo", **methods}
    )()


def simulate(arch):
    gc.set_threshold(200_000)
    for name in [name for name in os.environ if name.startswith(("MX_FUSION_", "VLLM_"))]:
        del os.environ[name]
    os.environ.update(
        VLLM_NO_USAGE_STATS="1",
        DO_NOT_TRACK="1",
        VLLM_HOST_IP="127.0.0.1",
        GLOO_SOCKET_IFNAME="lo",
        HF_HUB_OFFLINE="1",
        HUMMING_DISABLE_PARALLEL_BUILD="1",
        CUDA_VISIBLE_DEVICES="",
        TORCHINDUCTOR_COMPILE_THREADS="1",
        PATH=f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
    )
    torch.set_num_threads(1)
    torch._inductor.config.cpp.vec_isa_ok = False
    torch.cuda.is_available()
    with tempfile.TemporaryDirectory() as folder:
        _link_driver(Path(folder, "libcuda.so"))
    if arch.startswith("gfx"):
        from tests.vendors import install_aiter

        install_aiter(sys.modules.__setitem__)

    import vllm._C_stable_libtorch
    import vllm.platforms

    vllm.platforms.current_platform = vllm.platforms._current_platform = _platform(arch)


def start(arch, folder, rendezvous, rank, ranks):
    if "vllm" not in sys.modules:  # It is there in a fork of ``template``.
        simulate(arch)
    os.environ["VLLM_CACHE_ROOT"] = str(folder / "cache")

    from tests.vllm_plugin.simulator import kernels

    kernels.install(arch)

    from vllm.config import VllmConfig, set_current_vllm_config
    from vllm.distributed import init_distributed_environment, initialize_model_parallel

    with set_current_vllm_config(VllmConfig()):
        init_distributed_environment(ranks, rank, rendezvous.as_uri(), 0, "gloo")
        initialize_model_parallel(ranks, backend="gloo")
