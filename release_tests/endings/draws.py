"""Draw a job and its ending, run it until it is done, and compare it with an unbroken one."""

import contextlib
import json
import math
import os
import random
import signal
import subprocess
import sys
import tempfile
import time
import uuid
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import psutil
import torch

from distrain import checkpoint
from distrain.checkpoint.atomic import opened
from release_tests.endings import job

ERRORS = ("training", "validation", "callback")
SIGNALS = ("SIGTERM", "SIGTERM to all", "SIGUSR1 to all", "SIGHUP to all", "Ctrl-C under tee")
KILLS = ("SIGKILL to all", "SIGKILL to a worker")
ENDINGS = (*ERRORS, *SIGNALS, *KILLS, "a closed pipe")
_NUM_STEPS = job.STEPS_PER_EPOCH * job.NUM_EPOCHS
_MARK = "DISTRAIN_DRAW"  # in the environment of each process of a job
_OTHERS_FOLDERS = ("ray", "torchelastic_", "torchinductor_")
_WAIT_S = 180


class Draw(NamedTuple):
    launcher: str
    strategy: str = "replicated"
    loader_processes: int = 0
    is_at_url: bool = False
    ending: str = ""
    step: int = 0
    delay_s: float = 0.0  # after that step, so that it may fall into a validation or a save

    @classmethod
    def of(cls, seed: int) -> "Draw":
        draws = random.Random(seed)
        (launcher,) = draws.choices(["none", "local", "torchrun", "ray"], [4, 4, 3, 1])
        strategy = "replicated" if launcher == "none" else draws.choice(["replicated", "fsdp"])
        processes, is_at_url = draws.choice([0, 1]), draws.random() < 0.5
        moment = draws.randrange(1, _NUM_STEPS - 8), draws.uniform(0, 0.08)
        return cls(launcher, strategy, processes, is_at_url, draws.choice(ENDINGS), *moment)

    @property
    def has_chance_to_save(self) -> bool:
        """Ray's own processes end on a signal, and take its workers with them."""
        return self.ending not in KILLS and not (self.launcher == "ray" and "all" in self.ending)


class Outcome(NamedTuple):
    rows: list[dict[str, Any]]
    weights: dict[str, Any]  # of last.pt and best.pt
    steps: list[int]  # that rank 0 has finished, in order
    num_starts: int
    left: list[str]


def faults_of(draw: Draw, url: str | None) -> list[str]:
    """What differs from an unbroken run. Without a ``url``, every draw takes a local folder."""
    wanted, got = _unbroken(draw.launcher, draw.strategy), _run(draw, url)
    faults = [f"It has left {name}." for name in got.left]
    if len(got.rows) != len(wanted.rows) or not all(map(_is_same_row, got.rows, wanted.rows)):
        faults.append(f"Its rows are {got.rows}, and not {wanted.rows}.")
    for name, weights in wanted.weights.items():
        if not all(torch.equal(value, got.weights[name][key]) for key, value in weights.items()):
            faults.append(f"Its {name} has other weights.")
    if draw.has_chance_to_save and got.steps != wanted.steps:
        faults.append(f"It has run the steps {got.steps}.")
    if draw.ending in ERRORS and got.num_starts != 2:
        faults.append(f"It was started {got.num_starts} time(s).")
    return faults


@cache
def _unbroken(launcher: str, strategy: str) -> Outcome:
    return _run(Draw(launcher, strategy), None)


def _is_same_row(row: dict[str, Any], other: dict[str, Any]) -> bool:
    """Means that are joined from other parts round otherwise."""
    names = [name for name in other if "second" not in name]
    return row.keys() == other.keys() and all(
        math.isclose(row[name], other[name], rel_tol=1e-6) for name in names
    )


def _run(draw: Draw, url: str | None) -> Outcome:
    mark, shared_before = uuid.uuid4().hex, set(os.listdir("/dev/shm"))
    # Short, since it holds Ray's sockets.
    with tempfile.TemporaryDirectory(dir="/tmp", prefix="") as name:
        folder = Path(name)
        run_dir = f"{url}/{mark}" if url and draw.is_at_url else f"{name}/run"
        if draw.ending in ERRORS:
            (folder / draw.ending).write_text(str(draw.step))
        left, num_starts = [], 0
        while not (folder / "rows-0.json").exists():
            if (num_starts := num_starts + 1) > 2:
                raise RuntimeError(f"{draw} has failed again:\n{(folder / 'output').read_text()}")
            with _started(draw, folder, run_dir, mark, is_first=num_starts == 1) as script:
                if num_starts == 1 and draw.ending not in ("", *ERRORS):
                    _end(draw, script, folder, mark)
                script.wait(_WAIT_S)
                left += _outliving(mark)
        states = {n: checkpoint.read(f"{run_dir}/{n}") for n in ("last.pt", "best.pt")}
        weights = {n: {k: v.clone() for k, v in s["models"][0].items()} for n, s in states.items()}
        rows = json.loads((folder / "rows-0.json").read_text())
        with opened(f"{run_dir}/metrics.jsonl") as file:
            logged = list(map(json.loads, file.read().splitlines()))
        left += [] if logged == rows else [f"other rows in metrics.jsonl: {logged}"]
        left += _files_left(draw, folder / "t", shared_before)
        return Outcome(rows, weights, [step for step, _ in _noted(folder, 0)], num_starts, left)


