"""What a sweep trains and whom it crowns, with a real journal and made-up curves. No Ray runs."""

import csv
import math
import random
import statistics

import pytest

from distrain.sweeps.report import certainty, outputs, table
from distrain.sweeps.run.deadline import Deadline
from distrain.sweeps.run.dispatch import Dispatcher
from distrain.sweeps.run.job import _manifest
from distrain.sweeps.spec import file as specs
from distrain.sweeps.store.folder import SweepFolder
from distrain.tuning.asha import MAX_WAITING
from tests.parts import PARTS

FOLDS = {"fold": [0, 1, 2]}


@pytest.fixture(autouse=True)
def _no_fsync(monkeypatch):
    monkeypatch.setattr("os.fsync", lambda _: None)


class Sweep:
    """Stands in for Tune. ``loss(config, repeat, epoch)`` may raise, and an epoch takes a while."""

    def __init__(self, path, loss, slots=1, seconds=lambda config: 10, **entries):
        self.spec = specs.load(None, {"creators": PARTS, "seed": 0, **entries})
        self.loss, self.slots, self.seconds, self.most_on_disk = loss, slots, seconds, 0
        self.folder = SweepFolder(path)
        self.folder.begin(_manifest(self.spec, "tune", path))
        self.folder.record("trials", values=[{}] * self.spec.samples)

    def run(self, killed_after=math.inf):
        folder, self.now, ends = self.folder, 0.0, {}
        folder.read()
        self.history = history = folder.history
        deadline = Deadline(history, self.spec.time_limit, 0.0, clock=lambda: self.now)
        dispatcher = Dispatcher(self.spec, folder, deadline)
        dispatcher.num_slots = self.slots
        while True:
            while len(ends) < self.slots and (trial := dispatcher.next()):
                assert trial.index not in ends
                deadline.begin_epoch(trial)
                ends[trial.index] = self.now + self.seconds(trial.config)
            if not ends or min(ends.values()) > self.now + deadline.left():
                dispatcher.conclude()
                return history
            trial = history.trials[min(ends, key=ends.get)]
            self.now = ends.pop(trial.index)
            goes_on = self._train(trial, dispatcher)
            deadline.end_epoch(trial)
            if (killed_after := killed_after - 1) <= 0:
                return history
            if goes_on:
                deadline.begin_epoch(trial)
                ends[trial.index] = self.now + self.seconds(trial.config)
            else:
                dispatcher.on_leave(trial, has_failed=goes_on is None)

    def on_disk(self):
        return {self.folder.relative(path) for path in self.folder.path.glob("trials/*")}

    def _train(self, trial, dispatcher):
        number = trial.num_epochs + 1
        assert number == 1 or (self.folder.path / trial.checkpoint).exists()
        try:
            value = self.loss(trial.config, trial.repeat, number)
        except OSError:
            return self.folder.record("error", trial=trial.index, cause="OSError", details="")
        metrics = {"val_loss": value, "seconds": self.seconds(trial.config)}
        is_done = dispatcher.ends_with(trial, number, metrics)
        pauses = dispatcher.pauses_after(trial, number, metrics)
        (self.folder.path / (place := f"trials/{trial.index}-{number}")).mkdir(parents=True)
        facts = {"value": value, "metrics": metrics, "checkpoint": place, "done": is_done}
        self.folder.record("epoch", trial=trial.index, epoch=number, unread=[], **facts)
        self.most_on_disk = max(self.most_on_disk, len(list(self.folder.path.glob("trials/*"))))
        return trial.status == "unfinished" and not pauses


def noise(*key):
    return random.Random(repr(key)).random()


def trained(history):
    return sorted(
        (history.trials[e.trial].config, history.trials[e.trial].repeat, e.number)
        for e in history.epochs
    )


