"""Optimizers and schedules take the path of a plain loop, through breaks and changes."""

import functools

import pytest
import torch
from safetensors.torch import load_file
from torch import nn
from torch.optim import lr_scheduler

from distrain import TrainingOperator
from tests.parts import (
    PlainLoop,
    assert_same,
    assert_trained_like,
    dataset,
    model_creator,
)
from tests.reports.support import (
    SIZE,
    assert_resumes,
    batches,
    by_hand,
    cross_entropy,
    task,
)


def test_state_that_is_wider_than_its_weights_keeps_its_dtype(make_trainer, tmp_path):
    trainer = assert_resumes(
        make_trainer,
        tmp_path,
        **task(precision="bf16-true", optimizer_creator=torch.optim.NAdam, config={"lr": 0.1}),
        model_creator=lambda config: model_creator(config).bfloat16(),
    )
    assert trainer.state_dict()["optimizers"][0]["state"][0]["mu_product"].dtype == torch.float32


def test_a_rate_in_a_tensor_follows_a_sequence_of_schedules(make_trainer, tmp_path):
    def schedule(optimizer, config):
        phases = [
            lr_scheduler.LinearLR(optimizer, 0.2, total_iters=3),
            lr_scheduler.CosineAnnealingLR(optimizer, 4),
        ]
        return lr_scheduler.SequentialLR(optimizer, phases, [3])

    def scheduled(model, config):
        optimizer = torch.optim.Adam(model.parameters(), 0.05)
        scheduler = schedule(optimizer, config)
        optimizer.register_step_post_hook(lambda *_: scheduler.step())
        return optimizer

    trainer = assert_resumes(
        make_trainer,
        tmp_path,
        **task(scheduler_creator=schedule, scheduler_step_freq="batch"),
        optimizer_creator=lambda model, _: torch.optim.Adam(model.parameters(), torch.tensor(0.05)),
    )
    trainer.train()
    assert_trained_like(trainer, by_hand(model_creator, batches(2), make_optimizer=scheduled))


class ScheduleFree(torch.optim.Optimizer):
    """Trains at a point between the iterate and its average, and is scored at the average."""

    def __init__(self, model, config):
        super().__init__(model.parameters(), {"lr": 0.5, "steps": 0, "is_training": True})

    def train(self):
        self._move(True, 0.5)

    def eval(self):
        self._move(False, -1.0)

    @torch.no_grad()
    def _move(self, is_training, share):
        (group,) = self.param_groups
        if group["is_training"] != is_training:
            for parameter, state in self.state.items():
                parameter.lerp_(state["iterate"], share)
            group["is_training"] = is_training

    @torch.no_grad()
    def step(self, closure=None):
        (group,) = self.param_groups
        assert group["is_training"]
        group["steps"] += 1
        for parameter in group["params"]:
            iterate = self.state[parameter].setdefault("iterate", parameter.clone())
            average = 2 * parameter - iterate
            iterate -= group["lr"] * parameter.grad
            parameter.copy_((average.lerp(iterate, 1 / group["steps"]) + iterate) / 2)


def test_a_schedule_free_optimizer_is_scored_and_exported_at_its_average(make_trainer, tmp_path):
    keywords = task(optimizer_creator=lambda model, config: ScheduleFree(model, config))
    trainer = assert_resumes(make_trainer, tmp_path, validates=True, **keywords)
    made = []
    plain = by_hand(
        model_creator, make_optimizer=lambda *args: made.append(ScheduleFree(*args)) or made[0]
    )
    made[0].eval()
    loss = cross_entropy(plain, dataset(SIZE, seed=1).tensors)
    assert trainer.validate()["val_loss"] == pytest.approx(loss.item(), rel=1e-5)
    assert_same(trainer.get_model().state_dict(), plain.state_dict(), atol=1e-5)
    before = trainer.state_dict()["models"]
    trainer.export(tmp_path / "export")
    (file,) = (tmp_path / "export").glob("*.safetensors")
    assert_same(load_file(file), plain.state_dict(), atol=1e-5)
    assert_same(trainer.state_dict()["models"], before)


def test_a_schedule_by_epochs_resumes_between_two_validations(make_trainer, tmp_path):
    def restarts(optimizer, config):
        return lr_scheduler.CosineAnnealingWarmRestarts(optimizer, 5)

    keywords = task(scheduler_creator=restarts, scheduler_step_freq="epoch")
    make_trainer(**keywords).fit(3, validate_every=8, run_dir=tmp_path)
    trainer = make_trainer(**keywords)
    trainer.fit(6, validate_every=8, run_dir=tmp_path)
    made = []

    def sgd(model, config):
        optimizer = torch.optim.SGD(model.parameters(), 0.1, 0.9)
        made.append(restarts(optimizer, config))
        return optimizer

    def each(model, step):
        if step and not step % 4:
            made[0].step()

    assert_trained_like(trainer, by_hand(model_creator, batches(6), make_optimizer=sgd, each=each))


@pytest.mark.parametrize("name", ["in_a_method", "in_a_property", "in_a_closure"])
def test_an_optimizer_behind_a_cache_follows_a_change(make_trainer, name):
    class Caching(TrainingOperator):
        def setup(self, config):
            self.in_a_closure = functools.cache(lambda: self.optimizer)

        @functools.cache  # noqa: B019
        def in_a_method(self):
            return self.optimizer

        @property
        @functools.cache  # noqa: B019
        def in_a_property(self):
            optimizer = self.optimizer
            return lambda: optimizer

        def train_batch(self, batch, batch_info):
            self.backward(cross_entropy(self.model, batch))
            self.step(getattr(self, name)())

    trainer, plain = make_trainer(training_operator_cls=Caching), PlainLoop()
    trainer.train(), plain.train()
    trainer.reconfigure({"lr": 0.02})
    plain.optimizer.param_groups[0]["lr"] = 0.02
    trainer.train(), plain.train()
    assert_trained_like(trainer, plain.model)


def test_a_mutation_reaches_the_loss_and_the_rate_of_a_copied_run(make_trainer):
    def smoothing(config):
        return functools.partial(nn.functional.cross_entropy, label_smoothing=config["smoothing"])

    best, copier = (
        make_trainer(**task(loss_creator=smoothing, config={"smoothing": share, "lr": 0.1}))
        for share in (0.0, 0.1)
    )
    best.train(num_steps=2)
    copier.load_state_dict(best.state_dict())
    copier.reconfigure({"smoothing": 0.3, "lr": 0.02})
    copier.train()
    made, now = [], {"smoothing": 0.0}

    def sgd(model, config):
        made.append(torch.optim.SGD(model.parameters(), 0.1, 0.9))
        return made[0]

    def mutate(model, step):
        if step == 2:
            now["smoothing"], made[0].param_groups[0]["lr"] = 0.3, 0.02

    plain = by_hand(
        model_creator, None, lambda m, batch: smoothing(now)(m(batch[0]), batch[1]), sgd, mutate
    )
    assert_trained_like(copier, plain)
