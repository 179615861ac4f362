"""Train under several values of a searched key, and see whether the runs differ."""

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from itertools import combinations
from pathlib import Path
from typing import Any, NamedTuple

from distrain.check.job import Job
from distrain.check.probe import Checksums
from distrain.check.repeat import Trace, difference_between, up_to_save
from distrain.check.report import Broken, Cause, NotRun, Promise
from distrain.check.variables import differing
from distrain.config import Config, Key, dotted, overlapping, same, value_at, with_values
from distrain.errors import DistrainError, did_you_mean
from distrain.runtime.environment import DriverEnvironment
from distrain.session.effects import digest_of_built
from distrain.worker import Worker

_MAX_SWITCHES = 6  # runs under other values of other keys, before a key is called idle


class Readers(NamedTuple):
    """What has made use of the config and of the models in one run."""

    keys: dict[str, set[Key]]  # by the creator's role
    is_held: bool  # whether the user's code may yet read others
    idle_modules: set[str]
    shapes: dict[str, tuple[int, ...]]  # of the trainable weights
    built: bytes | None  # a checksum of all that the creators return


class _Outcome(NamedTuple):
    trace: Trace
    readers: Readers


class Uses(Checksums):
    def __init__(self, worker: Worker) -> None:
        super().__init__(worker)
        self._idle = set[str]()
        models = self.session.components.models
        for index, model in enumerate(models):
            prefix = "model" if len(models) == 1 else f"models.{index}"
            for name, module in model.named_modules(prefix=prefix):
                if not any(module.children()) and not any(True for _ in module.parameters()):
                    with suppress(RuntimeError):  # a scripted module takes no hooks
                        module.register_forward_hook(lambda *_, name=name: self._idle.discard(name))
                        self._idle.add(name)

    def readers(self) -> Readers:
        """It runs the creators again, so ask it last."""
        session = self.session
        keys = {role: set(tracker.reads) for role, tracker in session.trackers.items()}
        shapes = {name: tuple(w.shape) for name, w in self.weights().items() if w.requires_grad}
        return Readers(keys, session.holds_config, self._idle, shapes, digest_of_built(session))


def promise_of(key: Key) -> Promise:
    return Promise(f"key {dotted(key)}", f"Each value of `{dotted(key)}` trains differently")


