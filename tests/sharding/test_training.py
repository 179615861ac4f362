"""Sharded workers give what a plain loop gives, or say by name why they cannot."""

import pytest
import safetensors.torch
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import MixedPrecisionPolicy
from torch.utils.data import DataLoader

from distrain import BATCH_SIZE, ArgumentError, TrainingOperator, WorkerError
from tests.parts import PlainBackward, assert_same, dataset, optimizer_creator
from tests.sharding.parts import (
    CONFIG,
    HSDP,
    REPLICATED,
    SHARDED,
    Block,
    Net,
    assert_weights,
    learned,
    needs_fsdp,
    plain_run,
)

pytestmark = needs_fsdp


def hits(config):
    import torchmetrics  # which takes each worker seconds

    return {"hits": torchmetrics.Accuracy("multiclass", num_classes=3)}


def rows_by_rank(trainer):
    return trainer.apply_all_operators(lambda o: len(o.model.blocks[0].up.weight.to_local()))


@pytest.mark.parametrize(
    ("num_workers", "shard_size", "rows"),
    [(2, None, [7, 6]), (3, None, [5, 5, 3]), (4, None, [4, 4, 4, 1]), (4, 2, [7, 6, 7, 6])],
)
def test_workers_match_a_plain_loop(make_trainer, tmp_path, num_workers, shard_size, rows):
    layout = {"num_workers": num_workers, "shard_size": shard_size}
    trainer = make_trainer(**SHARDED | layout, metrics_creator=hits if num_workers == 2 else None)
    for _ in range(3):
        result = trainer.train(profile=True)
    model, _ = plain_run(epochs=3)
    assert result["profile"]["gradient_sync"] == "fsdp"
    assert (result["num_samples"], rows_by_rank(trainer)) == (49, rows)
    assert_weights(trainer, model)
    assert type(trainer.get_model()) is Net

    inputs, target = dataset(49, seed=1).tensors
    output, scores = model(inputs).detach(), trainer.validate()
    assert scores["num_samples"] == 49
    loss = nn.CrossEntropyLoss()(output, target).item()
    assert scores["val_loss"] == pytest.approx(loss, abs=1e-5)
    accuracy = scores["val_hits" if num_workers == 2 else "val_accuracy"]
    assert accuracy == pytest.approx((output.argmax(1) == target).float().mean().item())
    assert_same(trainer.predict(DataLoader(dataset(49, seed=1), 12)), output, 1e-5)
    exported = safetensors.torch.load_file(trainer.export(tmp_path) / "model.safetensors")
    assert_same(exported, dict(model.state_dict()), 1e-5)


@pytest.mark.parametrize("parts", [SHARDED | {"num_workers": 3}, HSDP, REPLICATED])
def test_accumulation_clipping_averaging_and_recomputing(make_trainer, parts):
    trainer = make_trainer(
        **parts | {"optimizer_creator": optimizer_creator},
        accumulate_batches=3,
        clip_grad_norm=0.3,
        ema_decay=0.7,
        activation_checkpointing=True,
    )

    def count_passes(operator):
        operator.passes = []
        operator.model.blocks[0].up.register_forward_hook(lambda *_: operator.passes.append(1))

    trainer.apply_all_operators(count_passes)
    trainer.train(1), trainer.train(), trainer.train()
    assert trainer.apply_all_operators(lambda operator: len(operator.passes))[0] == 2 * 10
    model, average = plain_run(2, make_optimizer=optimizer_creator, group=3, clip=0.3)
    assert_weights(trainer, average)
    assert_weights(trainer, model, ema=False)
    assert "forward" not in vars(trainer.get_model().blocks[0])
    inputs, target = dataset(49, seed=1).tensors
    expected = nn.CrossEntropyLoss()(average(inputs), target).item()
    assert trainer.validate()["val_loss"] == pytest.approx(expected, abs=1e-5)


