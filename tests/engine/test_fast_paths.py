"""Each fast path gives what its absence gives, and steps aside where it might not."""

import copy
import platform
import warnings

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, Subset, TensorDataset, default_collate

from distrain import AverageMeterCollection, TrainingOperator
from distrain.fast_paths import whole_batches
from distrain.metrics.meters import Deferred, Ratio
from tests import parts
from tests.parts import SYNCS, PlainBackward, PlainLoop, assert_same, assert_trained_like, learned


def convolutional(config):
    return nn.Sequential(
        *(nn.Conv2d(1, 4, 3, padding=1), nn.ReLU(inplace=True), nn.MaxPool2d(2), nn.Dropout(0.2)),
        *(nn.Conv2d(4, 4, 3, padding=1, bias=False), nn.BatchNorm2d(4), nn.ReLU(), nn.MaxPool2d(2)),
        *(Viewing(), nn.Linear(16, 3)),
    )


class Viewing(nn.Module):
    def forward(self, images):
        return images.view(len(images), -1)  # which fails with the channels last


def image_loaders(config):
    generator = torch.Generator().manual_seed(0)
    images = torch.randn(50, 1, 8, 8, generator=generator)
    dataset = TensorDataset(images, images[:, 0, 0, :3].argmax(1))
    return DataLoader(Subset(dataset, range(45)), 6, shuffle=True), DataLoader(dataset, 7)


IMAGES = {"model_creator": convolutional, "data_creator": image_loaders, "config": {}}


def fast_paths(trainer):
    return set(trainer.train(profile=True)["profile"]["fast_paths"]) - {"allocator"}


@pytest.mark.parametrize(
    "workers", [{}, *({"num_workers": 2, **sync} for sync in SYNCS.values())], ids=["one", *SYNCS]
)
@pytest.mark.parametrize("optimizer", [torch.optim.AdamW, parts.optimizer_creator])
def test_on_equals_off(make_trainer, workers, optimizer):
    outcomes = []
    for is_on in (True, False):
        trainer = make_trainer(**IMAGES, **workers, optimizer_creator=optimizer, fast_paths=is_on)
        paths = fast_paths(trainer)
        results = trainer.train(), trainer.validate()
        state = trainer.state_dict()
        outcomes.append((paths, results, learned(state), state["optimizers"][0]["param_groups"]))
        trainer.shutdown()
    on, off = outcomes
    usual = {"whole_batches", "channels_last", "deferred_metrics", "fused_optimizer"}
    assert (on[0], off[0]) == (usual | ({"gradient_views"} if workers else set()), set())
    assert_same(on[1:3], off[1:3], atol=1e-5)
    assert on[3] == off[3]


def test_only_workers_of_their_own_tune_the_allocator(make_trainer):
    for num_workers in (1, 2):
        profile = make_trainer(num_workers=num_workers).train(1, profile=True)["profile"]
        expected = num_workers == 2 and platform.libc_ver()[0] == "glibc"
        assert ("allocator" in profile["fast_paths"]) == expected


class OwnAdam(torch.optim.Adam):
    pass


@pytest.mark.parametrize(
    "create",
    [
        lambda model, config: torch.optim.Adam(model.parameters(), foreach=True),
        lambda model, config: torch.optim.Adam(model.parameters(), fused=False),
        lambda model, config: torch.optim.Adam(model.parameters(), lr=torch.tensor(0.01)),
        lambda model, config: OwnAdam(model.parameters()),
    ],
)
def test_a_chosen_implementation_is_not_fused(make_trainer, create):
    assert "fused_optimizer" not in fast_paths(make_trainer(optimizer_creator=create))


