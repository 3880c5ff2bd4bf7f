"""What an eager op, a step on the digits and a large copy cost in PyTorch on a GPU.

For each line on standard input it measures once, and prints one line of JSON: microseconds by workload.
"""

import itertools
import json
import statistics
import sys
import time
from collections.abc import Callable

import torch

BATCHES, BATCH = 23, 64


def median_us(run: Callable[[], object], count: int) -> float:
    """The median time of a call, over seven loops that each end when the GPU has finished."""
    times = []
    for _ in range(8):
        start = time.perf_counter()
        for _ in range(count):
            run()
        torch.cuda.synchronize()
        times.append((time.perf_counter() - start) / count)
    return statistics.median(times[1:]) * 1e6


def digits(reads_loss: bool) -> Callable[[], None]:
    """One model on the whole minibatch: the update that `train-digits` makes with two replicas and an all-reduce."""
    model = torch.nn.Sequential(torch.nn.Linear(64, 128), torch.nn.ReLU(), torch.nn.Linear(128, 10)).cuda()
    optimiser = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9, fused=True)
    images = torch.randn(BATCHES, BATCH, 64, device="cuda")
    labels = torch.randint(10, (BATCHES, BATCH), device="cuda")
    batches = itertools.cycle(zip(images, labels, strict=True))

    def step() -> None:
        x, y = next(batches)
        optimiser.zero_grad()
        loss = torch.nn.functional.cross_entropy(model(x), y)
        torch.autograd.backward(loss)
        optimiser.step()
        if reads_loss:
            loss.item()

    return step


def main() -> None:
    small, source = torch.rand(16, device="cuda"), torch.rand(64 << 20, device="cuda")
    target = torch.empty_like(source)
    workloads: dict[str, tuple[Callable[[], object], int]] = {
        "eager": (lambda: small + small, 10_000),
        "step": (digits(reads_loss=False), 200),
        "step-and-loss": (digits(reads_loss=True), 200),
        "copy": (lambda: target.copy_(source), 20),
    }
    for _ in sys.stdin:
        print(json.dumps({name: median_us(*workload) for name, workload in workloads.items()}), flush=True)


if __name__ == "__main__":
    main()
