"""What ``MXLinear`` and a layer of experts share: buffers in their device's form, and standard bytes for others."""

import traceback
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, Self

import torch
from torch import Tensor, nn

from mx_kernels.backends import settle
from mx_kernels.spec import checks, formats, fp8

Tensors = dict[str, Tensor]
"""Tensors by the name of their buffer."""
Prepared = tuple[Tensors, dict[str, Any]]
"""A layer's buffers, and the attributes that describe them."""


def refuse_save_pretrained(*args: object, **kwargs: object) -> None:
    raise RuntimeError("save_pretrained cannot write MX layers; use mx_kernels.save_model(model, folder)")


class _Renamed:
    """accelerate's copy of a state dict, in which it will look for our buffers."""

    def __init__(self, tensors: Mapping[str, Tensor], keys: dict[str, str]) -> None:
        self.tensors, self.keys = tensors, keys

    def __getitem__(self, name: str) -> Tensor:
        return self.tensors[self.keys.get(name, name)]

    def get(self, name: str, default: None = None) -> Tensor:
        return self[name]


class Holder(nn.Module):
    """Gives and takes the standard MX bytes when it is saved, loaded, copied, moved or offloaded."""

    KEYS: ClassVar[dict[str, str]]
    """The key in a state dict of what each buffer is prepared from."""
    weights: str
    format = ""
    """What the kernels call ``weights``, which for FP8 depends on the scales."""
    block: fp8.Block | None = None
    layout: str
    dtype: torch.dtype
    _device: torch.device
    _residue: Any
    """What the host keeps of a repacked weight, so that its standard bytes can be given back. Otherwise None."""
    _scales: Tensors | None = None
    """FP8's scales as they were given, on the host. None while the layer is offloaded, and its buffers hold them."""
    _scale_shapes: dict[str, tuple[int, ...]]

    def _form(self) -> Tensors:
        """The shapes and dtypes of the standard bytes, on the meta device."""
        raise NotImplementedError

    def _unpack(self) -> Tensors:
        """The standard bytes, on any device."""
        raise NotImplementedError

    def _prepare(self, standard: Tensors, layout: str | None = None) -> Prepared:
        """With no ``layout``, the best one for the device and the values is taken."""
        raise NotImplementedError

    def _prepare_fp8(
        self, standard: Tensors, names: Sequence[str], layout: str | None
    ) -> tuple[dict[str, Any], dict[str, Any]]:
        """The arguments for preparing FP8 weights whose scales have these ``names``, and the attributes to keep.

        A reload in place keeps the format, since the buffers' shapes depend on it. So does a layer with no values.
        """
        scales = {name: fp8.check_scales(self.KEYS[name], standard[name]) for name in names}
        is_fixed = self.format and (layout or not checks.has_values(scales[names[0]]))
        arguments = {"block": self.block, "powers_of_two": self.format == formats.MXFP8.name if is_fixed else None}
        kept = {name: each if each.is_meta else each.to("cpu", copy=True) for name, each in scales.items()}
        return arguments, {"_scales": kept, "_scale_shapes": {name: tuple(x.shape) for name, x in kept.items()}}

    def _fp8_form(self) -> Tensors:
        shapes = self._scale_shapes if self.weights == formats.FP8.name else {}
        return {name: torch.empty(shape, dtype=torch.float32, device="meta") for name, shape in shapes.items()}

    def _fp8_scales(self) -> Tensors:
        return {name: each.clone() for name, each in (self._scales or {}).items()}

    def _is_standard_fp8(self) -> bool:
        return self.weights == formats.FP8.name and self._scales is None

    def _hold(self, prepared: Prepared) -> None:
        for name, tensor in prepared[0].items():
            self.register_buffer(name, tensor, persistent=False)
        vars(self).update(prepared[1], _device=self._held_on())

    def _held_on(self) -> torch.device:
        return getattr(self, next(iter(self.KEYS))).device

    def _move(self, device: torch.device) -> None:
        # Only to_empty leads away from the meta device. It gives zeros, which a global scale may not be, nor an FP8
        # scale that is to stay a power of two.
        def move(name: str, tensor: Tensor) -> Tensor:
            is_one = "global" in name or (self.format == formats.MXFP8.name and name in self._fp8_form())
            return torch.full_like(tensor, is_one, device=device) if tensor.is_meta else tensor.to(device)

        self._hold(self._prepare({name: move(name, each) for name, each in self._unpack().items()}))

    def _saved(self) -> Tensors:
        """Bytes that are not the buffers themselves go to the host, so that the GPU keeps one copy."""
        if self.weights == formats.NVFP4.name:  # Views of one buffer in two dtypes cannot be saved.
            return {name: each if each.is_meta else each.to("cpu", copy=True) for name, each in self._unpack().items()}
        return {name: each if self._residue is None else each.cpu() for name, each in self._unpack().items()}

    def _own_buffers(self) -> list[str]:
        """The buffers that hold the prepared weight, as opposed to any that a user registered."""
        return [name for name in self.KEYS if self._buffers.get(name) is not None]

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Never casts the weight, and prepares it anew for another device."""
        target = fn(torch.empty(1, dtype=self.dtype, device=self._held_on()))
        if target.device != self._held_on():
            self._move(target.device)
        own = [self._buffers[name] for name in self._own_buffers()]
        super()._apply(lambda tensor: tensor if any(tensor is each for each in own) else fn(tensor), recurse)
        self.dtype = target.dtype
        return self

    def __getstate__(self) -> dict[str, Any]:
        """A copy or a pickle holds the standard bytes, to be prepared for whichever device they arrive on."""
        standard = {name: each.to(self._held_on()) for name, each in self._unpack().items()}
        buffers = {name: each.view(torch.uint8) if each.itemsize == 1 else each for name, each in standard.items()}
        return super().__getstate__() | {
            "_buffers": self._buffers | buffers,
            "_non_persistent_buffers_set": set(self._non_persistent_buffers_set),
            "_residue": None,
            "_scales": None,
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._hold(self._prepare({name: getattr(self, name).view(each.dtype) for name, each in self._form().items()}))

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if name == "_hf_hook":
            self._follow_accelerate(getattr(value, "hooks", [value]))

    def __delattr__(self, name: str) -> None:
        super().__delattr__(name)
        if name == "_hf_hook" and self._non_persistent_buffers_set.isdisjoint(self._own_buffers()):
            self._move(self._held_on())

    def _follow_accelerate(self, hooks: list[Any]) -> None:
        """accelerate moves buffers behind ``_apply``'s back, and offloads only those that a state dict has."""
        hook = next((each for each in hooks if getattr(each, "offload", False) and each.offload_buffers), None)
        if hook is None:
            if self._held_on() != self._device:
                self._move(self._held_on())
            return
        form = self._form()
        if isinstance(hook.weights_map, dict) and form.keys() <= hook.weights_map.keys():
            hook.weights_map.update({name: each.cpu() for name, each in self._unpack().items()})
        else:
            hook.weights_map = _Renamed(hook.weights_map, self.KEYS)
        # The bytes arrive anew for each call, so they are multiplied as they are.
        self._hold((form, self._prepare(form, "row_major")[1] | {"_scales": None}))
        self._non_persistent_buffers_set.difference_update(self._own_buffers())

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        # A model that got its MX layers by hand, or through one of its parts, has transformers' own method still.
        if any(
            frame.f_code.co_qualname == "PreTrainedModel.save_pretrained" for frame, _ in traceback.walk_stack(None)
        ):
            refuse_save_pretrained()
        destination.update({prefix + self.KEYS[name]: each for name, each in self._saved().items()})
        rest: dict[str, Any] = {}
        super()._save_to_state_dict(rest, "", keep_vars)
        own = self._own_buffers()  # They are persistent while accelerate offloads them.
        destination.update({prefix + name: each for name, each in rest.items() if name not in own})

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Any],
        prefix: str,
        local_metadata: dict[str, Any],
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        keys = {name: prefix + self.KEYS[name] for name in self._form()}
        absent = [key for key in keys.values() if key not in state_dict]
        missing_keys += absent
        if 0 < len(absent) < len(keys):
            kind = type(self).__name__
            error_msgs.append(f"{absent[0]} is missing: an {kind} loads its MX bytes and their scales together")
            return
        if not absent:
            try:
                self._load(keys, state_dict, local_metadata.get("assign_to_params_buffers", False))
            except (TypeError, ValueError) as problem:
                error_msgs.append(str(problem) if str(problem).startswith(prefix) else f"{prefix[:-1]}: {problem}")
                return
        rest = {key: value for key, value in state_dict.items() if key not in keys.values()}
        # PyTorch would ask for the prepared buffers, and write to them, while accelerate has made them persistent.
        own = [prefix + name for name in self._own_buffers()]
        unexpected_keys += [key for key in own if rest.pop(key, None) is not None and strict]
        missing: list[str] = []
        super()._load_from_state_dict(rest, prefix, local_metadata, strict, missing, unexpected_keys, error_msgs)
        missing_keys += [key for key in missing if key not in own]

    def _load(self, keys: dict[str, str], state_dict: dict[str, Any], assign: bool) -> None:
        standard = {name: formats.scale_bytes_of(state_dict[key]) for name, key in keys.items()}
        standard |= {name: fp8.check_scales(keys[name], state_dict[keys[name]]) for name in self._fp8_form()}
        device = self._held_on()
        for name, expected in self._form().items():
            key, dtype = keys[name], standard[name].dtype
            if dtype != expected.dtype and not {dtype, expected.dtype} <= set(formats.FLOAT_DTYPES):
                raise TypeError(f"{key} has dtype {dtype}; expected {expected.dtype}")
            checks.shape(key, standard[name], tuple(expected.shape))
            if device.type == "meta" and not standard[name].is_meta and not assign:
                raise ValueError(f"{key} cannot be copied to a layer on the meta device; pass assign=True")
        if assign:
            self._hold(self._prepare(standard))
            return
        # In place and in the same layout, as for a parameter, so that captured CUDA graphs read the new values.
        buffers, attributes = self._prepare(
            {name: x.to(device, copy=True) for name, x in standard.items()}, self.layout
        )
        for name, tensor in buffers.items():
            getattr(self, name).copy_(tensor)
        settle(device)
        vars(self).update(attributes)
