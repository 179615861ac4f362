"""What the experiments found, and the lines that say so."""

import shutil
import sys
import textwrap
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import NamedTuple

from distrain.errors import DistrainError
from distrain.tuning.text import printable

_MAX_WIDTH = 100


class Promise(NamedTuple):
    experiment: str
    text: str


class Cause(NamedTuple):
    cause: str
    remedy: str


@dataclass(frozen=True)
class Finding:
    """A promise that does not hold for this code.

    Attributes:
        experiment: ``"seed"``, ``"resume"``, ``"workers"``, ``"validation"`` or ``"key NAME"``.
        promise: What should have held.
        difference: The first thing that differs, or the error that ended the run.
        cause: The likely one.
        remedy: What to write.
        is_refusal: Whether the run ended with an error, and so gives no wrong result in silence.
    """

    experiment: str
    promise: str
    difference: str
    cause: str
    remedy: str
    is_refusal: bool = False

    def __str__(self) -> str:
        return " ".join(filter(None, (f"{self.promise}: no.", *_sentences(self))))


class Findings(list[Finding]):
    """Empty if nothing was found. ``not_run`` has the reason for each experiment that is open."""

    def __init__(self) -> None:
        super().__init__()
        self.passed: list[str] = []
        self.not_run: dict[str, str] = {}


class NotRun(DistrainError):
    """An experiment cannot run, or cannot tell. The message says why."""


class Broken(Exception):
    """An experiment has found that its promise does not hold."""

    def __init__(self, difference: str, cause: Cause, is_refusal: bool = False) -> None:
        super().__init__(difference)
        self.difference, self.cause, self.is_refusal = difference, cause, is_refusal

    @classmethod
    def by_error(cls, when: str, error: DistrainError) -> "Broken":
        """A refusal's own text has the cause, and says what to write."""
        return cls(f"{when}, the run ends with an error.", Cause(headline(error), ""), True)


class Report:
    """Owns the findings. It prints a line for each experiment, as that ends."""

    def __init__(self) -> None:
        self.findings = Findings()

    def attempt(self, promise: Promise, experiment: Callable[[], str]) -> bool:
        """``experiment`` returns what it has compared. Return whether it has passed."""
        self.announce(promise.text)
        try:
            compared = experiment()
        except Broken as broken:
            (name, text), (cause, remedy) = promise, broken.cause
            finding = Finding(name, text, broken.difference, cause, remedy, broken.is_refusal)
            self.findings.append(finding)
            self._print("FAILED", promise.text, _sentences(finding))
        except DistrainError as error:
            self.findings.not_run[promise.experiment] = reason = headline(error)
            self._print("not run", promise.text, [reason])
        else:
            self.findings.passed.append(promise.experiment)
            self._print("passed", f"{promise.text} ({compared})", [])
            return True
        return False

    def announce(self, text: str) -> None:
        """On a terminal, show what is under way until the next line takes its place."""
        if sys.stdout.isatty():
            print(f"\x1b[K{'...':8} {text}", end="\r", flush=True)

    def say(self, text: str) -> None:
        print("\x1b[K" * sys.stdout.isatty() + printable(text), flush=True)

    def conclude(self) -> Findings:
        found = self.findings
        counts = {"passed": len(found.passed), "failed": len(found), "not run": len(found.not_run)}
        self.say(", ".join(f"{count} {name}" for name, count in counts.items() if count) + ".")
        return found

    def _print(self, verdict: str, text: str, details: Iterable[str]) -> None:
        self.say(f"{verdict:8} {text}")
        width = min(shutil.get_terminal_size((_MAX_WIDTH, 0)).columns, _MAX_WIDTH)
        for line in (line for each in details for line in textwrap.wrap(each, max(width - 9, 40))):
            self.say(f"{'':8} {line}")


def headline(error: Exception) -> str:
    """Its message, with only the last place of a worker's traceback."""
    message, _, traceback = str(error).partition("\n\n")
    places = [line.strip() for line in traceback.splitlines() if line.startswith("  File ")]
    own = [place for place in places if "-packages/" not in place and "/distrain/" not in place]
    return f"{message} ({own[-1]})" if own else message


def _sentences(finding: Finding) -> list[str]:
    cause = finding.cause if finding.is_refusal else f"Likely cause: {finding.cause}"
    return [finding.difference, cause, finding.remedy]
