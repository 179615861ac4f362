"""updates_per_epoch, and the refusal of a schedule that was sized without it."""

from functools import partial

import pytest
from torch.optim.lr_scheduler import CosineAnnealingLR, LambdaLR, LinearLR, OneCycleLR, SequentialLR

from distrain import BATCH_SIZE, ArgumentError, TrainingOperator
from tests.parts import data_creator

KEYWORDS = {"scheduler_step_freq": "batch", "config": {BATCH_SIZE: 12, "epochs": 3}}


def cosine(optimizer, config, updates_per_epoch):
    return CosineAnnealingLR(optimizer, config["epochs"] * updates_per_epoch)


def lr_of(trainer):
    return trainer.state_dict()["optimizers"][0]["param_groups"][0]["lr"]


def noting_length(config):
    loaders = data_creator(config)
    config["length"] = len(loaders[0])
    return loaders


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("keywords", "updates"), [({}, 9), ({"num_workers": 2, "accumulate_batches": 2}, 5)]
)
def test_a_schedule_ends_with_the_run(make_trainer, keywords, updates):
    trainer = make_trainer(scheduler_creator=cosine, **KEYWORDS, **keywords)
    assert [row["num_updates"] for row in trainer.fit(3)] == [updates] * 3
    assert lr_of(trainer) == pytest.approx(0, abs=1e-12)
    assert trainer.apply_all_operators(lambda operator: operator.updates_per_epoch)[0] == updates


def test_it_follows_a_change_of_batch_size(make_trainer):
    class OwnScheduler(TrainingOperator):
        def setup(self, config):
            self.own = CosineAnnealingLR(self.optimizer, 3 * self.updates_per_epoch)

        def train_batch(self, batch, batch_info):
            metrics = super().train_batch(batch, batch_info)
            self.own.step()
            return metrics

    for keywords in ({"scheduler_creator": cosine}, {"training_operator_cls": OwnScheduler}):
        trainer = make_trainer(**KEYWORDS, **keywords)
        trainer.train()
        trainer.reconfigure({BATCH_SIZE: 26})
        trainer.fit(3)
        assert lr_of(trainer) == pytest.approx(0, abs=1e-12)


def test_a_class_gets_it_unless_the_config_has_its_own(make_trainer):
    def total_steps(creator, **config):
        config |= {"max_lr": 0.1, "epochs": 3}
        trainer = make_trainer(**KEYWORDS | {"config": config}, scheduler_creator=creator)
        return trainer.state_dict()["schedulers"][0]["total_steps"]

    assert total_steps(OneCycleLR) == 27
    assert total_steps(OneCycleLR, steps_per_epoch=10) == 30
    assert total_steps(partial(OneCycleLR, steps_per_epoch=11)) == 33
    assert total_steps(lambda o, updates_per_epoch: OneCycleLR(o, 0.1, updates_per_epoch)) == 9


def test_a_loader_without_a_length_is_named(make_trainer):
    class Endless:
        def __iter__(self):
            while True:
                yield from data_creator({})[0]

    with pytest.raises(ArgumentError, match="no length"):
        make_trainer(scheduler_creator=cosine, data_creator=lambda config: Endless(), **KEYWORDS)


def in_two_parts(optimizer, config):
    total = 3 * config["length"]
    parts = [LinearLR(optimizer, total_iters=4), CosineAnnealingLR(optimizer, total - 4)]
    return SequentialLR(optimizer, parts, [4])


def in_a_closure(optimizer, config):
    total = 3 * config["length"]
    return LambdaLR(optimizer, lambda step: 1 - step / total)


@pytest.mark.parametrize("creator", [in_two_parts, in_a_closure])
@pytest.mark.parametrize("config", [{"epochs": 3}, {}])
def test_one_sized_by_the_loader_is_refused_if_it_would_not_finish(make_trainer, creator, config):
    parts = KEYWORDS | {"config": config, "data_creator": noting_length}
    trainer = make_trainer(**parts, scheduler_creator=creator)
    trainer.fit(3)
    assert lr_of(trainer) == pytest.approx(0, abs=1e-12)
    with pytest.raises(ArgumentError, match="`updates_per_epoch`"):
        make_trainer(**parts, scheduler_creator=creator, accumulate_batches=2).fit(3)
