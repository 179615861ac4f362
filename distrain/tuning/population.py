"""The scheduling that PBT and PB2 share: it carries out in Tune what policy.py decides.

A member that reaches its interval keeps its actor and waits. Decisions come later, once its
checkpoint is written, and are made anew at each of Tune's steps. So a member that ends, fails or
is restored cannot leave the others stuck at the barrier.
"""

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from ray.tune.experiment import Trial
from ray.tune.schedulers import TrialScheduler
from ray.tune.utils import flatten_dict

from distrain.config import Key, name_keys
from distrain.errors import ArgumentError
from distrain.metrics.best import unknown_metric
from distrain.metrics.reduction import Result
from distrain.tuning import policy, trial_checkpoints
from distrain.tuning._tune_internals import (
    CheckpointRegistry,
    RayPBT,
    TrialActors,
    error_of,
    require_private,
)
from distrain.tuning.shape_keys import ShapeKeys

MAX_RESTARTS = 3

OnExploit = Callable[[Trial, Trial, float | None], None]


@dataclass
class _Member:
    round: int = 0
    score: float | None = None
    is_waiting: bool = False
    must_save: bool = False
    must_reload: bool = False
    has_crashed: bool = False
    num_restarts: int = 0


class Population(RayPBT):
    """Owns each member's round and score. A subclass chooses new configs, in ``_explore``.

    Tune pickles a scheduler into tuner.pkl, so the attributes that ``__init__`` sets keep their
    names for good, and a new one needs a default on the class.
    """

    _domains: dict[Key, Any]  # of the keys that it may mutate
    _shape_keys: ShapeKeys | None = None
    _left_early: tuple[int, tuple[float, ...]] = (0, ())  # a round, and its bystanders' scores
    _just_ended: tuple[Trial, ...] = ()  # their actors are kept for the members that are paused

    def __init__(self, seed: int | None, max_concurrent: int | None, **options: Any) -> None:
        defaults: Result = {
            "time_attr": "training_iteration",
            "perturbation_interval": 1,
            "synch": True,
        }
        super().__init__(**defaults | options)
        self._generator = np.random.default_rng(seed)
        self._max_concurrent = max_concurrent or math.inf
        self._members: dict[Trial, _Member] = {}
        self._has_new_checkpoints = False
        self._on_exploit: OnExploit | None = None

    def report_to_sweep(self, on_exploit: OnExploit) -> None:
        """Call ``on_exploit(recipient, donor, kept)``, and leave old checkpoints to the sweep."""
        self._on_exploit = on_exploit

    def recall(self, results: Iterable[tuple[int, float]], restarts: set[int]) -> None:
        """Take in a resumed sweep's results, as iteration and value, and when it has restarted."""

    def on_trial_add(self, tune_controller: Any, trial: Trial) -> None:
        if trial in self._members:  # Tune adds a trial again when it retries it
            return
        super().on_trial_add(tune_controller, trial)
        if not self._members:
            require_private(
                self._missing_in_ray(tune_controller, trial),
                "Choose a scheduler other than PBT and PB2, or install a Ray that distrain "
                "supports.",
            )
        if self._on_exploit is None:
            trial_checkpoints.recover_latest(trial)
        if trial.status == Trial.PENDING and self._is_full():
            trial.set_status(Trial.PAUSED)
        saved = CheckpointRegistry(trial).latest
        self._members[trial] = _Member(self._round_of(saved.metrics) if saved else 0)

    def on_trial_result(self, tune_controller: Any, trial: Trial, result: Result) -> str:
        self._has_new_checkpoints, options = True, self._options
        for name in (options.time_attr, options.metric):
            if name not in result:
                if options.require_attrs:
                    raise unknown_metric(name, result)
                return TrialScheduler.CONTINUE
        member, time = self._members[trial], result[options.time_attr]
        member.has_crashed = False
        if time < options.burn_in_period or self._round_of(result) <= member.round:
            return TrialScheduler.CONTINUE
        member.round, member.score = self._round_of(result), self._score_of(result)
        member.is_waiting = member.must_save = True
        if math.isfinite(member.score):
            self._record_score(trial, result)
        return TrialScheduler.NOOP

    def on_trial_error(self, tune_controller: Any, trial: Trial) -> None:
        member = self._members[trial]
        member.is_waiting = member.must_save = member.must_reload = False
        # A value that cannot take effect must fail by name, and not be drawn again in silence.
        is_mistake = isinstance(error_of(trial), ArgumentError)
        member.has_crashed = not is_mistake and member.num_restarts < MAX_RESTARTS
        member.score = None

    def on_trial_complete(self, tune_controller: Any, trial: Trial, result: Result) -> None:
        if any(member.status == Trial.PAUSED for member in self._members):
            TrialActors(tune_controller).keep_actor(trial)
            self._just_ended += (trial,)
        self._delete_unneeded()

    def choose_trial_to_run(self, tune_controller: Any) -> Trial | None:
        actors = TrialActors(tune_controller)
        for trial in self._just_ended:
            actors.offer_actor(trial)
        self._just_ended = ()
        self._find_shape_keys(actors)
        self._save_arrivals(actors)
        if self._has_new_checkpoints:
            self._has_new_checkpoints = any(trial.is_saving for trial in self._members)
            self._delete_unneeded()
        released = self._release(actors)
        self._restart_crashed(actors, released)
        members = self._statuses(actors, self._members)
        to_pause, to_start = policy.plan_turn(members, released, self._is_full())
        for trial in released:
            member = self._members[trial]
            if trial.status == Trial.RUNNING and trial is not to_pause:
                (actors.reload if member.must_reload else actors.train)(trial)
            member.must_reload = False
        if to_pause is not None:
            actors.pause(to_pause)
        if to_start is not None and to_start.last_result.get("training_iteration"):
            trial_checkpoints.store_result_logs(to_start)
        return to_start

    def _find_shape_keys(self, actors: TrialActors) -> None:
        """An actor is asked as soon as it is made, and so answers before it trains."""
        keys = self._shape_keys = self._shape_keys or ShapeKeys(self._domains)
        for trial in self._members:
            keys.ask(trial, actors.handle_of(trial))
        keys.collect()
        if keys.found >= self._domains.keys() and not self._options.custom_explore_fn:
            raise ArgumentError(
                "PBT has nothing to mutate, since trained weights fit only one value of "
                f"{name_keys(keys.found)}. Search a learning rate too, or choose asha."
            )

    def _mutable(self, donor: Trial) -> dict[Key, Any]:
        """The domains in which a recipient of this donor's weights can move."""
        assert self._shape_keys is not None
        self._shape_keys.collect(donor)
        return {k: d for k, d in self._domains.items() if k not in self._shape_keys.found}

    def _save_arrivals(self, actors: TrialActors) -> None:
        for trial, member in self._members.items():
            if member.must_save and not trial.is_saving and not trial.is_finished():
                member.must_save, self._has_new_checkpoints = False, True
                saved, now = CheckpointRegistry(trial).latest, trial.last_result
                if (
                    not saved
                    or saved.metrics.get("training_iteration") != now["training_iteration"]
                ):
                    actors.save(trial)

    def _release(self, actors: TrialActors) -> list[Trial]:
        members, options = self._statuses(actors, self._members), self._options
        round, fraction = policy.next_barrier(members)[0], options.quantile_fraction
        gone = self._left_early[1] if options.synch and self._left_early[0] == round else ()
        plan = policy.plan_release(members, options.synch, fraction, gone)
        released = plan.released
        if released and not self._restart_if_stagnant(round, {t: members[t] for t in released}):
            for trial in plan.recipients:
                self._exploit_donor(trial, plan.draw_donor(self._generator))
        if released:
            self._left_early = 0, ()
        elif options.synch and not self._needs_all(round):
            released = policy.bystanders(members, fraction, gone)
            self._left_early = round, (*gone, *(members[trial].score or 0.0 for trial in released))
        for trial in released:
            self._members[trial].is_waiting = False
        return released

    def _needs_all(self, round: int) -> bool:
        """Whether this barrier may change its bystanders too."""
        return any(member.has_crashed for member in self._members.values())

    def _restart_if_stagnant(
        self, round: int, members: Mapping[Trial, policy.MemberStatus]
    ) -> bool:
        """Whether it has restarted these members, in place of the round's exploits."""
        return False

    def _restart_crashed(self, actors: TrialActors, released: list[Trial]) -> None:
        for trial, member in self._members.items():
            # One that Tune retries by itself is about to start, so it cannot wait for a release.
            is_retried = trial.status == Trial.PENDING and not actors.has_actor(trial)
            if not member.has_crashed or not (is_retried or trial.status == Trial.ERROR):
                continue
            others = [t for t in (self._members if is_retried else released) if t is not trial]
            if (donor := policy.best_donor(self._statuses(actors, others))) is not None:
                self._exploit_donor(trial, donor)
                member.has_crashed = member.must_reload = False
                member.num_restarts += 1
                if not is_retried:
                    actors.requeue(trial)

    def _exploit_donor(self, trial: Trial, donor: Trial, kept: float | None = None) -> None:
        config, saved = self._perturb(trial, donor), CheckpointRegistry(donor).latest
        result = saved.metrics | {"trial_id": donor.trial_id if kept is None else None}
        trial_checkpoints.start_from_copy(trial, saved.checkpoint, result, kept)
        trial.set_config(config)
        member, source = self._members[trial], self._members[donor]
        member.round, member.score, member.must_reload = source.round, source.score, True
        if self._on_exploit is not None:
            self._on_exploit(trial, donor, kept)
        self._delete_unneeded()

    def _delete_unneeded(self) -> None:
        if self._on_exploit is None:
            trial_checkpoints.delete_unneeded(list(self._members), self._score_of)

    def _statuses(
        self, actors: TrialActors, trials: Iterable[Trial]
    ) -> dict[Trial, policy.MemberStatus]:
        """Those of the trials that are unfinished, as plain data."""
        statuses = {}
        for trial in (trial for trial in trials if not trial.is_finished()):
            member = self._members[trial]
            state: policy.RunState = "paused" if trial.status == Trial.PAUSED else "running"
            if trial.status == Trial.PENDING:
                state = "starting" if actors.has_resources(trial) else "queued"
            is_saving = member.must_save or trial.is_saving
            has_checkpoint = CheckpointRegistry(trial).latest is not None
            statuses[trial] = policy.MemberStatus(
                member.round, member.score, member.is_waiting, is_saving, has_checkpoint, state
            )
        return statuses

    def _is_full(self) -> bool:
        active = sum(trial.status in (Trial.RUNNING, Trial.PENDING) for trial in self._members)
        return active >= self._max_concurrent

    def _round_of(self, result: Result) -> int:
        time = flatten_dict(result).get(self._options.time_attr, 0)
        return math.floor(time / self._options.perturbation_interval + 1e-9)

    def _score_of(self, result: Result) -> float:
        """Higher is better."""
        metric = self._options.metric
        value = result[metric] if metric in result else flatten_dict(result).get(metric)
        return math.nan if value is None else float(value) * self._options.metric_op