class Awkward(Net):
    """Tied, frozen, unused and scalar weights, and a branch that few samples take."""

    def __init__(self, config):
        super().__init__(config)
        self.blocks.extend([Block(), Block()])
        self.blocks[2].up.weight = self.blocks[0].up.weight
        self.blocks[1].requires_grad_(False)
        self.blocks[3].up.requires_grad_(False)
        self.unused, self.rare = nn.Linear(8, 8), nn.Linear(8, 3)
        self.gain = nn.Parameter(torch.tensor(1.5))

    def forward(self, inputs):
        output, is_rare = super().forward(inputs) * self.gain, inputs[:, :1] > 1.3
        return output + is_rare * self.rare(inputs) if is_rare.any() else output


@pytest.mark.parametrize("operator", [None, PlainBackward])
def test_tied_frozen_unused_and_scalar_weights(make_trainer, operator):
    trainer = make_trainer(**SHARDED | {"model_creator": Awkward}, training_operator_cls=operator)
    trainer.train(), trainer.train()
    assert_weights(trainer, plain_run(2, Awkward)[0])
    model = trainer.get_model()
    assert model.blocks[2].up.weight is model.blocks[0].up.weight
    assert not model.blocks[1].up.weight.requires_grad


def test_a_loss_that_counts_its_own_items(make_trainer):
    config = CONFIG | {"ignore_index": 1, "size": 48}
    parts = {"config": config, "accumulate_batches": 2, "optimizer_creator": optimizer_creator}
    sharded, single = make_trainer(**HSDP | parts), make_trainer(**parts, model_creator=Net)
    assert sharded.train()["train_loss"] == pytest.approx(single.train()["train_loss"], abs=1e-5)
    assert_weights(sharded, single.get_model())


class Pair(TrainingOperator):
    def train_batch(self, batch, batch_info):
        inputs, target = batch
        for model, optimizer in zip(self.models, self.optimizers, strict=True):
            optimizer.zero_grad()
            loss = self.criterion(model(inputs) + self.models[0](inputs), target)
            self.backward(loss)
            self.step(optimizer)
        return {"train_loss": loss}


PAIR = {
    "model_creator": lambda config: (Net(config), Net(config)),
    "optimizer_creator": lambda models, config: [optimizer_creator(m, config) for m in models],
    "training_operator_cls": Pair,
}


def test_several_models(make_trainer):
    sharded, single = make_trainer(**SHARDED | PAIR), make_trainer(**PAIR, config=CONFIG)
    sharded.train(), single.train()
    assert_same(learned(sharded), learned(single), 1e-5)


@pytest.mark.parametrize(
    "keywords",
    [
        {"precision": "bf16"},
        {"fsdp_args": {"mp_policy": MixedPrecisionPolicy(torch.bfloat16, torch.float32)}},
    ],
)
def test_bfloat16_stays_close(make_trainer, keywords):
    trainer = make_trainer(**SHARDED | {"optimizer_creator": optimizer_creator}, **keywords)
    trainer.train(4)
    model, _ = plain_run(make_optimizer=optimizer_creator, steps=4)
    assert_weights(trainer, model, atol=0.02)
    assert not torch.allclose(trainer.get_model().head.weight, model.head.weight, 0, 1e-6)


class SpoilsOneShard(TrainingOperator):
    def train_batch(self, batch, batch_info):
        with self.autocast():
            loss = self.criterion(self.model(batch[0]), batch[1])
        self.backward(loss)
        if self.global_step == 1 and self.world_rank == 1:
            self.model.head.weight.grad.to_local().fill_(torch.inf)
        return {"has_updated": self.step(self.optimizer)}


@pytest.mark.filterwarnings("ignore:.*The update was skipped")
@pytest.mark.parametrize("keywords", [{"precision": "fp16"}, {"on_nan": "skip"}])
def test_all_workers_skip_an_update_that_one_shard_spoils(make_trainer, keywords):
    trainer = make_trainer(**SHARDED, training_operator_cls=SpoilsOneShard, **keywords)
    trainer.train(1)
    before = learned(trainer)
    assert trainer.train(1)["skipped_steps"] == 1
    assert_same(learned(trainer), before)
    scales = trainer.apply_all_operators(
        lambda operator: operator._distrain_step.updater.precision.state_dict().get("scale", 1)
    )
    assert scales == [2**15 if "precision" in keywords else 1] * 2
    assert trainer.train(1)["skipped_steps"] == 0


