"""PBT's scheduling, on a trainable that starts quickly since it needs no torch."""

import os
import pickle
import subprocess
import sys
import time
from pathlib import Path

import pytest
from ray import tune

from distrain.tuning import PBT
from distrain.tuning.hyperband import LimitedHyperBand
from tests.scripts import ROOT, kill_tree
from tests.tuning.toy import SPACE, Collect, Toy
from tests.tuning.versions import needs_pb2


@pytest.fixture
def run(cluster, tmp_path):
    def run(config, scheduler, iterations, callbacks=(), seats=0, **keywords):
        collected = Collect()
        analysis = tune.run(
            Toy,
            config=config,
            scheduler=scheduler,
            metric="height",
            mode="max",
            stop={"training_iteration": iterations},
            callbacks=[collected, *callbacks],
            storage_path=str(tmp_path),
            resources_per_trial={"cpu": 1, "custom_resources": {"seat": seats}},
            raise_on_failed_trial=False,
            verbose=0,
            **{"reuse_actors": True} | keywords,
        )
        return analysis, collected.results

    return run


class CountCheckpoints(tune.Callback):
    most = 0

    def on_step_end(self, iteration, trials, **info):
        for trial in trials:
            if trial.path:
                self.most = max(self.most, len(list(Path(trial.path).glob("*/state.json"))))


def iterations(analysis):
    return [trial.last_result.get("training_iteration") for trial in analysis.trials]


@pytest.mark.parametrize("synch", [True, False])
def test_eight_trials_in_four_actors_hold_three_checkpoints_at_most(run, synch):
    counter, scheduler = CountCheckpoints(), PBT(SPACE, synch=synch, seed=0)
    analysis, results = run(SPACE, scheduler, 30, [counter], seats=1, num_samples=8)
    assert [trial.status for trial in analysis.trials] == ["TERMINATED"] * 8
    assert iterations(analysis) == [30] * 8
    assert 1 <= counter.most <= 3
    assert sum(result["has_copied"] for result in results) >= 10
    assert all(len(result["rates"]) == result["training_iteration"] for result in results)
    assert all(result["rates"][-1] == result["config"]["rate"] for result in results)
    assert all(0.1 <= result["config"]["rate"] <= 1 for result in results)
    assert len({result["pid"] for result in results}) == 4
    assert all(os.path.exists(trial.checkpoint.path) for trial in analysis.trials)


def test_the_barrier_outlasts_members_that_diverge_crash_and_end(run):
    fates = tune.grid_search(["well", "nan", "crash", "end"])
    config = {"rate": tune.sample_from(lambda _: 0.5), "fate": fates}
    analysis, results = run(config, PBT(SPACE, seed=0), 6)
    assert [trial.status for trial in analysis.trials] == ["TERMINATED"] * 4
    assert iterations(analysis) == [6, 6, 6, 1]
    assert [trial.config["fate"] for trial in analysis.trials] == ["well"] * 3 + ["end"]
    diverged = [result for result in results if result["height"] != result["height"]]
    assert [result["training_iteration"] for result in diverged] == [1]


def test_exploits_work_without_reuse_and_with_a_limit_on_trials(run):
    config = {"rate": tune.grid_search([0.1, 1.0])}
    scheduler = PBT(SPACE, seed=0, max_concurrent=1)
    analysis, results = run(config, scheduler, 2, reuse_actors=False)
    assert [result["training_iteration"] for result in results] == [1, 1, 2, 2]
    assert [trial.last_result["rates"][0] for trial in analysis.trials] == [1.0, 1.0]


@pytest.mark.parametrize("limit", [1, 2])
def test_a_member_that_ends_leaves_its_actor_to_one_that_is_paused(run, limit):
    analysis, results = run(SPACE, PBT(SPACE, seed=0, max_concurrent=limit), 3, num_samples=5)
    assert iterations(analysis) == [3] * 5
    assert len({result["pid"] for result in results}) == limit


@needs_pb2
def test_a_pb2_that_the_release_has_pickled_explores_within_its_range(run):
    scheduler = pickle.loads((ROOT / "tests/fixtures/released/pb2.pkl").read_bytes())
    analysis, results = run({"rate": tune.grid_search([0.1, 1.0]), "lr": 0.5}, scheduler, 4)
    assert [trial.last_result["rates"] for trial in analysis.trials] == [[1.0] * 4] * 2
    explored = {result["config"]["lr"] for result in results} - {0.5}
    assert explored and all(0.01 <= lr <= 1 for lr in explored)


def test_hyperband_compares_whole_brackets_under_a_limit(run):
    class CountRunning(tune.Callback):
        most = 0

        def on_step_end(self, iteration, trials, **info):
            self.most = max(self.most, sum(trial.status == "RUNNING" for trial in trials))

    counter, config = CountRunning(), {"rate": tune.grid_search([1, 1, 0.1, 0.2, 0.3])}
    analysis, _ = run(config, LimitedHyperBand(2, max_t=3), 3, [counter])
    assert iterations(analysis) == [3, 3, 1, 1, 3] and counter.most <= 2


@pytest.mark.slow
def test_tuner_restore_goes_on_after_a_kill_though_checkpoints_were_deleted(cluster, tmp_path):
    first = subprocess.Popen(
        [sys.executable, "-c", f"from tests.tuning.toy import fit; fit({str(tmp_path)!r})"],
        cwd=ROOT,
        env=os.environ | {"TOY_HANGS_AT": "8", "TUNE_GLOBAL_CHECKPOINT_S": "0.5"},
        start_new_session=True,
    )
    try:
        while len(list(tmp_path.glob("hangs-*"))) < 2 or not list(tmp_path.glob("*/experiment_*")):
            assert first.poll() is None
            time.sleep(0.1)
    finally:
        kill_tree(first)
    results = tune.Tuner.restore(str(tmp_path / "toy"), Toy).fit()
    assert not results.errors and [len(r.metrics["rates"]) for r in results] == [10, 10]
    steps = [int(line) for line in (tmp_path / "steps").read_text().split()]
    assert steps.count(1) == 2 and len(steps) <= 22
