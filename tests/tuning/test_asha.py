"""ASHA's decisions on made-up curves, and its scheduler in Tune."""

import math
import random

import pytest
from ray import tune

from distrain import TorchTrainer
from distrain.tuning import ASHA, report
from distrain.tuning.asha import MAX_WAITING, Rungs, milestones
from tests.parts import PARTS
from tests.tuning.toy import Collect, Toy


def simulate(curves, slots=1, factor=3, brackets=1, fails=(), is_eager=False):
    """Returns the epochs that each config has trained for, and the most that waited at once."""
    end = len(curves[0])
    rungs = Rungs(milestones(1, factor, end), factor, "min", brackets, is_eager)
    new, running, done, most = list(range(len(curves))), [], [0] * len(curves), 0
    while True:
        while len(running) < slots:
            if (key := rungs.promote(more_to_come=bool(new))) is None:
                if not new:
                    break
                rungs.add(key := new.pop(0))
            running.append(key)
        if not running:
            return done, most
        key = running.pop(0)
        if (key, done[key]) in fails:
            rungs.fail(key)
            continue
        done[key] += 1
        waits = rungs.report(key, done[key], curves[key][done[key] - 1])
        if done[key] == end:
            rungs.finish(key)
        elif not waits:
            running.append(key)
        rungs.cull()
        most = max(most, len(rungs.waiting))


def falling(levels, end=27):
    return [[level + 1 / epoch for epoch in range(1, end + 1)] for level in levels]


def test_rungs_lie_before_the_end():
    assert milestones(1, 3, 27) == [1, 3, 9] and milestones(2, 3, 19) == [2, 6, 18]
    assert milestones(0.1, 3, 0.9) == pytest.approx([0.1, 0.3]) and milestones(5, 3, 5) == []


@pytest.mark.parametrize("is_eager", [False, True])
@pytest.mark.parametrize("slots", [1, 2, 4, 27])
def test_the_worst_order_costs_what_successive_halving_does(slots, is_eager):
    done, _ = simulate(falling(range(27, 0, -1)), slots, is_eager=is_eager)
    assert done[-1] == 27 and sum(done) == 27 * 1 + 9 * 2 + 3 * 6 + 1 * 18


@pytest.mark.parametrize("seed", range(200))
def test_whoever_has_the_best_score_reaches_the_end_and_few_wait(seed):
    draw = random.Random(seed)
    count, end = draw.choice([1, 2, 5, 28, 150]), draw.choice([1, 4, 10, 27])
    curves = [[draw.random() for _ in range(end)] for _ in range(count)]
    factor, brackets = draw.choice([1.5, 2, 3, 4]), draw.choice([1, 1, 2, 9])
    done, most = simulate(curves, draw.choice([1, 3, 8]), factor, brackets, (), seed % 2)
    winner = min(range(count), key=lambda key: min(curves[key][: done[key]]))
    assert done[winner] == end
    assert most <= MAX_WAITING * len(milestones(1, factor, end)) * brackets + 1


def test_any_order_of_27_costs_at_most_three_and_a_half_runs():
    for seed in range(100):
        levels = random.Random(seed).sample(range(27), 27)
        done, _ = simulate(falling(levels), slots=1 + seed % 4)
        assert done[levels.index(0)] == 27 and sum(done) <= 3.5 * 27


def test_the_next_best_takes_the_place_of_one_that_fails_or_diverges():
    assert simulate(falling([0, 1, 2], 9), fails={(0, 2)})[0] == [2, 9, 1]
    curves = falling([0, 1, 2], 9)
    curves[0][2:] = [math.nan] * 7
    assert simulate(curves)[0] == [3, 9, 1]
    assert simulate([[math.nan] * 9] * 3)[0] == [1, 1, 1]


def test_a_rung_sees_more_configs_before_it_promotes_unless_it_is_eager():
    curves = falling([3, 4, 5, 0, 1, 2], 3)
    assert simulate(curves)[0] == [1, 1, 1, 3, 3, 1]
    assert simulate(curves, is_eager=True)[0] == [3, 1, 1, 3, 1, 1]


def test_a_later_bracket_skips_the_first_rung():
    assert simulate(falling([0, 1, 2, 3], 9), brackets=2)[0] == [9, 9, 1, 3]


def test_in_tune_one_actor_promotes_the_best_and_pausing_changes_no_bit(
    cluster, tmp_path, make_trainer, no_plots
):
    rates, collected = [0.0001 * 1.25**n for n in range(27)], Collect()  # the worst order
    analysis = tune.run(
        TorchTrainer.as_trainable(**PARTS),
        config={"lr": tune.grid_search(rates)},
        scheduler=ASHA(max_t=27, max_concurrent=1),
        metric="train_loss",
        mode="min",
        reuse_actors=True,
        callbacks=[collected],
        storage_path=str(tmp_path),
        verbose=0,
    )
    assert len(collected.results) == 81 and len({r["pid"] for r in collected.results}) == 1
    assert len(list(tmp_path.glob("*/*/*/checkpoint.pt"))) <= 2
    trainer = make_trainer(config={"lr": rates[-1]})
    unbroken = [trainer.train()["train_loss"] for _ in range(27)]
    assert [r["train_loss"] for r in collected.results if r["lr"] == rates[-1]] == unbroken
    assert report(analysis).trial == 26


@pytest.mark.slow
def test_in_tune_it_goes_on_after_a_restore_and_under_tunes_own_limit(cluster, tmp_path):
    class Crashed(Exception):
        pass

    class Crash(Collect):
        def on_step_end(self, iteration, trials, **info):
            if sum(trial.status == "PAUSED" and bool(trial.checkpoint) for trial in trials) == 2:
                self.num_steps = getattr(self, "num_steps", 0) + 1
                if self.num_steps == 2:
                    raise Crashed

    def run(callback, **keywords):
        tune.run(
            Toy,
            config={"rate": tune.grid_search([0.3, 0.2, 0.1, 0.4])},
            scheduler=ASHA(max_t=4, max_concurrent=1, metric="height", mode="max"),
            reuse_actors=True,
            callbacks=[callback],
            storage_path=str(tmp_path),
            verbose=0,
            **keywords,
        )
        return [(result["rates"][0], len(result["rates"])) for result in callback.results]

    with pytest.MonkeyPatch.context() as patch, pytest.raises(Crashed):
        patch.setenv("TUNE_GLOBAL_CHECKPOINT_S", "0")
        run(Crash(), name="crashed")
    after = run(Collect(), name="crashed", resume=True)
    assert (0.4, 4) in after and (0.3, 1) not in after and (0.2, 2) not in after
    limited = run(Collect(), name="limited", max_concurrent_trials=2)
    assert (0.4, 4) in limited and (0.1, 2) not in limited
