"""Recurrent models, attention and text generation."""

from collections.abc import Callable

import keras
import numpy as np
import tensorflow as tf
from keras import layers

from draw import Draw
from model import Group, Model, Tensors, functional, stack, traced

GROUP = Group("sequences")
VOCABULARY, WIDTH, LENGTH = 20, 8, 8


def generator(draw: Draw, choose: Callable[[tf.Tensor, tf.Tensor], tf.Tensor], store: Callable[..., tf.Tensor]) -> Model:
    """A decoder of one layer. `choose(logits, step)` gives a token, and `store(cache, row, step)` the next cache."""
    table, places, projection = draw.variable(VOCABULARY, WIDTH), draw.variable(LENGTH, WIDTH), draw.variable(WIDTH, 3 * WIDTH)

    def serve(token: tf.Tensor) -> Tensors:
        keys = values = tf.zeros([LENGTH, tf.shape(token)[0], WIDTH])
        tokens = tf.TensorArray(tf.int32, 0, dynamic_size=True)
        for step in tf.range(LENGTH):
            x = tf.gather(table, token) + places[step]
            query, key, value = tf.split(x @ projection, 3, 1)
            keys, values = store(keys, key, step), store(values, value, step)
            scores = tf.where(tf.range(LENGTH) <= step, tf.einsum("bd,tbd->bt", query, keys), -1e9)
            x += tf.nn.gelu(tf.einsum("bt,tbd->bd", tf.nn.softmax(scores), values))
            token = tf.reshape(choose(tf.matmul(x, table, transpose_b=True), step), [-1])
            tokens = tokens.write(step, token)
        return {"tokens": tf.transpose(tokens.stack()), "keys": keys}

    return traced(serve, {"token": draw.ints(VOCABULARY, 3, dtype=np.int32)}, table, places, projection)


def greedy(logits: tf.Tensor, _step: tf.Tensor) -> tf.Tensor:
    return tf.argmax(logits, 1, tf.int32)


def scatter(cache: tf.Tensor, row: tf.Tensor, step: tf.Tensor) -> tf.Tensor:
    return tf.tensor_scatter_nd_update(cache, [[step]], row[None])


@GROUP
def masked_gru(draw: Draw) -> Model:
    """A GRU and a simple RNN over padded rows."""

    def body(ids: keras.KerasTensor) -> keras.KerasTensor:
        mask = keras.ops.not_equal(ids, 0)
        states = layers.GRU(6, return_sequences=True)(layers.Embedding(VOCABULARY, WIDTH)(ids), mask=mask)
        return layers.SimpleRNN(4)(states, mask=mask)

    return functional(body, {"ids": draw.tokens(VOCABULARY, 4, LENGTH)})


@GROUP
def masked_bidirectional(draw: Draw) -> Model:
    """A tagger: a bidirectional LSTM over padded rows."""
    tagger = layers.Bidirectional(layers.LSTM(5, return_sequences=True)), layers.TimeDistributed(layers.Dense(3, "softmax"))
    return stack(draw.tokens(VOCABULARY, 4, LENGTH), layers.Embedding(VOCABULARY, WIDTH, mask_zero=True), *tagger)


@GROUP
def transformer(draw: Draw) -> Model:
    """A block with padding and causal masks, and each of Keras's kinds of attention."""

    def body(ids: keras.KerasTensor) -> keras.KerasTensor:
        x = layers.Embedding(VOCABULARY, WIDTH, mask_zero=True, embeddings_initializer="glorot_normal")(ids)
        x = layers.LayerNormalization()(x + layers.MultiHeadAttention(2, 4)(x, x, use_causal_mask=True))
        x = layers.RMSNormalization()(x + layers.GroupQueryAttention(4, 4, 2)(x, x))
        return layers.Dense(3, "gelu")(layers.AdditiveAttention()([x, layers.Attention(use_scale=True)([x, x])]))

    return functional(body, {"ids": draw.tokens(VOCABULARY, 3, LENGTH)})


@GROUP
def generate_greedy(draw: Draw) -> Model:
    """Greedy generation, with a cache that a scatter updates."""
    return generator(draw, greedy, scatter)


@GROUP
def generate_slice_update(draw: Draw) -> Model:
    """Greedy generation, with a cache that `keras.ops.slice_update` updates, as KerasHub's decoders do."""
    return generator(draw, greedy, lambda cache, row, step: keras.ops.slice_update(cache, [step, 0, 0], row[None]))


@GROUP
def generate_nucleus(draw: Draw) -> Model:
    """Seeded sampling from the likeliest tokens that make up 90%."""
    seed = draw.seed()

    def sample(logits: tf.Tensor, step: tf.Tensor) -> tf.Tensor:
        ranked, order = tf.math.top_k(logits, VOCABULARY)
        kept = tf.where(tf.cumsum(tf.nn.softmax(ranked), 1, exclusive=True) < 0.9, ranked, -np.inf)
        return tf.gather(order, tf.random.stateless_categorical(kept, 1, [seed, step]), batch_dims=1)

    return generator(draw, sample, scatter)
