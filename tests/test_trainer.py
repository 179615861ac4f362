import copy
import functools
import inspect
import os
import random
from dataclasses import MISSING, fields

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader

from distrain import (
    BATCH_SIZE,
    ArgumentError,
    DistrainError,
    TorchTrainer,
    TrainingOperator,
    WorkerError,
)
from distrain.settings import KEYWORDS, Settings
from tests import parts
from tests.parts import PlainLoop, assert_trained_like, dataset

one_and_two = pytest.mark.parametrize("num_workers", [1, 2])


@one_and_two
def test_train_goes_on_where_it_stopped_and_never_crosses_an_epoch(make_trainer, num_workers):
    trainer = make_trainer(num_workers=num_workers)
    results = [trainer.train(num_steps=steps) for steps in (3, 6, 5, 5, None)]
    counts = [(r["epoch"], r["batch_count"], r["num_samples"]) for r in results]
    assert counts == [(1, 3, 36), (1, 6, 65), (2, 5, 60), (2, 4, 41), (3, 9, 101)]
    plain = PlainLoop()
    for _ in range(3):
        plain.train()
    assert_trained_like(trainer, plain.model)


@one_and_two
def test_results_are_plain_numbers_under_the_documented_names(make_trainer, num_workers):
    trainer = make_trainer(num_workers=num_workers)
    trained, scored = trainer.train(), trainer.validate(num_steps=2)
    assert trained.keys() == {
        "num_updates",
        "skipped_steps",
        "epoch",
        "batch_count",
        "num_samples",
        "train_loss",
        "last_train_loss",
        "lr",
    }
    assert scored.keys() == {
        "batch_count",
        "num_samples",
        "val_loss",
        "last_val_loss",
        "val_accuracy",
        "last_val_accuracy",
    }
    assert (scored["batch_count"], scored["num_samples"]) == (2, 24)
    by_rank = trainer.validate(reduce_results=False)
    assert len(by_rank) == num_workers
    assert {type(value) for r in (trained, scored, *by_rank) for value in r.values()} == {
        int,
        float,
    }


def test_a_profile_times_each_part_and_the_operators_own(make_trainer):
    class Timed(TrainingOperator):
        def train_batch(self, batch, batch_info):
            with self.timers.record("mine"):
                return super().train_batch(batch, batch_info)

    trainer = make_trainer(training_operator_cls=Timed, num_workers=2)
    profile = trainer.train(profile=True)["profile"]
    for name in ("train_epoch", "data", "forward", "backward", "sync", "optimizer", "mine"):
        assert 0 < profile[f"mean_{name}_s"] <= profile[f"total_{name}_s"]
    assert "mean_validation_s" in trainer.validate(profile=True)["profile"]
    assert "profile" not in trainer.train()


@one_and_two
def test_the_progress_bar_is_drawn_by_the_caller(make_trainer, capsys, num_workers):
    make_trainer(num_workers=num_workers, use_tqdm=True).train()
    drawn = capsys.readouterr().err
    assert all(text in drawn for text in ("epoch 1", "9/9", "loss="))
    make_trainer().train()
    assert "9/9" not in capsys.readouterr().err


def test_one_worker_leaves_the_callers_generators_threads_and_config_alone(make_trainer, request):
    def meddling(config):
        config["nested"]["list"].append(1)
        config["added"] = 1
        return parts.model_creator(config)

    def draws():
        return torch.rand(()).item(), np.random.rand(), random.random()

    def seed_all():
        torch.manual_seed(0), np.random.seed(0), random.seed(0)

    config = {"nested": {"list": []}, "dropout": 0.5, "shuffle": True}
    request.addfinalizer(lambda: torch.set_num_threads(1))
    torch.set_num_threads(2)  # not a worker's one thread
    original, threads = copy.deepcopy(config), torch.get_num_threads()
    seed_all()
    expected = draws()
    seed_all()
    trainer = make_trainer(model_creator=meddling, config=config)
    trainer.train(), trainer.validate(), trainer.reconfigure({"lr": 0.2})
    assert (draws(), torch.get_num_threads(), config) == (expected, threads, original)
    assert trainer.apply_all_workers(os.getpid) == [os.getpid()]


