"""Check before each collective that all ranks mean the same one.

Left to itself, FSDP pairs one rank's block with another's, and gives wrong gradients or hangs.
"""

import struct
import zlib
from collections.abc import Callable, Mapping

from distrain.distributed.communicator import Communicator
from distrain.errors import RunError

_INTENT = struct.Struct("<IBd")  # a checksum of what a rank is about to do, its kind, and a number
_DONE, _IDLE, _GATHER, _OTHER = range(4)


def agree(comm: Communicator, action: str, number: float = 0.0) -> list[float]:
    """Wait until all ranks are about to do ``action``. Return each one's ``number``."""
    return [number for _, _, number in _exchange(comm, action, _OTHER, number)]


def agree_to_gather(comm: Communicator, action: str) -> None:
    """As ``agree``, but ranks that are in ``wait_for_others`` count as willing."""
    _exchange(comm, action, _GATHER)


def wait_for_others(
    comm: Communicator, gathers: Mapping[str, Callable[[], None]], ends_call: bool
) -> None:
    """Supply this rank's shards until no rank needs any, or until all have ended their call.

    So ranks may run forward unequally often, as in uneven validation and in text generation.
    """
    by_code = {_code(action): gather for action, gather in gathers.items()}
    own = ("has ended its call", _DONE) if ends_call else ("has no batches left", _IDLE)
    while True:
        code, kind, _ = max(_exchange(comm, *own), key=lambda intent: intent[1])
        if kind == _GATHER:
            by_code[code]()
        elif kind == _DONE or not ends_call:
            return


def _exchange(
    comm: Communicator, action: str, kind: int, number: float = 0.0
) -> list[tuple[int, int, float]]:
    messages = comm.all_gather_bytes(_INTENT.pack(_code(action), kind, number))
    intents = [_INTENT.unpack(message) for message in messages]
    kinds = {kind for _, kind, _ in intents}
    codes = {code for code, kind, _ in intents if kind >= _GATHER}
    if len(codes) > 1 or (_OTHER in kinds and len(kinds) > 1):
        raise _out_of_step(comm.all_gather_object(action))
    return intents


def _code(action: str) -> int:
    return zlib.crc32(action.encode(errors="replace"))


def _out_of_step(actions: list[str]) -> RunError:
    other = next(rank for rank, action in enumerate(actions) if action != actions[0])
    return RunError(
        f"The workers are out of step: worker 0 {actions[0]}, while worker {other} "
        f'{actions[other]}. With strategy="fsdp" all workers must run the same blocks in the same '
        "order, and backward equally often. Base the choice of blocks on self.global_step, or "
        "name a module that holds the choice in block_classes."
    )
