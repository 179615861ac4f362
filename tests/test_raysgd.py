"""Operators and scripts that were written for RaySGD 0.8 and 1.x."""

import copy
import os
import signal

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.optim.lr_scheduler import StepLR
from torch.utils.data import RandomSampler

import distrain
from distrain import (
    BATCH_SIZE,
    NUM_STEPS,
    USE_FP16,
    ArgumentError,
    AverageMeter,
    TorchTrainer,
    TrainingOperator,
    override,
)
from tests.parts import (
    PARTS,
    PlainLoop,
    assert_same,
    assert_trained_like,
    data_creator,
    learned,
    mean_loss,
    model_creator,
    optimizer_creator,
)

NO_CREATORS = {name: None for name in PARTS if name.endswith("_creator")}


def halving(optimizer, config):
    return StepLR(optimizer, 1, 0.5)


class Registering(TrainingOperator):
    def setup(self, config):
        model = model_creator(config)
        optimizer = optimizer_creator(model, config)
        self.model, self.optimizer, self.criterion, self.scheduler = self.register(
            models=model,
            optimizers=optimizer,
            criterion=nn.CrossEntropyLoss(),
            schedulers=halving(optimizer, config),
            ddp_args={"find_unused_parameters": True},
        )
        if self.world_size > 1:
            dist.barrier()  # as around a download
        train, validation = data_creator(config)
        self.register_data(train_loader=train, validation_loader=validation)


class OwnLoop(TrainingOperator):
    """Data first, lists, names of its own, and the later signature."""

    def setup(self, config):
        train, validation = data_creator(config)
        self.register_data(train_loader=train, validation_loader=validation)
        model = model_creator(config)
        optimizer = optimizer_creator(model, config)
        (self.net,), (self.sgd,), self.criterion, (self.decay,) = self.register(
            models=[model],
            optimizers=[optimizer],
            criterion=nn.CrossEntropyLoss(),
            schedulers=[halving(optimizer, config)],
        )

    @override(TrainingOperator)
    def train_epoch(self, iterator, info=None, num_steps=None, epoch_idx=0):
        assert (info[NUM_STEPS], info[USE_FP16], info["epoch_idx"]) == (num_steps, False, epoch_idx)
        assert epoch_idx == self.decay.last_epoch
        meter = AverageMeter()
        for inputs, target in iterator:
            self.sgd.zero_grad()
            loss = self.criterion(self.net(inputs), target)
            loss.backward()
            self.sgd.step()
            meter.update(loss.item(), len(target))
        if iterator.has_ended_epoch:
            self.decay.step()
        return {"train_loss": meter.avg}


FromCreators = TrainingOperator.from_creators(
    model_creator, optimizer_creator, data_creator, nn.CrossEntropyLoss, halving
)


class WithOwnData(
    TrainingOperator.from_creators(
        model_creator, optimizer_creator, None, nn.CrossEntropyLoss, halving
    )
):
    def setup(self, config):
        super().setup(config)
        assert self.scheduler.optimizer is self.optimizer and self.models == [self.model]
        train, validation = data_creator(config)
        self.register_data(train_loader=train, validation_loader=validation)

    def train_epoch(self, iterator, info):
        return super().train_epoch(iterator, info)


STYLES = [Registering, OwnLoop, FromCreators, WithOwnData]


@pytest.fixture
def make(make_trainer):
    def make(operator, **keywords):
        given = {"training_operator_cls": operator, "scheduler_step_freq": "epoch"}
        return make_trainer(**NO_CREATORS | given | keywords, use_local=True)

    return make


@pytest.mark.parametrize("num_workers", [1, 2])
@pytest.mark.parametrize("operator", STYLES)
def test_each_style_equals_a_plain_loop_also_after_a_new_learning_rate(make, operator, num_workers):
    trainer, plain = make(operator, num_workers=num_workers), PlainLoop()
    for lr in (0.1, 0.05):
        plain.optimizer.param_groups[0]["lr"] = lr
        assert trainer.train()["train_loss"] == pytest.approx(mean_loss(plain.train()), abs=1e-5)
    trainer.reconfigure({"lr": 0.8})
    plain.optimizer.param_groups[0]["lr"] = 0.2
    trainer.train(), plain.train()
    assert_trained_like(trainer, plain.model)
    assert_same(trainer.get_model().state_dict(), plain.model.state_dict(), 1e-5)
    assert trainer.validate()["num_samples"] == 101


