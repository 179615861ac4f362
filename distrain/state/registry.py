"""All parts of one session's state. Saving, loading and recovery walk them in one order."""

from collections.abc import Collection, Iterator, Sequence
from typing import TYPE_CHECKING, Any

from distrain.checkpoint.format import FORMAT_VERSION, State
from distrain.checkpoint.snapshot import snapshot
from distrain.errors import CheckpointError
from distrain.parallel.resharding import Take
from distrain.state.objects import Objects
from distrain.state.part import Scope, StatePart
from distrain.state.weights import with_plain_names

if TYPE_CHECKING:
    from distrain.step.context import StepContext


class StateRegistry:
    """Owns the list of parts, among which are the ``objects``."""

    def __init__(self, step: "StepContext", objects: Objects, parts: Sequence[StatePart]) -> None:
        self._step, self.objects, self._parts = step, objects, parts

    def state_dict(self) -> State:
        """With the live tensors in it. ``checkpoint.snapshot`` has the ways to copy it."""
        state = {"format_version": FORMAT_VERSION} | self.entries(list(Scope))
        return self._step.strategy.export_state(state)

    def entries(self, scopes: Collection[Scope]) -> State:
        chosen = (part for part in self._parts if part.scope in scopes)
        return {key: value for part in chosen for key, value in part.state_dict().items()}

    def load_state_dict(self, state: State, take: Take = snapshot) -> None:
        """Load ``state`` without modifying it. A failure may leave the session half loaded.

        Optimizers keep the tensors that they load, so they get ``take(...)`` of theirs: by default
        a copy, or else a view of a state that nothing else will use.
        """
        self.check_kinds(state, classes_of=("optimizers", "schedulers"))
        state = self.objects.for_this_rank(state)
        state, take = self._step.strategy.import_state(state, take, self._owners(state))
        for part in self._parts:
            part.load_state_dict(state, take)

    def _owners(self, state: State) -> Iterator[tuple[Any, Any]]:
        """Saved values, each with the parameter that it belongs to."""
        for entries in (state["models"], state.get("ema") or ()):
            for model, saved in zip(self._step.components.models, entries, strict=False):
                own = with_plain_names(model.state_dict(keep_vars=True))
                yield from ((v, own.get(name)) for name, v in with_plain_names(saved).items())
        yield from self.objects.owners(state)

    def check_kinds(self, state: State, classes_of: Collection[str]) -> None:
        components = self._step.components
        for name in ("models", "optimizers", "schedulers"):
            if len(state[name]) != len(getattr(components, name)):
                raise CheckpointError(
                    f"It holds {len(state[name])} {name}, and this trainer has "
                    f"{len(getattr(components, name))}."
                )
        for name in classes_of:  # torch loads any class's state, and fails later
            found, kinds = state["origin"].get(name), class_names(getattr(components, name))
            if found != kinds:
                raise CheckpointError(f"Its {name} are {found}, and this trainer's are {kinds}.")


def class_names(items: list[Any]) -> list[str]:
    return [type(item).__name__ for item in items]
