"""JAX on several processes, started as a launcher would."""

import os
import re
import socket
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[3]

PRELUDE = """
import os
import jax
import numpy as np
from jax import lax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import rondel.jax

rank, size = int(os.environ["PROCESS"]), int(os.environ["PROCESSES"])
jax.config.update("jax_enable_x64", True)
rondel.jax.install()
assert "MPITRAMPOLINE_LIB" not in os.environ
address = "127.0.0.1:" + os.environ["MASTER_PORT"]
jax.distributed.initialize(address, size, rank, coordinator_bind_address=address)


def on_rows(call, whole, devices=None, axes=("ranks",)):
    mesh, rows = Mesh(np.array(jax.devices()) if devices is None else devices, axes), PartitionSpec(axes)
    spread = jax.make_array_from_callback(whole.shape, NamedSharding(mesh, rows), whole.__getitem__)
    result = jax.jit(jax.shard_map(call, mesh=mesh, in_specs=rows, out_specs=rows))(spread)
    return np.ravel(result.addressable_data(0))


def total():
    return on_rows(lambda x: lax.psum(x, "ranks"), np.ones((jax.device_count(), 1)))
"""


def run(size, *arguments, **settings):
    """Each process's output and status. rondel's ranks are in the reverse of JAX's order, which must not matter."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        job = {"WORLD_SIZE": size, "PROCESSES": size, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": probe.getsockname()[1]}
    job |= {"JAX_PLATFORMS": "cpu", "RONDEL_TIMEOUT": 120, "GLOO_SOCKET_IFNAME": "lo"} | settings

    def start(rank):
        own = job | {"RANK": rank, "PROCESS": size - 1 - rank}
        environment = os.environ | {name: str(value) for name, value in own.items()}
        output = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        return subprocess.Popen([sys.executable, *arguments], env=environment, **output)

    processes = [start(rank) for rank in range(size)]
    try:
        return [(process.communicate(timeout=240)[0], process.returncode) for process in processes]
    finally:
        for process in processes:
            process.kill()


def succeed(size, *arguments, **settings):
    outcomes = run(size, *arguments, **settings)
    assert [status for _, status in outcomes] == [0] * size, outcomes
    return [output for output, _ in outcomes]


EVERY_CALL = """
shift = [(source, (source + 1) % size) for source in range(size)]
for dtype, width in [(np.float32, 100_000), (np.int8, 1), (np.uint64, 2), (jax.numpy.bfloat16, 2), (np.complex128, 3)]:
    whole = (np.arange(size * size * width).reshape(size, -1) % 7 * (1 + 2j if dtype is np.complex128 else 1)).astype(dtype)
    part = slice(rank * width, (rank + 1) * width)
    cases = [
        (lambda x: lax.psum(x, "ranks"), whole.sum(0)),
        (lambda x: lax.all_gather(x, "ranks", tiled=True), whole),
        (lambda x: lax.psum_scatter(x, "ranks", scatter_dimension=1, tiled=True), whole.sum(0)[part]),
        (lambda x: lax.all_to_all(x, "ranks", 1, 0, tiled=True), whole[:, part]),
        (lambda x: lax.ppermute(x, "ranks", shift), whole[rank - 1]),
    ]
    if dtype is np.int8:
        cases += [(lambda x: lax.pmax(x, "ranks"), whole.max(0)), (lambda x: lax.pmin(x, "ranks"), whole.min(0))]
    for index, (call, expected) in enumerate(cases):
        assert (on_rows(call, whole) == np.ravel(expected)).all(), (dtype, index)

rows = NamedSharding(Mesh(np.array(jax.devices()), ("ranks",)), PartitionSpec("ranks"))
factors = (np.arange(3 * size).reshape(size, 3) + 1j).astype(np.complex64)
spread = jax.make_array_from_callback(factors.shape, rows, factors.__getitem__)
assert (np.asarray(jax.jit(lambda x: x.prod(0))(spread)) == factors.prod(0)).all()
"""


@pytest.mark.parametrize(("size", "transport"), [(2, "tcp"), (3, "shm")])
def test_each_collective_gives_numpys_values(size, transport):
    succeed(size, "-c", PRELUDE + EVERY_CALL, RONDEL_TRANSPORT=transport)


def test_a_sharded_step_gives_gloos_parameters():
    def weights(backend):
        outputs = succeed(4, ROOT / "bindings/jax/examples/train.py", backend)
        losses = re.findall(r"loss (\S+)", outputs[0])
        assert float(losses[-1]) < float(losses[0]) / 2
        return {re.search("weights .*", output)[0] for output in outputs}

    ours = weights("rondel")
    assert len(ours) == 1 and ours == weights("gloo")


def test_a_killed_process_is_named():
    program = """
total()
if os.environ["RANK"] == "0":
    os.kill(os.getpid(), 9)
try:
    total()
except jax.errors.JaxRuntimeError as error:
    print(error, flush=True)
os._exit(0)
"""
    for output, _ in run(3, "-c", PRELUDE + program)[1:]:
        assert "rank 2 (#0 in the job) is gone" in output


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"WORLD_SIZE": "", "RANK": ""}, "JAX has 2 processes, but rondel's job has 1"),
        ({"JAX_NUM_CPU_DEVICES": 2}, "must have one CPU device"),
    ],
)
def test_a_job_whose_sums_would_be_wrong_is_refused(settings, words):
    unset = "".join(f"import os; del os.environ['{name}']\n" for name, value in settings.items() if value == "")
    for output, status in run(2, "-c", unset + PRELUDE + "total()", **settings):
        assert status != 0 and words in output


def test_it_installs_before_jax_is_imported_and_not_after_a_computation():
    succeed(2, "-c", "import rondel.jax; rondel.jax.install()" + PRELUDE + "assert total() == 2")
    [(output, _)] = run(1, "-c", "import jax, rondel.jax; jax.numpy.ones(1); rondel.jax.install()")
    assert "must come before JAX's first computation" in output


def test_an_unsupported_function_fails_by_name():
    program = """
import ctypes, rondel._native
library, text = ctypes.CDLL(rondel._native.__file__), ctypes.create_string_buffer(1024)
library.MPIABI_Error_string(library.MPIABI_Win_create(), text, ctypes.byref(ctypes.c_int()))
print(text.value)
"""
    assert "MPI_Win_create is not among" in succeed(1, "-c", program)[0]


def test_the_docs_program():
    [program] = re.findall(r"```python\n(.*?)```", (ROOT / "docs/jax.md").read_text(), re.DOTALL)
    assert all("[3. 3. 3.]" in output for output in succeed(2, "-c", program))
