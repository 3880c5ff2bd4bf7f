"""Examples, CSV records and raw bytes."""

import gzip
import zlib

import numpy as np
import tensorflow as tf

from .draw import Arguments, Draw, inputs, ops, text

KINDS = {"f": tf.float32, "i": tf.int64, "s": tf.string}


def feature(d: Draw, key: str, count: int) -> tf.train.Feature:
    dtype = KINDS[key[0]]
    kind = {tf.float32: "float_list", tf.int64: "int64_list", tf.string: "bytes_list"}[dtype]
    return tf.train.Feature(**{kind: {"value": d.tensor([count], True, dtype).tolist()}})


def features(d: Draw) -> tf.train.Features:
    """Those whose keys end in 2 have so many values. Any may be missing."""
    counts = {kind + suffix: 2 if suffix == "2" else d.of(0, 2, 4) for kind in KINDS for suffix in ("2", "any", "more")}
    return tf.train.Features(feature={key: feature(d, key, n) for key, n in counts.items() if d.rng.random() < 0.85})


def wanted(d: Draw, suffix: str) -> tuple[list[str], list[tf.DType]]:
    kinds = list(d.rng.permutation(list(KINDS))[: d.of(1, 2)])
    return [kind + suffix for kind in kinds], [KINDS[kind] for kind in kinds]


@ops("ParseExample ParseExampleV2 ParseSingleExample")
def examples(d: Draw, op: str) -> Arguments:
    shape = {"ParseExample": [d.size()], "ParseSingleExample": []}.get(op, d.of([], [d.size()], [3]))
    serialized = d.strings(shape, lambda: tf.train.Example(features=features(d)).SerializeToString())
    sparse_keys, sparse_types = wanted(d, "any")
    is_padded = d.flag()
    dense_keys, dense_types = wanted(d, "2")
    shapes = [d.of([None], [None, 2]) if is_padded else d.of([2], [1, 2]) for _ in dense_keys]
    defaults = [d.tensor([] if is_padded else d.of(dims, dims, [0]), dtype=dtype) for dims, dtype in zip(shapes, dense_types)]
    if op == "ParseSingleExample":
        return inputs(op, serialized, defaults, len(sparse_keys), sparse_keys, dense_keys, sparse_types, shapes)
    if op == "ParseExample":
        keys = [*map(text, sparse_keys)], [*map(text, dense_keys)]
        return inputs(op, serialized, text([]), *keys, defaults, sparse_types, shapes)
    ragged_keys, ragged_types = wanted(d, "more") if shape else ([], [])  # TensorFlow gives one Example no splits.
    keys = map(text, ([], sparse_keys, dense_keys, ragged_keys))
    splits = [d.of(tf.int32, tf.int64) for _ in ragged_keys]
    return inputs(op, serialized, *keys, defaults, len(sparse_keys), sparse_types, ragged_types, splits, shapes)


@ops("ParseSequenceExampleV2")
def sequences(d: Draw, op: str) -> Arguments:
    def example() -> bytes:
        keys = [kind + suffix for kind in KINDS for suffix in ("2", "any", "more") if not d.seldom()]
        lists = {key: {"feature": [feature(d, key, 2 if "2" in key else d.size()) for _ in range(d.size())]} for key in keys}
        return tf.train.SequenceExample(context=features(d), feature_lists={"feature_list": lists}).SerializeToString()

    arguments: Arguments = {"serialized": d.strings(d.of([], [1], [3]), example), "debug_name": text([])}
    for part in ("context", "feature_list"):
        (sparse, sparse_types), (dense, dense_types), (ragged, ragged_types) = (wanted(d, it) for it in ("any", "2", "more"))
        if not arguments["serialized"].shape:
            ragged, ragged_types = [], []  # TensorFlow leaves the splits of one Example uninitialised.
        arguments |= {f"{part}_sparse_keys": text(sparse), f"{part}_sparse_types": sparse_types, f"N{part}_sparse": len(sparse)}
        arguments |= {f"{part}_dense_keys": text(dense), f"{part}_dense_shapes": [[2]] * len(dense)}
        arguments |= {f"{part}_ragged_keys": text(ragged), f"{part}_ragged_value_types": ragged_types}
        arguments |= {f"{part}_ragged_split_types": [d.of(tf.int32, tf.int64) for _ in ragged]}
        if part == "context":
            arguments["context_dense_defaults"] = [d.tensor([2], dtype=dtype) for dtype in dense_types]
    arguments |= {"feature_list_dense_types": dense_types, "Nfeature_list_dense": len(dense)}
    return arguments | {"feature_list_dense_missing_assumed_empty": d.mask([len(dense)])}


@ops("DecodeCSV")
def csv(d: Draw, op: str) -> Arguments:
    delimiter = d.of(",", ";")
    types = [d.of(tf.float32, tf.float64, tf.int32, tf.int64, tf.string) for _ in range(d.of(1, 2, 3))]

    def field(dtype: tf.DType) -> str:
        if d.seldom():
            return d.of('"', 'a"b', "x", "1,2", "1\n")
        return d.of("", "NA", "7", '"8"', " 9", *(["a b", '"a,""b"""', "é"] if dtype == tf.string else ["-3"]))

    records = d.strings(d.shape(0, 1), lambda: delimiter.join(map(field, types)))
    selected = d.of([], [], [len(types) - 1])
    defaults = [d.tensor([0] if d.seldom() else d.of([], [1]), dtype=dtype) for dtype in (types[-1:] if selected else types)]
    return inputs(op, records, defaults, delimiter, not d.seldom(), "NA", selected)


@ops("DecodeRaw DecodePaddedRaw")
def raw(d: Draw, op: str) -> Arguments:
    if d.dtype == tf.bool:
        raise ValueError("TensorFlow leaves bytes above 1 in a boolean")
    length = d.of(0, 16, 32, 32, 3)
    if op == "DecodeRaw":
        return inputs(op, d.strings(d.shape(0, 2), lambda: d.rng.bytes(length)), d.dtype, d.flag())
    return inputs(op, d.strings(d.shape(0, 2), lambda: d.rng.bytes(d.of(0, 8, 40))), np.int32(length), d.dtype, d.flag())


@ops("DecodeCompressed")
def compressed(d: Draw, op: str) -> Arguments:
    kind, compress = d.of(("", bytes), ("ZLIB", zlib.compress), ("GZIP", gzip.compress))
    return inputs(op, d.strings(d.shape(0, 2), lambda: compress(b"ab" * d.size())), kind)


@ops("SerializeTensor ParseTensor")
def serialised(d: Draw, op: str) -> Arguments:
    x = d.tensor(d.shape())
    if op == "SerializeTensor":
        return inputs(op, x)
    return inputs(op, text(tf.io.serialize_tensor(x).numpy()), tf.int32 if d.seldom() else d.dtype)
