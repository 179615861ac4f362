"""A model that keeps its weights in buffers: those that training does write are still exact."""

import pytest
import torch
from torch import nn

from distrain import BATCH_SIZE, TrainingOperator, WorkerError
from tests import parts
from tests.parts import SYNCS, PlainLoop, assert_same, assert_trained_like, data_creator
from tests.runtime.test_failures import Faulty, divide_by_zero

WRITES = {
    "in place": lambda model, values: model.bank.mul_(0.5).add_(values),
    "through data": lambda model, values: model.bank.data.mul_(0.5).add_(values),
    "swapped": lambda model, values: setattr(model.bank, "data", model.bank * 0.5 + values),
    "assigned": lambda model, values: setattr(model, "bank", model.bank * 0.5 + values),
}


class Quantised(nn.Module):
    """From its call number config["from"] on, it writes its batch's first sample to a bank."""

    def __init__(self, config):
        super().__init__()
        self.layers, self.config = parts.model_creator({}), dict(config)
        self.register_buffer("packed", torch.ones(2**22 + 1, dtype=torch.int32))
        self.register_buffer("bank", torch.zeros(2**12, 8))
        self.register_buffer("num_calls", torch.tensor(0))

    def forward(self, inputs):
        outputs = self.layers(inputs * self.packed[:8] + self.bank[0].clone())
        if self.training and self.num_calls >= self.config["from"]:
            WRITES[self.config["write"]](self, inputs[0])
        self.num_calls += 1
        return outputs


@pytest.mark.parametrize(
    "keywords",
    [{}, *({"num_workers": 2} | sync for sync in SYNCS.values())],
    ids=["one worker", *SYNCS],
)
@pytest.mark.parametrize(
    ("write", "first"),
    [("in place", 0), ("assigned", 3), ("through data", 2), ("through data", 3), ("swapped", 5)],
)
def test_a_large_buffer_that_is_written_is_synced_and_rolled_back(
    make_trainer, keywords, write, first
):
    config = {BATCH_SIZE: 12, "write": write, "from": first}
    trainer = make_trainer(
        **keywords, model_creator=Quantised, config=config, training_operator_cls=Faulty
    )
    with pytest.raises(WorkerError, match="ZeroDivisionError"):  # in step 3, after a forward pass
        trainer.train(info={"fault": divide_by_zero, "when": "before"})
    plain, batches = PlainLoop(config, Quantised), list(data_creator(config)[0])
    plain.train(batches[:3])
    assert_same(trainer.state_dict()["models"][0], plain.model.state_dict(), 1e-5)
    trainer.train(), plain.train(batches[3:])
    assert_trained_like(trainer, plain.model)


def test_a_write_between_two_calls_outlasts_a_rollback(make_trainer):
    config = {BATCH_SIZE: 12, "write": "in place", "from": 3}
    trainer = make_trainer(model_creator=Quantised, config=config, training_operator_cls=Faulty)
    trainer.train(num_steps=3)
    trainer.apply_all_operators(lambda operator: operator.model.bank.data.fill_(2).sum())
    saved = trainer.state_dict()
    with pytest.raises(WorkerError, match="ZeroDivisionError"):
        trainer.train(info={"fault": divide_by_zero, "when": "before"})
    assert_same(trainer.state_dict()["models"], saved["models"])


def test_a_write_that_a_failure_has_kept_from_its_broadcast_is_synced(make_trainer):
    class WritesLast(TrainingOperator):
        def train_batch(self, batch, batch_info):
            metrics = super().train_batch(batch, batch_info)
            self.model.bank.fill_(batch[0][0, 0])
            if (self.global_step, self.world_rank) == (3, 1):
                divide_by_zero()
            return metrics

    config = {BATCH_SIZE: 12, "from": 99}
    trainer = make_trainer(
        num_workers=2, model_creator=Quantised, config=config, training_operator_cls=WritesLast
    )
    with pytest.raises(WorkerError, match="ZeroDivisionError"):
        trainer.train()
    first = list(data_creator(config)[0])[3][0][0, 0].item()
    assert trainer.apply_all_operators(lambda op: op.model.bank[0, 0].item()) == [first] * 2
