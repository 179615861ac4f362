"""A small DCGAN for Fashion-MNIST: two models, two optimizers and an operator of its own."""

from typing import Any

import torch
from torch import nn
from torch.utils.data import DataLoader

from creators import fashion_mnist
from distrain import BATCH_SIZE, TrainingOperator

NOISE_SIZE = 64


def model_creator(config: dict[str, Any]) -> tuple[nn.Module, nn.Module]:
    width = config.get("width", 16)
    generator = nn.Sequential(
        nn.Linear(NOISE_SIZE, 2 * width * 7 * 7, bias=False),
        nn.Unflatten(1, (2 * width, 7, 7)),
        nn.BatchNorm2d(2 * width),
        nn.ReLU(),
        nn.ConvTranspose2d(2 * width, width, 4, stride=2, padding=1, bias=False),
        nn.BatchNorm2d(width),
        nn.ReLU(),
        nn.ConvTranspose2d(width, 1, 4, stride=2, padding=1),
        nn.Sigmoid(),
    )
    discriminator = nn.Sequential(
        nn.Conv2d(1, width, 4, stride=2, padding=1),
        nn.LeakyReLU(0.2),
        nn.Conv2d(width, 2 * width, 4, stride=2, padding=1, bias=False),
        nn.BatchNorm2d(2 * width),
        nn.LeakyReLU(0.2),
        nn.Flatten(),
        nn.Linear(2 * width * 7 * 7, 1),
    )
    return generator, discriminator


def data_creator(config: dict[str, Any]) -> DataLoader[Any]:
    folder = config.get("data_dir", fashion_mnist.DEFAULT_DIR)
    images = fashion_mnist.load(folder, "train", config.get("num_images"))
    return DataLoader(images, batch_size=config.get(BATCH_SIZE, 32), shuffle=True)


def optimizer_creator(models: list[nn.Module], config: dict[str, Any]) -> list[Any]:
    lr = config.get("lr", 1e-3)
    return [torch.optim.Adam(model.parameters(), lr, betas=(0.5, 0.999)) for model in models]


class GanOperator(TrainingOperator):
    def setup(self, config: dict[str, Any]) -> None:
        # The same noise each epoch shows how the pictures develop.
        self.probe = torch.randn(32, NOISE_SIZE, generator=torch.Generator().manual_seed(0))

    def train_batch(self, batch: Any, batch_info: dict[str, Any]) -> dict[str, Any]:
        (generator, discriminator), (for_generator, for_discriminator) = (
            self.models,
            self.optimizers,
        )
        real, _ = batch
        with self.autocast():
            fake = generator(torch.randn(len(real), NOISE_SIZE, device=self.device))
            discriminator_loss = _loss(discriminator(real), 1) + _loss(
                discriminator(fake.detach()), 0
            )
        for_discriminator.zero_grad()  # the generator's last backward pass went through it
        self.backward(discriminator_loss)
        self.step(for_discriminator)

        with self.autocast():
            generator_loss = _loss(discriminator(fake), 1)
        self.backward(generator_loss)
        self.step(for_generator)
        return {"generator_loss": generator_loss, "discriminator_loss": discriminator_loss}

    def train_epoch(self, iterator: Any, info: dict[str, Any]) -> dict[str, Any]:
        result = super().train_epoch(iterator, info)
        with torch.no_grad():
            self.log_image("samples", self.models[0].eval()(self.probe.to(self.device)))
        return result


def _loss(logits: torch.Tensor, label: int) -> torch.Tensor:
    return nn.functional.binary_cross_entropy_with_logits(logits, torch.full_like(logits, label))


trainer_keywords = {"training_operator_cls": GanOperator, "precision": "fp16"}