def test_a_seed_that_is_left_out_comes_from_torch_and_is_recorded(make_trainer):
    def run(**keywords):
        trainer = make_trainer(config={"shuffle": True, "dropout": 0.5}, **keywords)
        return trainer.train()["train_loss"], trainer.state_dict()["seed"]

    torch.manual_seed(3)
    first, second = run(seed=None), run(seed=None)
    torch.manual_seed(3)
    assert first == run(seed=None) == run(seed=first[1])
    assert first[0] != second[0]


def test_workers_are_processes_in_one_group_that_ran_the_hook_first(make_trainer):
    def hook():
        os.environ["HOOK_SAW_GROUP"] = str(dist.is_initialized())

    def total():
        value = torch.tensor(dist.get_rank())
        dist.all_reduce(value)
        return value.item()

    trainer = make_trainer(num_workers=3, initialization_hook=hook)
    assert (
        trainer.num_workers == len(set(trainer.apply_all_workers(os.getpid)) - {os.getpid()}) == 3
    )
    assert trainer.apply_all_workers(lambda: os.environ["HOOK_SAW_GROUP"]) == ["False"] * 3
    assert trainer.apply_all_workers(total) == [3] * 3
    assert trainer.apply_all_workers(torch.get_num_threads) == [1] * 3
    places = trainer.apply_all_operators(lambda o: (o.world_rank, o.local_rank, o.world_size))
    assert places == [(0, 0, 3), (1, 1, 3), (2, 2, 3)]


@one_and_two
@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_get_model_is_a_copy_with_the_creators_hooks_and_not_the_operators(
    make_trainer, num_workers
):
    class Hooked(TrainingOperator):
        def setup(self, config):
            self.model.register_forward_hook(self.double)

        def double(self, module, inputs, output):
            return 2 * output

    trainer = make_trainer(
        model_creator=lambda _: nn.utils.weight_norm(nn.Linear(8, 3)),
        training_operator_cls=Hooked,
        num_workers=num_workers,
    )
    trainer.train()
    model = trainer.get_model()
    doubled = trainer.apply_all_operators(lambda o: o.model(torch.ones(8)).detach())[0]
    assert torch.equal(2 * model(torch.ones(8)), doubled)
    nn.init.zeros_(model.bias)
    assert trainer.get_model().bias.any()


def test_get_model_rebuilds_a_model_that_cannot_be_pickled(make_trainer):
    trainer = make_trainer(
        model_creator=lambda _: nn.utils.parametrizations.weight_norm(nn.Linear(8, 3)),
        num_workers=2,
    )
    trainer.train()
    assert_trained_like(trainer, trainer.get_model(), atol=0)


@one_and_two
def test_calls_after_shutdown_raise(make_trainer, num_workers):
    with make_trainer(num_workers=num_workers) as trainer:
        trainer.train(num_steps=1)
    trainer.shutdown(force=True)
    for call in (trainer.train, trainer.validate, trainer.state_dict, trainer.get_model):
        with pytest.raises(RuntimeError, match="shut down"):
            call()


def lr_of(trainer):
    return trainer.apply_all_operators(lambda operator: operator.optimizer.param_groups[0]["lr"])


@pytest.mark.parametrize(("frequency", "num_steps"), [("batch", 9), ("epoch", 1), ("manual", 0)])
def test_the_scheduler_steps_at_its_frequency(make_trainer, frequency, num_steps):
    trainer = make_trainer(
        scheduler_creator=lr_scheduler.ExponentialLR,
        scheduler_step_freq=frequency,
        config={"lr": 1.0, "gamma": 0.5, BATCH_SIZE: 12},
        num_workers=2,
    )
    trainer.train(num_steps=4), trainer.train(num_steps=5)
    assert lr_of(trainer) == [0.5**num_steps] * 2
    if frequency == "manual":
        trainer.update_scheduler(123.0)
        assert lr_of(trainer) == [0.5] * 2


@pytest.mark.filterwarnings("error")
def test_a_plateau_scheduler_waits_for_update_scheduler(make_trainer):
    trainer = make_trainer(
        scheduler_creator=lr_scheduler.ReduceLROnPlateau, config={"patience": 0, "factor": 0.5}
    )
    trainer.train()
    trainer.update_scheduler(torch.tensor(1.0))
    trainer.update_scheduler(np.float32(2))
    assert lr_of(trainer) == [0.05]


