"""After reconfigure, settings are those of a run begun with the new config."""

import gc
import inspect
import math
import weakref

import pytest
import torch
from torch import nn
from torch.optim import lr_scheduler as schedulers
from torch.utils.data import DataLoader, Dataset

from distrain import BATCH_SIZE, ArgumentError, TrainingOperator, WorkerError
from tests import parts
from tests.parts import PlainLoop, assert_same, assert_trained_like, dataset, learned

OLD = {"lr": 0.1, "gamma": 0.9, "period": 4}
NEW = {"lr": 0.12, "gamma": 0.7, "period": 3}


def warm_up(optimizer, c):
    return schedulers.LinearLR(optimizer, c["gamma"] / 2, total_iters=c["period"] * 3)


SCHEDULERS = {
    "LambdaLR": lambda o, c: schedulers.LambdaLR(
        o, lambda step: c["gamma"] ** (step / c["period"])
    ),
    "MultiplicativeLR": lambda o, c: schedulers.MultiplicativeLR(o, lambda _: c["gamma"]),
    "StepLR": lambda o, c: schedulers.StepLR(o, c["period"], c["gamma"]),
    "MultiStepLR": lambda o, c: schedulers.MultiStepLR(
        o, [c["period"], c["period"] * 3], c["gamma"]
    ),
    "ConstantLR": lambda o, c: schedulers.ConstantLR(o, c["gamma"], c["period"] * 3),
    "LinearLR": warm_up,
    "ExponentialLR": lambda o, c: schedulers.ExponentialLR(o, c["gamma"]),
    "PolynomialLR": lambda o, c: schedulers.PolynomialLR(o, c["period"] * 6, c["gamma"]),
    "CosineAnnealingLR": lambda o, c: schedulers.CosineAnnealingLR(o, c["period"] * 4),
    "CosineAnnealingWarmRestarts": lambda o, c: schedulers.CosineAnnealingWarmRestarts(
        o, c["period"], 2
    ),
    "CyclicLR": lambda o, c: schedulers.CyclicLR(
        o, c["lr"] / 10, c["lr"], c["period"], mode="exp_range", gamma=c["gamma"]
    ),
    "OneCycleLR": lambda o, c: schedulers.OneCycleLR(o, c["lr"], total_steps=c["period"] * 7),
    "SequentialLR": lambda o, c: schedulers.SequentialLR(
        o, [warm_up(o, c), schedulers.ExponentialLR(o, c["gamma"])], [c["period"] * 2]
    ),
    "ChainedScheduler": lambda o, c: schedulers.ChainedScheduler(
        [warm_up(o, c), schedulers.StepLR(o, c["period"], c["gamma"])]
    ),
    "ReduceLROnPlateau": lambda o, c: schedulers.ReduceLROnPlateau(
        o, factor=c["gamma"], patience=c["period"] - 2
    ),
}
METRICS = [5, 4, 4, 4, 4, 3, 3, 3, 3, 3, 3, 2, 2, 2, 2, 2, 2, 2]


def plain_trace(make_scheduler, config, num_steps=18):
    optimizer = parts.optimizer_creator(nn.Linear(1, 1), config)
    scheduler, trace = make_scheduler(optimizer, config), []
    for metric in (METRICS * 9)[:num_steps]:
        trace.append((optimizer.param_groups[0]["lr"], optimizer.param_groups[0]["momentum"]))
        optimizer.step()
        scheduler.step(*[metric][: isinstance(scheduler, schedulers.ReduceLROnPlateau)])
    return trace


def trace_of(trainer, steps, is_plateau=False):
    trace = []
    for step in steps:
        (momentum, *_) = trainer.apply_all_operators(
            lambda o: o.optimizer.param_groups[0]["momentum"]
        )
        trace.append((trainer.train(num_steps=1)["lr"], momentum))
        if is_plateau:
            trainer.update_scheduler(METRICS[step])
    return trace


def test_every_scheduler_in_torch_is_covered():
    found = {
        name
        for name, kind in vars(schedulers).items()
        if inspect.isclass(kind) and issubclass(kind, schedulers.LRScheduler)
    }
    assert found - {"LRScheduler", "_LRScheduler"} == SCHEDULERS.keys()


@pytest.mark.parametrize("changed", [["lr"], ["lr", "gamma", "period"]], ids=["lr", "all"])
@pytest.mark.parametrize("name", SCHEDULERS)
def test_the_trace_is_that_of_a_run_begun_with_the_new_config(
    make_trainer, tmp_path, name, changed
):
    is_plateau, changes = name == "ReduceLROnPlateau", {key: NEW[key] for key in changed}

    def make_scheduler(optimizer, config):
        for key in NEW:
            config.get(key)  # so that each counts as read, whichever this scheduler uses
        return SCHEDULERS[name](optimizer, config)

    trainer = make_trainer(
        scheduler_creator=make_scheduler,
        scheduler_step_freq=None if is_plateau else "batch",
        config=OLD,
    )
    assert trace_of(trainer, range(7), is_plateau) == plain_trace(SCHEDULERS[name], OLD)[:7]
    trainer.load(trainer.save(tmp_path / "run.pt"))
    before = learned(trainer.state_dict())
    trainer.reconfigure(changes)
    assert_same(learned(trainer.state_dict()), before)
    expected = plain_trace(SCHEDULERS[name], OLD | changes)[7:]
    assert trace_of(trainer, range(7, 18), is_plateau) == expected
    assert trainer.config == OLD | changes


