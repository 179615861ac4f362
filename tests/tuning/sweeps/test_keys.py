"""steps, searcher, for_each, columns and loggers, and extending a finished sweep."""

import csv
import json
import shutil
from unittest.mock import Mock

import pytest
import safetensors.torch
import torch
from ray.tune.search import Searcher
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from distrain import ArgumentError, TorchTrainer
from distrain.sweeps.run import for_each
from distrain.sweeps.run.commands import Plan
from distrain.sweeps.spec import file as spec
from distrain.sweeps.spec import schedulers, searchers
from distrain.sweeps.spec.length import Length
from distrain.sweeps.store.history import SweepHistory
from distrain.tuning import sweep
from tests import parts
from tests.parts import PARTS, PlainLoop
from tests.scripts import ROOT
from tests.tuning.sweeps.conftest import HEAD, history_of
from tests.tuning.versions import needs_pb2

pytestmark = pytest.mark.usefixtures("no_plots")

LOGGING = """
import torch
from distrain import TrainingOperator
from my_parts import *

class Logging(TrainingOperator):
    def train_batch(self, batch, batch_info):
        with open("steps.log", "a") as file:
            print(self.config["TRAIN"]["LR"], self.global_step, file=file)
        self.log_scalar("twice", 2 * self.global_step)
        self.log_image("picture", torch.zeros(2, 2))
        return super().train_batch(batch, batch_info)

training_operator_cls = Logging
"""
SCHEDULED = """
from torch.optim.lr_scheduler import *
from my_parts import *
trainer_keywords = {"scheduler_step_freq": "batch"}
def scheduler_creator(optimizer, config):
    return %s
"""
WARMED_UP = (
    "SequentialLR(optimizer, [LinearLR(optimizer, total_iters=3), "
    "CosineAnnealingLR(optimizer, {})], [3])"
)
FROZEN = """
from my_parts import *
def model_creator(config):
    model = parts.model_creator(config)
    model[0].requires_grad_(False)
    return model
"""
PRETRAINED = """
from transformers import GPT2Config, GPT2LMHeadModel
import torch

def model_creator(config):
    sizes = GPT2Config(vocab_size=9, n_positions=6, n_embd=8, n_layer=1, n_head=1)
    model = GPT2LMHeadModel(sizes)
    model.transformer.wpe.requires_grad_(False)
    return model

def data_creator(config):
    rows = [{"input_ids": row, "labels": row} for row in torch.arange(48).view(8, 6) % 9]
    return (torch.utils.data.DataLoader(rows, 4),) * 2

optimizer_creator = torch.optim.AdamW
"""


def head_of(write_sweep, code):
    write_sweep(code, "more.py", head="")
    return HEAD.replace("my_parts", "more")


def scalars(folder, name):
    return {e.step: e.value for e in EventAccumulator(str(folder)).Reload().Scalars(name)}


def plain_loss(lr, num_steps):
    plain = PlainLoop({"lr": lr})
    plain.train((list(parts.data_creator({"size": 60})[0]) * num_steps)[:num_steps])
    inputs, target = parts.dataset(60, seed=1).tensors
    loss = torch.nn.functional.cross_entropy(plain.model(inputs), target)
    return pytest.approx(loss.item(), abs=1e-5)


