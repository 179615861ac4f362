"""A loss's count is found from the loss itself, wherever and however it is computed."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from distrain import BATCH_SIZE, ArgumentError, TorchTrainer, TrainingOperator, WorkerError
from distrain.trainer import controller_of
from tests.defaults.support import built, by_hand, same_update, sentences, weights

SIZE, BATCH = 19, 8  # the last batch has uneven shares
CLASS_WEIGHTS = torch.linspace(0.5, 3, 7)


def by_token(logits, labels):
    return F.cross_entropy(logits.transpose(1, 2), labels, reduction="none")


def flat(logits, labels, **keywords):
    return F.cross_entropy(logits.flatten(0, 1), labels.flatten(), **keywords)


def mask(labels):
    return (labels != -100).float()


def by_sentence(logits, labels):
    return by_token(logits, labels).sum(1) / mask(labels).sum(1)


def in_place(logits, labels):
    loss = flat(logits, labels)
    loss += 0.5 * flat(-logits, labels)
    loss /= 3
    return loss


def with_balance(logits, labels, num_experts=7, num_layers=1):
    """A mixture's: each expert's share of the tokens, times its mean probability."""
    scores = [(k * logits[..., :num_experts]).flatten(0, 1).softmax(1) for k in range(num_layers)]
    shares = F.one_hot(scores[-1].argmax(1), num_experts).float().mean(0)
    means = sum(each.sum(0) for each in scores) / (num_layers * len(scores[0]))
    return flat(logits, labels.clamp(min=0)) + 0.01 * (shares * means[None]).sum()


def pairs(logits):
    return logits[:, 0] @ logits[:, 1].T / 0.1


LOSSES = {
    "ignore_index": flat,
    "classes second": lambda x, y: F.cross_entropy(x.transpose(1, 2), y),
    "shifted": lambda x, y: flat(x[:, :-1], y[:, 1:]),
    "class weights": lambda x, y: flat(x, y, weight=CLASS_WEIGHTS),
    "smoothed": lambda x, y: flat(x, y, label_smoothing=0.1),
    "masked": lambda x, y: (by_token(x, y) * mask(y)).sum() / mask(y).sum(),
    "masked, guarded": lambda x, y: by_token(x, y).sum() / mask(y).sum().clamp(min=1),
    "masked, by a number": lambda x, y: by_token(x, y).sum() / (y != -100).sum().item(),
    "masked, divided first": lambda x, y: (by_token(x, y) / mask(y).sum()).sum(),
    "masked, of means": lambda x, y: by_token(x, y).mean() / mask(y).mean(),
    "masked, by weights": lambda x, y: (by_token(x, y) * (mask(y) / mask(y).mean())).mean(),
    "masked, item by item": lambda x, y: (by_token(x, y) * mask(y) / mask(y).mean()).mean(),
    "masked, over all positions": lambda x, y: (by_token(x, y) * mask(y)).mean(),
    "weighted outputs": lambda x, y: (
        x[:, 0].abs().mean() + (x[:, 1].square().mean(0) * CLASS_WEIGHTS).sum()
    ),
    "selected": lambda x, y: by_token(x, y)[y != -100].mean(),
    "by sentence": lambda x, y: by_sentence(x, y).mean(),
    "by sentence, in a loop": lambda x, y: sum(map(F.cross_entropy, x, y)) / len(y),
    "by sentence, stacked": lambda x, y: torch.stack(list(map(F.cross_entropy, x, y))).mean(),
    "by samples": lambda x, y: by_token(x, y).sum() / len(y),
    "samples first": lambda x, y: by_token(x, y).mean(0).sum(),
    "batchmean": lambda x, y: F.kl_div(
        x.log_softmax(2), x.detach() * 0 + 0.1, reduction="batchmean"
    ),
    "two heads": lambda x, y: (flat(x, y) + flat(-x, y)) / 2,
    "four heads": lambda x, y: torch.stack([flat(x * k, y) for k in range(1, 5)]).mean(),
    "weighted heads": lambda x, y: (
        torch.stack([flat(x, y), flat(-x, y)]) * torch.tensor([0.3, 2]) + 1
    ).sum(),
    "masked, by an inverse": lambda x, y: (1 / mask(y).sum()) * by_token(x, y).sum(),
    "first tokens, in a loop": lambda x, y: torch.stack(
        list(map(F.cross_entropy, x[:, 0], y[:, 0]))
    ).mean(),
    "squared norm": lambda x, y: 0.05 * x.norm(2).pow(2) / len(y),
    "by an inverse": lambda x, y: by_token(x, y).sum() * (1 / len(y)),
    "in place": in_place,
    "sum": lambda x, y: flat(x, y, reduction="sum"),
    "sum, as a mean times the samples": lambda x, y: by_sentence(x, y).mean() * len(y),
    "half a sum": lambda x, y: 0.5 * by_token(x, y).sum(),
}
WITHOUT_A_COUNT = {
    "root": (lambda x, y: flat(x, y).sqrt(), "operation on the whole batch"),
    "ratio": (lambda x, y: x[..., 0].sum() / x.square().sum(), "operation on the whole batch"),
    "mean and sum": (lambda x, y: flat(x, y) + x.square().sum(), "adds a sum .* to a mean"),
    "two counts": (lambda x, y: flat(x, y) + x.square().mean(), "different counts"),
    "Dice by class": (
        lambda x, y: 1 - (x.softmax(2).sum((0, 1)) / (x.sigmoid().sum((0, 1)) + 1)).mean(),
        "totals over the batch",
    ),
    "variance": (lambda x, y: flat(x, y) + x[:, 0].var(0).mean(), "totals over the batch"),
    "negatives": (
        lambda x, y: F.cross_entropy(x[:, 0] @ x[:, 1].T / 0.1, torch.arange(len(y))),
        "negatives from the batch",
    ),
    "pairs by sign": (
        lambda x, y: -F.logsigmoid((2 * torch.eye(len(y)) - 1) * pairs(x)).sum(1).mean(),
        "negatives from the batch",
    ),
    "pairs as targets": (
        lambda x, y: F.binary_cross_entropy_with_logits(pairs(x), torch.eye(len(y))),
        "negatives from the batch",
    ),
    "pairs on the diagonal": (
        lambda x, y: -pairs(x).log_softmax(1).diag().mean(),
        "negatives from the batch",
    ),
    "balance": (with_balance, "balance"),
    "balance, an expert for each sample": (
        lambda x, y: with_balance(x, y, min(len(y), 7)),
        "balance",
    ),
    "balance, many layers": (lambda x, y: with_balance(x, y, num_layers=12), "balance"),
    "means in a loop": (
        lambda x, y: sum(map(F.cross_entropy, x[:, 0], y[:, 0])),
        "a mean for each sample",
    ),
    "constant": (lambda x, y: by_token(x, y).sum() / 1001, "divided by 1001"),
}
ALL = LOSSES | {name: loss for name, (loss, _) in WITHOUT_A_COUNT.items()}
ALL["declared"] = lambda x, y: (flat(x, y).sqrt(), len(y))


class Tagger(nn.Module):
    def __init__(self, config):
        super().__init__()
        self.table, self.head, self.loss = nn.Embedding(7, 4), nn.Linear(4, 7), config.get("loss")

    def forward(self, input_ids, labels=None):
        logits = self.head(self.table(input_ids))
        return logits if labels is None else {"loss": ALL[self.loss](logits, labels)}


def penalty(model):
    return 0.01 * sum(p.square().sum() for p in model.parameters()) + model.head.weight.norm()


class Styled(TrainingOperator):
    def train_batch(self, batch, batch_info):
        loss = self.criterion(self.model(batch[0]), batch[1])
        if self.config["style"] == "penalty":
            loss = loss + penalty(self.model)
        for part in [loss * 0.3, loss * 0.7] if self.config["style"] == "twice" else [loss]:
            if self.config["style"] in ("helpers", "penalty"):
                self.backward(part)
            else:
                part.backward(retain_graph=True)
        if self.config["style"] in ("helpers", "penalty"):
            self.step(self.optimizer)
        else:
            self.optimizer.step(), self.optimizer.zero_grad()
        return {"train_loss": loss.item()}

    def validate_batch(self, batch, batch_info):
        return {"val_loss": self.criterion(self.model(batch[0]), batch[1]).item()}


def make_loaders(config):
    data = TensorDataset(*sentences(SIZE))
    if config["style"] == "own loss":
        data = [{"input_ids": tokens, "labels": labels} for tokens, labels in data]
    return DataLoader(data, config[BATCH_SIZE]), DataLoader(data, config[BATCH_SIZE])


def parts(style, loss="ignore_index", batch_size=BATCH, **keywords):
    return {
        "model_creator": Tagger,
        "data_creator": make_loaders,
        "optimizer_creator": torch.optim.SGD,
        "loss_creator": None if style == "own loss" else lambda config: ALL[config["loss"]],
        "training_operator_cls": None if style in ("criterion", "own loss") else Styled,
        "config": {"lr": 0.01, BATCH_SIZE: batch_size, "loss": loss, "style": style},
        "seed": 0,
        "use_gpu": False,
    } | keywords


@pytest.fixture(scope="module")
def restarted():
    """Two workers for each style, which start over with each loss."""
    trainers = {}

    def restart(style, loss):
        key = style if style in ("criterion", "own loss") else "operator"
        if key not in trainers:
            trainers[key] = TorchTrainer(**parts(style), num_workers=2, launcher="local")
        controller_of(trainers[key]).start_over(parts(style, loss)["config"])
        return trainers[key]

    yield restart
    for trainer in trainers.values():
        trainer.shutdown()


def plain_model(name, epochs=2, extra=lambda model: 0):
    batches = list(DataLoader(TensorDataset(*sentences(SIZE)), BATCH)) * epochs
    return by_hand(Tagger, batches, lambda m, b: LOSSES[name](m(b[0]), b[1]) + extra(m), lr=0.01)


@pytest.mark.parametrize("style", ["criterion", "own loss", "helpers", "plain"])
@pytest.mark.parametrize("name", LOSSES)
def test_two_workers_make_the_updates_and_the_val_loss_of_one(restarted, name, style):
    trainer, model = restarted(style, name), plain_model(name)
    trainer.train(), trainer.train()
    same_update(Tagger, model, weights(trainer), tolerance=1e-4)
    tokens, labels = sentences(SIZE)
    if "sum" not in name:
        wanted = LOSSES[name](model(tokens), labels).item()
        assert trainer.validate()["val_loss"] == pytest.approx(wanted, rel=1e-5)


@pytest.mark.parametrize("style", ["criterion", "helpers"])
@pytest.mark.parametrize("name", LOSSES)
def test_accumulated_batches_make_the_update_of_the_joined_ones(name, style):
    with TorchTrainer(**parts(style, name, BATCH // 2), accumulate_batches=2) as trainer:
        trainer.train(), trainer.train()
        same_update(Tagger, plain_model(name), weights(trainer), tolerance=1e-4)


def test_a_penalty_on_the_weights_has_no_count(restarted):
    trainer = restarted("penalty", "masked")
    trainer.train()
    same_update(Tagger, plain_model("masked", 1, penalty), weights(trainer), tolerance=1e-4)


def test_a_penalty_beside_a_sum_is_refused_since_each_part_would_add_it(restarted):
    with pytest.raises((ArgumentError, WorkerError), match="penalty on the weights to a sum"):
        restarted("penalty", "sum").train()


def test_a_weight_that_equals_one_shares_inverse_stays_a_weight():
    loss = lambda x, y: by_token(x, y).sum() * (1 / 3)  # noqa: E731  The last batch has 3 samples.
    keywords = parts("criterion", batch_size=BATCH // 2, loss_creator=lambda _: loss)
    keywords["data_creator"] = lambda _: DataLoader(TensorDataset(*sentences(23)), 4)
    batches = DataLoader(TensorDataset(*sentences(23)), BATCH)
    with TorchTrainer(**keywords, accumulate_batches=2) as trainer:
        trainer.train()
        model = by_hand(Tagger, batches, lambda m, b: loss(m(b[0]), b[1]), lr=0.01)
        same_update(Tagger, model, weights(trainer), tolerance=1e-4)


def test_a_second_backward_of_a_sum_does_not_add_the_first_again(restarted):
    trainer = restarted("twice", "sum")
    trainer.train()
    same_update(Tagger, plain_model("sum", 1), weights(trainer), tolerance=1e-4)


@pytest.mark.parametrize("name", WITHOUT_A_COUNT)
def test_a_loss_without_a_count_is_refused_only_where_that_matters(name):
    with TorchTrainer(**parts("criterion", name)) as whole:
        assert math.isfinite(whole.train()["train_loss"] + whole.validate()["val_loss"])
    with TorchTrainer(**parts("criterion", name), accumulate_batches=2) as split:
        with pytest.raises(ArgumentError, match=f"{WITHOUT_A_COUNT[name][1]}.*loss_count"):
            split.train()
        assert split.state_dict()["position"]["global_step"] == 0


@pytest.mark.parametrize(
    ("divisor", "is_count"),
    [
        (lambda x: torch.tensor(100.0), False),
        (lambda x: torch.tensor(7.0), False),
        (lambda x: torch.ones(len(x), 5).sum(), True),
        (lambda x: (x.detach() > 0).sum(), True),
    ],
    ids=["large", "odd", "five for each sample", "of the outputs"],
)
def test_a_tensor_that_divides_a_sum_is_refused_once_it_proves_constant(divisor, is_count):
    loss = lambda x, y: by_token(x, y).sum() / divisor(x)  # noqa: E731
    keywords = parts("criterion", batch_size=2, loss_creator=lambda _: loss)
    with TorchTrainer(**keywords, accumulate_batches=2) as trainer:
        if is_count:
            assert trainer.train()["num_updates"] == 5
            return
        with pytest.raises(ArgumentError, match="in each batch, which is no count"):
            trainer.train()


def test_a_plain_backward_is_refused_too_and_a_given_count_wins(restarted):
    with pytest.raises((ArgumentError, WorkerError), match="operation on the whole batch"):
        restarted("plain", "root").train()
    assert restarted("criterion", "declared").train()["num_updates"] == 3


@pytest.mark.parametrize("style", ["criterion", "own loss", "helpers"])
def test_train_loss_is_a_total_over_a_count_however_the_epoch_is_cut(style, tmp_path):
    tokens, labels = sentences(SIZE)
    wanted = pytest.approx(flat(built(Tagger)(tokens), labels).item(), rel=1e-6)
    keywords = parts(style, batch_size=2)
    keywords["config"]["lr"] = 0.0
    with TorchTrainer(**keywords) as trainer:
        assert trainer.train()["train_loss"] == wanted
        assert trainer.fit(2, run_dir=tmp_path, checkpoint_every=3)[-1]["train_loss"] == wanted


@pytest.mark.parametrize("name", ["ignore_index", "masked", "masked, guarded", "selected"])
def test_rows_without_labels_add_nothing(name):
    tokens, labels = sentences()
    labels[[2, 3, 12, 13, 14, 15]] = -100  # one worker's share, and one whole batch
    rows = TensorDataset(tokens, labels)
    loss = LOSSES[name]
    model = by_hand(Tagger, list(DataLoader(rows, 4))[:3], lambda m, b: loss(m(b[0]), b[1]), 0.01)
    keywords = parts(
        "criterion", name, data_creator=lambda _: (DataLoader(rows, 2), DataLoader(rows))
    )
    del keywords["config"][BATCH_SIZE]
    with TorchTrainer(**keywords, num_workers=2, launcher="local") as trainer:
        (row,) = trainer.fit(1)
        same_update(Tagger, model, weights(trainer), tolerance=1e-4)
    assert row["val_loss"] == pytest.approx(loss(model(tokens), labels).item(), rel=1e-5)
    assert math.isfinite(row["train_loss"])


@pytest.mark.parametrize("is_sequence", [False, True])
def test_a_criterion_is_applied_to_a_mapping(is_sequence):
    class Classifier(Tagger):
        def forward(self, input_ids, labels=None):
            logits = super().forward(input_ids)
            logits = logits if is_sequence else logits.mean(1)
            return {"loss": None if labels is None else logits.sum(), "logits": logits}

    def loss_of(model, batch):
        logits = model(batch["input_ids"])["logits"]
        return F.cross_entropy(logits.movedim(-1, 1), batch["labels"], CLASS_WEIGHTS)

    samples = zip(*sentences(), strict=True)
    rows = [{"input_ids": x, "labels": y if is_sequence else y[0]} for x, y in samples]
    keywords = parts(
        "criterion",
        model_creator=Classifier,
        data_creator=lambda _: DataLoader(rows, 4),
        loss_creator=lambda _: nn.CrossEntropyLoss(CLASS_WEIGHTS),
        config={"lr": 0.05},
    )
    with TorchTrainer(**keywords, accumulate_batches=2) as trainer:
        trainer.train()
        same_update(Classifier, by_hand(Classifier, DataLoader(rows, 8), loss_of), weights(trainer))
        assert len(trainer.predict(DataLoader(rows, 4))["logits"]) == 16


def test_a_criterion_that_cannot_be_applied_is_refused():
    class OwnLossOnly(Tagger):
        def forward(self, input_ids, labels):
            return super().forward(input_ids, labels)

    keywords = parts("own loss", model_creator=OwnLossOnly, loss_creator=nn.CrossEntropyLoss)
    with TorchTrainer(**keywords) as trainer, pytest.raises(ArgumentError, match="no `logits`"):
        trainer.train()


def gpt(config):
    import transformers

    shape = {"vocab_size": 7, "n_positions": 12, "n_embd": 8, "n_layer": 1, "n_head": 2}
    shape |= dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), 0.0)
    return transformers.GPT2LMHeadModel(
        transformers.GPT2Config(**shape, bos_token_id=0, eos_token_id=0, use_cache=False)
    )


class Wrapped(nn.Module):
    def __init__(self, config):
        super().__init__()
        self.inner = gpt(config)

    def forward(self, input_ids, labels):
        return self.inner(input_ids, labels=labels).loss


def compiled(config):
    model = Wrapped(config)
    model.compile(backend="aot_eager", dynamic=True)
    return model


@pytest.mark.slow  # workers import transformers, and compile
@pytest.mark.parametrize(
    ("creator", "num_workers", "strategy"),
    [(gpt, 3, "ddp"), (Wrapped, 2, "fsdp"), (compiled, 2, "ddp")],
    ids=["bare", "wrapped", "compiled"],
)
def test_a_causal_language_model_scores_and_trains_alike_everywhere(creator, num_workers, strategy):
    def loss_of(model, batch):
        output = model(**batch)
        return getattr(output, "loss", output)

    eager = Wrapped if creator is compiled else creator
    loader = make_loaders({"style": "own loss", BATCH_SIZE: BATCH})[0]
    whole = next(iter(DataLoader(loader.dataset, SIZE)))
    wanted = pytest.approx(loss_of(built(eager), whole).item(), rel=1e-5)
    keywords = parts("own loss", model_creator=creator)
    with TorchTrainer(**keywords | {"model_creator": eager}) as one:
        assert one.validate()["val_loss"] == wanted
    keywords |= {"num_workers": num_workers, "launcher": "local"}
    with TorchTrainer(**keywords | ({"strategy": "fsdp"} if strategy == "fsdp" else {})) as several:
        for size in (2, 3, 16):
            assert several.validate(data=DataLoader(loader.dataset, size))["val_loss"] == wanted
        several.train(), several.train()
        model = by_hand(eager, list(loader) * 2, loss_of, lr=0.01)
        same_update(eager, model, weights(several), tolerance=1e-4)
