"""Find the job that torchrun, Ray Train or SLURM's srun has started, and meet its processes."""

import logging
import os
import re
import sys
from dataclasses import dataclass
from datetime import timedelta

import psutil
import torch.distributed as dist

from distrain.errors import RunError
from distrain.runtime.watchdog import watching

_TORCH_VARIABLES = ("RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")
_SLURM_PORTS = range(20000, 30000)  # below those that Linux hands out by itself
_REPORT_WAIT_S = 60.0

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Job:
    rank: int
    size: int
    host: str  # rank 0's
    url: str  # for torch's rendezvous
    attempt: str  # keeps its keys apart from those of another job, or of an earlier try

    def connect(self, timeout: timedelta) -> dist.Store:
        """The store that all of its processes share."""

        def report() -> None:
            logger.warning(
                "Rank %d is waiting at %s for the job's %d processes to build a trainer. "
                "Under srun, `env -u SLURM_STEP_NUM_TASKS` lets a task train alone.",
                *(self.rank, self.host, self.size),
            )

        try:
            with watching(report, _REPORT_WAIT_S):
                store, _, _ = next(dist.rendezvous(self.url, self.rank, self.size, timeout=timeout))
        except dist.DistError as error:
            raise RunError(
                f"The job's {self.size} processes have not met at {self.host}. Each must build "
                f"the trainer. MASTER_ADDR and MASTER_PORT choose another place. {error}"
            ) from error
        return dist.PrefixStore(f"attempt/{self.attempt}", store)


def current_job() -> Job | None:
    """None unless this process is one of several that a launcher has started."""
    is_torchs = all(name in os.environ for name in _TORCH_VARIABLES)
    return _torch_job() if is_torchs else _slurm_job()


def first_host(nodes: str) -> str:
    """Of a list in SLURM's short form, such as ``gpu[07-09,12],login1``."""
    return re.sub(r"\[(\d+)[^\]]*\]", r"\1", nodes).partition(",")[0]


def _torch_job() -> Job | None:
    """torchrun's own variables come first, since srun often starts torchrun."""
    env = os.environ
    if (size := int(env["WORLD_SIZE"])) < 2:
        return None
    attempt = str(env.get("TORCHELASTIC_RESTART_COUNT"))
    return Job(int(env["RANK"]), size, env["MASTER_ADDR"], "env://", attempt)


def _slurm_job() -> Job | None:
    env = os.environ
    # Not SLURM_NTASKS, which sbatch sets for its one process too.
    size = int(env.get("SLURM_STEP_NUM_TASKS", 1))
    if size < 2 or _is_in_interactive_shell() or _is_on_ray_cluster():
        return None
    job, step = (int(env.get(name, 0)) for name in ("SLURM_JOB_ID", "SLURM_STEP_ID"))
    is_one_node = env.get("SLURM_STEP_NUM_NODES") == "1"
    nodes = "127.0.0.1" if is_one_node else env.get("SLURM_STEP_NODELIST", "127.0.0.1")
    host = env.get("MASTER_ADDR") or first_host(nodes)
    # Jobs with neighbouring numbers share nodes, and so do the steps of one job.
    port = env.get("MASTER_PORT") or _SLURM_PORTS[(job * 101 + step) % len(_SLURM_PORTS)]
    url = f"tcp://[{host}]:{port}" if ":" in host else f"tcp://{host}:{port}"
    return Job(int(env["SLURM_PROCID"]), size, host, url, f"{job}.{step}")


def _is_in_interactive_shell() -> bool:
    """In ``srun --pty bash`` only the first task runs what is typed.

    The tasks of an ``srun`` that is typed there inherit the variable, but not the terminal.
    """
    return "SLURM_PTY_PORT" in os.environ and psutil.Process().terminal() is not None


def _is_on_ray_cluster() -> bool:
    """If srun has started the nodes of one, its drivers and workers inherit SLURM's variables."""
    if "RAY_RAYLET_PID" in os.environ:
        return True
    ray = sys.modules.get("ray")
    return bool(ray and ray.is_initialized() and len(ray.nodes()) > 1)
