"""An exception costs a fit no finished step, and the same call then gives an unbroken run."""

import contextlib
import io
import json
import os
import signal
import sys
import time
import warnings
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, IterableDataset, TensorDataset

from distrain import ArgumentError, CheckpointError, TorchTrainer, TrainingOperator, WorkerError
from distrain.callbacks import Callback, EarlyStopping
from distrain.fit import loop, saving
from tests.defaults.support import TWO, deep, mse, points, regression, weights
from tests.parts import assert_same


def assert_same_rows(rows, wanted):
    def untimed(row):
        return {name: value for name, value in row.items() if "second" not in name}

    assert list(map(untimed, rows)) == [pytest.approx(untimed(row), rel=1e-6) for row in wanted]


def saved_step(folder):
    return torch.load(Path(folder, "last.pt"))["position"]["global_step"]


def once(marker):
    """Whether the fault is still to come, in any process."""
    with contextlib.suppress(FileNotFoundError):
        os.remove(marker)
        return True
    return False


class Counts(TrainingOperator):
    """It changes a variable before it fails."""

    def setup(self, config):
        self.seen = 0

    def train_batch(self, batch, batch_info):
        self.seen += 1
        is_last_rank = self.world_rank == self.world_size - 1
        if self.global_step == 6 and is_last_rank and once(self.config["marker"]):
            raise OSError("image file is truncated")
        self.log_scalar("seen", self.seen)
        self.backward(loss := mse(self.model, batch) / self.seen)
        self.step(self.optimizer)
        return {"train_loss": loss}


@pytest.mark.parametrize(
    "keywords",
    [{}, {"accumulate_batches": 2}, TWO, TWO | {"strategy": "fsdp"}],
    ids=["one", "accumulating", "two", "sharded"],
)
def test_fit_saves_whole_steps_after_an_exception_in_training(tmp_path, keywords):
    marker = tmp_path / "marker"
    parts = regression(
        80, model_creator=deep, training_operator_cls=Counts, config={"marker": str(marker)}
    )
    with TorchTrainer(**parts, **keywords) as trainer:
        start = trainer.state_dict()
        wanted, final = trainer.fit(2, run_dir=tmp_path / "a", log_every=1), weights(trainer)
        trainer.load_state_dict(start)
        marker.touch()
        with pytest.raises(WorkerError, match="truncated"):
            trainer.fit(2, run_dir=tmp_path / "b", log_every=1)
        trainer.load(tmp_path / "b/last.pt")
        assert trainer.state_dict()["position"]["global_step"] == 6
        trainer.load_state_dict(start)
        assert_same_rows(trainer.fit(2, run_dir=tmp_path / "b", log_every=1), wanted)
        assert_same(weights(trainer), final)
    logged = [
        {(row["name"], row["global_step"]) for row in map(json.loads, path.open())}
        for path in (tmp_path / "a/scalars.jsonl", tmp_path / "b/scalars.jsonl")
    ]
    assert logged[0] == logged[1]


def test_so_it_does_after_one_in_the_data(tmp_path):
    class Files(TensorDataset):
        def __getitem__(self, index):
            if index == 790:
                raise OSError("image file is truncated")
            return super().__getitem__(index)

    parts = regression(data_creator=lambda config: DataLoader(Files(*points(800)), 8))
    with TorchTrainer(**parts) as trainer:
        with pytest.raises(WorkerError, match="truncated"):
            trainer.fit(1, run_dir=tmp_path)
        assert saved_step(tmp_path) == trainer.state_dict()["position"]["global_step"] > 90


@pytest.mark.parametrize("is_inside", [False, True], ids=["between two", "inside one"])
def test_half_a_step_is_not_saved(tmp_path, is_inside):
    class Breaks(torch.optim.SGD):
        calls = 0

        def step(self):
            Breaks.calls += 1
            self.param_groups[0]["params"][0].data += 1
            if is_inside and Breaks.calls == 11:
                raise MemoryError

    class Pair(TrainingOperator):
        def train_batch(self, batch, batch_info):
            for model, optimizer in zip(self.models, self.optimizers, strict=True):
                if optimizer is self.optimizers[1] and self.global_step == 5:
                    raise MemoryError
                self.backward(mse(model, batch))
                self.step(optimizer)

    parts = regression(
        model_creator=lambda config: (nn.Linear(4, 1), nn.Linear(4, 1)),
        optimizer_creator=lambda models, config: [Breaks(m.parameters(), 0.05) for m in models],
        training_operator_cls=Pair,
    )
    with TorchTrainer(**parts) as trainer, pytest.raises(WorkerError) as caught:
        trainer.fit(2, run_dir=tmp_path)
    assert saved_step(tmp_path) == 4 and "half a step" in caught.value.__notes__[0]


