"""JAX's collectives between processes on CPUs: call `install()` before `jax.distributed.initialize`."""

from __future__ import annotations

import functools
import os
import sys
from pathlib import Path

from . import _native
from ._error import Error

__all__ = ["install"]

_LIBRARY = "MPITRAMPOLINE_LIB"


@functools.cache
def install() -> None:
    """Joins the job that a launcher started, waits for all of its processes, and makes JAX's collectives use it."""
    _load_as_mpi()
    import jax

    _native.join_for_jax(_problem)
    jax.config.update("jax_cpu_collectives_implementation", "mpi")


def _load_as_mpi() -> None:
    """jaxlib takes its MPI from the library that a variable names when it is imported. Child processes must not see that."""
    was_imported = "jaxlib" in sys.modules
    before = os.environ.get(_LIBRARY)
    os.environ[_LIBRARY] = _native.__file__
    try:
        import jaxlib
        from jax._src import xla_bridge

        if xla_bridge.backends_are_initialized():
            raise Error("FailedPrecondition", "rondel.jax.install() must come before JAX's first computation")
        if was_imported:
            try:
                _native.reload_mpi(Path(jaxlib.__file__).parent)
            except Error as error:
                raise Error(error.code, f"{error.message}; call rondel.jax.install() before importing jax") from None
    finally:
        if before is None:
            del os.environ[_LIBRARY]
        else:
            os.environ[_LIBRARY] = before


def _problem(ranks: int) -> str | None:
    """What would make the collectives' results wrong."""
    import jax

    if (processes := jax.process_count("cpu")) != ranks:
        advice = "start them with a launcher, or set RANK, WORLD_SIZE and MASTER_ADDR"
        return f"JAX has {processes} processes, but rondel's job has {ranks}: {advice}"
    if (devices := jax.device_count("cpu")) != ranks:
        return f"each process must have one CPU device, but {ranks} processes have {devices}"
    return None
