"""A loss and its scores mean the same however the batch is split."""

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader, TensorDataset

from distrain import BATCH_SIZE, DistrainError, TrainingOperator
from tests.parts import assert_trained_like, dataset, model_creator
from tests.reports.support import SIZE, by_hand, cross_entropy, task


def test_a_column_against_a_flat_target_is_not_broadcast(make_trainer):
    inputs = dataset(SIZE).tensors[0]
    trainer = make_trainer(
        model_creator=lambda config: nn.Linear(8, 1),
        data_creator=lambda config: DataLoader(TensorDataset(inputs, inputs[:, 0]), 12),
        loss_creator=nn.MSELoss,
    )
    with pytest.raises(DistrainError, match=r"\(12, 1\).*\(12,\)"):
        trainer.train()


def test_ctc_is_a_mean_over_samples_whatever_their_lengths(make_trainer):
    generator = torch.Generator().manual_seed(0)
    frames = torch.randn(22, 6, 8, generator=generator)
    labels = torch.randint(1, 3, (22, 3), generator=generator)
    labels[torch.arange(3) >= torch.randint(1, 4, (22, 1), generator=generator)] = 0
    data = TensorDataset(frames, labels)

    def ctc(logits, target):
        steps = torch.full((len(target),), 6)
        scores = logits.log_softmax(2).transpose(0, 1)
        return functional.ctc_loss(scores, target, steps, (target > 0).sum(1))

    trainer = make_trainer(
        data_creator=lambda config: DataLoader(data, config[BATCH_SIZE]),
        loss_creator=lambda config: ctc,
        config={BATCH_SIZE: 7},
        accumulate_batches=2,
        num_workers=2,
    )
    trainer.train()
    plain = by_hand(model_creator, DataLoader(data, 14), lambda m, b: ctc(m(b[0]), b[1]))
    assert_trained_like(trainer, plain)


def tiny_llama(**options):
    import transformers

    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2}
    shape = transformers.LlamaConfig(vocab_size=11, num_hidden_layers=1, **sizes, **options)
    return transformers.LlamaForCausalLM(shape)


def sentences(length):
    tokens = torch.randint(11, (8, length), generator=torch.Generator().manual_seed(length))
    labels = tokens.masked_fill(torch.arange(length) > torch.arange(8)[:, None] + 1, -100)
    return [{"input_ids": x, "labels": y} for x, y in zip(tokens, labels, strict=True)]


def test_label_smoothing_shifts_the_labels_of_a_model_with_adapters(make_trainer):
    import peft

    def adapted(config):
        return peft.get_peft_model(tiny_llama(), peft.LoraConfig(r=2, task_type="CAUSAL_LM"))

    def smoothed(model, batch):
        logits = model(batch["input_ids"]).logits[:, :-1].mT
        return functional.cross_entropy(logits, batch["labels"][:, 1:], label_smoothing=0.1)

    trainer = make_trainer(
        model_creator=adapted,
        data_creator=lambda config: DataLoader(sentences(6), 2),
        config={"label_smoothing": 0.1},
        accumulate_batches=2,
    )
    trainer.train()
    assert_trained_like(trainer, by_hand(adapted, DataLoader(sentences(6), 4), smoothed))


def test_long_validation_rows_do_not_rescale_the_rotary_embedding_of_training(make_trainer):
    def stretching(config):
        rope = {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 10.0}
        return tiny_llama(max_position_embeddings=6, rope_parameters=rope, initializer_range=0.5)

    trainer = make_trainer(
        model_creator=stretching,
        data_creator=lambda config: (DataLoader(sentences(6), 4), DataLoader(sentences(24), 4)),
        loss_creator=None,
    )
    trainer.train(num_steps=1)
    trainer.validate()
    trainer.train()
    plain = by_hand(stretching, DataLoader(sentences(6), 4), lambda m, batch: m(**batch).loss)
    assert_trained_like(trainer, plain)