def test_optuna_under_asha_counts_steps_and_is_extended_with_nothing_repeated(
    cluster, write_sweep, tmp_path, command
):
    file = write_sweep(
        "space:\n  TRAIN.LR: loguniform(1e-4, 1e-1)\nsearcher: optuna\ncolumns: [train_loss]\n"
        "scheduler: {name: asha, grace_period: 1, reduction_factor: 2}\n"
        f"samples: 4\nsteps: 7\nvalidate_every: 3\nseed: {parts.SEED}",
        head=head_of(write_sweep, LOGGING),
    )
    out, arguments = tmp_path / "out", ["--out", tmp_path / "out", "--max-concurrent", 1]
    assert " step 7/7: val_loss" in command("tune", file, *arguments)
    before = [trial.status for trial in history_of(out).trials]
    assert set(before) == {"finished", "stopped"}

    more = ["--resume", "--samples", 6, "--set", "steps=10"]
    assert "train_loss" in command("tune", file, *arguments, *more)
    trials = history_of(out).trials
    assert len({trial.values["TRAIN.LR"] for trial in trials}) == len(trials) == 6
    assert [trial.num_epochs > 3 for trial in trials[:4]] == [s == "finished" for s in before]
    assert max(trial.num_epochs for trial in trials) == 5
    trained = (file.parent / "steps.log").read_text().splitlines()
    assert len(trained) == len(set(trained)) == sum(t.epochs[-1].time for t in trials)
    for trial in trials:
        steps, lr = [3, 6, 7, 9, 10][: trial.num_epochs], trial.values["TRAIN.LR"]
        assert [epoch.metrics["global_step"] for epoch in trial.epochs] == steps
        assert trial.epochs[-1].value == plain_loss(lr, steps[-1])
        board = out / f"tensorboard/trial-{trial.index}"
        assert list(scalars(board, "val_loss")) == steps
        assert sorted(scalars(board / "steps", "twice").values()) == list(
            range(0, 2 * steps[-1], 2)
        )
    assert EventAccumulator(str(board / "steps")).Reload().Tags()["images"] == ["picture"]
    assert "6 trials of 10 steps" in (out / "report.html").read_text()
    assert "`samples` can only grow" in command("tune", file, *arguments, "--resume", status=2)


def test_a_resumed_optuna_knows_the_earlier_results(write_sweep):
    file = write_sweep("space: {x: {low: 0, high: 1}}\nsearcher: {name: optuna}\nseed: 0")
    proposals, history = (
        searchers.Proposals(spec.load(file, {})),
        SweepHistory("min", Length((1,)), 0),
    )
    history.add({"event": "trials", "values": [{"x": index / 40} for index in range(40)]})
    for trial in history.trials:
        facts = {
            "value": abs(trial.values["x"] - 0.8),
            "metrics": {},
            "checkpoint": "",
            "unread": [],
        }
        history.add({"event": "epoch", "trial": trial.index, "epoch": 1, **facts})
        proposals.conclude(history.configs[trial.index], trial.values)
    assert all(abs(proposals.suggest(index)["x"] - 0.8) < 0.15 for index in range(40, 43))


@pytest.mark.slow
def test_any_searcher_from_python_hears_each_result_and_may_run_out(cluster, tmp_path):
    class Listed(Searcher):
        def __init__(self):
            super().__init__()
            self.rates, self.heard = [0.01, 0.1], []

        def suggest(self, trial_id):
            if len(self.rates) + len(self.heard) < 2:
                return None
            return {"lr": self.rates.pop(0)} if self.rates else Searcher.FINISHED

        def on_trial_complete(self, trial_id, result=None, error=False):
            self.heard.append(result["val_loss"])

    searcher, space = Listed(), {"lr": "loguniform(1e-3, 1)"}
    best = sweep(creators=PARTS, space=space, searcher=searcher, samples=5, epochs=2, out=tmp_path)
    assert searcher.heard == [trial.best.value for trial in history_of(tmp_path).trials]
    assert best.config["lr"] == 0.1 and best.value == min(searcher.heard)


@pytest.mark.slow
def test_a_released_population_is_extended_by_epochs_and_members(cluster, tmp_path, command):
    project = shutil.copytree(ROOT / "tests/fixtures/sweep-1", tmp_path / "project")
    arguments = ["--out", project / "run", "--resume", "--max-concurrent", 1]
    command("tune", project / "sweep.yaml", *arguments, "--samples", 4, "--set", "epochs=5")
    history = history_of(project / "run")
    assert [[e.number for e in trial.epochs] for trial in history.trials] == [[1, 2, 3, 4, 5]] * 4
    assert "4 finished" in command("report", project / "run")


def test_a_sweep_of_format_2_reports_and_its_restart_is_replayed(tmp_path, command):
    """Two trials under "auto", which have restarted at step 8 and were extended to 26 steps."""
    project = shutil.copytree(ROOT / "tests/fixtures/sweep-2", tmp_path / "project")
    assert "fresh weights" in command("report", project / "run")
    assert "extended from 24" in (project / "run/report.html").read_text()
    best, out = history_of(project / "run").best, tmp_path / "replayed"
    assert json.loads(command("eval", project / "run"))["val_loss"] == pytest.approx(best.value)
    command("train", project / "sweep.yaml", "--schedule", project / "schedule.json", "--out", out)
    replayed = [epoch.metrics["val_loss"] for epoch in history_of(out).epochs]
    assert replayed == pytest.approx([e.metrics["val_loss"] for e in best.lineage()], abs=1e-6)
    assert torch.load(out / "last.pt")["fit"]["run_id"]


