"""A run folder at a URL: its claim, its logs, and a store that is away."""

import json
import socket
import subprocess
import sys
import threading
import time
import uuid
from functools import partial

import fsspec
import pytest
import torch
from fsspec.implementations.memory import MemoryFileSystem
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from distrain import ArgumentError, CheckpointError, RunError, TorchTrainer, checkpoint
from distrain.checkpoint import claim
from distrain.fit import uploads
from distrain.fit.log_files import METRICS_FILE, RemoteLogFiles
from tests.defaults.support import regression

STORE = fsspec.filesystem("memory")


@pytest.fixture
def url(monkeypatch):
    monkeypatch.setattr(uploads, "_FIRST_PAUSE_S", 0.01)
    monkeypatch.setattr(uploads, "_LONGEST_PAUSE_S", 0.02)
    return f"memory://{uuid.uuid4().hex}/run"


@pytest.fixture
def is_up(monkeypatch):
    """Clear it to have the store refuse, or with ``hangs`` to have it hang."""
    event, real = threading.Event(), MemoryFileSystem._open

    def flaky(*args, **options):
        if not event.wait(60 if event.hangs else 0):
            raise ConnectionRefusedError("refused")
        return real(*args, **options)

    event.hangs = False
    event.set()
    monkeypatch.setattr(MemoryFileSystem, "_open", flaky)
    return event


def rows_at(url):
    return [json.loads(line) for line in STORE.cat_file(f"{url}/metrics.jsonl").splitlines()]


def test_a_second_fit_is_refused_until_the_first_has_ended(url):
    def second(trainer, result):
        with TorchTrainer(**regression()) as other:
            with pytest.raises(ArgumentError, match="Another fit is running"):
                other.fit(3, run_dir=url)
            tries.append(result["epoch"])

    tries = []
    with TorchTrainer(**regression()) as trainer:
        trainer.fit(2, run_dir=url, callbacks=[second])
    with TorchTrainer(**regression()) as trainer:
        assert len(trainer.fit(3, run_dir=url)) == 3 and tries == [1, 2]
    names = {path.rpartition("/")[2] for path in STORE.ls(url, detail=False)}
    assert names == {"best.pt", "last.pt", "metrics.jsonl", "tensorboard"}


@pytest.mark.parametrize("host", ["here", "elsewhere"])
def test_the_claim_of_a_dead_fit_runs_out(url, monkeypatch, host):
    monkeypatch.setattr(claim, "_RENEW_S", 0.05)
    monkeypatch.setattr(claim, "_LEASE_S", 0.3)
    (dead := subprocess.Popen([sys.executable, "-c", ""])).wait()
    held = {"id": "a", "pid": dead.pid, "started": 0, "renewed": time.time()}
    held["host"] = socket.gethostname() if host == "here" else host
    STORE.pipe_file(f"{url}/.claim", json.dumps(held).encode())
    with TorchTrainer(**regression()) as trainer:
        assert len(trainer.fit(1, run_dir=url)) == 1


def test_one_that_is_renewed_on_another_machine_does_not(url, monkeypatch):
    monkeypatch.setattr(claim, "_RENEW_S", 0.05)
    with monkeypatch.context() as elsewhere:
        elsewhere.setattr(socket, "gethostname", lambda: "elsewhere")
        held = claim.Claim(STORE, url, url)
    with TorchTrainer(**regression()) as trainer, pytest.raises(ArgumentError, match="elsewhere"):
        trainer.fit(1, run_dir=url)
    held.release()


@pytest.mark.parametrize("has_ended", [False, True])
def test_a_fit_that_has_lost_its_claim_writes_no_more(url, has_ended):
    def take_over(trainer, result):
        STORE.pipe_file(f"{url}/.claim", b'{"id": "another"}')
        if has_ended:
            STORE.rm_file(f"{url}/.claim")

    with TorchTrainer(**regression()) as trainer, pytest.raises(RunError, match="taken over"):
        trainer.fit(2, run_dir=url, callbacks=[take_over])
    assert not STORE.exists(f"{url}/last.pt") and STORE.exists(f"{url}/.claim") != has_ended


@pytest.mark.parametrize("hangs", [False, True])
def test_training_goes_on_while_the_store_is_away_and_nothing_is_lost(url, is_up, hangs, recwarn):
    def cut(trainer, row):
        row["score"] = -abs(row["epoch"] - 3)
        if row["epoch"] == 2:
            is_up.clear()
        while row["epoch"] == 6 and not is_up.is_set():
            is_up.set() if recwarn.list else time.sleep(0.01)

    is_up.hangs = hangs
    with TorchTrainer(**regression(), timeout_s=1) as trainer:
        options = {"metric": "score", "mode": "max", "keep_best": 3}
        trainer.fit(6, run_dir=url, callbacks=[cut], **options)
    assert ["Training goes on" in str(warning.message) for warning in recwarn] == [True]
    epochs = {
        path.rpartition("/")[2]: checkpoint.read(f"memory://{path}")["epoch"]
        for path in STORE.glob(f"{url}/*.pt")
    }
    wanted = {"last.pt": 6, "best.pt": 3} | {f"best-step-{4 * n}.pt": n for n in (2, 3, 4)}
    assert epochs == wanted and len(rows_at(url)) == 6


