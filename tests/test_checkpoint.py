import os
import resource
import signal
from collections import OrderedDict
from fractions import Fraction

import numpy as np
import pytest
import safetensors.torch
import torch
from fsspec.implementations.local import LocalFileSystem

from distrain import CheckpointError, TrainingOperator, checkpoint
from distrain.checkpoint import folder
from tests.parts import PlainLoop, assert_same, learned


class Keeps(TrainingOperator):
    kept = None

    def state_dict(self):
        return self.kept

    def load_state_dict(self, state):
        self.kept = state


def keep(trainer, value):
    trainer.apply_all_operators(lambda operator: setattr(operator, "kept", value))


def test_numpy_values_and_functions_leave_a_file_that_loads_safely(make_trainer, tmp_path):
    config = {"lr": np.float64(0.1), "step_size": np.int64(2), "fn": lambda: 1, "ids": np.arange(3)}
    keywords = {
        "config": config,
        "training_operator_cls": Keeps,
        "scheduler_creator": torch.optim.lr_scheduler.StepLR,
        "scheduler_step_freq": "batch",
    }
    trainer, other = make_trainer(**keywords), make_trainer(**keywords)
    trainer.train()
    keep(trainer, OrderedDict(history=np.arange(4.0), best=np.float32(2), seen={1, 2}))
    path = trainer.save(tmp_path / "new folder" / "run.pt")
    assert torch.load(path, weights_only=True)["epoch"] == 1
    other.load(path)
    kept = other.state_dict()["operator"]
    assert (kept["history"].tolist(), kept["best"], kept["seen"]) == ([0, 1, 2, 3], 2, {1, 2})
    assert isinstance(kept["history"], np.ndarray)


def test_what_could_not_be_loaded_is_refused_when_saving(make_trainer, tmp_path):
    trainer = make_trainer(training_operator_cls=Keeps)
    keep(trainer, {"ratio": Fraction(1, 3)})
    with pytest.raises(CheckpointError, match=r"state\['operator'\]\['ratio'\] is a Fraction"):
        trainer.save(tmp_path / "run.pt")
    assert os.listdir(tmp_path) == []


@pytest.mark.parametrize("scheme", ["memory://", "file://"])
def test_a_url_works_as_a_path(make_trainer, tmp_path, scheme):
    trainer, other = make_trainer(), make_trainer()
    trainer.train()
    url = f"{scheme}{tmp_path}/run.pt"
    assert trainer.save(url) == url
    other.load(url)
    assert_same(learned(other.state_dict()), learned(trainer.state_dict()))


def flip_a_weight(path, state):
    content = bytearray(path.read_bytes())
    content[content.index(state["models"][0]["0.weight"].numpy().tobytes())] ^= 1
    path.write_bytes(content)


