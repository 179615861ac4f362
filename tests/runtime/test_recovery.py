"""While one replica lives, a lost worker costs no finished step."""

import os
import re
import signal
import time

import pytest
import torch
from torch import nn

from distrain import (
    BATCH_SIZE,
    ArgumentError,
    ResourceError,
    TrainingOperator,
    WorkerError,
    checkpoint,
)
from distrain.runtime.recovery import Action, assign_ranks, plan_recovery
from distrain.session.recovery import WorkerStatus
from tests import parts
from tests.parallel.test_equality import Adversarial, two_models, two_optimizers
from tests.parts import (
    SYNCS,
    PlainLoop,
    assert_same,
    assert_trained_like,
    learned,
    mean_loss,
    set_waits,
)
from tests.test_operator import OwnLoops


def once(path, action):
    """Do it if the file is there, which the worker that comes after will not find."""
    if path.exists():
        path.unlink()
        action()


def die():
    os.kill(os.getpid(), signal.SIGKILL)


class Mortal:
    """A file named "<rank> <step> <moment>" in config["folder"] is that worker's end."""

    def setup(self, config):
        self.check("setup")
        self.steps_seen = []
        self.model.register_forward_hook(self.after_forward)
        self.optimizer.register_step_post_hook(lambda *_: self.check("update"))

    def after_forward(self, model, *_):
        self.check("forward" if model.training else "validate")
        if model.training and self.steps_seen == [self.global_step]:
            self.check("later forward")  # in the middle of an accumulation
        self.steps_seen[:] = [self.global_step]

    def check(self, moment):
        once(self.config["folder"] / f"{self.world_rank} {self.global_step} {moment}", die)


class MortalDefault(Mortal, TrainingOperator):
    pass


def doom(folder, *names):
    for name in names:
        (folder / name).touch()


def everything(folder):
    return {
        "training_operator_cls": MortalDefault,
        "scheduler_creator": torch.optim.lr_scheduler.ExponentialLR,
        "scheduler_step_freq": "batch",
        "config": {
            BATCH_SIZE: 13,
            "batch_norm": True,
            "dropout": 0.2,
            "shuffle": True,
            "gamma": 0.9,
            "folder": folder,
        },
    }


def run_twice(trainer, folder, deaths):
    """The results and the state of an unbroken run, and then of one with these deaths."""
    start = trainer.state_dict()
    for names in ((), deaths):
        trainer.load_state_dict(start)
        doom(folder, *names)
        results = [trainer.train(num_steps=5), trainer.train(), trainer.validate()]
        yield results, learned(trainer.state_dict())
    assert not list(folder.iterdir())


@pytest.mark.parametrize(
    ("keywords", "deaths"),
    [
        ({"num_workers": 2, "spare_workers": 1}, ["0 2 update", "1 8 validate"]),
        ({"num_workers": 2, "spare_workers": 1, "launcher": "ray"}, ["0 2 update", "1 8 validate"]),
        ({"num_workers": 3, **SYNCS["ddp"]}, ["1 3 forward", "0 0 setup"]),
        ({"num_workers": 2, "accumulate_batches": 3, "use_fp16": True}, ["0 1 later forward"]),
    ],
    ids=[
        "rank 0 after its update, and in validation",
        "the same on Ray",
        "during a recovery",
        "while accumulating",
    ],
)
def test_a_run_with_deaths_equals_an_unbroken_one(make_trainer, tmp_path, keywords, deaths):
    trainer = make_trainer(**everything(tmp_path), **keywords)
    with pytest.warns(UserWarning, match=r"(?s)Worker \d died.*from the last finished step"):
        (expected, expected_state), (results, state) = run_twice(trainer, tmp_path, deaths)
    assert_same(state, expected_state)
    assert results == [pytest.approx(result, rel=1e-12) for result in expected]
    assert_trained_like(trainer, trainer.get_model(), atol=0)


