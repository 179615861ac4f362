"""A model's blocks: the modules that are sharded, recomputed and compiled one by one."""

import copy
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from distrain.containers import leaves
from distrain.distributed.rng import restart_rnn_dropout
from distrain.errors import ArgumentError

Blocks = dict[str, nn.Module]  # by name, in the model's order; none lies inside another
_CACHES = "transformers.cache_utils"


def find_blocks(model: nn.Module, classes: Sequence[type | str] | None) -> Blocks:
    """Those of ``classes``, else what Hugging Face does not split, else the repeated ones."""
    if classes is None:
        lists = (getattr(module, "_no_split_modules", None) for module in model.modules())
        named = [name for names in lists for name in names or ()]
        return _outermost(model, lambda module: _is_of(module, named)) or _repeated(model)
    return _outermost(model, lambda module: _is_of(module, classes))


def check_block_classes(models: Sequence[nn.Module], classes: Sequence[type | str] | None) -> None:
    modules = list(nn.ModuleList(models).modules())[1:]
    for kind in classes or ():
        if not any(_is_of(module, [kind]) for module in modules):
            found = Counter(type(module).__name__ for module in modules if _size(module))
            raise ArgumentError(
                f"block_classes has {getattr(kind, '__name__', kind)}, but the model has no such "
                f"module. It has {', '.join(name for name, _ in found.most_common(12))}."
            )


def self_contained(model: nn.Module, blocks: Blocks) -> Blocks:
    """The blocks that share no parameter with the rest of the model."""
    uses = Counter(p for module in model.modules() for p in module.parameters(recurse=False))
    places = Counter(module for _, module in model.named_modules(remove_duplicate=False))

    def is_alone(block: nn.Module) -> bool:
        own = Counter(p for module in block.modules() for p in module.parameters(recurse=False))
        inner = Counter(module for _, module in block.named_modules(remove_duplicate=False))
        return all(uses[p] == count for p, count in own.items()) and all(
            places[module] == count * places[block] or not _size(module)
            for module, count in inner.items()
        )

    return {name: block for name, block in blocks.items() if is_alone(block)}


def has_forward(module: nn.Module) -> bool:
    return type(module).forward is not nn.Module.forward


def roots(module: nn.Module, name: str = "") -> Iterator[tuple[str, nn.Module]]:
    """A container such as a ``ModuleDict`` is never called, so each of its members is a root."""
    if has_forward(module):
        yield name, module
        return
    for child_name, child in module.named_children():
        yield from roots(child, f"{name}.{child_name}".lstrip("."))


def wrap_blocks(model: nn.Module, blocks: Blocks, recomputes: bool, compiles: bool) -> None:
    """Patch each block's ``forward``. No name changes, and hooks stay outside the patch."""
    if recomputes and not blocks and _size(model) and _is_trained(model):
        raise ArgumentError(
            f"activation_checkpointing has found no repeated blocks in {type(model).__name__}. "
            "Name them with block_classes."
        )
    for block in blocks.values() if recomputes or compiles else ():
        if not isinstance(block.forward, _BlockForward):  # a creator may return the same model
            block.forward = _BlockForward(block, recomputes, compiles)


@contextmanager
def unwrapped(models: Sequence[nn.Module]) -> Iterator[None]:
    """The models as their creator made them, so that a copy needs nothing of distrain's."""
    modules = nn.ModuleList(models).modules()
    patches = {m: m.forward for m in modules if isinstance(m.forward, _BlockForward)}
    for module, patch in patches.items():
        del module.forward
        vars(module).update(patch.replaced)
    try:
        yield
    finally:
        for module, patch in patches.items():
            module.forward = patch


