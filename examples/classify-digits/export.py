"""Writes `model`, a SavedModel that classifies digits, and ten held-out digits to try it on.

Needs tensorflow-cpu and scikit-learn.
"""

from pathlib import Path

import numpy as np
import tensorflow as tf
from sklearn.datasets import load_digits
from sklearn.linear_model import LogisticRegression

HERE = Path(__file__).parent
TRAINING_ROWS = 1500

pixels, digits = load_digits(return_X_y=True)
pixels = (pixels / 16).astype(np.float32)
fitted = LogisticRegression(max_iter=1000).fit(pixels[:TRAINING_ROWS], digits[:TRAINING_ROWS])

module = tf.Module()
module.weights = tf.Variable(np.float32(fitted.coef_.T), name="weights")
module.biases = tf.Variable(np.float32(fitted.intercept_), name="biases")


def classify(image: tf.Tensor) -> dict[str, tf.Tensor]:
    scores = tf.nn.softmax(image @ module.weights + module.biases)
    return {"digit": tf.argmax(scores, axis=1), "scores": scores}


signature = tf.function(classify, input_signature=[tf.TensorSpec([None, 64], tf.float32)])
tf.saved_model.save(module, str(HERE / "model"), signature)

held_out = pixels[TRAINING_ROWS:]
one_of_each = [np.flatnonzero(digits[TRAINING_ROWS:] == digit)[0] for digit in range(10)]
np.save(HERE / "images.npy", held_out[one_of_each])
