"""What a stored state must have in common with the session that goes on from it."""

from distrain.checkpoint.format import State
from distrain.config import Key, name_keys, overlapping
from distrain.constants import BATCH_SIZE
from distrain.data.reader import Position
from distrain.errors import ArgumentError, CheckpointError
from distrain.session.data_summary import TRAINING, sets_that_differ, summary_of
from distrain.session.loaders import create_loaders
from distrain.session.origin import initial_weights
from distrain.session.session import Session


def another_run(source: str, reason: str) -> ArgumentError:
    return ArgumentError(
        f"{source} is from another run: {reason}. Choose another run_dir. To go on from it all "
        "the same, call trainer.load with it, and then fit."
    )


def check_resumable(session: Session, state: State, edited: set[Key], same_run: str | None) -> None:
    """Collective. ``same_run`` names a state that must also have the same start and batches."""
    context = session.context
    differing = sets_that_differ(state.get("data"), session.data_summary)
    differing = context.comm.broadcast_object(differing, 0)
    if set(differing) - {TRAINING} and _is_unrepeatable(session, state["seed"]):
        raise CheckpointError(
            "data_creator gives other validation data each time that it runs, so that may hold "
            "samples which the run has trained on. Give its random generator a fixed seed, or "
            "draw from the global ones of torch, NumPy or `random`."
        )
    if same_run is None:
        return
    if _has_grown_with_workers(session, state):
        raise another_run(
            same_run,
            f"it had {state['data']['workers']} worker(s), and {context.settings.max_workers} make "
            "another global batch, since the loader does not take its size from config[BATCH_SIZE]",
        )
    if differing:
        raise another_run(
            same_run,
            f"its {differing[0]} data was other data, or another split of it, as a random "
            "generator without a seed gives",
        )
    if keys := context.comm.broadcast_object(_edits_of_the_start(session, state, edited), 0):
        raise another_run(same_run, f"it began with other weights than {name_keys(keys)} now gives")


def _edits_of_the_start(session: Session, state: State, edited: set[Key]) -> set[Key]:
    """The saved weights would undo them. The models are new, since they have read these keys."""
    keys = overlapping(edited, session.trackers["model"].reads)
    old = (state["origin"].get("built") or {}).get("initial", {})
    new = initial_weights(session) if keys else {}
    return keys if any(old[name] != new[name] for name in old.keys() & new.keys()) else set()


def _is_unrepeatable(session: Session, seed: int) -> bool:
    context = session.context
    if context.settings.is_registered:  # another setup might initialise the live models again
        return False
    again = summary_of(context, session.config, create_loaders(context, session.config, seed))
    differing = set(sets_that_differ(session.data_summary, again)) - {TRAINING}
    return bool(context.comm.broadcast_object(differing, 0))


def _has_grown_with_workers(session: Session, state: State) -> bool:
    """Whether the global batch has changed, up or down, only because their number has."""
    workers, reader = session.context.settings.max_workers, session.training.reader
    before, saved = (state.get("data") or {}).get("workers", workers), state["position"]
    if before == workers:
        return False
    if saved["global_batch_size"] and reader.global_batch_size:
        is_edited = state["origin"]["config"].get(BATCH_SIZE) != session.config.get(BATCH_SIZE)
        is_same_share = saved["global_batch_size"] * workers == reader.global_batch_size * before
        return is_same_share and not is_edited
    # The loader makes its own batches, and each worker takes one.
    if BATCH_SIZE in session.config and (BATCH_SIZE,) in session.loaders.info.reads:
        return False
    length = reader.num_batches_left(Position())
    return length is None or length != saved["batches_per_epoch"]