def test_steps_that_an_operator_takes_itself_are_replayed(make_trainer):
    class StepsEveryOtherBatch(TrainingOperator):
        def train_epoch(self, iterator, info):
            for batch in iterator:
                self.train_batch(batch, {})
                if self.global_step % 2:
                    self.scheduler.step()

    trainer = make_trainer(
        scheduler_creator=schedulers.ExponentialLR,
        scheduler_step_freq="manual",
        training_operator_cls=StepsEveryOtherBatch,
        config={"lr": 0.1, "gamma": 0.5},
    )
    trainer.train(num_steps=6)
    trainer.reconfigure({"lr": 0.8})
    assert trainer.train(num_steps=1)["lr"] == 0.1


def test_two_workers_go_on_like_a_plain_loop_with_new_settings(make_trainer):
    trainer, plain = make_trainer(num_workers=2), PlainLoop()
    inputs, target = dataset(101).tensors
    trainer.train(num_steps=3)
    plain.train(zip(inputs[:36].split(12), target[:36].split(12), strict=True))

    trainer.reconfigure({"lr": 0.03, "label_smoothing": 0.2, BATCH_SIZE: 21})
    plain.optimizer.param_groups[0]["lr"], plain.criterion.label_smoothing = 0.03, 0.2
    results = trainer.train(reduce_results=False)
    plain.train(zip(inputs[36:].split(21), target[36:].split(21), strict=True))
    assert [result["num_samples"] for result in results] == [11 * 3 + 2, 10 * 3]
    assert_trained_like(trainer, plain.model)


def test_dropout_and_constant_buffers_change(make_trainer):
    def make_model(config):
        model = parts.model_creator(config)
        model.register_buffer("temperature", torch.tensor(config["temperature"]))
        return model

    trainer = make_trainer(
        model_creator=make_model, config={"temperature": 1.0, "batch_norm": True}
    )
    trainer.train()
    before = trainer.get_model().state_dict()
    trainer.reconfigure({"dropout": 0.4, "temperature": 3.0})
    model = trainer.get_model()
    assert model[3].p == 0.4
    assert_same(model.state_dict(), before | {"temperature": torch.tensor(3.0)})


def test_a_schedule_sized_in_batches_keeps_its_progress(make_trainer):
    def one_cycle(optimizer, config):
        steps = 3 * math.ceil(101 / config[BATCH_SIZE])
        return schedulers.OneCycleLR(optimizer, 0.1, total_steps=steps)

    trainer = make_trainer(scheduler_creator=one_cycle, scheduler_step_freq="batch")
    trainer.train()
    trainer.train(num_steps=4)
    trainer.reconfigure({BATCH_SIZE: 24})
    assert trace_of(trainer, range(8)) == plain_trace(one_cycle, {BATCH_SIZE: 24}, 15)[7:]
    assert trainer.state_dict()["epoch"] == 3


def test_a_schedule_in_plain_steps_keeps_its_count_when_the_batch_size_changes(make_trainer):
    trainer = make_trainer(
        scheduler_creator=SCHEDULERS["StepLR"], scheduler_step_freq="batch", config=OLD
    )
    trainer.train(num_steps=6)
    trainer.reconfigure({BATCH_SIZE: 6})
    assert trace_of(trainer, range(6)) == plain_trace(SCHEDULERS["StepLR"], OLD)[6:12]


def test_data_creator_runs_again_only_for_a_key_that_it_read(make_trainer):
    calls = []

    def make_data(config):
        calls.append(config["data"]["size"])
        return DataLoader(dataset(config["data"]["size"]), 10)

    trainer = make_trainer(
        data_creator=make_data,
        model_creator=lambda config: parts.model_creator(config["data"]),
        config={"data": {"size": 30, "dropout": 0.0}},
    )
    trainer.reconfigure({"lr": 0.5, "data": {"dropout": 0.1}})
    trainer.reconfigure({"data": {"size": 40}})
    assert calls == [30, 40]
    assert trainer.train()["num_samples"] == 40


def test_a_data_set_that_keeps_the_config_sees_the_new_value(make_trainer):
    class Labelled(Dataset):
        def __init__(self, config):
            self.config = config

        def __len__(self):
            return 4

        def __getitem__(self, index):
            return torch.zeros(8), self.config["label"]

    class Labels(TrainingOperator):
        def train_batch(self, batch, batch_info):
            return {"label": batch[1][0]}

    trainer = make_trainer(
        data_creator=lambda c: DataLoader(Labelled(c), 2, num_workers=1, persistent_workers=True),
        training_operator_cls=Labels,
        config={"label": 1},
    )
    assert trainer.train()["label"] == 1
    trainer.reconfigure({"label": 2})
    assert trainer.train()["label"] == 2


