"""ema_decay against torch's AveragedModel."""

import os
import signal

import pytest
import safetensors.torch
import torch
from torch import nn
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn
from torch.utils.data import DataLoader

from distrain import BATCH_SIZE, ArgumentError, CheckpointError, TrainingOperator
from distrain.trainer import controller_of
from tests.parts import PlainBackward, PlainLoop, assert_same, data_creator, dataset, model_creator

DECAY = 0.8


def reference(config=None, batches=None, before_step=lambda loop, index: None):
    loop = PlainLoop(config)
    average = AveragedModel(loop.model, multi_avg_fn=get_ema_multi_avg_fn(DECAY))
    for index, batch in enumerate(batches or data_creator(config or {})[0]):
        before_step(loop, index)
        loop.train([batch])
        average.update_parameters(loop.model)
    return loop.model, average.module.eval()


@pytest.mark.parametrize(
    "keywords",
    [
        {},
        {"training_operator_cls": PlainBackward},
        {"num_workers": 2, "accumulate_batches": 2, "config": {BATCH_SIZE: 6}},
    ],
)
def test_what_is_scored_predicted_and_exported_is_the_average(make_trainer, tmp_path, keywords):
    latest, average = reference()
    trainer = make_trainer(ema_decay=DECAY, **keywords)
    assert trainer.train()["num_updates"] == 9
    inputs, target = dataset(101, seed=1).tensors
    for ema, model in ((None, average), (False, latest)):
        loss = nn.functional.cross_entropy(model(inputs), target).item()
        assert trainer.validate(ema=ema)["val_loss"] == pytest.approx(loss, abs=1e-5)
        assert_same(trainer.predict([inputs], ema=ema), model(inputs), atol=1e-5)
        assert_same(trainer.get_model(ema=ema).state_dict(), model.state_dict(), atol=1e-5)
        exported = safetensors.torch.load_file(
            trainer.export(tmp_path, ema=ema) / "model.safetensors"
        )
        assert_same(exported, dict(model.state_dict()), atol=1e-5)


def test_a_skipped_update_does_not_move_it_and_an_unfrozen_layer_joins(make_trainer):
    batches = list(data_creator({})[0])
    bad = [torch.full_like(batches[0][0], torch.nan), batches[0][1]]

    class Unfreezing(TrainingOperator):
        def train_batch(self, batch, batch_info):
            self.model[0].requires_grad_(self.global_step >= 5)
            return super().train_batch(batch, batch_info)

    trainer = make_trainer(
        ema_decay=DECAY,
        on_nan="skip",
        training_operator_cls=Unfreezing,
        data_creator=lambda config: [*batches[:2], bad, *batches[2:]],
    )
    with pytest.warns(UserWarning, match="skipped"):
        trainer.train()
    _, average = reference(before_step=lambda loop, i: loop.model[0].requires_grad_(i >= 4))
    assert_same(trainer.get_model().state_dict(), average.state_dict(), atol=1e-6)


@pytest.mark.filterwarnings("ignore:Worker 0 died")
def test_it_has_the_same_bits_after_a_resume_an_exploit_and_a_recovery(make_trainer, tmp_path):
    class Dying(TrainingOperator):
        def train_batch(self, batch, batch_info):
            if self.global_step == 7 and not self.world_rank and (tmp_path / "armed").exists():
                (tmp_path / "armed").unlink()
                os.kill(os.getpid(), signal.SIGKILL)
            return super().train_batch(batch, batch_info)

    keywords = {"ema_decay": DECAY, "num_workers": 2, "training_operator_cls": Dying}
    trainer = make_trainer(**keywords, config={BATCH_SIZE: 12, "lr": 0.1})
    trainer.train(4)
    trainer.validate()
    path = trainer.save(tmp_path / "state.pt")
    trainer.train()
    expected = trainer.state_dict()["ema"]

    (tmp_path / "armed").touch()
    trainer.load(path)
    trainer.train()
    assert not (tmp_path / "armed").exists()
    assert_same(trainer.state_dict()["ema"], expected)

    trainer.reconfigure({"lr": 0.5})
    assert_same(trainer.state_dict()["ema"], expected)
    controller = controller_of(trainer)
    donor = controller.stores.read(path)
    controller.load_under_config(donor, path, {BATCH_SIZE: 12, "lr": 0.1})
    trainer.train()
    assert_same(trainer.state_dict()["ema"], expected)

    with pytest.raises(CheckpointError, match="averaged weights, so pass ema_decay"):
        make_trainer().load(path)


def test_half_precision_weights_have_a_full_precision_average(make_trainer):
    trainer = make_trainer(
        ema_decay=0.999,
        model_creator=lambda config: model_creator(config).bfloat16(),
        precision="bf16-true",
        data_creator=lambda config: DataLoader(
            [(x.bfloat16(), y) for x, y in dataset(24)], batch_size=4
        ),
    )
    trainer.train(1)
    first = trainer.state_dict()["ema"][0]["4.bias"]
    trainer.train()
    state = trainer.state_dict()
    assert first.dtype == torch.float32 and (state["ema"][0]["4.bias"] != first).all()
    assert_same(trainer.get_model()[4].bias.detach(), state["ema"][0]["4.bias"].bfloat16())
    assert_same(trainer.state_dict()["models"], state["models"])


@pytest.mark.parametrize("decay", [0, 1, 999, "0.9", True])
def test_a_decay_out_of_range_is_refused(make_trainer, decay):
    with pytest.raises(ArgumentError, match="ema_decay"):
        make_trainer(ema_decay=decay)
