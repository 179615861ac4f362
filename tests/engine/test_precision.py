import pytest
import torch
from torch import nn

from distrain import ArgumentError, TrainingOperator
from tests.parts import (
    SYNCS,
    PlainLoop,
    assert_same,
    assert_trained_like,
    data_creator,
    weights_by_rank,
)


class NotesTypes(TrainingOperator):
    def setup(self, config):
        self.types = set()
        self.model.register_forward_hook(lambda m, _, out: self.types.add((m.training, out.dtype)))


class Overflows(TrainingOperator):
    """The last worker's gradient overflows in the steps config["at"], or in config["batches"]."""

    def train_batch(self, batch, batch_info):
        inputs, target = batch
        is_due = batch_info["global_step"] in self.config.get("at", ())
        is_due |= batch_info["batch_idx"] in self.config.get("batches", ())
        if is_due and self.world_rank == self.world_size - 1:
            inputs = inputs * 1e9
        return super().train_batch((inputs, target), batch_info)


@pytest.mark.parametrize("num_workers", [1, 2])
@pytest.mark.parametrize(
    ("keywords", "dtype"),
    [
        ({"use_fp16": True}, torch.float16),
        ({"precision": "bf16"}, torch.bfloat16),
        ({}, torch.float32),
    ],
)
def test_training_and_validation_run_in_the_precision(make_trainer, num_workers, keywords, dtype):
    trainer = make_trainer(training_operator_cls=NotesTypes, num_workers=num_workers, **keywords)
    before = trainer.validate()["val_loss"]
    trainer.train()
    assert trainer.validate()["val_loss"] < 0.8 * before
    for types in trainer.apply_all_operators(lambda operator: operator.types):
        assert types == {(True, dtype), (False, dtype)}
    assert trainer.get_model()[0].weight.dtype == torch.float32


def test_fp16_equals_a_plain_loop_with_a_grad_scaler(make_trainer):
    trainer, plain, scaler = (
        make_trainer(use_fp16=True),
        PlainLoop(is_fused=True),
        torch.amp.GradScaler("cpu"),
    )
    trainer.train()
    for inputs, target in data_creator({})[0]:
        plain.optimizer.zero_grad()
        with torch.autocast("cpu", torch.float16):
            loss = plain.criterion(plain.model(inputs), target)
        scaler.scale(loss).backward()
        scaler.step(plain.optimizer)
        scaler.update()
    assert_trained_like(trainer, plain.model, atol=0)
    assert trainer.state_dict()["amp"] == scaler.state_dict()


@pytest.mark.parametrize("sync", SYNCS)
@pytest.mark.parametrize("fused", [False, True])
def test_an_overflow_on_one_worker_skips_the_step_on_all(make_trainer, sync, fused):
    trainer = make_trainer(
        training_operator_cls=Overflows,
        optimizer_creator=torch.optim.SGD,
        scheduler_creator=torch.optim.lr_scheduler.ExponentialLR,
        scheduler_step_freq="batch",
        config={"at": [0], "lr": 0.1, "momentum": 0.9, "fused": fused, "gamma": 0.5},
        use_fp16=True,
        num_workers=2,
        **SYNCS[sync],
    )
    start = trainer.get_model()
    assert trainer.train(num_steps=1)["skipped_steps"] == 1
    assert_trained_like(trainer, start, atol=0)
    assert trainer.apply_all_operators(lambda o: o.scheduler.get_last_lr()) == [[0.1], [0.1]]
    assert trainer.state_dict()["amp"]["scale"] == 2.0**15

    result = trainer.train(num_steps=2)
    assert (result["skipped_steps"], result["lr"]) == (0, 0.05)
    first, second = weights_by_rank(trainer)
    assert_same(first, second)
    assert not torch.equal(first["0.weight"], start[0].weight)


def test_the_loss_scale_survives_save_and_load(make_trainer, tmp_path):
    keywords = {"training_operator_cls": Overflows, "config": {"at": [1, 2, 3]}, "use_fp16": True}
    trainer = make_trainer(num_workers=2, **keywords)
    trainer.train(num_steps=4)
    trainer.save(tmp_path / "run.pt")
    assert trainer.state_dict()["amp"]["scale"] == 2.0**13
    trainer.train()
    expected = trainer.state_dict()
    trainer.shutdown()

    resumed = make_trainer(num_workers=2, **keywords)
    resumed.load(tmp_path / "run.pt")
    resumed.train()
    assert resumed.state_dict()["amp"] == expected["amp"]
    assert_same(resumed.state_dict()["models"], expected["models"])


@pytest.mark.parametrize("saved_in_fp16", [False, True])
def test_a_state_loads_in_another_precision(make_trainer, saved_in_fp16):
    source, target = make_trainer(use_fp16=saved_in_fp16), make_trainer(use_fp16=not saved_in_fp16)
    source.train(num_steps=2)
    target.load_state_dict(source.state_dict())
    assert_trained_like(target, source.get_model(), atol=0)
    assert target.train()["num_samples"] == 101 - 24


def test_an_optimizer_may_step_twice_in_a_batch_under_fp16(make_trainer):
    class Twice(TrainingOperator):
        def train_batch(self, batch, batch_info):
            for _ in range(2):
                with self.autocast():
                    loss = self.criterion(self.model(batch[0]), batch[1])
                self.backward(loss)
                self.step(self.optimizer)

    trainer, plain = make_trainer(training_operator_cls=Twice, use_fp16=True), PlainLoop()
    assert trainer.train(num_steps=1)["skipped_steps"] == 0
    plain.train([next(iter(data_creator({})[0]))] * 2)
    assert_trained_like(trainer, plain.model, atol=1e-3)


def test_a_plain_step_on_scaled_gradients_is_refused(make_trainer):
    class Mixed(TrainingOperator):
        def train_batch(self, batch, batch_info):
            self.backward(nn.functional.cross_entropy(self.model(batch[0]), batch[1]))
            self.optimizer.step()

    trainer = make_trainer(training_operator_cls=Mixed, use_fp16=True)
    with pytest.raises(ArgumentError, match=r"self\.step"):
        trainer.train()
    assert_trained_like(trainer, PlainLoop().model, atol=0)


def test_a_step_after_the_last_batch_is_unscaled_too(make_trainer):
    class OneUpdateAnEpoch(TrainingOperator):
        def train_epoch(self, iterator, info):
            for inputs, target in iterator:
                with self.autocast():
                    self.backward(self.criterion(self.model(inputs), target) / len(iterator))
            self.step(self.optimizer)

    config = {"size": 96}
    trainer = make_trainer(training_operator_cls=OneUpdateAnEpoch, config=config, use_fp16=True)
    plain = PlainLoop()
    trainer.train(), plain.train([data_creator(config)[0].dataset.tensors])
    assert_trained_like(trainer, plain.model, atol=1e-3)
    assert trainer.state_dict()["amp"]["_growth_tracker"] == 1