@contextlib.contextmanager
def _started(draw: Draw, folder: Path, run_dir: str, mark: str, is_first: bool) -> Iterator[Any]:
    torchrun = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--standalone"]
    torchrun += ["--local-addr=127.0.0.1", "--rdzv-endpoint=127.0.0.1:0"]
    command = [sys.executable, *torchrun * (draw.launcher == "torchrun"), "-m", job.__name__]
    command += map(str, (folder, run_dir, draw.launcher, draw.strategy, draw.loader_processes))
    (folder / "t").mkdir(exist_ok=True)
    is_piped = is_first and draw.ending in ("Ctrl-C under tee", "a closed pipe")
    with (folder / "output").open("a") as output:
        script = psutil.Popen(
            command,
            cwd=Path(__file__).parents[2],
            env=os.environ | {_MARK: mark, "TMPDIR": str(folder / "t"), "OMP_NUM_THREADS": "1"},
            stdout=subprocess.PIPE if is_piped else output,
            stderr=subprocess.STDOUT,
            start_new_session=True,
            preexec_fn=_restore_signals,
        )
        try:
            yield script
        except psutil.TimeoutExpired:
            raise RuntimeError(f"{draw} hangs:\n{(folder / 'output').read_text()}") from None
        finally:
            _send(signal.SIGKILL, _processes(mark))


def _restore_signals() -> None:
    """A shell has its background jobs ignore these."""
    for number in (signal.SIGINT, signal.SIGHUP):
        signal.signal(number, signal.SIG_DFL)


def _end(draw: Draw, script: Any, folder: Path, mark: str) -> None:
    while script.poll() is None and len(_noted(folder, 0)) < draw.step:
        time.sleep(0.005)
    targets = _processes(mark) if "all" in draw.ending else [script]
    time.sleep(draw.delay_s)
    if script.stdout is not None:
        script.stdout.close()
    if draw.ending == "SIGKILL to a worker":
        rank = 0 if draw.launcher == "none" else draw.step % 2
        targets = [psutil.Process(pid) for _, pid in _noted(folder, rank)[-1:]]
    elif draw.ending == "SIGUSR1 to all" and draw.launcher == "torchrun":
        targets.remove(script)  # which does not pass it on, but dies of it
    if draw.ending != "a closed pipe":
        name = "SIGINT" if draw.ending == "Ctrl-C under tee" else draw.ending.split()[0]
        _send(signal.Signals[name], targets)


def _send(number: signal.Signals, processes: list[Any]) -> None:
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.send_signal(number)


def _noted(folder: Path, rank: int) -> list[tuple[int, int]]:
    path = folder / f"steps-{rank}"
    lines = path.read_text().splitlines() if path.exists() else []
    return [(int(step), int(pid)) for step, pid in map(str.split, lines)]


def _processes(mark: str) -> list[Any]:
    """Those that this draw has started, whoever their parent is by now."""
    found = psutil.process_iter(["environ"])
    return [process for process in found if (process.info["environ"] or {}).get(_MARK) == mark]


def _outliving(mark: str) -> list[str]:
    end = time.monotonic() + 20
    while (found := _processes(mark)) and time.monotonic() < end:
        time.sleep(0.1)
    return [f"the process {process.as_dict(['cmdline'])}" for process in found]


def _files_left(draw: Draw, temporary: Path, shared_before: set[str]) -> list[str]:
    # multiprocessing makes a folder for each loader process, which only that process removes.
    kills_loaders = draw.loader_processes and not draw.has_chance_to_save
    others = (*_OTHERS_FOLDERS, *(["pymp-"] if kills_loaders else []))
    left = [name for name in os.listdir(temporary) if not name.startswith(others)]
    if shared := set(os.listdir("/dev/shm")) - shared_before:
        time.sleep(1)  # another program's may be on its way out
        left += [f"/dev/shm/{name}" for name in shared & set(os.listdir("/dev/shm"))]
    return left
