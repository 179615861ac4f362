import hashlib
import os
import threading
import time
from types import SimpleNamespace

import pytest
import torch
from ray import tune
from ray.tune.experimental.output import _infer_user_metrics
from ray.tune.schedulers import ASHAScheduler, PopulationBasedTraining
from torch.utils.data import DataLoader

from creators import fashion_mnist
from distrain import BATCH_SIZE, ArgumentError, ResourceError, TorchTrainer, TrainingOperator
from tests import parts
from tests.parts import PARTS, PlainLoop, assert_same, assert_trained_like, learned, mean_loss
from tests.tuning.toy import Collect
from tests.tuning.versions import trial_by_hand


def digest(operator):
    """Of the weights and the optimizer's moments."""
    moments = [t for state in operator.optimizer.state.values() for t in state.values()]
    tensors = [*operator.model.state_dict().values(), *moments]
    return hashlib.sha1(b"".join(t.numpy().tobytes() for t in tensors)).hexdigest()


def observed_step(trainer, info):
    def look(operator):
        return digest(operator), operator.optimizer.param_groups[0]["lr"], operator.model[3].p

    before = trainer.apply_all_operators(look)
    result = trainer.train() | trainer.validate()
    after, pids = trainer.apply_all_operators(digest), trainer.apply_all_workers(os.getpid)
    return result | {"before": before, "after": after, "pids": pids}


@pytest.mark.slow
@pytest.mark.parametrize(("reuse_actors", "num_workers"), [(False, 2), (True, 1)])
def test_an_exploited_trial_has_the_donors_weights_and_the_reported_settings(
    cluster, fashion_dir, tmp_path, reuse_actors, num_workers
):
    """Under Ray's own PBT. test_pbt.py has exploits that reuse the actors of two workers."""
    trainable = TorchTrainer.as_trainable(
        override_tune_step=observed_step,
        model_creator=fashion_mnist.model_creator,
        data_creator=fashion_mnist.data_creator,
        optimizer_creator=fashion_mnist.optimizer_creator,
        loss_creator=fashion_mnist.loss_creator,
        config={"data_dir": fashion_dir, "num_images": 2000, "width": 64},
        num_workers=num_workers,
    )
    scheduler = PopulationBasedTraining(
        time_attr="training_iteration",
        perturbation_interval=2,
        hyperparam_mutations={"lr": tune.uniform(0, 1), "dropout": tune.uniform(0, 1)},
        resample_probability=0,
        synch=True,
    )
    collected = Collect()
    tune.run(
        trainable,
        config={"lr": tune.grid_search([3e-3, 1e-6]), "dropout": 0.1},
        scheduler=scheduler,
        metric="val_accuracy",
        mode="max",
        stop={"training_iteration": 3},
        reuse_actors=reuse_actors,
        callbacks=[collected],
        storage_path=str(tmp_path),
        verbose=0,
    )
    good, bad = sorted({result["trial_id"] for result in collected.results})
    by_key = {(r["trial_id"], r["training_iteration"]): r for r in collected.results}
    donor, recipient = by_key[good, 2], by_key[bad, 3]
    lr, dropout = recipient["config"]["lr"], recipient["config"]["dropout"]
    assert lr in (3e-3 * 0.8, 3e-3 * 1.2) and dropout in (0.1 * 0.8, 0.1 * 1.2)
    assert recipient["before"] == [(donor["after"][0], lr, dropout)] * num_workers
    assert (recipient["lr"], recipient["epoch"]) == (lr, 3)
    assert recipient["val_accuracy"] > 0.6 > 0.3 > by_key[bad, 2]["val_accuracy"]
    assert by_key[good, 3]["before"] == [(donor["after"][0], 3e-3, 0.1)] * num_workers
    assert recipient["pids"][0] == recipient["pid"] not in recipient["pids"][1:]


