"""What fit logs every few steps."""

import json
import os
import signal

import pytest
import torch

from distrain import ArgumentError, TrainingOperator
from distrain.fit import loop as fit_loop
from distrain.loggers import Logger
from tests.parts import PlainBackward, PlainLoop, assert_trained_like, data_creator


class Listening(Logger):
    def __init__(self):
        self.logged = []

    def log_scalars(self, scalars, step):
        self.logged += [(name, step, value) for name, value in scalars.items()]

    def series(self, name):
        return [(step, value) for own, step, value in self.logged if own == name]


def decay(optimizer, config):
    return torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)


SCHEDULED = {"scheduler_creator": decay, "scheduler_step_freq": "batch"}


def assert_logged_like_a_plain_loop(logger, steps):
    plain, expected = PlainLoop(), {"step/lr": [], "step/train_loss": [], "step/grad_norm": []}
    scheduler = decay(plain.optimizer, {})
    for batch in [*data_creator({})[0]] * 2:
        expected["step/lr"].append(scheduler.get_last_lr()[0])
        expected["step/train_loss"].append(plain.train([batch])[0][0])
        gradients = [p.grad.flatten() for p in plain.model.parameters()]
        expected["step/grad_norm"].append(torch.cat(gradients).norm().item())
        scheduler.step()
    for name, values in expected.items():
        assert logger.series(name) == [(s, pytest.approx(values[s - 1], abs=1e-5)) for s in steps]
    speeds = logger.series("step/samples_per_second")
    assert [step for step, speed in speeds if speed > 0] == list(steps)
    return plain.model


@pytest.mark.parametrize("operator", [None, PlainBackward])
def test_they_are_those_of_a_plain_loop_and_reach_the_run_folder(make_trainer, tmp_path, operator):
    trainer, logger = make_trainer(**SCHEDULED, training_operator_cls=operator), Listening()
    trainer.fit(2, log_every=4, loggers=[logger], run_dir=tmp_path)
    assert_logged_like_a_plain_loop(logger, range(4, 19, 4))
    rows = map(json.loads, (tmp_path / "scalars.jsonl").read_text().splitlines())
    losses = [(r["global_step"], r["value"]) for r in rows if r["name"] == "step/train_loss"]
    assert losses == logger.series("step/train_loss")
    with pytest.raises(ArgumentError, match="log_every"):
        trainer.fit(3, log_every=0)


@pytest.mark.filterwarnings("ignore:Worker . died")
def test_none_is_dropped_or_doubled_when_workers_die(make_trainer, tmp_path):
    class Dying(TrainingOperator):
        def train_batch(self, batch, batch_info):
            marker = tmp_path / str(self.global_step)
            if (self.global_step, self.world_rank) in ((3, 0), (6, 1)) and not marker.exists():
                marker.touch()
                os.kill(os.getpid(), signal.SIGKILL)
            return super().train_batch(batch, batch_info)

    trainer = make_trainer(**SCHEDULED, training_operator_cls=Dying, num_workers=2)
    history = trainer.fit(2, log_every=1, loggers=[logger := Listening()])
    assert len(list(tmp_path.iterdir())) == 2
    assert [row["num_updates"] for row in history] == [9, 9]
    assert_logged_like_a_plain_loop(logger, range(1, 19))


def test_a_long_epoch_is_logged_as_it_goes_and_saved_only_when_due(
    make_trainer, tmp_path, monkeypatch
):
    monkeypatch.setattr(fit_loop, "_MAX_CALL_S", 0)
    trainer, logger, saved_at = make_trainer(**SCHEDULED), Listening(), []
    save = fit_loop.Fit._save
    monkeypatch.setattr(
        fit_loop.Fit,
        "_save",
        lambda self, *args: (save(self, *args), saved_at.append(self._saver.step)),
    )
    history = trainer.fit(2, log_every=2, loggers=[logger], run_dir=tmp_path, checkpoint_every=7)
    assert saved_at == [7, 9, 14, 18]
    assert [row["num_samples"] for row in history] == [101, 101]
    assert_trained_like(trainer, assert_logged_like_a_plain_loop(logger, range(2, 19, 2)))


def test_two_optimizers_give_one_gradient_norm(make_trainer):
    class Both(TrainingOperator):
        def train_batch(self, batch, batch_info):
            self.backward(loss := self.criterion(self.model(batch[0]), batch[1]))
            for optimizer in self.optimizers:
                self.step(optimizer)
            return {"train_loss": loss}

    def halves(model, config):
        return [torch.optim.SGD(model[i].parameters(), 0.1, momentum=0.9) for i in (0, 4)]

    trainer = make_trainer(training_operator_cls=Both, optimizer_creator=halves)
    trainer.fit(max_steps=1, log_every=1, loggers=[logger := Listening()])
    (plain := PlainLoop()).train([next(iter(data_creator({})[0]))])
    norm = torch.cat([p.grad.flatten() for p in plain.model.parameters()]).norm().item()
    assert logger.series("step/grad_norm") == [(1, pytest.approx(norm))]


@pytest.mark.filterwarnings("ignore:All workers have died")
def test_a_run_that_starts_over_keeps_the_id_that_its_loggers_have(make_trainer, tmp_path):
    class Dying(TrainingOperator):
        def train_batch(self, batch, batch_info):
            if not (marker := tmp_path / "died").exists():
                marker.touch()
                os.kill(os.getpid(), signal.SIGKILL)
            return super().train_batch(batch, batch_info)

    class Named(Logger):
        def open(self, run_id, config):
            self.run_id = getattr(self, "run_id", run_id)

    trainer = make_trainer(training_operator_cls=Dying, launcher="local")
    trainer.fit(1, run_dir=tmp_path / "run", loggers=[logger := Named()])
    assert torch.load(tmp_path / "run/last.pt")["fit"]["run_id"] == logger.run_id
