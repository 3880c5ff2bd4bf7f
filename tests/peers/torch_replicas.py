"""The step of `tf_replicas.py`, under DistributedDataParallel on Gloo. Arguments: the model, and the number of processes."""

import json
import os
import statistics
import sys
import tempfile
import time

import torch
import torch.distributed as dist
import torch.multiprocessing as mp
from tf_replicas import batch
from torch import nn


def build(name: str) -> nn.Module:
    if name == "dense":
        layers = [nn.Linear(784, 1024), nn.Linear(1024, 512), nn.Linear(512, 256)]
        head = [nn.Linear(256, 10)]
    else:
        layers = [nn.Conv2d(3, 32, 3, 1, 1), nn.Conv2d(32, 64, 3, 2, 1), nn.Conv2d(64, 128, 3, 2, 1)]
        head = [nn.Flatten(), nn.Linear(8 * 8 * 128, 10)]
    body = [part for layer in layers for part in (layer, nn.ReLU(inplace=True))]
    return nn.Sequential(*body, *head).to(memory_format=torch.channels_last)


def measure(rank: int, name: str, count: int, store: str) -> None:
    torch.set_num_threads(1)
    dist.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=count)
    model = nn.parallel.DistributedDataParallel(build(name), gradient_as_bucket_view=True) if count > 1 else build(name)
    optimizer = torch.optim.SGD(model.parameters(), 0.001, momentum=0.9)
    x, y = (torch.from_numpy(array).chunk(count)[rank] for array in batch(name))
    x = x.movedim(-1, 1)
    times = []
    for _ in range(70):
        start = time.perf_counter()
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(x), y).backward()
        optimizer.step()
        times.append(time.perf_counter() - start)
    if rank == 0:
        print(json.dumps({"median_us": statistics.median(times[10:]) * 1e6}), flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    processes = int(sys.argv[2])
    with tempfile.TemporaryDirectory() as folder:
        mp.spawn(measure, (sys.argv[1], processes, f"{folder}/store"), nprocs=processes)
