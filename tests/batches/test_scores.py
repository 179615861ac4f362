"""Plain functions as metrics, perplexity, and what a row says about its costs."""

import math
import time
from functools import partial

import pytest
import torch.nn.functional as F
from sklearn.metrics import f1_score, r2_score
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from distrain import BATCH_SIZE, ArgumentError, TrainingOperator, WorkerError
from distrain.loggers import Logger
from tests.batches.parts import Tagger, pad, text_parts, texts
from tests.parts import dataset


def classifier_metrics(config):
    def macro_f1(outputs, targets):
        return f1_score(targets, outputs.argmax(1), average="macro")

    def seen(outputs, targets):
        return {"first": outputs[:, 0], "targets": targets}

    return {"f1": macro_f1, "seen": seen}


@pytest.mark.parametrize(
    ("keywords", "options"),
    [
        ({"num_workers": 3}, {}),
        ({"num_workers": 2, "strategy": "fsdp"}, {"shuffle": True, "drop_last": True}),
        ({"micro_batch_size": 5}, {}),
    ],
)
def test_a_function_gets_the_whole_set_once_and_in_order(make_trainer, keywords, options):
    def data(config):
        size = config[BATCH_SIZE]
        return DataLoader(dataset(50), size), DataLoader(dataset(97, seed=1), size, **options)

    trainer = make_trainer(data_creator=data, metrics_creator=classifier_metrics, **keywords)
    (row,) = trainer.fit(1, metric="val_f1")
    inputs, targets = dataset(97, seed=1).tensors
    outputs = trainer.get_model()(inputs).detach()
    assert row["val_f1"] == f1_score(targets, outputs.argmax(1), average="macro")
    assert row["val_seen_targets"] == targets.tolist()
    assert row["val_seen_first"] == pytest.approx(outputs[:, 0].tolist(), abs=1e-6)


def test_the_default_validation_needs_no_second_forward_pass(make_trainer):
    trainer, sizes = make_trainer(metrics_creator=classifier_metrics), []
    trainer.apply_all_operators(
        lambda own: own.model.register_forward_hook(lambda _, __, out: sizes.append(len(out)))
    )
    trainer.validate()
    assert sum(sizes) == 101


def test_a_function_of_scikit_learn_gets_the_targets_first(make_trainer):
    inputs = dataset(40).tensors[0]
    loader = DataLoader(TensorDataset(inputs, inputs[:, :3] * 5), 12)
    trainer = make_trainer(
        data_creator=lambda config: (loader, loader),
        loss_creator=nn.MSELoss,
        metrics_creator=lambda config: {"r2": partial(r2_score, force_finite=False)},
    )
    expected = r2_score(inputs[:, :3] * 5, trainer.get_model()(inputs).detach())
    assert trainer.validate()["val_r2"] == pytest.approx(expected)


def test_generated_text_is_scored(make_trainer):
    class Generating(TrainingOperator):
        def predict_batch(self, batch, batch_info):
            batch.pop("labels")
            return ["x" * length for length in batch["attention_mask"].sum(1).tolist()]

    def lengths(outputs, targets):
        return {"text": list(map(len, outputs)), "labels": [int(row[0]) for row in targets]}

    trainer = make_trainer(
        **text_parts(),
        training_operator_cls=Generating,
        metrics_creator=lambda config: {"of": lengths},
        micro_batch_size=2,
        num_workers=2,
    )
    scores = trainer.validate()
    assert scores["val_of_text"] == [len(sample["labels"]) for sample in texts(seed=1)]
    assert scores["val_of_labels"] == [int(sample["labels"][0]) for sample in texts(seed=1)]


@pytest.mark.parametrize(
    ("function", "words"),
    [(lambda outputs: 0, "outputs, targets"), (lambda outputs, targets: None, "`val_x` is None")],
)
def test_a_bad_function_is_named(make_trainer, function, words):
    with pytest.raises(ArgumentError, match=words):
        make_trainer(metrics_creator=lambda config: {"x": function}).validate()


