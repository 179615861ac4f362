"""The proxies that an operator gets as ``self.train_loader`` and ``self.validation_loader``."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from distrain.data.counting import count_ready_made
from distrain.data.reader import LocalBatch

Read = Callable[[], Iterator[Any]]


class OperatorViews:
    """Makes the proxies of one loader, and owns the hooks that follow a pass over any of them."""

    def __init__(self) -> None:
        self._on_own_batch: Callable[[int], None] | None = None
        self._redirect: Callable[[Read], Iterator[Any]] | None = None

    def whole(self, loader: Any) -> Any:
        """For a loader all of whose batches are this rank's."""

        def announced(batch: Any) -> Any:
            self._announce(count_ready_made(batch))
            return batch

        return _ObservedLoader(loader, partial(self._pass, lambda: map(announced, loader)))

    def local(
        self, loader: Any, read: Callable[[], Iterator[LocalBatch]], length: int | None
    ) -> Any:
        """For a loader that distrain splits. ``read`` gives this rank's part of an epoch."""

        def batches() -> Iterator[Any]:
            for batch in read():
                self._announce(batch.num_samples)
                yield batch.data

        return _LocalLoader(loader, partial(self._pass, batches), length)

    @contextmanager
    def observed(self, on_batch: Callable[[int], None]) -> Iterator[None]:
        """Report the samples of each batch that an operator takes from its view of the loader."""
        self._on_own_batch = on_batch
        try:
            yield
        finally:
            self._on_own_batch = None

    @contextmanager
    def redirected(self, redirect: Callable[[Read], Iterator[Any]]) -> Iterator[None]:
        """``redirect`` gives each pass over the operator's view. It gets what would start one."""
        self._redirect = redirect
        try:
            yield
        finally:
            self._redirect = None

    def _pass(self, read: Read) -> Iterator[Any]:
        return read() if self._redirect is None else self._redirect(read)

    def _announce(self, num_samples: int) -> None:
        if self._on_own_batch is not None:
            self._on_own_batch(num_samples)


class _LocalLoader:
    """This rank's batches, with the attributes of the user's loader."""

    def __init__(self, loader: Any, batches: Read, length: int | None) -> None:
        self._loader, self._batches, self._length = loader, batches, length

    def __iter__(self) -> Iterator[Any]:
        return self._batches()

    def __len__(self) -> int:
        if self._length is None:
            raise TypeError("This loader has no length.")
        return self._length

    def __bool__(self) -> bool:
        return True

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        value = getattr(self._loader, name)
        lacks_set_epoch = name == "sampler" and not hasattr(value, "set_epoch")
        return _SamplerView(value) if lacks_set_epoch else value


class _SamplerView:
    """Accepts a DistributedSampler's ``set_epoch``. The order follows the epoch anyway."""

    def __init__(self, sampler: Any) -> None:
        self._sampler = sampler

    @property  # type: ignore[misc]
    def __class__(self) -> type:  # for isinstance
        return type(self._sampler)

    def set_epoch(self, epoch: int) -> None:
        pass

    def __iter__(self) -> Any:
        return iter(self._sampler)

    def __len__(self) -> int:
        return len(self._sampler)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._sampler, name)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._sampler.__reduce_ex__(protocol)


class _ObservedLoader:
    """The user's loader in every respect, except that its batches are counted."""

    def __init__(self, loader: Any, batches: Read) -> None:
        vars(self).update(_loader=loader, _batches=batches)

    @property  # type: ignore[misc]
    def __class__(self) -> type:  # for isinstance
        return type(self._loader)

    def __iter__(self) -> Any:
        return self._batches()

    def __len__(self) -> int:
        return len(self._loader)

    def __bool__(self) -> bool:
        return True

    def __getitem__(self, index: Any) -> Any:
        return self._loader[index]

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._loader, name, value)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._loader.__reduce_ex__(protocol)
