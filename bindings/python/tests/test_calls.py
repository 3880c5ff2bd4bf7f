"""Each call on Gloo and on rondel, on 2 and 3 ranks. The values are small integers, so every order of sums is exact."""

import traceback

import pytest
import ranks
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from torch.distributed import ReduceOp

CASES = {}
TYPES = [torch.float32, torch.float64, torch.float16, torch.bfloat16, torch.int8, torch.uint8, torch.int32, torch.int64]


def case(body):
    CASES[body.__name__] = body
    return body


def values(seed, *shape, dtype=torch.float32):
    return torch.randint(0, 5, shape, generator=torch.Generator().manual_seed(seed)).to(dtype)


def collective(body):
    """Adds `body(make, call, rank, size)` on each kind of tensor, blocking and not. Gloo gets plain tensors in place of views."""

    def variant(rank, size, shape, dtype, is_view=False, is_async=False):
        frames = []

        def make(seed, times=1):
            tensor = values(seed, times * shape[0], *shape[1:], dtype=dtype)
            if not is_view or dist.get_backend() == "gloo":
                return tensor
            frames.append(torch.full((shape[1], 2 * len(tensor)), 77, dtype=dtype))
            return frames[-1][:, ::2].t().copy_(tensor)

        def call(function, *args, **kwargs):
            work = function(*args, **kwargs, async_op=is_async)
            assert work.wait() if is_async else work is None

        result = body(make, call, rank, size)
        assert all((frame[:, 1::2] == 77).all() for frame in frames), "it wrote outside a view"
        return result

    for name, options in {
        "small": ((3, 4), torch.float32),
        "large": ((300, 1001), torch.int32),
        "empty": ((0, 4), torch.float32),
        "bool": ((3, 4), torch.bool),
        "view": ((3, 4), torch.float64, True),
        "async view": ((130, 130), torch.float32, True, True),
    }.items():
        CASES[f"{body.__name__}, {name}"] = lambda rank, size, options=options: variant(rank, size, *options)


@collective
def all_reduce(make, call, rank, size):
    call(dist.all_reduce, tensor := make(rank))
    return tensor


@collective
def reduce(make, call, rank, size):
    call(dist.reduce, tensor := make(rank), 1, ReduceOp.MAX)
    return tensor if rank == 1 else []


@collective
def broadcast(make, call, rank, size):
    call(dist.broadcast, tensor := make(rank), size - 1)
    return tensor


@collective
def all_gather(make, call, rank, size):
    call(dist.all_gather, parts := [make(9) for _ in range(size)], make(rank))
    call(dist.all_gather_single, whole := make(9, size), make(rank + 3))
    return parts, whole


@collective
def reduce_scatter(make, call, rank, size):
    call(dist.reduce_scatter, first := make(9), [make(rank + 3 * other) for other in range(size)])
    call(dist.reduce_scatter_single, second := make(9), make(rank, size), ReduceOp.MIN)
    return first, second


@collective
def all_to_all(make, call, rank, size):
    call(dist.all_to_all_single, whole := make(9, size), make(rank, size))
    call(dist.all_to_all, parts := [make(9) for _ in range(size)], [make(rank + 3 * other) for other in range(size)])
    return whole, parts


@collective
def gather_and_scatter(make, call, rank, size):
    call(dist.gather, make(rank), parts := [make(9) for _ in range(size)] if rank == 1 else None, 1)
    call(dist.scatter, part := make(9), parts and parts[::-1], 1)
    return parts or [], part


@collective
def send_and_recv(make, call, rank, size):
    sent = dist.isend(make(rank), (rank + 1) % size)
    dist.recv(tensor := make(9), (rank - 1) % size)
    sent.wait()
    call(dist.barrier)
    return tensor


@case
def ops_and_types(rank, size):
    pairs = [(op, dtype) for op in (ReduceOp.SUM, ReduceOp.PRODUCT, ReduceOp.MIN, ReduceOp.MAX) for dtype in [*TYPES, torch.bool]]
    pairs += [(op, dtype) for op in (ReduceOp.BAND, ReduceOp.BOR, ReduceOp.BXOR) for dtype in (torch.int32, torch.bool)]
    pairs += [(ReduceOp.SUM, torch.complex64), (ReduceOp.AVG, torch.float64)]
    tensors = [values(rank, 33, dtype=dtype) * (size if op == ReduceOp.AVG else True) for op, dtype in pairs]
    for (op, _), tensor in zip(pairs, tensors):
        dist.all_reduce(tensor, op)
    return tensors


