"""A loaded graph, and the way between NumPy's arrays and its tensors."""

from __future__ import annotations

import threading
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from datetime import timedelta
from os import PathLike
from typing import Any, TypeVar, overload

import numpy as np
from numpy.typing import ArrayLike, NDArray

from . import _native
from ._error import Error

Path = str | PathLike[str]
Feeds = Mapping[str, ArrayLike]
T = TypeVar("T")


@dataclass(frozen=True)
class TensorSpec:
    """An input or an output. A size that is not fixed is None, and so is the shape if even the rank is not."""

    name: str
    dtype: str
    shape: tuple[int | None, ...] | None


@dataclass(frozen=True)
class Signature:
    """One way to call a SavedModel."""

    inputs: dict[str, TensorSpec]
    outputs: dict[str, TensorSpec]


class Model:
    """A graph with its variables, from `load`. Any number of threads may run steps at once, without the GIL."""

    def __init__(self, session: _native.Session) -> None:
        self._session = session
        self._placeholders = session.placeholders()
        self.signatures: dict[str, Signature] = {
            name: Signature(_specs(inputs), _specs(outputs)) for name, (inputs, outputs) in session.signatures().items()
        }

    @overload
    def run(  # type: ignore[overload-overlap]
        self, fetches: str, feeds: Feeds | None = None, *, targets: Iterable[str] = (), timeout: float | None = None
    ) -> NDArray[Any]: ...

    @overload
    def run(
        self, fetches: Iterable[str] = (), feeds: Feeds | None = None, *, targets: Iterable[str] = (), timeout: float | None = None
    ) -> list[NDArray[Any]]: ...

    def run(
        self, fetches: Iterable[str] = (), feeds: Feeds | None = None, *, targets: Iterable[str] = (), timeout: float | None = None
    ) -> NDArray[Any] | list[NDArray[Any]]:
        """Runs one step: feeds tensors, runs the target nodes, and returns the fetched tensor or list of tensors.

        A tensor is named `node` or `node:output`. `timeout` is in seconds.
        """
        fed = [(name, _pack(value, self._placeholders.get(name.removesuffix(":0")))) for name, value in (feeds or {}).items()]
        fetched = [_unpack(*tensor) for tensor in self._session.run(fed, _list(fetches), _list(targets), _limits(timeout))]
        return fetched[0] if isinstance(fetches, str) else fetched

    def call(self, inputs: Feeds, signature: str = "serving_default", *, timeout: float | None = None) -> dict[str, NDArray[Any]]:
        """Calls a SavedModel's signature with inputs by key, and returns all its outputs by key."""
        specs = self.signatures[signature].inputs if signature in self.signatures else {}
        fed = [(key, _pack(value, specs[key].dtype if key in specs else None)) for key, value in inputs.items()]
        return {key: _unpack(*tensor) for key, tensor in self._session.call(signature, fed, _limits(timeout)).items()}

    def save(self, prefix: Path) -> None:
        """Writes every variable to a checkpoint that TensorFlow reads. No step should be running."""
        self._session.save(prefix)

    def restore(self, prefix: Path) -> None:
        """Sets every variable from a checkpoint of rondel's or TensorFlow's."""
        self._session.restore(prefix)


def load(
    path: Path,
    *,
    cpus: int | None = None,
    replicas: int = 1,
    rows: Mapping[str, bool] | None = None,
    tags: Iterable[str] = (),
    soft_placement: bool = False,
    files: Iterable[Path] = (),
) -> Model:
    """Loads a binary or text GraphDef, or a SavedModel's folder with its variables.

    `cpus` is the number of CPU devices, by default as many as the graph names. With `soft_placement`, a node that asks for
    an absent device goes to the nearest one. The graph's own ops may use files only in the folders of `files`.

    `replicas` copies of each step share the rows of its feeds. `rows` says whether a feed or a fetch has a row for each row
    of the batch, where the graph does not show it.
    """
    return Model(_native.Session(path, (cpus, replicas), dict(rows or {}), _list(tags), soft_placement, _list(files)))


def _list(items: Iterable[T]) -> list[T]:
    """A lone name or path stands for itself, and not for its letters."""
    return [items] if isinstance(items, (str, PathLike)) else list(items)  # type: ignore[list-item]


def _limits(timeout: float | None) -> tuple[timedelta | None, bool]:
    return None if timeout is None else timedelta(seconds=timeout), threading.current_thread() is threading.main_thread()


def _specs(side: Mapping[str, tuple[str, str, list[int | None] | None]]) -> dict[str, TensorSpec]:
    return {key: TensorSpec(name, dtype, None if dims is None else tuple(dims)) for key, (name, dtype, dims) in side.items()}


def _numpy_type(name: str) -> np.dtype[Any]:
    try:
        return np.dtype(object if name == "string" else name)
    except TypeError:
        raise Error("Unimplemented", f"NumPy has no type {name}; `import ml_dtypes` adds bfloat16") from None


def _converts(given: np.dtype[Any], declared: str) -> bool:
    """Whether an input of the declared type takes an array of another numeric type."""
    kinds = {"int": "iu", "uint": "iu", "float": "iuf", "bfloat": "iuf", "complex": "c"}
    return given.name != declared and given.kind in kinds.get(declared.rstrip("0123456789"), "")


def _convert(array: NDArray[Any], wanted: np.dtype[Any]) -> NDArray[Any]:
    """A float is rounded, but must stay finite, and an integer must be exact."""
    with np.errstate(over="ignore"):
        converted = array.astype(wanted)
    if wanted.kind in "iu":
        misfits = (array < np.iinfo(wanted).min) | (array > np.iinfo(wanted).max)
    else:
        misfits = np.isinf(converted) & np.isfinite(array)
    if misfits.any():
        raise Error("InvalidArgument", f"{array[misfits][0]} does not fit {wanted.name}")
    return converted


def _pack(value: ArrayLike, declared: str | None) -> tuple[str, Sequence[int], Any]:
    """Values take the declared type, unless that would drop fractions or make numbers of text."""
    array = np.asarray(value)
    if declared and _converts(array.dtype, declared):
        array = _convert(array, _numpy_type(declared))
    elif declared and not isinstance(value, (np.ndarray, np.generic)):
        wanted = _numpy_type(declared)
        if array.dtype.kind != "f" or wanted.kind not in "iub" or array.size == 0:
            array = np.asarray(value, wanted)
    if array.dtype.kind in "OSUT":
        strings = [item.encode() if isinstance(item, str) else item for item in array.reshape(-1).tolist()]
        if not all(isinstance(item, bytes) for item in strings):
            raise Error("InvalidArgument", "an array of objects can be fed only if they are str or bytes")
        return "string", array.shape, strings
    native = np.ascontiguousarray(array, array.dtype.newbyteorder("="))
    return array.dtype.name, array.shape, native.reshape(-1).view(np.uint8)


def _unpack(dtype: str, shape: Sequence[int], data: Any) -> NDArray[Any]:
    return (np.array(data, object) if dtype == "string" else np.frombuffer(data, _numpy_type(dtype))).reshape(shape)
