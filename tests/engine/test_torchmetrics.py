"""torchmetrics over the whole validation set, against scikit-learn."""

import pytest
import torch
from sklearn import metrics as sklearn
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from distrain import BATCH_SIZE, ArgumentError, TrainingOperator
from tests.parts import dataset

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def classification_metrics(config):
    from torchmetrics import classification

    return {
        "f1": classification.MulticlassF1Score(3),
        "auroc": classification.MulticlassAUROC(3),
        "confusion": classification.MulticlassConfusionMatrix(3),
    }


@pytest.mark.parametrize("num_workers", [1, 2, 3])
def test_f1_and_auroc_cover_every_sample_once(make_trainer, num_workers):
    trainer = make_trainer(
        metrics_creator=classification_metrics,
        config={"val_size": 1001, BATCH_SIZE: 10},
        num_workers=num_workers,
    )
    inputs, target = dataset(1001, seed=1).tensors
    for _ in range(2):
        trainer.train(num_steps=3)
        scores, chances = trainer.validate(), trainer.get_model()(inputs).softmax(1).detach()
        guesses = chances.argmax(1)
        assert scores["val_f1"] == pytest.approx(sklearn.f1_score(target, guesses, average="macro"))
        auroc = sklearn.roc_auc_score(target, chances, multi_class="ovr")
        assert scores["val_auroc"] == pytest.approx(auroc, abs=1e-5)
        assert scores["val_confusion"] == sklearn.confusion_matrix(target, guesses).tolist()
        assert type(scores["val_f1"]) is float


def test_a_worker_without_samples_adds_nothing(make_trainer):
    keywords = {"metrics_creator": classification_metrics, "config": {"val_size": 2, BATCH_SIZE: 6}}
    one, three = (
        make_trainer(**keywords).validate(),
        make_trainer(num_workers=3, **keywords).validate(),
    )
    assert torch.tensor(three["val_confusion"]).sum() == 2
    assert [three[name] for name in ("val_f1", "val_auroc")] == [one["val_f1"], one["val_auroc"]]


def test_small_batches_of_logits_are_not_taken_for_probabilities(make_trainer):
    from torchmetrics.classification import BinaryAUROC

    inputs, classes = dataset(101).tensors
    samples = TensorDataset(inputs, (classes == 0).float().unsqueeze(1))
    trainer = make_trainer(
        model_creator=lambda _: nn.Linear(8, 1),
        data_creator=lambda _: (DataLoader(samples, 1), DataLoader(samples, 1)),
        loss_creator=nn.BCEWithLogitsLoss,
        metrics_creator=lambda _: {"auroc": BinaryAUROC()},
        num_workers=2,
    )
    expected = sklearn.roc_auc_score(classes == 0, trainer.get_model()(inputs).detach())
    assert trainer.validate()["val_auroc"] == pytest.approx(expected)


def test_an_own_validate_batch_updates_the_metrics_itself(make_trainer):
    from torchmetrics import MetricCollection, PearsonCorrCoef, R2Score

    class Own(TrainingOperator):
        def validate_batch(self, batch, batch_info):
            for metric in self.metrics.values() if batch_info["update"] else ():
                metric.update(batch[0][:, 0], batch[0][:, :2].sum(1))

    trainer = make_trainer(
        metrics_creator=lambda _: MetricCollection({"r2": R2Score(), "pearson": PearsonCorrCoef()}),
        training_operator_cls=Own,
        num_workers=2,
    )
    with pytest.raises(ArgumentError, match="has seen no data"):
        trainer.validate(info={"update": False})
    inputs, _ = dataset(101, seed=1).tensors
    guess, truth = inputs[:, 0], inputs[:, :2].sum(1)
    scores = trainer.validate(info={"update": True})
    assert scores["val_r2"] == pytest.approx(sklearn.r2_score(truth, guess), abs=1e-5)
    assert scores["val_pearson"] == pytest.approx(
        torch.corrcoef(torch.stack([guess, truth]))[0, 1].item(), abs=1e-5
    )
