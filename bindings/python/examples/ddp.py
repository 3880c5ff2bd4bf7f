"""Trains a classifier with DistributedDataParallel: torchrun --nproc-per-node 2 ddp.py [BACKEND] [WEIGHTS.pt]"""

import sys

import rondel.torch  # noqa: F401  (It registers the backend.)
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset


def train(backend: str = "rondel", weights: str | None = None) -> None:
    dist.init_process_group(backend)

    torch.manual_seed(0)
    points = torch.randn(512, 16)
    data = TensorDataset(points, (points @ torch.randn(16, 4)).argmax(1))
    sampler: DistributedSampler[int] = DistributedSampler(data)
    loader = DataLoader(data, batch_size=32, sampler=sampler, num_workers=2)

    layers = nn.Sequential(nn.Linear(16, 32), nn.BatchNorm1d(32), nn.ReLU(), nn.Linear(32, 4))
    model = nn.parallel.DistributedDataParallel(layers)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.3)
    for epoch in range(3):
        sampler.set_epoch(epoch)
        total = torch.zeros(())
        for inputs, labels in loader:
            optimizer.zero_grad()
            loss = nn.functional.cross_entropy(model(inputs), labels)
            loss.backward()
            optimizer.step()
            total += loss.detach() / len(loader)
        dist.all_reduce(total, dist.ReduceOp.AVG)
        if dist.get_rank() == 0:
            print(f"epoch {epoch + 1}: loss {total:.3f}")

    if weights and dist.get_rank() == 0:
        torch.save(layers.state_dict(), weights)
    dist.destroy_process_group()


if __name__ == "__main__":
    train(*sys.argv[1:])