def on_meta(config):
    with torch.device("meta"):
        return Net(config)


def test_a_model_on_the_meta_device_does_not_depend_on_the_workers(make_trainer):
    parts = SHARDED | {"model_creator": on_meta}
    single, sharded = (make_trainer(**parts | {"num_workers": n}) for n in (1, 3))
    assert_weights(sharded, single.get_model(), atol=0)
    first, second = sharded.get_model().blocks
    assert len({*first.up.weight[:, 0].tolist(), *second.up.weight[:, 0].tolist()}) == 26
    single.train(), sharded.train()
    assert_weights(sharded, single.get_model())


@pytest.mark.slow
def test_compiled_blocks(make_trainer):
    def use_eager_backend():
        compile = torch.compile
        torch.compile = lambda function: compile(function, backend="aot_eager")

    trainer = make_trainer(
        **SHARDED,
        compile=True,
        activation_checkpointing=True,
        initialization_hook=use_eager_backend,
    )
    trainer.train()
    assert_weights(trainer, plain_run()[0])
    graphs = trainer.apply_all_workers(lambda: torch._dynamo.utils.counters["stats"].copy())
    assert all(counts["unique_graphs"] for counts in graphs)


class SumsByHand(TrainingOperator):
    def validate(self, val_iterator, info):
        with torch.no_grad():
            count = torch.tensor(sum(len(self.model(inputs)) for inputs, _ in val_iterator))
        dist.all_reduce(count)
        return {"count": count.item()}


def test_workers_may_run_forward_unequally_often_outside_training(make_trainer):
    trainer = make_trainer(**SHARDED, training_operator_cls=SumsByHand, timeout_s=20)
    assert trainer.validate()["count"] == 49

    @torch.no_grad()
    def generate(operator):
        return [operator.model(torch.ones(1, 8)) for _ in range(3 * operator.world_rank)]

    none, outputs = trainer.apply_all_operators(generate)
    assert (none, len(outputs)) == ([], 3)
    assert_same(outputs[2], trainer.get_model()(torch.ones(1, 8)).detach(), 1e-6)


class Penalised(TrainingOperator):
    def train_batch(self, batch, batch_info):
        inputs, size = batch[0].requires_grad_(), self.model.head.weight.pow(2).sum()
        loss = self.criterion(self.model(inputs), batch[1])
        if batch_info.get("mistake") == "second order":
            torch.autograd.grad(loss, inputs, create_graph=True)
        if batch_info.get("mistake") == "partial metric":
            return {"size": size}
        size = size.full_tensor() if self.world_size > 1 else size
        self.backward(loss + size)
        self.step(self.optimizer)
        return {"size": size}


def test_a_term_of_the_weights_needs_its_full_tensor(make_trainer):
    parts = SHARDED | {"training_operator_cls": Penalised}
    single, sharded = (make_trainer(**parts | {"num_workers": n}) for n in (1, 2))
    for mistake, message in (("second order", "create_graph"), ("partial metric", "full_tensor")):
        with pytest.raises(ArgumentError, match=message):
            sharded.train(info={"mistake": mistake})
    assert sharded.train()["size"] == pytest.approx(single.train()["size"], abs=1e-5)
    assert_weights(sharded, single.get_model())


class Normalised(torch.optim.SGD):
    """It would divide by the norm of a shard."""

    def step(self):
        for p in self.param_groups[0]["params"]:
            rows = p.grad.to_local() if hasattr(p.grad, "to_local") else p.grad
            rows /= rows.norm()
        super().step()


def tied_models(config):
    first, second = Net(config), Net(config)
    second.head.weight = first.head.weight
    return first, second