def test_moments_from_another_layout_are_fused_rightly(make_trainer):
    def flattening(config):
        return nn.Sequential(*convolutional(config)[:-2], nn.Flatten(), nn.Linear(16, 3))

    keywords = IMAGES | {"model_creator": flattening, "optimizer_creator": torch.optim.Adam}
    first = make_trainer(**keywords)
    first.train()
    keywords["model_creator"] = lambda c: flattening(c).to(memory_format=torch.channels_last)
    on, off = (make_trainer(**keywords, fast_paths=is_on) for is_on in (True, False))
    for trainer in (on, off):
        trainer.load_state_dict(first.state_dict())
    assert "fused_optimizer" in fast_paths(on) - fast_paths(off)
    assert_same(learned(on.state_dict()), learned(off.state_dict()), atol=1e-5)


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (torch.optim.Adam, {"amsgrad": True, "weight_decay": 0.1}),
        (torch.optim.AdamW, {"maximize": True}),
        (torch.optim.SGD, {}),
        (torch.optim.SGD, {"momentum": 0.9, "nesterov": True, "weight_decay": 0.1}),
    ],
)
def test_the_kernel_gives_the_bits_of_step_although_the_state_changes(make_trainer, kind, options):
    def meddle(optimizer, step):
        optimizer.param_groups[0]["lr"] *= 0.9
        if step == 3:
            optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))
        elif step == 5:
            optimizer.state.clear()
        elif step == 7:
            weight = optimizer.param_groups[0]["params"][0]
            weight.data = weight.data / 2

    class Meddles(TrainingOperator):
        def train_batch(self, batch, batch_info):
            meddle(self.optimizer, self.global_step)
            return super().train_batch(batch, batch_info)

    trainer = make_trainer(
        optimizer_creator=lambda model, _: kind(model.parameters(), 0.01, **options),
        training_operator_cls=Meddles,
    )
    plain = PlainLoop()
    plain.optimizer = kind(plain.model.parameters(), 0.01, **options, fused=True)
    for step, batch in enumerate(parts.data_creator({})[0]):
        meddle(plain.optimizer, step)
        plain.train([batch])
    trainer.train()
    assert_trained_like(trainer, plain.model, atol=0)


def test_a_parameter_that_joins_late_gets_its_momentum(make_trainer):
    class Late(PlainBackward):
        def train_batch(self, batch, batch_info):
            self.model[0].requires_grad_(self.global_step > 2)
            return super().train_batch(batch, batch_info)

    on, off = (make_trainer(training_operator_cls=Late, fast_paths=flag) for flag in (True, False))
    assert "fused_optimizer" in fast_paths(on) - fast_paths(off)
    assert_same(learned(on.state_dict()), learned(off.state_dict()), atol=1e-6)


def test_a_hook_that_changes_gradients_gets_its_own(make_trainer):
    def halve(optimizer, *_):
        for parameter in optimizer.param_groups[0]["params"]:
            parameter.grad.mul_(0.5)

    def create(model, config):
        optimizer = parts.optimizer_creator(model, config)
        optimizer.register_step_pre_hook(halve)
        return optimizer

    trainer, plain = make_trainer(optimizer_creator=create, num_workers=2), PlainLoop()
    plain.optimizer.register_step_pre_hook(halve)
    plain.train()
    assert not {"gradient_views", "fused_optimizer"} & fast_paths(trainer)
    assert_trained_like(trainer, plain.model)


def test_gradients_that_no_optimizer_clears_add_up_as_in_one_process(make_trainer):
    def create(model, config):
        return parts.optimizer_creator(model[-1], config)

    gradients = []
    for num_workers in (1, 2):
        trainer = make_trainer(optimizer_creator=create, num_workers=num_workers)
        trainer.train()
        gradients += trainer.apply_all_operators(lambda operator: operator.model[0].weight.grad)
    assert_same(gradients[1:], gradients[:1] * 2, atol=1e-5)


def test_hooks_see_the_usual_layout_and_order_and_copies_carry_nothing(make_trainer):
    class Looking(TrainingOperator):
        def setup(self, config):
            self.seen = []
            self.model[6].register_forward_hook(lambda *call: self.seen.append(call[2].view(-1)))

    trainer = make_trainer(**IMAGES, training_operator_cls=Looking)
    trainer.train(1)
    ((seen, model),) = trainer.apply_all_operators(lambda o: (o.seen, o.model))
    assert len(seen[0]) == 6 * 4 * 4 * 4 and "forward" not in vars(copy.copy(model))


def test_an_override_gets_plain_numbers_from_the_default_step(make_trainer):
    class Doubling(TrainingOperator):
        def train_batch(self, batch, batch_info):
            metrics = super().train_batch(batch, batch_info)
            return metrics | {"double": metrics["train_loss"] * 2}

    result = make_trainer(training_operator_cls=Doubling).train()
    assert result["double"] == pytest.approx(2 * result["train_loss"])


