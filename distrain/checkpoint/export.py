"""Write weights in the forms that other tools load."""

import os
import tempfile
from collections.abc import Sequence
from pathlib import Path
from shutil import copyfileobj
from typing import Any

import safetensors.torch
import torch

from distrain.checkpoint import preprocessors
from distrain.checkpoint.atomic import PathLike, replacing, resolve_url
from distrain.errors import CheckpointError


def export(models: Sequence[Any], folder: PathLike, held: preprocessors.Files) -> None:
    """By the model's own ``save_pretrained`` if it has one. Each file is written atomically.

    ``held`` are the files of the loaders' tokenizer or processor.
    """
    folder = os.path.expanduser(folder)
    try:
        if len(models) > 1 or not hasattr(models[0], "save_pretrained"):
            files = held | {"model.safetensors": as_safetensors([m.state_dict() for m in models])}
        else:
            files = held or preprocessors.of_base_model(models[0], _names_in(folder))
            _save_pretrained(models[0], folder)
        for name, content in files.items():
            with replacing(f"{folder}/{name}") as file:
                file.write(content)
    except (OSError, ImportError) as error:
        raise CheckpointError(f"Cannot export to {folder}: {error}") from error


def _save_pretrained(model: Any, folder: str) -> None:
    with tempfile.TemporaryDirectory() as staging:
        model.save_pretrained(staging)
        for path in filter(Path.is_file, Path(staging).rglob("*")):
            with (
                path.open("rb") as source,
                replacing(f"{folder}/{path.relative_to(staging)}") as file,
            ):
                copyfileobj(source, file)


def _names_in(folder: str) -> list[str]:
    if "://" not in folder:
        return os.listdir(folder) if os.path.isdir(folder) else []
    filesystem, path = resolve_url(folder)
    try:
        return [name.rpartition("/")[2] for name in filesystem.ls(path, detail=False)]
    except (FileNotFoundError, PermissionError):  # some buckets allow only writes
        return []


def as_safetensors(models: list[dict[str, Any]]) -> bytes:
    weights = _weights(models)
    for name, value in weights.items():
        try:
            safetensors.torch.save({name: value.flatten()[:1]})
        except (KeyError, ValueError, RuntimeError, safetensors.SafetensorError):
            raise CheckpointError(
                f"safetensors cannot hold `{name}`, which is {value.dtype}. Write "
                "torch.save(trainer.get_model().state_dict(), path) in place of the export."
            ) from None
    return safetensors.torch.save(weights, {"format": "pt"})


def _weights(models: list[dict[str, Any]]) -> dict[str, torch.Tensor]:
    """Copies, since safetensors refuses tied weights. Several models get an index as prefix."""
    return {
        name if len(models) == 1 else f"{index}.{name}": value.to_dense().contiguous().clone()
        for index, weights in enumerate(models)
        for name, value in weights.items()
        if isinstance(value, torch.Tensor)
    }
