"""N workers give what one gives, with either gradient sync."""

import os

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, TensorDataset

from distrain import BATCH_SIZE, RunError, TrainingOperator
from distrain.parallel.gradients import gradient_weights
from tests.parts import (
    SEED,
    SYNCS,
    PlainBackward,
    PlainLoop,
    assert_same,
    assert_trained_like,
    data_creator,
    dataset,
    mean_loss,
    weights_by_rank,
)

either_sync = pytest.mark.parametrize("sync", SYNCS)


@either_sync
@pytest.mark.parametrize("num_workers", [1, 2, 3])
def test_workers_match_a_plain_loop_on_1001_samples(make_trainer, num_workers, sync):
    config = {"size": 1001, BATCH_SIZE: 50}
    trainer = make_trainer(config=config, num_workers=num_workers, **SYNCS[sync])
    plain = PlainLoop(config)
    for _ in range(2):
        result, losses = trainer.train(profile=True), plain.train()

    assert result["profile"]["gradient_sync"] == (sync if num_workers > 1 else "none")
    assert (result["num_samples"], result["batch_count"]) == (1001, 21)
    assert result["train_loss"] == pytest.approx(mean_loss(losses), abs=1e-5)
    assert result["last_train_loss"] == pytest.approx(losses[-1][0], abs=1e-5)
    assert_trained_like(trainer, plain.model)

    inputs, target = dataset(1001, seed=1).tensors
    output, scores = plain.model(inputs), trainer.validate()
    assert scores["num_samples"] == 1001
    assert scores["val_loss"] == pytest.approx(plain.criterion(output, target).item(), abs=1e-5)
    assert scores["val_accuracy"] == pytest.approx((output.argmax(1) == target).sum().item() / 1001)


@either_sync
def test_a_plain_backward_in_an_override_is_weighted_and_synced(make_trainer, sync):
    config = {"size": 49, BATCH_SIZE: 8}  # 3 + 3 + 2, and at last one sample for three workers
    trainer = make_trainer(
        config=config, num_workers=3, training_operator_cls=PlainBackward, **SYNCS[sync]
    )
    plain = PlainLoop(config)
    result = trainer.train()
    assert result["train_loss"] == pytest.approx(mean_loss(plain.train()), abs=1e-5)
    assert result["num_samples"] == 49
    assert_trained_like(trainer, plain.model)


@either_sync
@pytest.mark.parametrize(
    "options",
    [
        {"reduction": "sum"},
        {"weight": torch.tensor([0.2, 1.0, 5.0])},
        {"ignore_index": 1},
        {"weight": torch.tensor([0.2, 1.0, 5.0]), "ignore_index": 0, "label_smoothing": 0.1},
    ],
    ids=["sum", "weight", "ignore_index", "all"],
)
def test_a_loss_with_its_own_denominator_is_that_of_one_process(make_trainer, sync, options):
    config = {"size": 96, BATCH_SIZE: 8, "lr": 0.02}
    trainer = make_trainer(config=config | options, num_workers=3, **SYNCS[sync])
    plain = PlainLoop(config, criterion=nn.CrossEntropyLoss(**options))
    assert trainer.train()["train_loss"] == pytest.approx(mean_loss(plain.train()), abs=1e-5)
    assert_trained_like(trainer, plain.model)
    losses = [
        (plain.criterion(plain.model(x), y).item(), plain.count(y))
        for x, y in data_creator(config)[1]
    ]
    assert trainer.validate()["val_loss"] == pytest.approx(mean_loss(losses), abs=1e-5)


class Awkward(nn.Module):
    """Tied, frozen, unused and double-precision weights, and a branch that few samples take."""

    def __init__(self, config):
        super().__init__()
        self.first, self.tied, self.frozen = nn.Linear(8, 8), nn.Linear(8, 8), nn.Linear(8, 8)
        self.tied.weight = self.first.weight
        self.frozen.requires_grad_(False)
        self.unused, self.rare, self.out = nn.Linear(8, 8), nn.Linear(8, 3), nn.Linear(8, 3)
        self.gain = nn.Parameter(torch.ones(3, dtype=torch.float64))

    def forward(self, inputs):
        output = self.out(self.frozen(self.tied(self.first(inputs).tanh()))) * self.gain.float()
        is_rare = inputs[:, :1] > 1.3
        return output + is_rare * self.rare(inputs) if is_rare.any() else output


