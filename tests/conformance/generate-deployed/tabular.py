"""Tabular models and recommenders: `tf.Example`, tables, and sparse and ragged features."""

from pathlib import Path

import numpy as np
import tensorflow as tf

from draw import WORDS, Draw, strings
from model import Group, Model, Tensors, traced

GROUP = Group("tabular")


def examples(draw: Draw, count: int) -> np.ndarray:
    """Serialized Examples. Every other one lacks `rating`; `user` sorts last and is text, so none ends in NUL."""
    rows = []
    for row in range(count):
        example = tf.train.Example()
        feature = example.features.feature
        feature["dense"].float_list.value.extend(draw.floats(3))
        feature["clicks"].int64_list.value.extend(draw.ints(20, row % 4))
        feature["tags"].bytes_list.value.extend(draw.words(1 + row % 3))
        feature["user"].bytes_list.value.extend(draw.words(1))
        if row % 2:
            feature["rating"].float_list.value.extend(draw.floats(1))
        rows.append(example.SerializeToString(deterministic=True))
    return strings(rows)


def index_of(words: list[str]) -> tf.lookup.StaticHashTable:
    """A table from each word to its place, and from any other to the place after the last."""
    return tf.lookup.StaticHashTable(tf.lookup.KeyValueTensorInitializer(words, np.arange(len(words))), len(words))


@GROUP
def example_dense(draw: Draw) -> Model:
    """A regression on fixed-length features, one of which has a default."""
    weights = draw.variable(4, 1)
    schema = {"dense": tf.io.FixedLenFeature([3], tf.float32), "rating": tf.io.FixedLenFeature([1], tf.float32, [2.5])}

    def serve(examples: tf.Tensor) -> Tensors:
        parsed = tf.io.parse_example(examples, schema)
        return {"score": tf.concat([parsed["dense"], parsed["rating"]], 1) @ weights}

    return traced(serve, {"examples": examples(draw, 6)}, weights)


@GROUP
def example_sparse(draw: Draw) -> Model:
    """Variable-length features, some empty, embedded with each combiner."""
    table = draw.variable(20, 4)

    def serve(examples: tf.Tensor) -> Tensors:
        clicks = tf.io.parse_example(examples, {"clicks": tf.io.VarLenFeature(tf.int64)})["clicks"]
        means = {how: tf.nn.safe_embedding_lookup_sparse(table, clicks, combiner=how) for how in ("sum", "mean", "sqrtn")}
        return means | {"padded": tf.sparse.to_dense(clicks, -1)}

    return traced(serve, {"examples": examples(draw, 6)}, table)


@GROUP
def example_ragged(draw: Draw) -> Model:
    """Ragged tags, hashed, embedded and summed."""
    table = draw.variable(16, 4)

    def serve(examples: tf.Tensor) -> Tensors:
        tags = tf.io.parse_example(examples, {"tags": tf.io.RaggedFeature(tf.string)})["tags"]
        vectors = tf.nn.embedding_lookup(table, tf.strings.to_hash_bucket_fast(tags, 16))
        return {"sum": tf.reduce_sum(vectors, 1), "tags": tags.to_tensor("-")}

    return traced(serve, {"examples": examples(draw, 6)}, table)


@GROUP
def csv_lines(draw: Draw) -> Model:
    """Lines of CSV, with a quoted field and an empty one."""
    weights, colours = draw.variable(2, 1), index_of(["red", "pale, blue"])

    def serve(lines: tf.Tensor) -> Tensors:
        size, count, colour = tf.io.decode_csv(lines, [0.0, "7", ""])
        return {"score": tf.stack([size, tf.strings.to_number(count)], 1) @ weights, "colour": colours.lookup(colour)}

    rests = ["3,red", ',"pale, blue"', "12,green"]
    return traced(serve, {"lines": strings(f"{x:.3f},{rest}" for x, rest in zip(draw.floats(3), rests))}, weights, colours)