@pytest.mark.parametrize("num_workers", [1, 2])
@pytest.mark.parametrize("operator", STYLES)
def test_each_style_resumes_bit_for_bit(make, tmp_path, operator, num_workers):
    keywords = {"config": {BATCH_SIZE: 11, "dropout": 0.2, "shuffle": True}}
    unbroken = make(operator, num_workers=num_workers, **keywords)
    unbroken.train(), unbroken.train(num_steps=4)
    resumed = make(operator, num_workers=num_workers, seed=99, **keywords)
    resumed.load(unbroken.save(tmp_path / "run.pt"))
    for trainer in (unbroken, resumed):
        trainer.train(), trainer.train()
    assert_same(learned(resumed.state_dict()), learned(unbroken.state_dict()))


@pytest.mark.filterwarnings("ignore:Worker . died")
@pytest.mark.parametrize("spare_workers", [0, 1])
def test_a_registering_operator_loses_no_step_with_a_worker(make, tmp_path, spare_workers):
    class Dying(Registering):
        def train_batch(self, batch, batch_info):
            if (self.global_step, self.world_rank) == (4, 0) and not (tmp_path / "died").exists():
                (tmp_path / "died").touch()
                os.kill(os.getpid(), signal.SIGKILL)
            return super().train_batch(batch, batch_info)

    trainer, plain = make(Dying, num_workers=2, spare_workers=spare_workers), PlainLoop()
    trainer.train(), plain.train()
    assert (tmp_path / "died").exists()
    assert_trained_like(trainer, plain.model)


@pytest.mark.slow
def test_each_style_takes_a_mutated_learning_rate_under_pbt(cluster, tmp_path):
    from ray import tune

    from distrain.tuning import PBT

    def step(trainer, info):
        result = trainer.train() | trainer.validate()
        return result | {"scheduled": trainer.config["lr"] / 2 ** (result["epoch"] - 1)}

    for operator in STYLES:
        keywords = {"training_operator_cls": operator, "scheduler_step_freq": "epoch"}
        analysis = tune.run(
            TorchTrainer.as_trainable(step, **PARTS | NO_CREATORS | keywords),
            config={"lr": tune.grid_search([1e-4, 0.1])},
            scheduler=PBT({"lr": tune.uniform(0.05, 0.2)}, max_concurrent=1),
            metric="val_loss",
            mode="min",
            stop={"training_iteration": 3},
            storage_path=str(tmp_path),
            reuse_actors=True,
            verbose=0,
        )
        last = [trial.last_result for trial in analysis.trials]
        assert all(result["config"]["lr"] > 0.01 for result in last)
        for result in last:
            assert result["lr"] == pytest.approx(result["scheduled"])
            assert result["lr"] == pytest.approx(result["config"]["lr"] / 4)


def test_a_loader_that_setup_keeps_gives_the_workers_own_batches_and_takes_set_epoch(make):
    class Keeping(Registering):
        def setup(self, config):
            super().setup(config)
            self.share, self.loader = config[BATCH_SIZE], data_creator(config)[0]
            self.register_data(train_loader=self.loader)
            self.by_name = {"train": self.loader, "validation": None}

    def look(operator):
        operator.train_loader.sampler.set_epoch(3)
        assert isinstance(operator.train_loader.sampler, RandomSampler)
        assert operator.by_name == {"train": operator.loader, "validation": None}
        return operator.share, sum(len(target) for _, target in operator.loader)

    trainer = make(Keeping, num_workers=2, config={BATCH_SIZE: 11, "size": 99, "shuffle": True})
    assert trainer.apply_all_operators(look) == [(6, 54), (5, 45)]


