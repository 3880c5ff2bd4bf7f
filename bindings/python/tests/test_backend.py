"""What the backend promises beyond Gloo's results: errors, signals, copies and ways to start."""

import os
import signal
import socket
import subprocess
import sys
import threading
import time
from datetime import timedelta

import pytest
import ranks
import rondel
import torch
import torch.distributed as dist
from torch.distributed.algorithms.ddp_comm_hooks import powerSGD_hook
from torch.nn.parallel import DistributedDataParallel


def store():
    """Lets ranks wait for each other outside the group under test."""
    return dist.distributed_c10d._get_default_store()


def meet(name, size=2):
    store().set(f"{name} {dist.get_rank()}", "")
    store().wait([f"{name} {rank}" for rank in range(size)])


@pytest.mark.parametrize("transport", ["shm", "tcp"])
@pytest.mark.parametrize("method", ["tcp", "env"])
def test_it_joins_through_any_store(method, transport, monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    for name, value in {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port), "RONDEL_TRANSPORT": transport}.items():
        monkeypatch.setenv(name, value)

    def body(rank, size):
        # The second group has the same store and the same name as the first.
        shared = store().underlying_store
        dist.destroy_process_group()
        dist.init_process_group("rondel", store=shared, rank=rank, world_size=size)
        dist.all_reduce(total := torch.tensor(rank + 1))
        meet("done")
        return total.item(), dist.get_backend()

    assert ranks.run(body, init_method={"tcp": f"tcp://127.0.0.1:{port}", "env": "env://"}[method]) == [(3, "rondel")] * 2


def test_contiguous_tensors_go_through_no_copy():
    def body(rank, size):
        part, whole, other = torch.ones(5), torch.ones(10), torch.ones(10)
        with torch.profiler.profile() as profile:
            dist.all_reduce(part)
            dist.broadcast(part, 0)
            dist.all_gather_single(whole, part)
            dist.all_to_all_single(other, whole)
            dist.reduce_scatter_single(part, other)
            (dist.send if rank else dist.recv)(part, 1 - rank)
        assert not [event.name for event in profile.events() if event.name.startswith("aten::")]
        return part.tolist()

    assert ranks.run(body) == [[4] * 5] * 2


def test_an_input_may_lie_inside_the_output_and_parts_may_differ_in_size():
    def body(rank, size):
        whole = torch.full((4,), rank + 1.0)
        dist.all_gather_single(whole, whole[2 * rank : 2 * rank + 2])
        dist.reduce_scatter_single(whole[2 * rank : 2 * rank + 2], whole)
        dist.all_gather(parts := [torch.empty(1), torch.empty(2)], torch.full((rank + 1,), rank + 1.0))
        dist.reduce_scatter(mine := torch.empty(rank + 1), parts)
        return whole.tolist(), [part.tolist() for part in parts], mine.tolist()

    assert ranks.run(body) == [([2, 2, 2, 2], [[1], [2, 2]], [2]), ([1, 1, 4, 4], [[1], [2, 2]], [4, 4])]


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda rank: dist.all_reduce(torch.ones(4 + rank)), r"calls differ.*f32\[4\].*f32\[5\]"),
        (lambda rank: dist.all_reduce(torch.ones(4 + rank), async_op=True).wait(), "calls differ"),
        (lambda rank: dist.all_to_all_single(torch.ones(2), torch.ones(3), [1, 1], [1, 2]), "sends 2 elements to rank 1"),
        (lambda rank: ((dist.send if rank else dist.recv)(torch.ones(4 + rank), 1 - rank), dist.barrier()), "sent 20 bytes"),
    ],
)
def test_calls_that_differ_fail_on_every_rank(call, words):
    def body(rank, size):
        with pytest.raises(rondel.Error, match=words) as caught:
            call(rank)
        meet("failed")
        return caught.value.code

    assert ranks.run(body) == ["InvalidArgument"] * 2


def test_a_wrong_or_unsupported_call_says_so_and_the_group_goes_on():
    def body(rank, size):
        one = torch.ones(1)
        for call, words in [
            (lambda: dist.all_reduce(one.to_sparse(), dist.ReduceOp.MAX), "does not support ReduceOp.MAX on sparse tensors"),
            (lambda: dist.all_reduce(one, dist.ReduceOp.BXOR), "does not support ReduceOp.BXOR on torch.float32"),
            (lambda: dist.all_reduce(one, dist._make_nccl_premul_sum(2.0)), "does not support ReduceOp.PREMUL_SUM"),
            (lambda: dist.all_gather([one], one), "a tensor for each of 2 ranks, not 1"),
            (lambda: dist.all_gather_single(torch.ones(3), one), "3 elements is not 2 parts of 1"),
            (lambda: dist.all_gather_single(torch.ones(2).int(), one), "one type"),
            (lambda: dist.all_to_all_single(torch.ones(3), torch.ones(3)), "3 rows do not split"),
        ]:
            with pytest.raises(rondel.Error, match=words):
                call()
        dist.all_reduce(one)
        return one.item()

    assert ranks.run(body) == [2, 2]


