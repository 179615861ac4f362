"""An exception costs nothing, a dead worker's twin has its shard, and one copy needs fit."""

import os
import time

import pytest
import torch

from distrain import RunError, TrainingOperator, WorkerError, checkpoint
from distrain.checkpoint import folder
from distrain.distributed.communicator import PeerError
from distrain.parallel.fsdp.lockstep import Lockstep
from distrain.parallel.strategy import ShardStatus
from distrain.runtime.recovery import Action, plan_recovery, shard_holders
from distrain.session.recovery import WorkerStatus
from tests.parts import assert_same
from tests.runtime.test_recovery import die, doom, once
from tests.scripts import run_python
from tests.sharding.parts import (
    CONFIG,
    HSDP,
    SHARDED,
    assert_weights,
    learned,
    needs_fsdp,
    plain_run,
)
from tests.sharding.test_training import PAIR, Pair

pytestmark = needs_fsdp


def fail():
    raise ZeroDivisionError("by the user's code")


def lose_contact():
    raise PeerError("The last word has not come.")


class Unlucky(TrainingOperator):
    """A file named "<rank> <step> <moment> <fate>" in config["folder"] has that happen, once."""

    def setup(self, config):
        self.check("setup")
        last = self.models[-1].blocks[1]
        last.up.register_forward_hook(lambda m, *_: self.check("forward" if m.training else "eval"))
        last.up.register_full_backward_hook(lambda *_: self.check("backward"))
        agree = getattr(Lockstep.all_gather_number, "real", Lockstep.all_gather_number)

        def agree_and_check(lockstep, action, *args):
            numbers = agree(lockstep, action, *args)
            if action == "updates its weights":
                self.check("agreed")
            return numbers

        agree_and_check.real, Lockstep.all_gather_number = agree, agree_and_check

    def check(self, moment):
        for fate in (die, fail, lose_contact):
            name = f"{self.world_rank} {self.global_step} {moment} {fate.__name__}"
            once(self.config["folder"] / name, fate)


def unlucky(tmp_path, **config):
    (tmp_path / "fates").mkdir()
    return {
        "training_operator_cls": Unlucky,
        "config": CONFIG | {"folder": tmp_path / "fates"} | config,
    }


def test_after_an_exception_the_trainer_goes_on(make_trainer, tmp_path):
    trainer = make_trainer(**SHARDED | unlucky(tmp_path) | {"num_workers": 3}, ema_decay=0.7)
    doom(tmp_path / "fates", "1 0 forward fail", "2 2 backward fail", "0 2 eval fail")
    for rank, call in ((1, trainer.train), (2, trainer.train), (0, trainer.validate)):
        with pytest.raises(WorkerError, match=f"Worker {rank} raised ZeroDivisionError"):
            call()
    assert trainer.train()["num_samples"] == 25
    model, average = plain_run()
    assert_weights(trainer, model, ema=False)
    assert_weights(trainer, average)
    # A DTensor's own collective, in the group that has replaced the first.
    whole = trainer.apply_all_operators(lambda o: o.model.head.weight.detach().full_tensor())
    assert_same(whole, [model.head.weight] * 3, 1e-5)


@pytest.mark.filterwarnings("ignore:Worker")
@pytest.mark.parametrize("accumulate_batches", [pytest.param(1, marks=pytest.mark.slow), 2])
def test_with_two_copies_no_step_is_lost(make_trainer, tmp_path, accumulate_batches):
    trainer = make_trainer(
        **HSDP | unlucky(tmp_path, dropout=0.2, shuffle=True, gamma=0.9),
        scheduler_creator=torch.optim.lr_scheduler.ExponentialLR,
        scheduler_step_freq="batch",
        accumulate_batches=accumulate_batches,
        ema_decay=0.7,
    )
    start = trainer.state_dict()
    expected = [trainer.train()["train_loss"] for _ in range(2)], learned(trainer)
    trainer.load_state_dict(start)
    # At step 4, the only other holder of the dead worker's shard has not heard that all agree.
    fates = ["0 1 backward die", "3 4 agreed die", "1 4 agreed lose_contact"]
    doom(tmp_path / "fates", *fates, "2 0 setup die", "2 5 forward die")
    losses = [trainer.train()["train_loss"] for _ in range(2)]
    assert not os.listdir(tmp_path / "fates")
    assert_same(learned(trainer), expected[1])
    assert losses == pytest.approx(expected[0])


@pytest.mark.filterwarnings("ignore:Worker")
def test_one_copy_survives_a_worker_that_misses_the_word_to_update(make_trainer, tmp_path):
    trainer = make_trainer(**SHARDED | unlucky(tmp_path))
    doom(tmp_path / "fates", "1 0 agreed lose_contact", "0 3 agreed lose_contact")
    assert trainer.train()["num_samples"] == 49
    assert not os.listdir(tmp_path / "fates")
    assert_weights(trainer, plain_run()[0])


class UnluckyPair(Unlucky, Pair):
    pass