def test_a_model_that_setup_shares_and_resets_keeps_its_training_through_a_change(make):
    model = model_creator({})

    class Resetting(TrainingOperator):
        def setup(self, config):
            model[0].reset_parameters()
            optimizer = optimizer_creator(model, config)
            self.register(models=model, optimizers=optimizer, criterion=nn.CrossEntropyLoss())
            self.register_data(train_loader=data_creator(config)[0])

    trainer = make(Resetting)
    trainer.train()
    before = trainer.state_dict()["models"]
    trainer.reconfigure({"lr": 0.5})
    assert_same(trainer.state_dict()["models"], before)
    assert trainer.train()["lr"] == 0.5


def test_a_module_that_setup_leaves_in_eval_mode_stays_there(make):
    class FrozenStatistics(TrainingOperator):
        def setup(self, config):
            model = model_creator(config).eval()  # as a pretrained one arrives
            optimizer = optimizer_creator(model, config)
            self.register(models=model, optimizers=optimizer, criterion=nn.CrossEntropyLoss())
            self.register_data(train_loader=data_creator(config)[0])
            model[1].eval()

    trainer = make(FrozenStatistics, config={"batch_norm": True})
    trainer.train()
    trainer.reconfigure({"lr": 0.5})
    trainer.train()
    assert trainer.get_model()[1].num_batches_tracked == 0
    modes = trainer.apply_all_operators(lambda operator: [m.training for m in operator.model])
    assert modes == [[True, False, True, True, True]]


def test_what_is_missing_or_gone_says_what_to_use(make, make_trainer):
    class NoData(TrainingOperator):
        def setup(self, config):
            model = nn.Linear(1, 1)
            self.register(models=model, optimizers=torch.optim.SGD(model.parameters()))

    for attempt, advice in [
        (lambda: make(TrainingOperator), r"model_creator is required, unless .* self\.register"),
        (lambda: make(NoData), "register_data"),
        (lambda: make(Registering, loss_creator=nn.MSELoss), "register the criterion"),
        (lambda: make_trainer(training_operator_cls=Registering), "Take the creators out"),
        (lambda: make(FromCreators, model_creator=lambda config: None), "both"),
        (lambda: make(Registering, strategy="fsdp"), "needs creators"),
        (lambda: TrainingOperator.from_creators(model_creator, torch.optim.SGD), "not classes"),
        (lambda: TrainingOperator.from_ptl(object), "configure_optimizers"),
        (lambda: make_trainer().train(dataset=[1]), "ray.data.Dataset"),
        (lambda: make_trainer().get_local_operator(), "apply_all_operators"),
        (lambda: override(TrainingOperator)(halving), "no method `halving`"),
    ]:
        with pytest.raises(distrain.DistrainError, match=advice) as caught:
            attempt()
        assert isinstance(caught.value, ArgumentError)


def test_a_trainables_old_methods_are_not_ignored_in_silence():
    with pytest.raises(ArgumentError, match=r"no longer calls `_train`.*`step`"):

        class Old(TorchTrainer.as_trainable(**PARTS)):
            def _train(self):
                return self.trainer.train()


class Varied(TrainingOperator):
    """Builds the usual parts, and leaves the rest of setup to ``finish``."""

    def setup(self, config):
        model = model_creator(config)
        self.register_data(train_loader=data_creator(config)[0])
        self.finish(model, optimizer_creator(model, config), nn.CrossEntropyLoss())


class UnregisteredScheduler(Varied):
    def finish(self, model, optimizer, criterion):
        self.register(models=model, optimizers=optimizer, criterion=criterion)
        self.scheduler = halving(optimizer, None)


class LikeRaysTransformers(Varied):
    def finish(self, model, optimizer, criterion):
        self.register(
            models={"only": model}.values(),
            optimizers=optimizer,
            criterion=criterion,
            schedulers=halving(optimizer, None),
            apex_args={"opt_level": "O1"},
        )
        assert len(self.train_loader) and self.criterion is criterion


class ChoosingAnOptimizer(Varied):
    def finish(self, model, optimizer, criterion):
        later = torch.optim.Adam(model.parameters())
        _, (self.optimizer, _), _, _ = self.register(
            models=model,
            optimizers=[optimizer, later],
            criterion=criterion,
            schedulers=halving(optimizer, None),
        )


