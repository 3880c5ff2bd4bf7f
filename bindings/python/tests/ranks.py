"""Runs a function in each of several processes. They are forked, which spares each the import of torch."""

import multiprocessing
import os
import pickle
import tempfile
import time
import traceback
from datetime import timedelta

import rondel.torch  # noqa: F401
import torch
import torch._dynamo  # DistributedDataParallel and others import it at their first use, in every rank.
import torch.distributed as dist

os.environ["GLOO_SOCKET_IFNAME"] = "lo"
torch.set_num_threads(1)

# It ends a test that would otherwise hang.
PATIENCE = 60


def _serve(pipe, body, backend, init_method, rank, size):
    try:
        dist.init_process_group(backend, init_method, timedelta(seconds=PATIENCE / 2), size, rank)
        outcome = body(rank, size), None
        if backend == "rondel":
            dist.destroy_process_group()
    except BaseException:  # noqa: BLE001  (The parent reports it.)
        outcome = None, traceback.format_exc()
    pipe.send_bytes(pickle.dumps(outcome))
    if backend == "gloo":
        # Tearing Gloo down is not under test, and may abort the process. So its ranks wait to be killed.
        time.sleep(PATIENCE)


def run(body, size=2, backend="rondel", init_method=None):
    """What `body(rank, size)` returned in each rank, or None for a rank that died."""
    context, processes, pipes = multiprocessing.get_context("fork"), [], []
    with tempfile.TemporaryDirectory() as folder:
        try:
            for rank in range(size):
                ours, theirs = context.Pipe(duplex=False)
                arguments = theirs, body, backend, init_method or f"file://{folder}/store", rank, size
                processes.append(context.Process(target=_serve, args=arguments))
                processes[-1].start()
                theirs.close()
                pipes.append(ours)
            outcomes = [_outcome(pipe) for pipe in pipes]
        finally:
            for process in processes:
                process.kill()
                process.join()
    failures = [f"rank {rank}: {failure}" for rank, (_, failure) in enumerate(outcomes) if failure]
    assert not failures, "\n".join(failures)
    return [value for value, _ in outcomes]


def _outcome(pipe):
    try:
        return pickle.loads(pipe.recv_bytes()) if pipe.poll(PATIENCE) else (None, "it hangs")
    except EOFError:
        return None, None
