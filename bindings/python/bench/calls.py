"""Each call of torch.distributed on two ranks of one thread each. Argument: the backend."""

import json
import os
import sys
import tempfile
import time
from collections.abc import Callable

import rondel.torch  # noqa: F401
import torch
import torch.distributed as dist
import torch.multiprocessing as mp

# The size of a call's largest tensor in bytes, and the number of calls.
SIZES = {"1 KiB": (1 << 10, 301), "16 MiB": (16 << 20, 15)}


def calls_on(size: int, rank: int) -> dict[str, Callable[[], object]]:
    whole, other, half = (torch.zeros(count) for count in (size // 4, size // 4, size // 8))
    halves = list(other.chunk(2))
    return {
        "broadcast": lambda: dist.broadcast(whole, 0),
        "reduce": lambda: dist.reduce(whole, 0),
        "all_gather_single": lambda: dist.all_gather_single(whole, half),
        "reduce_scatter_single": lambda: dist.reduce_scatter_single(half, whole),
        "all_to_all_single": lambda: dist.all_to_all_single(other, whole),
        "gather": lambda: dist.gather(half, halves if rank == 0 else None),
        "scatter": lambda: dist.scatter(half, halves if rank == 0 else None, 0),
        "send": lambda: dist.send(whole, 1) if rank == 0 else dist.recv(whole, 0),
    }


def measure(rank: int, backend: str, store: str) -> None:
    torch.set_num_threads(1)
    dist.init_process_group(backend, init_method=f"file://{store}", rank=rank, world_size=2)
    for label, (size, count) in SIZES.items():
        for name, call in calls_on(size, rank).items():
            times = torch.empty(count, dtype=torch.float64)
            for index in range(count):
                dist.barrier()
                start = time.perf_counter()
                call()
                times[index] = time.perf_counter() - start
            dist.all_reduce(times, dist.ReduceOp.MAX)
            if rank == 0:
                print(json.dumps({"call": f"{name} of {label}", "median_us": times.median().item() * 1e6}), flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    with tempfile.TemporaryDirectory() as folder:
        mp.start_processes(measure, (sys.argv[1], f"{folder}/store"), nprocs=2, start_method="fork")