class ChoosingBeforeRegister(Varied):
    def finish(self, model, optimizer, criterion):
        self.optimizer, later = optimizer, torch.optim.Adam(model.parameters())
        self.register(
            models=model,
            optimizers=[optimizer, later],
            criterion=criterion,
            schedulers=halving(optimizer, None),
        )


class WithItsOwnInfo(Varied):
    def finish(self, model, optimizer, criterion):
        schedulers = halving(optimizer, None)
        self.register(
            models=model, optimizers=optimizer, criterion=criterion, schedulers=schedulers
        )

    def train_epoch(self, iterator, info, epoch_idx):
        assert epoch_idx == info["epoch_idx"]
        return super().train_epoch(iterator, None if epoch_idx else {"mine": True})


class WithoutAChoice(Varied):
    def finish(self, model, optimizer, criterion):
        halves = [optimizer_creator(layer, self.config) for layer in (model[:1], model[1:])]
        schedulers = [halving(half, None) for half in halves]
        self.register(models=model, optimizers=halves, criterion=criterion, schedulers=schedulers)


class WithMethodsOfOurNames(Varied):
    def finish(self, model, optimizer, criterion):
        self.register(models=model, optimizers=optimizer, schedulers=halving(optimizer, None))
        assert self.metrics() == "mine"

    def criterion(self, output, target):
        assert self.metrics() == "mine"
        return nn.functional.cross_entropy(output, target)

    def metrics(self):
        return "mine"


@pytest.mark.parametrize("num_workers", [1, 2])
@pytest.mark.parametrize("operator", Varied.__subclasses__())
def test_what_raysgd_allowed_in_setup_equals_a_plain_loop(make, operator, num_workers):
    trainer, plain = make(operator, num_workers=num_workers), PlainLoop()
    trainer.train(), plain.train()
    trainer.reconfigure({"lr": 0.4})
    plain.optimizer.param_groups[0]["lr"] = 0.2
    trainer.train(), plain.train()
    assert_trained_like(trainer, plain.model)


def test_the_trained_model_trains_and_a_teacher_keeps_its_mode(make):
    class Distilling(Varied):
        def finish(self, model, optimizer, criterion):
            teacher = model_creator(self.config).eval()
            self.register(models=[model, teacher], optimizers=optimizer)
            model.eval()  # as for a look at its output's shape

        def train_batch(self, batch, batch_info):
            return {"student": float(self.models[0].training), "teacher": self.models[1].training}

    result = make(Distilling).train()
    assert (result["student"], result["teacher"]) == (1, 0)


def test_a_scheduler_that_the_operator_steps_too_moves_once(make):
    class Stepping(Registering):
        def train_epoch(self, iterator, info):
            result = super().train_epoch(iterator, info)
            self.scheduler.step()
            return result

    for frequency in ("epoch", "manual"):
        trainer = make(Stepping, scheduler_step_freq=frequency)
        assert [trainer.train()["lr"] for _ in range(2)] == [0.1, 0.05]


def test_a_copy_of_a_registered_model_has_the_weights_of_rank_0(make):
    class WithTarget(Registering):
        def setup(self, config):
            torch.manual_seed(self.world_rank)
            super().setup(config)
            self.target, self.own = copy.deepcopy(self.model), nn.Linear(2, 2)

    trainer = make(WithTarget, num_workers=2)
    for copied in trainer.apply_all_operators(lambda operator: operator.target):
        assert_trained_like(trainer, copied, atol=0)
    first, second = trainer.apply_all_operators(lambda operator: operator.own.weight.tolist())
    assert first != second


def test_from_creators_keeps_the_setup_of_the_class_that_it_is_called_on(make):
    class OwnData(TrainingOperator):
        def setup(self, config):
            self.loader = data_creator(config)[0]
            self.register_data(train_loader=self.loader, validation_loader=self.loader)

    trainer = make(
        OwnData.from_creators(model_creator, optimizer_creator, None, nn.CrossEntropyLoss)
    )
    plain = PlainLoop()
    trainer.train(), plain.train()
    assert_trained_like(trainer, plain.model)
    assert trainer.apply_all_operators(lambda own: own.loader is own.train_loader) == [True]