@pytest.mark.slow
def test_a_death_between_two_updates_goes_back_to_the_start_of_the_call(make_trainer, tmp_path):
    parts = HSDP | PAIR | unlucky(tmp_path) | {"training_operator_cls": UnluckyPair}
    trainer = make_trainer(**parts)
    trainer.train(1)
    start = trainer.state_dict()
    trainer.train()
    expected = learned(trainer)
    trainer.load_state_dict(start)
    doom(tmp_path / "fates", "1 3 backward die")
    with pytest.warns(UserWarning, match="from the start of this call"):
        trainer.train()
    assert_same(learned(trainer), expected)


def test_with_one_copy_fit_goes_on_from_its_checkpoint_and_says_so(make_trainer, tmp_path):
    trainer = make_trainer(**SHARDED | unlucky(tmp_path))
    doom(tmp_path / "fates", "1 9 forward die", "0 12 forward die")
    message = r"Worker 1 has died or stalled at step 9.*at step 5: 4 step\(s\) are lost"
    with pytest.warns(UserWarning, match=message):
        history = trainer.fit(2, run_dir=tmp_path / "run")
    assert [row["num_samples"] for row in history] == [49, 49]
    assert_weights(trainer, plain_run(2)[0])

    with pytest.raises(RunError, match=r"Worker 0 has died.*no other has its shard.*Load a check"):
        trainer.train()
    with pytest.raises(RunError, match="The state is lost"):
        trainer.get_model()
    trainer.load(tmp_path / "run/last.pt")
    trainer.train()
    assert_weights(trainer, plain_run(3)[0])


def die_when_writing(trainer, name, at_step=0):
    def arm(operator):
        write = folder.write_file

        def write_or_die(save, rank, contents):
            if rank == 1 and save.location.endswith(name):
                time.sleep(0.5)  # a death before the command returns only has it repeated
                while operator.global_step < at_step:
                    time.sleep(0.01)
                die()
            write(save, rank, contents)

        folder.write_file = write_or_die

    trainer.apply_all_operators(arm)


def steps_saved_in(run_dir):
    paths = [path for path in run_dir.glob("*.pt") if folder.exists(str(path))]
    return {path.name: checkpoint.read(path)["position"]["global_step"] for path in paths}


@pytest.mark.parametrize("name", ["best.pt", "last.pt"])
def test_a_death_in_fits_last_save_is_made_up_for(make_trainer, tmp_path, name):
    trainer = make_trainer(**HSDP)
    die_when_writing(trainer, name)
    with pytest.warns(UserWarning, match="Worker 1 died|has died while it wrote"):
        trainer.fit(1, run_dir=tmp_path, keep_best=2)
    assert steps_saved_in(tmp_path) == {"best.pt": 5, "best-step-5.pt": 5, "last.pt": 5}
    assert len(list(tmp_path.glob("last.pt/shards-*"))) == 1


def test_a_best_state_that_was_never_saved_keeps_no_other_out(make_trainer, tmp_path):
    def score(trainer, result):
        result["score"] = {1: 4, 2: 1, 3: 2, 4: 3}[result["epoch"]]

    trainer = make_trainer(**HSDP)
    options = {"run_dir": tmp_path, "callbacks": [score], "metric": "score", "mode": "min"}
    trainer.fit(1, **options, keep_best=2)
    die_when_writing(trainer, "best.pt", at_step=11)
    with pytest.warns(UserWarning, match="Worker 1 died|has died while it wrote"):
        trainer.fit(4, **options, keep_best=2)
    kept = {"best.pt": 15, "best-step-15.pt": 15, "best-step-20.pt": 20, "last.pt": 20}
    assert steps_saved_in(tmp_path) == kept


@pytest.mark.parametrize(
    ("steps", "in_doubt", "action", "holders"),
    [
        ({0: 5, 1: 5, 2: 5, 3: 5}, (1,), Action.REJOIN, {0, 1, 2, 3}),
        ({0: 5, 1: 5, 2: 5}, (), Action.REPLACE, {0, 1, 2}),
        ({0: 5, 1: 4, 2: 4, 3: 5}, (), Action.REPLACE, {0, 3}),
        ({0: 5, 1: 4, 2: 5}, (1,), Action.REPLACE, {0, 1, 2}),
        ({0: 5, 1: 4, 2: 5}, (), Action.LOAD_CHECKPOINT, {0, 2}),
        ({0: 5, 2: 5}, (), Action.LOAD_CHECKPOINT, {0, 2}),
    ],
)
def test_the_plan_needs_a_holder_of_each_shard(steps, in_doubt, action, holders):
    statuses = {
        rank: WorkerStatus((step, 0, 0), {}, {}, shard=ShardStatus(2, (step, 0), rank in in_doubt))
        for rank, step in steps.items()
    }
    assert plan_recovery(statuses, 4) == (action, 0)
    assert shard_holders(statuses, 0) == holders


@pytest.mark.slow
def test_under_torchrun(tmp_path):
    torchrun = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--standalone"]
    run_python(*torchrun, "-m", "tests.sharding.under_torchrun", tmp_path)
    assert (tmp_path / "export/model.safetensors").exists()