def test_several_optimizers_and_schedulers_all_step(make_trainer):
    trainer = make_trainer(
        optimizer_creator=lambda m, _: [
            torch.optim.SGD(m[i].parameters(), 0.1, 0.9) for i in (0, 4)
        ],
        scheduler_creator=lr_scheduler.ExponentialLR,
        scheduler_step_freq="epoch",
        config={"gamma": 0.5},
    )
    plain = PlainLoop()
    trainer.train(), plain.train()
    assert_trained_like(trainer, plain.model)
    assert [state["_last_lr"] for state in trainer.state_dict()["schedulers"]] == [[0.05]] * 2


def test_classes_get_the_keys_that_they_name(make_trainer):
    trainer = make_trainer(
        optimizer_creator=functools.partial(torch.optim.AdamW, amsgrad=True),
        scheduler_creator=lr_scheduler.ReduceLROnPlateau,
        config={
            "lr": 0.02,
            "label_smoothing": 0.1,
            "optimizer": {"eps": 1e-3},
            "scheduler": {"eps": 1e-5},
        },
    )
    (operator,) = trainer.apply_all_operators(lambda operator: operator)
    assert {"lr": 0.02, "eps": 1e-3, "amsgrad": True}.items() <= operator.optimizer.defaults.items()
    assert (operator.scheduler.eps, operator.criterion.label_smoothing) == (1e-5, 0.1)


def test_what_one_creator_writes_into_the_config_reaches_the_later_ones(make_trainer):
    def make_data(config):
        config["width"] = 5
        return parts.data_creator(config)

    trainer = make_trainer(data_creator=make_data)
    trainer.reconfigure({"lr": 0.2})
    assert trainer.get_model()[0].out_features == 5


def fail(config):
    raise KeyError("absent")


class ReplacesOptimizer(TrainingOperator):
    def setup(self, config):
        self.optimizer = torch.optim.Adam(self.model.parameters())


PLATEAU = {"scheduler_creator": lr_scheduler.ReduceLROnPlateau}
BAD_KEYWORDS = [
    ({"num_worker": 2}, "no keyword `num_worker`. Did you mean `num_workers`"),
    ({"apex_args": {"opt_level": "O1"}}, "precision="),
    ({"num_workers": 0}, "num_workers must be an integer of at least 1"),
    ({"num_workers": 1.5}, "num_workers"),
    ({"num_cpus_per_worker": -1}, "num_cpus_per_worker"),
    ({"num_gpus_per_worker": 1.5, "use_gpu": True}, "whole or below 1"),
    ({"num_gpus_per_worker": 0.5}, "use_gpu=False contradicts"),
    ({"backend": "nccl"}, "needs a whole GPU"),
    ({"precision": "half"}, "precision must be one of"),
    ({"use_fp16": True, "precision": "bf16"}, "contradicts"),
    ({"scheduler_step_freq": "step"}, "scheduler_step_freq"),
    ({"seed": -1}, "seed"),
    ({"num_workers": (3, 2)}, "The max in num_workers"),
    ({"spare_workers": 1}, "needs a second worker"),
    ({"training_operator_cls": ReplacesOptimizer}, "replaced self.optimizer"),
    ({"accumulate_batches": 0}, "accumulate_batches"),
    ({"clip_grad_norm": -1}, "clip_grad_norm"),
    ({"sync_batchnorm": True}, "sync_batchnorm needs GPUs"),
    ({"metrics_creator": lambda _: {"f1": 0.5}}, "metrics_creator must return a dict"),
    ({"timeout_s": 0}, "timeout_s"),
    ({"wrap_ddp": False, "ddp_args": {}}, "ddp_args has no effect"),
    ({"config": [1]}, "config must be a dict"),
    ({"config": {BATCH_SIZE: 2.5}}, "BATCH_SIZE"),
    ({"training_operator_cls": dict}, "subclass of distrain.TrainingOperator"),
    ({"initialization_hook": lambda x: x}, r"called as initialization_hook\(\)"),
    ({"model_creator": None}, "model_creator is required"),
    ({"model_creator": nn.Linear(1, 1)}, "model_creator must be a function or a class"),
    ({"model_creator": lambda: None}, r"called as model_creator\(config\), but it takes \(\)"),
    ({"model_creator": lambda _: None}, "model_creator must return a torch.nn.Module.*None"),
    ({"model_creator": lambda _: nn.ReLU()}, "no parameters"),
    (
        {"model_creator": lambda _: [nn.Linear(1, 1)] * 2, "optimizer_creator": torch.optim.SGD},
        "several models",
    ),
    ({"optimizer_creator": lambda config: None}, r"optimizer_creator\(model, config\)"),
    ({"optimizer_creator": lambda m, c: torch.optim.SGD}, "returned the class SGD"),
    (
        {"optimizer_creator": lambda m, c: torch.optim.SGD(nn.Linear(1, 1).parameters())},
        "none of the model's",
    ),
    ({"scheduler_creator": lambda o, c: o}, "scheduler_creator must return"),
    ({"scheduler_creator": lr_scheduler.StepLR}, "StepLR, which needs `step_size`"),
    (PLATEAU | {"scheduler_step_freq": "epoch"}, "needs a metric"),
    (
        PLATEAU | {"optimizer_creator": torch.optim.Adam, "config": {"eps": 1}},
        "Both Adam and ReduceLROnPlateau take `eps`",
    ),
    (
        {"optimizer_creator": torch.optim.Adam, "config": {"optimizer": {"momentum": 1}}},
        "Adam does not take",
    ),
    ({"loss_creator": None}, "loss_creator is required"),
    ({"loss_creator": nn.functional.cross_entropy}, r"called as loss_creator\(config\)"),
    ({"loss_creator": lambda _: nn.MSELoss}, "loss_creator must return a callable"),
    ({"data_creator": lambda _: dataset(3)}, "data_creator must return.*TensorDataset"),
    ({"data_creator": lambda _: dataset(3).tensors}, "data_creator must return"),
    ({"data_creator": lambda _: iter([1])}, "generator cannot"),
    ({"data_creator": lambda _: (DataLoader(dataset(3)),) * 3}, "a tuple of 3"),
    ({"data_creator": lambda _: DataLoader([])}, "training loader that is empty"),
    ({"data_creator": lambda _: DataLoader(dataset(3), 4, drop_last=True)}, "empty.*drop_last"),
    ({"num_workers": 2, "model_creator": lambda _: None}, "model_creator must return"),
    ({"num_workers": 2, "model_creator": lambda _: nn.LazyLinear(3)}, "lazy parameters"),
    ({"num_workers": 2, "ddp_args": {"bucket_size": 1}}, "ddp_args.*bucket_size"),
    ({"num_workers": 2, "config": {BATCH_SIZE: 1}}, "BATCH_SIZE.*at least 2"),
]


