"""Each parameter gets the gradient that one plain process would give it."""

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import CheckpointFunction, checkpoint

from distrain import DistrainError, TrainingOperator
from tests.parts import SYNCS, assert_trained_like, model_creator
from tests.reports.support import batches, by_hand, cross_entropy, task

on_each_sync = pytest.mark.parametrize("sync", SYNCS.values(), ids=SYNCS)


@on_each_sync
def test_complex_weights_keep_their_imaginary_gradient(make_trainer, sync):
    class Spectral(nn.Module):
        def __init__(self, config):
            super().__init__()
            self.mix, self.head = nn.Linear(5, 5, dtype=torch.cfloat), nn.Linear(8, 3)

        def forward(self, x):
            return self.head(torch.fft.irfft(self.mix(torch.fft.rfft(x))))

    def clipping(model, config):
        optimizer = torch.optim.Adam(model.parameters(), 0.01, eps=1e-3)
        parameters = list(model.parameters())
        clip = torch.nn.utils.clip_grad_norm_
        optimizer.register_step_pre_hook(lambda *_: clip(parameters, 0.3) and None)
        return optimizer

    trainer = make_trainer(
        **task(model_creator=Spectral, num_workers=2, clip_grad_norm=0.3, **sync),
        optimizer_creator=lambda model, _: torch.optim.Adam(model.parameters(), 0.01, eps=1e-3),
    )
    trainer.train()
    assert_trained_like(trainer, by_hand(Spectral, make_optimizer=clipping))


@on_each_sync
def test_a_layer_that_only_an_earlier_batch_of_the_step_uses_is_synced(make_trainer, sync):
    class Routed(nn.Module):
        def __init__(self, config):
            super().__init__()
            self.heads, self.calls = nn.ModuleList(nn.Linear(8, 3) for _ in range(2)), 0

        def forward(self, x):
            self.calls += self.training
            return self.heads[self.calls % 2](x)

    def of_both(model, pair):
        return sum(cross_entropy(model, batch) for batch in pair) / 2

    trainer = make_trainer(
        **task(model_creator=Routed, num_workers=2, accumulate_batches=2, **sync)
    )
    trainer.train()
    assert_trained_like(trainer, by_hand(Routed, [batches()[:2], batches()[2:]], of_both))


def test_a_gradient_penalty_that_leaves_out_the_last_bias_is_synced(make_trainer):
    def penalty(model, batch):
        inputs = batch[0].clone().requires_grad_()
        (slope,) = torch.autograd.grad(model(inputs).sum(), inputs, create_graph=True)
        return (slope.norm(dim=1) - 1).square().mean()

    class Critic(TrainingOperator):
        def train_batch(self, batch, batch_info):
            self.backward(penalty(self.model, batch))
            self.step(self.optimizer)

    trainer = make_trainer(**task(training_operator_cls=Critic, num_workers=2))
    trainer.train()
    assert_trained_like(trainer, by_hand(model_creator, loss_of=penalty))


@on_each_sync
def test_a_model_that_is_converted_and_back_stays_synced(make_trainer, sync):
    trainer = make_trainer(**task(num_workers=2, **sync))
    trainer.train(num_steps=2)
    trainer.apply_all_operators(lambda operator: operator.model.double().float() and None)
    trainer.train()
    assert_trained_like(trainer, by_hand(model_creator))


def test_a_static_graph_is_synced_under_accumulation(make_trainer):
    options = {"ddp_args": {"static_graph": True}, "accumulate_batches": 2}
    trainer = make_trainer(**task(num_workers=2, **options))
    trainer.train()
    assert_trained_like(trainer, by_hand(model_creator, batches(size=24)))


def test_a_pass_without_gradients_does_not_cut_off_the_next_under_autocast(make_trainer):
    class Recycling(nn.Module):
        def __init__(self, config):
            super().__init__()
            self.body, self.head = nn.Linear(8, 8), nn.Linear(8, 3)

        def forward(self, x):
            with torch.no_grad():
                first = self.body(x)
            return self.head(self.body(x + first))

    def uncached(model, batch):
        with torch.autocast("cpu", torch.bfloat16, cache_enabled=False):
            return cross_entropy(model, batch)

    trainer = make_trainer(**task(model_creator=Recycling, precision="bf16"))
    trainer.train()
    assert_trained_like(trainer, by_hand(Recycling, loss_of=uncached), atol=1e-3)