def test_an_own_loop_keeps_its_meters_and_each_operator_its_state(make_trainer, tmp_path):
    class Own(Mortal, OwnLoops):
        def setup(self, config):
            super().setup(config)
            self.name = self.world_rank

        def state_dict(self):
            return self.name

        def load_state_dict(self, state):
            self.name = state

    trainer = make_trainer(
        training_operator_cls=Own, config={BATCH_SIZE: 12, "folder": tmp_path}, num_workers=3
    )
    trainer.load(trainer.save(tmp_path / "run.pt"))
    doom(tmp_path, "1 4 forward")
    with pytest.warns(UserWarning, match="Worker 1 died"):
        result = trainer.train()
    plain = PlainLoop()
    assert (result["num_samples"], result["loss"]) == (101, pytest.approx(mean_loss(plain.train())))
    assert_trained_like(trainer, plain.model)
    assert trainer.apply_all_operators(lambda operator: operator.name) == [0, 0, 2]


def test_a_death_between_two_updates_goes_back_to_the_start_of_the_call(make_trainer, tmp_path):
    class Gan(Adversarial):
        def setup(self, config):
            fate = config["folder"] / str(self.world_rank)
            self.optimizers[1].register_step_post_hook(
                lambda *_: self.global_step == 6 and once(fate, die)
            )

    trainer = make_trainer(
        model_creator=two_models,
        optimizer_creator=two_optimizers,
        data_creator=lambda config: parts.data_creator(config)[0],
        training_operator_cls=Gan,
        config={BATCH_SIZE: 12, "plain": False, "folder": tmp_path},
        num_workers=2,
    )
    trainer.train(num_steps=2)
    start, expected = trainer.state_dict(), trainer.train()
    expected_state = learned(trainer.state_dict())
    trainer.load_state_dict(start)
    doom(tmp_path, "1")
    with pytest.warns(UserWarning, match="from the start of this call"):
        assert trainer.train() == expected
    assert_same(learned(trainer.state_dict()), expected_state)


@pytest.mark.slow  # it waits for timeouts
@pytest.mark.parametrize("sync", SYNCS)
def test_a_stalled_worker_is_named_with_its_stack_and_replaced(make_trainer, tmp_path, sync):
    def take_a_nap():
        time.sleep(600)

    class Stalls(TrainingOperator):
        def train_batch(self, batch, batch_info):
            if self.global_step == 1 and sync == "ddp":
                time.sleep(4)  # on all workers, which is reported but is no stall
            if (self.world_rank, self.global_step) == (1, 3):
                once(tmp_path / "stall", take_a_nap)
            return super().train_batch(batch, batch_info)

    trainer, plain = (
        make_trainer(training_operator_cls=Stalls, num_workers=2, timeout_s=3, **SYNCS[sync]),
        PlainLoop(),
    )
    pids = trainer.apply_all_workers(os.getpid)
    doom(tmp_path, "stall")
    set_waits(trainer, lost_contact_s=0.5)
    with pytest.warns(UserWarning) as caught:
        result = trainer.train()
    (stall,) = [str(w.message) for w in caught if "Still waiting" not in str(w.message)]
    assert re.search("(?s)Worker 1 has stalled.*in take_a_nap", stall)
    assert result["train_loss"] == pytest.approx(mean_loss(plain.train()))
    assert_trained_like(trainer, plain.model)
    assert [
        old == new for old, new in zip(pids, trainer.apply_all_workers(os.getpid), strict=True)
    ] == [True, False]


def test_without_retries_the_call_raises_and_the_next_goes_on(make_trainer, tmp_path):
    trainer, plain = (
        make_trainer(
            training_operator_cls=MortalDefault,
            config={BATCH_SIZE: 12, "folder": tmp_path},
            num_workers=2,
        ),
        PlainLoop(),
    )
    doom(tmp_path, "1 3 forward")
    with pytest.raises(WorkerError, match="Worker 1 died") as caught:
        trainer.train(max_retries=0)
    assert caught.value.rank == 1
    assert trainer.train()["batch_count"] == 9 - 3
    plain.train()
    assert_trained_like(trainer, plain.model)


