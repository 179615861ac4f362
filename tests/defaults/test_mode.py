"""Whether a metric should be high or low is never guessed."""

import pytest
import torch

from distrain import ArgumentError, TorchTrainer, TrainingOperator
from distrain.callbacks import EarlyStopping
from distrain.tuning import sweep
from tests.defaults.support import regression


class Scored(TrainingOperator):
    def validate_batch(self, batch, batch_info):
        return {"val_dice": self.global_step / 20}


@pytest.mark.parametrize(
    "goal", [{"mode": "max"}, {"callbacks": [EarlyStopping("val_dice", "max")]}]
)
def test_best_pt_is_not_the_worst_for_an_unknown_metric(tmp_path, goal):
    with TorchTrainer(**regression(training_operator_cls=Scored)) as trainer:
        with pytest.raises(ArgumentError, match=r'`val_dice`.*mode="max"'):
            trainer.fit(4, run_dir=tmp_path, metric="val_dice")
        assert trainer.state_dict()["position"]["global_step"] == 0
        trainer.fit(4, run_dir=tmp_path, metric="val_dice", **goal)
    assert torch.load(tmp_path / "best.pt")["position"]["global_step"] == 16


@pytest.mark.parametrize("name", ["val_bleu", "neg_mse", "error_reduction", "val_accuracy_drop"])
def test_early_stopping_and_sweeps_need_a_mode_for_such_a_name(name, tmp_path):
    with pytest.raises(ArgumentError, match="mode="):
        EarlyStopping(name)
    with pytest.raises(ArgumentError, match=f"mode: .*`{name}`"):
        sweep(creators=regression(), metric=name, out=tmp_path)
