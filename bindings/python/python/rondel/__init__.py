"""TensorFlow graphs on NumPy arrays, without TensorFlow. `rondel.torch` and `rondel.jax` have collectives."""

from ._error import Error
from ._model import Model, Signature, TensorSpec, load

__all__ = ["Error", "Model", "Signature", "TensorSpec", "load"]
