"""Checkpoints that release 0.1.0 wrote still open whole.

The file beside this one has each one's config and tensors as that release wrote them, less the values, and the
checksum of all that its ``load_model`` held when they had the values of ``filled``.
"""

import json
import math
import zlib
from pathlib import Path

import pytest
import torch

import mx_kernels as mx
from tests.runtime.families import outputs
from tests.runtime.test_nvfp4_checkpoints import write

RELEASED = json.loads(Path(__file__).with_name("checkpoints_of_0_1_0.json").read_text())


def filled(tensors):
    """Valid bytes, which differ from one key to the next."""
    result = {}
    for key, description in tensors.items():
        name, *sizes = description.split()
        dtype, shape = getattr(torch, name), [int(each) for each in sizes]
        codes = (torch.arange(math.prod(shape)) * 40503 + zlib.crc32(key.encode())).view(shape) % 65521
        if dtype.itemsize > 1:
            result[key] = (1 + codes % 64 if "scale" in key else (codes % 64 - 32) / 64).to(dtype)
        else:
            result[key] = (116 + codes % 4 if "scale" in key else codes % 120).to(torch.uint8).view(dtype)
    return result


def checksum(state):
    parts = (
        key.encode() + state[key].contiguous().flatten().view(torch.uint8).numpy().tobytes() for key in sorted(state)
    )
    return zlib.crc32(b"".join(parts))


def load(name, folder):
    tensors = filled(RELEASED[name]["tensors"])
    return mx.load_model(write(folder / "old", tensors, RELEASED[name]["config"])), tensors


@pytest.mark.parametrize("name", [name for name, each in RELEASED.items() if "checksum" in each])
def test_load_model_holds_what_the_release_did(tmp_path, name):
    assert checksum(load(name, tmp_path)[0].state_dict()) == RELEASED[name]["checksum"]


def test_a_classifier_opens_with_its_quantized_head(tmp_path):
    """The release wrote it, and took it for a language model."""
    model, tensors = load("classifier", tmp_path)
    assert checksum(model.state_dict()) == checksum(tensors) and outputs(model).shape == (1, 2)


def test_rwkv_opens_and_runs(tmp_path):
    """The release quantized the layers that the model rescales, and failed at the first call."""
    model, tensors = load("rwkv", tmp_path)
    key = "rwkv.blocks.1.attention.output.weight"
    assert torch.equal(model.get_parameter(key), mx.dequantize(tensors[key], tensors[f"{key}_scale"], "mxfp8"))
    assert outputs(model).isfinite().all()
