"""Runs vLLM's real models, loaders and compile backend on CPU tensors, as if they lay on a named GPU.

vLLM fixes its platform once in a process, so each simulated GPU has its own. Only kernels are stood in for.
"""

import importlib
import multiprocessing
from concurrent.futures import ProcessPoolExecutor


def _call(module, function, *args):
    return getattr(importlib.import_module(f"{__name__}.{module}"), function)(*args)


class Machine:
    """The processes of one simulated GPU, or of several tensor-parallel ranks."""

    def __init__(self, arch, folder, ranks=1):
        self.folder = folder
        context = multiprocessing.get_context("spawn")
        self.pools = [
            ProcessPoolExecutor(1, context, _call, ("boot", "start", arch, folder, rank, ranks))
            for rank in range(ranks)
        ]

    def call(self, function, *args):
        """The first rank's result of a function of ``engine``."""
        futures = [pool.submit(_call, "engine", function, *args) for pool in self.pools]
        return next(iter([future.result(timeout=600) for future in futures]))

    def run(self, case):
        return self.call("run", case, self.folder)

    def __enter__(self):
        return self

    def __exit__(self, *error):
        for pool in self.pools:
            pool.shutdown()
