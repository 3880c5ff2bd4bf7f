"""The ways in which people combine ragged, sparse and complex tensors and tables, in TensorFlow 1 and 2."""

from collections.abc import Callable
from pathlib import Path

import numpy as np
import tensorflow as tf
import tensorflow.compat.v1 as tf1
from tensorflow.python.feature_column import feature_column as columns_v1

from draw import WORDS, Draw, strings
from model import Feeds, Group, Model, Tensors, dtype_of, traced

GROUP = Group("idioms")


def from_session(body: Callable[..., Tensors], feeds: Feeds) -> Model:
    """A SavedModel as TensorFlow 1 writes it, whose main op fills the tables."""

    def save(folder: Path) -> None:
        with tf.Graph().as_default(), tf1.Session() as session:
            tf1.set_random_seed(1)
            inputs = {name: tf1.placeholder(dtype_of(array), [None, *array.shape[1:]]) for name, array in feeds.items()}
            outputs = body(**inputs)
            session.run(tf1.global_variables_initializer())
            tf1.saved_model.simple_save(session, str(folder), inputs, outputs, tf1.tables_initializer())

    return Model(save, feeds)


def parts(**values: tf.Tensor) -> Tensors:
    """Complex results as pairs of real numbers."""
    return {name: tf.stack([tf.math.real(z), tf.math.imag(z)], -1) for name, z in values.items()}


@GROUP
def ragged_map(draw: Draw) -> Model:
    """`tf.map_fn` from and to ragged tensors, and a gradient through it."""

    def serve(text: tf.Tensor) -> Tensors:
        words = tf.strings.split(text)
        lengths = tf.cast(tf.strings.length(words), tf.float32)
        spec = tf.RaggedTensorSpec([None], tf.float32, ragged_rank=0)
        with tf.GradientTape() as tape:
            tape.watch(lengths.values)
            sums = tf.map_fn(lambda row: tf.cumsum(row * row), lengths, fn_output_signature=spec)
            total = tf.reduce_sum(sums.values)
        letters = tf.map_fn(tf.strings.bytes_split, words, fn_output_signature=tf.RaggedTensorSpec([None, None], tf.string))
        return {
            "sums": sums.to_tensor(),
            "slopes": tape.gradient(total, lengths.values),
            "longest": tf.map_fn(tf.reduce_max, lengths, fn_output_signature=tf.float32),
            "letters": letters.nested_row_lengths()[1],
        }

    return traced(serve, {"text": draw.sentences(4)})


@GROUP
def ragged_algebra(draw: Draw) -> Model:
    """Ragged tensors sliced, joined, masked, broadcast and reduced."""

    def serve(ids: tf.Tensor) -> Tensors:
        rows = tf.RaggedTensor.from_tensor(ids, padding=0)
        results = {
            "tail": rows[:, 1:],
            "reversed": tf.reverse(rows, [1]),
            "joined": tf.concat([rows, rows + 1], 1),
            "stacked": tf.stack([rows, rows], 1),
            "masked": tf.ragged.boolean_mask(rows, rows > 4),
            "centred": rows - tf.reduce_min(rows, 1, keepdims=True),
            "picked": tf.gather(rows, [2, 0]),
            "tiled": tf.tile(rows, [1, 2]),
            "chosen": tf.where(rows % 2 == 0, rows, -rows),
            "ranges": tf.ragged.range(rows.row_lengths()),
            "back": tf.RaggedTensor.from_sparse(rows.to_sparse()),
        }
        dense = {name: result.to_tensor() for name, result in results.items()}
        return dense | {"columns": tf.reduce_mean(rows, 0), "counts": tf.math.bincount(rows, axis=-1)}

    return traced(serve, {"ids": draw.tokens(9, 4, 6)})


