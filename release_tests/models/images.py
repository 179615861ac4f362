"""timm's classifiers with torch's loss, and the UNets of diffusers with an operator."""

from collections.abc import Iterator
from functools import partial
from typing import Any

from torch import Tensor, nn
from torch.nn import functional as F

from distrain import TrainingOperator
from release_tests.models import samples
from release_tests.models.case import Case
from release_tests.models.samples import IMAGE_SIZE, NUM_CLASSES

_SWIN = {"embed_dim": 8, "depths": (2, 2), "num_heads": (1, 2), "window_size": 4}
TIMM: dict[str, tuple[str, dict[str, Any]]] = {
    "ResNet": ("resnet18", {"channels": (64, 8, 8, 8)}),
    "EfficientNet": ("test_efficientnet", {"drop_path_rate": 0.1}),
    "ConvNeXt": ("convnext_atto", {"depths": (1, 1, 2, 1), "dims": (8, 8, 16, 16)}),
    "ViT": ("vit_tiny_patch16_224", {"img_size": IMAGE_SIZE, "embed_dim": 12, "depth": 2}),
    "Swin": ("swin_tiny_patch4_window7_224", _SWIN | {"img_size": IMAGE_SIZE}),
}
_UNET = {"sample_size": 8, "in_channels": 3, "out_channels": 3, "block_out_channels": (8, 16)}
_UNET |= {"layers_per_block": 1, "norm_num_groups": 4, "attention_head_dim": 4}
UNETS: dict[str, dict[str, Any]] = {
    "UNet2DModel": {
        "down_block_types": ("DownBlock2D", "AttnDownBlock2D"),
        "up_block_types": ("AttnUpBlock2D", "UpBlock2D"),
    },
    "UNet2DConditionModel": {
        "down_block_types": ("CrossAttnDownBlock2D", "DownBlock2D"),
        "up_block_types": ("UpBlock2D", "CrossAttnUpBlock2D"),
        "cross_attention_dim": 8,
    },
}


def from_timm(name: str, options: dict[str, Any]) -> nn.Module:
    import timm

    model: nn.Module = timm.create_model(name, num_classes=NUM_CLASSES, **options)
    return model


def from_diffusers(name: str, options: dict[str, Any]) -> nn.Module:
    import diffusers

    model: nn.Module = getattr(diffusers, name)(**_UNET | options)
    return model


def classification_loss(model: nn.Module, batch: Any) -> Tensor:
    return F.cross_entropy(model(batch[0]), batch[1])


def denoising_loss(model: Any, batch: Any) -> Tensor:
    import diffusers

    noise, timesteps = batch["noise"], batch["timestep"]
    scheduler: Any = diffusers.DDPMScheduler()
    noisy = scheduler.add_noise(batch["image"], noise, timesteps)
    prompts = [batch["prompt"]] if "cross_attention_dim" in model.config else []
    return F.mse_loss(model(noisy, timesteps, *prompts).sample, noise)


class Denoising(TrainingOperator):
    def train_batch(self, batch: Any, batch_info: dict[str, Any]) -> dict[str, Any]:
        loss = denoising_loss(self.model, batch)
        self.backward(loss)
        self.step(self.optimizer)
        return {"train_loss": loss}

    def validate_batch(self, batch: Any, batch_info: dict[str, Any]) -> dict[str, Any]:
        return {"val_loss": denoising_loss(self.model, batch)}


def cases() -> Iterator[Case]:
    for family, (name, options) in TIMM.items():
        yield Case(
            "timm",
            family,
            ("timm", "torchvision"),
            partial(from_timm, name, options),
            samples.image_and_class,
            classification_loss,
            {"loss_creator": nn.CrossEntropyLoss},
        )
    for name, options in UNETS.items():
        yield Case(
            "diffusers",
            name,
            ("diffusers",),
            partial(from_diffusers, name, options),
            samples.noised_image,
            denoising_loss,
            {"training_operator_cls": Denoising},
        )
