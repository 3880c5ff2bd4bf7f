"""Random data for the recipes."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
import tensorflow as tf

WORDS = ["the", "a", "movie", "plot", "cast", "was", "is", "not", "very", "good", "bad", "great", "dull", "loved", "hated", "café", "naïve", "ending", "slow", "funny"]


def strings(values: Iterable[bytes | str]) -> np.ndarray:
    """A vector of dtype `S`. That type drops the NUL bytes at a string's end, so such strings are refused."""
    encoded = [value.encode() if isinstance(value, str) else value for value in values]
    if any(value.endswith(b"\0") for value in encoded):
        raise ValueError("an array of dtype S cannot hold a string that ends in NUL")
    return np.array(encoded, dtype="S")


@dataclass(frozen=True)
class Draw:
    """One case's source of random numbers."""

    rng: np.random.Generator

    def floats(self, *shape: int) -> np.ndarray:
        return self.rng.standard_normal(shape).astype(np.float32)

    def fractions(self, *shape: int) -> np.ndarray:
        return self.rng.random(shape, np.float32)

    def ints(self, below: int, *shape: int, dtype: type[np.integer] = np.int64) -> np.ndarray:
        return self.rng.integers(0, below, shape).astype(dtype)

    def seed(self) -> int:
        return int(self.rng.integers(1, 2**30))

    def variable(self, *shape: int) -> tf.Variable:
        return tf.Variable(self.floats(*shape) / 2)

    def words(self, *shape: int, among: Sequence[str] = WORDS) -> np.ndarray:
        return strings(self.rng.choice(among, shape).ravel().tolist()).reshape(shape)

    def sentences(self, count: int) -> np.ndarray:
        """Text with capitals, punctuation and letters beyond ASCII."""
        lines = [" ".join(self.rng.choice(WORDS, self.rng.integers(2, 8))) for _ in range(count)]
        return strings(line.capitalize() + self.rng.choice([".", "!", "?!", ", really"]) for line in lines)

    def tokens(self, below: int, rows: int, length: int) -> np.ndarray:
        """Rows of at least two positive ids, padded on the right with 0."""
        lengths = self.rng.integers(2, length + 1, (rows, 1))
        return np.where(np.arange(length) < lengths, 1 + self.ints(below - 1, rows, length), 0).astype(np.int32)

    def picture(self, height: int, width: int, channels: int = 3) -> np.ndarray:
        """Smooth colours with some noise, as `uint8`."""
        coarse = tf.image.resize(self.fractions(4, 4, channels), (height, width)).numpy()
        return np.uint8(coarse * 230 + self.fractions(height, width, channels) * 25)

    def boxes(self, *shape: int) -> np.ndarray:
        """Boxes as `y1, x1, y2, x2` in the unit square, many of which overlap."""
        corner = self.fractions(*shape, 2) / 2
        return np.concatenate([corner, corner + 0.2 + 0.3 * self.fractions(*shape, 2)], -1)

    def sound(self, *shape: int) -> np.ndarray:
        """A tone with noise in each row, between -1 and 1."""
        pitch = 0.1 + self.fractions(*shape[:-1], 1)
        return np.float32(0.5 * np.sin(pitch * np.arange(shape[-1])) + 0.4 * (self.fractions(*shape) - 0.5))
