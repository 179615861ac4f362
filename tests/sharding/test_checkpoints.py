"""Sharded states: in one file and in folders, across strategies and worker counts, and in fit."""

import json
import os
import shutil
from pathlib import Path

import pytest
import torch
from safetensors import safe_open

from distrain import BATCH_SIZE, ArgumentError, CheckpointError, TrainingOperator, checkpoint
from distrain.checkpoint import folder, tree
from distrain.checkpoint.shard_file import read_if_stored
from distrain.config import same
from distrain.containers import map_leaves
from tests.parts import assert_same, optimizer_creator
from tests.sharding.parts import (
    CONFIG,
    HSDP,
    REPLICATED,
    SHARDED,
    Net,
    assert_weights,
    learned,
    needs_fsdp,
    plain_run,
)

pytestmark = needs_fsdp

FIXTURE = Path(__file__).parent.parent / "fixtures" / "sharded-1"


class KeepsItsOwn(TrainingOperator):
    """It has a shard of its own, and a number that differs by rank."""

    def setup(self, config):
        self.total, self.seen = torch.zeros_like(self.model.head.weight), 0.0

    def train_batch(self, batch, batch_info):
        self.total += self.model.head.weight.detach()
        self.seen += batch[0].sum().item()
        return super().train_batch(batch, batch_info)

    def state_dict(self):
        return {"total": self.total, "seen": self.seen}

    def load_state_dict(self, state):
        self.total, self.seen = state["total"], state["seen"]


class ThirdParty(torch.optim.Optimizer):
    def __init__(self, params):
        super().__init__(params, {"lr": 0.05})
        self.count = 0

    @torch.no_grad()
    def step(self):
        self.count += 1
        for p in self.param_groups[0]["params"]:
            mean = self.state[p].setdefault("mean", torch.zeros_like(p))
            p -= self.param_groups[0]["lr"] * mean.lerp_(p.grad, 1 / self.count)


def third_party(model, config):
    return ThirdParty(model.parameters())


@pytest.mark.parametrize("parts", [SHARDED | {"optimizer_creator": third_party}, HSDP, REPLICATED])
def test_a_resume_on_the_same_workers_has_the_same_bits(make_trainer, tmp_path, parts):
    trainer = make_trainer(
        **parts | {"config": CONFIG | {"dropout": 0.2, "shuffle": True, "gamma": 0.9}},
        scheduler_creator=torch.optim.lr_scheduler.ExponentialLR,
        scheduler_step_freq="batch",
        training_operator_cls=KeepsItsOwn,
        accumulate_batches=2,
        ema_decay=0.7,
    )

    def ending():
        trainer.train(), trainer.train(2)
        state = trainer.state_dict()
        return learned(trainer), state["operator"], state["operators"][1]

    trainer.train(1)
    trainer.save(tmp_path / "file.pt"), trainer.save(tmp_path / "folder", sharded=True)
    expected = ending()
    for name in ("file.pt", "folder"):
        trainer.load(tmp_path / name)
        assert_same(ending(), expected)


@pytest.mark.parametrize("make_optimizer", [SHARDED["optimizer_creator"], third_party])
def test_a_run_moves_between_strategies_and_worker_counts(make_trainer, tmp_path, make_optimizer):
    own = {"optimizer_creator": make_optimizer, "accumulate_batches": 2, "ema_decay": 0.7}
    stages = [
        (SHARDED | {"num_workers": 3}, True),
        (SHARDED, False),
        (REPLICATED, False),
        (SHARDED, True),
        (REPLICATED | {"num_workers": 1}, True),
    ]
    path = None
    for step, (parts, is_folder) in enumerate(stages):
        with make_trainer(**parts | own | {"seed": None if path else 7}) as trainer:
            if path is not None:
                trainer.load(path)
            assert trainer.train(1)["num_samples"] == (1 if step % 3 == 2 else 24)
            path = trainer.save(tmp_path / str(step), sharded=is_folder)
    trainer = make_trainer(**SHARDED | own)
    trainer.load(path)
    trainer.train()
    model, average = plain_run(2, make_optimizer=make_optimizer, group=2)
    assert_weights(trainer, model, ema=False)
    assert_weights(trainer, average)