@case
def uneven_all_to_all(rank, size):
    sent, received = [(rank + 2 * other) % 3 for other in range(size)], [(other + 2 * rank) % 3 for other in range(size)]
    dist.all_to_all_single(output := values(9, sum(received), 5), values(rank, sum(sent), 5), received, sent)
    return output


@case
def parameters_and_scalars(rank, size):
    dist.broadcast(parameter := torch.nn.Parameter(values(rank, 4)), 1)
    dist.all_reduce(scalar := torch.tensor(rank + 0.5))
    return parameter.detach(), scalar


@case
def objects(rank, size):
    dist.all_gather_object(everyone := [None] * size, list(range(100 * rank)))
    dist.broadcast_object_list(shared := [{"rank": rank}, rank], 1)
    dist.gather_object([rank] * rank, gathered := [None] * size if rank == 0 else None)
    dist.scatter_object_list(dealt := [None], gathered and gathered[::-1])
    if rank == 0:
        dist.send_object_list([[1, 2, 3]], 1)
    elif rank == 1:
        dist.recv_object_list(dealt, 0)
    return everyone, shared, dealt


@case
def tags_and_any_source(rank, size):
    if rank > 0:
        for work in [dist.isend(values(10 * rank + tag, 7), 0, tag=tag) for tag in (1, 2, 3)]:
            work.wait()
        return []
    received = {}
    for tag, source in [(tag, source) for tag in (3, 1, 2) for source in range(1, size)]:
        tensor = torch.empty(7)
        received[f"{dist.recv(tensor, None if tag == 1 else source, tag=tag)} {tag}"] = tensor
    return received


@case
def batched_messages(rank, size):
    tensor = torch.empty(5)
    batch = [dist.P2POp(dist.irecv, tensor, (rank - 1) % size), dist.P2POp(dist.isend, values(rank, 5), (rank + 1) % size)]
    for work in dist.batch_isend_irecv(batch):
        work.wait()
    return tensor


@case
def new_groups(rank, size):
    tensor = values(rank, 6)
    for members in ([size - 2, size - 1], [0], [0, size - 1]):
        group = dist.new_group(members)
        if rank in members:
            dist.all_reduce(tensor, group=group)
            dist.broadcast(tensor.add_(rank), members[-1], group=group)
            dist.barrier(group)
            dist.destroy_process_group(group)
    return tensor


@case
def many_in_flight(rank, size):
    tensors = [values(rank + index, 100 * index) for index in range(20)]
    futures = [dist.all_reduce(tensor, async_op=True).get_future() for tensor in tensors[:-1]]
    dist.all_reduce(tensors[-1])
    return tensors, [future.then(lambda done: done.value()[0] * 2).wait() for future in futures]


@case
def functional_collectives(rank, size):
    world, tensor = dist.group.WORLD, values(rank, 6)
    results = functional.all_reduce(tensor, "sum", world), functional.all_gather_tensor(tensor, 0, world)
    return [result + 0 for result in (*results, *functional.all_reduce_coalesced([tensor, tensor + 1], "max", world))]


@pytest.fixture(scope="module", params=[2, 3])
def results(request):
    """Each rank's results by name, on rondel and on Gloo."""
    size = request.param

    def attempt(body, rank):
        try:
            return body(rank, size)
        except Exception:  # noqa: BLE001  (Its own test reports it.)
            return traceback.format_exc()

    def attempt_all(rank, _):
        return {name: attempt(body, rank) for name, body in CASES.items()}

    return list(zip(*(ranks.run(attempt_all, size, backend) for backend in ("rondel", "gloo"))))


@pytest.mark.parametrize("name", CASES)
def test_it_matches_gloo(name, results):
    for ours, theirs in results:
        for result in (ours[name], theirs[name]):
            assert not isinstance(result, str), result
        torch.testing.assert_close(ours[name], theirs[name], rtol=0, atol=0)