def test_a_functions_error_says_what_it_was_given(make_trainer):
    trainer = make_trainer(**text_parts(), metrics_creator=classifier_metrics)
    with pytest.raises(
        WorkerError, match=r"`f1` gets what predict_batch returns.*dict with logits"
    ):
        trainer.validate()


class WithoutLoss(Tagger):
    def forward(self, input_ids, attention_mask):
        return super().forward(input_ids, attention_mask, input_ids)["logits"]


class Shifting(Tagger):
    def forward(self, input_ids, attention_mask, labels):
        logits = super().forward(input_ids, attention_mask, labels)["logits"]
        loss = F.cross_entropy(logits[:, :-1].movedim(-1, 1), labels[:, 1:])
        return {"loss": loss, "logits": logits}


def smoothed(config):
    return nn.CrossEntropyLoss(label_smoothing=0.3)


@pytest.mark.parametrize(
    "keywords",
    [
        {"num_workers": 2, "micro_batch_size": 4},
        {"model_creator": Shifting},
        {"model_creator": WithoutLoss, "loss_creator": nn.CrossEntropyLoss},
        {"model_creator": WithoutLoss, "loss_creator": smoothed},
    ],
)
def test_perplexity_is_that_of_the_plain_cross_entropy(make_trainer, keywords):
    trainer = make_trainer(**text_parts() | keywords)
    model = (Shifting if keywords.get("model_creator") is Shifting else Tagger)({})
    model.load_state_dict(trainer.state_dict()["models"][0])
    expected = math.exp(model(**pad(texts(seed=1)))["loss"].item())
    assert trainer.validate()["val_perplexity"] == pytest.approx(expected, rel=1e-5)


def test_other_losses_have_no_perplexity(make_trainer):
    def doubled(config):
        return lambda logits, labels: 2 * F.cross_entropy(logits.movedim(-1, 1), labels)

    for keywords in ({}, text_parts() | {"model_creator": WithoutLoss, "loss_creator": doubled}):
        assert not [name for name in make_trainer(**keywords).validate() if "perplexity" in name]


def test_rows_and_loggers_say_where_the_time_went(make_trainer, tmp_path, capsys):
    class Recording(Logger):
        def log_scalars(self, scalars, step):
            names.update(scalars)

    def slow_pad(samples):
        time.sleep(0.01)
        return pad(samples)

    names = set()
    loader = DataLoader(texts(), 12, collate_fn=slow_pad)
    parts = text_parts() | {"data_creator": lambda config: (loader, loader), "use_tqdm": True}
    options = {"log_every": 1, "loggers": [Recording()], "metric": "val_perplexity"}
    row = make_trainer(**parts).fit(2, run_dir=tmp_path, **options)[-1]
    num_tokens = sum(len(sample["labels"]) for sample in texts())
    assert row["tokens_per_second"] * row["seconds"] == pytest.approx(num_tokens)
    assert 0.03 <= row["data_seconds"] < row["seconds"]
    assert row["validation_seconds"] >= 0.03 and row["save_seconds"] > 0
    assert {"step/tokens_per_second", "val_perplexity", "data_seconds"} <= names
    shown = capsys.readouterr()
    assert "tokens/s" in shown.out and "tokens/s" in shown.err and "data wait" in shown.err


def test_tokens_are_counted_in_the_batch_that_the_default_step_gets(make_trainer):
    class Renaming(TrainingOperator):
        def train_batch(self, batch, batch_info):
            batch = batch[0]
            return super().train_batch(
                {"input": batch["input_ids"], "y": batch["labels"]}, batch_info
            )

    loader = DataLoader(texts(), 12, collate_fn=lambda samples: (pad(samples), None))
    trainer = make_trainer(
        model_creator=lambda config: nn.Embedding(11, 11),
        data_creator=lambda config: loader,
        training_operator_cls=Renaming,
    )
    num_labels = int((pad(texts())["labels"] > 0).sum())
    assert trainer.train()["tokens_per_sample"] == pytest.approx(num_labels / 29)
