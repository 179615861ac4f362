"""on_nan, and what fit keeps of a run that has diverged."""

import warnings

import pytest
import torch
from torch.utils.data import DataLoader

from distrain import BATCH_SIZE, RunError, TrainingOperator, checkpoint
from tests.parts import PlainBackward, PlainLoop, assert_same, assert_trained_like, dataset


def with_bad_sample(config):
    """It is in the third batch of 12, and in the second worker's half."""
    data = dataset(60)
    data.tensors[0][2 * 12 + 9] = torch.nan
    return DataLoader(data, config[BATCH_SIZE])


def trained_on(*indices, config=None, size=12):
    loop, batches = PlainLoop(config), list(DataLoader(dataset(60), size))
    loop.train([batches[index] for index in indices])
    return loop.model


class BadGradient(TrainingOperator):
    def train_batch(self, batch, batch_info):
        loss = self.criterion(self.model(batch[0]), batch[1])
        if self.global_step == 1:
            loss = loss + (self.model[0].bias.sum() * 0).sqrt()
        self.backward(loss)
        self.step(self.optimizer)
        return {"train_loss": loss}


def warnings_of(trainer):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        results = [trainer.train() for _ in range(2)]
    return results[0], [str(warning.message) for warning in caught]


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_one_warning_names_the_step_and_the_rank(make_trainer, precision):
    trainer = make_trainer(data_creator=with_bad_sample, num_workers=2, precision=precision)
    _, (message,) = warnings_of(trainer)
    assert message.startswith("In step 3 the loss on worker 1 is not finite.")


def test_a_bad_gradient_of_a_finite_loss_is_named_and_an_overflow_is_not(make_trainer):
    _, (message,) = warnings_of(make_trainer(training_operator_cls=BadGradient))
    assert message.startswith("In step 2 the gradients on worker 0 are not finite.")
    trainer = make_trainer(
        precision="fp16",
        on_nan="raise",
        loss_creator=lambda config: lambda *pair: torch.nn.functional.cross_entropy(*pair) * 1e3,
        config={"lr": 1e-5},
    )
    result, messages = warnings_of(trainer)
    assert result["skipped_steps"] > 0 and not messages


@pytest.mark.parametrize(
    "keywords",
    [
        {"num_workers": 2},
        {"num_workers": 2, "ddp_args": {}, "training_operator_cls": PlainBackward},
        {"config": {BATCH_SIZE: 12, "batch_norm": True}},
    ],
)
def test_skip_leaves_out_the_update_on_all_workers(make_trainer, keywords):
    trainer = make_trainer(data_creator=with_bad_sample, **keywords)
    with pytest.warns(UserWarning, match="In step 3 .* was skipped"):
        result = trainer.train()
    assert (result["skipped_steps"], result["num_updates"], result["batch_count"]) == (1, 4, 5)
    assert_trained_like(trainer, trained_on(0, 1, 3, 4, config=keywords.get("config")))


@pytest.mark.filterwarnings("ignore:In step")
@pytest.mark.parametrize("keywords", [{}, {"num_workers": 2}, {"accumulate_batches": 2}])
def test_the_loss_leaves_skipped_steps_out(make_trainer, keywords):
    trainer = make_trainer(
        data_creator=with_bad_sample, config={BATCH_SIZE: 12, "lr": 0}, **keywords
    )
    inputs, target = dataset(60).tensors
    kept = [*range(24), *range(48 if "accumulate_batches" in keywords else 36, 60)]
    wanted = torch.nn.functional.cross_entropy(PlainLoop().model(inputs[kept]), target[kept])
    assert trainer.train()["train_loss"] == pytest.approx(wanted.item())


@pytest.mark.filterwarnings("ignore:In step")
def test_25_skipped_steps_in_a_row_end_the_run(make_trainer):
    def mostly_bad(config):
        data = dataset(60)
        data.tensors[0][[*range(1, 25), *range(26, 60)]] = torch.nan
        return DataLoader(data)

    trainer = make_trainer(data_creator=mostly_bad, config={BATCH_SIZE: 1})
    with pytest.raises(RunError, match="25 steps in a row"):
        trainer.train()
    assert trainer.state_dict()["position"]["global_step"] == 26 + 25
    assert_trained_like(trainer, trained_on(0, 25, size=1))


@pytest.mark.filterwarnings("ignore:In step")
def test_a_line_search_that_ends_in_nan_is_undone(make_trainer):
    def make_optimizer(model, config):
        return torch.optim.LBFGS(model.parameters(), 0.1, max_iter=2)

    trainer = make_trainer(data_creator=with_bad_sample, optimizer_creator=make_optimizer)
    trainer.train(num_steps=2)
    before = trainer.state_dict()["models"]
    assert trainer.train(num_steps=1)["skipped_steps"] == 1
    assert_same(trainer.state_dict()["models"], before)


def test_skip_leaves_out_a_whole_accumulation(make_trainer):
    trainer = make_trainer(data_creator=with_bad_sample, on_nan="skip", accumulate_batches=2)
    with pytest.warns(UserWarning, match="In step 2 the loss"):
        trainer.train()
    assert_trained_like(trainer, trained_on(0, 2, size=24))


def test_raise_comes_before_the_update(make_trainer):
    trainer = make_trainer(data_creator=with_bad_sample, on_nan="raise", num_workers=2)
    with pytest.raises(RunError, match="In step 3 the loss on worker 1 is not finite"):
        trainer.train()
    assert trainer.state_dict()["position"]["global_step"] == 2
    assert_trained_like(trainer, trained_on(0, 1))


@pytest.mark.filterwarnings("ignore:In step 3")
def test_the_last_finite_checkpoint_stays(make_trainer, tmp_path):
    trainer = make_trainer(data_creator=with_bad_sample, on_nan="warn")
    with pytest.warns(UserWarning, match=r"At step 3, `0\.bias` is not finite"):
        trainer.fit(2, run_dir=tmp_path, validate_every=1)
    last = checkpoint.read(tmp_path / "last.pt")
    assert_same(last["models"][0], trained_on(0, 1).state_dict(), atol=1e-6)
    assert checkpoint.read(tmp_path / "best.pt")["position"]["global_step"] <= 2
    assert checkpoint.read(tmp_path / "non-finite.pt")["position"]["global_step"] == 10

    resumed = make_trainer(data_creator=with_bad_sample, on_nan="skip")
    assert len(resumed.fit(max_steps=5, run_dir=tmp_path, validate_every=1)) == 5
    assert_trained_like(resumed, trained_on(0, 1, 3, 4))
