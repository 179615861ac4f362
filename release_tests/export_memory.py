"""How many copies of a 400 MB model `export` adds in each process.

python -m release_tests.export_memory
"""

import ctypes
import os
import tempfile
from collections.abc import Callable
from typing import Any

import safetensors.torch
import torch
from torch import nn

from distrain import TorchTrainer
from release_tests.memory import MB, NUM_LAYERS, WIDTH, peak_growth

_ALLOWED = 1.05  # one copy, and the last piece on its way


class Plain(nn.Sequential):
    pass


class SavesItself(nn.Sequential):
    def save_pretrained(self, folder: str) -> None:
        safetensors.torch.save_file(self.state_dict(), f"{folder}/model.safetensors")


def copies(
    num_workers: int, strategy: str, kind: type[nn.Sequential], num_layers: int = NUM_LAYERS
) -> list[float]:
    """For the driver, and then each worker that is a process of its own."""
    keywords: dict[str, Any] = (
        {"launcher": "local", "strategy": strategy} if num_workers > 1 else {}
    )
    with (
        tempfile.TemporaryDirectory() as folder,
        TorchTrainer(
            model_creator=lambda _: kind(*(nn.Linear(WIDTH, WIDTH) for _ in range(num_layers))),
            data_creator=lambda _: [(torch.ones(1, WIDTH), torch.ones(1, WIDTH))] * 8,
            optimizer_creator=torch.optim.SGD,
            loss_creator=nn.MSELoss,
            config={"lr": 0.01},
            ema_decay=0.9,
            num_workers=num_workers,
            use_gpu=False,
            use_tqdm=False,
            **keywords,
        ) as trainer,
    ):
        trainer.train(num_steps=1)
        trainer.apply_all_workers(_trim)
        _trim()
        pids = list(dict.fromkeys([os.getpid(), *trainer.apply_all_workers(os.getpid)]))
        growth = _peak_growths(pids, lambda: trainer.export(folder))
    return [found / (num_layers * (WIDTH + 1) * WIDTH * 4 / MB) for found in growth]


def _trim() -> None:
    """Or memory that training has freed would hide a copy."""
    ctypes.CDLL(None).malloc_trim(0)


def _peak_growths(pids: list[int], action: Callable[[], Any]) -> list[float]:
    if not pids:
        action()
        return []
    others: list[float] = []
    first = peak_growth(pids[0], lambda: others.extend(_peak_growths(pids[1:], action)))
    return [first, *others]


def main() -> None:
    most = 0.0
    for kind in (Plain, SavesItself):
        for num_workers, strategy in ((1, "replicated"), (2, "replicated"), (2, "fsdp")):
            found = copies(num_workers, strategy, kind)
            shown = ", ".join(f"{count:.2f}" for count in found)
            print(f"{kind.__name__}, {num_workers} worker(s), {strategy}: {shown}", flush=True)
            most = max(most, *found)
    if most > _ALLOWED:
        raise SystemExit("A process has held more than one further copy.")


if __name__ == "__main__":
    main()
