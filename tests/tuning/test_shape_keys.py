"""PBT passes on the keys that change the weights' shapes, and mutates the others."""

import pytest
import torch
from ray import tune
from torch import nn
from torch.utils.data import DataLoader

from distrain import BATCH_SIZE, ArgumentError, TorchTrainer, TrainingOperator
from distrain.trainer import controller_of
from distrain.tuning import PBT, mutation, shape_keys, sweep
from tests import parts
from tests.parts import PARTS, assert_same, learned
from tests.tuning.sweeps.conftest import history_of

pytestmark = pytest.mark.usefixtures("no_plots")


class LoRA(nn.Module):
    def __init__(self, config):
        super().__init__()
        self.base = nn.Linear(8, 3).requires_grad_(False)
        self.down, self.up = nn.Linear(8, config["rank"]), nn.Linear(config["rank"], 3)
        self.dropout = nn.Dropout(config["dropout"])

    def forward(self, inputs):
        return self.base(inputs) + self.up(self.down(self.dropout(inputs)))


def test_pbt_over_a_lora_rank_and_a_learning_rate_loses_no_trial(cluster, tmp_path, caplog):
    space = {"rank": "choice(2, 4, 8, 16)", "lr": "loguniform(1e-3, 1e-1)"}
    best = sweep(
        creators=PARTS | {"model_creator": LoRA},
        space=space | {"dropout": "uniform(0, 0.3)"},
        trainer={"save_frozen": False},
        scheduler={"name": "pbt", "quantile_fraction": 0.5},
        samples=4,
        epochs=4,
        max_concurrent=1,
        out=tmp_path,
    )
    history = history_of(tmp_path)
    assert not best.failures and not any(trial.cause for trial in history.trials)
    assert {trial.status for trial in history.trials} == {"finished"}
    copies = [e for e in history.epochs if e.parent and e.parent.trial != e.trial]
    assert len(copies) == 6 and len({e.values["rank"] for e in history.epochs}) > 1
    for epoch in copies:
        changed = {key for key, value in epoch.values.items() if value != epoch.parent.values[key]}
        assert changed == {"lr", "dropout"}
    assert caplog.text.count("fit only one value of `rank`, so PBT passes") == 1


def test_tune_run_refuses_a_population_that_could_only_be_copied(cluster, tmp_path):
    space = {"width": tune.randint(4, 32)}
    with pytest.raises(ArgumentError, match=r"nothing to mutate, .* `width`"):
        tune.run(
            TorchTrainer.as_trainable(**PARTS),
            config=space,
            num_samples=2,
            scheduler=PBT(space, max_concurrent=1),
            metric="val_loss",
            mode="min",
            stop={"training_iteration": 3},
            storage_path=str(tmp_path),
            verbose=0,
        )


def data_creator(config):
    config["width"] = config["vocabulary"] * 2
    return DataLoader(parts.dataset(24), config[BATCH_SIZE] // 2)


def model_creator(config):
    assert config["heads"] != 7 and config["ratio"]
    layers = [nn.Dropout(config["dropout"])] if config["dropout"] else []
    layers += [nn.Linear(8, 8) for _ in range(config["depth"])]
    model = nn.Sequential(*layers, parts.model_creator({"width": config["width"]}))
    model[-1].scale = nn.Parameter(torch.ones(int(8 * config["ratio"])), requires_grad=False)
    return model


def optimizer_creator(model, config):
    return getattr(torch.optim, config["optimizer"])(model.parameters(), config["lr"])


class WithAHead(TrainingOperator):
    def setup(self, config):
        self.head = nn.Linear(3, config["outputs"])
        self.optimizer.add_param_group({"params": self.head.parameters()})


FIXED = {
    "depth": tune.randint(1, 4),
    "ratio": tune.uniform(0.5, 2),
    "vocabulary": [4, 5],
    "optimizer": tune.choice(["SGD", "Adam"]),
    "outputs": tune.randint(1, 9),
}
FREE = {
    "lr": tune.loguniform(1e-3, 1),
    "dropout": tune.uniform(0, 1),
    "heads": [7, 2],  # of which one cannot be built
    BATCH_SIZE: tune.choice([8, 16]),
}
CONFIG = {"depth": 1, "ratio": 1.0, "vocabulary": 4, "optimizer": "SGD", "outputs": 2}
CONFIG |= {"lr": 0.1, "dropout": 0.1, "heads": 1, BATCH_SIZE: 8}


def found_by(trainer, space):
    config = trainer.config
    others = {(key,): mutation.far_apart(config[key], domain) for key, domain in space.items()}
    return {key for (key,) in shape_keys.found_by(controller_of(trainer), config, others)}


@pytest.mark.parametrize("num_workers", [1, 2])
def test_each_way_to_a_shape_is_found_and_the_run_goes_on_with_the_same_bits(
    make_trainer, num_workers
):
    creators = {f.__name__: f for f in (data_creator, model_creator, optimizer_creator)}
    keywords = {"training_operator_cls": WithAHead, "config": CONFIG, "num_workers": num_workers}
    asked, untouched = (make_trainer(**creators, **keywords) for _ in range(2))
    for _ in range(2):
        assert found_by(asked, FIXED | FREE) == FIXED.keys()
        assert asked.train(2)["train_loss"] == untouched.train(2)["train_loss"]
    assert_same(learned(asked.state_dict()), learned(untouched.state_dict()))


def test_nothing_is_built_for_keys_that_cannot_reach_the_model(make_trainer):
    calls = []

    def counted(creator):
        return lambda config: calls.append(creator) or creator(config)

    creators = {name: counted(PARTS[name]) for name in ("data_creator", "model_creator")}
    trainer = make_trainer(**creators, config=CONFIG)
    calls.clear()
    assert not found_by(trainer, {key: FREE[key] for key in ("lr", BATCH_SIZE)}) and not calls


def test_a_model_that_its_creator_keeps_is_not_built_over(make_trainer):
    model = parts.model_creator({})

    def adapted(config):
        model[3].p, model[0].scale = config["dropout"], nn.Parameter(torch.ones(config["depth"]))
        return model

    trainer = make_trainer(model_creator=adapted, config=CONFIG)
    scale = model[0].scale
    assert found_by(trainer, FIXED | FREE) == {"depth"} and model[0].scale is scale
