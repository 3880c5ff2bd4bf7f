"""Trains a classifier on made-up restaurant reviews, and exports it with its vocabulary inside."""

import itertools

import keras
import numpy as np
import tensorflow as tf
from keras import layers

keras.utils.set_random_seed(1)

SUBJECTS = ["The soup was", "Our waiter was", "The bread is", "Dessert was", "The coffee is", "Everything was"]
DEGREES = ["", "really", "quite", "simply", "always"]
VERDICTS = {
    "negative": ["awful", "cold", "stale", "rude", "bland", "slow", "terrible", "overpriced"],
    "positive": ["lovely", "fresh", "friendly", "delicious", "perfect", "quick", "wonderful", "excellent"],
}

sentences, labels = [], []
for label, verdicts in enumerate(VERDICTS.values()):
    for words in itertools.product(SUBJECTS, DEGREES, verdicts):
        sentences.append(" ".join(words))
        labels.append(label)

vectorize = layers.TextVectorization(output_mode="multi_hot")
vectorize.adapt(sentences)
classifier = keras.Sequential([keras.Input([vectorize.vocabulary_size()]), layers.Dense(2, activation="softmax")])
classifier.compile(keras.optimizers.Adam(0.05), "sparse_categorical_crossentropy")
classifier.fit(vectorize(sentences), np.array(labels), epochs=10, verbose=0)


def serve(text: tf.Tensor) -> dict[str, tf.Tensor]:
    scores = classifier(vectorize(text))
    label = tf.gather(list(VERDICTS), tf.argmax(scores, axis=1))
    return {"confidence": tf.reduce_max(scores, axis=1), "label": label}


archive = keras.export.ExportArchive()
archive.track(vectorize)
archive.track(classifier)
archive.add_endpoint("serve", serve, input_signature=[tf.TensorSpec([None], tf.string, name="text")])
archive.write_out("model", verbose=False)
