"""The trainer's settings reach an operator's own step, or the step is refused."""

import pytest
import torch
from torch import nn

from distrain import ArgumentError, TorchTrainer, TrainingOperator
from tests.defaults.support import (
    TWO,
    batches_of,
    by_hand,
    linear,
    mse,
    points,
    regression,
    same_update,
    weights,
)


def clip(model):
    nn.utils.clip_grad_norm_(model.parameters(), 0.1)


class PlainStep(TrainingOperator):
    def train_batch(self, batch, batch_info):
        self.optimizer.zero_grad()
        mse(self.model, batch).backward()
        self.optimizer.step()


class WithClosure(TrainingOperator):
    def train_batch(self, batch, batch_info):
        def closure():
            self.optimizer.zero_grad()
            (loss := mse(self.model, batch)).backward()
            return loss

        self.optimizer.step(closure)


@pytest.mark.parametrize(
    ("kind", "workers"), [(PlainStep, {}), (PlainStep, TWO), (WithClosure, {})]
)
def test_clip_grad_norm_applies_to_a_plain_step(kind, workers):
    wanted = by_hand(linear, batches_of(points()), mse, before_step=clip)
    parts = regression(training_operator_cls=kind, clip_grad_norm=0.1)
    with TorchTrainer(**parts, **workers) as trainer:
        trainer.train()
        same_update(linear, wanted, weights(trainer))


def test_accumulation_with_a_plain_step_is_refused():
    parts = regression(training_operator_cls=PlainStep, accumulate_batches=2)
    with TorchTrainer(**parts) as trainer, pytest.raises(ArgumentError, match=r"self\.step"):
        trainer.train()


class HalfPrecision(TrainingOperator):
    def setup(self, config):
        self.scaler = torch.amp.GradScaler("cpu", 256.0) if config["has_scaler"] else None

    def train_batch(self, batch, batch_info):
        self.optimizer.zero_grad()
        with self.autocast():
            loss = mse(self.model, batch)
        if self.scaler is None:
            loss.backward(), self.optimizer.step()
        else:
            self.scaler.scale(loss).backward()
            self.scaler.step(self.optimizer), self.scaler.update()


def test_under_fp16_a_plain_step_needs_a_scaler():
    parts = {"training_operator_cls": HalfPrecision, "precision": "fp16"}
    with TorchTrainer(**regression(config={"has_scaler": True}, **parts)) as trainer:
        trainer.train()
        same_update(linear, by_hand(linear, batches_of(points()), mse), weights(trainer), 0.01)
    with TorchTrainer(**regression(config={"has_scaler": False}, **parts)) as trainer:
        with pytest.raises(ArgumentError, match="GradScaler"):
            trainer.train()
        assert trainer.state_dict()["position"]["global_step"] == 0


@pytest.mark.parametrize(("num_parts", "workers"), [(1, {}), (2, {}), (2, TWO)])
def test_an_operator_sees_true_gradients_under_fp16(num_parts, workers):
    class Clips(TrainingOperator):
        def train_batch(self, batch, batch_info):
            for _ in range(num_parts):
                with self.autocast():
                    loss = self.criterion(self.model(batch[0]), batch[1]) / 10  # no overflow
                self.backward(loss / num_parts)
            clip(self.model)
            self.step(self.optimizer)

    wanted = by_hand(linear, batches_of(points()), lambda m, b: mse(m, b) / 10, before_step=clip)
    parts = regression(training_operator_cls=Clips, precision="fp16")
    with TorchTrainer(**parts, **workers) as trainer:
        assert trainer.train()["skipped_steps"] == 0
        same_update(linear, wanted, weights(trainer), tolerance=0.02)


def test_an_exception_between_two_optimizers_leaves_no_half_step():
    class Pair(TrainingOperator):
        def train_batch(self, batch, batch_info):
            for index, (model, optimizer) in enumerate(
                zip(self.models, self.optimizers, strict=True)
            ):
                if index == 1 and self.global_step == 2 and batch_info.get("fails"):
                    raise MemoryError("out of memory")
                self.backward(mse(model, batch))
                self.step(optimizer)

    parts = regression(
        model_creator=lambda config: (nn.Linear(4, 1), nn.Linear(4, 1)),
        optimizer_creator=lambda ms, config: [torch.optim.SGD(m.parameters(), 0.05) for m in ms],
        training_operator_cls=Pair,
    )
    with TorchTrainer(**parts) as trainer:
        start = trainer.state_dict()
        with pytest.raises(RuntimeError, match="out of memory"):
            trainer.train(info={"fails": True})
        with pytest.raises(RuntimeError, match=r"half a step.*load"):
            trainer.train()
        trainer.load_state_dict(start)
        trainer.train()
        same_update(linear, by_hand(linear, batches_of(points()), mse), weights(trainer))
