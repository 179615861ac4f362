"""``broadcast_buffers=False``, which is harmless unless the workers' buffers would differ."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor, nn

from distrain.errors import ArgumentError
from distrain.parallel import replicas

_OPTIONS = ("broadcast_buffers", "forward_sync_buffers")


class UnsharedBuffers:
    """Owns the buffers' checksums from the start of a call, if the option is given.

    A checkpoint holds one worker's buffers, so each worker's own could not be resumed.
    """

    def __init__(self, models: Sequence[nn.Module], ddp_args: Mapping[str, Any]) -> None:
        self._option = next((name for name in _OPTIONS if ddp_args.get(name) is False), None)
        self._models = models if self._option else ()
        self._before: dict[tuple[int, str], int] = {}

    def begin_call(self) -> None:
        self._before = self._checksums()

    def refuse_changes(self) -> None:
        """The buffers have just been broadcast, so all ranks find the same."""
        for key, checksum in self._checksums().items():
            if checksum != self._before.get(key):
                raise ArgumentError(
                    f"ddp_args has {self._option}=False, but training changes the buffer "
                    f"`{key[1]}`, and each worker's own could be neither saved nor validated. "
                    "Drop the option: all workers then take rank 0's buffers after each step."
                )

    def _checksums(self) -> dict[tuple[int, str], int]:
        return {
            (index, name): replicas.digest([buffer])
            for index, model in enumerate(self._models)
            for name, buffer in _own_buffers(model).items()
        }


def _own_buffers(model: nn.Module) -> dict[str, Tensor]:
    """The saved ones, except SyncBatchNorm's, which are the same on all ranks anyway."""
    saved = model.state_dict(keep_vars=True)
    return {
        name: buffer
        for prefix, module in model.named_modules()
        if not isinstance(module, nn.SyncBatchNorm)
        for name, buffer in module.named_buffers(prefix, recurse=False)
        if name in saved
    }