def test_a_save_that_fails_too_does_not_hide_the_first_error(tmp_path, monkeypatch):
    def full(state, path):
        raise CheckpointError("No space left")

    monkeypatch.setattr("distrain.checkpoint.write", full)
    (marker := tmp_path / "marker").touch()
    parts = regression(80, training_operator_cls=Counts, config={"marker": str(marker)})
    with TorchTrainer(**parts) as trainer, pytest.raises(WorkerError, match="truncated") as caught:
        trainer.fit(1, run_dir=tmp_path / "run")
    assert "No space left" in caught.value.__notes__[0]


def test_steps_that_end_in_a_refusal_are_not_saved(tmp_path):
    class Misreads(TrainingOperator):
        def train_batch(self, batch, batch_info):
            self.config.get("smoothing", 0.0)
            return super().train_batch(batch, batch_info)

    parts = regression(training_operator_cls=Misreads, config={"smoothnig": 0.1})
    with TorchTrainer(**parts) as trainer, pytest.raises(ArgumentError, match="smoothnig"):
        trainer.fit(1, run_dir=tmp_path)
    assert not (tmp_path / "last.pt").exists()


def test_an_endless_stream_is_saved_by_time(tmp_path, monkeypatch):
    class Endless(IterableDataset):
        def __iter__(self):
            while True:
                yield from zip(*points(), strict=True)

    steps, write = [], saving.Saver.save
    monkeypatch.setattr(loop, "_MAX_CALL_S", 0)
    monkeypatch.setattr(saving.Saver, "save", lambda s, *a: (write(s, *a), steps.append(s.step)))
    parts = regression(data_creator=lambda config: DataLoader(Endless(), 8))
    for name, seconds in ("seldom", 600), ("often", 0):
        monkeypatch.setattr(saving, "_SAVE_EVERY_S", seconds)
        with TorchTrainer(**parts) as trainer:
            trainer.fit(max_steps=4, run_dir=tmp_path / name)
    assert steps == [4, 1, 2, 3, 4]


def test_a_closed_pipe_costs_no_step(tmp_path):
    class Closed(io.StringIO):
        def write(self, text):
            raise BrokenPipeError

    with TorchTrainer(**regression()) as trainer, contextlib.redirect_stdout(Closed()):
        assert len(trainer.fit(2, run_dir=tmp_path)) == 2
    assert saved_step(tmp_path) == 8


def test_a_run_that_a_callback_has_ended_stays_ended_until_the_call_is_edited(tmp_path):
    def length(epochs, callbacks):
        with TorchTrainer(**regression()) as trainer:
            return len(trainer.fit(epochs, run_dir=tmp_path, callbacks=callbacks))

    stop = [lambda _, row: row["epoch"] >= 2]
    assert [length(5, stop), length(5, stop), length(6, stop), length(6, [])] == [2, 2, 3, 6]


@pytest.mark.parametrize("validate_every", [None, 6])
def test_after_a_callbacks_error_each_hook_has_had_each_result_once(tmp_path, validate_every):
    class Notes(Callback):
        def __init__(self, name):
            self.name = name

        def on_epoch_end(self, trainer, result):
            if (self.name, result["epoch"]) == ("b", 2) and once(marker):
                raise ConnectionError
            calls.append((self.name, "epoch", result["global_step"]))

        def on_validation_end(self, trainer, result):
            calls.append((self.name, "row", result["global_step"]))

    def run(folder):
        callbacks = [Notes("a"), EarlyStopping(patience=9), Notes("b")]
        with TorchTrainer(**regression()) as trainer:
            options = {"callbacks": callbacks, "validate_every": validate_every}
            return trainer.fit(3, run_dir=tmp_path / folder, **options)

    marker, calls = tmp_path / "marker", []
    rows, wanted = run("a"), list(calls)
    calls.clear(), marker.touch()
    with pytest.raises(ConnectionError):
        run("b")
    assert saved_step(tmp_path / "b") == 8
    assert_same_rows(run("b"), rows)
    assert calls == wanted
    assert_same(*(torch.load(tmp_path / name / "best.pt")["models"] for name in "ab"))


