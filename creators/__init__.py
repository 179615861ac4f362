"""Ready-made creators, to run and to copy."""

import importlib
from typing import Any

NAMES = ("digits", "fashion_mnist", "dcgan", "language_model", "lora_classifier")


def keywords_of(name: str) -> dict[str, Any]:
    """A module's creators and its ``trainer_keywords``, ready for ``TorchTrainer(**...)``."""
    members = vars(importlib.import_module(f"creators.{name}"))
    creators = {key: value for key, value in members.items() if key.endswith("_creator")}
    return creators | dict(members.get("trainer_keywords", {}))