WAITS = {
    "blocking": lambda group: dist.all_reduce(torch.ones(1), group=group),
    "asynchronous": lambda group: dist.all_reduce(torch.ones(1), group=group, async_op=True).wait(),
    "queued": lambda group: (dist.barrier(group, async_op=True), dist.barrier(group)),
    "recv": lambda group: dist.recv(torch.ones(1), 1, group),
}


@pytest.mark.parametrize("wait", WAITS)
def test_a_timeout_names_the_absent_rank(wait):
    def body(rank, size):
        group = dist.new_group()
        group.set_timeout(timedelta(milliseconds=100))
        if rank == 0:
            with pytest.raises(rondel.Error, match="DeadlineExceeded.*after 100ms waiting for rank 1"):
                WAITS[wait](group)
        meet("failed")
        return True

    assert all(ranks.run(body))


def test_the_timeout_of_a_group_and_of_a_barrier_count():
    def body(rank, size):
        group = dist.new_group(timeout=timedelta(seconds=3))
        if rank == 0:
            with pytest.raises(rondel.Error, match="after 50ms"):
                dist.barrier(timeout=timedelta(milliseconds=50))
            with pytest.raises(rondel.Error, match="after 3s"):
                dist.barrier(group)
        meet("failed")
        return True

    assert all(ranks.run(body))


@pytest.mark.parametrize("wait", WAITS)
def test_ctrl_c_from_another_thread_ends_a_wait(wait):
    """That thread needs the GIL, which the wait must have released."""

    def body(rank, size):
        if rank == 0:
            with pytest.raises(KeyboardInterrupt):
                threading.Timer(0.1, os.kill, (os.getpid(), signal.SIGINT)).start()
                WAITS[wait](None)
            dist.group.WORLD.abort()
        meet("interrupted")
        with pytest.raises(rondel.Error, match="rank 0 aborted the group"):
            dist.recv(torch.ones(1), 1 - rank, tag=1)
        meet("told")
        return True

    assert all(ranks.run(body))


def test_a_signal_handler_may_destroy_the_group_during_a_call():
    def body(rank, size):
        group = dist.new_group()
        if rank == 0:
            signal.signal(signal.SIGALRM, lambda *_: dist.destroy_process_group(group))
            signal.setitimer(signal.ITIMER_REAL, 0.2)
            with pytest.raises(rondel.Error, match="destroyed"):
                dist.barrier(group)
        dist.barrier()
        return True

    assert all(ranks.run(body))


def test_a_backward_pass_names_a_rank_that_died():
    def body(rank, size):
        model = DistributedDataParallel(torch.nn.Linear(3, 1))
        loss = model(torch.ones(3)).sum()
        meet("ready")
        if rank == 1:
            os.kill(os.getpid(), signal.SIGKILL)
            time.sleep(ranks.PATIENCE)
        with pytest.raises(RuntimeError, match="rank 1 is gone"):
            loss.backward()
        return True

    assert ranks.run(body) == [True, None]


def test_a_hook_may_wait_for_calls_of_its_own():
    def body(rank, size):
        torch.manual_seed(rank)
        model = DistributedDataParallel(torch.nn.Linear(30, 30))
        model.register_comm_hook(powerSGD_hook.PowerSGDState(None, start_powerSGD_iter=2), powerSGD_hook.powerSGD_hook)
        for _ in range(4):
            model(torch.randn(30)).square().sum().backward()
        return model.module.weight.grad

    ours = ranks.run(body)
    torch.testing.assert_close(ours[0], ours[1], rtol=0, atol=0)
    torch.testing.assert_close(ours, ranks.run(body, backend="gloo"))


def test_hooks_of_many_buckets_keep_one_order_however_the_ranks_are_timed():
    def body(rank, size):
        torch.manual_seed(rank)
        layers = [torch.nn.Linear(30, 30, bias=False) for _ in range(6)]
        # Only rank 0's first calls have ended by the time that its next bucket starts.
        for layer in layers[1:] if rank == 0 else []:
            layer.register_full_backward_hook(lambda *_: time.sleep(0.01))
        model = DistributedDataParallel(torch.nn.Sequential(*layers), bucket_cap_mb=0)
        model.register_comm_hook(powerSGD_hook.PowerSGDState(None, start_powerSGD_iter=2), powerSGD_hook.powerSGD_hook)
        for _ in range(5):
            model.zero_grad()
            model(torch.randn(30)).square().sum().backward()
        return [layer.weight.grad for layer in layers]

    torch.testing.assert_close(*ranks.run(body), rtol=0, atol=0)


def test_a_call_from_a_callback_comes_after_those_that_were_made_before():
    def body(rank, size):
        first, second, third = (torch.tensor(scale * (rank + 1.0)) for scale in (1, 10, 100))
        if rank == 1:
            store().wait(["attached"])
        future = dist.all_reduce(first, async_op=True).get_future()
        work = dist.all_reduce(second, async_op=True)
        if rank == 1:
            future.wait()
        chained = future.then(lambda _: (dist.all_reduce(third), work.wait()))
        store().set("attached", "")
        chained.wait()
        return [first.item(), second.item(), third.item()]

    assert ranks.run(body) == [[3, 30, 300]] * 2


