"""Runs draw what the releases drew, and go on from their files as they went on themselves.

Sample indices and random draws are integers, and must be equal on any machine. The last bits of
floats depend on the CPU: ``python -m release_tests.same_bits`` compares those on one machine.
"""

import json
import pickle
import shutil
from pathlib import Path

import pytest
import torch
from ray import tune
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from distrain.tuning import PB2
from tests.fixtures.accumulating import write as accumulating
from tests.fixtures.released import write as task
from tests.sharding.parts import needs_fsdp
from tests.tuning.versions import needs_pb2

RELEASED = Path(task.__file__).parent
EXPECTED = json.loads((RELEASED / "expected.json").read_text())
ACCUMULATING = json.loads((accumulating.HERE / "expected.json").read_text())


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=2e-6)


def assert_as_released(actual, name):
    expected = dict(EXPECTED[name])
    assert actual.pop("seen") == expected.pop("seen")
    assert_close(actual, expected)


@pytest.mark.parametrize("num_workers", [1, 2, 3])
def test_a_seed_gives_the_released_batches_and_draws(make_trainer, num_workers):
    trainer = make_trainer(**task.PARTS, num_workers=num_workers)
    assert task.drawn_at_start(trainer) == EXPECTED[f"start-{num_workers}"]
    assert_as_released(task.first_half(trainer), f"first_half-{num_workers}")
    assert_as_released(task.second_half(trainer), f"second_half-{num_workers}")


@pytest.mark.parametrize("kind", task.OTHER_LOADERS)
def test_each_kind_of_loader_keeps_its_released_order(make_trainer, kind):
    trainer = make_trainer(**task.PARTS | {"data_creator": task.OTHER_LOADERS[kind]})
    assert_as_released(task.two_calls(trainer), kind)


@pytest.mark.parametrize("num_workers", [1, 2, 3])
def test_a_released_mid_epoch_checkpoint_resumes(make_trainer, num_workers):
    trainer = make_trainer(**task.PARTS | {"seed": None}, num_workers=num_workers)
    trainer.load(RELEASED / f"mid-epoch-{num_workers}.pt")
    assert_as_released(task.second_half(trainer), f"second_half-{num_workers}")


def test_a_released_run_folder_resumes_with_all_its_logs(make_trainer, tmp_path):
    folder = shutil.copytree(RELEASED / "run", tmp_path / "moved")
    first_line = (folder / "metrics.jsonl").read_text()
    trainer = make_trainer(**task.PARTS | {"seed": None})
    assert_close(task.finish_fit(trainer, folder), EXPECTED["run"])
    rows = [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]
    assert [row["epoch"] for row in rows] == [1, 2, 3]
    assert rows[0].items() >= json.loads(first_line).items()
    board = EventAccumulator(str(folder / "tensorboard")).Reload()
    assert_close(
        [[e.step, e.value] for e in board.Scalars("weight_norm")], EXPECTED["run"]["scalars"]
    )


def test_a_released_experiment_under_pbt_is_restored_in_another_folder(cluster, tmp_path):
    """Two trials, interrupted in their third iteration of five, after two exploits."""
    folder = shutil.copytree(RELEASED / "experiment", tmp_path / "moved")
    assert_close(task.finish_experiment(folder), EXPECTED["experiment"])


@pytest.mark.parametrize(
    "name", ["half-full.pt", pytest.param("half-full-sharded", marks=needs_fsdp)]
)
def test_a_checkpoint_from_the_middle_of_an_accumulation_trains_on(name):
    assert_close(accumulating.finish_checkpoint(name), ACCUMULATING[name])


def test_a_run_folder_from_the_middle_of_an_accumulation_trains_on(tmp_path):
    assert_close(accumulating.finish_run(tmp_path), ACCUMULATING["run"])


def test_a_schedule_that_changes_in_the_middle_of_an_accumulation_replays(tmp_path):
    assert_close(accumulating.replay_schedule(tmp_path), ACCUMULATING["schedule"])


@pytest.mark.slow
def test_a_sweep_from_the_middle_of_an_accumulation_resumes(cluster, tmp_path):
    assert_close(accumulating.finish_sweep(tmp_path), ACCUMULATING["sweep"])


@needs_pb2
def test_a_released_pb2_has_every_attribute_that_a_new_one_needs():
    released = pickle.loads((RELEASED / "pb2.pkl").read_bytes())
    new = PB2({"lr": tune.loguniform(0.01, 1)}, seed=0)
    assert type(released) is PB2
    assert [name for name in vars(new) if not hasattr(released, name)] == []