def test_a_metric_that_training_updates_scores_only_the_validation_set(make_trainer):
    from torchmetrics.classification import MulticlassAccuracy

    class Scoring(TrainingOperator):
        def train_batch(self, batch, batch_info):
            self.metrics["hits"].update(batch[1], batch[1])
            return super().train_batch(batch, batch_info)

    trainer = make_trainer(
        **task(training_operator_cls=Scoring),
        metrics_creator=lambda config: {"hits": MulticlassAccuracy(3, average="micro")},
    )
    trainer.train()
    inputs, target = dataset(SIZE, seed=1).tensors
    hits = by_hand(model_creator)(inputs).argmax(1) == target
    assert trainer.validate()["val_hits"] == pytest.approx(hits.float().mean().item())


def test_an_average_that_has_seen_no_update_does_not_hide_loaded_weights(make_trainer):
    source, trainer = make_trainer(**task()), make_trainer(**task(ema_decay=0.99))
    source.train()
    trainer.load_state_dict(source.state_dict())
    loss = cross_entropy(by_hand(model_creator), dataset(SIZE, seed=1).tensors)
    assert trainer.validate()["val_loss"] == pytest.approx(loss.item())


def padded_rows():
    generator = torch.Generator().manual_seed(0)
    labels = torch.randint(3, (37, 5), generator=generator)  # the last batch has one sample
    labels[torch.arange(5) >= torch.randint(1, 6, (37, 1), generator=generator)] = -100
    return TensorDataset(torch.randn(37, 5, 8, generator=generator), labels)


def over_tokens(model, batch, reduction="mean"):
    logits = model(batch[0]).flatten(0, 1)
    return functional.cross_entropy(logits, batch[1].flatten(), reduction=reduction)


def summed(model, batch):
    return over_tokens(model, batch, "sum")


def over_samples(model, batch):
    return model(batch[0]).square().sum() / len(batch[0]) / 2


def halved(model, batch):
    return model(batch[0]).square().mean() / 2


def penalty(model, batch):
    return model.weight.square().sum() / 10


def tagger(config):
    return nn.Linear(8, 3)


def accumulating(make_trainer, losses, **keywords):
    class Plain(TrainingOperator):
        def train_batch(self, batch, batch_info):
            for loss_of in losses:
                (loss := loss_of(self.model, batch)).backward()
            self.step(self.optimizer)
            return {"train_loss": loss.item()}

    return make_trainer(
        model_creator=tagger,
        data_creator=lambda config: DataLoader(padded_rows(), config[BATCH_SIZE]),
        training_operator_cls=Plain,
        config={BATCH_SIZE: 4},
        accumulate_batches=2,
        **keywords,
    )


@pytest.mark.parametrize(
    ("losses", "keywords"),
    [
        ([over_tokens], {}),
        ([summed], {}),
        ([over_samples], {}),
        ([halved], {}),
        ([penalty, over_tokens], {}),
        ([over_tokens], {"num_workers": 2}),
        ([summed, summed], {"num_workers": 2}),
        ([summed], {"num_workers": 2, "strategy": "fsdp"}),
    ],
)
def test_an_accumulated_plain_backward_gets_its_weight(make_trainer, losses, keywords):
    trainer = accumulating(make_trainer, losses, **keywords)
    trainer.train()
    whole = lambda model, batch: sum(loss_of(model, batch) for loss_of in losses)  # noqa: E731
    plain = by_hand(tagger, DataLoader(padded_rows(), 8), whole)
    torch.testing.assert_close(trainer.get_model().state_dict(), plain.state_dict())


def test_the_loss_of_a_plain_backward_is_reported_over_its_tokens(make_trainer):
    still = lambda model, config: torch.optim.SGD(model.parameters(), lr=0.0)  # noqa: E731
    trainer = accumulating(make_trainer, [over_tokens], optimizer_creator=still)
    expected = over_tokens(trainer.get_model(), padded_rows().tensors).item()
    assert trainer.train()["train_loss"] == pytest.approx(expected)


def test_accumulated_plain_passes_with_two_weights_are_refused(make_trainer):
    with pytest.raises(DistrainError, match="means over the same items"):
        accumulating(make_trainer, [over_tokens, summed]).train()
