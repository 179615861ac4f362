"""Runs draw what the releases drew, and go on from their files as they went on themselves.

Sample indices and random draws are integers, and must be equal on any machine. The last bits of
floats depend on the CPU: ``python -m release_tests.same_bits`` compares those on one machine.
"""

import json
import pickle
import random
import shutil
from pathlib import Path

import pytest
import torch
from ray import tune
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from distrain import cli
from distrain.callbacks import Callback
from distrain.checkpoint.migration import StepNumbers
from distrain.tuning import PB2, Schedule
from tests.fixtures.accumulating import write as accumulating
from tests.fixtures.released import write as task
from tests.sharding.parts import needs_fsdp
from tests.tuning.versions import needs_pb2

RELEASED = Path(task.__file__).parent
EXPECTED = json.loads((RELEASED / "expected.json").read_text())
ACCUMULATING = json.loads((accumulating.HERE / "expected.json").read_text())
# The releases counted batches. An epoch of `task` has three, which make two steps.
STEP_OF = [0, 1, 1, 2, 3, 3, 4, 5, 5, 6, 7, 7, 8]


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=2e-6)


def assert_as_released(actual, expected):
    expected = dict(expected)
    assert actual.pop("seen") == expected.pop("seen")
    assert_close(actual, expected)


def from_second_epoch(num_workers):
    """The release has stopped after that epoch's first batch, which is half a step today."""
    first, second = (EXPECTED[f"{half}_half-{num_workers}"] for half in ("first", "second"))
    rest, *later = second["losses"]
    return {
        "seen": [a[-2:] + b[1:] for a, b in zip(first["seen"], second["seen"], strict=True)],
        "losses": [(12 * first["losses"][2] + 19 * rest) / 31, *later],
        "weights": second["weights"],
    }


@pytest.mark.parametrize("num_workers", [1, 2, 3])
def test_a_seed_gives_the_released_batches_and_draws(make_trainer, num_workers):
    trainer = make_trainer(**task.PARTS, num_workers=num_workers)
    assert task.drawn_at_start(trainer) == EXPECTED[f"start-{num_workers}"]
    first = EXPECTED[f"first_half-{num_workers}"]
    expected = first | {"seen": [own[:-2] for own in first["seen"]], "losses": first["losses"][:2]}
    losses = [trainer.train()["train_loss"], trainer.validate()["val_loss"]]
    assert_as_released(task.outcome(trainer, losses), expected)
    assert_as_released(task.second_half(trainer), from_second_epoch(num_workers))


@pytest.mark.parametrize("kind", [kind for kind in task.OTHER_LOADERS if kind != "huge_shuffle"])
def test_each_kind_of_loader_keeps_its_released_order(make_trainer, kind):
    trainer = make_trainer(**task.PARTS | {"data_creator": task.OTHER_LOADERS[kind]})
    assert_as_released(task.two_calls(trainer), EXPECTED[kind])


def test_a_huge_shuffle_keeps_its_released_order(make_trainer):
    """The release's two calls of three batches are three steps."""
    trainer = make_trainer(**task.PARTS | {"data_creator": task.OTHER_LOADERS["huge_shuffle"]})
    released = EXPECTED["huge_shuffle"]
    (seen,), losses = released["seen"], released["losses"]
    expected = released | {"seen": [seen[:4] + seen[5:]], "losses": [sum(losses) / 2]}
    assert_as_released(task.outcome(trainer, [trainer.train(3)["train_loss"]]), expected)


@pytest.mark.parametrize("num_workers", [1, 2, 3])
def test_a_released_mid_epoch_checkpoint_resumes(make_trainer, num_workers):
    trainer = make_trainer(**task.PARTS | {"seed": None}, num_workers=num_workers)
    trainer.load(RELEASED / f"mid-epoch-{num_workers}.pt")
    assert_as_released(task.second_half(trainer), from_second_epoch(num_workers))


def test_a_released_run_folder_resumes_with_all_its_logs(make_trainer, tmp_path):
    folder = shutil.copytree(RELEASED / "run", tmp_path / "moved")
    first_row = lines_of(folder / "metrics.jsonl")[0]
    trainer, released = make_trainer(**task.PARTS | {"seed": None}), EXPECTED["run"]
    history = [[row[0], STEP_OF[row[1]], *row[2:]] for row in released["history"]]
    scalars = [[STEP_OF[batch], value] for batch, value in released["scalars"]]
    assert_close(
        task.finish_fit(trainer, folder), released | {"history": history, "scalars": scalars}
    )
    rows = lines_of(folder / "metrics.jsonl")
    assert [row["epoch"] for row in rows] == [1, 2, 3]
    assert rows[0].items() >= (first_row | {"global_step": 2}).items()
    board = EventAccumulator(str(folder / "tensorboard")).Reload()
    assert_close({e.step: e.value for e in board.Scalars("weight_norm")}, dict(scalars))


def test_a_released_experiment_under_pbt_is_restored_in_another_folder(cluster, tmp_path):
    """Two trials, interrupted in their third iteration of five, after two exploits."""
    folder = shutil.copytree(RELEASED / "experiment", tmp_path / "moved")
    expected = [
        trial | {"lrs": [[STEP_OF[batch], lr] for batch, lr in trial["lrs"]]}
        for trial in EXPECTED["experiment"]
    ]
    assert_close(task.finish_experiment(folder), expected)


