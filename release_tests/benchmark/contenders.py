"""Each trainer as its own tutorial uses it. A contender imports only what it needs."""

import json
import os
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch.utils.data import DataLoader, DistributedSampler

from release_tests.benchmark.workloads import Job


def plain(job: Job) -> None:
    loader = DataLoader(job.dataset(), job.batch_size, shuffle=True)
    _loop(job, job.model().to(job.device), loader, torch.device(job.device))


def stock_ddp(job: Job) -> None:
    is_gpu = job.device == "cuda"
    device = torch.device(f"cuda:{os.environ['LOCAL_RANK']}" if is_gpu else "cpu")
    if not torch.distributed.is_initialized():
        if is_gpu:
            torch.cuda.set_device(device)
        torch.distributed.init_process_group("nccl" if is_gpu else "gloo")
    dataset = job.dataset()
    loader = DataLoader(dataset, job.batch_size, sampler=DistributedSampler(dataset))
    _loop(job, torch.nn.parallel.DistributedDataParallel(job.model().to(device)), loader, device)


def ray_train(jobs: list[Job]) -> None:
    import ray.train.torch
    from ray.train import RunConfig, ScalingConfig

    def on_worker() -> None:
        for job in jobs:
            loader = DataLoader(job.dataset(), job.batch_size, shuffle=True)
            loader = ray.train.torch.prepare_data_loader(loader)
            _loop(
                job,
                ray.train.torch.prepare_model(job.model()),
                loader,
                ray.train.torch.get_device(),
            )

    ray.init("local", include_dashboard=False)
    scaling = ScalingConfig(num_workers=jobs[0].num_workers, use_gpu=jobs[0].device == "cuda")
    storage = RunConfig(storage_path=os.path.join(jobs[0].folder, "storage"))
    ray.train.torch.TorchTrainer(on_worker, scaling_config=scaling, run_config=storage).fit()


def lightning(job: Job) -> None:
    from lightning import LightningModule, Trainer

    class Module(LightningModule):
        def __init__(self) -> None:
            super().__init__()
            self.model, self.criterion = job.model(), job.criterion()

        def training_step(self, batch: Any) -> Any:
            return self.criterion(self.model(batch[0]), batch[1])

        def configure_optimizers(self) -> Any:
            return torch.optim.Adam(self.parameters())

    Trainer(
        accelerator=job.device,
        devices=job.num_workers,
        strategy="ddp",
        max_epochs=job.epochs,
        barebones=True,  # its quickest: no logs, checkpoints or bar
    ).fit(Module(), DataLoader(job.dataset(), job.batch_size, shuffle=True))


def accelerate(job: Job) -> None:
    from accelerate import Accelerator

    accelerator, model, criterion = (
        Accelerator(cpu=job.device == "cpu"),
        job.model(),
        job.criterion(),
    )
    loader = DataLoader(job.dataset(), job.batch_size, shuffle=True)
    model, optimizer, loader = accelerator.prepare(
        model, torch.optim.Adam(model.parameters()), loader
    )
    for _ in range(job.epochs):
        for inputs, target in loader:
            optimizer.zero_grad()
            accelerator.backward(criterion(model(inputs), target))
            optimizer.step()


def distrain(job: Job, **keywords: Any) -> None:
    from distrain import TorchTrainer

    with TorchTrainer(
        model_creator=lambda config: job.model(),
        data_creator=lambda config: DataLoader(job.dataset(), job.batch_size, shuffle=True),
        optimizer_creator=torch.optim.Adam,
        loss_creator=lambda config: job.criterion(),
        num_workers=job.num_workers,
        use_gpu=job.device == "cuda",
        **keywords,
    ) as trainer:
        for _ in range(job.epochs):
            trainer.train()
        if os.environ.get("BENCHMARK_PROFILE"):
            print(job.name, json.dumps(trainer.train(profile=True)["profile"]))


def no_sync(job: Job) -> None:
    distrain(job, wrap_ddp=False)


def _loop(job: Job, model: torch.nn.Module, loader: Any, device: torch.device) -> None:
    optimizer, criterion = torch.optim.Adam(model.parameters()), job.criterion()
    for epoch in range(job.epochs):
        if hasattr(loader.sampler, "set_epoch"):
            loader.sampler.set_epoch(epoch)
        for inputs, target in loader:
            optimizer.zero_grad()
            criterion(model(inputs.to(device)), target.to(device)).backward()
            optimizer.step()


def main(contender: str, described: str) -> None:
    root_pid = os.getppid() if "TORCHELASTIC_RUN_ID" in os.environ else os.getpid()
    jobs = [Job(**fields, root_pid=root_pid) for fields in json.loads(described)]
    if contender == "ray_train":
        ray_train(jobs)
        return
    run: Callable[[Job], None] = globals()[contender]
    for job in jobs:
        run(job)
    if torch.distributed.is_initialized():
        torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
