"""What vLLM does with a model's weights after it has loaded them: reloads, offloading, saving and reading back."""

import contextlib
from unittest import mock

import torch
from vllm.config import set_current_vllm_config
from vllm.model_executor.layers.quantization.utils.quant_utils import get_and_maybe_dequant_weights
from vllm.model_executor.model_loader import ShardedStateLoader, TensorizerLoader, reload, utils

from tests.vllm_plugin.simulator import engine, moe

OFFLOADED = "_vllm_is_uva_offloaded"


def _as_captured(model):
    """What a captured graph has kept of each parameter, and which object it is."""
    return {name: (id(each), each.data_ptr(), each.shape, each.dtype) for name, each in model.named_parameters()}


def _reload(model, config, tensors, directly):
    with set_current_vllm_config(config):
        if directly:
            from vllm.model_executor.model_loader.reload import direct, inplace

            assert direct.reloads_directly(model)
            inplace.reload_weights(config, model, tensors.items(), None, True)
        else:
            reload.initialize_layerwise_reload(model)
            model.load_weights(tensors.items())
            reload.finalize_layerwise_reload(model, config.model_config)


def run(first, steps, folder, m=33):
    """Loads ``first``, and then each ``(case, directly)`` of ``steps`` after a sleep that has lost every weight.

    The result's outputs and calls are by step. It comes with the names of the parameters that have moved.
    """
    with (
        moe.watching(),
        engine.loaded(first, folder) as (model, config, result),
    ):
        engine.forward(model, config, engine.LARGEST if not config.model_config.enforce_eager else 1)
        captured, moved = _as_captured(model), set()
        kept = [each.untyped_storage() for each in model.parameters()]  # So that no address is given out again.
        for step, (case, directly) in enumerate(steps):
            plain = [each for layer in model.modules() for each in vars(layer).values() if torch.is_tensor(each)]
            for each in [*kept, *(each.untyped_storage() for each in plain if each.dim())]:
                each.fill_(0x7F)
            _reload(model, config, case.checkpoint()[1], directly)
            result.outputs[step], result.calls[step] = engine.forward(model, config, m)
            moved |= {name for name, now in _as_captured(model).items() if captured.get(name) != now}
    return result, moved


def in_shared_memory(first, steps, folder):
    """``run`` where every dense weight counts as large, and how many weights and allocations each group has."""
    from fusion_passes.integrations.vllm.layers import weights

    sizes = {"_LARGE_BYTES": 0, "_SHARED_BYTES": 300_000}
    with mock.patch.multiple(weights, **sizes, _share_memory=(spy := mock.Mock(wraps=weights._share_memory))):
        result, moved = run(first, steps, folder)
    groups = [call.args[0] for call in spy.call_args_list]
    return result, moved, [(len(each), len({one.untyped_storage().data_ptr() for one in each})) for each in groups]


class _Gpu(str):
    """Lets vLLM's own code for offloaded layers run: it skips a target whose type is "cpu"."""

    type = "cuda"


def offload(case, folder):
    """Marks every layer as vLLM's offloader does. It offloads again only the parameters that have lost the mark.

    Says of each parameter of our layers whether it has ended on the host.
    """
    wrongly_marked, view = set(), "get_accelerator_view_from_cpu_tensor"
    viewer = utils if hasattr(utils, view) else utils.current_platform  # 0.35, or 0.36

    @contextlib.contextmanager
    def offloaded(layer, device, context=utils.device_loading_context):
        for each in layer.parameters(recurse=False):
            setattr(each, OFFLOADED, True)
        with context(layer, device and _Gpu("cpu")):
            host = [each.untyped_storage() for each in layer.parameters()]
            yield layer
            marked = (each for each in layer.parameters() if hasattr(each, OFFLOADED))
            wrongly_marked.update(each for each in marked if each.untyped_storage() not in host)

    with (
        mock.patch.object(utils, "device_loading_context", offloaded),
        mock.patch.object(viewer, view, lambda x: x),
        mock.patch.object(utils, "is_pin_memory_available", lambda: False),
        moe.watching(),
        engine.loaded(case, folder) as (model, config, result),
    ):
        result.outputs[33], _ = engine.forward(model, config, 33)
    ours = {name: layer for name, layer in model.named_modules() if hasattr(layer, "mx_layout")}
    found = [pair for name, layer in ours.items() for pair in layer.named_parameters(name, recurse=False)]
    return result, {name: hasattr(each, OFFLOADED) and each not in wrongly_marked for name, each in found}


def save(case, folder, target, tensorized=False):
    with moe.watching(), engine.loaded(case, folder) as (model, config, _):
        if tensorized:
            TensorizerLoader.save_model(model, {"tensorizer_uri": str(target / "model.tensors")}, config.model_config)
        else:
            ShardedStateLoader.save_model(model, str(target))


def share(case, folder):
    """Offers the model to peers, with a stand-in for the transport. Returns whether that was started."""
    from vllm.preload.model_share import ModelShareEngine

    with moe.watching(), engine.loaded(case, folder) as (model, _, result):
        peer = mock.Mock(**{"transport.start_listener.return_value": None})
        ModelShareEngine.share(peer, model)
        return result, peer.transport.start_listener.called


def build_for_another_loader(case, folder):
    """The kernels of a model that is built as model_share's receiver and the weight cache daemon build theirs."""
    from fusion_passes.integrations.vllm import compat

    with engine.loaded(case, folder) as (_, config, result), set_current_vllm_config(config):
        config.compilation_config.static_forward_context.clear()
        result.log.clear()
        with utils.set_default_torch_dtype(torch.bfloat16), torch.device("meta"):
            model = utils.initialize_model(vllm_config=config)
    return result, {type(compat.kernel_of(layer)).__name__ for name, layer in model.named_modules() if "_proj" in name}


def held_bytes(case, folder):
    """The bytes that the parameters of our layers use, and those of their storage."""
    with moe.watching(), engine.loaded(case, folder) as (model, _, _):
        held = [each for layer in model.modules() if hasattr(layer, "mx_layout") for each in layer.parameters(False)]
        return sum(each.nbytes for each in held), sum(each.untyped_storage().nbytes() for each in held)


def read_all_back(case, folder):
    """Each linear layer of ours, with the result of the load."""
    with moe.watching(), engine.loaded(case, folder) as (model, _, result):
        ours = {name: each for name, each in model.named_modules() if hasattr(each, "mx_layout") and "_proj" in name}
        return result, {
            name: get_and_maybe_dequant_weights(each, torch.bfloat16).detach() for name, each in ours.items()
        }


def read_back(case, folder, name):
    """The call by which MLA gets the weight of ``kv_b_proj``."""
    with engine.loaded(case, folder) as (model, _, _):
        return get_and_maybe_dequant_weights(model.get_submodule(name), out_dtype=torch.bfloat16).detach()
