"""What the recipes draw from, and how they are declared."""

from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

FLOATS = [tf.float32, tf.float64, tf.float16, tf.bfloat16]
INTEGERS = [tf.int32, tf.int64, tf.int8, tf.int16, tf.uint8, tf.uint16, tf.uint32, tf.uint64]
REALS = [*FLOATS, *INTEGERS, tf.bool]
TYPES = [*REALS, tf.string, tf.complex64, tf.complex128]

Arguments = dict[str, Any]


def text(value: str | bytes | list[str]) -> np.ndarray:
    """A tensor of strings, where a plain string would be an attribute."""
    return np.array(value, object)


def tensors(arguments: Arguments, convert: Callable[[np.ndarray], tf.Tensor]) -> Arguments:
    def each(value: Any) -> Any:
        if isinstance(value, np.ndarray | np.generic):
            return convert(np.asarray(value))
        return [each(item) for item in value] if isinstance(value, list) else value

    return {name: each(value) for name, value in arguments.items()}


class Draw:
    """The arguments of one call, whose tensors have the type `dtype`."""

    def __init__(self, rng: np.random.Generator, dtype: tf.DType) -> None:
        self.rng, self.dtype = rng, dtype
        self.index = self.of(np.int32, np.int64)

    def of(self, *options: Any) -> Any:
        return options[self.rng.integers(len(options))]

    def flag(self) -> bool:
        return self.of(False, True)

    def seldom(self) -> bool:
        return bool(self.rng.random() < 0.06)

    def between(self, low: int, high: int) -> int:
        """From `low` to `high`, both included, and seldom just outside."""
        return self.of(low - 1, high + 1) if self.seldom() else int(self.rng.integers(low, max(low, high) + 1))

    def size(self) -> int:
        return 0 if self.seldom() else self.of(1, 2, 3, 3, 4, 5)

    def shape(self, low: int = 0, high: int = 4) -> list[int]:
        return [self.size() for _ in range(max(0, self.between(low, high)))]

    def near(self, shape: list[int]) -> list[int]:
        return self.shape(len(shape), len(shape)) if self.seldom() else list(shape)

    def part(self, shape: list[int]) -> list[int]:
        """A shape that broadcasts to `shape`."""
        return self.near([self.of(1, size, size) for size in shape][self.of(0, 0, 1, len(shape)) :])

    def axis(self, shape: list[int]) -> int:
        return self.between(-len(shape), len(shape) - 1)

    def ints(self, values: Any) -> np.ndarray:
        return np.asarray(values, self.index)

    def indices(self, shape: list[int], size: int) -> np.ndarray:
        values = self.rng.integers(0, max(size, 1), shape)
        return self.ints(values + (self.of(-1, 1) if self.seldom() else 0))

    def tensor(self, shape: list[int], extreme: bool = False, dtype: tf.DType | None = None) -> np.ndarray:
        dtype = dtype or self.dtype
        values = np.asarray(self.rng.integers(0 if dtype.is_unsigned else -6, 7, shape))
        if dtype == tf.string:
            return np.asarray(values.astype("S"), object)
        if dtype.is_complex:
            return np.asarray(values / 2 + 0.25j * (2 * self.rng.integers(-3, 3, shape) + 1), dtype.as_numpy_dtype)
        if dtype.is_bool:
            return np.asarray(values > 0)
        values = np.asarray(values / 2 if dtype.is_floating else values, dtype.as_numpy_dtype)
        if extreme and self.flag():
            specials = [np.nan, np.inf, -np.inf, -0.0, 1e-3, 90, -90] if dtype.is_floating else [dtype.min + 1, dtype.max]
            picks = self.rng.choice(np.array(specials, dtype.as_numpy_dtype), shape)
            values = np.where(self.rng.random(shape) < 0.3, picks, values)
        return values

    def uniform(self, shape: list[int], low: float = 0, high: float = 1) -> np.ndarray:
        """Values of float32 that have no ties."""
        return np.asarray(self.rng.uniform(low, high, shape), np.float32)

    def generic(self, shape: list[int]) -> np.ndarray:
        """Values of the call's type that have no ties, unless they are integers."""
        if self.dtype.is_complex:
            return np.asarray(self.rng.normal(size=shape) + 1j * self.rng.normal(size=shape), self.dtype.as_numpy_dtype)
        if self.dtype.is_floating:
            return np.asarray(self.rng.normal(size=shape), self.dtype.as_numpy_dtype)
        return self.tensor(shape)

    def strings(self, shape: list[int], make: Callable[[], str | bytes]) -> np.ndarray:
        items = [make() for _ in range(int(np.prod(shape)))]
        return np.array([item.encode() if isinstance(item, str) else item for item in items], object).reshape(shape)

    def seeds(self) -> Arguments:
        return {"seed": self.between(2, 99999), "seed2": self.between(2, 99999)}

    def splits(self, count: int, rows: int | None = None) -> np.ndarray:
        """The row splits of `count` values."""
        inner = self.rng.integers(0, count + 1, (rows or self.of(1, 2, 4)) - 1)
        return np.int64([0, *np.sort(inner), count])

    def sparse(self, shape: list[int], dtype: tf.DType | None = None) -> list[np.ndarray]:
        """The indices, the values and the shape of a valid sparse tensor."""
        indices = np.argwhere(self.rng.random(shape) < 0.5)
        return [indices, self.tensor([len(indices)], dtype=dtype), np.int64(shape)]

    def mask(self, shape: list[int]) -> np.ndarray:
        return self.tensor(shape, dtype=tf.bool)


Recipe = Callable[..., Arguments]
RECIPES: dict[str, Recipe] = {}


def ops(names: str) -> Callable[[Recipe], Recipe]:
    def declare(recipe: Recipe) -> Recipe:
        RECIPES.update(dict.fromkeys(names.split(), recipe))
        return recipe

    return declare


def inputs(op: str, *values: Any) -> Arguments:
    """Gives the op's first arguments their names."""
    return dict(zip(getattr(tf.raw_ops, op).__wrapped__.__code__.co_varnames, values))


def family(recipe: Recipe) -> str:
    return recipe.__module__.rpartition(".")[2]
