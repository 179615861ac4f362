"""Find the keys that were given, that nothing reads, and that were meant for one that is read.

A config may also hold keys for the user's script, so being unread is not enough.
"""

import re
from typing import Any, NamedTuple

from distrain.config import MISSING, Config, Key, dotted, keys_in, overlapping, same, value_at
from distrain.operator import overrides
from distrain.session.session import Session

_SYNONYMS = {
    r"(base_|init_|initial_)?(learning_?rate|lr)": "lr",
    r"wd": "weight_decay",
    r"adam_eps(ilon)?": "eps",
    r"n|nb|number_of": "num",
    r"drop_?out(_rate|_prob|_p)?": "dropout",
}
_MAX_KEYS = 100  # a larger section is data, such as a vocabulary
_RUN_IN_VALIDATION = {"data", "model", "loss", "metrics"}


class KeyReport(NamedTuple):
    """One rank's. A call is "train", "validate" or "predict"."""

    unread: set[Key]
    meant: dict[Key, Key]  # for some of those, the key that something has asked for
    own_calls: set[str]  # in which the user's loop has the config
    reading_calls: set[str]  # in which anything at all could read it


def report_of(session: Session) -> KeyReport:
    config, trackers = session.config, session.trackers
    given = {key for key in keys_in(config) if _is_setting(config, key)}
    unread = given - overlapping(given, session.keys_read)
    # Reads in a loader's process do not show, but an optimizer's option is none of a data set's.
    is_sure = not session.loaders.may_read_unseen
    readers = [t for role, t in trackers.items() if is_sure or role in ("optimizer", "scheduler")]
    defaults = {k: v for t in readers for k, v in t.defaults.items() if _is_setting(config, k)}
    found = {key for tracker in readers for key in tracker.reads & given}
    meant = {}
    for key in unread:
        value = value_at(config, key)
        names = [k for k, default in defaults.items() if _stands_for(key, value, k, default)]
        # As where a misspelt flag is merged over a file's defaults.
        names += [k for k in found if k[:-1] == key[:-1] and _is_typo(key[-1], k[-1])]
        if names:
            meant[key] = min(names, key=dotted)
    return KeyReport(unread, meant, *_calls_that_may_read(session))


def _is_setting(config: Config, key: Key) -> bool:
    return len(key) == 1 or len(value_at(config, key[:-1]) or ()) <= _MAX_KEYS


def _calls_that_may_read(session: Session) -> tuple[set[str], set[str]]:
    holders = {role for role, tracker in session.trackers.items() if tracker.is_held}
    if not holders:
        return set(), set()
    operator, validation = session.operator, {"validate"} if session.validation else set()
    own = {"train"}
    if overrides(operator, "validate") or overrides(operator, "validate_batch"):
        own |= validation
    reading = own | (validation if holders & _RUN_IN_VALIDATION else set())
    return own, reading | ({"predict"} if overrides(operator, "predict_batch") else set())


def _stands_for(key: Key, value: Any, asked: Key, default: Any) -> bool:
    """Whether ``key`` was meant for one that is absent, so that a default has taken its place."""
    if same(value, default) or not _are_alike(value, default):
        return False
    name, wanted = _usual(key[-1]), _usual(asked[-1])
    if name == "epsilon" and isinstance(value, float) and value < 1e-4:  # and not an attack's
        name = "eps"
    if key[:-1] != asked[:-1]:
        return name == wanted == "lr"
    shorter, longer = sorted((name, wanted), key=len)
    is_plural = longer == f"{shorter}s" and len(shorter) > 4 and longer != "epochs"
    is_plural &= not isinstance(value, str)  # `weights` may be a file
    return name == wanted or is_plural or _is_typo(key[-1], asked[-1])


def _are_alike(value: Any, default: Any) -> bool:
    if default is None or default is MISSING:
        return default is MISSING or not isinstance(value, bool)  # a flag is no missing value
    kinds = (str, dict, list | tuple)
    return all(isinstance(value, kind) == isinstance(default, kind) for kind in kinds)


def _words(name: Any) -> list[str]:
    return re.findall(r"[^\W_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", "_", str(name)).lower())


def _usual(name: Any) -> str:
    """The same for each usual way to write it."""
    text = "_".join(_words(name))
    for pattern, usual in _SYNONYMS.items():
        text = re.sub(rf"(?<![^_])({pattern})(?![^_])", usual, text)
    return text.replace("_", "")


def _is_typo(name: Any, other: Any) -> bool:
    """One slip in one word. Rules on length keep `mode` from `model`, and `batch` from `patch`."""
    words, others = _words(name), _words(other)
    pairs = [pair for pair in zip(words, others, strict=False) if pair[0] != pair[1]]
    if len(words) != len(others) or len(pairs) != 1:
        return False
    short, long = sorted(pairs[0], key=len)
    at = next((i for i, letter in enumerate(short) if letter != long[i]), len(short))
    if not long[at].isalpha():  # `beta1` and `beta2`
        return False
    if len(short) < len(long):
        is_suffix = at == len(short) and (len(long) < 7 or long[at] in "sdr")
        return short == long[:at] + long[at + 1 :] and len(long) > 4 and at > 0 and not is_suffix
    if short == long[:at] + long[at : at + 2][::-1] + long[at + 2 :]:
        return len(long) > 3
    return short[at + 1 :] == long[at + 1 :] and len(long) > 5 and 0 < at < len(long) - 1