def test_an_elastic_group_shrinks_and_grows_with_the_same_global_batch(make_trainer, tmp_path):
    class Patient(MortalDefault):
        def train_batch(self, batch, batch_info):
            time.sleep(0.2 if self.world_size == 1 else 0)  # so that a new worker is in time
            return super().train_batch(batch, batch_info) | {"size": self.world_size}

    trainer = make_trainer(
        training_operator_cls=Patient,
        config={"folder": tmp_path, "size": 24 * 400 + 1},  # the loader's 12 is per worker
        num_workers=(1, 2),
    )
    assert trainer.num_workers == 2
    doom(tmp_path, "0 3 forward")
    with pytest.warns(UserWarning, match="Going on with 1 worker"):
        result = trainer.train()
    assert (trainer.num_workers, result["last_size"], result["batch_count"]) == (2, 2, 401)
    assert 1 < result["size"] < 2
    plain = PlainLoop(trainer.config | {BATCH_SIZE: 24})
    assert result["train_loss"] == pytest.approx(mean_loss(plain.train()), abs=1e-5)
    assert_trained_like(trainer, plain.model, atol=1e-4)


def test_an_elastic_group_refuses_batches_that_it_cannot_cut(make_trainer):
    with pytest.raises(ArgumentError, match="cut afresh"):
        make_trainer(
            data_creator=lambda _: [(torch.ones(2, 8), torch.zeros(2).long())], num_workers=(1, 2)
        )


def test_fit_goes_on_from_its_checkpoint_when_all_workers_die(make_trainer, tmp_path):
    (tmp_path / "fates").mkdir()
    keywords = everything(tmp_path / "fates") | {"num_workers": 2}
    with make_trainer(**keywords) as unbroken:
        expected, state = unbroken.fit(2), unbroken.state_dict()
    trainer = make_trainer(**keywords)
    doom(tmp_path / "fates", "0 11 forward", "1 11 forward")
    with pytest.warns(UserWarning, match="All workers have died"):
        history = trainer.fit(2, run_dir=tmp_path)
    assert [r["train_loss"] for r in history] == [r["train_loss"] for r in expected]
    assert_same(learned(trainer.state_dict()), learned(state))


def test_a_large_state_reaches_the_workers_with_its_types_and_layout(make_trainer):
    def make_model(config):
        model = parts.model_creator(config)
        model[2].wide = nn.Conv2d(64, 64, 3).to(torch.bfloat16, memory_format=torch.channels_last)
        return model

    source = make_trainer(model_creator=make_model, config={"width": 5000})
    target = make_trainer(model_creator=make_model, config={"width": 5000}, num_workers=2, seed=1)
    source.train(num_steps=1)
    target.load_state_dict(source.state_dict())
    state = target.state_dict()
    assert_same(learned(state), learned(source.state_dict()))
    assert state["models"][0]["2.wide.weight"].is_contiguous(memory_format=torch.channels_last)
    state["models"][0]["0.weight"].zero_()
    assert target.train(num_steps=1)["batch_count"] == 1


@pytest.mark.parametrize(
    ("marks", "plan"),
    [
        ({0: (6, 0, 0), 1: (6, 0, 0), 2: (6, 0, 0)}, (Action.REJOIN, 0)),
        ({0: (5, 0, 1), 1: (6, 0, 0), 2: (6, 0, 0)}, (Action.CATCH_UP, 1)),
        ({1: (5, 0, 0), 2: (5, 0, 1)}, (Action.REPLACE, 2)),
        ({1: (6, 0, 0), 2: (6, 0, 0)}, (Action.REPLACE, 1)),
        ({}, (Action.LOAD_CHECKPOINT, 0)),
    ],
)
def test_the_plan_copies_from_the_survivor_that_has_come_furthest(marks, plan):
    statuses = {rank: WorkerStatus(mark, {}, {}) for rank, mark in marks.items()}
    assert plan_recovery(statuses, world_size=3) == plan


