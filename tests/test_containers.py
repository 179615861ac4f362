import collections
import dataclasses
import types

import torch
from torch import nn
from torch.nn.utils.rnn import PackedSequence, pack_sequence

from distrain.checkpoint.snapshot import snapshot
from distrain.containers import is_dict_or_list, leaves, map_leaves

Pair = collections.namedtuple("Pair", "left right")


@dataclasses.dataclass(frozen=True)
class Frozen:
    value: object


class Encoding(collections.UserDict):
    """Like Hugging Face's BatchEncoding, it holds more than its items."""

    def __init__(self, data, offsets):
        super().__init__(data)
        self.offsets = offsets


def nest(leaf):
    return {
        "z": [leaf, (leaf, Pair(leaf, Frozen([leaf])))],
        "a": Encoding({"ids": leaf}, offsets=[0, 4]),
        "m": collections.defaultdict(list, key=leaf),
        "r": types.MappingProxyType({"key": leaf}),
    }


def test_containers_keep_their_types_order_and_attributes():
    original = nest(1)
    mapped = map_leaves(str, original)
    assert mapped == nest("1") and original == nest(1)
    assert [(k, type(v)) for k, v in mapped.items()] == [(k, type(v)) for k, v in original.items()]
    assert type(mapped["z"][1][1]) is Pair
    assert mapped["a"].offsets == [0, 4] and mapped["m"].default_factory is list


def test_strings_ranges_and_packed_sequences_are_leaves():
    values = ["text", b"bytes", range(3), None, Frozen, pack_sequence([torch.ones(2)])]
    assert map_leaves(type, values) == [str, bytes, range, type(None), type, PackedSequence]


def test_only_the_chosen_containers_are_opened():
    mapped = map_leaves(type, {"list": [1, (2,)], "frozen": Frozen(3)}, is_dict_or_list)
    assert mapped == {"list": [int, tuple], "frozen": Frozen}


def test_leaves_come_in_insertion_order():
    assert list(leaves({"z": [1, Frozen(2)], "a": Pair(3, {"key": 4})})) == [1, 2, 3, 4]


def test_a_snapshot_keeps_tied_weights_and_module_versions():
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2), nn.BatchNorm1d(2))
    model[1].weight = model[0].weight
    copied = snapshot([model.state_dict()])[0]
    assert copied["0.weight"] is copied["1.weight"]
    assert copied["0.weight"].data_ptr() != model[0].weight.data_ptr()
    assert copied._metadata == model.state_dict()._metadata