@pytest.mark.slow
def test_a_sweep_of_format_2_is_extended(cluster, tmp_path, command):
    project = shutil.copytree(ROOT / "tests/fixtures/sweep-2", tmp_path / "project")
    arguments = ["--out", project / "run", "--resume", "--max-concurrent", 1]
    command("tune", project / "sweep.yaml", *arguments, "--set", "steps=30")
    for trial in history_of(project / "run").trials:
        assert [epoch.metrics["global_step"] for epoch in trial.epochs] == list(range(2, 31, 2))


def test_train_is_a_fit_that_keeps_logs_and_that_python_can_go_on_with(
    write_sweep, tmp_path, command
):
    file = write_sweep(
        f"steps: 7\nvalidate_every: 4\nseed: {parts.SEED}", head=head_of(write_sweep, LOGGING)
    )
    out = tmp_path / "out"
    assert "at step 7" in command("train", file, "--out", out)
    assert (out / "scalars.jsonl").read_text().count('"twice"') == 7
    assert "counts steps" in command(
        "train", file, "--out", out, "--resume", "--set", "epochs=9", status=2
    )
    command("train", file, "--out", out, "--resume", "--set", "steps=9")
    losses = {epoch.time: epoch.value for epoch in history_of(out).epochs}
    assert losses == {step: plain_loss(0.01, step) for step in (4, 7, 8, 9)}
    assert len((file.parent / "steps.log").read_text().splitlines()) == 9
    with spec.load(file, {}).keywords() as (keywords, _), TorchTrainer(**keywords) as trainer:
        rows = trainer.fit(max_steps=12, validate_every=4, run_dir=out)
    assert [row["global_step"] for row in rows] == [4, 7, 8, 9, 12]


def test_train_leaves_a_fit_of_the_users_alone(write_sweep, tmp_path, command):
    (tmp_path / "last.pt").write_text("mine")
    assert "in the way" in command(
        "train", write_sweep(), "--out", tmp_path, "--overwrite", status=2
    )


@pytest.mark.parametrize(
    ("scheduler", "message", "status"),
    [
        ("CosineAnnealingLR(optimizer, 10)", "CosineAnnealingLR has T_max 10", 2),
        ("CosineAnnealingLR(optimizer, 12)", "CosineAnnealingLR has T_max 12", 2),
        ("LambdaLR(optimizer, lambda n: max(0, 1 - n / 10))", "fallen from 0.01 to 0", 2),
        ("PolynomialLR(optimizer, 10)", "fallen from 0.01 to 0", 2),
        ("OneCycleLR(optimizer, 0.1, 10)", "OneCycleLR has total_steps 10", 2),
        (WARMED_UP.format(7), "SequentialLR has T_max 7", 2),
        (WARMED_UP.format(12), None, 0),
        ("CosineAnnealingLR(optimizer, 15)", None, 0),
        ("ExponentialLR(optimizer, 0.3)", None, 0),
        ("LinearLR(optimizer, total_iters=10)", None, 0),
    ],
)
def test_an_extension_past_the_end_of_the_schedule_is_refused(
    write_sweep, tmp_path, command, scheduler, message, status
):
    file = write_sweep("epochs: 2", head=head_of(write_sweep, SCHEDULED % scheduler))
    command("train", file, "--out", tmp_path / "out")
    more = ["--resume", "--set", "epochs=3"]
    output = command("train", file, "--out", tmp_path / "out", *more, status=status)
    assert message in output if message else "warning" not in output
    assert len(history_of(tmp_path / "out").epochs) == (2 if status else 3)


