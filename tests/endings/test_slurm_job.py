"""The manual's SLURM job, with stand-ins for srun and scontrol."""

import os
import re
import subprocess
import sys

import pytest
import torch

from tests.scripts import ROOT

# Two tasks. As under --kill-on-bad-exit, the first one that fails has the other killed.
SRUN = """
import os, subprocess, sys

assert sys.argv[1:3] == ["--kill-on-bad-exit", "python"]
step = os.environ | {"SLURM_STEP_NUM_TASKS": "2", "SLURM_STEP_ID": str(os.getpid())}
tasks = [
    subprocess.Popen([sys.executable, *sys.argv[3:]], env=step | {"SLURM_PROCID": rank})
    for rank in "01"
]
first, status = os.wait()
(other,) = (task for task in tasks if task.pid != first)
if status:
    other.kill()
sys.exit(max(os.waitstatus_to_exitcode(status), other.wait()))
"""
SCONTROL = "import sys; print('scontrol', *sys.argv[1:])"
TRAIN = """
import os, signal

from distrain import TorchTrainer
from tests.parts import PARTS


def warn_of_time_limit(trainer, result):
    if result["global_step"] == 2:
        os.kill(os.getpid(), signal.SIGUSR1)


with TorchTrainer(**PARTS) as trainer:
    trainer.fit(max_steps=6, validate_every=2, run_dir="run", callbacks=[warn_of_time_limit])
"""


@pytest.mark.slow
def test_the_job_requeues_itself_until_training_is_done(tmp_path):
    job = re.search(r"#!/bin/bash\n#SBATCH[^`]*", (ROOT / "docs/clusters.md").read_text())[0]
    for name, source in {"srun": SRUN, "scontrol": SCONTROL, "train.py": TRAIN}.items():
        (tmp_path / name).write_text(f"#!{sys.executable}\n{source}")
        (tmp_path / name).chmod(0o755)
    environment = os.environ | {
        "PATH": f"{tmp_path}:{os.environ['PATH']}",
        "PYTHONPATH": str(ROOT),
        "SLURM_JOB_ID": "7",
    }

    def submit():
        done = subprocess.run(
            ["bash", "-c", job], cwd=tmp_path, env=environment, stdout=subprocess.PIPE, timeout=280
        )
        step = torch.load(tmp_path / "run/last.pt")["position"]["global_step"]
        return done.returncode, b"scontrol requeue 7\n" in done.stdout, step

    assert submit() == (138, True, 2)
    assert submit() == (0, False, 6)
