"""Compiles one variant to an object file."""

import inspect
import json

import cutlass.cute as cute

from .dense import LowMGemm
from .experts import LowMExperts
from .plain import PlainGemm


def main(variant: str, path: str) -> None:
    settings = json.loads(variant)
    dense = PlainGemm if settings["weights"] == "plain" else LowMGemm
    kernel = (LowMExperts if settings.pop("experts", False) else dense)(**settings)
    *numbers, _stream = inspect.signature(kernel.__call__).parameters.values()
    arguments = [each.annotation(1) for each in numbers]
    options = "--gpu-arch sm_90a --enable-tvm-ffi"
    compiled = cute.compile(kernel, *arguments, cute.runtime.make_fake_stream(), options=options)
    compiled.export_to_c(object_file_path=path, function_name="launch")