@pytest.mark.parametrize("slots", [1, 4])
def test_27_configs_in_the_worst_order_cost_three_runs(tmp_path, slots):
    entries = {"scheduler": {"name": "asha", "grace_period": 1}, "samples": 27, "epochs": 27}
    sweep = Sweep(tmp_path, lambda config, _, epoch: 1 / epoch - config, slots, **entries)
    history = sweep.run()
    assert len(history.epochs) == 3 * 27 and history.is_over
    assert (history.best.trial, history.best.number) == (26, 27)
    assert sweep.on_disk() == {history.best.checkpoint}


@pytest.mark.parametrize("finalists", [2, 5])
def test_the_time_left_counts_the_repeats_of_finalists_yet_to_be_chosen(tmp_path, finalists):
    sweep = Sweep(tmp_path, noise, samples=3, epochs=2, repeat=FOLDS, finalists=finalists)
    total = 2 * (3 + min(finalists, 3) * 2)
    left = [sweep.run(killed_after=1).num_epochs_left for _ in range(total)]
    assert left == list(reversed(range(total)))


def test_no_score_on_the_test_data_is_named_as_one_of_validation():
    names = ["val_loss", "last_val_loss", "interval_width"]
    expected = ["test_loss", "last_test_loss", "interval_width"]
    assert list(map(certainty.name_in_test, names)) == expected


def test_the_disk_that_waiting_trials_take_does_not_grow_with_their_number(tmp_path):
    sweep = Sweep(tmp_path, noise, scheduler="asha", samples=200, epochs=3)
    finished = sum(trial.status == "finished" for trial in sweep.run().trials)
    assert sweep.most_on_disk <= finished + MAX_WAITING + 3


@pytest.mark.parametrize(
    "entries",
    [
        {"scheduler": "asha"},
        {"scheduler": {"name": "asha", "brackets": 2, "max_t": 4, "reduction_factor": 2}},
        {
            "scheduler": {
                "name": "asha",
                "time_attr": "time_total_s",
                "grace_period": 15,
                "max_t": 50,
            }
        },
        {"scheduler": "asha", "repeat": FOLDS, "early_stopping": {"patience": 2}},
        {"scheduler": "asha", "repeat": FOLDS, "finalists": 2},
        {"repeat": FOLDS, "finalists": 2, "early_stopping": True},
    ],
    ids=str,
)
def test_a_kill_after_any_epoch_changes_nothing(tmp_path, entries):
    entries = entries | {"samples": 7, "epochs": 6}
    whole = Sweep(tmp_path / "whole", noise, **entries).run()
    sweep = Sweep(tmp_path / "killed", noise, **entries)
    while not (history := sweep.run(killed_after=1)).is_over:
        assert history.best is None or history.best.checkpoint in sweep.on_disk()
    assert trained(history) == trained(whole)
    assert history.winner.values == whole.winner.values
    assert history.best.checkpoint in sweep.on_disk()


@pytest.mark.parametrize("seed", range(12))
def test_the_best_mean_at_one_validation_wins_with_the_last_repeats_weights(tmp_path, seed):
    def loss(*key):
        return noise(seed, *key)

    def seconds(config):
        return 1 + noise(seed, config, len(sweep.history.epochs))

    entries = {"repeat": FOLDS, "samples": 5, "epochs": 4, "finalists": [None, 2][seed % 2]}
    sweep = Sweep(tmp_path, loss, 1 + seed % 5, seconds, **entries)
    history = sweep.run()
    by_first = sorted(range(5), key=lambda c: min(loss(c, 0, epoch) for epoch in range(1, 5)))
    configs = by_first[: entries["finalists"]]
    mean, config, epoch = min(
        (statistics.mean(loss(config, fold, epoch) for fold in range(3)), config, epoch)
        for config in configs
        for epoch in range(1, 5)
    )
    best = history.trials[history.best.trial]
    assert (best.config, best.repeat, history.best.number) == (config, 2, epoch)
    assert history.winner.value == pytest.approx(mean) and history.ranking()[0] is best
    assert len(history.epochs) == 4 * (5 + 2 * len(configs))
    assert sweep.on_disk() == {history.best.checkpoint, *(t.checkpoint for t in history.trials)}


