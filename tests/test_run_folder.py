"""A run folder on a bad day: shared, damaged, or on a disk that is full."""

import contextlib
import json
import os
import resource
import shutil

import fsspec
import pytest
import torch
from torch.utils.data import DataLoader

from distrain import ArgumentError, CheckpointError, RunError, TrainingOperator, checkpoint
from tests.parts import PlainLoop, assert_same, assert_trained_like, dataset, learned
from tests.test_fitting import Logs, Scripted, lines_of


@contextlib.contextmanager
def files_limited_to(num_bytes):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (num_bytes, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def test_a_second_fit_is_refused_while_the_first_runs(make_trainer, tmp_path):
    def with_processes(config):
        return DataLoader(dataset(24), 12, num_workers=1, persistent_workers=True)

    def intrude(trainer, result):
        with pytest.raises(ArgumentError, match="Another fit is running"):
            make_trainer().fit(5, run_dir=tmp_path)

    first = make_trainer(data_creator=with_processes)
    assert len(first.fit(2, run_dir=tmp_path, callbacks=[intrude])) == 2
    # Its loader process is still there, and does not hold the lock.
    assert len(make_trainer(data_creator=with_processes).fit(3, run_dir=tmp_path)) == 3


@pytest.mark.parametrize("spoil", [os.remove, lambda path: os.truncate(path, 999)])
def test_without_a_whole_last_checkpoint_the_error_points_to_the_best(
    make_trainer, tmp_path, spoil
):
    keywords = {"training_operator_cls": Scripted, "config": {"losses": [3, 1, 2, 2]}}
    make_trainer(**keywords).fit(3, run_dir=tmp_path)
    best = (tmp_path / "best.pt").read_bytes()
    spoil(tmp_path / "last.pt")
    with pytest.raises((ArgumentError, CheckpointError), match=r"best\.pt is whole, from step 18"):
        make_trainer(**keywords).fit(4, run_dir=tmp_path)
    shutil.copy(tmp_path / "best.pt", tmp_path / "last.pt")
    trainer, plain = make_trainer(**keywords), PlainLoop()
    assert [row["val_loss"] for row in trainer.fit(4, run_dir=tmp_path)] == [3, 1, 2, 2]
    for _ in range(4):
        plain.train()
    assert_trained_like(trainer, plain.model)
    assert (tmp_path / "best.pt").read_bytes() == best


def test_the_best_is_not_replaced_by_a_worse_one_after_an_older_last_is_put_back(
    make_trainer, tmp_path
):
    def fit(epochs, losses):
        trainer = make_trainer(training_operator_cls=Scripted, config={"losses": losses})
        trainer.fit(epochs, run_dir=tmp_path)

    fit(1, [3, 2, 1])
    older = (tmp_path / "last.pt").read_bytes()
    fit(3, [3, 2, 1])
    (tmp_path / "last.pt").write_bytes(older)
    fit(2, [3, 2, 1])
    assert torch.load(tmp_path / "best.pt")["epoch"] == 3


def test_a_kill_between_the_first_two_writes_resumes_from_the_best(make_trainer, tmp_path):
    (first,) = make_trainer().fit(1, run_dir=tmp_path)
    (tmp_path / "last.pt").unlink()
    assert make_trainer().fit(2, run_dir=tmp_path)[0] == first


def test_blank_and_damaged_lines_in_the_logs_change_nothing(make_trainer, tmp_path):
    make_trainer(training_operator_cls=Logs).fit(1, run_dir=tmp_path)
    for name in ("scalars.jsonl", "metrics.jsonl"):
        with (tmp_path / name).open("ab") as file:
            file.write(b"\n\r\n\xff\xfe\n[]\n")
    make_trainer(training_operator_cls=Logs).fit(2, run_dir=tmp_path)
    assert [row["global_step"] for row in lines_of(tmp_path / "scalars.jsonl")] == [*range(1, 19)]
    assert len(lines_of(tmp_path / "metrics.jsonl")) == 2


def test_a_folder_that_takes_no_bytes_is_named_before_any_training(make_trainer, tmp_path):
    trainer = make_trainer()
    with pytest.raises(ArgumentError, match=r"Cannot write to .*too large"), files_limited_to(0):
        trainer.fit(1, run_dir=tmp_path)
    assert trainer.state_dict()["position"]["global_step"] == 0


def test_a_disk_that_fills_with_logs_is_an_error_and_the_run_resumes(make_trainer, tmp_path):
    class Noisy(TrainingOperator):
        def train_batch(self, batch, batch_info):
            if self.global_step >= 9:
                self.log_image("noise", torch.rand(3, 512, 512))
            return super().train_batch(batch, batch_info)

    with (
        pytest.raises(RunError, match=r"Cannot write the logs.*too large"),
        files_limited_to(2**22),
    ):
        make_trainer(training_operator_cls=Noisy).fit(2, run_dir=tmp_path)
    resumed, unbroken = make_trainer(), make_trainer()
    assert len(resumed.fit(2, run_dir=tmp_path)) == len(unbroken.fit(2)) == 2
    assert_same(learned(resumed.state_dict()), learned(unbroken.state_dict()))


def test_a_long_history_is_one_string_on_the_way_and_a_list_at_the_end(
    make_trainer, tmp_path, monkeypatch
):
    def fail(trainer, result):
        assert result["epoch"] < 4, "power cut"

    monkeypatch.setattr("distrain.fit.history._MAX_LISTED_ROWS", 2)
    with pytest.raises(AssertionError, match="power cut"):
        make_trainer().fit(5, run_dir=tmp_path, callbacks=[fail])
    lines = torch.load(tmp_path / "last.pt")["fit"]["history_jsonl"].splitlines()
    history = make_trainer().fit(5, run_dir=tmp_path)
    assert list(map(json.loads, lines)) == history[:3]
    assert torch.load(tmp_path / "last.pt")["fit"]["history"] == history


@pytest.mark.parametrize(
    ("url", "name"),
    [
        ("filecache::memory://runs/a.pt", "/runs/a.pt"),
        ("memory://runs/width=[64,64]/a.pt", "/runs/width=[64,64]/a.pt"),
        ("memory://runs/a?.pt", "/runs/a?.pt"),
    ],
)
def test_a_url_is_saved_where_it_says_and_a_failed_write_changes_nothing(
    tmp_path, monkeypatch, url, name
):
    monkeypatch.chdir(tmp_path)
    store = fsspec.filesystem("memory")
    store.store.clear()
    for value in (1, 2):
        checkpoint.write({"value": value}, url)
        assert checkpoint.read(url) == {"value": value}
    monkeypatch.setattr(torch, "save", lambda _, file: file.write(b"half") and os.close(-1))
    with pytest.raises(CheckpointError, match="Cannot write"):
        checkpoint.write({"value": 3}, url)
    assert checkpoint.read(url) == {"value": 2}
    assert (list(store.store), os.listdir(tmp_path)) == ([name], [])
