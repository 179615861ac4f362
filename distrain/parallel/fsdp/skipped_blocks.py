"""Let a rank skip a block that others run, as LayerDrop does, or a batch without an image.

The others need its shards, and it needs its part of their gradients. So it passes through FSDP's
hooks for that block with a stand-in for the input, and ties the result into its graph. Backward
then comes by the block at the same point on all ranks, and this one adds zeros.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import register_fsdp_forward_method

from distrain.containers import leaves, map_leaves
from distrain.counting.nodes import SameValue
from distrain.parallel.fsdp.lockstep import Graph, Turn

if TYPE_CHECKING:
    from distrain.parallel.fsdp.model import Unit

_METHOD = "_distrain_pass_through"


class BlockOrder:
    """Owns the hooks by which the ranks agree on the next of one root's blocks."""

    def __init__(self, root: "Unit", blocks: Sequence["Unit"], device: torch.device) -> None:
        self._root, self._blocks, self._device = root, blocks, device
        self._actions = [block.gather_action for block in blocks] + [f"leaves {root.name}"]
        self._passes = [_pass_through(block.module) for block in blocks]
        self._is_in_forward = False  # a block also runs in backward, when it is recomputed
        for place, block in enumerate(blocks):
            hook = partial(self._before_block, place)
            block.module.register_forward_pre_hook(hook, prepend=True, with_kwargs=True)
        root.module.register_forward_pre_hook(partial(self._note_forward, True))
        root.module.register_forward_hook(self._after_blocks, prepend=True)
        root.module.register_forward_hook(partial(self._note_forward, False), always_call=True)

    def _note_forward(self, is_in_forward: bool, *_: Any) -> None:
        self._is_in_forward = is_in_forward

    def _before_block(self, place: int, _: nn.Module, args: Any, keywords: Any) -> Any:
        return self._catch_up(place, (args, keywords)) if self._is_in_forward else None

    def _after_blocks(self, _: nn.Module, __: Any, output: Any) -> Any:
        return self._catch_up(len(self._blocks), output)

    def _catch_up(self, place: int, values: Any) -> Any:
        """Pass through the earlier blocks that other ranks run. ``values`` carry the graph on."""
        while True:
            own = Turn(self._root.name, place, self._graph_at(place, values))
            turn = self._root.lockstep.next_turn(own, self._actions)
            if turn.place == place:
                return values
            stand_in = torch.zeros((), device=self._device)
            stand_in.requires_grad_(turn.graph is Graph.FROM_INPUTS)
            with torch.set_grad_enabled(turn.graph is not Graph.NONE):
                result = self._passes[turn.place](stand_in)
            if result.requires_grad:
                values = _tied(values, result)

    def _graph_at(self, place: int, values: Any) -> Graph:
        if place == len(self._blocks) or not torch.is_grad_enabled():
            return Graph.NONE
        if any(tensor.requires_grad for tensor in _floats(values)):
            return Graph.FROM_INPUTS
        is_trained = any(parameter.requires_grad for parameter in self._blocks[place].parameters)
        return Graph.FROM_WEIGHTS if is_trained else Graph.NONE


def _pass_through(block: nn.Module) -> Callable[[Tensor], Tensor]:
    """A function between FSDP's hooks. The block's other hooks do not see it."""
    vars(block)[_METHOD] = lambda x: x + torch.zeros_like(x, requires_grad=True)
    register_fsdp_forward_method(block, _METHOD)
    method: Callable[[Tensor], Tensor] = vars(block).pop(_METHOD)
    return method


def _tied(values: Any, result: Tensor) -> Any:
    floats = _floats(values)
    carriers = set(map(id, [each for each in floats if each.requires_grad] or floats[:1]))
    return map_leaves(lambda x: SameValue.apply(x, result) if id(x) in carriers else x, values)


def _floats(values: Any) -> list[Tensor]:
    return [x for x in leaves(values) if isinstance(x, Tensor) and x.is_floating_point()]