class _BlockForward:
    def __init__(self, block: nn.Module, recomputes: bool, compiles: bool) -> None:
        self.replaced = {"forward": block.forward} if "forward" in vars(block) else {}
        self.__wrapped__ = block.forward  # for code that looks at its signature
        self._block, self._recomputes = block, recomputes
        self._forward = torch.compile(block.forward) if compiles else block.forward
        self._rnns = [m for m in block.modules() if isinstance(m, nn.RNNBase) and m.dropout]

    def __call__(self, *args: Any, **keywords: Any) -> Any:
        if not (self._recomputes and torch.is_grad_enabled()):
            return self._forward(*args, **keywords)
        options: dict[str, Any] = {"use_reentrant": False}
        if not torch.compiler.is_compiling():  # a compiled graph changes its buffers only once
            options["context_fn"] = lambda: (nullcontext(), _keeping_buffers(self._block))
            # The second pass restarts cuDNN's dropout, so the first must too, for the same masks.
            for weight in (next(rnn.parameters()) for rnn in self._rnns):
                if weight.is_cuda:
                    restart_rnn_dropout(weight.device)
        return checkpoint(self._run, keywords, *args, **options)

    def _run(self, keywords: Mapping[str, Any], *args: Any) -> Any:
        keywords = {name: _for_one_pass(value) for name, value in keywords.items()}
        return self._forward(*map(_for_one_pass, args), **keywords)


def _for_one_pass(value: Any) -> Any:
    """A second forward pass would append to Hugging Face's cache of keys and values again.

    So each gets a copy of one that has entries, such as a learnt prefix, and none for an empty one.
    """
    if type(value).__module__ != _CACHES:
        return value
    entries = {id(tensor): tensor for tensor in _entries_of(value)}
    return copy.deepcopy(value, entries) if entries else None


def _entries_of(value: Any) -> Iterator[torch.Tensor]:
    for leaf in leaves(vars(value)):
        if type(leaf).__module__ == _CACHES:
            yield from _entries_of(leaf)
        elif isinstance(leaf, torch.Tensor) and leaf.ndim > 1:
            yield leaf


@contextmanager
def _keeping_buffers(block: nn.Module) -> Iterator[None]:
    """The second pass gets copies, or BatchNorm would count its batch twice."""
    slots = [(m, *item) for m in block.modules() for item in m.named_buffers(recurse=False)]
    for module, name, buffer in slots:
        setattr(module, name, buffer.clone())
    try:
        yield
    finally:
        for module, name, buffer in slots:
            setattr(module, name, buffer)


def _outermost(model: nn.Module, is_block: Callable[[nn.Module], bool]) -> Blocks:
    found: Blocks = {}
    inside = {model}
    for name, module in model.named_modules():
        if module not in inside and is_block(module) and has_forward(module) and _size(module):
            found[name] = module
            inside.update(module.modules())
    return found


def _repeated(model: nn.Module) -> Blocks:
    """The repeated members of the largest list, and those of their classes in the other lists."""
    lists = [m for m in model.modules() if isinstance(m, nn.ModuleList | nn.Sequential)]
    members: dict[nn.Module, list[nn.Module]] = {m: list(_members(m)) for m in lists}

    def repeated(container: nn.Module) -> list[nn.Module]:
        counts = Counter(map(type, members[container]))
        return [member for member in members[container] if counts[type(member)] > 1]

    largest = max(map(repeated, lists), key=lambda found: sum(map(_size, found)), default=[])
    kinds, listed = set(map(type, largest)), set().union(*members.values())
    around = {m for m in listed if m not in largest and not set(m.modules()).isdisjoint(largest)}
    return _outermost(model, lambda m: type(m) in kinds and m in listed and m not in around)


def _members(container: nn.Module) -> Iterator[nn.Module]:
    for child in filter(_size, container.children()):
        yield from [child] if has_forward(child) else _members(child)


def _is_of(module: nn.Module, classes: Sequence[type | str]) -> bool:
    kinds = type(module).__mro__
    return any(kind in classes or kind.__name__ in classes for kind in kinds)


def _size(module: nn.Module) -> int:
    return sum(p.numel() for p in module.parameters() if not nn.parameter.is_lazy(p))


def _is_trained(model: nn.Module) -> bool:
    return any(parameter.requires_grad for parameter in model.parameters())
