"""The commands that one worker carries out. Unless noted, all workers run each together."""

import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.nn.parameter import is_lazy

from distrain.config import Config, Key, changed_keys, merge, name_keys, overlapping, to_storable
from distrain.errors import ArgumentError
from distrain.progress import Watcher
from distrain.replica.accumulation import made_whole
from distrain.replica.carry_over import carry_over
from distrain.replica.data.feed import Position
from distrain.replica.data.loaders import as_seen_by_data, create_loaders
from distrain.replica.journal import Entry, Journal
from distrain.replica.models import bare_copies
from distrain.replica.peers import Peers
from distrain.replica.run import Run
from distrain.replica.site import Site
from distrain.replica.state import State, accumulation_of, capture, origin_of, restore, snapshot
from distrain.replica.timers import Timers
from distrain.results import Result
from distrain.settings import Settings


class Facts(NamedTuple):
    """What the trainer needs to know of a newly built run."""

    has_validation: bool
    is_frequency_guessed: bool


class Status(NamedTuple):
    position: Position
    batches_per_epoch: int | None
    has_unstepped_scheduler: bool
    is_divisible: bool


class Replica:
    def __init__(self, settings: Settings, device: torch.device, peers: Peers) -> None:
        self.site = Site(settings, device, peers, Timers(device), Journal())
        self.watcher: Watcher | None = None
        self._run: Run | None = None
        self._origin: dict[str, Any] = {}
        self._initial_weights: list[tuple[weakref.ref[torch.Tensor], torch.Tensor]] = []

    @property
    def run(self) -> Run:
        assert self._run is not None, "start comes first"
        return self._run

    def start(self, config: Config, seed: int, changed: set[Key]) -> Facts:
        """Begin afresh. The loaders stay, unless they depend on a key in ``changed``."""
        for reference, initial in self._initial_weights:
            if (tensor := reference()) is not None:
                tensor.detach().copy_(initial)
        with self._replacing(config, seed, changed) as run:
            origin = origin_of(run)
        self._origin = origin
        return Facts(run.validation is not None, run.stepper.schedule.is_frequency_guessed)

    def remember_initial_weights(self) -> None:
        """For the next ``start``, as a creator may hand out the same module again."""
        models = nn.ModuleList(self.run.stepper.parts.models)
        tensors = [t for t in (*models.parameters(), *models.buffers()) if not is_lazy(t)]
        self._initial_weights = [(weakref.ref(t), t.detach().to("cpu", copy=True)) for t in tensors]

    def train(self, num_steps: int | None, profile: bool, info: dict[str, Any]) -> Result:
        self.site.timers.reset(profile)
        return self._profiled(self.run.train(num_steps, info, self.watcher), profile)

    def validate(self, num_steps: int | None, profile: bool, info: dict[str, Any]) -> Result:
        self.site.timers.reset(profile)
        return self._profiled(self.run.validate(num_steps, info), profile)

    def update_scheduler(self, metric: Any) -> None:
        self.run.stepper.schedule.step_by_hand(metric)

    def apply(self, fn: Callable[[], Any]) -> Any:
        return fn()

    def apply_to_operator(self, fn: Callable[[Any], Any]) -> Any:
        return fn(self.run.operator)

    def state_dict(self) -> State:
        """Needs no other worker."""
        return capture(self.run, self._origin)

    def accumulation(self) -> dict[str, Any] | None:
        own: dict[str, Any] | None = snapshot(accumulation_of(self.run))
        return own

    def status(self) -> Status:
        """Needs no other worker."""
        stepper, feed = self.run.stepper, self.run.training.feed
        length = feed.num_batches_left(Position())
        return Status(
            stepper.position, length, stepper.schedule.is_left_unstepped, self.run.is_divisible
        )

    def collect_logs(self, keep_going: bool) -> list[Entry]:
        return self.site.journal.collect(keep_going and self.site.peers.rank == 0)

    def copy_models(self, to_cpu: bool) -> list[nn.Module]:
        """Needs no other worker."""
        copies = bare_copies(self.run.stepper.parts.models, self.run.hook_mark)
        return [model.cpu() for model in copies] if to_cpu else copies

    def model_recipe(self) -> tuple[Config, list[Any]]:
        """Needs no other worker."""
        weights = [model.state_dict() for model in self.run.stepper.parts.models]
        return merge(self.run.config, self.run.loaders.written), snapshot(weights)

    def load(self, state: State) -> None:
        """Load on all workers or on none. The settings are the state's, the config stays."""
        state = made_whole(state)
        if self.run.loaders.are_valid_for(set(), state["seed"]):
            self._load_in_place(state)
        else:  # data_creator has drawn random numbers, and must draw the saved run's
            with self._replacing(self.run.config, state["seed"], set()) as run:
                restore(run, state)
        self._origin = state["origin"]

    def load_under_config(self, state: State) -> set[Key]:
        """Load, but take the settings from the live config. Return the keys that differ."""
        changed = changed_keys(state["origin"]["config"], to_storable(self.run.config))
        if changed:
            self._carry_over(made_whole(state), self.run.config, set())
        else:
            self.load(state)
        return changed

    def reconfigure(self, config: Config, changed: set[Key]) -> None:
        self._carry_over(self.state_dict(), config, changed)

    def unread(self, keys: set[Key]) -> set[Key]:
        """Those of ``keys`` that no creator or operator has read so far."""
        if self.run.loaders.may_read_unseen:
            return set()
        return keys - overlapping(keys, self.run.keys_read)

    def progress_mark(self) -> tuple[int, int, int]:
        """Orders the replicas after a failure: the greatest has come furthest."""
        stepper = self.run.stepper
        return stepper.position.global_step, stepper.position.epoch, stepper.updater.num_updates

    def rescue(self) -> tuple[Config, State]:
        """All that new workers need in order to take over. Needs no other worker."""
        return self.run.config, self.state_dict()

    def close(self) -> None:
        self.site.peers.leave()
        if self._run is not None:
            self._run.close()
        self._run = None

    def disconnect(self) -> bool:
        """Free the workers that wait for this one. Return whether it is the first to leave."""
        is_first = self.site.peers.leave()
        if self._run is not None:
            self._run.disconnect()
        return is_first

    def reconnect(self, state: State | None) -> None:
        """Resume in a new group, from the state of the furthest worker if one got ahead."""
        state = state and made_whole(state)
        if not self.site.settings.wrap_ddp:
            # The operator's own DDP wrapper belongs to the old group, so setup must run again.
            state = state or self.state_dict()
            with self._replacing(self.run.config, state["seed"], set()) as run:
                restore(run, state)
            return
        if state is not None:
            restore(self.run, state)
        self.run.stepper.reconnect(self.run.extras)

    def _profiled(self, result: Result, profile: bool) -> Result:
        if profile:
            result["profile"] = self.site.timers.summary() | {
                "gradient_sync": self.run.stepper.updater.sync.name
            }
        return result

    def _load_in_place(self, state: State) -> None:
        before = self.state_dict()
        try:
            restore(self.run, state)
            self.site.peers.barrier()  # fails if any worker has failed
        except BaseException:
            restore(self.run, before)
            raise

    def _carry_over(self, state: State, config: Config, changed: set[Key]) -> None:
        known = merge(self.run.config, self.run.loaders.written)
        with self._replacing(config, state["seed"], changed) as run:
            state = carry_over(state, run, known, changed)
            restore(run, state)
            self._refuse_unused(run, changed)
        self._origin = state["origin"]

    def _refuse_unused(self, run: Run, changed: set[Key]) -> None:
        keys_read = set().union(*self.site.peers.gather(run.keys_read))
        unused = changed - overlapping(changed, keys_read)
        if unused and not any(watch.is_held for watch in run.watches.values()):
            raise ArgumentError(
                f"Changing {name_keys(unused)} would have no effect: no creator reads it."
            )

    @contextmanager
    def _replacing(self, config: Config, seed: int, changed: set[Key]) -> Iterator[Run]:
        """Build a new run, which replaces the old once all workers have come through the block."""
        old = self._run
        if old is not None and old.loaders.are_valid_for(changed, seed):
            loaders = old.loaders
        else:
            loaders = create_loaders(self.site, config, seed)
        run = Run(self.site, config, seed, loaders)
        try:
            yield run
            self.site.peers.barrier()
        except BaseException:
            run.close()
            raise
        if old is not None:
            old.close()
        loaders.watch.refresh(as_seen_by_data(self.site, config))
        self._run = run
