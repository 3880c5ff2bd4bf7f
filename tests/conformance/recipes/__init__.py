"""How `corners.py` draws the arguments of each op. A module declares the recipes of one family."""

from . import arithmetic, arrays, images, linalg, networks, numerics, parsing, sampling, signals, sparse, strings  # noqa: F401
from .draw import RECIPES, TYPES, Arguments, Draw, family, tensors

__all__ = ["RECIPES", "TYPES", "Arguments", "Draw", "family", "tensors"]