@GROUP
def sparse_gradients(draw: Draw) -> Model:
    """Gradients through sparse sums, slices, products and embeddings, and `tf.map_fn` over sparse rows."""
    weights = draw.variable(5, 3)

    def serve(x: tf.Tensor) -> Tensors:
        pattern = tf.sparse.from_dense(tf.nn.relu(x))
        with tf.GradientTape() as tape:
            tape.watch(pattern.values)
            filled, _ = tf.sparse.fill_empty_rows(tf.sparse.add(pattern, pattern.with_values(2 * pattern.values)), 1.0)
            turned = tf.sparse.softmax(tf.sparse.transpose(tf.sparse.slice(filled, [0, 1], [3, 4])))
            bags = tf.nn.safe_embedding_lookup_sparse(weights, pattern.with_values(pattern.indices[:, 1]), pattern)
            loss = tf.reduce_sum(tf.sparse.sparse_dense_matmul(filled, weights) * bags) + tf.reduce_sum(turned.values**2)
        slopes = tape.gradient(loss, [pattern.values, weights])
        sums = tf.map_fn(tf.sparse.reduce_sum, pattern, fn_output_signature=tf.float32)
        return {"loss": loss, "values": slopes[0], "weights": tf.convert_to_tensor(slopes[1]), "sums": sums}

    return traced(serve, {"x": draw.floats(4, 5)}, weights)


@GROUP
def complex_state(draw: Draw) -> Model:
    """Complex numbers in constants, variables, loops and gradients, and through the ops that move data."""
    gain = tf.Variable(draw.floats(4) + np.complex64(1j) * draw.floats(4))

    def serve(x: tf.Tensor) -> Tensors:
        z = tf.complex(x, tf.reverse(x, [1])) + tf.constant([1 + 2j, 0, -1j, 3], tf.complex64)
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(tf.abs(tf.signal.fft(z * gain))[:, 1:] * tf.abs(tf.gather(gain, [0, 0, 2])))
        gain.assign_sub(0.01 * tape.gradient(loss, gain))
        return {"bits": tf.bitcast(z, tf.float32)} | parts(
            gain=gain.read_value(),
            chosen=tf.where(x > 0, z, tf.zeros_like(z)),
            padded=tf.pad(z[::-1, 1::2], [[0, 1], [2, 0]]),
            scanned=tf.scan(lambda total, row: total * 0.5j + row, z),
            gram=tf.matmul(z, z, adjoint_b=True) + tf.eye(3, dtype=tf.complex64),
            scattered=tf.tensor_scatter_nd_add(z, [[1], [1]], z[:2]),
        )

    return traced(serve, {"x": draw.floats(3, 4)}, gain, steps=2)


@GROUP
def exact_jpeg(draw: Draw) -> Model:
    """Every level of a JPEG file, by each way to decode it, and after a round through the encoder."""

    def serve(pixels: tf.Tensor) -> Tensors:
        file = tf.io.encode_jpeg(pixels)
        ways = {"ratio": 2, "fancy_upscaling": False, "dct_method": "INTEGER_ACCURATE", "channels": 1}
        decoded = {name: tf.io.decode_jpeg(file, **{name: value}) for name, value in ways.items()}
        return decoded | {"bytes": file, "plain": tf.io.decode_image(file), "worse": tf.image.adjust_jpeg_quality(pixels, 20)}

    return traced(serve, {"pixels": draw.picture(21, 30)})


@GROUP
def unwritten_rules(draw: Draw) -> Model:
    """What TensorFlow's kernels do where their documents say nothing."""

    def serve(x: tf.Tensor, words: tf.Tensor) -> Tensors:
        beams, scores = tf.nn.ctc_beam_search_decoder(x, [7] * 40, beam_width=2, top_paths=2)
        z = tf.complex(x[0, 0], x[0, 1])
        poles = tf.constant([0.0, -1.0]) + 0 * x[0, 0, 0]
        prefixes = tf.strings.substr(" ".join(WORDS * 3), [0] * 260, list(range(260)))
        slopes = tf.raw_ops.TanhGrad(y=z, dy=z), tf.raw_ops.SigmoidGrad(y=z, dy=z)
        return parts(slopes=tf.stack(slopes), products=tf.math.cumprod(z)) | {
            "beams": tf.sparse.to_dense(beams[1]),
            "scores": scores,
            "poles": tf.stack([tf.math.digamma(poles), tf.math.special.expint(poles), tf.math.special.bessel_k0(poles)]),
            "banded": tf.linalg.banded_triangular_solve(x[0, :2] + 6, x[1, :3], lower=False),
            "area": tf.raw_ops.ResizeArea(images=x[:1, :1, :, None], size=[2, 2], align_corners=True),
            "boxes": tf.raw_ops.DrawBoundingBoxes(images=x[:1, :6, :, None], boxes=[[[0, 0, 1, 1], [0.2, 0, 0.8, 1]]]),
            "poisson": tf.random.stateless_poisson([4, 3], [1, 2], 20 * tf.abs(x[0, 0])),
            "candidates": tf.random.uniform_candidate_sampler([[1]], 1, 5, True, 1000, seed=3).sampled_candidates,
            "fingerprints": tf.strings.to_hash_bucket_fast(prefixes, 2**62),
            "unsplit": tf.raw_ops.StringSplitV2(input=words, sep="", maxsplit=0).values,
            "joined": tf.strings.unsorted_segment_join(words, [0, 0, 0], 1, "|"),
            "noncharacter": tf.strings.unicode_encode([0xFFFE], "UTF-8"),
            "serialised": tf.io.encode_base64([tf.io.serialize_tensor(part) for part in (x[0, 0, 0], x[:0])]),
        }

    return traced(serve, {"x": 2 * draw.floats(7, 40, 3), "words": strings(["", " a b", "c"])})


