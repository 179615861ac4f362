"""See to it that all ranks mean the same collective.

Left to itself, FSDP pairs one rank's block with another's, and gives wrong gradients or hangs. So
the ranks compare notes on the host before each collective, until a few batches in a row have made
the same ones. That sequence is then their *plan*, which each follows without asking. A rank that
departs from it plays out the planned collectives on scratch memory, and so meets the others at
their next exchange on the host.
"""

import struct
import zlib
from collections.abc import Callable, Mapping, Sequence
from enum import IntEnum
from typing import NamedTuple

import torch
from torch import Tensor

from distrain.distributed.communicator import Communicator, PeerError
from distrain.errors import RunError

_INTENT = struct.Struct("<IBd")  # a checksum of what a rank is about to do, its kind, and a number
_DONE, _IDLE, _TURN, _GATHER, _OTHER = range(5)
_NO_SIZE = -1
_END_OF_PASS = "has ended a forward or a backward pass"

StandIn = Callable[[], None]  # takes part in a collective, with nothing that matters


class Graph(IntEnum):
    """Where the autograd graph through a block begins. That decides when it is reduced."""

    FROM_INPUTS = 0
    FROM_WEIGHTS = 1
    NONE = 2


class Turn(NamedTuple):
    """The block that a rank is about to run."""

    root: str
    place: int  # among the root's blocks; their number stands for the end of its forward pass
    graph: Graph


class _Entry(NamedTuple):
    action: str
    size: int  # of the collective, or of what goes with an exchange on the host
    stand_in: StandIn | None = None  # an exchange has none
    turn: Turn | None = None


