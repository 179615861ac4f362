"""Accumulation, clipping, counted losses and compilation, against plain torch loops."""

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

from distrain import BATCH_SIZE, ArgumentError, TrainingOperator, WorkerError
from tests import parts
from tests.engine.test_precision import Overflows
from tests.parallel.test_equality import (
    Adversarial,
    adversarial_step,
    two_models,
    two_optimizers,
)
from tests.parts import (
    SEED,
    SYNCS,
    PlainLoop,
    assert_same,
    assert_trained_like,
    dataset,
    learned,
    mean_loss,
)
from tests.runtime.test_failures import Faulty, divide_by_zero

everywhere = pytest.mark.parametrize(
    "placement",
    [{}, {"num_workers": 3}, {"num_workers": 2, **SYNCS["ddp"]}],
    ids=["one", "shared_memory", "ddp"],
)


@everywhere
@pytest.mark.parametrize("loss", [{}, {"reduction": "sum"}, {"ignore_index": 1}])
def test_six_batches_accumulated_by_four_are_two_updates_of_the_joined(
    make_trainer, placement, loss
):
    trainer = make_trainer(
        config={"size": 61, BATCH_SIZE: 12, "lr": 0.02, "gamma": 0.5} | loss,
        accumulate_batches=4,
        scheduler_creator=torch.optim.lr_scheduler.ExponentialLR,
        scheduler_step_freq="batch",
        **placement,
    )
    plain = PlainLoop({"lr": 0.02}, criterion=nn.CrossEntropyLoss(**loss))
    for joined in DataLoader(dataset(61), 48):
        plain.train([joined])
        plain.optimizer.param_groups[0]["lr"] /= 2
    result = trainer.train()
    assert (result["batch_count"], result["lr"]) == (6, 0.01)
    assert_trained_like(trainer, plain.model)


def test_the_batches_of_a_step_are_synced_once(make_trainer):
    trainer = make_trainer(accumulate_batches=4, num_workers=2)
    result = trainer.train(num_steps=2, profile=True)
    assert result["batch_count"] == 8
    assert result["profile"]["total_sync_s"] == 2 * result["profile"]["mean_sync_s"]


@everywhere
@pytest.mark.parametrize(("precision", "atol"), [("fp32", 1e-5), ("fp16", 1e-3)])
@pytest.mark.parametrize("accumulate_batches", [1, 2])
def test_clipping_is_on_the_unscaled_global_gradient(
    make_trainer, placement, precision, atol, accumulate_batches
):
    trainer = make_trainer(
        optimizer_creator=lambda m, _: [
            torch.optim.SGD(m[i].parameters(), 0.1, 0.9) for i in (0, 4)
        ],
        clip_grad_norm=0.2,
        accumulate_batches=accumulate_batches,
        precision=precision,
        config={"size": 96, BATCH_SIZE: 12},
        **placement,
    )
    plain, norms = PlainLoop(), []
    plain.optimizer.register_step_pre_hook(
        lambda *_: norms.append(nn.utils.clip_grad_norm_(plain.model.parameters(), 0.2))
    )
    plain.train(DataLoader(dataset(96), 12 * accumulate_batches))
    trainer.train()
    assert min(norms) > 0.2
    assert_trained_like(trainer, plain.model, atol)


def test_an_overflow_in_one_batch_skips_its_whole_update(make_trainer):
    trainer = make_trainer(
        training_operator_cls=Overflows,
        config={"batches": [1]},
        use_fp16=True,
        accumulate_batches=3,
        num_workers=2,
    )
    assert trainer.train(num_steps=1)["skipped_steps"] == 1
    assert_trained_like(trainer, PlainLoop().model, atol=0)
    assert trainer.train()["skipped_steps"] == 0


@everywhere
@pytest.mark.parametrize("plain", [False, True])
def test_two_optimizers_accumulate_though_the_operator_clears_gradients(
    make_trainer, placement, plain
):
    trainer = make_trainer(
        model_creator=two_models,
        optimizer_creator=two_optimizers,
        training_operator_cls=Adversarial,
        config={BATCH_SIZE: 11, "size": 22, "plain": plain},
        accumulate_batches=2,
        **placement,
    )
    trainer.train()
    torch.manual_seed(SEED)
    models = two_models({})
    optimizers = two_optimizers(models, {})
    adversarial_step(
        models, optimizers, dataset(22).tensors[0], torch.Tensor.backward, lambda o: o.step()
    )
    generator, critic = trainer.get_model()
    assert_same(critic.state_dict(), models[1].state_dict(), atol=1e-6)
    # Its first batch met the critic before that one's update, so it can only come close.
    assert_same(generator.state_dict(), models[0].state_dict(), atol=1e-3)