def test_survivors_keep_their_ranks():
    assert assign_ranks([None, "b", None], ["x", "y", "z"], 3) == ["x", "b", "y"]
    assert assign_ranks(["a", None, "c"], [], 3) == ["a", "c"]
    assert assign_ranks(["a"], ["x", "y"], 2) == ["a", "x"]


@pytest.mark.filterwarnings("ignore:Worker . died")
def test_deaths_between_calls_repeat_no_sample_and_no_scheduler_step(make_trainer):
    trainer = make_trainer(
        scheduler_creator=torch.optim.lr_scheduler.ExponentialLR,
        scheduler_step_freq="manual",
        config={BATCH_SIZE: 12, "gamma": 0.5},
        num_workers=2,
    )
    for rank, call in enumerate(
        [trainer.update_scheduler, lambda: trainer.reconfigure({"lr": 0.4})]
    ):
        os.kill(trainer.apply_all_workers(os.getpid)[rank], signal.SIGKILL)
        call()
    assert trainer.train()["lr"] == 0.2
    state = trainer.state_dict()
    for pid in trainer.apply_all_workers(os.getpid):
        os.kill(pid, signal.SIGKILL)
    trainer.load_state_dict(state)
    assert trainer.train()["epoch"] == 2


def test_the_batches_of_a_step_that_runs_again_are_counted_once(make_trainer, tmp_path):
    config = {BATCH_SIZE: 12, "folder": tmp_path}
    trainer = make_trainer(
        training_operator_cls=MortalDefault, config=config, accumulate_batches=4, num_workers=2
    )
    trainer.train(num_steps=1)
    doom(tmp_path, "1 1 later forward")
    with pytest.warns(UserWarning, match="Worker 1 died"):
        assert trainer.train()["num_samples"] == 101 - 48
    plain = PlainLoop()
    plain.train(parts.data_creator({BATCH_SIZE: 48})[0])
    assert_trained_like(trainer, plain.model)


@pytest.mark.parametrize("has_folders", [False, True])
def test_the_state_can_be_saved_while_no_replacement_starts(make_trainer, tmp_path, has_folders):
    def wait_while_blocked():
        while (tmp_path / "blocked").exists():
            time.sleep(0.01)

    trainer = make_trainer(
        training_operator_cls=MortalDefault,
        initialization_hook=wait_while_blocked,
        config={BATCH_SIZE: 12, "folder": tmp_path},
        num_workers=2,
    )
    last = tmp_path / "run/last.pt"
    if has_folders:  # as a sharded run leaves them
        trainer.save(last, sharded=True)
    doom(tmp_path, "0 3 forward", "blocked")
    set_waits(trainer, start_s=0.1)
    with pytest.raises(ResourceError, match="1 of 2 workers"):
        trainer.fit(1, run_dir=last.parent, checkpoint_every=2)
    assert last.is_dir() == has_folders
    assert checkpoint.read(last)["position"]["global_step"] == 3
    (tmp_path / "blocked").unlink()
    set_waits(trainer, start_s=60)
    assert trainer.train()["batch_count"] == 9 - 3
    trainer.fit(2, run_dir=last.parent)
    assert checkpoint.read(last)["position"]["global_step"] == 18


def test_a_long_validation_is_given_up_when_another_worker_fails(make_trainer):
    class Slow(TrainingOperator):
        def validate_batch(self, batch, batch_info):
            assert self.world_rank == 0, "out of memory"
            time.sleep(0.1)

    config = {"val_size": 100_000, BATCH_SIZE: 2}
    trainer = make_trainer(training_operator_cls=Slow, config=config, num_workers=2)
    pids = trainer.apply_all_workers(os.getpid)
    with pytest.raises(WorkerError, match="out of memory"):
        trainer.validate()
    assert trainer.apply_all_workers(os.getpid) == pids