def test_asha_promotes_by_the_mean_and_not_by_the_luckiest_fold(tmp_path):
    levels = [(0.0, 5.0, 5.0), (1.0, 1.0, 1.0), (2.0, 2.0, 2.0)]
    entries = {"scheduler": "asha", "repeat": FOLDS, "samples": 3, "epochs": 3}
    history = Sweep(tmp_path, lambda c, fold, epoch: levels[c][fold] - epoch / 9, **entries).run()
    assert [trial.num_epochs for trial in history.trials] == [1] * 3 + [3] * 3 + [1] * 3


def test_a_repeat_that_has_ended_early_counts_with_its_last_score(tmp_path):
    curves = [[3, 4, 0, 0], [9, 8, 2, 1]]
    entries = {"repeat": {"seed": [0, 1]}, "epochs": 4, "early_stopping": {"patience": 1}}
    history = Sweep(tmp_path, lambda _, seed, epoch: curves[seed][epoch - 1], **entries).run()
    assert history.winner.values == (4, 1) and history.trials[0].status == "stopped"


def test_a_config_with_a_failed_repeat_cannot_win_until_a_resume_mends_it(tmp_path):
    def loss(config, fold, epoch):
        if (config, fold) == (0, 1) and not sweep.history.trials[1].cause:
            raise OSError
        return config + 1 / epoch

    sweep = Sweep(tmp_path, loss, scheduler="asha", repeat=FOLDS, samples=3, epochs=3)
    history = sweep.run()
    assert history.config_of(history.winner).index == 1 and not history.trials[2].epochs
    history = sweep.run()
    assert history.is_over and history.winner.values == (1 / 3,) * 3


@pytest.mark.parametrize("seed", range(24))
def test_a_time_limit_ends_in_time_with_a_finished_winner_and_can_be_resumed(tmp_path, seed):
    draw = random.Random(seed)
    entries = {"scheduler": ["asha", "none"][seed % 2], "samples": 150, "epochs": 9}
    entries |= [{}, {"repeat": FOLDS}, {"repeat": FOLDS, "finalists": 2}][seed % 3]
    limit, slots = draw.uniform(800, 1000), draw.choice([1, 2, 4])

    def loss(config, fold, epoch):
        return noise(seed, config) + 1 / epoch + noise(seed, config, fold, epoch) / 9

    sweep = Sweep(tmp_path, loss, slots, lambda c: 9 + noise(c), time_limit=f"{limit}s", **entries)
    history = sweep.run()
    assert 0.5 * limit < sweep.now < limit and history.is_out_of_time and not history.is_over
    assert [t.status for t in history.config_of(history.winner).trials] == ["finished"] * len(
        history.repeats
    )
    assert certainty.lines(sweep.folder)[-1].startswith("time_limit has ended the sweep. --resume")
    before = trained(history)
    after = trained(sweep.run())
    assert set(before) < set(after) and len(set(after)) == len(after)


def test_a_limit_below_one_run_still_gets_further_each_time(tmp_path):
    sweep = Sweep(tmp_path, lambda *key: 1 / key[2], scheduler="asha", samples=3, time_limit="60s")
    assert 0 < len(sweep.run().epochs) < 10 and sweep.now < 60
    assert "before the winner had finished" in certainty.lines(sweep.folder)[-1]
    assert any(sweep.run().is_over for _ in range(6))


@pytest.mark.parametrize("count", [2, 3, 4, 5, 10, 31])
def test_the_paired_test_is_scipys(count):
    from scipy.stats import ttest_rel

    first, second = ([noise(count, side, n) + side / 3 for n in range(count)] for side in (0, 1))
    assert certainty.p_value(first, second) == pytest.approx(ttest_rel(first, second).pvalue)
    assert certainty.p_value(first, first) == 1