def sentences(config):
    """Eight tokens a sample, of which a varying number count."""
    inputs, _ = dataset(50).tensors
    return DataLoader(list(zip(inputs, inputs > 0.3, strict=True)), config[BATCH_SIZE])


def token_loss(output, mask):
    return (output.square() * mask).sum() / mask.sum()


class DeclaresCount(TrainingOperator):
    def train_batch(self, batch, batch_info):
        loss = token_loss(self.model(batch[0]), batch[1])
        self.backward(loss, count=batch[1].sum())
        self.step(self.optimizer)
        return {"train_loss": loss.item()}


class ReturnsCount(nn.Linear):
    def forward(self, inputs, mask):
        return {"loss": token_loss(super().forward(inputs), mask), "loss_count": mask.sum()}


DECLARATIONS = {
    "operator": {"training_operator_cls": DeclaresCount},
    "loss": {"loss_creator": lambda _: lambda output, mask: (token_loss(output, mask), mask.sum())},
    "model": {
        "model_creator": lambda _: ReturnsCount(8, 8),
        "loss_creator": None,
        "data_creator": lambda c: DataLoader(
            [{"inputs": x, "mask": m} for x, m in sentences(c).dataset], c[BATCH_SIZE]
        ),
    },
}


@everywhere
@pytest.mark.parametrize("accumulate_batches", [1, 3])
@pytest.mark.parametrize("who", DECLARATIONS)
def test_a_mean_over_tokens_is_exact_if_its_count_is_declared(
    make_trainer, placement, accumulate_batches, who
):
    keywords = {"model_creator": lambda _: nn.Linear(8, 8), "data_creator": sentences}
    trainer = make_trainer(
        accumulate_batches=accumulate_batches, **keywords | DECLARATIONS[who], **placement
    )
    plain = PlainLoop(make_model=keywords["model_creator"], criterion=token_loss)
    losses, result = plain.train(sentences({BATCH_SIZE: 12 * accumulate_batches})), trainer.train()
    assert_trained_like(trainer, plain.model)
    if accumulate_batches == 1:
        assert result["train_loss"] == pytest.approx(mean_loss(losses))


RANDOM = {"config": {BATCH_SIZE: 12, "dropout": 0.2, "shuffle": True}, "accumulate_batches": 4}


@everywhere
def test_a_run_that_accumulates_resumes_bit_for_bit(make_trainer, placement, tmp_path):
    trainer = make_trainer(use_fp16=True, **RANDOM, **placement)
    trainer.train(num_steps=1)
    trainer.save(tmp_path / "run.pt")
    trainer.train()
    expected = learned(trainer.state_dict())
    trainer.load(tmp_path / "run.pt")
    trainer.reconfigure({})
    assert trainer.train()["batch_count"] == 5
    assert_same(learned(trainer.state_dict()), expected)


@everywhere
@pytest.mark.parametrize("batch_norm", [False, True])
@pytest.mark.parametrize("num_steps_before", [0, 1])
def test_an_exception_while_accumulating_costs_no_gradient(
    make_trainer, placement, batch_norm, num_steps_before
):
    keywords = RANDOM | {
        "accumulate_batches": 2,
        "config": RANDOM["config"] | {"batch_norm": batch_norm},
    }
    trainer = make_trainer(training_operator_cls=Faulty, **keywords, **placement)
    start = trainer.state_dict()
    trainer.train()
    expected = learned(trainer.state_dict())
    trainer.load_state_dict(start)
    if num_steps_before:
        trainer.train(num_steps_before)
    with pytest.raises(WorkerError, match="ZeroDivisionError"):
        trainer.train(info={"fault": divide_by_zero, "when": "before"})
    assert trainer.train()["batch_count"] == 9 - 2
    assert_same(learned(trainer.state_dict()), expected)


def test_counts_that_cannot_be_used_are_refused(make_trainer):
    class Counts(TrainingOperator):
        def train_batch(self, batch, batch_info):
            for count in batch_info["counts"]:
                self.backward(self.model(batch[0]).mean(), count)

    trainer = make_trainer(training_operator_cls=Counts, accumulate_batches=2)
    for counts, message in (([3, 4], "same count"), ([-1], "at least 0")):
        with pytest.raises(ArgumentError, match=message):
            trainer.train(info={"counts": counts})


class KnowsIfCompiled(nn.Sequential):
    def __init__(self, config):
        super().__init__(*parts.model_creator(config))

    def forward(self, inputs):
        # The shift changes neither the loss nor the gradients.
        return super().forward(inputs) + 4 * torch.compiler.is_compiling()