class Lockstep:
    """Owns the plan, and how far the batch under way has come in it."""

    def __init__(self, comm: Communicator) -> None:
        self._comm = comm
        self._plan: list[_Entry] = []
        self._num_repeats, self._num_needed = 0, 2
        self._trace: list[_Entry] | None = None  # of a batch that is checked, and might be planned
        self._num_collectives = 0  # after the latest that is in the trace
        self._next: int | None = None  # in the plan, while it is followed
        self._counts: list[float] | None = None  # of the ranks, once the batch has exchanged them
        self._is_settled = False  # what remains of the step follows from what all ranks know
        self._agreed: str | None = None  # a gather that the latest exchange has already announced

    def begin_batch(self, may_plan: bool) -> None:
        """``may_plan`` says that it runs forward and backward once."""
        is_planned = may_plan and self._num_repeats >= self._num_needed
        self._next, self._counts, self._is_settled = 0 if is_planned else None, None, False
        self._trace, self._agreed = [] if may_plan and not is_planned else None, None
        self.after_collective()

    def after_collective(self) -> None:
        if self._trace is not None:
            self._num_collectives = self._comm.count_collectives()

    def next_turn(self, own: Turn, actions: Sequence[str]) -> Turn:
        """The earliest that any rank has come to. ``actions`` describe the root's places."""
        if self._next is not None:
            planned = self._plan[self._next].turn
            if planned and planned.root == own.root and planned.place <= own.place:
                self._next += 1
                return planned
        self._leave_plan(actions[own.place])
        number = own.place * len(Graph) + own.graph
        intents = self._exchange(actions[own.place], _TURN, number, subject=own.root)
        numbers = [int(number) for _, kind, number in intents if kind == _TURN]
        place, graph = divmod(min(numbers), len(Graph))
        turn = Turn(own.root, place, Graph(graph))
        self._agreed = actions[place] if len(numbers) == len(intents) else None
        if self._trace is not None:
            self._trace.append(_Entry(actions[place], _NO_SIZE, lambda: None, turn))
        self.after_collective()
        return turn

    def before_gather(self, action: str, size: int, stand_in: StandIn) -> None:
        """Ranks that are in ``wait_for_others`` count as willing."""
        agreed, self._agreed = self._agreed, None
        if not self._is_planned(_Entry(action, size, stand_in)) and action != agreed:
            self._exchange(action, _GATHER)

    def before_reduce(self, action: str, size: int, stand_in: StandIn, count: float) -> list[float]:
        """Return each rank's ``count``."""
        if self._counts is None and self._is_planned(_Entry(action, 0)):
            self._counts = self._ask_as_planned(count, b"")[0]
        if not self._is_planned(_Entry(action, size, stand_in)):
            self._counts = self._agree(action, count)
        assert self._counts is not None
        return self._counts

    def all_gather_status(self, message: bytes) -> list[bytes]:
        """In a batch that may be planned, the first one ends the plan."""
        if self._is_planned(_Entry(_END_OF_PASS, len(message))):
            messages = self._ask_as_planned(0, message)[1]
            self._next, self._is_settled = None, True
            return messages
        self._agree(_END_OF_PASS, 0)
        if (trace := self._trace) is not None:
            is_same = [entry[:2] for entry in trace] == [entry[:2] for entry in self._plan]
            self._plan, self._trace = trace, None
            self._num_repeats = self._num_repeats + 1 if is_same else 1
            if not _has_every_block(trace):  # or one rank might later come to the missing one
                self._num_repeats = 0
        return self._comm.all_gather_bytes(message)

    def all_gather_number(self, action: str, number: Tensor) -> list[float]:
        """Each rank's, once all are about to do ``action``."""
        if not (self._is_settled and number.is_cuda and self._comm.is_asynchronous):
            self._depart(action)
            return self._agree(action, number.item())
        marked = torch.stack([torch.ones_like(number), number]).double()
        marks, numbers = self._comm.all_gather_on_device(marked).T.tolist()
        if not all(marks):
            raise PeerError("A collective was aborted.")
        return list(numbers)

    def wait_for_others(self, gathers: Mapping[str, Callable[[], None]], ends_call: bool) -> None:
        """Supply this rank's shards until no rank needs any, or until all have ended their call.

        So ranks may run forward unequally often, as in uneven validation and in text generation.
        """
        by_code = {_code(action): gather for action, gather in gathers.items()}
        own = ("has ended its call", _DONE) if ends_call else ("has no batches left", _IDLE)
        while True:
            code, kind, _ = max(self._exchange(*own), key=lambda intent: intent[1])
            if kind == _GATHER:
                by_code[code]()
            elif kind == _DONE or (kind == _IDLE and not ends_call):
                return

    def _is_planned(self, entry: _Entry) -> bool:
        if self._next is not None and self._plan[self._next][:2] == entry[:2]:
            self._next += 1
            return True
        self._leave_plan(entry.action)
        if self._trace is not None:
            self._trace.append(entry)
        return False

    def _leave_plan(self, action: str) -> None:
        self._depart(action)
        # The model may have collectives of its own, which a rank that departs could not play out.
        if self._trace is not None and self._comm.count_collectives() != self._num_collectives:
            self._trace, self._num_repeats = None, 0

    def _depart(self, action: str) -> None:
        """Leave the plan, if it is being followed. Raise unless all ranks do, and in one way."""
        if (place := self._next) is None:
            return
        self._next, self._num_repeats = None, 0
        self._num_needed *= 2  # so that a model whose blocks vary seldom pays for this
        for entry in self._plan[place:]:
            if entry.stand_in is None:
                self._ask((place, action), 0, bytes(entry.size))
                return
            entry.stand_in()

    def _ask_as_planned(self, number: float, payload: bytes) -> tuple[list[float], list[bytes]]:
        return self._ask((len(self._plan), ""), number, payload)

    def _ask(
        self, departure: tuple[int, str], number: float, payload: bytes
    ) -> tuple[list[float], list[bytes]]:
        """One of the plan's exchanges. A ``departure`` is a place in it, and what came instead."""
        own = _INTENT.pack(_code(repr(departure)), _OTHER, number)
        messages = self._comm.all_gather_bytes(own + payload)
        codes, _, numbers = zip(*map(_INTENT.unpack_from, messages), strict=True)
        if len(set(codes)) > 1:
            departures = self._comm.all_gather_object(departure)
            first = min(departures)[0]
            planned = self._plan[first].action
            raise _out_of_step([action if at == first else planned for at, action in departures])
        return list(numbers), [message[_INTENT.size :] for message in messages]

    def _agree(self, action: str, number: float) -> list[float]:
        return [number for _, _, number in self._exchange(action, _OTHER, number)]

    def _exchange(
        self, action: str, kind: int, number: float = 0, subject: str | None = None
    ) -> list[tuple[int, int, float]]:
        """The ranks that are not idle must have the same action, or at least its ``subject``."""
        self._agreed = None
        messages = self._comm.all_gather_bytes(_INTENT.pack(_code(subject or action), kind, number))
        intents = [_INTENT.unpack(message) for message in messages]
        kinds = {kind for _, kind, _ in intents}
        codes = {code for code, kind, _ in intents if kind >= _TURN}
        if len(codes) > 1 or (_OTHER in kinds and len(kinds) > 1):
            raise _out_of_step(self._comm.all_gather_object(action))
        return intents


def _has_every_block(trace: list[_Entry]) -> bool:
    places = {entry.turn[:2] for entry in trace if entry.turn}
    return all((root, place - 1) in places for root, place in places if place)


def _code(action: str) -> int:
    return zlib.crc32(action.encode(errors="replace"))


def _out_of_step(actions: list[str]) -> RunError:
    other = next((rank for rank, action in enumerate(actions) if action != actions[0]), 1)
    return RunError(
        f"The workers are out of step: worker 0 {actions[0]}, while worker {other} "
        f'{actions[other]}. With strategy="fsdp" all workers must call the same models in the same '
        "order, and backward equally often. Base such a choice on self.global_step. For one among "
        "blocks, name a module that holds it in block_classes."
    )
