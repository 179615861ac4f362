"""Write weights in the forms that other tools load."""

import io
import json
import os
import tempfile
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from shutil import copyfileobj
from typing import IO, Any

import safetensors.torch
import torch
from torch import Tensor

from distrain.checkpoint import preprocessors
from distrain.checkpoint.atomic import PathLike, replacing
from distrain.checkpoint.shard_file import bytes_of
from distrain.checkpoint.storage import explained, names_in, naming_full_disk
from distrain.errors import CheckpointError

Key = tuple[int, str]  # a model's index, and a name in its state
Read = Callable[[list[Key]], Iterable[Tensor]]  # gives those tensors in order, whole or in pieces


def export(models: Sequence[Any], folder: PathLike, held: preprocessors.Files) -> None:
    """By the model's own ``save_pretrained`` if it has one. Each file is written atomically.

    ``held`` are the files of the loaders' tokenizer or processor.
    """
    if not saves_itself(models):
        weights = tensors_of([model.state_dict() for model in models])
        export_weights(
            weights, lambda keys: map(weights.__getitem__, keys), len(models), folder, held
        )
        return
    folder = os.path.expanduser(folder)
    with explained("Cannot export to", folder):
        files = held or preprocessors.of_base_model(models[0], _existing_names(folder))
    _save_pretrained(models[0], folder)
    _write_files(files, folder)


def export_weights(
    layout: Mapping[Key, Tensor],
    read: Read,
    num_models: int,
    folder: PathLike,
    held: preprocessors.Files,
) -> None:
    """As ``model.safetensors``. ``layout`` gives only the shapes and dtypes."""
    folder = os.path.expanduser(folder)
    with explained("Cannot export to", folder), replacing(f"{folder}/model.safetensors") as file:
        _write_safetensors(layout, read, num_models, file)
    _write_files(held, folder)


def as_safetensors(models: list[dict[str, Any]]) -> bytes:
    weights, file = tensors_of(models), io.BytesIO()
    _write_safetensors(weights, lambda keys: map(weights.__getitem__, keys), len(models), file)
    return file.getvalue()


def saves_itself(models: Sequence[Any]) -> bool:
    return len(models) == 1 and hasattr(models[0], "save_pretrained")


def tensors_of(states: Sequence[Mapping[str, Any]]) -> dict[Key, Tensor]:
    return {
        (index, name): value
        for index, state in enumerate(states)
        for name, value in state.items()
        if isinstance(value, Tensor)
    }


def _write_files(files: preprocessors.Files, folder: str) -> None:
    for name, content in files.items():
        with explained("Cannot export to", folder), replacing(f"{folder}/{name}") as file:
            file.write(content)


def _save_pretrained(model: Any, folder: str) -> None:
    try:
        with tempfile.TemporaryDirectory() as staging:
            with naming_full_disk(staging):
                model.save_pretrained(staging)
            for path in filter(Path.is_file, Path(staging).rglob("*")):
                with (
                    explained("Cannot export to", folder),
                    path.open("rb") as source,
                    replacing(f"{folder}/{path.relative_to(staging)}") as file,
                ):
                    copyfileobj(source, file)
    except (OSError, ImportError) as error:  # any other is a fault of the model's own code
        raise CheckpointError(f"Cannot export to {folder}: {error}") from error


def _existing_names(folder: str) -> list[str]:
    try:
        return names_in(folder)
    except PermissionError:  # some buckets allow only writes
        return []


def _write_safetensors(
    layout: Mapping[Key, Tensor], read: Read, num_models: int, file: IO[bytes]
) -> None:
    """safetensors' own writer needs all tensors at once, copies them, and refuses tied ones."""
    keys = sorted(layout, key=lambda key: -layout[key].itemsize)  # so that each is aligned
    header: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    end = 0
    for key in keys:
        name = key[1] if num_models == 1 else f"{key[0]}.{key[1]}"
        start, end = end, end + layout[key].numel() * layout[key].itemsize
        header[name] = _described(name, layout[key]) | {"data_offsets": [start, end]}
    text = json.dumps(header).encode()
    text = text.ljust(len(text) + -len(text) % 8)
    file.write(len(text).to_bytes(8, "little") + text)
    for piece in read(keys):
        file.write(bytes_of(piece.to_dense().cpu()).numpy().data)


def _described(name: str, tensor: Tensor) -> dict[str, Any]:
    """safetensors says what it calls the dtype, and how many numbers it counts in one item."""
    try:
        item = torch.zeros(tensor.itemsize, dtype=torch.uint8).view(tensor.dtype)
        sample = safetensors.torch.save({"item": item})
    except (KeyError, ValueError, RuntimeError, safetensors.SafetensorError):
        raise CheckpointError(
            f"safetensors cannot hold `{name}`, which is {tensor.dtype}. Write "
            "torch.save(trainer.get_model().state_dict(), path) in place of the export."
        ) from None
    entry = json.loads(sample[8 : 8 + int.from_bytes(sample[:8], "little")])["item"]
    shape = [*tensor.shape[:-1], *(size * entry["shape"][0] for size in tensor.shape[-1:])]
    return {"dtype": entry["dtype"], "shape": shape}
