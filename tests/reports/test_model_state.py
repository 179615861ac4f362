"""What a model keeps beside its weights outlasts a break, and validation leaves it alone."""

import pytest
import torch
from torch import nn
from torch.nn.utils import prune

from distrain import DistrainError, TorchTrainer, TrainingOperator
from tests.parts import assert_trained_like, data_creator, model_creator, optimizer_creator
from tests.reports.support import assert_resumes, by_hand, resumed, task


def quantised(config):
    from torch.ao.quantization import FakeQuantize, MovingAveragePerChannelMinMaxObserver

    by_channel = FakeQuantize(
        MovingAveragePerChannelMinMaxObserver, ch_axis=1, qscheme=torch.per_channel_affine
    )
    return nn.Sequential(FakeQuantize(), by_channel, nn.Linear(8, 3))


def test_an_observer_learns_nothing_from_validation(make_trainer):
    trainer = make_trainer(**task(model_creator=quantised))
    for _ in range(2):
        trainer.validate()
        trainer.train(num_steps=2)
    assert_trained_like(trainer, by_hand(quantised))


def test_check_reports_an_observer_that_sees_one_workers_samples():
    def observed(config):
        return nn.Sequential(quantised(config)[0], nn.Linear(8, 3))

    parts = {"data_creator": data_creator, "optimizer_creator": optimizer_creator}
    keywords = task(model_creator=observed, loss_creator=nn.CrossEntropyLoss, **parts)
    causes = {finding.experiment: finding.cause for finding in TorchTrainer.check(**keywords)}
    assert "`0` mixes the samples of a batch, and a worker has only its own" in causes["workers"]


def test_a_buffer_that_forward_assigns_anew_is_synced_and_saved(make_trainer, tmp_path):
    class Warming(nn.Linear):
        def __init__(self, config):
            super().__init__(8, 3)
            self.register_buffer("gain", torch.ones(3))

        def forward(self, x):
            self.gain = self.gain + self.training * self.bias.detach().abs()
            return super().forward(x) * self.gain

    trainer = assert_resumes(make_trainer, tmp_path, **task(model_creator=Warming, num_workers=2))
    assert_trained_like(trainer, by_hand(Warming))


class Recurrent(nn.Module):
    def __init__(self, config):
        super().__init__()
        self.cell, self.head, self.hidden = nn.GRUCell(8, 4), nn.Linear(4, 3), None

    def forward(self, x):
        hidden = self.cell(x, self.hidden)
        self.hidden = hidden.detach()
        return self.head(hidden)


class InPlace(Recurrent):
    def __init__(self, config):
        super().__init__(config)
        self.hidden = torch.zeros(12, 4)

    def forward(self, x):
        hidden = self.cell(x, self.hidden.clone())
        self.hidden.copy_(hidden.detach())
        return self.head(hidden)


class Caching(nn.Linear):
    def __init__(self, config):
        super().__init__(8, 3)
        self.key, self.table, self.gain = (0,), torch.zeros(0), config.get("gain", 1.0)

    def forward(self, x):
        if self.key != (len(x),):
            self.key, self.table = (len(x),), self.gain * torch.linspace(0, 1, len(x))[:, None]
        return super().forward(x + self.table)


class Viewing(nn.Linear):
    def __init__(self, config):
        super().__init__(8, 3)

    def forward(self, x):
        if not hasattr(self, "row"):
            self.row = self.weight.detach()[0]
        return super().forward(x + self.row)


@pytest.mark.parametrize(
    ("kind", "num_workers"),
    [(Recurrent, 1), (Recurrent, 2), (InPlace, 1), (Caching, 1), (Viewing, 1)],
)
def test_tensors_in_a_models_attributes_resume(make_trainer, tmp_path, kind, num_workers):
    keywords = task(model_creator=kind, num_workers=num_workers)
    assert_trained_like(assert_resumes(make_trainer, tmp_path, **keywords), by_hand(kind))


@pytest.mark.parametrize("kind", [Recurrent, InPlace])
@pytest.mark.parametrize("num_steps", [0, 1])
def test_an_earlier_state_takes_a_hidden_state_back(make_trainer, kind, num_steps):
    trainer = make_trainer(**task(model_creator=kind))
    for _ in range(num_steps):
        trainer.train(num_steps=1)
    state = trainer.state_dict()
    trainer.train(num_steps=2)
    trainer.load_state_dict(state)
    trainer.train()
    assert_trained_like(trainer, by_hand(kind))


def test_a_models_cache_does_not_outlast_a_change_of_config(make_trainer):
    trainer = make_trainer(**task(model_creator=Caching, config={"gain": 1.0}))
    trainer.train(num_steps=2)
    trainer.reconfigure({"gain": 3.0})
    trainer.train()
    assert trainer.apply_all_operators(lambda own: own.model.table.max().item()) == [3.0]