def test_the_operator_is_set_up_again_and_keeps_its_state(make_trainer):
    class Counting(TrainingOperator):
        def setup(self, config):
            self.increment, self.total = config["increment"], 0

        def train_batch(self, batch, batch_info):
            self.total += self.increment
            return {"total": self.total}

        def state_dict(self):
            return {"total": self.total}

        def load_state_dict(self, state):
            self.total = state["total"]

    trainer = make_trainer(training_operator_cls=Counting, config={"increment": 1})
    trainer.train(num_steps=2)
    trainer.reconfigure({"increment": 10})
    assert trainer.train(num_steps=1)["total"] == 12


@pytest.mark.parametrize(
    ("optimizer", "changes"),
    [
        (torch.optim.RMSprop, {"momentum": 0.5, "centered": True}),
        (torch.optim.Adam, {"amsgrad": True}),
        (torch.optim.SGD, {"momentum": 0.9}),
    ],
)
def test_an_optimizer_option_can_be_turned_on(make_trainer, optimizer, changes):
    trainer = make_trainer(optimizer_creator=optimizer, config={"lr": 0.01})
    first = trainer.train()["train_loss"]
    trainer.reconfigure(changes)
    assert trainer.train()["train_loss"] < first
    assert changes.items() <= trainer.state_dict()["optimizers"][0]["param_groups"][0].items()


def choose_optimizer(model, config):
    return config.get("kind", torch.optim.SGD)(model.parameters(), lr=config.get("lr", 0.1))


@pytest.mark.parametrize("num_workers", [1, 2])
@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"width": 32, "lr": 0.5}, ArgumentError, "Cannot change `width` in a live run"),
        ({"kind": torch.optim.Adam}, ArgumentError, "`kind`.*SGD.*Adam"),
        ({"learning_rate": 0.5}, ArgumentError, "`learning_rate` would have no effect"),
        ({"total_steps": 2}, ArgumentError, "Cannot change `total_steps`"),
        ({"dropout": 1.2}, WorkerError, "dropout probability.*model_creator"),
        ({BATCH_SIZE: 0}, ArgumentError, "BATCH_SIZE"),
    ],
)
def test_a_change_that_cannot_work_is_named_and_changes_nothing(
    make_trainer, num_workers, changes, error, message
):
    keywords = {
        "optimizer_creator": choose_optimizer,
        "scheduler_creator": schedulers.OneCycleLR,
        "scheduler_step_freq": "batch",
        "config": {BATCH_SIZE: 12, "max_lr": 0.1, "total_steps": 50},
    }
    trainer, untouched = make_trainer(num_workers=num_workers, **keywords), make_trainer(**keywords)
    trainer.train(num_steps=4)
    with pytest.raises(error, match=message):
        trainer.reconfigure(changes)
    assert trainer.config == keywords["config"]
    trainer.train()
    untouched.train()
    assert_trained_like(trainer, untouched.get_model())


def test_a_load_applies_the_live_config(make_trainer):
    source, target = make_trainer(config={"lr": 0.1}), make_trainer(config={"lr": 0.5})
    source.train()
    target.load_state_dict(source.state_dict())
    assert (target.train(num_steps=1)["lr"], target.config["lr"]) == (0.5, 0.5)
    target.reconfigure({"lr": 0.1})
    assert target.train(num_steps=1)["lr"] == 0.1


def test_a_value_set_by_hand_outlives_a_change_to_another(make_trainer):
    trainer = make_trainer(
        optimizer_creator=torch.optim.SGD,
        scheduler_creator=schedulers.ExponentialLR,
        scheduler_step_freq="batch",
        config={"lr": 0.1, "momentum": 0.9, "gamma": 0.5},
    )
    trainer.train(num_steps=2)
    trainer.apply_all_operators(lambda o: o.optimizer.param_groups[0].update(lr=0.003, note="mine"))
    trainer.reconfigure({"momentum": 0.5})
    group = trainer.state_dict()["optimizers"][0]["param_groups"][0]
    assert group.items() >= {"lr": 0.003, "momentum": 0.5, "note": "mine"}.items()


def test_the_old_model_is_freed_without_the_garbage_collector(make_trainer):
    trainer = make_trainer(
        scheduler_creator=SCHEDULERS["StepLR"], scheduler_step_freq="batch", config=OLD
    )
    trainer.train(num_steps=2)
    (old,) = trainer.apply_all_operators(lambda operator: weakref.ref(operator.model[0].weight))
    gc.disable()
    try:
        trainer.reconfigure({"dropout": 0.2})
        assert old() is None
    finally:
        gc.enable()


def test_turning_on_momentum_leaves_frozen_and_shared_weights_alone(make_trainer):
    backbone = nn.Linear(8, 8)

    def make_model(config):
        return nn.Sequential(backbone, nn.Linear(8, 8).requires_grad_(False), nn.Linear(8, 3))

    trainer = make_trainer(model_creator=make_model, optimizer_creator=torch.optim.SGD)
    trainer.train()
    before = trainer.state_dict()["models"]
    trainer.reconfigure({"momentum": 0.9})
    assert_same(trainer.state_dict()["models"], before)
