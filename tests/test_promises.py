"""Promises 1 to 3 for drawn combinations of parts. DISTRAIN_EXAMPLES sets how many.

The parts are named in the config, so that a few pairs of workers serve all examples.
"""

import os

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional as F
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader, IterableDataset, StackDataset

from distrain import BATCH_SIZE, TorchTrainer, TrainingOperator
from distrain.trainer import controller_of
from tests.engine.test_mutations import Lookahead
from tests.parts import SEED, assert_same, dataset

SIZE, GLOBAL_BATCH, NUM_BATCHES = 29, 8, 4


def tied():
    model = nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 8), nn.Linear(8, 3))
    model[2].weight = model[0].weight
    return model


def with_unused():
    model = nn.Linear(8, 3)
    model.spare = nn.Parameter(torch.ones(2))
    return model


MODELS = {
    "mlp": lambda: nn.Sequential(nn.Linear(8, 5), nn.LayerNorm(5), nn.Tanh(), nn.Linear(5, 3)),
    "frozen": lambda: nn.Sequential(nn.Linear(8, 5).requires_grad_(False), nn.Linear(5, 3)),
    "tied": tied,
    "unused": with_unused,
}
OPTIMIZERS = {
    "nesterov": lambda p, lr: torch.optim.SGD(p, lr, momentum=0.9, nesterov=True),
    "set": lambda p, lr: torch.optim.AdamW(list(set(p)), lr, eps=1e-3),
    "groups": lambda p, lr: torch.optim.RMSprop(
        [{"params": p[:1], "weight_decay": 0.1}, {"params": p[1:]}], lr / 10, eps=1e-3
    ),
    "eager state": lambda p, lr: torch.optim.Adagrad(p, lr, eps=1e-3),
    "wrapper": lambda p, lr: Lookahead(torch.optim.SGD([q for q in p if q.requires_grad], lr)),
}
SCHEDULERS = {
    "step": lambda o: lr_scheduler.StepLR(o, 3, 0.5),
    "lambda": lambda o: lr_scheduler.LambdaLR(o, lambda step: 1 / (1 + step)),
    "cosine": lambda o: lr_scheduler.CosineAnnealingLR(o, 9, 1e-4),
    "sequential": lambda o: lr_scheduler.SequentialLR(
        o, [lr_scheduler.LinearLR(o, 0.5, total_iters=2), lr_scheduler.ExponentialLR(o, 0.9)], [2]
    ),
}


def masked(output, target):
    mask = (target != 0).float()
    return (F.cross_entropy(output, target, reduction="none") * mask).sum() / mask.sum().clamp(1)


LOSSES = {
    "mean": F.cross_entropy,
    "sum": lambda output, target: 0.1 * F.cross_entropy(output, target, reduction="sum"),
    "masked": masked,
    "weighted": lambda output, target: F.cross_entropy(output, target, torch.tensor([1, 3, 0.5])),
}


class WithLoss(nn.Module):
    def __init__(self, inner, loss):
        super().__init__()
        self.inner, self.loss = inner, loss

    def forward(self, inputs, labels):
        return {"loss": self.loss(self.inner(inputs), labels)}


def make_model(config):
    model = MODELS[config["model"]]()
    return WithLoss(model, LOSSES[config["loss"]]) if config["is_models_loss"] else model


class Stream(IterableDataset):
    def __init__(self, data):
        self.data = data

    def __iter__(self):
        return (self.data[index] for index in range(SIZE))


LOADERS = {
    "indexed": DataLoader,
    "samples": lambda data, size: DataLoader(list(Stream(data)), size),
    "stream": lambda data, size: DataLoader(Stream(data), size),
}


def make_loader(config):
    data = dataset(SIZE)
    if config["is_models_loss"]:
        data = StackDataset(inputs=data.tensors[0], labels=data.tensors[1])
    return LOADERS[config["loader"]](data, config[BATCH_SIZE])


def loss_of(model, criterion, batch):
    if isinstance(batch, dict):
        return model(**batch)["loss"]
    return criterion(model(batch[0]), batch[1])


class Styled(TrainingOperator):
    def train_batch(self, batch, batch_info):
        if self.config["style"] == "default":
            return super().train_batch(batch, batch_info)
        loss = loss_of(self.model, self.criterion, batch)
        if self.config["style"] == "helpers":
            self.backward(loss)
            self.step(self.optimizer)
        else:
            loss.backward()
            self.optimizer.step(), self.optimizer.zero_grad()
        return {"train_loss": loss}


