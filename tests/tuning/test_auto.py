"""PBT with ``perturbation_interval="auto"``: its decisions, its restarts, and their replay."""

import json
import math
import os

import numpy as np
import pytest
import torch
from ray import tune

from distrain import ArgumentError, TorchTrainer
from distrain.tuning import PBT, Schedule, mutation, report
from distrain.tuning.auto_interval import AutoInterval, plan_restart
from distrain.tuning.schedule import Stage
from tests import parts
from tests.parts import PARTS, PlainLoop, assert_same, learned


def barriers(auto, score_at, end, start=1):
    """The iterations at which members meet, and those at which they restart."""
    met, restarted = [], []
    for time in range(start, end):
        if (round := auto.round_of(time)) > auto.round_of(time - 1):
            met.append(time)
            announced = auto.may_restart(round, end)
            if auto.observe(round, score_at(time), end):
                restarted.append(time)
                assert announced
    return met, restarted


def test_a_population_that_improves_meets_after_each_iteration_and_never_restarts():
    assert barriers(AutoInterval(), float, 30) == (list(range(1, 30)), [])


def test_each_stagnation_doubles_the_interval_while_there_is_time_to_recover():
    met, restarted = barriers(AutoInterval(), lambda time: 0.0, 40)
    assert restarted == [4, 12] and met == [1, 2, 3, 4, 6, 8, 10, 12, 16, 20, 24, 28, 32, 36]
    assert barriers(AutoInterval(), lambda time: 0.0, 11)[1] == []


def test_a_long_climb_outlasts_a_short_plateau():
    assert barriers(AutoInterval(), lambda time: min(time, 30), 200)[1][0] == 45


def test_a_resumed_run_decides_as_an_unbroken_one():
    def score_at(time):
        return math.sin(time)

    met, restarted = barriers(AutoInterval(), score_at, 90)
    for kill in range(1, 40):
        auto = AutoInterval()
        past = {time: score_at(time) for time in range(1, kill + 1)}
        auto.recall(past, {time for time in restarted if time <= kill})
        later = [[time for time in times if time > kill] for times in (met, restarted)]
        assert list(barriers(auto, score_at, 90, kill + 1)) == later and restarted


def test_a_restart_tries_each_kind_of_weights_with_each_kind_of_values():
    plan = plan_restart("abcd")
    assert plan["a"] == (0.2, False) and len(set(plan.values())) == 4


@pytest.mark.parametrize(
    ("domain", "value", "up", "down"),
    [
        (tune.loguniform(1e-5, 1), 1e-3, 1e-2, 1e-4),
        (tune.loguniform(1e-4, 1), 0.25, 0.5, 0.25 * 1e-4**0.2),
        (tune.uniform(0, 1), 0.0, 0.2, 0.0),
        (tune.randint(1, 4), 2, 3, 1),
        (tune.choice(["a", "b", "c"]), "b", "c", "a"),
    ],
)
def test_a_mutation_moves_by_a_share_of_the_range_and_stays_inside(domain, value, up, down):
    moved = [mutation.shifted(value, domain, s, np.random.default_rng(0)) for s in (0.2, -0.2)]
    assert moved == pytest.approx([up, down]) and type(moved[0]) is type(value)


@pytest.mark.parametrize("options", [{"synch": False}, {"perturbation_interval": "atuo"}])
def test_what_auto_cannot_do_is_refused(options):
    with pytest.raises(ArgumentError, match='"auto"'):
        PBT({"lr": tune.uniform(0, 1)}, **{"perturbation_interval": "auto"} | options)


@pytest.mark.parametrize("kept", [0.0, 0.2])
def test_a_restart_equals_a_plain_loop_that_shrinks_its_weights(make_trainer, tmp_path, kept):
    stages = [Stage(0, 0.0, {"lr": 0.05}), Stage(4, 0.5, {"lr": 0.02}, kept)]
    Schedule(parts.SEED, stages, 7, 1).save(tmp_path / "schedule.json")
    assert json.loads((tmp_path / "schedule.json").read_text())["format_version"] == 3
    schedule = Schedule.load(tmp_path / "schedule.json")
    trainer = make_trainer(config=schedule.first_config(PARTS["config"]))
    schedule.replay(trainer)

    plain, batches = PlainLoop({"lr": 0.05}), list(parts.data_creator({})[0])
    initial = [parameter.detach().clone() for parameter in plain.model.parameters()]
    plain.train(batches[:4])
    for parameter, start in zip(plain.model.parameters(), initial, strict=True):
        parameter.data = start + kept * (parameter.data - start)
    plain.optimizer = parts.optimizer_creator(plain.model, {"lr": 0.02})
    plain.train(batches[4:7])
    assert_same(trainer.get_model().state_dict(), plain.model.state_dict(), atol=1e-6)


def test_an_experiment_that_restarts_is_reported_and_its_winner_replays_bit_for_bit(
    cluster, tmp_path, make_trainer, capsys, no_plots
):
    def step(trainer, info):
        """It stagnates from the start, and its best comes after the restart."""
        result = trainer.train(2)
        return result | {"score": (info["iteration"] > 3) * (info["iteration"] + result["lr"])}

    space = {"lr": tune.loguniform(1e-3, 0.1)}
    analysis = tune.run(
        TorchTrainer.as_trainable(step, **PARTS),
        config=space,
        num_samples=4,
        scheduler=PBT(space, seed=0, max_concurrent=1, perturbation_interval="auto"),
        metric="score",
        mode="max",
        stop={"training_iteration": 12},
        reuse_actors=True,
        checkpoint_at_end=True,
        storage_path=str(tmp_path),
        verbose=0,
    )
    for frame in analysis.trial_dataframes.values():  # though they have taken turns
        assert list(frame.training_iteration) == list(range(1, 13))
        assert list(frame.training_iteration[frame.restart_kept.notna()]) == [5]
        assert set(frame.training_iteration[frame.copied_from.notna()]) <= {2, 3, 4, 5, 7, 9, 11}
        assert list(frame.lr) == list(frame["config/lr"])

    best = report(analysis, tmp_path / "out", columns=["train_loss"])
    assert (best.epoch, best.value) == (12, analysis.best_result["score"])
    assert best.config["lr"] == analysis.best_config["lr"] and "restart" in capsys.readouterr().out
    page = (best.folder / "report.html").read_text()
    assert "Family tree" in page and "4 trials of 12 iterations" in page
    schedule = Schedule.load(best.folder / "best/schedule.json")
    assert [stage.global_step for stage in schedule.stages if stage.restart is not None] == [4 * 2]
    trainer = make_trainer(config=schedule.first_config(PARTS["config"]), seed=schedule.seed)
    schedule.replay(trainer)
    assert_same(learned(trainer.state_dict()), learned(torch.load(best.checkpoint)))
    assert os.path.exists(best.folder / "best/model.safetensors")
