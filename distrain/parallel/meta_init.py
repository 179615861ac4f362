"""Give values to a model that was built on the meta device, one block at a time.

Each block is initialised in full, from a seed of its own. So its weights do not depend on the
number of workers, and it can be sharded before the next one takes any memory.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from distrain.distributed.rng import derive, draw_seed, globals_preserved, seed_globals
from distrain.errors import ArgumentError
from distrain.parallel.blocks import Blocks, find_blocks, roots, self_contained

Slot = tuple[nn.Module, str, Tensor]  # a module, and the name of a parameter or buffer in it

_UNSET = 0xFF  # in every byte: NaN, as a float


def has_meta_tensors(model: nn.Module) -> bool:
    return any(tensor.is_meta for tensor in (*model.parameters(), *model.buffers()))


def initialize(
    model: nn.Module, classes: Sequence[type | str] | None, device: torch.device
) -> None:
    for _ in _parts(model, classes, device):
        pass


def _parts(
    model: nn.Module, classes: Sequence[type | str] | None, device: torch.device
) -> Iterator[tuple[str, nn.Module]]:
    """In the order in which FSDP shards them, so that the seeds are the same."""
    for _, root in roots(model):
        if has_meta_tensors(root):
            yield from block_by_block(root, find_blocks(root, classes), device)
    yield from block_by_block(model, {}, device)  # what a container holds itself


def initialize_on_host(
    models: Sequence[nn.Module], classes: Sequence[type | str] | None, device: torch.device
) -> None:
    """With the values that they would get on ``device``, which holds one block at a time."""
    for model in filter(has_meta_tensors, models):
        for _, part in _parts(model, classes, device):
            part.cpu()


def block_by_block(
    model: nn.Module, blocks: Blocks, device: torch.device
) -> Iterator[tuple[str, nn.Module]]:
    """Yield each block once it has its values, and at last the model, once the rest has."""
    blocks = self_contained(model, blocks)
    seed = draw_seed() if has_meta_tensors(model) else 0
    for name, part in (*blocks.items(), ("", model)):
        slots = [slot for slot in _slots(part) if slot[2].is_meta]
        if slots:
            with globals_preserved(device):
                seed_globals(derive(seed, name), device)
                _fill(model, slots, device)
        yield name, part


def _fill(model: nn.Module, slots: list[Slot], device: torch.device) -> None:
    """Run the initialisers that can reach these slots, while all others are on the meta device."""
    chosen, owners = {slot[:2] for slot in slots}, {slot[0] for slot in slots}
    others = [slot for slot in _slots(model) if slot[:2] not in chosen]
    _replace(slots, lambda tensor: _unset_like(tensor, device))
    with _on_meta(others), torch.no_grad(), device:
        _run_initializers(model, owners, None, set())
    prefixes = {module: f"{name}." if name else "" for name, module in model.named_modules()}
    for module, name, _ in slots:
        tensor = getattr(module, name).detach()
        is_float = tensor.is_floating_point() or tensor.is_complex()
        if tensor.is_meta or (tensor.isnan().any() if is_float else _is_unset(tensor)):
            raise ArgumentError(
                f"`{prefixes[module]}{name}` is on the meta device, and nothing initialises it. "
                f"Give {type(module).__name__} a reset_parameters method that fills it in place."
            )


def _run_initializers(
    module: nn.Module, owners: set[nn.Module], inherited: Any, done: set[nn.Module]
) -> bool:
    """Children first, so that a parent has the last word. Return whether any owner was found.

    ``inherited`` is the nearest ``_init_weights(module)``, as Hugging Face and nanoGPT have it.
    """
    for_each = _method(module, "_init_weights") or inherited
    found = [_run_initializers(child, owners, for_each, done) for child in module.children()]
    if module not in owners and not any(found):
        return False
    if module not in done:
        done.add(module)
        names = ["reset_parameters", "_reset_parameters"]
        if not _method(module, "_init_weights"):  # Hugging Face's would go over all blocks again
            names.append("init_weights")
        for method in filter(None, (_method(module, name) for name in names)):
            method()
        if for_each is not None:
            for_each(module)
    return True


def _method(module: nn.Module, name: str) -> Any:
    """Not one that a wrapper, such as PEFT's, passes on from the module inside it."""
    return getattr(module, name) if callable(getattr(type(module), name, None)) else None


@contextmanager
def _on_meta(slots: list[Slot]) -> Iterator[None]:
    real = [slot for slot in slots if not slot[2].is_meta]
    _replace(real, lambda tensor: torch.empty(tensor.shape, dtype=tensor.dtype, device="meta"))
    try:
        yield
    finally:
        for module, name, tensor in slots:  # also those to which an initialiser has assigned
            if getattr(module, name) is not tensor:
                setattr(module, name, tensor)


def _replace(slots: list[Slot], make: Callable[[Tensor], Tensor]) -> None:
    """Tied tensors stay tied, which they do not in ``to_empty``."""
    made: dict[int, Tensor] = {}
    for module, name, tensor in slots:
        if id(tensor) not in made:
            new, is_parameter = make(tensor), isinstance(tensor, nn.Parameter)
            made[id(tensor)] = nn.Parameter(new, tensor.requires_grad) if is_parameter else new
            vars(made[id(tensor)]).update(vars(tensor))  # marks, such as one against weight decay
        setattr(module, name, made[id(tensor)])


def _slots(root: nn.Module) -> list[Slot]:
    return [
        (module, name, tensor)
        for module in root.modules()
        for listed in (module.named_parameters, module.named_buffers)
        for name, tensor in listed(recurse=False, remove_duplicate=False)
    ]


def _unset_like(tensor: Tensor, device: torch.device) -> Tensor:
    new = torch.empty(tensor.shape, dtype=tensor.dtype, device=device)
    new.view(-1).view(torch.uint8).fill_(_UNSET)
    return new


def _is_unset(tensor: Tensor) -> bool:
    return bool(tensor.numel() and (tensor.reshape(-1).view(torch.uint8) == _UNSET).all())
