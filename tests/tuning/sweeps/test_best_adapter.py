import pytest
import torch

from tests.tuning.sweeps.conftest import history_of

CREATORS = """
import peft, torch
from torch import nn
from tests.parts import data_creator, optimizer_creator

loss_creator = nn.CrossEntropyLoss

def base():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(8, 512), nn.Linear(512, 512), nn.Linear(512, 3))

def model_creator(config):
    return peft.get_peft_model(base(), peft.LoraConfig(r=2, target_modules=["2"]))
"""


@pytest.mark.slow
def test_without_the_frozen_weights_best_holds_only_the_adapter(
    write_sweep, tmp_path, command, no_plots
):
    peft = pytest.importorskip("peft")
    write_sweep(CREATORS, "lora.py", head="")
    file = write_sweep("epochs: 2\ntrainer: {save_frozen: false}", head="creators: lora.py\n")
    assert "warning" not in command("train", file, "--out", tmp_path / "out")
    assert "warning" not in command("report", tmp_path / "out")
    best, names = tmp_path / "out/best", {}
    exec(CREATORS, names)
    frozen_bytes = sum(p.nbytes for p in names["base"]().parameters())
    assert sum(path.stat().st_size for path in best.rglob("*")) < frozen_bytes / 10
    model = peft.PeftModel.from_pretrained(names["base"](), best / "pretrained")
    inputs, target = names["data_creator"]({})[1].dataset.tensors
    loss = torch.nn.functional.cross_entropy(model(inputs), target).item()
    assert loss == pytest.approx(history_of(tmp_path / "out").best.value, abs=1e-6)
