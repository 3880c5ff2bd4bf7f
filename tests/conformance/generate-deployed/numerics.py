"""Linear algebra, statistics, random numbers, low precision and compiled functions."""

import keras
import numpy as np
import tensorflow as tf
from keras import layers

from draw import Draw
from model import Group, Model, Tensors, stack, state_of, traced

GROUP = Group("numerics")


def covariance(x: tf.Tensor) -> tf.Tensor:
    """A well-conditioned, positive definite matrix from the rows of `x`."""
    return tf.matmul(x, x, transpose_a=True) + tf.eye(x.shape[-1])


def mixed(draw: Draw, policy: str, tolerance: float) -> Model:
    """A convolutional classifier that computes in 16 bits, with its softmax in 32."""
    body = layers.Conv2D(4, 3, activation="relu", dtype=policy), layers.BatchNormalization(dtype=policy)
    head = layers.GlobalAveragePooling2D(dtype=policy), layers.Dense(3, dtype=policy), layers.Softmax(dtype="float32")
    return stack(draw.floats(2, 8, 8, 3), *body, *head, rtol=tolerance, atol=tolerance)


@GROUP
def ridge_regression(draw: Draw) -> Model:
    """The normal equations, by `solve`."""

    def serve(x: tf.Tensor, y: tf.Tensor) -> Tensors:
        return {"weights": tf.linalg.solve(covariance(x), tf.matmul(x, y, transpose_a=True))}

    return traced(serve, {"x": draw.floats(12, 4), "y": draw.floats(12, 2)})


@GROUP
def gaussian_process(draw: Draw) -> Model:
    """A posterior mean, by Cholesky's factor."""

    def serve(x: tf.Tensor, y: tf.Tensor) -> Tensors:
        kernel = tf.exp(-tf.reduce_sum((x[:, None] - x) ** 2, -1))
        return {"mean": kernel @ tf.linalg.cholesky_solve(tf.linalg.cholesky(kernel + tf.eye(tf.shape(x)[0])), y)}

    return traced(serve, {"x": draw.floats(6, 2), "y": draw.floats(6, 1)})


@GROUP
def mahalanobis(draw: Draw) -> Model:
    """An anomaly score, by an inverse and a determinant."""

    def serve(x: tf.Tensor) -> Tensors:
        return {"score": tf.einsum("bi,ij,bj->b", x, tf.linalg.inv(covariance(x)), x) + tf.linalg.slogdet(covariance(x))[1]}

    return traced(serve, {"x": draw.floats(12, 4)})


@GROUP
def decompositions(draw: Draw) -> Model:
    """QR, singular values and eigenvalues. Magnitudes are compared, since a factor's signs are arbitrary."""

    def serve(x: tf.Tensor) -> Tensors:
        singular, _, axes = tf.linalg.svd(x)
        spectra = {"singular": singular, "eigen": tf.linalg.eigvalsh(covariance(x))}
        return spectra | {"axes": tf.abs(axes), "r": tf.abs(tf.linalg.qr(x).r)}

    return traced(serve, {"x": draw.floats(8, 4) * np.float32([1, 2, 4, 8])}, rtol=1e-3, atol=1e-4)


@GROUP
def sorting(draw: Draw) -> Model:
    """Sorts with ties, and order statistics."""

    def serve(x: tf.Tensor, ids: tf.Tensor) -> Tensors:
        sorts = {"sorted": tf.sort(x, 0), "order": tf.argsort(ids, direction="DESCENDING", stable=True)}
        return sorts | {"median": keras.ops.median(x, 1), "decile": keras.ops.quantile(x, 0.9, 1)}

    return traced(serve, {"x": draw.floats(5, 9), "ids": draw.ints(4, 5, 9)})


@GROUP
def calibration(draw: Draw) -> Model:
    """Scores turned into percentiles by `searchsorted`."""
    edges = tf.Variable(np.sort(draw.floats(20)))
    return traced(lambda x: {side: tf.searchsorted(edges, x, side) for side in ("left", "right")}, {"x": draw.floats(9)}, edges)


@GROUP
def counting(draw: Draw) -> Model:
    """Counts of ids, and a confusion matrix."""

    def serve(a: tf.Tensor, b: tf.Tensor) -> Tensors:
        return {"bins": tf.math.bincount(a), "confusion": tf.math.confusion_matrix(a, b, 5), "unique": tf.unique(b).y}

    return traced(serve, {"a": draw.ints(5, 30, dtype=np.int32), "b": draw.ints(5, 30, dtype=np.int32)})


@GROUP
def histogram(draw: Draw) -> Model:
    """A feature's histogram, as a monitor of drift takes it."""
    return traced(lambda x: {"counts": tf.histogram_fixed_width(x, [-2.0, 2.0], 8)}, {"x": draw.floats(50)})


@GROUP
def seeded_noise(draw: Draw) -> Model:
    """A variational decoder's draws, from a generator and from seeded ops, after three calls."""
    source, seed = tf.random.Generator.from_seed(draw.seed()), draw.seed()

    def serve(mean: tf.Tensor) -> Tensors:
        shape = tf.shape(mean)
        draws = {"normal": mean + source.normal(shape), "ints": source.uniform(shape, 0, 100, tf.int32)}
        return draws | {"dropped": tf.nn.dropout(mean, 0.3, seed=seed), "shuffled": tf.random.shuffle(mean, seed + 1)}

    return traced(serve, {"mean": draw.floats(5, 4)}, source, steps=3)


@GROUP
def thompson_sampling(draw: Draw) -> Model:
    """A bandit that draws from beta distributions."""
    seed = draw.seed()
    feeds = {"wins": 1 + 9 * draw.fractions(5), "losses": 1 + 9 * draw.fractions(5)}
    return traced(lambda wins, losses: {"draw": keras.random.beta([5], wins, losses, seed=seed)}, feeds)


@GROUP
def mixed_float16(draw: Draw) -> Model:
    """Keras's policy `mixed_float16`."""
    return mixed(draw, "mixed_float16", 5e-3)


@GROUP
def mixed_bfloat16(draw: Draw) -> Model:
    """Keras's policy `mixed_bfloat16`."""
    return mixed(draw, "mixed_bfloat16", 2e-2)


@GROUP
def quantized_int8(draw: Draw) -> Model:
    """Dense layers after `model.quantize("int8")`."""
    net = keras.Sequential([keras.Input([8], name="x"), layers.Dense(8, "relu"), layers.Dense(3)])
    net.quantize("int8")
    return Model(lambda folder: net.export(str(folder), verbose=False), {"x": draw.floats(4, 8)})


@GROUP
def jit_compiled(draw: Draw) -> Model:
    """A model called through a function with `jit_compile=True`."""
    net = keras.Sequential([keras.Input([8, 8, 3]), layers.Conv2D(4, 3, activation="gelu"), layers.Flatten(), layers.Dense(3)])
    compiled = tf.function(lambda x: net(x), jit_compile=True)
    return traced(lambda x: {"scores": compiled(x)}, {"x": draw.floats(2, 8, 8, 3)}, state_of(net))
