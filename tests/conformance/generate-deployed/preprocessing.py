"""Models that hold their own preprocessing: Keras's layers, and `tf.strings`."""

from typing import Any

import keras
import numpy as np
import tensorflow as tf
from keras import layers

from draw import WORDS, Draw, strings
from model import Group, Model, Tensors, functional, stack, traced

GROUP = Group("preprocessing")


def vectorized(draw: Draw, *head: keras.Layer, **options: Any) -> Model:
    """An adapted `TextVectorization`, followed by `head`."""
    vectorize = layers.TextVectorization(**options)
    vectorize.adapt(draw.sentences(40))
    return stack(draw.sentences(5)[:, None], vectorize, *head)


@GROUP
def text_ids(draw: Draw) -> Model:
    """The sentiment classifier of the tutorials: raw text, word ids, an embedding and a mean."""
    head = layers.Embedding(16, 4), layers.GlobalAveragePooling1D(), layers.Dense(1, "sigmoid")
    return vectorized(draw, *head, max_tokens=16, output_sequence_length=8)


@GROUP
def text_multi_hot(draw: Draw) -> Model:
    """A bag of words."""
    return vectorized(draw, layers.Dense(3), max_tokens=16, output_mode="multi_hot")


@GROUP
def text_bigram_counts(draw: Draw) -> Model:
    """Counts of words and of pairs of words."""
    return vectorized(draw, layers.Dense(3), max_tokens=64, output_mode="count", ngrams=2)


@GROUP
def text_tf_idf(draw: Draw) -> Model:
    """Counts of words, weighed by their rarity."""
    return vectorized(draw, layers.Dense(3), max_tokens=16, output_mode="tf_idf")


@GROUP
def text_characters(draw: Draw) -> Model:
    """Ids of UTF-8 characters."""
    return vectorized(draw, split="character", standardize="lower", output_sequence_length=24)


@GROUP
def string_lookup(draw: Draw) -> Model:
    """A category's embedding, with two buckets for unknown names."""
    lookup = layers.StringLookup(vocabulary=WORDS[:10], num_oov_indices=2)
    return stack(draw.words(8, 1), lookup, layers.Embedding(12, 4))


@GROUP
def string_lookup_one_hot(draw: Draw) -> Model:
    """A category as a one-hot vector, with one place for unknown names."""
    return stack(draw.words(8, 1), layers.StringLookup(vocabulary=WORDS[:10], output_mode="one_hot"), layers.Dense(2))


@GROUP
def label_names(draw: Draw) -> Model:
    """A classifier that answers with its class's name, by an inverted lookup."""
    names = layers.StringLookup(vocabulary=WORDS[:5], invert=True, num_oov_indices=0)
    return functional(lambda x: names(keras.ops.argmax(layers.Dense(5)(x), -1)), {"x": draw.floats(6, 4)})


@GROUP
def integer_lookup(draw: Draw) -> Model:
    """Sparse ids, such as postcodes, as a multi-hot vector."""
    lookup = layers.IntegerLookup(vocabulary=[3, 5, 8, 13, 17], output_mode="multi_hot")
    return stack(draw.ints(20, 6, 3), lookup, layers.Dense(2))


@GROUP
def hashing(draw: Draw) -> Model:
    """The hashing trick on strings of many lengths and on integers, with and without a salt."""

    def body(text: keras.KerasTensor, number: keras.KerasTensor) -> dict[str, keras.KerasTensor]:
        hashes = {"plain": layers.Hashing(1000)(text), "salted": layers.Hashing(1000, salt=[133, 137])(text)}
        return hashes | {"integer": layers.Hashing(1000)(number)}

    lengths = [0, 1, 3, 4, 7, 8, 16, 17, 32, 33, 64, 65, 200]
    text = strings(b"".join(draw.words(200))[:length] for length in lengths)
    return functional(body, {"text": text[:, None], "number": draw.ints(10**12, len(text), 1) - 10**11})


@GROUP
def hashed_crossing(draw: Draw) -> Model:
    """The cross of a string and an integer, as in a wide and deep model."""
    feeds = {"city": draw.words(8, 1), "hour": draw.ints(24, 8, 1)}
    return functional(lambda city, hour: layers.HashedCrossing(50)((city, hour)), feeds)


@GROUP
def category_encoding(draw: Draw) -> Model:
    """Ids as one-hot vectors, multi-hot vectors and counts."""
    modes = "one_hot", "multi_hot", "count"
    return functional(lambda x: {mode: layers.CategoryEncoding(6, mode)(x) for mode in modes}, {"x": draw.ints(6, 5, 4)})


@GROUP
def numeric_features(draw: Draw) -> Model:
    """Adapted `Normalization` and `Discretization`."""
    normalize, discretize = layers.Normalization(), layers.Discretization(num_bins=4)
    for layer in normalize, discretize:
        layer.adapt(3 + 2 * draw.floats(64, 3))
    return functional(lambda x: {"normal": normalize(x), "bin": discretize(x)}, {"x": 3 + 2 * draw.floats(6, 3)})


@GROUP
def feature_space(draw: Draw) -> Model:
    """Keras's structured-data classifier: a `FeatureSpace` with each kind of column and a cross."""

    def rows(count: int) -> dict[str, np.ndarray]:
        numbers = {"age": draw.floats(count, 1), "income": draw.floats(count, 1)}
        return numbers | {"job": draw.words(count, 1), "rooms": draw.ints(5, count, 1)}

    kinds = {
        "age": "float_discretized",
        "income": "float_normalized",
        "job": "string_categorical",
        "rooms": "integer_categorical",
    }
    space = keras.utils.FeatureSpace(kinds, crosses=[("age", "job")], crossing_dim=8, num_discretization_bins=4)
    space.adapt(tf.data.Dataset.from_tensor_slices(rows(32)).batch(32))
    model = keras.Model(space.get_inputs(), layers.Dense(1, "sigmoid")(space.get_encoded_features()))
    feeds = {name: array.astype(np.int32) if name == "rooms" else array for name, array in rows(6).items()}
    return Model(lambda folder: model.export(str(folder), verbose=False), feeds)


@GROUP
def string_cleanup(draw: Draw) -> Model:
    """Text cleaned by hand with `tf.strings`."""

    def serve(text: tf.Tensor) -> Tensors:
        clean = tf.strings.strip(tf.strings.regex_replace(tf.strings.lower(text), r"[^\w ]+", " "))
        words = tf.strings.split(clean)
        return {
            "joined": tf.strings.reduce_join(words.to_tensor(), 1, separator="_"),
            "length": tf.strings.length(text, unit="UTF8_CHAR"),
            "prefix": tf.strings.substr(clean, 0, 3),
            "words": tf.strings.as_string(words.row_lengths()),
        }

    return traced(serve, {"text": draw.sentences(5)})