def test_a_reused_actor_starts_each_new_trial_afresh_in_the_scripts_folder(
    cluster, tmp_path, monkeypatch
):
    torch.save(parts.dataset(101).tensors, tmp_path / "data.pt")
    monkeypatch.chdir(tmp_path)
    big = torch.zeros(30_000_000)  # more than Tune takes in a class

    def from_file(config):
        assert len(big) and config[BATCH_SIZE] in (6, 12)
        samples = list(zip(*torch.load("./data.pt"), strict=True))
        return DataLoader(samples, config[BATCH_SIZE]), DataLoader(samples, 50)

    collected = Collect()
    results = tune.Tuner(
        TorchTrainer.as_trainable(**PARTS | {"data_creator": from_file}, num_workers=2),
        param_space={"width": tune.grid_search([4, 16]), BATCH_SIZE: tune.grid_search([12, 24])},
        tune_config=tune.TuneConfig(
            scheduler=ASHAScheduler(max_t=2),
            metric="val_loss",
            mode="min",
            reuse_actors=True,
            max_concurrent_trials=1,
        ),
        run_config=tune.RunConfig(storage_path=str(tmp_path), callbacks=[collected], verbose=0),
    ).fit()
    assert not results.errors
    firsts = [result for result in collected.results if result["training_iteration"] == 1]
    assert len(firsts) == 4 and len({result["pid"] for result in firsts}) == 1
    for result in firsts:
        assert result["train_loss"] == pytest.approx(mean_loss(PlainLoop(result["config"]).train()))
        assert (result["num_samples"], result["val_num_samples"], result["val_batch_count"]) == (
            101,
            101,
            2,
        )


@pytest.fixture
def make_trial(cluster, tmp_path):
    """Builds a trainable by hand, so that a test can make the calls that Tune would."""
    trials = []

    def make(config, /, **keywords):
        trials.append(trial_by_hand(TorchTrainer.as_trainable(**PARTS | keywords), config))
        return trials[-1]

    yield make
    for trial in trials:
        trial.stop()
        os.rmdir(trial.logdir)


SCHEDULED = {
    "scheduler_creator": torch.optim.lr_scheduler.ExponentialLR,
    "scheduler_step_freq": "epoch",
    "config": {"gamma": 0.5, "activation": torch.tanh},
}


@pytest.mark.parametrize("is_reused", [False, True])
def test_a_recipient_follows_its_own_schedule_in_the_donors_shape(make_trial, tmp_path, is_reused):
    donor = make_trial({"lr": 0.1, "width": 8}, **SCHEDULED)
    donor.train(), donor.train()
    mutated = {"lr": 0.12, "width": 8, BATCH_SIZE: 20, "label_smoothing": 0.1}
    recipient = make_trial({"lr": 0.5, "width": 32} if is_reused else mutated, **SCHEDULED)
    if is_reused:
        recipient.train()
        assert recipient.reset(mutated)
    recipient.restore(donor.save(str(tmp_path)))
    assert_same(learned(recipient.trainer.state_dict()), learned(donor.trainer.state_dict()))
    result = recipient.train()
    assert (result["epoch"], result["lr"], result["batch_count"]) == (3, 0.03, 6)
    assert recipient.trainer.apply_all_operators(lambda o: o.criterion.label_smoothing) == [0.1]


class ReadsAlpha(TrainingOperator):
    def train_batch(self, batch, batch_info):
        return super().train_batch(batch, batch_info) | {"alpha": self.config["alpha"]}


@pytest.mark.parametrize("key", ["width", "never_read"])
def test_a_mutation_that_cannot_take_effect_fails_by_name(make_trial, tmp_path, key):
    config = {"width": 8, "never_read": 8, "alpha": 1}
    donor = make_trial(config, training_operator_cls=ReadsAlpha)
    recipient = make_trial(config | {key: 9, "alpha": 2}, training_operator_cls=ReadsAlpha)
    with pytest.raises(ArgumentError, match=f"change.? `{key}`[ ,][^`]"):
        recipient.restore(donor.save(str(tmp_path)))
        recipient.train()


def test_a_mutation_that_only_a_batch_reads_takes_effect(make_trial, tmp_path):
    donor, recipient = (make_trial({"alpha": a}, training_operator_cls=ReadsAlpha) for a in (1, 2))
    recipient.restore(donor.save(str(tmp_path)))
    assert recipient.train()["alpha"] == 2