def test_a_hidden_state_that_the_operator_carries_resumes_on_each_worker(make_trainer, tmp_path):
    class Carrying(TrainingOperator):
        def setup(self, config):
            self.hidden = None

        def train_batch(self, batch, batch_info):
            self.model.hidden = self.hidden
            metrics = super().train_batch(batch, batch_info)
            self.hidden = self.model.hidden
            return metrics

    keywords = task(model_creator=Recurrent, training_operator_cls=Carrying, num_workers=2)
    assert_trained_like(assert_resumes(make_trainer, tmp_path, **keywords), by_hand(Recurrent))


def test_a_layer_that_training_puts_in_eval_mode_stays_there(make_trainer, tmp_path):
    def freeze(model, step):
        if step == 1:
            model[1].eval()

    class Freezing(TrainingOperator):
        def train_batch(self, batch, batch_info):
            freeze(self.model, self.global_step)
            return super().train_batch(batch, batch_info)

    keywords = task(training_operator_cls=Freezing, config={"batch_norm": True})
    trainer = assert_resumes(make_trainer, tmp_path, validates=True, **keywords)
    assert_trained_like(trainer, by_hand(lambda _: model_creator(keywords["config"]), each=freeze))


def test_such_a_mode_ends_with_the_epoch_or_a_change_of_config(make_trainer):
    class Freezing(TrainingOperator):
        def train_batch(self, batch, batch_info):
            if self.config["is_frozen"] and self.global_step < 4:
                self.model[1].eval()
            return super().train_batch(batch, batch_info)

    keywords = task(training_operator_cls=Freezing, config={"batch_norm": True, "is_frozen": True})
    waiting, changed = make_trainer(**keywords), make_trainer(**keywords)
    waiting.fit(2)
    changed.train(num_steps=1)
    changed.reconfigure({"is_frozen": False})
    changed.train()
    counts = [each.get_model()[1].num_batches_tracked.item() for each in (waiting, changed)]
    assert counts == [4, 3]


@pytest.mark.parametrize("by_hook", [False, True])
def test_a_flag_for_what_a_load_does_not_bring_back_is_left_out(make_trainer, tmp_path, by_hook):
    class Preparing(nn.Sequential):
        def __init__(self, config):
            super().__init__(nn.Linear(8, 3))
            self.is_ready, self.finish = False, None

        def forward(self, x):
            if not self.is_ready and by_hook:
                self[0].register_forward_hook(lambda module, inputs, output: output.tanh())
            elif not self.is_ready:
                self.finish = torch.tanh
            self.is_ready = True
            return self[0](x) if by_hook else self.finish(self[0](x))

    assert_resumes(make_trainer, tmp_path, **task(model_creator=Preparing))


def test_a_flag_that_training_has_set_resumes(make_trainer, tmp_path):
    class SelfScaling(nn.Linear):
        def __init__(self, config):
            super().__init__(8, 3)
            self.is_scaled = False

        def forward(self, x):
            if not self.is_scaled:
                self.weight.data /= super().forward(x).std().item()
                self.is_scaled = True
            return super().forward(x)

    trainer = assert_resumes(make_trainer, tmp_path, **task(model_creator=SelfScaling))
    assert_trained_like(trainer, by_hand(SelfScaling))


class Merging(nn.Linear):
    """An adapter that is added to the frozen weight for as long as it is in eval mode."""

    def __init__(self, config):
        super().__init__(8, 3)
        self.weight.requires_grad_(False)
        self.delta, self.is_merged = nn.Parameter(torch.zeros(3, 8)), False

    def train(self, mode=True):
        if self.is_merged == mode:
            self.weight.data += -self.delta.data if mode else self.delta.data
            self.is_merged = not mode
        return super().train(mode)

    def forward(self, x):
        return super().forward(x) + (0 if self.is_merged else x @ self.delta.T)


def test_an_adapter_that_eval_has_merged_is_not_added_twice(make_trainer, tmp_path):
    trainer = make_trainer(**task(model_creator=Merging))
    trainer.train(num_steps=2)
    loss = trainer.validate()["val_loss"]
    successor = resumed(make_trainer, trainer, tmp_path, **task(model_creator=Merging))
    assert successor.validate()["val_loss"] == pytest.approx(loss)
    successor.train()
    assert_trained_like(successor, by_hand(Merging))


def test_pruning_during_training_accumulates_and_a_load_names_it(make_trainer, tmp_path):
    def thin_out(model, step):
        if step in (1, 3):
            prune.l1_unstructured(model[0], "weight", 0.3)

    class Pruning(TrainingOperator):
        def train_batch(self, batch, batch_info):
            thin_out(self.model, self.global_step)
            return super().train_batch(batch, batch_info)

    trainer = make_trainer(**task(training_operator_cls=Pruning))
    trainer.train(num_steps=2)
    with pytest.raises(DistrainError, match="weight_orig"):
        resumed(make_trainer, trainer, tmp_path, **task(training_operator_cls=Pruning))
    trainer.train()
    assert_trained_like(trainer, by_hand(model_creator, each=thin_out))
