"""GPUs under torchrun, srun, Ray, Ray Train and Tune."""

import os
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from distrain import TorchTrainer, TrainingOperator
from tests.gpu.parts import ATOL, TWO, needs
from tests.gpu.test_nccl import Split
from tests.parts import PARTS, PlainLoop, assert_same, learned
from tests.runtime.test_recovery import everything, run_twice
from tests.scripts import run_python

ON_GPUS = PARTS | {"use_gpu": True}


def assert_one_workers_weights(path, make_model=PARTS["model_creator"]):
    plain = PlainLoop(make_model=make_model)
    plain.train()
    assert_same(torch.load(path)["models"][0], plain.model.state_dict(), ATOL)


@needs(2)
def test_under_torchrun(tmp_path):
    torchrun = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--standalone"]
    output = run_python(*torchrun, "-m", "tests.gpu.launched", tmp_path, "cuda")
    assert output.count("finished") == 2
    assert_one_workers_weights(tmp_path / "saved.pt")


@pytest.mark.slow  # each task imports torch
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs(2))])
def test_the_tasks_of_srun_form_one_group(tmp_path, device):
    def task(rank):
        variables = {
            "JOB_ID": os.getpid(),
            "STEP_ID": int(device == "cuda"),
            "STEP_NODELIST": "127.0.0.[1-2]",
            "STEP_NUM_TASKS": 2,
            "NTASKS": 2,
            "PROCID": rank,
            "LOCALID": rank,
        }
        variables = {f"SLURM_{name}": str(value) for name, value in variables.items()}
        return run_python("-m", "tests.gpu.launched", tmp_path, device, **variables)

    with ThreadPoolExecutor() as pool:
        assert list(pool.map(task, range(2))) == ["finished\n"] * 2
    assert_one_workers_weights(tmp_path / "saved.pt")


def test_one_process_under_sbatch_stays_single(make_trainer, monkeypatch, device):
    for name, value in {"JOB_ID": 7, "NTASKS": 8, "PROCID": 0, "LOCALID": 0}.items():
        monkeypatch.setenv(f"SLURM_{name}", str(value))
    trainer = make_trainer(use_gpu=device == "cuda")
    assert trainer.apply_all_operators(lambda operator: operator.world_size) == [1]


@needs(2)
def test_workers_on_ray_outlast_a_death(gpu_cluster, tmp_path):
    keywords = PARTS | everything(tmp_path) | TWO | {"launcher": "ray", "deterministic": True}
    with TorchTrainer(**keywords) as trainer, pytest.warns(UserWarning, match="Worker 1 died"):
        (_, expected), (_, state) = run_twice(trainer, tmp_path, ["1 3 forward"])
    assert_same(state, expected)


def on_own_gpus(config):
    import ray.train.torch

    return Split({"devices": (ray.train.torch.get_devices() * 2)[:2]})


class ChecksDevices(TrainingOperator):
    def setup(self, config):
        assert (
            len({p.device for p in self.model.parameters() if p.is_cuda}) == config["num_devices"]
        )


def in_ray_train(storage, gpus, **keywords):
    import ray.train.torch

    return ray.train.torch.TorchTrainer(
        TorchTrainer.as_train_loop(**ON_GPUS | keywords),
        train_loop_config={"epochs": 1, "num_devices": max(gpus, 1)},
        scaling_config=ray.train.ScalingConfig(
            num_workers=2, use_gpu=True, resources_per_worker={"GPU": gpus}
        ),
        run_config=ray.train.RunConfig(storage_path=str(storage)),
    ).fit()


@pytest.mark.parametrize(
    "gpus", [pytest.param(0.5, marks=needs(1)), pytest.param(2, marks=needs(4))]
)
def test_a_worker_of_ray_train_uses_the_gpus_that_it_was_given(gpu_cluster, tmp_path, gpus):
    keywords = {"model_creator": on_own_gpus, "training_operator_cls": ChecksDevices}
    result = in_ray_train(tmp_path, gpus, **keywords)
    assert_one_workers_weights(f"{result.checkpoint.path}/checkpoint.pt", Split)


@needs(1)
def test_gpus_that_ray_train_has_not_given_are_refused(gpu_cluster, tmp_path):
    import ray.train

    with pytest.raises(
        ray.train.TrainingFailedError, match=r"num_gpus_per_worker is 2, but .* 0\.5"
    ):
        in_ray_train(tmp_path, 0.5, num_gpus_per_worker=2)


@pytest.mark.parametrize(
    ("gpus", "backend"),
    [pytest.param(1, "nccl", marks=needs(4)), pytest.param(0.25, "gloo", marks=needs(1))],
)
def test_pbt_passes_weights_on_and_its_winner_replays(
    gpu_cluster, tmp_path, make_trainer, gpus, backend
):
    from ray import tune

    from distrain.tuning import PBT, Schedule

    def step(trainer, info):
        def look(operator):
            return operator.device.type, torch.distributed.get_backend()

        assert trainer.apply_all_operators(look) == [("cuda", backend)] * 2
        return trainer.train() | trainer.validate()

    keywords = TWO | {"num_gpus_per_worker": gpus, "deterministic": True}
    space = {"lr": tune.loguniform(1e-3, 0.3), "dropout": tune.uniform(0, 0.5)}
    analysis = tune.run(
        TorchTrainer.as_trainable(override_tune_step=step, **PARTS | keywords),
        config={"lr": tune.grid_search([1e-3, 0.1]), "dropout": 0.1},
        scheduler=PBT(space, seed=0),
        metric="val_loss",
        mode="min",
        stop={"training_iteration": 3},
        reuse_actors=True,
        checkpoint_at_end=True,
        storage_path=str(tmp_path),
        verbose=0,
    )
    saved = analysis.trials[0].checkpoint
    schedule = Schedule.of(saved)
    assert len(schedule.stages) > 1 and schedule.stages[0].config["lr"] == 0.1
    config = schedule.first_config(PARTS["config"])
    trainer = make_trainer(**keywords, config=config, seed=schedule.seed)
    schedule.replay(trainer)
    state = torch.load(os.path.join(saved.path, "checkpoint.pt"))
    assert_same(learned(trainer.state_dict()), learned(state))
