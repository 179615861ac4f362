"""Notice a schedule that was sized from ``len(loader)``, and so would not finish."""

import re
from itertools import combinations

from distrain.compat.raysgd import COUNT_UPDATES
from distrain.data.reader import Position, length_of
from distrain.session.session import Session
from distrain.state.digest import integers_in
from distrain.step.schedulers import names_updates

_MAX_NUMBERS = 100
_EPOCHS = re.compile(
    r"((n|nb|num|max|total|train|training)_?)*epochs?(_?(num|max))?", re.IGNORECASE
)
_USE_UPDATES_PER_EPOCH = (
    "Give scheduler_creator a parameter `updates_per_epoch`, and size the schedule from that. "
    "A creator that has one is not checked."
)


def find_long_schedule(session: Session, epochs: int | None = None) -> str | None:
    """Why to refuse the run, if a scheduler holds ``len(loader)`` times the epochs.

    Those are the given ones, or else any that the config names.
    """
    step, length = session.step, length_of(session.loaders.train)
    settings, frequency = step.context.settings, step.updater.schedulers.frequency
    # The user's own code may step a scheduler in each batch, but hardly more often.
    batches = session.training.reader.num_batches_left(Position())
    steps = step.updates_per_epoch if frequency == "batch" else batches
    if not (length and steps and length > steps) or frequency == "epoch" or names_updates(settings):
        return None
    named = [value for key, value in session.config.items() if _EPOCHS.fullmatch(str(key))]
    named = [n for n in named if type(n) is int and n > 0]
    counts, passed_on = [epochs] if epochs else named, _passed_on(session, length)
    # One of these shows that the creator has allowed for the workers and accumulation itself.
    right = {count * steps for count in (*counts, *named, *(n // length for n in passed_on))}
    is_traced = bool(passed_on) or settings.is_registered  # so a match is hardly chance
    done = step.position.global_step
    for scheduler in step.components.schedulers:
        numbers = integers_in(scheduler, without=session.inventory.optimizers.values())
        numbers -= {done, done + 1}
        if right & numbers:
            continue
        # Sums, because a warm-up and the decay that follows it may each hold their own part.
        pairs = combinations(sorted(numbers)[: _MAX_NUMBERS * is_traced], 2)
        suspects = passed_on | {count * length for count in counts if count > 1 or is_traced}
        if found := suspects & (numbers | set(map(sum, pairs))):
            return (
                f"{type(scheduler).__name__} is sized for {max(found)} steps, which is "
                f"{max(found) // length} times len(loader). With these workers and "
                f"accumulate_batches an epoch has {step.updates_per_epoch} updates, so the "
                "schedule would run too slowly. "
                + (COUNT_UPDATES if settings.is_registered else _USE_UPDATES_PER_EPOCH)
            )
    return None


def _passed_on(session: Session, length: int) -> set[int]:
    """The multiples of ``length`` that data_creator has written and scheduler_creator has read."""
    read = {key[0] for key in session.trackers["scheduler"].reads if key}
    written = [value for name, value in session.loaders.written.items() if name in read]
    num_samples = length_of(getattr(session.loaders.train, "dataset", None))
    return {n for n in written if type(n) is int and n > 0 and n % length == 0} - {num_samples}