@pytest.mark.slow  # it runs the compiler
def test_a_compiled_model_trains_like_a_plain_one_and_their_states_are_alike(make_trainer):
    keywords = {"model_creator": KnowsIfCompiled, "config": {"size": 96, BATCH_SIZE: 12}}
    compiled, eager = (
        make_trainer(compile=True, num_workers=2, **keywords),
        make_trainer(**keywords),
    )
    plain = PlainLoop(keywords["config"])
    for source, target in ((compiled, eager), (eager, compiled)):
        source.train(), plain.train()
        target.load_state_dict(source.state_dict())
    compiled.train(), plain.train()
    model = compiled.get_model()
    assert type(model) is KnowsIfCompiled
    assert_same(model.state_dict(), plain.model.state_dict(), atol=1e-5)
    for output in compiled.apply_all_operators(lambda o: o.model(torch.ones(6, 8)).detach()):
        assert_same(output, model(torch.ones(6, 8)) + 4, atol=1e-5)


@pytest.mark.parametrize("sync", SYNCS)
def test_a_gan_with_two_passes_through_batch_norm_trains_as_on_one_worker(make_trainer, sync):
    def make_models(config):
        return nn.Linear(8, 8), nn.Sequential(
            nn.Linear(8, 4), nn.BatchNorm1d(4), nn.Tanh(), nn.Linear(4, 1)
        )

    # Both workers get the same samples, so that their batch statistics are the global ones.
    halves = [(half,) for half in dataset(40).tensors[0].split(8)]
    trainer = make_trainer(
        model_creator=make_models,
        optimizer_creator=two_optimizers,
        data_creator=lambda _: [batch for half in halves for batch in (half, half)],
        training_operator_cls=Adversarial,
        config={"plain": False},
        num_workers=2,
        **SYNCS[sync],
    )
    trainer.train()
    torch.manual_seed(SEED)
    models = make_models({})
    optimizers = two_optimizers(models, {})
    for (real,) in halves:
        adversarial_step(models, optimizers, real, torch.Tensor.backward, lambda o: o.step())
    for trained, expected in zip(trainer.get_model(), models, strict=True):
        assert_same(trained.state_dict(), expected.state_dict(), atol=1e-5)


def test_each_of_two_optimizers_gets_the_declared_count(make_trainer):
    class StepsBoth(TrainingOperator):
        def train_batch(self, batch, batch_info):
            self.backward(token_loss(self.model(batch[0]), batch[1]), count=batch[1].sum())
            for optimizer in self.optimizers:
                self.step(optimizer)

    trainer = make_trainer(
        model_creator=lambda _: nn.Linear(8, 8),
        optimizer_creator=lambda m, _: [torch.optim.SGD([p], 0.1, 0.9) for p in m.parameters()],
        data_creator=sentences,
        training_operator_cls=StepsBoth,
        accumulate_batches=3,
    )
    plain = PlainLoop(make_model=lambda _: nn.Linear(8, 8), criterion=token_loss)
    trainer.train(), plain.train(sentences({BATCH_SIZE: 36}))
    assert_trained_like(trainer, plain.model)


def test_a_validation_loss_over_tokens_can_declare_its_count(make_trainer):
    class Validates(TrainingOperator):
        def validate_batch(self, batch, batch_info):
            return {
                "val_loss": token_loss(self.model(batch[0]), batch[1]),
                "val_loss_count": batch[1].sum(),
            }

    trainer = make_trainer(
        model_creator=lambda _: nn.Linear(8, 8),
        data_creator=lambda config: (sentences(config), sentences(config)),
        training_operator_cls=Validates,
        num_workers=3,
    )
    model = trainer.get_model()
    losses = [
        (token_loss(model(x), mask).item(), mask.sum().item())
        for x, mask in sentences({BATCH_SIZE: 12})
    ]
    scores = trainer.validate()
    assert scores["val_loss"] == pytest.approx(mean_loss(losses))
    assert "val_loss_count" not in scores


@everywhere
def test_a_batch_whose_first_tensor_is_not_its_samples_is_weighted_by_samples(
    make_trainer, placement
):
    def bags(config):
        def collate(sizes):
            sizes = torch.tensor(sizes)
            words = torch.cat([torch.arange(size) for size in sizes])
            return words, sizes.cumsum(0) - sizes, sizes.float().unsqueeze(1) / 9

        return DataLoader(
            [1 + index * index % 9 for index in range(30)], config[BATCH_SIZE], collate_fn=collate
        )

    trainer = make_trainer(
        model_creator=lambda _: nn.EmbeddingBag(9, 1),
        data_creator=bags,
        loss_creator=lambda _: nn.functional.mse_loss,
        **placement,
    )
    plain = PlainLoop(make_model=lambda _: nn.EmbeddingBag(9, 1))
    for words, offsets, target in bags({BATCH_SIZE: 12}):
        nn.functional.mse_loss(plain.model(words, offsets), target).backward()
        plain.optimizer.step(), plain.optimizer.zero_grad()
    trainer.train()
    assert_trained_like(trainer, plain.model)
