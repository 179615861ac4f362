"""Notice a schedule that was sized from ``len(loader)``, and so will not finish."""

from itertools import combinations

from distrain.compat.raysgd import COUNT_UPDATES
from distrain.data.reader import length_of
from distrain.session.session import Session
from distrain.state.digest import integers_in

_MAX_NUMBERS = 100
_USE_UPDATES_PER_EPOCH = "Give scheduler_creator a parameter `updates_per_epoch`, and use that."


def warning_of_long_schedule(session: Session, epochs: int | None = None) -> str | None:
    """It tells by a number in a scheduler that is ``len(loader)`` times the epochs.

    Those are the given ones, or else any that the config names.
    """
    step, length = session.step, length_of(session.loaders.train)
    updates = step.updates_per_epoch
    if (
        not (length and updates and length > updates)
        or step.updater.schedulers.frequency != "batch"
    ):
        return None
    named = [value for key, value in session.config.items() if "epoch" in str(key).lower()]
    counts = [n for n in ([epochs] if epochs else named) if type(n) is int and n > 0]
    advice = COUNT_UPDATES if session.context.settings.is_registered else _USE_UPDATES_PER_EPOCH
    for scheduler in session.inventory.schedulers.values() if counts else ():
        numbers = integers_in(scheduler, without=session.inventory.optimizers.values())
        # Sums, because a warm-up and the decay that follows it may each hold their own part.
        lengths = numbers | {sum(pair) for pair in combinations(sorted(numbers)[:_MAX_NUMBERS], 2)}
        for count in counts:
            if count * length in lengths and not any(n * updates in numbers for n in counts):
                return (
                    f"{type(scheduler).__name__} seems sized for {count * length} steps, which is "
                    f"{count} times len(loader). With these workers and accumulate_batches an "
                    f"epoch has {updates} updates, so the schedule will not finish. {advice}"
                )
    return None
