"""Writes the digits as .npy files, and an untrained Keras model as a SavedModel that can train itself."""

import keras
import numpy as np
import tensorflow as tf
from keras import layers
from sklearn.datasets import load_digits

keras.utils.set_random_seed(1)

pixels, digits = load_digits(return_X_y=True)
for part, rows in ("train", slice(0, 1500)), ("test", slice(1500, None)):
    np.save(f"{part}-images.npy", np.float32(pixels[rows] / 16))
    np.save(f"{part}-labels.npy", np.int64(digits[rows]))

model = keras.Sequential(
    [
        keras.Input([64]),
        layers.Dense(64),
        layers.BatchNormalization(momentum=0.9),
        layers.ReLU(),
        layers.Dropout(0.2),
        layers.Dense(10),
    ]
)
loss_of = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
optimizer = keras.optimizers.Adam(0.01)
optimizer.build(model.trainable_variables)


def train(images: tf.Tensor, labels: tf.Tensor) -> dict[str, tf.Tensor]:
    with tf.GradientTape() as tape:
        loss = loss_of(labels, model(images, training=True))
    gradients = tape.gradient(loss, model.trainable_variables)
    loss, *gradients = tf.identity_n([loss, *gradients], name="replica_mean")  # Replicas average here.
    optimizer.apply(gradients, model.trainable_variables)
    return {"loss": loss}


def predict(images: tf.Tensor) -> dict[str, tf.Tensor]:
    logits = model(images, training=False)
    return {"digit": tf.argmax(logits, axis=1), "probabilities": tf.nn.softmax(logits)}


# Everything that a step changes must be tracked: the weights, the moving statistics, dropout's seed and Adam's state.
module = tf.Module()
module.state = [variable.value for variable in (*model.variables, *optimizer.variables)]

images, labels = tf.TensorSpec([None, 64], tf.float32), tf.TensorSpec([None], tf.int64)
signatures = {
    "train": tf.function(train, input_signature=[images, labels]),
    "predict": tf.function(predict, input_signature=[images]),
}
tf.saved_model.save(module, "model", signatures)
