"""Messages between ranks through a store, for when their process group is broken."""

import pickle
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from typing import Any

import torch.distributed as dist

_POLL_S = 0.005
_ANSWER_WAIT_S = 2.0


class Mailbox:
    """No call waits long, though the store's own would for ever on a frozen host or a cut link."""

    def __init__(self, store: dist.Store) -> None:
        self._store: Any = store
        self._unanswered: Future[Any] | None = None

    def post(self, key: str, value: Any) -> None:
        self._ask(lambda: self._store.set(key, pickle.dumps(value)), must_send=True)

    def has(self, key: str) -> bool:
        return bool(self._ask(lambda: self._store.check([key])))

    def beat(self, key: str) -> None:
        """Say that the work behind ``key`` is still going on."""
        self._ask(lambda: self._store.add(f"{key}/beats", 1))

    def receive(self, keys: list[str], wait_s: float, heartbeat: str = "") -> Iterator[Any]:
        """The values as they are posted, until time is up. Each ``beat`` starts the time anew."""
        deadline, num_beats = time.monotonic() + wait_s, 0
        while keys and time.monotonic() < deadline:
            posted = self._ask(lambda keys=keys: self._posted(keys)) or {}  # type: ignore[misc]
            yield from map(pickle.loads, posted.values())
            keys = [key for key in keys if key not in posted]
            beats = heartbeat and self._ask(lambda: self._store.add(f"{heartbeat}/beats", 0))
            if beats and beats != num_beats:
                deadline, num_beats = time.monotonic() + wait_s, beats
            time.sleep(_POLL_S)

    def _posted(self, keys: list[str]) -> dict[str, bytes]:
        return {key: self._store.get(key) for key in keys if self._store.check([key])}

    def _ask(self, operation: Callable[[], Any], must_send: bool = False) -> Any:
        """The operation's result, or None if the store is gone or does not answer."""
        is_stuck = self._unanswered is not None and not self._unanswered.done()
        if is_stuck and not must_send:
            return None
        answer: Future[Any] = Future()

        def run() -> None:
            try:
                answer.set_result(operation())
            except dist.DistError:
                answer.set_result(None)

        threading.Thread(target=run, name="distrain-store", daemon=True).start()
        try:
            return answer.result(0 if is_stuck else _ANSWER_WAIT_S)
        except TimeoutError:
            self._unanswered = answer
            return None