def test_a_death_in_validation_repeats_no_row(tmp_path):
    class Dies(TrainingOperator):
        def validate_batch(self, batch, batch_info):
            if self.world_rank == 1 and once(tmp_path / "marker"):
                os._exit(1)
            return super().validate_batch(batch, batch_info)

    (tmp_path / "marker").touch()
    parts = regression(400, training_operator_cls=Dies, accumulate_batches=2)
    with TorchTrainer(**parts, **TWO) as trainer, pytest.warns(UserWarning, match="Worker 1 died"):
        rows = trainer.fit(max_steps=15, validate_every=5)
    assert [row["global_step"] for row in rows] == [5, 10, 15]


def test_the_death_of_rank_0_between_calls_is_told_once(tmp_path):
    def kill(trainer, row):
        if row["epoch"] == 1:
            os.kill(first, 9)
            time.sleep(0.5)

    with TorchTrainer(**regression(), **TWO) as trainer:
        first = trainer.apply_all_workers(os.getpid)[0]
        with warnings.catch_warnings(record=True, action="always") as caught:
            assert len(trainer.fit(2, run_dir=tmp_path, callbacks=[kill])) == 2
    assert [str(warning.message)[:13] for warning in caught] == ["Worker 0 died"]


def test_an_exit_in_a_callback_is_saved_too(tmp_path):
    with TorchTrainer(**regression()) as trainer, pytest.raises(SystemExit):
        trainer.fit(
            3, run_dir=tmp_path, callbacks=[lambda _, row: row["epoch"] == 2 and sys.exit()]
        )
    assert saved_step(tmp_path) == 8


def test_a_row_whose_logging_has_failed_still_gets_its_best_checkpoint(tmp_path, monkeypatch):
    def log_result(logs, row):
        if row["epoch"] == 2:
            raise OSError("Input/output error")

    monkeypatch.setattr("distrain.fit.run_logs.RunLogs.log_result", log_result)
    with TorchTrainer(**regression()) as trainer, pytest.raises(OSError, match="Input/output"):
        trainer.fit(3, run_dir=tmp_path, metric="epoch", mode="max")
    assert torch.load(tmp_path / "best.pt")["epoch"] == 2


class ByHand(TrainingOperator):
    """It updates after every second batch, and has work of its own after that."""

    def train_epoch(self, iterator, info):
        for index, batch in enumerate(iterator):
            self.fail("before", 7)
            mse(self.model, batch).backward()
            if index % 2:
                self.optimizer.step(), self.optimizer.zero_grad()
                self.fail("after", 7)
                self.model.bias.data *= 0.9
            self.fail("signal", 6)
        self.fail("end", 12)
        return {"last_index": 1 / (index + 1)}

    def fail(self, place, step):
        if self.global_step == step and once(f"{self.config['folder']}/{place}"):
            if place != "signal":
                raise OSError(place)
            signal.raise_signal(signal.SIGTERM)


@pytest.mark.parametrize(
    ("place", "step"), {"before": 6, "after": 6, "end": 6, "signal": 8}.items()
)
def test_only_a_state_from_which_an_own_loop_resumes_exactly_is_saved(tmp_path, place, step):
    def run(name):
        with TorchTrainer(**parts) as trainer:
            trainer.fit(2, run_dir=tmp_path / name)
            return weights(trainer)

    parts = regression(48, training_operator_cls=ByHand, config={"folder": str(tmp_path)})
    wanted = run("a")
    (tmp_path / place).touch()
    with pytest.raises((WorkerError, SystemExit)):
        run("b")
    assert saved_step(tmp_path / "b") == step
    assert_same(run("b"), wanted)


def test_a_callback_that_steps_the_scheduler_and_then_raises_does_not_step_it_twice(tmp_path):
    def step(trainer, row):
        trainer.update_scheduler()
        if once(tmp_path / "marker"):
            raise ConnectionError

    def run():
        with TorchTrainer(**parts, scheduler_step_freq="manual") as trainer:
            return trainer.fit(2, run_dir=tmp_path, callbacks=[step])

    parts = regression(
        scheduler_creator=torch.optim.lr_scheduler.ExponentialLR, config={"gamma": 0.5}
    )
    (tmp_path / "marker").touch()
    with pytest.raises(ConnectionError):
        run()
    assert [row["lr"] for row in run()] == [0.05, 0.025]
