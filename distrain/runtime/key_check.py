"""Refuse a config key that takes no effect, once all that could read it has had its turn."""

from collections.abc import Callable

from distrain.config import Key, dotted, name_keys
from distrain.config_reads import ConfigTracker
from distrain.errors import ArgumentError
from distrain.session.unread_keys import KeyReport


class KeyCheck:
    """Owns the keys whose verdict is open. While there are none, it asks the workers nothing."""

    def __init__(
        self, ask: Callable[[], list[KeyReport]], unread: Callable[[set[Key]], set[Key]]
    ) -> None:
        self._ask, self._unread = ask, unread
        self.may_be_read_later = False  # since the user's code holds on to the config
        self.tracker: ConfigTracker | None = None  # for reads of `trainer.config`, in a trial
        self._calls_for_spelling: set[str] | None = None  # that a verdict still waits for
        self._calls_for_change: dict[Key, set[str]] = {}

    def begin(self, reports: list[KeyReport]) -> None:
        """For a new run."""
        self.may_be_read_later = any(report.reading_calls for report in reports)
        self._calls_for_spelling, self._calls_for_change = None, {}
        if not self.may_be_read_later:
            _refuse_misspelt(reports)
        elif any(report.unread for report in reports):
            self._calls_for_spelling = set().union(*(report.own_calls for report in reports))

    def note_change(self, changed: set[Key], reports: list[KeyReport]) -> None:
        calls = set().union(*(report.reading_calls for report in reports))
        self.may_be_read_later = bool(calls)
        self._calls_for_change |= {key: set(calls) for key in self._unread(changed)}

    def after(self, call: str) -> None:
        if self._calls_for_spelling is not None:
            self._calls_for_spelling.discard(call)
            if not self._calls_for_spelling:
                _refuse_misspelt(self._ask())
                self._calls_for_spelling = None
        waiting = {key: calls - {call} for key, calls in self._calls_for_change.items()}
        self._calls_for_change = {key: calls for key, calls in waiting.items() if calls}
        if unread := self._unread({key for key, calls in waiting.items() if not calls}):
            raise ArgumentError(
                f"Changing {name_keys(unread)} has had no effect: nothing has read it since. "
                "If your code will read it later, read it once in a creator or in setup too."
            )


def _refuse_misspelt(reports: list[KeyReport]) -> None:
    unread = set.intersection(*(report.unread for report in reports))
    meant = {key: other for r in reports for key, other in r.meant.items() if key in unread}
    if meant:
        lines = [
            f"Nothing reads `{dotted(key)}` in the config. Did you mean `{dotted(meant[key])}`?"
            for key in sorted(meant, key=dotted)
        ]
        raise ArgumentError(
            f"{' '.join(lines)} If a key is only for your script, take it out of the config."
        )