def test_memory_that_no_storage_vouches_for_is_refused():
    class Wrapper(torch.Tensor):
        @classmethod
        def __torch_dispatch__(cls, function, types, args=(), kwargs=None):
            raise NotImplementedError

    def body(rank, size):
        freed = torch.ones(1 << 20)[8:]
        freed.untyped_storage().resize_(32)
        backend = dist.group.WORLD._get_backend(torch.device("cpu"))
        for tensor in (torch.Tensor._make_wrapper_subclass(Wrapper, (4,), (1,), storage_offset=2), freed):
            with pytest.raises(ValueError, match="no contiguous memory"):
                backend.allreduce([tensor]).wait()
        return True

    assert all(ranks.run(body))


def test_sparse_tensors_of_any_density_are_summed():
    def body(rank, size):
        dense = torch.arange(12.0).view(4, 3) * (torch.arange(4) < 2 * rank).view(4, 1)
        hybrid, plain = dense.to_sparse(1), dense.to_sparse()
        dist.all_reduce(hybrid)
        (summed,) = dist.all_reduce(plain, async_op=True).get_future().wait()
        with pytest.raises(rondel.Error, match="shapes differ"):
            dist.all_reduce(torch.ones(2 + rank).to_sparse())
        return hybrid.to_dense(), summed.to_dense()

    total = torch.arange(12.0).view(4, 3) * torch.tensor([[2], [2], [1], [1]])
    torch.testing.assert_close(ranks.run(body, 3), [(total, total)] * 3)


def test_a_monitored_barrier_names_every_absent_rank():
    def body(rank, size):
        dist.monitored_barrier()
        if rank in (0, 2):
            with pytest.raises(rondel.Error, match="Rank 1 failed to pass monitoredBarrier in 1000 ms, as did rank 3"):
                dist.monitored_barrier(timeout=timedelta(seconds=1))
        meet("failed", size)
        return True

    assert all(ranks.run(body, 4))


def test_a_reconfigure_drops_a_dead_rank_and_reorders_the_others():
    def body(rank, size):
        shared = store().underlying_store
        dist.destroy_process_group()
        dist.init_process_group("rondel", store=shared, rank=rank, world_size=size, enable_reconfigure=True)
        shared.set(f"handle {rank}", dist._get_reconfigure_handle())
        handles = [shared.get(f"handle {other}").decode() for other in range(size)]
        dist._reconfigure(1, set(handles)).wait()
        dist.barrier()
        if rank == 0:
            os.kill(os.getpid(), signal.SIGKILL)
            time.sleep(ranks.PATIENCE)
        with pytest.raises(rondel.Error, match="rank 0 is gone"):
            dist.barrier()
        dist._reconfigure(2, handles[:0:-1]).wait()
        dist.all_gather_single(order := torch.empty(2), torch.tensor([float(rank)]))
        return dist.get_rank(), dist.get_world_size(), order.tolist()

    assert ranks.run(body, 3) == [None, (1, 2, [2, 1]), (0, 2, [2, 1])]


def test_the_keys_of_a_join_that_was_cut_short_do_no_harm():
    def body(rank, size):
        shared = dist.PrefixStore("again", store())
        dist.destroy_process_group()
        for alone in (0, 1):
            if rank == alone:
                with pytest.raises(rondel.Error, match=rf"rank {rank} timed out .* waiting for"):
                    dist.init_process_group("rondel", None, timedelta(seconds=0.2), size, rank, shared)
                dist.distributed_c10d._world.group_count = 0
                shared.set(f"tried {alone}", "")
            shared.wait([f"tried {alone}"])
        time.sleep(0.2 * (rank == 0))
        dist.init_process_group("rondel", store=shared, rank=rank, world_size=size)
        dist.all_reduce(total := torch.ones(1))
        return total.item()

    assert ranks.run(body) == [2, 2]


@pytest.mark.parametrize("has_accelerator", [False, True])
def test_gloo_can_be_replaced_for_cpu_tensors_alone(has_accelerator, monkeypatch):
    def names(group):
        return {device.type: group._get_backend(device).name() for device in group._device_types}

    def body(rank, size):
        before = dist.new_group(backend="gloo")
        with monkeypatch.context() as patch:
            patch.setattr(torch.accelerator, "is_available", lambda: has_accelerator)
            rondel.torch.replace_gloo()
        after = dist.new_group(backend="gloo")
        dist.all_reduce(total := torch.ones(1), group=after)
        dist.barrier(after)
        return names(before)["cpu"], names(after), dist.get_backend(after), total.item()

    replaced = {"cpu": "rondel"} | ({"cuda": "gloo"} if has_accelerator else {})
    assert ranks.run(body) == [("gloo", replaced, "gloo", 2)] * 2


def test_an_old_torch_is_refused_by_its_version():
    program = "import torch; torch.__version__ = torch.torch_version.TorchVersion('2.13.0+cpu'); import rondel.torch"
    ended = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=False)
    assert "needs PyTorch 2.14 or later, and this is 2.13.0+cpu" in ended.stderr