def test_the_fixture_goes_on_where_it_was_saved(make_trainer):
    """Three workers wrote it, after two steps."""
    trainer = make_trainer(**REPLICATED | {"num_workers": 1, "seed": None})
    trainer.load(FIXTURE)
    assert trainer.train()["num_samples"] == 25
    assert_weights(trainer, plain_run()[0])


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_the_files_open_with_safetensors_and_with_torchs_own_reader():
    import torch.distributed.checkpoint as dcp

    subfolder = FIXTURE / json.loads((FIXTURE / "checkpoint.json").read_text())["subfolder"]
    key, rows = "models.0.blocks.0.up.weight", []
    for path in sorted(subfolder.iterdir()):
        with safe_open(path, "pt") as file:
            rows.append(file.get_tensor(key))
    loaded = {key: torch.empty(13, 8)}
    dcp.load(loaded, storage_reader=dcp.HuggingFaceStorageReader(str(subfolder)))
    expected = plain_run(steps=2)[0].blocks[0].up.weight
    assert [len(own) for own in rows] == [5, 5, 3]
    assert_same([torch.cat(rows), loaded[key]], [expected] * 2, 1e-5)


def test_plain_data_comes_back_as_it_was(tmp_path):
    weight = torch.ones(2, dtype=torch.complex64)
    state = {
        "models": [weight, weight, torch.eye(2).to_sparse(), torch.empty(0, 2)],
        "other": {(1, "a"): [{2}, b"x", 1j, float("inf"), torch.Size([1]), torch.half, None]},
    }
    save = folder.Save(str(tmp_path), folder.new_subfolder(), 1)
    folder.write_file(save, 0, folder.contents_of(state, None, 0, 1))
    folder.commit(save)
    found = checkpoint.read(tmp_path)
    assert found["models"][0] is found["models"][1] and same(found["other"], state["other"])
    assert_same(map_leaves(read_if_stored, found["models"]), state["models"])
    with pytest.raises(CheckpointError, match=r"a\.0 is a object"):
        tree.Encoder().encode({"a": [object()]}, "")


def flip_a_bit(path, offset):
    data = bytearray(path.read_bytes())
    data[offset] ^= 1
    path.write_bytes(data)


def test_damage_is_named_and_changes_nothing(make_trainer, tmp_path):
    trainer = make_trainer(**SHARDED)
    trainer.train(1)
    before = learned(trainer)
    damages = [
        (lambda path: flip_a_bit(path, -1), "00002-of-00003.safetensors: it is cut short or dam"),
        (lambda path: flip_a_bit(path, 99), "00002-of-00003.safetensors: it is cut short or dam"),
        (lambda path: os.truncate(path, path.stat().st_size - 1), "it is cut short"),
        (os.remove, "00002-of-00003.safetensors"),
        (lambda path: os.remove(path.parent.parent / "checkpoint.json"), "no save has ended"),
    ]
    for number, (damage, message) in enumerate(damages):
        copy = shutil.copytree(FIXTURE, tmp_path / str(number))
        damage(next(copy.glob("*/00002*")))
        with pytest.raises(CheckpointError, match=message):
            trainer.load(copy)
        assert_same(learned(trainer), before)
    with pytest.raises(CheckpointError, match="Worker 0 does not see memory://own/run"):
        trainer.fit(1, run_dir="memory://own/run")  # of which each process has its own
    assert_same(learned(trainer), before)


def test_a_folder_at_a_url(make_trainer):
    trainer = make_trainer(**SHARDED | {"num_workers": 1})
    trainer.fit(2, run_dir="memory://sharded/run", keep_best=2)
    resumed = make_trainer(**SHARDED | {"num_workers": 1})
    resumed.load("memory://sharded/run/last.pt")
    assert folder.is_folder("memory://sharded/run/last.pt")
    assert_same(learned(resumed), learned(trainer))