@GROUP
def dense_table(draw: Draw) -> Model:
    """A dense table of vectors that is restored with entries, and then grows and shrinks."""
    table = tf.lookup.experimental.DenseHashTable(tf.string, tf.float32, [0.0, 0.0], "<empty>", "<gone>", 8)
    table.insert(tf.constant(WORDS[:9]), draw.floats(9, 2))
    table.remove(tf.constant(WORDS[:2]))

    def serve(words: tf.Tensor) -> Tensors:
        found = table.lookup(words)
        table.insert(words, found + 1)
        table.remove(words[:1])
        return {"found": found, "size": table.size()}

    return traced(serve, {"words": draw.words(7)}, table, steps=3)


@GROUP
def session_vocabulary(draw: Draw) -> Model:
    """A vocabulary in an asset, with buckets for other words, and a mutable table under a saver."""
    Path("words.txt").write_text("\n".join(WORDS[:12]))
    vectors = draw.floats(15, 3)

    def serve(words: tf.Tensor) -> Tensors:
        table = tf1.lookup.StaticVocabularyTable(tf.lookup.TextFileInitializer("words.txt", tf.string, -2, tf.int64, -1), 3)
        names = tf1.lookup.StaticHashTable(tf.lookup.TextFileInitializer("words.txt", tf.int64, -1, tf.string, -2), "?")
        seen = tf.lookup.experimental.MutableHashTable(tf.string, tf.int64, -1)
        tf1.get_default_session().run(seen.insert(WORDS[:5], np.arange(5)))
        ids = table.lookup(words)
        embedded = tf.gather(tf1.Variable(vectors, use_resource=False), ids)
        return {"embedded": embedded, "names": names.lookup(ids), "seen": seen.lookup(words)}

    return from_session(serve, {"words": draw.words(4, 3)})


@GROUP
def feature_columns(draw: Draw) -> Model:
    """An Estimator's wide and deep model on Examples."""
    fc = tf.feature_column
    age = fc.numeric_column("age")
    word = fc.categorical_column_with_vocabulary_list("word", WORDS[:8], num_oov_buckets=2)
    decade = fc.bucketized_column(age, [-1.0, 0.0, 1.0])
    hashed = fc.categorical_column_with_hash_bucket("id", 7, tf.int64)
    wide = [word, decade, fc.crossed_column([word, decade], 11), fc.categorical_column_with_identity("id", 9)]
    deep = [age, fc.indicator_column(word), fc.embedding_column(hashed, 3, combiner="sqrtn")]

    def serve(examples: tf.Tensor) -> Tensors:
        features = tf.io.parse_example(examples, fc.make_parse_example_spec(wide + deep))
        with tf1.variable_scope("wide", partitioner=tf1.fixed_size_partitioner(2)):
            bags = columns_v1.input_layer(features, [fc.embedding_column(column, 2) for column in wide])
        return {"wide": bags, "deep": columns_v1.input_layer(features, deep)}

    def example(count: int) -> bytes:
        feature = {
            "age": {"float_list": {"value": draw.floats(1)}},
            "id": {"int64_list": {"value": 1 + draw.ints(8, count)}},
            "word": {"bytes_list": {"value": draw.words(1 + count).tolist()}},
        }
        return tf.train.Example(features={"feature": feature}).SerializeToString(deterministic=True)

    return from_session(serve, {"examples": strings(map(example, [2, 0, 1, 3]))})
