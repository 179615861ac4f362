import os
import re
import shutil
import signal
from pathlib import Path

import pytest
import ray
import ray.train.torch
import torch
from ray.train import FailureConfig, RunConfig, ScalingConfig

from distrain import ArgumentError, ResourceError, TorchTrainer, TrainingOperator
from integration import launchers
from release_tests import cut_link
from tests.parts import PARTS, PlainLoop, assert_same
from tests.scripts import run_python

TORCHRUN = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--standalone"]


@pytest.mark.slow  # torchrun and each rank import torch
def test_under_torchrun_files_are_written_once_and_an_exception_is_survived(tmp_path):
    output = run_python(*TORCHRUN, "-m", "tests.runtime.under_torchrun", tmp_path)
    assert re.findall(r"epoch (\d)/", output) == ["1", "2"] * 2
    assert sorted(os.listdir(tmp_path / "host-0")) == ["alone.pt", "run", "saved.pt"]
    assert not os.listdir(tmp_path / "host-1")
    assert len((tmp_path / "host-0/run/metrics.jsonl").read_text().splitlines()) == 2


@pytest.mark.slow
def test_the_example_ends_at_the_same_weights_under_torchrun_and_in_one_process(tmp_path):
    run_python(*TORCHRUN, "-m", "integration.launchers", "torchrun", "--out", tmp_path / "two.pt")
    launchers.by_itself(3, tmp_path / "one.pt", use_gpu=False)
    one, two = (torch.load(tmp_path / name)["models"] for name in ("one.pt", "two.pt"))
    assert_same(two, one, atol=1e-5)


class DiesOnce(TrainingOperator):
    def train_batch(self, batch, batch_info):
        mark = Path(self.config["mark"])
        if (self.world_rank, self.global_step) == (1, 12) and not mark.exists():
            mark.touch()
            os.kill(os.getpid(), signal.SIGKILL)
        return super().train_batch(batch, batch_info)


@pytest.mark.slow
def test_ray_train_recovers_from_our_checkpoint(cluster, tmp_path, make_trainer):
    result = ray.train.torch.TorchTrainer(
        TorchTrainer.as_train_loop(**PARTS, training_operator_cls=DiesOnce),
        train_loop_config={"epochs": 2, "lr": 0.05, "mark": str(tmp_path / "died")},
        scaling_config=ScalingConfig(num_workers=2),
        run_config=RunConfig(storage_path=str(tmp_path), failure_config=FailureConfig(1)),
    ).fit()
    plain = PlainLoop({"lr": 0.05})
    plain.train(), plain.train()
    trainer = make_trainer()
    trainer.load(Path(result.checkpoint.path, "checkpoint.pt"))
    assert_same(trainer.get_model().state_dict(), plain.model.state_dict(), atol=1e-5)
    assert (tmp_path / "died").exists()
    assert (result.metrics["epoch"], result.metrics["val_num_samples"]) == (2, 101)


def test_a_scaling_config_sets_a_trials_bundles(cluster):
    resources = {"CPU": 2, "GPU": 0.5, "fast_disk": 1}
    scaling = ScalingConfig(
        num_workers=3, use_gpu=True, resources_per_worker=resources, placement_strategy="SPREAD"
    )
    keywords = PARTS | {"use_gpu": "auto", "scaling_config": scaling}
    request = TorchTrainer.as_trainable(**keywords, timeout_s=9).default_resource_request({})
    assert (request.bundles, request.strategy) == ([resources] * 3, "SPREAD")
    with pytest.raises(ResourceError, match="1 fast_disk"):
        TorchTrainer(**keywords)
    with pytest.raises(ArgumentError, match="takes the place of num_workers"):
        TorchTrainer(**keywords, num_workers=2)


@pytest.mark.slow
def test_when_the_link_to_rank_0_is_cut_every_rank_raises():
    if os.geteuid() or not shutil.which("ip"):
        pytest.skip("needs root and iproute2")
    assert len(cut_link.under_torchrun(victim=0)) == 2
