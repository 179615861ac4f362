"""PBT over sharded trials, in tune.run and in a sweep file."""

import os
import shutil
import tempfile
import zlib

import pytest
import safetensors.torch

from distrain import TorchTrainer, checkpoint
from distrain.checkpoint import folder
from tests.parts import PARTS, assert_same
from tests.sharding.parts import SHARDED, Block, assert_weights, needs_fsdp, plain_run

pytestmark = needs_fsdp


def own_shards(operator):
    states = operator.optimizer.state.values()
    moments = [value for state in states for name, value in state.items() if name != "step"]
    rows = [tensor.detach().to_local() for tensor in (*operator.model.parameters(), *moments)]
    return zlib.crc32(b"".join(own.numpy().tobytes() for own in rows))


def observed_step(trainer, info):
    before = trainer.apply_all_operators(
        lambda operator: (own_shards(operator), operator.optimizer.param_groups[0]["lr"])
    )
    result = trainer.train() | trainer.validate()
    after, pids = trainer.apply_all_operators(own_shards), trainer.apply_all_workers(os.getpid)
    return result | {"before": before, "after": after, "pids": pids}


@pytest.mark.slow
def test_a_recipient_has_the_donors_shards_and_the_reported_rate(cluster, tmp_path):
    from ray import tune  # not at the top, since each worker imports this module

    from distrain.tuning import PBT, Schedule
    from tests.tuning.toy import Collect

    collected = Collect()
    analysis = tune.run(
        TorchTrainer.as_trainable(observed_step, **PARTS | SHARDED, block_classes=[Block]),
        config={"lr": tune.grid_search([1e-4, 0.02])},
        scheduler=PBT({"lr": tune.loguniform(1e-4, 0.05)}, seed=0),
        metric="val_loss",
        mode="min",
        stop={"training_iteration": 4},
        reuse_actors=True,
        checkpoint_at_end=True,
        callbacks=[collected],
        storage_path=str(tmp_path),
        verbose=0,
    )
    results = collected.results
    assert len({(result["trial_id"], *result["pids"]) for result in results}) == 2
    assert sum(result["copied_from"] is not None for result in results) == 3
    for iteration in range(1, 4):
        before = [r for r in results if r["training_iteration"] == iteration]
        donor = min(before, key=lambda result: result["val_loss"])
        assert len(set(donor["after"])) == 2
        for result in (r for r in results if r["training_iteration"] == iteration + 1):
            rate = result["config"]["lr"]
            assert result["before"] == [(shards, rate) for shards in donor["after"]]
            assert result["lr"] == rate
    path = f"{analysis.trials[0].checkpoint.path}/checkpoint.pt"
    assert folder.is_folder(path) and len(Schedule.of(path).stages) > 1


def leave_the_temporary_folder(operator):
    """As on another node: it neither sees nor writes to what the trial's own process has there."""
    from distrain.checkpoint import shard_file

    def unless_temporary(function, location_of):
        def guarded(*args):
            if "/private/" in location_of(*args):
                raise FileNotFoundError(location_of(*args))
            return function(*args)

        return guarded

    if operator.world_rank:
        folder.sees = lambda location: "/private/" not in location
        folder.write_file = unless_temporary(folder.write_file, lambda save, *_: save.location)
        shard_file.read_range = unless_temporary(shard_file.read_range, lambda path, *_: path)


@pytest.mark.slow
def test_a_trial_keeps_its_checkpoints_when_a_worker_moves_to_another_node(
    cluster, tmp_path, monkeypatch
):
    from tests.tuning.versions import trial_by_hand

    (tmp_path / "private").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "private"))
    trial = trial_by_hand(TorchTrainer.as_trainable(**PARTS | SHARDED, block_classes=[Block]), {})
    try:
        trial.train()
        sharded = trial.save().checkpoint
        assert folder.is_folder(f"{sharded.path}/checkpoint.pt")
        trial.trainer.apply_all_operators(leave_the_temporary_folder)
        trial.train()
        with pytest.warns(UserWarning, match="do not share"):
            gathered = trial.save().checkpoint
        for saved, epochs in ((sharded, 1), (gathered, 2)):
            trial.restore(saved.path)
            trial.train()
            assert_weights(trial.trainer, plain_run(epochs + 1)[0])
    finally:
        trial.stop()
        shutil.rmtree(trial.logdir, ignore_errors=True)


SWEEP = """
creators: sharded_parts.py
trainer: {strategy: fsdp, num_workers: 2, use_gpu: false, block_classes: [Block], ema_decay: 0.5}
epochs: 3
seed: 0
"""
CREATORS = """
from torch.nn import CrossEntropyLoss as loss_creator
from tests.parts import data_creator
from tests.sharding.parts import Net as model_creator, adamw as optimizer_creator
"""


@pytest.mark.slow
@pytest.mark.parametrize("name", ["tune", "train"])
def test_a_sweep_file(cluster, tmp_path, capsys, name):
    from distrain import cli

    search = "space: {lr: {sample_fn: uniform, low: 0.001, high: 0.05}}\nsamples: 2\nscheduler: pbt"
    (tmp_path / "sharded_parts.py").write_text(CREATORS)
    (tmp_path / "sweep.yaml").write_text(SWEEP + search * (name == "tune"))
    out = tmp_path / "out"
    assert cli.main([name, str(tmp_path / "sweep.yaml"), "--out", str(out)]) == 0
    assert folder.is_folder(str(out / "best/checkpoint.pt"))
    averages = checkpoint.read(out / "best/checkpoint.pt")["ema"][0]
    exported = safetensors.torch.load_file(out / "best/model.safetensors")
    assert_same(exported, {key: stored.read() for key, stored in averages.items()})
    assert cli.main(["eval", str(out)]) == 0
    assert 'num_samples": 101' in capsys.readouterr().out


@pytest.mark.slow
def test_in_ray_train(cluster, tmp_path, make_trainer):
    import ray.train.torch

    from tests.runtime.test_spmd import DiesOnce

    result = ray.train.torch.TorchTrainer(
        TorchTrainer.as_train_loop(**PARTS | SHARDED, training_operator_cls=DiesOnce),
        train_loop_config={"epochs": 3, "mark": str(tmp_path / "died")},
        scaling_config=ray.train.ScalingConfig(num_workers=2),
        run_config=ray.train.RunConfig(
            storage_path=str(tmp_path), failure_config=ray.train.FailureConfig(1)
        ),
    ).fit()
    path = f"{result.checkpoint.path}/checkpoint.pt"
    assert folder.is_folder(path) and (tmp_path / "died").exists()
    trainer = make_trainer(**SHARDED | {"num_workers": 1})
    trainer.load(path)
    assert_weights(trainer, plain_run(3)[0])