def test_the_result_names_the_configs_that_cannot_be_told_from_the_winner(tmp_path):
    """The last is only a little worse, but on every fold."""
    levels = [(1.0, 5.0, 9.0), (2.0, 4.0, 9.1), (1.5, 5.51, 9.5)]
    sweep = Sweep(tmp_path, lambda c, fold, _: levels[c][fold], repeat=FOLDS, samples=3, epochs=1)
    history = sweep.run()
    assert "5, from config 0 at epoch 1" in table.summary(sweep.folder.manifest, history)
    spread, rivals = certainty.lines(sweep.folder)
    assert "mean of 3 repeats, with a standard deviation of 4, from 1 to 9" in spread
    assert rivals.startswith("Config 1 cannot be told")
    assert table.config_rows(sweep.folder)[1][0] == [0, "finished", 3, 5, 4, 1]


def test_two_repeats_are_called_too_few_if_they_leave_rivals(tmp_path):
    levels, repeat = [(0.1, 0.1), (5.0, 9.0)], {"fold": [0, 1]}
    sweep = Sweep(tmp_path, lambda c, fold, _: levels[c][fold], repeat=repeat, samples=2, epochs=1)
    sweep.run()
    *_, rivals, advice = certainty.lines(sweep.folder)
    assert rivals.startswith("Config 1 cannot be told") and advice.startswith("Two repeats are too")


def test_repeats_that_tie_are_taken_for_copies_only_if_their_losses_tie_too(tmp_path):
    sweep = Sweep(tmp_path, lambda *_: 1.0, repeat=FOLDS, samples=1, epochs=1)
    history = sweep.run()
    assert "the very same score" in certainty.lines(sweep.folder)[-1]
    history.epochs[0].metrics["train_loss"] = 0.5
    assert "the very same score" not in certainty.lines(sweep.folder)[-1]


def test_on_a_tie_the_first_row_is_the_winners_and_one_run_is_called_so(tmp_path, monkeypatch):
    monkeypatch.setattr("distrain.sweeps.report.page.render", lambda folder: "")
    sweep = Sweep(tmp_path, lambda *_: 1.0, 2, lambda config: 2 - config, samples=2, epochs=1)
    assert sweep.run().best.trial == 1
    outputs.write_report(sweep.folder)
    assert [row["trial"] for row in csv.DictReader((tmp_path / "trials.csv").open())] == ["1", "0"]
    assert "of one run" in certainty.lines(sweep.folder)[0]


def test_a_stopped_config_is_compared_with_the_winner_as_far_as_it_has_trained(tmp_path):
    levels = [(1.0, 5.0, 9.0), (2.0, 4.0, 9.1), (2.0, 6.01, 10.0)]
    entries = {"scheduler": "asha", "repeat": FOLDS, "samples": 3, "epochs": 3}
    history = Sweep(tmp_path, lambda c, fold, epoch: levels[c][fold] - 99 * epoch, **entries).run()
    assert [config.index for config in certainty.rivals_of(history)] == [1]


def test_under_a_time_limit_a_resume_begins_with_the_winner(tmp_path):
    sweep = Sweep(tmp_path, lambda c, _, epoch: 1 / epoch - c, 3, samples=3, time_limit="140s")
    sweep.run(killed_after=3)
    sweep.slots = 1
    assert [trial.status for trial in sweep.run().trials] == ["unfinished"] * 2 + ["finished"]


def test_the_best_member_that_has_not_failed_finishes_when_time_runs_short(tmp_path):
    sweep = Sweep(tmp_path, lambda c, *_: c, 3, scheduler="pbt", samples=3, time_limit="120s")
    history = sweep.run(killed_after=3)
    sweep.folder.record("error", trial=0, cause="OSError", details="")
    dispatcher = Dispatcher(sweep.spec, sweep.folder, Deadline(history, 120, 0, clock=lambda: 0))
    assert dispatcher.must_wind_down()
    dispatcher.end_search(winds_down=True)
    assert (dispatcher.next().index, dispatcher.next()) == (1, None)