DAMAGE = {
    "missing": (lambda path, _: path.unlink(), "No such file"),
    "empty": (lambda path, _: path.write_bytes(b""), "empty"),
    "cut": (lambda path, _: path.write_bytes(path.read_bytes()[:2000]), "cut short"),
    "flipped bit": (flip_a_weight, "damaged"),
    "text": (lambda path, _: path.write_text("hello"), "not a checkpoint"),
    "bare weights": (lambda path, state: torch.save(state["models"][0], path), "format_version"),
    "objects": (lambda path, _: torch.save(torch.nn.Linear(1, 1), path), "could run code"),
    "newer": (lambda path, state: torch.save(state | {"format_version": 99}, path), "Upgrade"),
    "incomplete": (lambda path, state: torch.save(state | {"models": None}, path), "`models`"),
    "no position": (lambda path, state: torch.save(state | {"position": {}}, path), "position"),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_bad_file_is_named_and_leaves_the_trainer_unchanged(make_trainer, tmp_path, damage):
    trainer, (spoil, cause) = make_trainer(), DAMAGE[damage]
    spoil(trainer.save(tmp_path / "run.pt"), trainer.state_dict())
    trainer.train()
    before = trainer.state_dict()
    with pytest.raises(CheckpointError, match=rf"run\.pt.*{cause}"):
        trainer.load(tmp_path / "run.pt")
    assert_same(learned(trainer.state_dict()), learned(before))
    assert trainer.train()["epoch"] == 2


@pytest.mark.parametrize("cut", ["makedirs", "mv"])
def test_a_file_on_its_way_into_a_folder_still_counts(make_trainer, tmp_path, monkeypatch, cut):
    first = make_trainer()
    first.fit(1, run_dir=tmp_path)
    last, real = tmp_path / "last.pt", getattr(LocalFileSystem, cut)

    def end_once_it_has_left(*args, **keywords):
        if not last.is_file():
            raise SystemExit
        real(*args, **keywords)

    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(LocalFileSystem, cut, end_once_it_has_left)
        folder.make_room(str(last))
    assert folder.exists(str(last))
    resumed = make_trainer()
    resumed.load(last)
    assert_same(learned(resumed.state_dict()), learned(first.state_dict()))
    resumed.save(last, sharded=True)
    assert not list(tmp_path.rglob("*earlier*"))


def test_a_write_that_runs_out_of_room_leaves_the_earlier_file_and_no_debris(tmp_path):
    path = tmp_path / "run.pt"
    checkpoint.write({"weights": torch.ones(3)}, path)
    limits, handler = (
        resource.getrlimit(resource.RLIMIT_FSIZE),
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN),
    )
    resource.setrlimit(resource.RLIMIT_FSIZE, (2**23, limits[1]))
    try:
        with pytest.raises(CheckpointError, match=r"Cannot write .*run\.pt.*File too large"):
            checkpoint.write({"weights": torch.zeros(2**22)}, path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)
    assert os.listdir(tmp_path) == ["run.pt"]
    assert checkpoint.read(path)["weights"].tolist() == [1, 1, 1]


def test_other_objects_are_unpickled_only_on_request(make_trainer, tmp_path):
    trainer = make_trainer(training_operator_cls=Keeps)
    torch.save(trainer.state_dict() | {"operator": Fraction(1, 3)}, tmp_path / "run.pt")
    with pytest.raises(CheckpointError, match="weights_only=False"):
        trainer.load(tmp_path / "run.pt")
    trainer.load(tmp_path / "run.pt", weights_only=False)
    assert trainer.state_dict()["operator"] == Fraction(1, 3)


def test_a_path_that_is_no_utf_8_works(tmp_path):
    path = tmp_path / os.fsdecode(b"caf\xe9.pt")
    checkpoint.write({"weights": torch.ones(3)}, path)
    assert checkpoint.read(path)["weights"].tolist() == [1, 1, 1]


def test_an_export_holds_the_trained_weights(make_trainer, tmp_path):
    trainer, plain = make_trainer(num_workers=2), PlainLoop()
    trainer.train(), plain.train()
    exported = safetensors.torch.load_file(trainer.export(tmp_path / "new") / "model.safetensors")
    assert_same(exported, dict(plain.model.state_dict()), atol=1e-5)
    with pytest.raises(CheckpointError, match="Cannot export to"):
        trainer.export(__file__)


def test_an_exported_hugging_face_model_loads_with_from_pretrained(make_trainer, tmp_path):
    from transformers import GPT2Config, GPT2LMHeadModel

    sizes = GPT2Config(vocab_size=9, n_embd=8, n_layer=1, n_head=1, bos_token_id=0, eos_token_id=0)
    tokens = torch.arange(8).view(2, 4)
    trainer = make_trainer(
        model_creator=lambda _: GPT2LMHeadModel(sizes),
        data_creator=lambda _: [{"input_ids": tokens, "labels": tokens}],
        loss_creator=None,
    )
    trainer.train()
    loaded = GPT2LMHeadModel.from_pretrained(trainer.export(tmp_path))
    assert_same(loaded.state_dict(), trainer.state_dict()["models"][0])
