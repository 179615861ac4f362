"""Random samples for each task. Lengths and the numbers of labels differ, as in real data."""

from typing import Any

import torch
from torch import Tensor

VOCABULARY, NUM_CLASSES, IMAGE_SIZE, MAX_LENGTH = 40, 3, 32, 12
IMAGE_TOKEN, NUM_PATCHES = 3, 4  # ids up to the former are special

Sample = dict[str, Any]


def tokens(length: int | None = None) -> Tensor:
    return torch.randint(IMAGE_TOKEN + 1, VOCABULARY, (length or _between(4, MAX_LENGTH),))


def text() -> Sample:
    ids = tokens()
    return {"input_ids": ids, "attention_mask": torch.ones_like(ids)}


def completion() -> Sample:
    """The prompt is not scored."""
    sample = text()
    labels = sample["input_ids"].clone()
    labels[: _between(1, 3)] = -100
    return sample | {"labels": labels}


def masked_text() -> Sample:
    sample = text()
    return sample | {"labels": _some_of(sample["input_ids"])}


def masked_pair() -> Sample:
    return masked_text() | {"next_sentence_label": torch.randint(2, ())}


def replaced_tokens() -> Sample:
    sample = text()
    return sample | {"labels": sample["input_ids"] % 2}


def translation() -> Sample:
    return text() | {"labels": tokens()}


def classified_text() -> Sample:
    return text() | {"labels": _a_class()}


def scored_text() -> Sample:
    return text() | {"labels": torch.rand(())}


def text_with_topics() -> Sample:
    return text() | {"labels": torch.rand(NUM_CLASSES).round()}


def choices() -> Sample:
    return {"input_ids": tokens(NUM_CLASSES * 6).view(NUM_CLASSES, 6), "labels": _a_class()}


def tagged_text() -> Sample:
    sample = text()
    return sample | {"labels": _some_of(sample["input_ids"] % NUM_CLASSES)}


def question() -> Sample:
    """Of one length, since these models' softmax over the positions takes in the padding."""
    sample = text()
    start, end = torch.randint(len(sample["input_ids"]), (2,)).sort().values
    padded = {k: torch.cat([v, v.new_zeros(MAX_LENGTH - len(v))]) for k, v in sample.items()}
    return padded | {"start_positions": start, "end_positions": end}


def spectrogram() -> Sample:
    return {"input_features": torch.randn(8, 20), "labels": tokens()}


def classified_spectrogram() -> Sample:
    return {"input_values": torch.randn(32, 16), "labels": _a_class()}


def waveform() -> Sample:
    values = torch.randn(_between(500, 700))
    return {"input_values": values, "attention_mask": torch.ones(len(values), dtype=torch.long)}


def transcribed_waveform() -> Sample:
    return waveform() | {"labels": tokens()}


def classified_waveform() -> Sample:
    return waveform() | {"labels": _a_class()}


def image() -> Sample:
    return {"pixel_values": torch.randn(3, IMAGE_SIZE, IMAGE_SIZE)}


def classified_image() -> Sample:
    return image() | {"labels": _a_class()}


def image_and_class() -> tuple[Tensor, Tensor]:
    return image()["pixel_values"], _a_class()


def segmented_image() -> Sample:
    classes = torch.randint(NUM_CLASSES, (IMAGE_SIZE, IMAGE_SIZE))
    classes[: _between(0, 20)] = 255  # not labelled
    return image() | {"labels": classes}


def image_to_restore() -> Sample:
    return image() | {"noise": torch.rand(NUM_PATCHES)}  # which chooses the hidden patches


def image_with_boxes() -> Sample:
    size = _between(1, 3)
    boxes = {"class_labels": torch.randint(NUM_CLASSES, (size,)), "boxes": torch.rand(size, 4) / 2}
    return image() | {"labels": boxes}


def captioned_image() -> Sample:
    return image() | {"input_ids": tokens(6), "return_loss": True}


def chat_about_an_image() -> Sample:
    sample, fillers = completion(), {"input_ids": IMAGE_TOKEN, "attention_mask": 1, "labels": -100}
    return image() | {
        name: torch.cat([torch.full((NUM_PATCHES,), filler), sample[name]])
        for name, filler in fillers.items()
    }


def noised_image() -> Sample:
    return {
        "image": torch.randn(3, 8, 8),
        "noise": torch.randn(3, 8, 8),
        "timestep": torch.randint(1000, ()),
        "prompt": torch.randn(4, 8),
    }


def _between(least: int, most: int) -> int:
    return int(torch.randint(least, most + 1, ()))


def _a_class() -> Tensor:
    return torch.randint(NUM_CLASSES, ())


def _some_of(labels: Tensor) -> Tensor:
    is_hidden = torch.rand(len(labels)) < 0.6
    is_hidden[1] = False
    return labels.masked_fill(is_hidden, -100)
