"""Start workers as Ray actors, in a placement group."""

import os
from concurrent.futures import Future
from typing import Any

import ray
import ray.cloudpickle
import torch
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from distrain.errors import RunError
from distrain.runtime.agent import Probe, WorkerAgent, WorkerServer
from distrain.runtime.environment import DriverEnvironment
from distrain.runtime.group import TrialResources
from distrain.runtime.launchers.base import Launcher, Request, WorkerHandle
from distrain.runtime.launchers.ray import placement
from distrain.runtime.launchers.ray.cluster import RayLease
from distrain.runtime.launchers.ray.output import CapturedOutput, Lines, OutputReader
from distrain.runtime.launchers.terminal import explain_breakpoints
from distrain.runtime.serialization import Packed, Serializer
from distrain.settings import Settings

SERIALIZER = Serializer(ray.cloudpickle)
_MAX_INLINE_BYTES = 100_000


class RayLauncher(Launcher):
    """Owns a hold on Ray and a placement group, unless Tune has reserved one for the trial."""

    serializer = SERIALIZER

    def __init__(self, settings: Settings, trial: TrialResources | None) -> None:
        if not ray.is_initialized():
            SERIALIZER.pack(settings, vars(settings))  # fail before Ray takes seconds to start
        self._lease, self._num_reserved = RayLease(), settings.num_reserved
        self._reserved: Any = None
        try:
            if trial is not None:
                self._bundle = placement.bundle_for(settings, trial.gpus_per_worker > 0)
            else:
                is_own = self._lease.is_own
                self._bundle = placement.bundle_for(settings, placement.cluster_has_gpus(), is_own)
                may_grow = settings.timeout_s is not None and not is_own
                placement.check_capacity(settings, self._bundle, may_grow)
                self._reserved = placement.reserve(settings, self._bundle)
        except BaseException:
            self.close()
            raise
        self._group = trial.placement_group if trial else self._reserved
        self.gpus_per_worker = self._bundle.get("GPU", 0)
        self.node_id = ray.get_runtime_context().get_node_id()
        self._environment, self._has_gpu = DriverEnvironment.here(), torch.cuda.device_count() > 0
        options: dict[str, Any] = {"concurrency_groups": {"probes": 1, "output": 1}}
        self._actor_cls: Any = ray.remote(**options)(WorkerActor)

    @property
    def is_live(self) -> bool:
        return self._lease.is_live

    @staticmethod
    def new_agent(slot: int) -> WorkerAgent:
        node_id = ray.get_runtime_context().get_node_id()
        return WorkerAgent(node_id, ray.util.get_node_ip_address(), slot)

    def capacity(self) -> int:
        return placement.capacity(self._bundle)

    def start(self, slot: int) -> WorkerHandle:
        is_reserved, others = slot < self._num_reserved, dict(self._bundle)
        strategy = PlacementGroupSchedulingStrategy(self._group, slot) if is_reserved else "DEFAULT"
        actor = self._actor_cls.options(
            num_cpus=others.pop("CPU"),
            num_gpus=others.pop("GPU", 0),
            memory=others.pop("memory", None),
            resources=others,
            scheduling_strategy=strategy,
        ).remote(self._environment, slot, self._has_gpu)
        return _ActorHandle(self, actor)

    def store(self, packed: Packed) -> Any:
        # Ray would store a large argument once for each worker.
        return ray.put(packed) if packed.arrays or len(packed.data) > _MAX_INLINE_BYTES else packed

    def close(self) -> None:
        try:
            if self._reserved is not None and self.is_live:
                ray.util.remove_placement_group(self._reserved)
        finally:
            self._lease.release()


class WorkerActor:
    def __init__(self, environment: DriverEnvironment, slot: int, driver_has_gpu: bool) -> None:
        environment.enter()
        self._output = CapturedOutput()
        if "RAY_DEBUG" not in os.environ:
            explain_breakpoints()
        serializer = Serializer(ray.cloudpickle, driver_has_gpu)
        self._server = WorkerServer(RayLauncher.new_agent(slot), serializer)

    def serve(self, request: Packed) -> Packed:
        return self._server.serve(request)

    @ray.method(concurrency_group="probes")
    def probe(self, probe: Probe) -> Any:
        return self._server.probe(probe)

    @ray.method(concurrency_group="output")
    def take_output(self) -> tuple[Lines, bool]:
        return self._output.take()

    @ray.method(concurrency_group="probes")
    def end_output(self) -> None:
        self._output.end()


class _ActorHandle(WorkerHandle):
    def __init__(self, launcher: RayLauncher, actor: Any) -> None:
        self._launcher, self._actor = launcher, actor

        def take_output() -> Future[Any]:
            if not launcher.is_live:  # a call would start a new Ray
                raise RunError("Ray has been shut down.")
            return actor.take_output.remote().future()

        self._output = OutputReader(take_output)

    def label_output(self, rank: int) -> None:
        self._output.printer.label = f"[rank {rank}] "

    def submit(self, request: Request) -> Future[Packed]:
        return self._actor.serve.remote(request.stored_by(self._launcher)).future()

    def probe(self, probe: Probe) -> Future[Any]:
        return self._actor.probe.remote(probe).future()

    def kill(self) -> None:
        self._actor.end_output.remote()
        self._output.wait_for_end()
        ray.kill(self._actor)