def test_for_each_makes_a_folder_for_each_combination_and_one_summary(
    write_sweep, tmp_path, command
):
    write_sweep("TRAIN: {LR: 0.1}", "quick.yaml", head="")
    file = write_sweep(
        f"for_each:\n  config: [quick.yaml, {{}}]\n  steps: [2, 6]\nseed: {parts.SEED}\nepochs: 9"
    )
    out = tmp_path / "out"
    assert "The best of each sweep" in command("train", file, "--out", out)
    rows = list(csv.DictReader((out / "summary.csv").open()))
    expected = [plain_loss(lr, steps) for lr in (0.1, 0.01) for steps in (2, 6)]
    assert [float(row["val_loss"]) for row in rows] == expected
    assert rows[0]["sweep"] == "config=quick.yaml,steps=2"
    assert all((out / row["sweep"] / "best/config.json").exists() for row in rows)
    (out / "report.html").unlink()
    command("report", out)
    assert (out / "report.html").read_text().count('/report.html">') == 4
    assert "for_each" in command("train", write_sweep(name="plain.yaml"), "--out", out, status=2)


def test_for_each_gives_any_value_a_folder_of_its_own_and_yields_to_set(write_sweep):
    file = write_sweep(
        f"for_each:\n  data: ['../a', './a', '{'é' * 300}', '']\n  TRAIN: {{LR: [1, 2]}}"
    )
    labels = [part.label for part in for_each.load(file, {}, [("TRAIN.LR", 3)])]
    assert len(set(labels)) == 4 and all("/" not in s and len(s.encode()) < 120 for s in labels)


@pytest.mark.slow
def test_each_sweep_of_a_for_each_has_its_best_and_its_runs_in_mlflow(
    cluster, write_sweep, tmp_path
):
    from mlflow import MlflowClient

    uri = f"sqlite:///{tmp_path}/mlflow.db"
    file = write_sweep(
        "space: {TRAIN.LR: [0.01, 0.1]}\nfor_each: {width: [4, 8]}\nepochs: 2\n"
        f"loggers: {{name: mlflow, experiment: mine, tracking_uri: '{uri}'}}",
        head=head_of(write_sweep, LOGGING),
    )
    results = sweep(file, out=tmp_path / "out", max_concurrent=1)
    assert {name: best.config["width"] for name, best in results.items()} == {
        "width=4": 4,
        "width=8": 8,
    }
    client = MlflowClient(uri)
    found = client.search_runs([client.get_experiment_by_name("mine").experiment_id])
    runs = {run.info.run_name: run for run in found}
    assert len(found) == len(runs) == 4 and {run.info.status for run in found} == {"FINISHED"}
    run, (_, trial) = runs["sweep width=8 trial 1"], history_of(tmp_path / "out/width=8").trials
    assert (run.data.params["TRAIN.LR"], run.data.params["width"]) == ("0.1", "8")
    losses = {m.step: m.value for m in client.get_metric_history(run.info.run_id, "val_loss")}
    assert losses == {5 * epoch.number: epoch.value for epoch in trial.epochs}
    assert len(client.get_metric_history(run.info.run_id, "twice")) == 10
    assert uri not in (tmp_path / "out/width=8/sweep.json").read_text()


@pytest.mark.parametrize("keywords", ["ema_decay: 0.9", "ema_decay: 0.9, save_frozen: false"])
def test_the_best_weights_are_those_that_were_scored(write_sweep, tmp_path, command, keywords):
    file = write_sweep(f"epochs: 2\ntrainer: {{{keywords}}}", head=head_of(write_sweep, FROZEN))
    command("train", file, "--out", tmp_path / "out")
    command("train", file, "--out", tmp_path / "out", "--resume", "--set", "epochs=3")
    assert any(torch.load(tmp_path / "out/best.pt").get("frozen", ())) == ("frozen" in keywords)
    model, best = parts.model_creator({}), tmp_path / "out/best"
    model.load_state_dict(safetensors.torch.load_file(best / "model.safetensors"))
    inputs, target = parts.dataset(60, seed=1).tensors
    loss = torch.nn.functional.cross_entropy(model(inputs), target).item()
    assert loss == pytest.approx(history_of(tmp_path / "out").best.value, abs=1e-6)
    assert json.loads(command("eval", tmp_path / "out"))["val_loss"] == pytest.approx(
        loss, abs=1e-6
    )
    assert not (best / "pretrained").exists()


