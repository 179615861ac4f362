"""Which GPU a launched rank takes, and how it finds the other ranks."""

import pytest

from distrain import ResourceError
from distrain.runtime.hardware import RankView, choose_gpu
from distrain.runtime.launchers.job import current_job, first_host


def view(gpus, current=0):
    return RankView("127.0.0.1", tuple(gpus), current)


@pytest.mark.parametrize(
    ("views", "num_gpus", "expected"),
    [
        ([view("ab"), view("ab"), view("cd"), view("cd")], 1, [0, 1, 0, 1]),
        ([view("ab"), view("cd"), view("ab"), view("cd")], 1, [0, 0, 1, 1]),
        ([view("a"), view("b"), view("c")], 1, [0, 0, 0]),
        ([view("abc", 2), view("abc", 0)], 1, [2, 0]),
        ([view("ab")] * 4, 0.5, [0, 1, 0, 1]),
        ([view("abcd")] * 2, 2, [0, 2]),
    ],
    ids=["two hosts", "cyclic", "one GPU shown", "set by the script", "halves", "two each"],
)
def test_under_a_launcher_the_ranks_that_see_the_same_gpus_share_them(views, num_gpus, expected):
    assert [choose_gpu(views, rank, num_gpus) for rank in range(len(views))] == expected


def test_more_processes_than_gpus_are_named():
    with pytest.raises(ResourceError, match=r"3 processes with 1 GPU each.*see 2"):
        choose_gpu([view("ab")] * 3, 0, 1)


@pytest.mark.parametrize(
    ("nodes", "first"),
    [
        ("gpu7", "gpu7"),
        ("a,b", "a"),
        ("gpu[07-09,12],login1", "gpu07"),
        ("gpu[3,5-6]", "gpu3"),
        ("rack[1-2]-n[008,010].hpc", "rack1-n008.hpc"),
        ("head,gpu[1-2]", "head"),
    ],
)
def test_the_first_host_of_slurms_list(nodes, first):
    assert first_host(nodes) == first


SRUN = {
    "SLURM_JOB_ID": "812",
    "SLURM_STEP_ID": "0",
    "SLURM_NTASKS": "8",
    "SLURM_STEP_NUM_TASKS": "8",
    "SLURM_STEP_NUM_NODES": "2",
    "SLURM_STEP_NODELIST": "gpu[3-4]",
    "SLURM_PROCID": "5",
}
TORCHRUN = {"RANK": "2", "WORLD_SIZE": "4", "MASTER_ADDR": "head", "MASTER_PORT": "1"}


def job_under(variables):
    with pytest.MonkeyPatch.context() as patch:
        for name, value in variables.items():
            patch.setenv(name, value)
        return current_job()


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        (SRUN, (5, 8, "gpu3")),
        (SRUN | {"MASTER_ADDR": "gpu3-ib"}, (5, 8, "gpu3-ib")),
        (SRUN | TORCHRUN, (2, 4, "head")),
        (SRUN | TORCHRUN | {"RANK": "0", "WORLD_SIZE": "1"}, None),
        ({"SLURM_JOB_ID": "812", "SLURM_NTASKS": "8", "SLURM_PROCID": "0"}, None),
        (SRUN | {"SLURM_STEP_NUM_TASKS": "1", "SLURM_PROCID": "0"}, None),
        (SRUN | {"RAY_ADDRESS": "auto"}, (5, 8, "gpu3")),
        (SRUN | {"RAY_RAYLET_PID": "77"}, None),
    ],
    ids=[
        "srun",
        "a chosen host",
        "srun torchrun",
        "torchrun with one process",
        "sbatch",
        "one task",
        "a Ray that is not used",
        "a worker of a Ray that srun has started",
    ],
)
def test_the_job_that_a_process_belongs_to(variables, expected):
    job = job_under(variables)
    assert (job and (job.rank, job.size, job.host)) == expected


@pytest.mark.parametrize(("terminal", "is_alone"), [("/dev/pts/1", True), (None, False)])
def test_an_interactive_shell_is_alone_but_not_an_srun_from_it(monkeypatch, terminal, is_alone):
    monkeypatch.setattr("psutil.Process.terminal", lambda _: terminal)
    assert (job_under(SRUN | {"SLURM_PTY_PORT": "4000"}) is None) == is_alone


def test_the_tasks_of_a_step_meet_at_one_port_and_other_steps_elsewhere():
    changes = [{}, {"SLURM_STEP_ID": "1"}, {"SLURM_JOB_ID": "813"}, {"MASTER_PORT": "1234"}]
    urls = [job_under(SRUN | change).url for change in changes]
    assert len(set(urls)) == 4 and urls[-1] == "tcp://gpu3:1234"
    assert job_under(SRUN | {"SLURM_PROCID": "0"}).url == urls[0]