class OwnEpoch(Styled):
    def train_epoch(self, iterator, info):
        for batch in iterator:
            self.train_batch(batch, info)
        return {}


STYLES = [(None, "default"), *((Styled, style) for style in ("default", "helpers", "plain"))]
STYLES += [(OwnEpoch, "helpers"), (OwnEpoch, "plain")]


def make_optimizer(model, config):
    return OPTIMIZERS[config["optimizer"]](list(model.parameters()), config["lr"])


CHOICES = {"model": MODELS, "optimizer": OPTIMIZERS, "scheduler": SCHEDULERS, "loader": LOADERS}
CHOICES |= {"loss": LOSSES, "is_models_loss": [False, True]}
BASE = {BATCH_SIZE: GLOBAL_BATCH, "lr": 0.05}


@pytest.fixture(scope="module")
def controller_for():
    """Gives one that has started over. Those with the same keywords are shared."""
    trainers = {}

    def started_over(config, kind, num_workers):
        if (key := (config["is_models_loss"], kind, num_workers)) not in trainers:
            trainers[key] = TorchTrainer(
                model_creator=make_model,
                data_creator=make_loader,
                optimizer_creator=make_optimizer,
                scheduler_creator=lambda optimizer, c: SCHEDULERS[c["scheduler"]](optimizer),
                scheduler_step_freq="batch",
                loss_creator=None if config["is_models_loss"] else lambda c: LOSSES[c["loss"]],
                training_operator_cls=kind,
                config=config,
                num_workers=num_workers,
                launcher="local" if num_workers > 1 else "auto",
                seed=SEED,
                use_gpu=False,
            )
        controller = controller_of(trainers[key])
        controller.start_over(config)
        controller.count_as_given(config)
        return controller

    yield started_over
    for trainer in trainers.values():
        trainer.shutdown()


def plain_weights(config, stop, new_lr):
    """From step ``stop`` on, the rates are those of a run begun with ``new_lr``."""
    torch.manual_seed(SEED)
    model = make_model(config)
    optimizers = [make_optimizer(model, config | {"lr": lr}) for lr in (config["lr"], new_lr)]
    schedulers = [SCHEDULERS[config["scheduler"]](optimizer) for optimizer in optimizers]
    for step, batch in enumerate(list(make_loader(config)) * 2):
        for group, new in zip(*(o.param_groups for o in optimizers), strict=True):
            group["lr"] = (new if step >= stop else group)["lr"]
        model.zero_grad()
        loss_of(model, LOSSES[config["loss"]], batch).backward()
        optimizers[0].step()
        for scheduler in schedulers:
            scheduler.step()
    return model.state_dict()


@pytest.mark.filterwarnings("ignore:.*lr_scheduler.step")
@settings(
    max_examples=int(os.environ.get("DISTRAIN_EXAMPLES", 25)),
    derandomize=True,
    deadline=None,
    database=None,
)
@given(
    choice=st.fixed_dictionaries({name: st.sampled_from(list(o)) for name, o in CHOICES.items()}),
    style=st.sampled_from(STYLES),
    num_workers=st.sampled_from([2, 1]),
    stop=st.integers(1, NUM_BATCHES - 1),
)
def test_workers_resumes_and_changes_give_what_a_plain_loop_gives(
    controller_for, choice, style, num_workers, stop
):
    def finish():
        results = [controller.train(None).reduced() for _ in range(2)]
        assert [result["num_samples"] for result in results] == [SIZE - stop * GLOBAL_BATCH, SIZE]
        return controller.state_dict()["models"][0]

    config = BASE | choice | {"style": style[1]}
    controller = controller_for(config, style[0], num_workers)
    controller.train(stop)
    state, unbroken = controller.state_dict(), finish()
    assert_same(unbroken, plain_weights(config, stop, config["lr"]), atol=2e-5)

    controller_for(config, style[0], num_workers).resume(state, "the state")
    assert_same(finish(), unbroken)

    controller.load(state, "the state")
    controller.reconfigure(controller.config | {"lr": 0.02})
    changed = finish()
    assert_same(changed, plain_weights(config, stop, 0.02), atol=2e-5)
    controller.load_under_config(state, "the donor", controller.config)
    assert_same(finish(), changed)

    controller_for(config | {"lr": 0.02}, style[0], num_workers).resume(state, "the state")
    assert_same(finish(), changed)
