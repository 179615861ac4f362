"""Write weights in the forms that other tools load."""

import os
import tempfile
import warnings
from collections.abc import Sequence
from pathlib import Path
from shutil import copyfileobj
from typing import Any

import safetensors.torch
import torch

from distrain.checkpoint.atomic import PathLike, replacing
from distrain.errors import CheckpointError


def export(models: Sequence[Any], folder: PathLike) -> None:
    """By the model's own ``save_pretrained`` if it has one. Each file is written atomically."""
    folder = os.path.expanduser(folder)
    try:
        if len(models) > 1 or not hasattr(models[0], "save_pretrained"):
            with replacing(f"{folder}/model.safetensors") as file:
                file.write(as_safetensors([model.state_dict() for model in models]))
            return
        with tempfile.TemporaryDirectory() as staging:
            models[0].save_pretrained(staging)
            for path in filter(Path.is_file, Path(staging).rglob("*")):
                with (
                    path.open("rb") as source,
                    replacing(f"{folder}/{path.relative_to(staging)}") as file,
                ):
                    copyfileobj(source, file)
    except (OSError, ImportError) as error:
        raise CheckpointError(f"Cannot export to {folder}: {error}") from error


def as_safetensors(models: list[dict[str, Any]]) -> bytes:
    return safetensors.torch.save(_storable(_weights(models)), {"format": "pt"})


def _weights(models: list[dict[str, Any]]) -> dict[str, torch.Tensor]:
    """Copies, since safetensors refuses tied weights. Several models get an index as prefix."""
    return {
        name if len(models) == 1 else f"{index}.{name}": value.to_dense().contiguous().clone()
        for index, weights in enumerate(models)
        for name, value in weights.items()
        if isinstance(value, torch.Tensor)
    }


def _storable(weights: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    def is_storable(name: str) -> bool:
        try:
            safetensors.torch.save({name: weights[name].flatten()[:1]})
        except (KeyError, ValueError, RuntimeError, safetensors.SafetensorError):
            warnings.warn(
                f"model.safetensors cannot hold `{name}`. A checkpoint has it.", stacklevel=1
            )
            return False
        return True

    return {name: weights[name] for name in filter(is_storable, weights)}