@GROUP
def vocabulary_asset(draw: Draw) -> Model:
    """A vocabulary read from the model's assets, with buckets for unknown words."""
    Path("vocabulary.txt").write_text("\n".join(WORDS[:12]) + "\n", encoding="utf-8")
    index = tf.lookup.TextFileIndex
    lines = tf.lookup.TextFileInitializer("vocabulary.txt", tf.string, index.WHOLE_LINE, tf.int64, index.LINE_NUMBER)
    vocabulary, table = tf.lookup.StaticVocabularyTable(lines, 3), draw.variable(15, 4)
    return traced(lambda x: {"vector": tf.gather(table, vocabulary.lookup(x))}, {"x": draw.words(10)}, vocabulary, table)


@GROUP
def mutable_table(draw: Draw) -> Model:
    """Per-user offsets in a mutable table, which the checkpoint holds."""
    offsets = tf.lookup.experimental.MutableHashTable(tf.int64, tf.float32, 0.0)
    offsets.insert(np.arange(0, 12, 2), draw.floats(6))
    return traced(lambda user: {"offset": offsets.lookup(user)}, {"user": draw.ints(12, 8)}, offsets)


@GROUP
def retrieval_by_id(draw: Draw) -> Model:
    """Two towers and a brute-force top-k, from a user's number to titles."""
    users, items, titles = draw.variable(10, 8), draw.variable(len(WORDS), 8), tf.Variable(WORDS)

    def serve(user: tf.Tensor) -> Tensors:
        best = tf.math.top_k(tf.matmul(tf.math.l2_normalize(tf.gather(users, user), 1), items, transpose_b=True), 3)
        return {"scores": best.values, "titles": tf.gather(titles, best.indices)}

    return traced(serve, {"user": draw.ints(10, 4)}, users, items, titles)


@GROUP
def retrieval_by_name(draw: Draw) -> Model:
    """Top-k retrieval from a user's name, by a static table."""
    names, users, items = index_of(WORDS[:9]), draw.variable(10, 8), draw.variable(30, 8)

    def serve(user: tf.Tensor) -> Tensors:
        best = tf.math.top_k(tf.einsum("bd,nd->bn", tf.gather(users, names.lookup(user)), items), 3)
        return {"scores": best.values, "items": best.indices}

    return traced(serve, {"user": draw.words(4)}, names, users, items)


@GROUP
def embedding_bags(draw: Draw) -> Model:
    """Padded ids made sparse, for `embedding_lookup_sparse` without weights."""
    table = draw.variable(20, 4)

    def serve(ids: tf.Tensor) -> Tensors:
        return {"mean": tf.nn.embedding_lookup_sparse(table, tf.sparse.from_dense(ids), None, combiner="mean")}

    return traced(serve, {"ids": draw.tokens(20, 5, 6)}, table)


@GROUP
def sparse_signature(draw: Draw) -> Model:
    """A linear model whose signature takes a `SparseTensor`, which is fed as its three parts."""
    module = tf.Module()
    module.weights = draw.variable(12, 2)
    spec = tf.SparseTensorSpec([None, 12], tf.float32)
    serve = tf.function(lambda x: {"score": tf.sparse.sparse_dense_matmul(x, module.weights)}, input_signature=[spec])
    x = tf.sparse.from_dense(np.maximum(draw.floats(4, 12) - 0.5, 0))
    feeds = {"x": x.indices.numpy(), "x_1": x.values.numpy(), "x_2": x.dense_shape.numpy()}
    return Model(lambda folder: tf.saved_model.save(module, str(folder), serve), feeds)


@GROUP
def ragged_signature(draw: Draw) -> Model:
    """A mean of embeddings whose signature takes a `RaggedTensor`, which is fed as its values and row splits."""
    module = tf.Module()
    module.table = draw.variable(12, 4)
    spec = tf.RaggedTensorSpec([None, None], tf.int64)
    serve = tf.function(lambda x: {"mean": tf.reduce_mean(tf.gather(module.table, x), 1)}, input_signature=[spec])
    feeds = {"x": draw.ints(12, 9), "x_1": np.array([0, 2, 3, 7, 9])}
    return Model(lambda folder: tf.saved_model.save(module, str(folder), serve), feeds)
