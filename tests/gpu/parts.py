"""Where the tests' workers run, and a plain AMP loop to compare them with."""

import pytest
import torch
from torch import nn

from tests.parts import SEED, data_creator, model_creator, optimizer_creator

emulated = pytest.mark.emulated
# The plain loop on the CPU adds up in another order than a GPU.
ATOL = 1e-4
HALF_TYPES = {"fp16": torch.float16, "bf16": torch.bfloat16}


def needs(count):
    return pytest.mark.gpus(count)


def nccl(count):
    """For local workers with a GPU each, which can also share one."""
    return pytest.mark.gpus(count, may_share=True)


ONE = {"use_gpu": True}
HALVES = {"use_gpu": True, "num_workers": 2, "num_gpus_per_worker": 0.5}  # over gloo
TWO = {"use_gpu": True, "num_workers": 2}
FOUR = {"use_gpu": True, "num_workers": 4}
_PLACES = {
    "cpu": ({"num_workers": 2}, ()),
    "one": (ONE, needs(1)),
    "halves": (HALVES, needs(1)),
    "two": (TWO, nccl(2)),
    "four": (FOUR, nccl(4)),
}


def on(*names):
    """Gives a test the trainer's keywords as ``place``."""
    places = [pytest.param(_PLACES[name][0], id=name, marks=_PLACES[name][1]) for name in names]
    return pytest.mark.parametrize("place", places)


def plain_amp(config, precision, group=1, make_model=model_creator, make_optimizer=None):
    """One epoch on one GPU, in which ``group`` batches make an update. Returns the CPU model."""
    torch.manual_seed(SEED)
    model = make_model(config).cuda()
    optimizer = (make_optimizer or optimizer_creator)(model, config)
    scaler = torch.amp.GradScaler(enabled=precision == "fp16")
    batches = list(data_creator(config)[0])
    for start in range(0, len(batches), group):
        inputs, target = map(torch.cat, zip(*batches[start : start + group], strict=True))
        optimizer.zero_grad()
        with torch.autocast("cuda", HALF_TYPES.get(precision), enabled=precision != "fp32"):
            loss = nn.functional.cross_entropy(model(inputs.cuda()), target.cuda())
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
    return model.cpu()


def weights(trainer):
    return trainer.state_dict()["models"][0]