@either_sync
@pytest.mark.parametrize("operator", [None, PlainBackward])
def test_unused_frozen_and_tied_weights_train_as_on_one_worker(make_trainer, sync, operator):
    trainer = make_trainer(
        model_creator=Awkward, num_workers=2, training_operator_cls=operator, **SYNCS[sync]
    )
    plain = PlainLoop(make_model=Awkward)
    trainer.train()
    plain.train()
    assert_trained_like(trainer, plain.model)
    moments = trainer.state_dict()["optimizers"][0]["state"]
    assert moments.keys() == plain.optimizer.state_dict()["state"].keys()


@either_sync
def test_a_layer_that_is_unfrozen_later_is_synced(make_trainer, sync):
    trainer = make_trainer(model_creator=Awkward, num_workers=2, **SYNCS[sync])
    plain = PlainLoop(make_model=Awkward)
    for _ in range(2):
        trainer.train()
        plain.train()
        trainer.apply_all_operators(lambda operator: operator.model.frozen.requires_grad_())
        plain.model.frozen.requires_grad_()
    assert_trained_like(trainer, plain.model)


class Recomputing(nn.Module):
    def __init__(self, config):
        super().__init__()
        self.first, self.middle, self.out = nn.Linear(8, 8), nn.Linear(8, 8), nn.Linear(8, 3)
        self.is_reentrant = config["reentrant"]

    def forward(self, inputs):
        return self.out(
            checkpoint(self.middle, self.first(inputs), use_reentrant=self.is_reentrant)
        )


@either_sync
@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing_is_synced(make_trainer, sync, reentrant):
    config = {BATCH_SIZE: 12, "reentrant": reentrant}
    trainer = make_trainer(model_creator=Recomputing, config=config, num_workers=2, **SYNCS[sync])
    plain = PlainLoop(config, make_model=Recomputing)
    trainer.train()
    plain.train()
    assert_trained_like(trainer, plain.model)


@either_sync
@pytest.mark.parametrize("operator", [None, PlainBackward])
def test_sparse_gradients_are_synced(make_trainer, sync, operator):
    def make_model(config):
        return nn.Sequential(nn.EmbeddingBag(40, 4, sparse=True), nn.Linear(4, 3))

    def make_loader(config):
        words = torch.randint(40, (49, 3), generator=torch.Generator().manual_seed(0))
        return DataLoader(TensorDataset(words, words[:, 0] % 3), config[BATCH_SIZE])

    trainer = make_trainer(
        model_creator=make_model,
        data_creator=make_loader,
        training_operator_cls=operator,
        num_workers=2,
        **SYNCS[sync],
    )
    plain = PlainLoop(make_model=make_model)
    trainer.train()
    plain.train(make_loader({BATCH_SIZE: 12}))
    assert_trained_like(trainer, plain.model)


def two_models(config):
    return nn.Linear(8, 8), nn.Sequential(nn.Linear(8, 4), nn.Tanh(), nn.Linear(4, 1))


def two_optimizers(models, config):
    return [torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.5) for model in models]


def adversarial_step(models, optimizers, real, backward, step):
    (generator, critic), (for_generator, for_critic) = models, optimizers
    fake = generator(real.flip(1))
    for_critic.zero_grad()
    real_loss, fake_loss = -critic(real).mean(), critic(fake.detach()).mean()
    backward(real_loss)
    backward(fake_loss)
    step(for_critic)
    for_generator.zero_grad()
    backward(-critic(fake).mean())
    step(for_generator)


class Adversarial(TrainingOperator):
    def train_batch(self, batch, batch_info):
        backward = torch.Tensor.backward if self.config["plain"] else self.backward
        adversarial_step(self.models, self.optimizers, batch[0], backward, self.step)


@either_sync
@pytest.mark.parametrize("plain", [False, True])
def test_two_models_with_several_backward_passes_match_one_process(make_trainer, sync, plain):
    trainer = make_trainer(
        model_creator=two_models,
        optimizer_creator=two_optimizers,
        loss_creator=None,
        training_operator_cls=Adversarial,
        config={BATCH_SIZE: 11, "plain": plain},
        num_workers=2,
        **SYNCS[sync],
    )
    trainer.train()
    torch.manual_seed(SEED)
    models = two_models({})
    optimizers = two_optimizers(models, {})
    for real, _ in data_creator({BATCH_SIZE: 11})[0]:
        adversarial_step(models, optimizers, real, torch.Tensor.backward, lambda o: o.step())
    for trained, expected in zip(trainer.get_model(), models, strict=True):
        assert_same(trained.state_dict(), expected.state_dict(), atol=1e-5)