@pytest.mark.parametrize(
    "name", ["half-full.pt", pytest.param("half-full-sharded", marks=needs_fsdp)]
)
def test_a_checkpoint_from_the_middle_of_an_accumulation_trains_on(name):
    assert_close(accumulating.finish_checkpoint(name), ACCUMULATING[name])


def test_a_checkpoint_that_counted_batches_gets_the_number_of_its_updates(make_trainer):
    trainer = make_trainer(**accumulating.PARTS)
    trainer.load(accumulating.HERE / "half-full.pt")  # after 4 + 2 batches, in threes
    position = trainer.state_dict()["position"]
    assert (position["global_step"], position["sample"], position["global_batch"]) == (2, 0, 4)


@pytest.mark.parametrize("seed", range(20))
def test_stored_step_numbers_are_those_of_a_run_that_counts_its_updates(seed):
    dice = random.Random(seed)
    size, lengths = dice.randint(1, 5), [dice.randint(1, 12) for _ in range(3)]
    done, marks = [0], []  # the updates after each batch
    for stage, length in enumerate(lengths):  # the batch size changes after every two epochs
        marks.append((len(done) - 1, 2.0 * stage))
        for batch in [*range(1, length + 1)] * 2:
            done.append(done[-1] + (batch % size == 0 or batch == length))
    numbers = StepNumbers(size, lengths[-1], marks)
    assert list(map(numbers.done_after, range(len(done)))) == done


def lines_of(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


class Stops(Callback):
    def on_fit_start(self, trainer, history):
        return True


@pytest.mark.parametrize("num_false_starts", [0, 2])
def test_a_run_folder_from_the_middle_of_an_accumulation_trains_on(
    make_trainer, tmp_path, num_false_starts
):
    """It has rows after 4 and 8 batches. The release has ended it with a validation after 21."""
    folder = shutil.copytree(accumulating.HERE / "run", tmp_path / "run")
    before = {name: lines_of(folder / name) for name in ("metrics.jsonl", "scalars.jsonl")}
    options = accumulating.FIT | {"validate_every": 2, "log_every": 1, "keep_best": 9}
    for callbacks in [[Stops()]] * num_false_starts + [[]]:
        trainer = make_trainer(**accumulating.PARTS | {"seed": None})
        rows = trainer.fit(3, run_dir=folder, callbacks=callbacks, **options)
    expected, scores = ACCUMULATING["run"], [row["val_loss"] for row in rows]
    assert_close(accumulating.weights(trainer), expected["weights"])
    assert_close([*scores[:2], scores[-1]], [*expected["val_loss"][:2], expected["val_loss"][-1]])
    steps = [row["global_step"] for row in lines_of(folder / "metrics.jsonl")]
    assert steps == [row["global_step"] for row in rows] == [1, 3, 4, 6, 8, 9]
    assert sorted(int(path.stem[10:]) for path in folder.glob("best-step-*")) == steps
    norms = [row for row in lines_of(folder / "scalars.jsonl") if row["name"] == "step/grad_norm"]
    assert [row["global_step"] for row in norms] == [1, 2, 4, 5, 6, 7, 8, 9]
    board = EventAccumulator(str(folder / "tensorboard")).Reload()
    assert [event.step for event in board.Scalars("val_loss")] == steps
    assert {name: lines_of(folder / "by-batch" / name) for name in before} == before
    assert len(list(folder.glob("by-batch/tensorboard/*"))) == 1


def test_a_schedule_that_counted_batches_replays_from_python(make_trainer, tmp_path):
    Schedule.load(accumulating.HERE / "schedule.json").save(tmp_path / "again.json")
    schedule = Schedule.load(tmp_path / "again.json")
    config = schedule.first_config({"momentum": 0.5, "gamma": 0.9})
    trainer = make_trainer(**accumulating.PARTS | {"config": config, "seed": schedule.seed})
    schedule.replay(trainer)
    assert_close(accumulating.weights(trainer), ACCUMULATING["schedule"])


def test_a_schedule_that_changes_in_the_middle_of_an_accumulation_replays(tmp_path):
    assert_close(accumulating.replay_schedule(tmp_path), ACCUMULATING["schedule"])


@pytest.mark.slow
def test_a_sweep_from_the_middle_of_an_accumulation_resumes(cluster, tmp_path):
    assert_close(accumulating.finish_sweep(tmp_path), ACCUMULATING["sweep"])
    results = [e for e in lines_of(tmp_path / "sweep/journal.jsonl") if e["event"] == "epoch"]
    steps = {(result["epoch"], result["metrics"]["global_step"]) for result in results}
    assert steps == {(1, 1), (2, 4), (3, 6), (4, 8)}  # after 5, 10, 15 and 20 batches
    assert cli.main(["report", str(tmp_path / "sweep")]) == 0


@needs_pb2
def test_a_released_pb2_has_every_attribute_that_a_new_one_needs():
    released = pickle.loads((RELEASED / "pb2.pkl").read_bytes())
    new = PB2({"lr": tune.loguniform(0.01, 1)}, seed=0)
    assert type(released) is PB2
    assert [name for name in vars(new) if not hasattr(released, name)] == []
