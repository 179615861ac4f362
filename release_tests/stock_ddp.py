"""The benchmark's baseline: torch's DDP as its tutorial has it, for torchrun to start."""

import json
import sys
import time

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler

from creators import fashion_mnist


def main(data_dir: str, batch_size: int, num_epochs: int) -> None:
    dist.init_process_group("gloo")
    torch.manual_seed(0)
    images = fashion_mnist.load(data_dir, "train")
    sampler: DistributedSampler[int] = DistributedSampler(images)
    loader = DataLoader(images, batch_size, sampler=sampler)
    model = DistributedDataParallel(fashion_mnist.model_creator({}))
    optimizer = torch.optim.Adam(model.parameters())
    criterion = torch.nn.CrossEntropyLoss()

    seconds = []
    for epoch in range(num_epochs):
        sampler.set_epoch(epoch)
        total = torch.zeros(())
        start = time.perf_counter()
        for inputs, target in loader:
            optimizer.zero_grad()
            loss = criterion(model(inputs), target)
            loss.backward()
            optimizer.step()
            total += loss.detach() * len(target)
        dist.all_reduce(total)
        seconds.append(time.perf_counter() - start)
    if dist.get_rank() == 0:
        print(json.dumps({"seconds": seconds, "loss": total.item() / len(images)}))
    dist.destroy_process_group()


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]), int(sys.argv[3]))
