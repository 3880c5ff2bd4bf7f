"""A whole step of DistributedDataParallel and of FSDP2, on two ranks of one thread each. Argument: the backend."""

import itertools
import json
import os
import statistics
import sys
import tempfile
import time

import rondel.torch  # noqa: F401
import torch
import torch.distributed as dist
import torch.multiprocessing as mp
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

# The widths of the layers, and the number of steps.
MODELS = {"small": ([64, 128, 10], 300), "large": ([2048] * 5, 8)}
BATCH = 32
WARM_UP = 3


def sharded(model: nn.Sequential) -> nn.Module:
    mesh = init_device_mesh("cpu", (2,))
    for module in (*model[::2], model):
        fully_shard(module, mesh=mesh)
    return model


def measure(rank: int, backend: str, store: str) -> None:
    torch.set_num_threads(1)
    dist.init_process_group(backend, init_method=f"file://{store}", rank=rank, world_size=2)
    wrappers = {"DDP": nn.parallel.DistributedDataParallel, "FSDP2": sharded}
    for (kind, wrap), (name, (widths, steps)) in itertools.product(wrappers.items(), MODELS.items()):
        layers = [layer for pair in itertools.pairwise(widths) for layer in (nn.Linear(*pair), nn.ReLU())]
        model = wrap(nn.Sequential(*layers[:-1]))
        optimizer, inputs, times = torch.optim.SGD(model.parameters(), lr=0.01), torch.randn(BATCH, widths[0]), []
        for _ in range(WARM_UP + steps):
            start = time.perf_counter()
            optimizer.zero_grad()
            model(inputs).square().mean().backward()
            optimizer.step()
            times.append(time.perf_counter() - start)
        if rank == 0:
            median = statistics.median(times[WARM_UP:]) * 1e6
            print(json.dumps({"model": f"{kind}, {name}", "median_us": median}), flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    with tempfile.TemporaryDirectory() as folder:
        mp.start_processes(measure, (sys.argv[1], f"{folder}/store"), nprocs=2, start_method="fork")
