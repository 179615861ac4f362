"""What a child process does: collect tests, run them, or time one case."""

import faulthandler
import math
import os
import statistics
import sys
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

import pytest
import torch

from release_tests.benchmark import pairs

_LOSS_TOLERANCE = 0.05  # between two runs in half precision


class Row(NamedTuple):
    check: str
    result: str  # pass, fail, skip or not run
    figures: str = ""  # or the reason


class Reporter:
    """A pytest plugin. It sends one row for each test, in the order in which they were named."""

    def __init__(self, parent: Connection, only_collects: bool) -> None:
        self._parent, self._only_collects = parent, only_collects
        self._row = Row("", "pass")
        self._broken_files: list[Row] = []

    def pytest_collectreport(self, report: Any) -> None:
        if report.failed:
            self._broken_files.append(
                Row(report.nodeid, "fail", report.longreprtext.splitlines()[-1])
            )

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtestloop(self, session: pytest.Session) -> None:
        if self._only_collects:
            tests = [(_address(item), _num_gpus(item)) for item in session.items]
            self._parent.send((tests, self._broken_files))

    def pytest_runtest_logreport(self, report: Any) -> None:
        if report.failed and self._row.result != "fail":
            crash = getattr(report.longrepr, "reprcrash", None)
            self._row = Row("", "fail", crash.message.partition("\n")[0] if crash else "")
        elif report.skipped:
            self._row = Row("", "skip", report.longrepr[2].removeprefix("Skipped: "))
        if report.when == "teardown":
            notes = [self._row.figures, dict(report.user_properties).get("note")]
            self._parent.send(self._row._replace(figures="; ".join(filter(None, notes))))
            self._row = Row("", "pass")


def _address(item: pytest.Item) -> str:
    return f"{item.path}::{item.nodeid.partition('::')[2]}"


def _num_gpus(item: pytest.Item) -> int:
    marker = item.get_closest_marker("gpus")
    return marker.args[0] if marker else 0


def time_pair(device: str, rounds: str, size: str, place: str, model: str, precision: str) -> Row:
    if place == pairs.ONE_WORKER:
        pair = pairs.compare(place, model, precision, torch.device(device), int(rounds))
    else:
        (pair,) = pairs.measure(place, [(model, precision)], device, int(size), int(rounds))
    theirs, ours = pair.losses
    return Row(
        "",
        "pass" if math.isclose(theirs, ours, rel_tol=_LOSS_TOLERANCE) else "fail",
        f"{_speed(pair.ratios)} of a plain AMP loop's speed; "
        f"{pair.distrain_ms:.2f} and {pair.expert_ms:.2f} ms a step; "
        f"losses {ours:.4f} and {theirs:.4f}",
    )


def time_fsdp(device: str, rounds: str, size: str, model: str) -> Row:
    if torch.__version__ < "2.13":
        return Row("", "skip", "needs torch 2.13")
    from release_tests import sharding

    config = sharding.LARGE if model == "large" else sharding.SMALL
    ratios, by_hand_ms = sharding.speed_ratios(config, int(size), 10, int(rounds), device == "cuda")
    speed = f"{_speed(ratios)} of a hand-written FSDP2 loop's speed"
    return Row("", "pass", f"{speed}, which takes {by_hand_ms:.2f} ms a step")


def _speed(ratios: list[float]) -> str:
    return f"{statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"


def main() -> None:
    descriptor, task, *arguments = sys.argv[1:]
    os.set_inheritable(int(descriptor), False)
    parent = Connection(int(descriptor), readable=False)
    faulthandler.enable()
    if task in ("collect", "test"):
        options = ["--collect-only"] if task == "collect" else ["--exitfirst"]
        options += ["--quiet", "-p", "no:cacheprovider"]
        sys.exit(pytest.main([*options, *arguments], [Reporter(parent, task == "collect")]))
    parent.send(time_pair(*arguments) if task == "time" else time_fsdp(*arguments))
