"""Puts prepared weights where the checkpoint's were, so that vLLM can still offload and reload them."""

import contextlib
import dataclasses
import logging
from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn

from fusion_passes.integrations.vllm import compat
from mx_kernels.plan.options import Options


def store(parameter: nn.Parameter, prepared: Tensor) -> None:
    """Keeps the ``Parameter``, and so its names. Its old storage is freed, unless a direct reload will fill it again.

    Then the address is kept too, since captured graphs read it. It changes only if the first weights do not fit.
    """
    prepared = prepared.contiguous()
    storage, start = parameter.untyped_storage(), parameter.storage_offset() * parameter.element_size()
    if compat.is_reloaded_in_place(parameter) and start + prepared.nbytes <= storage.nbytes():
        view = prepared.new_empty(0).set_(storage, start // prepared.element_size(), prepared.shape, prepared.stride())
        prepared = view.copy_(prepared)
    elif prepared.untyped_storage().data_ptr() != storage.data_ptr():
        vars(parameter).pop(compat.OFFLOADED, None)
    compat.make_plain(parameter)
    parameter.data = prepared


@contextlib.contextmanager
def ignoring_errors(options: Options) -> Iterator[dict[str, Any]]:
    """Gives the options with which to prepare dummy weights. How well those fold says nothing of the real ones."""
    logger = logging.getLogger("mx_kernels")
    was_disabled, logger.disabled = logger.disabled, True
    try:
        yield dataclasses.asdict(options) | {"strict": False}
    finally:
        logger.disabled = was_disabled