class SearchedKeys:
    """Owns the runs so far, each in a process of its own. ``values`` are those to try."""

    def __init__(self, job: Job, values: Mapping[Key, Sequence[Any]], has_callback: bool) -> None:
        self._job, self._values, self._has_callback = job, values, has_callback
        self._outcomes: list[tuple[Config, _Outcome]] = []

    def run(self, key: Key, is_repeatable: bool) -> str:
        values = self._values[key]
        if len(values) < 2:
            raise NotRun("It has one value, or is computed from other keys.")
        if not is_repeatable:
            raise NotRun("Two runs with one seed do not agree, so any two values would differ.")
        # A key whose name is nowhere in the code cannot be switched on by another.
        switched = self._switched(key) if _is_in_source(key) else []
        configs = [self._job.config, *switched[:_MAX_SWITCHES]]
        for pair in combinations(values, 2):
            if any(self._differ(key, pair, config) for config in configs):
                continue
            if len(switched) > _MAX_SWITCHES:
                raise NotRun("It has had no effect so far, but another key may switch it on.")
            self._explain(key, pair)
        return " against ".join(map(_shown, values))

    def _switched(self, key: Key) -> list[Config]:
        """`momentum` may count only for "sgd", and `width_2` only with a second layer."""
        config = self._job.config
        return [
            with_values(config, {other: value})
            for other, values in self._values.items()
            for value in values
            if other != key and not same(value, own := value_at(config, other))
            if not isinstance(value, float) or not own
        ]

    def _differ(self, key: Key, pair: Sequence[Any], config: Config) -> bool:
        outcomes = [self._outcome(key, value, config) for value in pair]
        if _idle_weight(*outcomes):  # whose other shape shifts the initial values of the rest
            return False
        first, second = (outcome.trace for outcome in outcomes)
        if difference_between(first, second) is not None:
            return True
        # A scheduler's own settings take effect later, and without any code of the user's.
        names = differing(first.variables[0], second.variables[0])
        return any(first.variables[0][name].owner == "scheduler" for name in names)

    def _explain(self, key: Key, pair: Sequence[Any]) -> None:
        """Raise: a finding if the two would stay the same for good."""
        first, second = (self._outcome(key, value, self._job.config) for value in pair)
        if weight := _idle_weight(first, second):
            sizes = f"It sizes only weights that get no gradient, such as `{weight}`."
            if self._job.settings.training_operator_cls:
                raise NotRun(f"{sizes} The operator may train them later in a run.")
            raise Broken(sizes, Cause("the loss never uses that layer.", "Call it in forward."))
        same_run = f"{_shown(pair[0])} and {_shown(pair[1])} give the same steps, bit for bit."
        read = [
            outcome.readers.keys
            for config, outcome in self._outcomes
            if any(same(value_at(config, key), value) for value in pair)
        ]
        roles = sorted({role for own in read for role in own if overlapping([key], own[role])})
        may_be_read = (first.readers.is_held or self._has_callback) and _is_in_source(key)
        if not roles and not may_be_read:
            others = {dotted(other) for keys in read[0].values() for other in keys if other}
            hint = did_you_mean(dotted(key), others)
            remedy = f"Read it in a creator, or take it out of the space.{hint}"
            raise Broken(same_run, Cause("nothing reads it.", remedy))
        names = differing(first.trace.variables[0], second.trace.variables[0])
        modules = [name.rpartition(".")[0] for name in names]
        if modules and first.readers.idle_modules.issuperset(modules):
            cause = f"it only sets `{names[0]}`, and the forward pass never calls that layer."
            raise Broken(same_run, Cause(cause, f"Call `{modules[0]}` in forward."))
        is_same = first.readers.built is not None and first.readers.built == second.readers.built
        if is_same and not (names or may_be_read or "operator" in roles):
            cause = f"{roles[0]}_creator reads it, but builds the same for both values."
            raise Broken(same_run, Cause(cause, "Pass it on to what it is meant for."))
        raise NotRun(f"{same_run} It may take effect later in a run.")

    def _outcome(self, key: Key, value: Any, config: Config) -> _Outcome:
        config = with_values(config, {key: value})
        for known, outcome in self._outcomes:
            if same(known, config):
                return outcome
        try:
            with self._job.start(1, config=config) as run:
                outcome = _Outcome(up_to_save(run, kind=Uses), run.ask(Uses.readers)[0])
        except DistrainError as error:
            if same(config, self._job.config):
                raise
            raise self._job.judged(f"With {dotted(key)}={_shown(value)}", error) from None
        self._outcomes.append((config, outcome))
        return outcome


def _idle_weight(first: _Outcome, second: _Outcome) -> str | None:
    """One of the weights that differ in shape, if none of those has had a gradient."""
    ours, theirs = first.readers.shapes, second.readers.shapes
    sized = [name for name in ours | theirs if ours.get(name) != theirs.get(name)]
    steps = [ranks[0] for each in (first, second) for ranks in each.trace.steps.values()]
    trained = {name for step in steps for name in step.gradients}
    return sized[0] if sized and trained and trained.isdisjoint(sized) else None


def _is_in_source(key: Key) -> bool:
    """Whether one of the user's own modules has its name as a string or an attribute."""
    name = re.escape(str(key[-1]).encode())
    sources = DriverEnvironment.here().sources.values()
    own = (source for source in sources if Path(source.path).is_relative_to(Path.cwd()))
    codes = [source.code for source in own] or [source.code for source in sources]
    return not codes or any(re.search(rb"[\"'.]" + name + rb"\b", code) for code in codes)


def _shown(value: Any) -> str:
    return f"{value:.3g}" if isinstance(value, float) else f"{value!r:.40}"
