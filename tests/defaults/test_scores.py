"""An operator's own scores are those of one worker, over the whole validation set."""

import pytest
import torch
import torch.distributed as dist

from distrain import BATCH_SIZE, ArgumentError, TorchTrainer, TrainingOperator
from tests.defaults.support import TWO, built, linear, points, regression

SIZE = 33  # so that one worker has no sample in the last batch


def scores(output, target):
    error = output - target
    r2 = 1 - error.square().sum() / (target - target.mean()).square().sum()
    return {
        "val_r2": r2.item(),
        "num_wrong": int((error.abs() > 0.5).sum()),
        "first": target[0].item(),
    }


def wanted_scores():
    inputs, target = points(SIZE)
    return scores(built(linear)(inputs), target)


class Whole(TrainingOperator):
    def validate(self, val_iterator, info):
        batches = self.validation_loader if self.config.get("from_loader") else val_iterator
        with torch.no_grad():
            pairs = [(self.model(x), y) for x, y in batches]
        assert self.config.get("from_loader") or len(pairs) == len(val_iterator) or self.world_rank
        return scores(*(torch.cat(each) for each in zip(*pairs, strict=True)))


@pytest.mark.parametrize(
    ("from_loader", "keywords"), [(False, {}), (True, {}), (False, {"strategy": "fsdp"})]
)
def test_an_own_validate_gives_one_workers_scores(from_loader, keywords):
    parts = regression(SIZE, training_operator_cls=Whole, config={"from_loader": from_loader})
    with TorchTrainer(**parts, **TWO, **keywords) as trainer:
        for _ in range(2):
            wanted = wanted_scores() | {"num_samples": SIZE, "batch_count": 5}
            assert trainer.validate() == pytest.approx(wanted)
        assert [own["num_samples"] for own in trainer.validate(reduce_results=False)] == [17, 16]


def test_what_an_operator_has_added_up_itself_is_kept():
    class Reduces(Whole):
        def validate(self, val_iterator, info):
            batches = list(val_iterator)
            dist.all_reduce(count := torch.tensor(sum(len(target) for _, target in batches)))
            pairs = [(self.model(x), y) for x, y in batches]
            return scores(*map(torch.cat, zip(*pairs, strict=True))) | {"count": count}

    with TorchTrainer(**regression(SIZE, training_operator_cls=Reduces), **TWO) as trainer:
        result = trainer.validate()
    assert (result["count"], result["val_r2"]) == (SIZE, pytest.approx(wanted_scores()["val_r2"]))


@pytest.mark.parametrize("workers", [{}, TWO], ids=["one", "two"])
def test_a_tensor_from_validate_batch_covers_all_batches(workers):
    class PerColumn(TrainingOperator):
        def validate_batch(self, batch, batch_info):
            return {"per_class": batch[0].abs().mean(0), "array": batch[0].numpy().mean(0)}

    parts = regression(SIZE, training_operator_cls=PerColumn, config={BATCH_SIZE: 6})
    with TorchTrainer(**parts, **workers) as trainer:
        result, inputs = trainer.validate(), points(SIZE)[0]
    torch.testing.assert_close(result["per_class"], inputs.abs().mean(0))
    torch.testing.assert_close(torch.as_tensor(result["array"]), inputs.mean(0))


def test_rows_from_validate_batch_are_refused():
    class Rows(TrainingOperator):
        def validate_batch(self, batch, batch_info):
            return {"predictions": self.model(batch[0])}

    refusal = pytest.raises(ArgumentError, match=r"`predictions`.*trainer\.predict")
    with TorchTrainer(**regression(training_operator_cls=Rows)) as trainer, refusal:
        trainer.validate()
