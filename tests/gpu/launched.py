"""The script that each process runs in the tests of torchrun and srun."""

import os
import sys
from pathlib import Path

import pytest
import torch

import gpu_emulator
from distrain import RunError, TorchTrainer, WorkerError
from tests.gpu.test_nccl import Aborts
from tests.gpu.test_recovery import LosesGpu
from tests.gpu.test_training import nccl_algorithms
from tests.parts import PARTS, PlainLoop, assert_trained_like
from tests.runtime.test_failures import Faulty, divide_by_zero

folder, use_gpu = Path(sys.argv[1]), sys.argv[2] == "cuda"
rank = int(os.environ.get("RANK") or os.environ["SLURM_PROCID"])
parts, plain = PARTS | {"use_gpu": use_gpu, "deterministic": True}, PlainLoop()
plain.train()
mode = os.environ.get("TORCH_NCCL_ASYNC_ERROR_HANDLING")

with TorchTrainer(**parts, training_operator_cls=Faulty) as trainer:
    with pytest.raises(WorkerError, match="Worker 1 raised ZeroDivisionError"):
        trainer.train(info={"fault": divide_by_zero, "when": "before"})
    trainer.train()
    assert_trained_like(trainer, plain.model, atol=1e-4)
    assert trainer.validate()["num_samples"] == 101
    devices = trainer.apply_all_operators(lambda operator: str(operator.device))
    assert devices == (["cuda:0", "cuda:1"] if use_gpu else ["cpu", "cpu"])
    assert nccl_algorithms() == (b"^NVLS" if use_gpu else None)
    trainer.save(folder / "saved.pt")
assert os.environ.get("TORCH_NCCL_ASYNC_ERROR_HANDLING") == mode

if gpu_emulator.is_active() and use_gpu:
    # In the launcher's mode, NCCL's watchdog would end the process here.
    os.environ["TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC"] = "10"
    parts["config"] |= {"folder": folder, "step": 3, "code": gpu_emulator.ECC_ERROR}
    with TorchTrainer(**parts, training_operator_cls=Aborts) as trainer:
        (folder / str(rank)).touch() if rank else None
        with pytest.raises(WorkerError):
            trainer.train()
        trainer.train()
        assert_trained_like(trainer, plain.model, atol=1e-4)

    trainer = TorchTrainer(**parts, training_operator_cls=LosesGpu)
    (folder / f"{rank} 3 forward").touch() if rank else None
    with pytest.raises(WorkerError, match=r"Worker 1 has lost its GPU.*ECC"):
        trainer.train()
    with pytest.raises(RunError, match="Start the job again"):
        trainer.train()
    print("finished", flush=True)
    os._exit(0)  # torch cannot shut down on a GPU that has failed
torch.distributed.barrier()
print("finished")