class Checkpointed(nn.Module):
    def __init__(self, config):
        super().__init__()
        self.stem = nn.Linear(8, 8).requires_grad_(False)
        self.adapter, self.head = nn.Linear(8, 8), nn.Linear(8, 3)

    def forward(self, x):
        x = checkpoint(self.stem, x, use_reentrant=True)
        return self.head(checkpoint(self.adapter, x, use_reentrant=True))


def test_the_trainers_own_checkpointing_trains_blocks_behind_a_frozen_stem(make_trainer):
    def adapted(config):
        blocks = (nn.Sequential(nn.Linear(8, 8), nn.Tanh()) for _ in range(2))
        return nn.Sequential(nn.Linear(8, 8).requires_grad_(False), nn.Sequential(*blocks))

    trainer = make_trainer(**task(model_creator=adapted, activation_checkpointing=True))
    trainer.train()
    assert_trained_like(trainer, by_hand(adapted))


@pytest.mark.parametrize("num_workers", [1, 2])
def test_a_reentrant_checkpoint_behind_frozen_layers_trains_its_weights(make_trainer, num_workers):
    def unchecked(model, batch):
        return cross_entropy(nn.Sequential(model.stem, model.adapter, model.head), batch)

    trainer = make_trainer(**task(model_creator=Checkpointed, num_workers=num_workers))
    trainer.train()
    assert_trained_like(trainer, by_hand(Checkpointed, loss_of=unchecked))
    assert "apply" not in vars(CheckpointFunction)


def test_recomputed_blocks_see_the_buffers_of_their_first_pass(make_trainer):
    def normed(config):
        def block():
            layer = nn.utils.parametrizations.spectral_norm(nn.Linear(8, 8))
            return nn.Sequential(layer, nn.BatchNorm1d(8), nn.Tanh())

        return nn.Sequential(block(), block(), nn.Linear(8, 3))

    trainer = make_trainer(**task(model_creator=normed, activation_checkpointing=True))
    trainer.train()
    assert_trained_like(trainer, by_hand(normed))


def test_a_layer_that_setup_replaces_is_not_left_untrained(make_trainer):
    class Resizing(TrainingOperator):
        def setup(self, config):
            self.model[-1] = nn.Linear(16, 3)

    with pytest.raises(DistrainError, match=r"4.weight.*model_creator"):
        make_trainer(**task(training_operator_cls=Resizing)).train()


def test_rows_that_a_lookup_renormalises_never_differ_in_silence(make_trainer):
    class Lookup(nn.Module):
        def __init__(self, config):
            super().__init__()
            self.table = nn.Embedding(40, 3, max_norm=1.0)

        def forward(self, x):
            return self.table((x[:, 0] * 8 + 20).long().clamp(0, 39))

    trainer = make_trainer(**task(model_creator=Lookup, num_workers=2))
    with pytest.raises(DistrainError, match=r"table.weight"):
        trainer.train()


@on_each_sync
def test_a_sparse_table_may_go_unused(make_trainer, sync):
    class Tables(nn.Module):
        def __init__(self, config):
            super().__init__()
            self.used, self.spare = (nn.Embedding(4, 3, sparse=True) for _ in range(2))

        def forward(self, x):
            return self.used(x[:, :4].argmax(1))

    def sparse_adam(model, config):
        return torch.optim.SparseAdam(model.parameters(), 0.1)

    keywords = task(model_creator=Tables, optimizer_creator=sparse_adam, num_workers=2, **sync)
    trainer = make_trainer(**keywords)
    trainer.train()
    assert_trained_like(trainer, by_hand(Tables, make_optimizer=sparse_adam))


@pytest.mark.parametrize("num_workers", [1, 2])
def test_weights_with_odd_strides_get_adams_update(make_trainer, num_workers):
    class Strided(nn.Module):
        def __init__(self, config):
            super().__init__()
            self.thin = nn.Parameter(torch.randn(3, 1, 8))
            self.turned = nn.Parameter(torch.randn(8, 8).T)
            self.sliced = nn.Parameter(torch.randn(8, 2)[:, 0])

        def forward(self, x):
            x = (x @ self.turned * self.sliced).expand(3, -1, -1)
            return torch.bmm(x, self.thin.mT).squeeze(2).T

    def adam(model, config):
        return torch.optim.Adam(model.parameters(), 0.01)

    keywords = task(model_creator=Strided, optimizer_creator=adam, num_workers=num_workers)
    trainer = make_trainer(**keywords)
    trainer.train()
    assert_trained_like(trainer, by_hand(Strided, make_optimizer=adam))
