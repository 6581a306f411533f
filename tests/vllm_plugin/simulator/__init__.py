"""Runs vLLM's real models, loaders and compile backend on CPU tensors, as if they lay on a named GPU.

vLLM fixes its platform once in a process, so each simulated GPU has its own. Only kernels are stood in for.
"""

import multiprocessing
import pkgutil
import uuid
from concurrent.futures import ProcessPoolExecutor


def _call(function, *args):
    try:
        return pkgutil.resolve_name(f"{__name__}.{function}")(*args)
    except Exception as error:  # Not all of vLLM's errors can be pickled.
        raise RuntimeError(f"{type(error).__name__}: {str(error)[:1000]}") from error


class Machine:
    """The process of one simulated GPU, or those of several ranks. Caches are kept in ``folder``.

    Importing vLLM takes most of a start, so an sm_90 is a fork of one process that has done so, unless it is ``fresh``.
    """

    def __init__(self, arch, folder, ranks=1, fresh=False):
        self.folder, rendezvous = folder, folder / uuid.uuid4().hex
        multiprocessing.set_forkserver_preload([f"{__name__}.template"])
        context = multiprocessing.get_context("forkserver" if arch == "sm_90" and not fresh else "spawn")
        self.pools = [
            ProcessPoolExecutor(1, context, _call, ("boot:start", arch, folder, rendezvous, rank, ranks))
            for rank in range(ranks)
        ]

    def each(self, function, *args):
        """Every rank's result of ``module:function`` in this package."""
        futures = [pool.submit(_call, function, *args) for pool in self.pools]
        return [future.result(timeout=900) for future in futures]

    def call(self, function, *args):
        return self.each(function, *args)[0]

    def run(self, case, config=None):
        return self.call("engine:run", case, self.folder, config)

    def __enter__(self):
        return self

    def __exit__(self, *error):
        for pool in self.pools:
            pool.shutdown()
