"""What a recipe returns, and the usual ways to export a model."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from draw import Draw

Feeds = Mapping[str, np.ndarray]
Tensors = dict[str, tf.Tensor]


@dataclass(frozen=True)
class Model:
    """A way to write a SavedModel, and what its `serving_default` is fed in each of `steps` calls."""

    save: Callable[[Path], object]
    feeds: Feeds
    steps: int = 1
    rtol: float = 1e-4
    atol: float = 1e-5


Recipe = Callable[[Draw], Model]


@dataclass
class Group:
    """A folder of cases. As a decorator, it adds a recipe under the function's name."""

    name: str
    recipes: dict[str, Recipe] = field(default_factory=dict)

    def __call__(self, recipe: Recipe) -> Recipe:
        self.recipes[recipe.__name__.replace("_", "-")] = recipe
        return recipe


def dtype_of(array: np.ndarray) -> tf.DType:
    return tf.string if array.dtype.kind == "S" else tf.as_dtype(array.dtype)


def inputs_for(feeds: Feeds) -> dict[str, keras.KerasTensor]:
    """A Keras input for each feed, with any batch size."""
    return {name: keras.Input(array.shape[1:], dtype=dtype_of(array).name, name=name) for name, array in feeds.items()}


def functional(body: Callable[..., Any], feeds: Feeds, **options: Any) -> Model:
    """A functional Keras model, written by `model.export`. `body` takes the inputs by the names of the feeds."""
    inputs = inputs_for(feeds)
    model = keras.Model(inputs, body(**inputs))
    return Model(lambda folder: model.export(str(folder), verbose=False), feeds, **options)


def stack(x: np.ndarray, *layers: keras.Layer, **options: Any) -> Model:
    """Keras layers, one after another, on the feed `x`."""

    def body(x: keras.KerasTensor) -> keras.KerasTensor:
        for layer in layers:
            x = layer(x)
        return x

    return functional(body, {"x": x}, **options)


def traced(body: Callable[..., Any], feeds: Feeds, *tracked: object, **options: Any) -> Model:
    """A `tf.function`, written by `tf.saved_model.save`. `tracked` holds the variables and tables that it uses."""
    module = tf.Module()
    module.tracked = list(tracked)
    specs = {
        name: tf.TensorSpec([None, *array.shape[1:]] if array.ndim else [], dtype_of(array), name)
        for name, array in feeds.items()
    }
    return Model(
        lambda folder: tf.saved_model.save(module, str(folder), tf.function(body).get_concrete_function(**specs)),
        feeds,
        **options,
    )


def state_of(*owners: Any) -> list[tf.Variable]:
    """The TensorFlow variables behind Keras layers, optimizers and metrics."""
    return [variable.value for owner in owners for variable in owner.variables]
