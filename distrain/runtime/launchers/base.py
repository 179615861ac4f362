"""What a supervisor needs of whatever starts its workers."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from typing import Any

from distrain.runtime.agent import Probe
from distrain.runtime.serialization import Packed, Serializer


class Request:
    """A call of a ``WorkerAgent`` method, pickled once however many workers get it."""

    def __init__(
        self,
        method: Callable[..., Any],
        *args: Any,
        names: Mapping[str, Any] | None = None,
        carries_state: bool = False,
        reports_progress: bool = False,
    ) -> None:
        self.method, self.args = method, args
        self._names = names or {}  # the arguments as the user knows them, for error messages
        self._carries_state, self._reports_progress = carries_state, reports_progress
        self._stored: Any = None

    def stored_by(self, launcher: "Launcher") -> Any:
        if self._stored is None:
            message = (self.method, self.args, self._carries_state, self._reports_progress)
            packed = launcher.serializer.pack(message, self._names, self._carries_state)
            self._stored = launcher.store(packed)
        return self._stored


class WorkerHandle(ABC):
    """The driver's end of one worker process. If that dies, its futures raise."""

    @abstractmethod
    def submit(self, request: Request) -> Future[Packed]:
        """Queue a request behind the earlier ones. It never blocks."""

    @abstractmethod
    def probe(self, probe: Probe) -> Future[Any]:
        """Ask the worker's second thread, which answers while a request is running."""

    @abstractmethod
    def kill(self) -> None: ...

    def label_output(self, rank: int) -> None:  # noqa: B027
        """Say which rank the worker's printed lines come from."""


class Launcher(ABC):
    """Starts worker processes, and owns the resources that they run on."""

    serializer: Serializer
    gpus_per_worker: float
    node_id: str  # of the driver

    @property
    def is_live(self) -> bool:
        return True

    @abstractmethod
    def capacity(self) -> int:
        """How many workers could run at once."""

    @abstractmethod
    def start(self, slot: int) -> WorkerHandle | None:
        """Start a worker without waiting for it. None if this slot can never have one."""

    @abstractmethod
    def store(self, packed: Packed) -> Any:
        """Put a request where all workers can read it."""

    def on_started(self) -> None:  # noqa: B027
        """Called once the first workers have run the creators."""

    def forgo_preimports(self) -> None:  # noqa: B027
        """Have the workers that start from now on import everything themselves."""

    def close(self) -> None:  # noqa: B027
        """Release the resources, after the workers have been killed."""
