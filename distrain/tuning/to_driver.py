"""Make what a trial returns or raises readable in Tune's driver, which may have no GPU."""

import contextlib
import traceback
from collections.abc import Iterator
from typing import Any

import ray.cloudpickle

from distrain.errors import ArgumentError, WorkerError
from distrain.runtime.serialization import Serializer, unpack
from distrain.tuning.text import encodable

_SERIALIZER = Serializer(ray.cloudpickle, reader_has_gpu=False)


def on_cpu(value: Any) -> Any:
    """A copy with every CUDA tensor on the CPU, whatever object holds it."""
    try:
        return unpack(_SERIALIZER.dumps(value))
    except Exception:  # Ray names what cannot be pickled, if it is ever sent
        return value


@contextlib.contextmanager
def sendable_errors() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        details = "".join(traceback.format_exception(error))
        if encodable(details) != details:  # Ray would fail to encode it, and lose the cause
            if isinstance(error, ArgumentError | WorkerError):
                headline = str(error)
            else:
                headline = f"Worker 0 raised {type(error).__name__}: {error}"
            kind = ArgumentError if isinstance(error, ArgumentError) else WorkerError
            raise kind(encodable(f"{headline}\n\n{details}")) from None
        _move_to_cpu(error, set())
        raise


def _move_to_cpu(error: BaseException | None, seen: set[int]) -> None:
    """In place, so that each error of the chain keeps its type and traceback."""
    if error is None or id(error) in seen:
        return
    seen.add(id(error))
    error.args = tuple(map(on_cpu, error.args))
    vars(error).update({name: on_cpu(value) for name, value in vars(error).items()})
    members = error.exceptions if isinstance(error, BaseExceptionGroup) else ()
    for other in (error.__cause__, error.__context__, *members):
        _move_to_cpu(other, seen)