@pytest.mark.parametrize(("keywords", "message"), BAD_KEYWORDS)
def test_a_bad_keyword_is_named(make_trainer, keywords, message):
    with pytest.raises(ValueError, match=message) as caught:
        make_trainer(**keywords)
    assert isinstance(caught.value, DistrainError)


@one_and_two
@pytest.mark.parametrize("name", ["model_creator", "data_creator", "loss_creator"])
def test_a_creator_that_raises_is_named(make_trainer, num_workers, name):
    with pytest.raises(WorkerError, match=f"KeyError: 'absent'.*raised by {name}"):
        make_trainer(num_workers=num_workers, **{name: fail})


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda t: t.train(num_steps=0), "num_steps"),
        (lambda t: t.train(max_retries=-1), "max_retries"),
        (lambda t: t.train(info=3), "info must be a dict"),
        (lambda t: t.validate(), "no validation loader"),
        (lambda t: t.update_scheduler(1), "nothing to step"),
        (lambda t: t.apply_all_workers(3), "fn must be a function"),
        (lambda t: t.apply_all_operators(lambda: 0), r"fn\(operator\)"),
        (lambda t: t.reconfigure("lr"), "changes must be a dict"),
        (lambda t: t.save(3), "path must be"),
    ],
)
def test_a_bad_call_is_named_and_harmless(make_trainer, call, message):
    trainer = make_trainer(data_creator=lambda config: parts.data_creator(config)[0])
    with pytest.raises(ArgumentError, match=message):
        call(trainer)
    assert trainer.train()["num_samples"] == 101


def test_the_constructor_and_the_settings_have_the_same_defaults():
    parameters = dict(inspect.signature(TorchTrainer).parameters)
    del parameters["config"], parameters["unknown"]
    defaults = {n: MISSING if p.default is p.empty else p.default for n, p in parameters.items()}
    expected = {field.name: field.default for field in fields(Settings)} | {"scaling_config": None}
    # Which an operator that registers its parts does without.
    expected |= dict.fromkeys(("model_creator", "data_creator", "optimizer_creator"))
    assert defaults == {name: expected[name] for name in KEYWORDS}