def test_deferred_metrics_equal_those_read_at_once():
    late, soon = AverageMeterCollection(), AverageMeterCollection()
    for step in range(1200):
        value = Ratio.of(step / 4, 3.0)
        late.update({"loss": Deferred(torch.tensor(value), 3.0) if step % 7 else value}, n=2)
        soon.update({"loss": value}, n=2)
    assert late.summary() == soon.summary()


@pytest.mark.parametrize("indices", [[3, 0, 3], [-1, 2], [torch.tensor(1), 2]])
@pytest.mark.parametrize("rows", [None, [4, 1, -2, 0], torch.tensor([4, 1, 3, 0])])
def test_a_whole_batch_is_what_collating_gives(indices, rows):
    images = torch.rand(5, 3, 2, 2).to(memory_format=torch.channels_last)
    dataset = TensorDataset(images, torch.arange(5), torch.rand(5) > 0.5)
    dataset = dataset if rows is None else Subset(dataset, rows)
    expected = default_collate([dataset[index] for index in indices])
    actual = whole_batches.whole_batch(dataset, indices)
    assert type(actual) is type(expected)
    torch.testing.assert_close(actual, expected, check_stride=True)


def test_a_data_set_or_a_collate_of_ones_own_is_called():
    class Noisy(TensorDataset):
        pass

    plain = TensorDataset(torch.zeros(4))
    assert whole_batches.can_take_whole_batches(DataLoader(plain))
    assert not whole_batches.can_take_whole_batches(DataLoader(Noisy(torch.zeros(4))))
    assert not whole_batches.can_take_whole_batches(DataLoader(plain, collate_fn=list))


class Checkpointed(nn.Module):
    def __init__(self, block, times, use_reentrant):
        super().__init__()
        self.block, self.times, self.use_reentrant = block, times, use_reentrant

    def forward(self, value):
        for _ in range(self.times):
            value = checkpoint(self.block, value, use_reentrant=self.use_reentrant)
        return value


def conv_block(inputs=1, pool=2):
    return nn.Conv2d(inputs, 4, 3, padding=1), nn.ReLU(), nn.MaxPool2d(pool)


def viewing_gradients():
    layers = (*conv_block(), nn.Identity(), *conv_block(4))
    for weight in (layers[0].weight, layers[4].weight):
        weight.register_hook(lambda gradient: gradient.view(4, -1).view_as(gradient))
    return layers


AWKWARD = {
    "checkpointed": lambda: [Checkpointed(nn.Sequential(*conv_block()), 1, False)],
    "checkpointed twice": lambda: [*conv_block(), Checkpointed(nn.Conv2d(4, 4, 1), 2, True)],
    "pooled to a point": lambda: [*conv_block(pool=8), nn.ConvTranspose2d(4, 4, 2), nn.Dropout()],
    "in place after pooling": lambda: [*conv_block(pool=8), nn.Dropout(inplace=True)],
    "in place in a conv block": lambda: [*conv_block(), nn.LeakyReLU(inplace=True)],
    "gradient hooks": viewing_gradients,
}


@pytest.mark.parametrize("name", AWKWARD)
def test_awkward_models_train_alike(make_trainer, name):
    def model_creator(config, make_layers=AWKWARD[name]):
        model = nn.Sequential(*make_layers(), Viewing(), nn.LazyLinear(3))
        with torch.no_grad(), warnings.catch_warnings(action="ignore"):
            model(torch.zeros(1, 1, 8, 8))
        return model

    states = []
    for is_on in (True, False):
        keywords = IMAGES | {"model_creator": model_creator, "fast_paths": is_on}
        with make_trainer(**keywords, num_workers=2) as trainer:
            trainer.train()
            states.append(learned(trainer.state_dict()))
    assert_same(*states, atol=1e-5)


def test_a_fused_step_counts_as_a_change_in_place(make_trainer):
    trainer = make_trainer(optimizer_creator=torch.optim.Adam)
    (square,) = trainer.apply_all_operators(
        lambda operator: operator.model[0].weight.square().sum()
    )
    assert "fused_optimizer" in fast_paths(trainer)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        square.backward()