def test_steps_per_iteration_runs_on_into_the_next_epoch(make_trial):
    trial, plain = make_trial({}, steps_per_iteration=6), PlainLoop()
    results = [trial.train() for _ in range(3)]
    losses = plain.train() + plain.train()
    assert [(r["epoch"], r["batch_count"]) for r in results] == [(1, 6), (2, 6), (2, 6)]
    assert results[1]["train_loss"] == pytest.approx(mean_loss(losses[6:12]))
    assert_trained_like(trial.trainer, plain.model)


def test_tunes_table_shows_the_scores_and_not_the_rate_again(make_trial):
    trial = SimpleNamespace(last_result=make_trial({"lr": 0.1}).train())
    assert _infer_user_metrics([trial]) == ["val_loss", "val_accuracy", "train_loss", "progress"]


def test_the_trainable_declares_a_bundle_for_each_worker(cluster):
    trainable = TorchTrainer.as_trainable(**PARTS, num_workers=3, num_cpus_per_worker=2)
    assert trainable.default_resource_request({}).bundles == [{"CPU": 2}] * 3
    on_gpus = PARTS | {"use_gpu": True, "num_workers": 2, "num_gpus_per_worker": 0.5}
    patient = TorchTrainer.as_trainable(**on_gpus, timeout_s=60)
    assert patient.default_resource_request({}).bundles == [{"CPU": 1, "GPU": 0.5}] * 2
    with pytest.raises(ResourceError, match=r"0\.5 GPU each.*0 GPU"):
        TorchTrainer.as_trainable(**on_gpus).default_resource_request({})


def test_too_few_bundles_from_with_resources_fail_the_trial(cluster, tmp_path):
    trainable = tune.with_resources(TorchTrainer.as_trainable(**PARTS, num_workers=2), {"cpu": 1})
    results = tune.Tuner(
        trainable, run_config=tune.RunConfig(storage_path=str(tmp_path), verbose=0)
    ).fit()
    assert "Leave out tune.with_resources" in str(results.errors[0])


LOCK = threading.Lock()


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"num_worker": 2}, "Did you mean `num_workers`"),
        ({"steps_per_iteration": 0}, "steps_per_iteration"),
        ({"override_tune_step": lambda trainer: {}}, r"override_tune_step\(trainer, info\)"),
        ({"override_tune_step": observed_step, "steps_per_iteration": 2}, "cannot go with"),
        ({"model_creator": lambda config: LOCK}, "model_creator cannot be sent.*`LOCK`"),
    ],
)
def test_a_bad_keyword_is_refused_before_any_trial(keywords, message):
    with pytest.raises(ArgumentError, match=message):
        TorchTrainer.as_trainable(**PARTS | keywords)


def test_a_module_that_the_creator_closes_over_is_reset_for_a_new_trial(make_trial):
    backbone = torch.nn.Linear(8, 8)
    trial = make_trial(
        {}, model_creator=lambda _: torch.nn.Sequential(backbone, torch.nn.Linear(8, 3))
    )
    losses = []
    for _ in range(3):
        losses.append(trial.train()["train_loss"])
        trial.trainer.reconfigure({"lr": 0.2})
        trial.train()
        trial.reset({})
    assert len(set(losses)) == 1


def test_a_trial_steps_a_plateau_scheduler(make_trial):
    trial = make_trial({}, scheduler_creator=torch.optim.lr_scheduler.ReduceLROnPlateau)
    losses = [trial.train()["val_loss"] for _ in range(2)]
    (state,) = trial.trainer.state_dict()["schedulers"]
    assert (state["last_epoch"], state["best"]) == (2, min(losses))


@pytest.mark.slow
def test_a_stall_in_the_trials_own_process_fails_the_trial_by_name(cluster, tmp_path):
    class Stalls(TrainingOperator):
        def train_batch(self, batch, batch_info):
            time.sleep(0 if self.world_rank else 600)
            return super().train_batch(batch, batch_info)

    trainable = TorchTrainer.as_trainable(
        **PARTS, training_operator_cls=Stalls, num_workers=2, timeout_s=10
    )
    results = tune.Tuner(
        trainable, run_config=tune.RunConfig(storage_path=str(tmp_path), verbose=0)
    ).fit()
    assert "Worker 0 has stalled" in str(results.errors[0])