@pytest.mark.filterwarnings("ignore:Training goes on")
@pytest.mark.parametrize("away_from", [1, 3])
def test_a_second_fit_after_a_failed_save_drops_no_row(url, is_up, away_from):
    def cut(trainer, row):
        row["score"] = -abs(row["epoch"] - 3)
        if row["epoch"] == away_from:
            is_up.clear()

    goal = {"metric": "score", "mode": "max"}
    with TorchTrainer(**regression(), timeout_s=0.2) as trainer:
        with pytest.raises(CheckpointError, match="call fit again"):
            trainer.fit(4, run_dir=url, callbacks=[cut], **goal)
        is_up.set()
        assert [row["epoch"] for row in trainer.fit(4, run_dir=url, callbacks=[cut], **goal)] == [
            1,
            2,
            3,
            4,
        ]
    assert len(rows_at(url)) == 4
    assert [checkpoint.read(f"{url}/{name}.pt")["epoch"] for name in ("last", "best")] == [4, 3]


def test_logs_cost_what_they_hold_and_tensorboard_reads_their_parts(url, monkeypatch, tmp_path):
    def uploaded(steps):
        sizes.clear()
        with TorchTrainer(**regression(4000)) as trainer:
            trainer.fit(max_steps=steps, checkpoint_every=10, log_every=1, run_dir=f"{url}{steps}")
        return sum(sizes)

    def counted(store, path, content, **options):
        sizes.append(len(content) * (".claim" not in path))
        return real(store, path, content, **options)

    sizes, real = [], MemoryFileSystem.pipe_file
    monkeypatch.setattr(MemoryFileSystem, "pipe_file", counted)
    short, long = uploaded(40), uploaded(400)
    assert 8 * short < long <= 12 * short
    STORE.get(f"{url}400/tensorboard/", str(tmp_path), recursive=True)
    events = EventAccumulator(str(tmp_path)).Reload().Scalars("step/train_loss")
    assert [event.step for event in events] == list(range(1, 401))


def test_logs_that_a_kill_has_left_in_parts_are_read_whole(url):
    for number in range(3):
        logs = RemoteLogFiles(STORE, url)
        logs.append(METRICS_FILE, b"%d\n" % number)
        logs.join() if number == 0 else logs.upload()
    assert STORE.cat_file(f"{url}/metrics.jsonl") == b"0\n"
    RemoteLogFiles(STORE, url).join()
    assert STORE.find(url) == [f"{url.removeprefix('memory:/')}/metrics.jsonl"]
    assert STORE.cat_file(f"{url}/metrics.jsonl") == b"0\n1\n2\n"


def test_a_best_checkpoint_that_is_out_of_reach_does_not_count_as_gone(url, monkeypatch):
    def refusing(store, path, *args, **options):
        if path.endswith("best.pt"):
            raise ConnectionRefusedError("refused")
        return real(store, path, *args, **options)

    with TorchTrainer(**regression()) as trainer:
        trainer.fit(1, run_dir=url)
        real = MemoryFileSystem._open
        monkeypatch.setattr(MemoryFileSystem, "_open", refusing)
        with pytest.raises(CheckpointError, match="refused"):
            trainer.fit(2, run_dir=url)


def test_the_last_write_of_a_save_has_its_turn_however_fast_saves_come():
    def write(name, number):
        made.append(f"{name} {number}")
        if len(made) < 5:
            submit(len(made))

    def submit(number):
        queue.submit({name: partial(write, name, number) for name in ("best", "last")})

    made, queue = [], uploads.Uploads("there", 60, lambda: None)
    submit(0)
    queue.wait()
    assert made == ["best 0", "last 0", "best 2", "last 2", "best 4", "last 4"]


def test_checkpoints_on_their_way_arrive_although_the_last_step_cannot_be_saved(url, is_up):
    class Breaks(torch.optim.SGD):
        def step(self):
            steps.append(1)
            if len(steps) == 10:
                threading.Timer(0.2, is_up.set).start()
                raise MemoryError

    steps, is_up.hangs = [], True
    parts = regression(optimizer_creator=lambda model, _: Breaks(model.parameters(), 0.05))
    with TorchTrainer(**parts) as trainer, pytest.raises(RunError, match="MemoryError"):
        trainer.fit(3, run_dir=url, callbacks=[lambda *_: is_up.clear()])
    assert checkpoint.read(f"{url}/last.pt")["epoch"] == 2
