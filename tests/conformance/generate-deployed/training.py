"""Signatures that take one step of training, compared after three steps."""

from collections.abc import Callable, Sequence

import keras
import numpy as np
import tensorflow as tf
from keras import layers, losses, metrics, optimizers

from draw import Draw
from model import Group, Model, Tensors, inputs_for, state_of, traced

GROUP = Group("training")


def trainer(
    x: np.ndarray,
    y: np.ndarray,
    body: Sequence[keras.Layer],
    loss_of: Callable[[tf.Tensor, tf.Tensor], tf.Tensor],
    optimizer: keras.Optimizer,
    *measures: keras.Metric,
    tolerance: float = 1e-4,
) -> Model:
    """A step that returns the loss, the metrics so far, and the first layer's new weights."""
    net = keras.Sequential([inputs_for({"x": x})["x"], *body])
    optimizer.build(net.trainable_variables)
    for measure in measures:  # Some metrics make their variables in the first update.
        measure.update_state(y, net(x))
        measure.reset_state()

    def train(x: tf.Tensor, y: tf.Tensor) -> Tensors:
        with tf.GradientTape() as tape:
            predicted = net(x, training=True)
            loss = loss_of(y, predicted) + sum(net.losses)
            scaled = optimizer.scale_loss(loss)
        optimizer.apply(tape.gradient(scaled, net.trainable_variables), net.trainable_variables)
        results = {measure.name: measure(y, predicted) for measure in measures}
        return results | {"loss": loss, "weights": tf.convert_to_tensor(net.trainable_variables[0])}

    return traced(train, {"x": x, "y": y}, state_of(net, optimizer, *measures), steps=3, rtol=10 * tolerance, atol=tolerance)


def regression(draw: Draw, loss: keras.Loss, optimizer: keras.Optimizer, *measures: keras.Metric) -> Model:
    """A small regularised network on random targets."""
    body = layers.Dense(6, "tanh", kernel_regularizer=keras.regularizers.L1L2(0.01, 0.01)), layers.Dense(2)
    return trainer(draw.floats(8, 4), draw.floats(8, 2), body, loss, optimizer, *measures)


def augmented(draw: Draw, *augmentations: keras.Layer) -> Model:
    """A convolutional classifier behind random changes to its images."""
    body = *augmentations, layers.Conv2D(4, 3, activation="relu"), layers.Flatten(), layers.Dense(3)
    return trainer(draw.fractions(4, 8, 8, 3), draw.ints(3, 4), body, from_logits(), optimizers.SGD(0.05))


def from_logits() -> keras.Loss:
    return losses.SparseCategoricalCrossentropy(from_logits=True)


@GROUP
def adamw_scheduled(draw: Draw) -> Model:
    """AdamW with a warm-up, a cosine decay, a clipped global norm and a moving average of the weights."""
    rate = optimizers.schedules.CosineDecay(0.01, 10, warmup_target=0.05, warmup_steps=2)
    return regression(draw, losses.Huber(), optimizers.AdamW(rate, global_clipnorm=0.5, use_ema=True), metrics.R2Score())


@GROUP
def rmsprop_clipped(draw: Draw) -> Model:
    """Centred RMSprop with momentum and `clipnorm`."""
    optimizer = optimizers.RMSprop(0.01, momentum=0.9, centered=True, clipnorm=0.3)
    return regression(draw, losses.LogCosh(), optimizer, metrics.RootMeanSquaredError())


@GROUP
def nadam_accumulated(draw: Draw) -> Model:
    """Nadam that applies its gradients in every second step."""
    return regression(draw, losses.CosineSimilarity(), optimizers.Nadam(0.01, gradient_accumulation_steps=2))


@GROUP
def binary_metrics(draw: Draw) -> Model:
    """A focal loss under Ftrl, with AUC, precision, recall and F1."""
    measures = metrics.AUC(), metrics.Precision(), metrics.Recall(), metrics.F1Score(threshold=0.5)
    x, y, body = draw.floats(16, 4), np.float32(draw.ints(2, 16, 1)), [layers.Dense(1, "sigmoid")]
    return trainer(x, y, body, losses.BinaryFocalCrossentropy(), optimizers.Ftrl(0.1), *measures)


@GROUP
def embeddings_adagrad(draw: Draw) -> Model:
    """An embedding's sparse gradients under Adagrad, with a top-k accuracy."""
    body = layers.Embedding(20, 4, mask_zero=True), layers.GlobalAveragePooling1D(), layers.Dense(5)
    measure = metrics.SparseTopKCategoricalAccuracy(2)
    return trainer(draw.tokens(20, 6, 5), draw.ints(5, 6), body, from_logits(), optimizers.Adagrad(0.1), measure)


@GROUP
def lstm_dropout(draw: Draw) -> Model:
    """Backpropagation through a masked LSTM with dropout, under Adam."""
    body = layers.Embedding(20, 4, mask_zero=True), layers.LSTM(4, dropout=0.2), layers.Dense(3)
    return trainer(draw.tokens(20, 4, 5), draw.ints(3, 4), body, from_logits(), optimizers.Adam(0.01))


@GROUP
def segmenter(draw: Draw) -> Model:
    """Gradients of pooling, batch normalisation and transposed convolutions, with a mean IoU."""
    down = layers.SeparableConv2D(4, 3, padding="same"), layers.BatchNormalization(), layers.MaxPooling2D()
    body = *down, layers.Conv2DTranspose(3, 3, 2, "same")
    optimizer, measure = optimizers.SGD(0.1, 0.9, nesterov=True), metrics.MeanIoU(3, sparse_y_pred=False)
    return trainer(draw.floats(2, 8, 8, 2), draw.ints(3, 2, 8, 8), body, from_logits(), optimizer, measure)


@GROUP
def ctc_loss(draw: Draw) -> Model:
    """A recogniser trained by Keras's CTC loss."""
    return trainer(draw.floats(3, 8, 4), draw.tokens(5, 3, 3), [layers.Dense(5)], losses.CTC(), optimizers.SGD(0.05))


@GROUP
def loss_scaled(draw: Draw) -> Model:
    """`mixed_float16` under a `LossScaleOptimizer`."""
    body = layers.Dense(6, "tanh", dtype="mixed_float16"), layers.Dense(3)
    optimizer = optimizers.LossScaleOptimizer(optimizers.SGD(0.1))
    return trainer(draw.floats(8, 4), draw.ints(3, 8), body, from_logits(), optimizer, tolerance=1e-3)


@GROUP
def augment_geometry(draw: Draw) -> Model:
    """Random flips, rotations, zooms, shifts and crops."""
    moves = layers.RandomRotation(0.1), layers.RandomZoom(0.2), layers.RandomTranslation(0.1, 0.1)
    return augmented(draw, layers.RandomFlip(), *moves, layers.RandomCrop(6, 6))


@GROUP
def augment_tone(draw: Draw) -> Model:
    """Random brightness, contrast and noise."""
    tones = layers.RandomBrightness(0.2, (0, 1)), layers.RandomContrast(0.2, (0, 1))
    return augmented(draw, *tones, layers.GaussianNoise(0.05))


@GROUP
def augment_colour(draw: Draw) -> Model:
    """Random hue and saturation."""
    return augmented(draw, layers.RandomHue(0.2, (0, 1)), layers.RandomSaturation(0.3, (0, 1)))
