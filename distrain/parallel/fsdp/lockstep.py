"""See to it that all ranks mean the same collective.

Left to itself, FSDP pairs one rank's block with another's, and gives wrong gradients or hangs. So
the ranks compare notes on the host before each collective, until a few batches in a row have made
the same ones. That sequence is then their *plan*, which each follows without asking. A rank that
departs from it plays out the planned collectives on scratch memory, and so meets the others at
their next exchange on the host.
"""

import struct
import zlib
from collections.abc import Callable, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from distrain.distributed.communicator import Communicator, PeerError
from distrain.errors import RunError

_INTENT = struct.Struct("<IBd")  # a checksum of what a rank is about to do, its kind, and a number
_DONE, _IDLE, _GATHER, _OTHER = range(4)
_END_OF_PASS = "has ended a forward or a backward pass"

StandIn = Callable[[], None]  # takes part in a collective, with nothing that matters


class _Entry(NamedTuple):
    action: str
    size: int  # of the collective, or of what goes with an exchange on the host
    stand_in: StandIn | None = None  # an exchange has none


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

    def begin_batch(self, may_plan: bool) -> None:
        """``may_plan`` says that it runs forward and backward once."""
        is_planned = may_plan and self._num_repeats >= self._num_needed
        self._next, self._counts, self._is_settled = 0 if is_planned else None, None, False
        self._trace = [] if may_plan and not is_planned else None
        self.after_collective()

    def after_collective(self) -> None:
        if self._trace is not None:
            self._num_collectives = self._comm.count_collectives()

    def before_gather(self, action: str, size: int, stand_in: StandIn) -> None:
        """Ranks that are in ``wait_for_others`` count as willing."""
        if not self._is_planned(_Entry(action, size, stand_in)):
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
            elif kind == _DONE or not ends_call:
                return

    def _is_planned(self, entry: _Entry) -> bool:
        if self._next is not None and self._plan[self._next][:2] == entry[:2]:
            self._next += 1
            return True
        self._depart(entry.action)
        # The model may have collectives of its own, which a rank that departs could not play out.
        if self._trace is not None and self._comm.count_collectives() != self._num_collectives:
            self._trace, self._num_repeats = None, 0
        if self._trace is not None:
            self._trace.append(entry)
        return False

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

    def _exchange(self, action: str, kind: int, number: float = 0) -> list[tuple[int, int, float]]:
        messages = self._comm.all_gather_bytes(_INTENT.pack(_code(action), kind, number))
        intents = [_INTENT.unpack(message) for message in messages]
        kinds = {kind for _, kind, _ in intents}
        codes = {code for code, kind, _ in intents if kind >= _GATHER}
        if len(codes) > 1 or (_OTHER in kinds and len(kinds) > 1):
            raise _out_of_step(self._comm.all_gather_object(action))
        return intents


def _code(action: str) -> int:
    return zlib.crc32(action.encode(errors="replace"))


def _out_of_step(actions: list[str]) -> RunError:
    other = next((rank for rank, action in enumerate(actions) if action != actions[0]), 1)
    return RunError(
        f"The workers are out of step: worker 0 {actions[0]}, while worker {other} "
        f'{actions[other]}. With strategy="fsdp" all workers must run the same blocks in the same '
        "order, and backward equally often. Base the choice of blocks on self.global_step, or "
        "name a module that holds the choice in block_classes."
    )