def test_fit_writes_folders_that_either_strategy_resumes(make_trainer, tmp_path):
    options = {"run_dir": tmp_path, "checkpoint_every": 2, "keep_best": 2, "log_every": 1}
    single = REPLICATED | {"num_workers": 1}
    make_trainer(**single).fit(1, **options)
    assert (tmp_path / "last.pt").is_file()
    make_trainer(**SHARDED).fit(3, **options)
    assert sorted(path.name for path in tmp_path.glob("*.pt") if path.is_dir()) == [
        *("best-step-10.pt", "best-step-15.pt", "best.pt", "last.pt")
    ]
    assert len(list(tmp_path.glob("*.pt"))) == 4 and len(list(tmp_path.glob("last.pt/*"))) == 2
    trainer = make_trainer(**single)
    assert [row["epoch"] for row in trainer.fit(4, **options)] == [1, 2, 3, 4]
    assert_weights(trainer, plain_run(4)[0])
    assert checkpoint.read(tmp_path / "last.pt")["position"]["global_step"] == 20

    def norms(run_dir):
        rows = map(json.loads, (run_dir / "scalars.jsonl").read_text().splitlines())
        return [row["value"] for row in rows if "step/grad_norm" in row.values()]

    make_trainer(**single).fit(4, **options | {"run_dir": tmp_path / "whole"})
    assert len(norms(tmp_path)) == 20
    assert norms(tmp_path) == pytest.approx(norms(tmp_path / "whole"), rel=1e-4)


@pytest.mark.filterwarnings("ignore:.*Training goes on")
def test_one_shard_that_is_not_finite_leaves_the_last_checkpoint_alone(make_trainer, tmp_path):
    def spoil(operator):
        if operator.world_rank == 1 and operator.global_step == 10:
            operator.model.head.bias.detach().to_local().fill_(torch.nan)

    def callback(trainer, result):
        trainer.apply_all_operators(spoil)

    with pytest.warns(UserWarning, match="At step 10, `head.bias` is not finite"):
        make_trainer(**SHARDED).fit(2, run_dir=tmp_path, callbacks=[callback])
    assert checkpoint.read(tmp_path / "last.pt")["position"]["global_step"] == 5


def with_frozen_base(config):
    model = Net(config)
    torch.nn.init.constant_(model.blocks[0].up.bias, config.get("base", 0.0))
    model.blocks.requires_grad_(False)
    return model


def test_frozen_weights_are_left_out_and_checked_under_either_strategy(make_trainer, tmp_path):
    parts = {"model_creator": with_frozen_base, "save_frozen": False}
    trainer = make_trainer(**SHARDED | parts | {"num_workers": 3})
    trainer.train()
    path = trainer.save(tmp_path / "lean", sharded=True)
    assert list(checkpoint.read(path)["models"][0]) == ["head.weight", "head.bias"]
    for other in (REPLICATED | {"num_workers": 1}, SHARDED | {"seed": 1}):
        loaded = make_trainer(**other | parts)
        loaded.load(path)
        assert_weights(loaded, trainer.get_model(), atol=0)
    changed = parts | {"model_creator": lambda config: with_frozen_base({"base": 1.0})}
    with pytest.raises(CheckpointError, match=r"gives another `blocks\.0\.up\.bias`"):
        make_trainer(**SHARDED | changed).load(path)


def test_reconfigure_changes_what_one_worker_would(make_trainer):
    parts = {"model_creator": with_frozen_base, "optimizer_creator": optimizer_creator}
    trainers = [make_trainer(**SHARDED | parts | {"num_workers": n}, ema_decay=0.7) for n in (1, 2)]
    identify = lambda operator: id(operator.model)  # noqa: E731
    for trainer in trainers:
        trainer.train(2)
        models = trainer.apply_all_operators(identify)
        trainer.reconfigure({"lr": 0.02, BATCH_SIZE: 8})
        assert trainer.apply_all_operators(identify) == models
        assert trainer.train(1)["lr"] == 0.02
        trainer.reconfigure({"base": 0.5})  # a new model, whose frozen weights are a setting
        trainer.train()
        assert set(trainer.get_model().blocks[0].up.bias.tolist()) == {0.5}
    assert_same(*map(learned, trainers), 1e-5)


def test_a_refused_change_leaves_the_shards_as_they_were(make_trainer):
    def model_creator(config):
        model = Net(config)
        model.head = torch.nn.Linear(8, config.get("classes", 3))
        return model

    trainer = make_trainer(**SHARDED | {"model_creator": model_creator})
    trainer.train(2)
    with pytest.raises(ArgumentError, match="Cannot change `classes`"):
        trainer.reconfigure({"classes": 4})
    trainer.train()
    assert_weights(trainer, plain_run(make_model=model_creator)[0])