@either_sync
@pytest.mark.parametrize("width", [16, 20_000], ids=["small", "beyond one message"])
def test_validation_scores_the_batch_norm_model_that_get_model_returns(make_trainer, sync, width):
    # The last batch has 3 samples, which two workers would split into 2 and 1.
    config = {"batch_norm": True, "size": 51, BATCH_SIZE: 12, "width": width, "lr": 1 / width}
    trainer = make_trainer(config=config, num_workers=2, **SYNCS[sync])
    assert trainer.train()["num_samples"] == 51
    model = trainer.get_model().eval()
    assert model[1].num_batches_tracked == 5
    assert_trained_like(trainer, model, atol=0)
    inputs, target = dataset(51, seed=1).tensors
    expected = nn.functional.cross_entropy(model(inputs), target).item()
    assert trainer.validate()["val_loss"] == pytest.approx(expected, abs=1e-5)


def test_workers_start_from_rank_0_whatever_the_creator_draws(make_trainer):
    def unseeded(config):
        torch.manual_seed(os.getpid())
        return nn.Linear(8, 3)

    assert_same(*weights_by_rank(make_trainer(model_creator=unseeded, num_workers=2)))


@either_sync
def test_a_worker_that_skips_a_backward_pass_is_an_error(make_trainer, sync):
    class Skipping(TrainingOperator):
        def train_batch(self, batch, batch_info):
            if (self.world_rank, batch_info["batch_idx"]) != (1, 2):
                return super().train_batch(batch, batch_info)
            return {}

    trainer = make_trainer(training_operator_cls=Skipping, num_workers=2, **SYNCS[sync])
    with pytest.raises(RunError, match=r"out of step.*step 2"):
        trainer.train()


def test_wrap_ddp_false_leaves_the_sync_to_the_user(make_trainer):
    class OwnDdp(PlainBackward):
        def setup(self, config):
            self.model = nn.parallel.DistributedDataParallel(self.model)

    apart = make_trainer(num_workers=2, wrap_ddp=False)
    apart.train()
    first, second = weights_by_rank(apart)
    assert not torch.equal(first["0.weight"], second["0.weight"])
    apart.shutdown()

    config = {"size": 96, BATCH_SIZE: 12}
    own = make_trainer(config=config, num_workers=2, wrap_ddp=False, training_operator_cls=OwnDdp)
    plain = PlainLoop(config)
    own.train()
    plain.train()
    assert_same(own.get_model().state_dict(), plain.model.state_dict(), atol=1e-5)


def test_without_shared_memory_the_workers_fall_back_to_ddp(make_trainer):
    def refuse_memory():
        def no_space(*_):
            raise OSError(28, "No space left on device")

        os.real_fallocate, os.posix_fallocate = os.posix_fallocate, no_space

    trainer = make_trainer(num_workers=2, initialization_hook=refuse_memory)
    trainer.apply_all_workers(lambda: setattr(os, "posix_fallocate", os.real_fallocate))
    plain = PlainLoop()
    plain.train()
    assert trainer.train(profile=True)["profile"]["gradient_sync"] == "ddp"
    assert_trained_like(trainer, plain.model)


def test_shared_memory_needs_no_memfd_create_in_os_which_condas_python_lacks(make_trainer):
    trainer = make_trainer(
        num_workers=2, initialization_hook=lambda: vars(os).pop("memfd_create", None)
    )
    plain = PlainLoop()
    plain.train()
    assert trainer.train(profile=True)["profile"]["gradient_sync"] == "shared_memory"
    assert_trained_like(trainer, plain.model)


def test_weights_follow_the_counts():
    assert gradient_weights([3, 1, 0], is_sum=False) == [0.75, 0.25, 0]
    assert gradient_weights([3, 1, 0], is_sum=True) == [1, 1, 0]
    assert gradient_weights([0, 0], is_sum=False) == [0.5, 0.5]
