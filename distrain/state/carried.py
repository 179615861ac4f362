"""The tensors that training leaves in a model's plain attributes, such as a hidden state.

A cache looks just the same, and is valid only beside the attributes that describe it. So all that
has changed in a module is saved together, or none of it: a module that replaces a buffer with
``persistent=False``, or gains a hook, saves no tensors. They come back only to the same rank, with
as many workers and the same config.
"""

import weakref
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn

from distrain.checkpoint import values
from distrain.checkpoint.snapshot import snapshot
from distrain.containers import leaves
from distrain.fast_paths.hooks import count_hooks
from distrain.state.digest import encoded_digest
from distrain.state.holders import attributes_of, holds_secret, overwritten, unsaved_buffers
from distrain.state.weights import plain_name

Changes = dict[str, dict[str, Any]]  # encoded values, by module and attribute


class CarriedTensors:
    """Owns the attributes of one model's modules, as they were built."""

    def __init__(self, model: nn.Module) -> None:
        self._built = {name: _BuiltModule(module) for name, module in _modules(model)}

    def changes(self, model: nn.Module) -> Changes:
        found = {}
        for name, module in _modules(model):
            if name in self._built and (changed := self._built[name].changes(module, model)):
                found[name] = changed
        return found

    def load(self, model: nn.Module, saved: Changes, device: torch.device) -> None:
        """What ``saved`` lacks returns to what it was built with."""
        live = self.changes(model)
        for name, module in _modules(model):
            if name in self._built and (name in saved or name in live):
                built, own = self._built[name], saved.get(name, {})
                for key in live.get(name, {}).keys() - own.keys():
                    built.reset(module, key, device)
                for key, encoded in own.items():
                    built.put(module, key, encoded, device)


class _BuiltModule:
    def __init__(self, module: nn.Module) -> None:
        self._num_hooks = count_hooks(module)
        self._buffers = list(map(weakref.ref, unsaved_buffers(module)))
        self._encoded: dict[str, Any] = {}
        self._addresses = set(map(_address, _tensors(_attributes(module))))
        self._ids = {key: id(value) for key, value in _attributes(module).items()}
        for key, value in _attributes(module).items():
            with suppress(values.NotData):
                encoded = values.encode(value)
                self._encoded[key] = snapshot(encoded) if type(encoded) is tuple else encoded

    def changes(self, module: nn.Module, model: nn.Module) -> dict[str, Any]:
        """Empty unless a tensor is among them, and a load could bring back all of them."""
        attributes = _attributes(module)
        if not _tensors(attributes) or self._is_newly_equipped(module):
            return {}
        changed = {}
        for key, value in attributes.items():
            try:
                encoded = values.encode(value)
            except values.NotData:
                if id(value) != self._ids.get(key):
                    return {}
                continue
            if key not in self._encoded or encoded_digest(encoded) != encoded_digest(
                self._encoded[key]
            ):
                changed[key] = encoded
        tensors = _tensors({key: attributes[key] for key in changed})
        if not tensors or holds_secret("", {key: attributes[key] for key in changed}):
            return {}
        weights = set(map(_address, _tensors([t.detach() for t in _weights(model)])))
        if any(_address(t) in weights or (t.is_leaf and t.requires_grad) for t in tensors):
            return {}  # a copy would no longer follow the weight that it is a view of
        # A load writes into those that were built, and a state may outlast that.
        return {key: values.encode(attributes[key], self._kept) for key in changed}

    def _is_newly_equipped(self, module: nn.Module) -> bool:
        """With a hook, or a buffer outside the ``state_dict``, which a load would lack."""
        known = {id(reference()) for reference in self._buffers}
        has_new_buffer = any(id(buffer) not in known for buffer in unsaved_buffers(module))
        return has_new_buffer or count_hooks(module) > self._num_hooks

    def reset(self, module: nn.Module, key: str, device: torch.device) -> None:
        if key in self._encoded:
            self.put(module, key, self._encoded[key], device)
        elif key not in self._ids:
            del vars(module)[key]

    def _kept(self, array: Any) -> Any:
        is_built = isinstance(array, Tensor) and _address(array) in self._addresses
        return array.clone() if is_built else array

    def put(self, module: nn.Module, key: str, encoded: Any, device: torch.device) -> None:
        live = vars(module).get(key)
        value = values.decode(encoded, device, live)
        is_built = type(live) is type(value) is Tensor and id(live) == self._ids.get(key)
        if is_built and _can_take(live, value):
            value = overwritten(live, value)  # another module may refer to it
        vars(module)[key] = value


def _modules(model: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    return iter({plain_name(name): module for name, module in model.named_modules()}.items())


def _weights(model: nn.Module) -> list[Tensor]:
    return [t for t in (*model.parameters(), *model.buffers()) if not nn.parameter.is_lazy(t)]


def _attributes(module: nn.Module) -> dict[str, Any]:
    """Pruning and weight norm compute ``weight`` anew from ``weight_orig`` or ``weight_v``."""
    derived = {name.rpartition("_")[0] for name, _ in module.named_parameters(recurse=False)}
    return {
        key: value
        for key, value in attributes_of(module).items()
        if not (key in derived and isinstance(value, Tensor))
    }


def _tensors(value: Any) -> list[Tensor]:
    return [t for t in leaves(value) if type(t) is Tensor and t.layout == torch.strided]


def _address(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr() or id(tensor)


def _can_take(live: Any, value: Tensor) -> bool:
    is_alike = (live.shape, live.dtype, live.device) == (value.shape, value.dtype, value.device)
    return is_alike and not (live.requires_grad or live.is_inference())
