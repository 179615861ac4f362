"""Whether training ends where it should, on Fashion-MNIST's test set."""

from typing import Any

import torch
from torch import nn

from distrain import BATCH_SIZE, TorchTrainer
from release_tests import fashion
from release_tests.context import Context, expect

TARGET, EPOCHS, GLOBAL_BATCH_SIZE, NUM_IMAGES = 0.925, 10, 128, 60_000


def two_convolutions(config: dict[str, Any]) -> nn.Module:
    def block(inputs: int, outputs: int) -> list[nn.Module]:
        convolution = nn.Conv2d(inputs, outputs, 3, padding=1, bias=False)
        return [convolution, nn.BatchNorm2d(outputs), nn.ReLU(), nn.MaxPool2d(2)]

    return nn.Sequential(
        *block(1, 32),
        *block(32, 64),
        *(nn.Flatten(), nn.Dropout(0.25), nn.Linear(64 * 7 * 7, 256), nn.BatchNorm1d(256)),
        *(nn.ReLU(), nn.Dropout(0.25), nn.Linear(256, 10)),
    )


def accuracy(context: Context) -> None:
    """The test set is scored once, after the last epoch."""
    context.need_gpus(2)
    steps = EPOCHS * -(-NUM_IMAGES // GLOBAL_BATCH_SIZE)
    with TorchTrainer(
        model_creator=two_convolutions,
        data_creator=fashion.data_creator,
        optimizer_creator=torch.optim.AdamW,
        scheduler_creator=torch.optim.lr_scheduler.OneCycleLR,
        scheduler_step_freq="batch",
        loss_creator=nn.CrossEntropyLoss,
        config={
            BATCH_SIZE: GLOBAL_BATCH_SIZE,
            "max_lr": 5e-3,
            "total_steps": steps,
            "weight_decay": 0.05,
            "label_smoothing": 0.1,
        },
        num_workers=2,
        use_gpu=context.use_gpu,
        use_tqdm=False,
        seed=0,
    ) as trainer:
        for _ in range(EPOCHS):
            trainer.train()
        reached = trainer.validate()["val_accuracy"]
    context.figures |= {"accuracy": reached, "epochs": EPOCHS}
    expect(reached >= TARGET, f"below {TARGET}")


def fp16_accuracy(context: Context) -> None:
    context.need_gpus(2)
    for precision in ("fp32", "fp16"):
        with TorchTrainer(
            **fashion.mlp_parts(width=32, gamma=0.3),
            scheduler_creator=torch.optim.lr_scheduler.ExponentialLR,
            scheduler_step_freq="epoch",
            num_workers=2,
            use_gpu=context.use_gpu,
            precision=precision,
        ) as trainer:
            context.figures[precision] = trainer.fit(4)[-1]["val_accuracy"]
    gap = abs(context.figures["fp16"] - context.figures["fp32"])
    expect(gap <= 0.005 and context.figures["fp32"] > 0.8, "fp16 is more than half a point off")
