"""Loads rondel's checkpoint into TensorFlow, and fails unless both predict alike and well."""

import numpy as np
import tensorflow as tf

model = tf.saved_model.load("model")
tf.train.Checkpoint(model).read("trained/digits").assert_existing_objects_matched().expect_partial()
theirs = model.signatures["predict"](images=np.load("test-images.npy"))

with np.load("predictions.npz") as ours:
    np.testing.assert_allclose(ours["probabilities"], theirs["probabilities"], atol=1e-5)
    accuracy = np.mean(ours["digit"] == np.load("test-labels.npy"))
print(f"TensorFlow predicts the same. Accuracy: {accuracy:.1%}")
if accuracy < 0.88:
    raise SystemExit("The model has not learnt the digits.")