@pytest.mark.slow
def test_from_pretrained_loads_what_a_sweep_has_scored(cluster, write_sweep, tmp_path, command):
    from transformers import AutoModelForCausalLM

    write_sweep(PRETRAINED, "more.py", head="")
    keywords = "trainer: {ema_decay: 0.5, save_frozen: false}"
    file = write_sweep(
        f"space: {{lr: [1e-3, 1e-2]}}\nepochs: 2\n{keywords}", head="creators: more.py\n"
    )
    best = sweep(file, out=tmp_path / "out", max_concurrent=1)
    model = AutoModelForCausalLM.from_pretrained(best.folder / "best/pretrained").eval()
    tokens = torch.arange(48).view(8, 6) % 9
    assert model(tokens, labels=tokens).loss.item() == pytest.approx(best.value, abs=1e-5)
    assert not (best.folder / "best/model.safetensors").exists()
    shutil.rmtree(best.folder / "best/pretrained")
    assert "best/pretrained is not written" in command("report", best.folder)
    sweep(file, out=best.folder, resume=True)
    assert (best.folder / "best/pretrained/config.json").exists()


@pytest.mark.parametrize(
    ("entry", "attribute", "value"),
    [
        ("{name: median, min_time_slice: 2, hard_stop: false}", "_min_time_slice", 2),
        ("{name: hyperband, time_attr: global_step, max_t: 50}", "_time_attr", "global_step"),
        ("{name: pbt, log_config: false, perturbation_interval: Auto}", "_log_config", False),
        pytest.param(
            "{name: pb2, hyperparam_bounds: {x: [2, 3]}}",
            "_hyperparam_bounds",
            {"x": [2, 3]},
            marks=needs_pb2,
        ),
    ],
)
def test_options_reach_rays_schedulers(write_sweep, entry, attribute, value):
    file = write_sweep(f"scheduler: {entry}\nspace: {{x: {{low: 0, high: 1}}}}\nsamples: 2")
    assert getattr(schedulers.build(spec.load(file, {})), attribute) == value


def test_whole_numbers_may_be_written_as_floats(write_sweep):
    loaded = spec.load(write_sweep("steps: 1e4\nvalidate_every: 250.0\nseed: 7.0"), {})
    assert repr((loaded.steps, loaded.validate_every, loaded.seed)) == "(10000, 250, 7)"


def test_set_must_say_which_if_the_config_has_a_key_of_the_file(write_sweep):
    file = write_sweep("  steps: 5\nepochs: 3")
    with pytest.raises(ArgumentError, match=r"Write config\.steps or file\.steps"):
        spec.load(file, {}, [("steps", 6)])
    loaded = spec.load(file, {}, [("config.steps", 6)])
    assert (loaded.config["steps"], loaded.epochs) == (6, 3)
    assert spec.load(file, {}, [("file.steps", 6)]).length == Length((6,), 1)
    with pytest.raises(ArgumentError, match="Give only one"):
        spec.load(file, {"steps": 1, "epochs": 1})


def test_for_each_keeps_its_seed_and_goes_on_with_an_overwrite_that_was_interrupted(
    write_sweep, tmp_path, command
):
    def run(widths, *flags, status=0):
        file = write_sweep(f"for_each: {{width: {widths}}}\nepochs: 1")
        return command("train", file, "--out", out, *flags, status=status)

    def seeds():
        return {json.loads(path.read_text())["seed"] for path in out.glob("*/sweep.json")}

    out = tmp_path / "out"
    run([8])
    run([4, 8], "--resume")
    assert len(seeds()) == 1
    assert "--resume" in run([16], status=2)

    plan = Plan(
        for_each.load(write_sweep("for_each: {width: [4, 8]}"), {}), "train", out, False, True
    )
    summary = (out / "summary.csv").read_bytes()
    with pytest.raises(KeyboardInterrupt):
        plan.run(Mock(side_effect=KeyboardInterrupt), print)
    assert (out / "summary.csv").read_bytes() == summary
    before = seeds()
    run([4, 8], "--resume")
    assert len(seeds()) == 1 and seeds() != before


def test_set_steps_sets_the_files_length(write_sweep):
    by_epochs, by_steps = write_sweep("epochs: 3"), write_sweep("steps: 7", "steps.yaml")
    assert spec.load(by_epochs, {}, [("steps", 500)]).steps == 500
    assert spec.load(by_epochs, {}, [("config.steps", 500)]).length == Length((3,))
    assert spec.load(by_epochs, {}, [("file.steps", 500)]).steps == 500
    assert spec.load(by_steps, {}, [("steps", 500)]).steps == 500
