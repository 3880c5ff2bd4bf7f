"""Fails unless the predictions in predictions.csv are TensorFlow's."""

import csv

import numpy as np
import tensorflow as tf


def column(path: str, name: str) -> list[str]:
    with open(path, newline="", encoding="utf-8") as file:
        return [row[name] for row in csv.DictReader(file)]


model = tf.saved_model.load("model")
theirs = model.signatures["serving_default"](text=tf.constant(column("reviews.csv", "text")))

np.testing.assert_array_equal(column("predictions.csv", "label"), [label.decode() for label in theirs["label"].numpy()])
np.testing.assert_allclose([float(cell) for cell in column("predictions.csv", "confidence")], theirs["confidence"], atol=1e-5)
print("TensorFlow predicts the same.")
