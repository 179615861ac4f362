"""The train-and-validate loop, which ``fit`` and a Tune trial both run."""

from collections.abc import Callable

from distrain.metrics.reduction import Result, join_calls, join_validation


def train_and_validate(
    train: Callable[[], bool],
    is_trained: Callable[[], bool],
    validate: Callable[[], Result] | None,
    calls: list[Result],
) -> Result | None:
    """One interval: the calls of ``train`` between two validations, and then the validation.

    ``train`` appends its result to ``calls``, which a resumed run passes in partly filled.
    Returns the joined result, or None if ``train`` has returned False to break off.
    """
    while not is_trained():
        if not train():
            return None
    result = join_calls(calls)
    return result if validate is None else join_validation(result, validate())