def undefined_on_meta(config):
    model = Net(config)
    model.scale = nn.Parameter(torch.empty(3, device="meta"))
    return model


class HoldsItsOwn(TrainingOperator):
    def setup(self, config):
        self.own = Normalised(self.model.head.parameters(), 1)
        self.schedule = torch.optim.lr_scheduler.StepLR(self.own, 1)


class LateInit(TrainingOperator):
    def setup(self, config):
        self.model.blocks[0].down.reset_parameters()


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"optimizer_creator": torch.optim.LBFGS}, "LBFGS cannot train a sharded model"),
        ({"optimizer_creator": torch.optim.Adafactor}, "Adafactor cannot train a sharded model"),
        ({"training_operator_cls": HoldsItsOwn}, "Normalised .* updates shards otherwise"),
        (PAIR | {"model_creator": tied_models}, "`head.weight` belongs to two models"),
        ({"model_creator": undefined_on_meta}, "`scale` is on the meta device"),
        ({"training_operator_cls": LateInit}, "initialised after it had been sharded"),
        ({"block_classes": ["Blok"]}, "block_classes has Blok.*It has .*Block"),
        ({"block_classes": Block}, "block_classes must be a list"),
        ({"shard_size": 3}, "shard_size=3 must divide the 2 worker"),
        ({"strategy": "replicated", "shard_size": 2}, 'no effect without strategy="fsdp"'),
        ({"fsdp_args": {"mesh": None}}, "fsdp_args may have .* not `mesh`"),
        ({"num_workers": (2, 3)}, r"cannot be combined with num_workers=\(min, max\)"),
        ({"wrap_ddp": False}, "cannot be combined with wrap_ddp=False"),
    ],
)
def test_what_cannot_be_sharded_is_refused(make_trainer, keywords, message):
    with pytest.raises(ArgumentError, match=message):
        make_trainer(**SHARDED | keywords)


def test_a_weight_that_is_used_outside_its_block_is_explained(make_trainer):
    class Peeking(Net):
        def forward(self, inputs):
            return super().forward(inputs + self.blocks[0].down.bias)

    trainer = make_trainer(**SHARDED | {"model_creator": Peeking, "config": {BATCH_SIZE: 4}})
    with pytest.raises(WorkerError, match="a weight is whole only while its block"):
        trainer.train()


class Clamping(Net):
    def forward(self, inputs):
        with torch.no_grad():
            self.head.weight.clamp_(-0.1, 0.1)
        return super().forward(inputs)


def hooked(config):
    (model := Net(config)).head.weight.register_hook(torch.zeros_like)
    return model


def with_own_list(config):
    model = Net(config)
    model.listed = [model.head.weight]
    return model


def from_own_list(model, config):
    return torch.optim.SGD([*model.listed, model.head.bias])


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"model_creator": Clamping}, "writes to `head.weight`"),
        ({"model_creator": hooked}, "`head.weight` has a gradient hook"),
        (
            {"model_creator": with_own_list, "optimizer_creator": from_own_list},
            "`head.weight` as it was before sharding",
        ),
    ],
)
def test_what_sharding_would_drop_is_refused(make_trainer, keywords, message):
    with pytest.raises(ArgumentError, match=message):
        make_trainer(**SHARDED | keywords).train()


def test_a_container_from_the_meta_device_keeps_its_marks_and_its_weights_under_both_strategies(
    make_trainer,
):
    def make_model(config):
        with torch.device("meta"):
            model = nn.ModuleDict({"net": Net(config), "other": nn.Linear(4, 4)})
        model.other.weight.no_decay = True
        return model

    keywords = {"model_creator": make_model, "training_operator_cls": PlainBackward}
    whole, sharded = (make_trainer(**parts | keywords) for parts in (REPLICATED, SHARDED))
    assert_same(sharded.state_dict()["models"], whole.state_dict()["models"])
    for trainer in (whole, sharded):
        assert trainer.apply_all_operators(lambda o: o.model.other.weight.no_decay) == [True] * 2
