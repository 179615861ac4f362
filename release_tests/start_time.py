"""Seconds from starting a two-worker script to the end of its first step, beside torchrun's.

Also from the constructor to the first step, for two trainers in a row that use transformers.

python -m release_tests.start_time
"""

import argparse
import re
import statistics
import subprocess
import sys
import time

MAX_RATIO = 1.15
MAX_SECOND_RATIO = 1 / 3

_PARTS = """
import time, torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

def make_model(config):
    return nn.Sequential(nn.Linear(784, 128), nn.ReLU(), nn.Linear(128, 10))

def make_loader(config):
    return DataLoader(TensorDataset(torch.randn(256, 784), torch.randint(10, (256,))), 32)
"""
_STOCK_DDP = """
torch.distributed.init_process_group("gloo")
model = nn.parallel.DistributedDataParallel(make_model({}))
optimizer = torch.optim.Adam(model.parameters())
inputs, target = next(iter(make_loader({})))
nn.functional.cross_entropy(model(inputs), target).backward()
optimizer.step()
print(f"stepped at {time.time()};", flush=True)
torch.distributed.destroy_process_group()
"""
_DISTRAIN = """
from distrain import TorchTrainer

with TorchTrainer(
    model_creator=make_model,
    data_creator=make_loader,
    optimizer_creator=torch.optim.Adam,
    loss_creator=nn.CrossEntropyLoss,
    num_workers=2,
    use_gpu=False,
    launcher="{}",
) as trainer:
    trainer.train(num_steps=1)
    print(f"stepped at {{time.time()}};", flush=True)
"""
_TORCHRUN = ["-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2", "--no-python"]
CONTENDERS = {
    "stock DDP under torchrun": [*_TORCHRUN, sys.executable, "-c", _PARTS + _STOCK_DDP],
    "distrain": ["-c", _PARTS + _DISTRAIN.format("auto")],
    "distrain on Ray": ["-c", _PARTS + _DISTRAIN.format("ray")],
}
_TWO_TRAINERS = """
import time, torch
from distrain import TorchTrainer

def make_model(config):
    from transformers import AutoModelForCausalLM, GPT2Config

    return AutoModelForCausalLM.from_config(GPT2Config(n_layer=2, n_embd=64, n_head=2))

def make_loader(config):
    samples = [dict(input_ids=ids, labels=ids) for ids in torch.randint(1000, (8, 8))]
    return torch.utils.data.DataLoader(samples, 4)

for _ in range(2):
    start = time.perf_counter()
    with TorchTrainer(
        model_creator=make_model,
        data_creator=make_loader,
        optimizer_creator=torch.optim.AdamW,
        num_workers=2,
        use_gpu=False,
    ) as trainer:
        trainer.train(num_steps=1)
        print("took", time.perf_counter() - start)
"""


def seconds_of_two_trainers() -> list[float]:
    command = [sys.executable, "-c", _TWO_TRAINERS]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    return list(map(float, re.findall(r"took ([\d.]+)", done.stdout)))


def seconds_to_first_step(arguments: list[str]) -> float:
    start = time.time()
    done = subprocess.run([sys.executable, *arguments], capture_output=True, text=True, check=True)
    return max(map(float, re.findall(r"stepped at ([\d.]+);", done.stdout))) - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    num_rounds = parser.parse_args().rounds
    rounds = [
        [seconds_to_first_step(arguments) for arguments in CONTENDERS.values()]
        for _ in range(num_rounds)
    ]
    columns = list(zip(*rounds, strict=True))
    medians = list(map(statistics.median, columns))
    for name, median, values in zip(CONTENDERS, medians, columns, strict=True):
        spread = f"{min(values):.1f} to {max(values):.1f}"
        print(f"| {name} | {median:.1f} | {spread} | {median / medians[0]:.2f} |")
    pairs = [seconds_of_two_trainers() for _ in range(num_rounds)]
    first, second = map(statistics.median, zip(*pairs, strict=True))
    print(f"\nWith transformers: the first trainer {first:.1f} s, the second {second:.1f} s")
    if second > MAX_SECOND_RATIO * first:
        raise SystemExit(f"A second trainer needs {second / first:.2f} of the first one's time.")
    if medians[1] > MAX_RATIO * medians[0]:
        raise SystemExit(f"distrain needs more than {MAX_RATIO} times torchrun's time.")


if __name__ == "__main__":
    main()
