"""Find the layer at which a sample's values begin to depend on the others in its batch."""

from collections.abc import Iterable

from distrain.check.quiet import Rows
from distrain.check.report import Cause
from distrain.check.scores import is_close

PADDING = (
    "Mask the padding wherever positions meet: in attention, pooling, recurrent layers and the "
    "loss, whose labels for it should be -100. Pad on the right, since padding on the left also "
    "moves the positions."
)


def joined(parts: Iterable[Rows]) -> Rows:
    rows: Rows = {}
    for part in parts:
        for key, values in part.items():
            rows.setdefault(key, []).extend(values)
    return rows


def first_mixing(whole: Rows, in_parts: Rows, is_half: bool) -> str | None:
    """In words. Both have the same samples, though perhaps in another order."""
    for (name, side), values in whole.items():
        others = in_parts.get((name, side), [])
        if sorted(shape for shape, _ in values) != sorted(shape for shape, _ in others):
            continue
        pairs = zip(sorted(values), sorted(others), strict=True)
        if not all(is_close(ours, theirs, is_half) for (_, ours), (_, theirs) in pairs):
            return f"`{name}`" if side == "output" else f"the code before `{name}`"
    return None


def padding(part: str) -> Cause:
    return Cause(
        f"the result depends on how far `{part}` is padded. Padded alike, the two agree.", PADDING
    )


def collating(part: str) -> Cause:
    return Cause(
        f"a sample's values in `{part}` depend on the others in its batch, or on the worker that "
        "loads it. Given the same values, the two agree.",
        "Have the data set and collate_fn treat each sample by itself, with fixed statistics.",
    )
