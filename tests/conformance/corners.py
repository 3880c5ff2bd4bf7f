#!/usr/bin/env python3
"""Draws calls of single ops at their corners, and compares a binary's answers with those of the installed TensorFlow.

The corners are every element type, empty and unit sizes, extreme values, and arguments that are slightly wrong. A
result must match, and a refusal must have TensorFlow's code. A type that TensorFlow lacks for an op is skipped.
"""

import argparse
import multiprocessing
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

# TensorFlow reads these on import. Without oneDNN, its reference kernels give the answers.
os.environ.update(NO_GCE_CHECK="true", TF_CPP_MIN_LOG_LEVEL="3", TF_ENABLE_ONEDNN_OPTS="0")

import numpy as np
import tensorflow as tf

from check import difference

FLOATS = [tf.float32, tf.float64, tf.float16, tf.bfloat16]
INTEGERS = [tf.int32, tf.int64, tf.int8, tf.int16, tf.uint8, tf.uint16, tf.uint32, tf.uint64]
TYPES = [*FLOATS, *INTEGERS, tf.bool, tf.string]
TOLERANCE = {tf.float64: 1e-9, tf.float32: 2e-4, tf.float16: 2e-2, tf.bfloat16: 1.5e-1}

Arguments = dict[str, Any]


class Draw:
    """The arguments of one call, whose tensors have the type `dtype`."""

    def __init__(self, rng: np.random.Generator, dtype: tf.DType) -> None:
        self.rng, self.dtype = rng, dtype
        self.index = self.of(np.int32, np.int64)

    def of(self, *options: Any) -> Any:
        return options[self.rng.integers(len(options))]

    def flag(self) -> bool:
        return self.of(False, True)

    def seldom(self) -> bool:
        return bool(self.rng.random() < 0.06)

    def between(self, low: int, high: int) -> int:
        """From `low` to `high`, both included, and seldom just outside."""
        return self.of(low - 1, high + 1) if self.seldom() else int(self.rng.integers(low, max(low, high) + 1))

    def size(self) -> int:
        return 0 if self.seldom() else self.of(1, 2, 3, 3, 4, 5)

    def shape(self, low: int = 0, high: int = 4) -> list[int]:
        return [self.size() for _ in range(max(0, self.between(low, high)))]

    def near(self, shape: list[int]) -> list[int]:
        return self.shape(len(shape), len(shape)) if self.seldom() else list(shape)

    def part(self, shape: list[int]) -> list[int]:
        """A shape that broadcasts to `shape`."""
        return self.near([self.of(1, size, size) for size in shape][self.of(0, 0, 1, len(shape)) :])

    def axis(self, shape: list[int]) -> int:
        return self.between(-len(shape), len(shape) - 1)

    def ints(self, values: Any) -> np.ndarray:
        return np.asarray(values, self.index)

    def indices(self, shape: list[int], size: int) -> np.ndarray:
        values = self.rng.integers(0, max(size, 1), shape)
        return self.ints(values + (self.of(-1, 1) if self.seldom() else 0))

    def tensor(self, shape: list[int], extreme: bool = False, dtype: tf.DType | None = None) -> np.ndarray:
        dtype = dtype or self.dtype
        values = np.asarray(self.rng.integers(0 if dtype.is_unsigned else -6, 7, shape))
        if dtype == tf.string:
            return np.asarray(values.astype("S"), object)
        if dtype.is_bool:
            return np.asarray(values > 0)
        values = np.asarray(values / 2 if dtype.is_floating else values, dtype.as_numpy_dtype)
        if extreme and self.flag():
            specials = [np.nan, np.inf, -np.inf, -0.0, 1e-3, 90, -90] if dtype.is_floating else [dtype.min + 1, dtype.max]
            picks = self.rng.choice(np.array(specials, dtype.as_numpy_dtype), shape)
            values = np.where(self.rng.random(shape) < 0.3, picks, values)
        return values

    def mask(self, shape: list[int]) -> np.ndarray:
        return self.tensor(shape, dtype=tf.bool)


Recipe = Callable[..., Arguments]
RECIPES: dict[str, Recipe] = {}


def ops(names: str) -> Callable[[Recipe], Recipe]:
    def declare(recipe: Recipe) -> Recipe:
        RECIPES.update(dict.fromkeys(names.split(), recipe))
        return recipe

    return declare


def inputs(op: str, *values: Any) -> Arguments:
    """Gives the op's first arguments their names."""
    return dict(zip(getattr(tf.raw_ops, op).__wrapped__.__code__.co_varnames, values))


@ops("Abs Ceil Cos Elu Erf Erfc Exp Floor IsFinite IsInf IsNan Log Log1p LogicalNot Neg OnesLike Rank Reciprocal Relu")
@ops("Relu6 Round Rsqrt Shape Sigmoid Sign Sin Size Softplus Sqrt Square StopGradient Tanh Where ZerosLike L2Loss")
@ops("Softmax LogSoftmax LeakyRelu Selu Softsign Expm1 Rint Invert")
def unary(d: Draw, op: str) -> Arguments:
    # TensorFlow's Erf of an infinite float64 is NaN.
    return inputs(op, d.tensor(d.shape(), op != "L2Loss" and (op, d.dtype) != ("Erf", tf.float64)))


@ops("Add AddV2 Div DivNoNan Equal FloorDiv FloorMod Greater GreaterEqual Less LessEqual LogicalAnd LogicalOr Maximum")
@ops("Minimum Mul NotEqual Pow RealDiv SquaredDifference Sub TruncateDiv Mod MulNoNan")
def binary(d: Draw, op: str) -> Arguments:
    shape, extreme = d.shape(0, 3), d.dtype.is_floating or op != "Pow"
    lenient = {"incompatible_shape_error": d.flag()} if op in ("Equal", "NotEqual") else {}
    return inputs(op, d.tensor(d.part(shape), extreme), d.tensor(d.part(shape), extreme)) | lenient


@ops("EluGrad LeakyReluGrad Relu6Grad ReluGrad RsqrtGrad SigmoidGrad SoftplusGrad SqrtGrad TanhGrad")
def gradient(d: Draw, op: str) -> Arguments:
    shape = d.shape()
    return inputs(op, d.tensor(shape, True), d.tensor(shape, True))


@ops("Cast")
def cast(d: Draw, op: str) -> Arguments:
    to = d.of(*TYPES[:-1])
    x = d.tensor(d.shape(), not (d.dtype.is_floating and to.is_integer))  # C++ leaves overflow from floats undefined.
    return {"x": np.abs(x) if d.dtype.is_floating and to.is_unsigned else x, "DstT": to, "Truncate": d.flag()}


@ops("All Any Max Mean Min Prod Sum")
def reduction(d: Draw, op: str) -> Arguments:
    shape = d.shape()
    axes = d.of(d.axis(shape), [d.axis(shape) for _ in range(d.of(0, 1, 2))])
    return inputs(op, d.tensor(shape, op != "Prod"), d.ints(axes), d.flag())


@ops("ArgMax ArgMin")
def arg_extreme(d: Draw, op: str) -> Arguments:
    shape = d.shape(1)
    return inputs(op, d.tensor(shape, True), d.ints(d.axis(shape)), d.of(tf.int32, tf.int64, tf.int16))


@ops("Cumsum Cumprod")
def running(d: Draw, op: str) -> Arguments:
    shape = d.shape(1)
    return inputs(op, d.tensor(shape), d.ints(d.axis(shape)), d.flag(), d.flag())


@ops("TopKV2")
def top_k(d: Draw, op: str) -> Arguments:
    shape = d.shape(1)
    k = d.of(np.int32, np.int16, np.int64)(d.between(0, shape[-1] if shape else 0))
    return {"input": d.tensor(shape), "k": k, "index_type": d.of(tf.int32, tf.int64, tf.int16)}


@ops("AddN Pack")
def many(d: Draw, op: str) -> Arguments:
    shape = d.shape()
    axis = {"axis": d.axis([0, *shape])} if op == "Pack" else {}
    return inputs(op, [d.tensor(d.near(shape)) for _ in range(d.of(1, 2, 3, 10))]) | axis


@ops("ConcatV2 ConcatOffset")
def concat(d: Draw, op: str) -> Arguments:
    shape = d.shape(1)
    axis = d.axis(shape)
    shapes = [d.near([d.size() if at == axis % len(shape) else n for at, n in enumerate(shape)]) for _ in range(3)]
    if op == "ConcatOffset":
        return inputs(op, np.int32(axis), [d.ints(shape) for shape in shapes])
    return inputs(op, [d.tensor(shape) for shape in shapes], d.ints(axis))


@ops("Split SplitV Unpack")
def split(d: Draw, op: str) -> Arguments:
    shape = d.shape(1)
    x, axis = d.tensor(shape), d.axis(shape)
    size = shape[axis % len(shape)] if shape else 1
    if op == "SplitV":
        first = d.between(0, size)
        return inputs(op, x, d.ints(d.of([first, size - first], [-1, first])), np.int32(axis), 2)
    return inputs(op, np.int32(axis), x, d.of(1, 2, max(size, 1))) if op == "Split" else inputs(op, x, size, axis)


@ops("Reshape ExpandDims Squeeze Transpose ReverseV2 Tile BroadcastTo Fill")
def shapes(d: Draw, op: str) -> Arguments:
    shape = d.shape(0, 5)
    x, axes = d.tensor(shape), [d.axis(shape) for _ in range(d.of(0, 1, 1, 2))]
    arguments = {
        "Reshape": lambda: (x, d.ints([d.of(-1, n, n, n, n) for n in d.near(shape[::-1])])),
        "ExpandDims": lambda: (x, d.ints(d.of(d.axis([0, *shape]), [0]))),
        "Squeeze": lambda: (x, axes),
        "Transpose": lambda: (x, d.ints(d.rng.permutation(len(d.near(shape))))),
        "ReverseV2": lambda: (x, d.ints(axes)),
        "Tile": lambda: (x, d.ints([d.between(0, 2) for _ in shape])),
        "BroadcastTo": lambda: (d.tensor(d.part(shape)), d.ints(shape)),
        "Fill": lambda: (d.ints([d.between(0, 3) for _ in shape]), d.tensor(d.near([]))),
    }
    return inputs(op, *arguments[op]())


@ops("BroadcastGradientArgs BroadcastArgs")
def broadcast_arguments(d: Draw, op: str) -> Arguments:
    shape = d.shape()
    return inputs(op, d.ints(d.part(shape)), d.ints(d.part(shape)))


@ops("InvertPermutation")
def invert(d: Draw, op: str) -> Arguments:
    return inputs(op, d.ints(d.rng.permutation(d.size()) + d.between(0, 0)))


@ops("Range")
def steps(d: Draw, op: str) -> Arguments:
    return inputs(op, d.tensor([]), d.tensor([]), d.tensor([]))


@ops("Pad PadV2 MirrorPad")
def pad(d: Draw, op: str) -> Arguments:
    shape = d.shape()
    margins = d.ints([[d.between(0, max(n - 1, 0)) for _ in range(2)] for n in d.near(shape)]).reshape(-1, 2)
    last = {"Pad": [], "PadV2": [d.tensor([])], "MirrorPad": [d.of("REFLECT", "SYMMETRIC")]}[op]
    return inputs(op, d.tensor(shape), margins, *last)


@ops("Slice")
def plain_slice(d: Draw, op: str) -> Arguments:
    shape = d.shape()
    begin = [d.between(0, n) for n in shape]
    return inputs(op, d.tensor(shape), d.ints(begin), d.ints([d.between(-1, n - at) for n, at in zip(shape, begin)]))


@ops("StridedSlice StridedSliceGrad")
def strided_slice(d: Draw, op: str) -> Arguments:
    shape = d.shape()
    count = max(0, d.between(0, len(shape)))
    bounds = [d.ints([d.between(-4, 4) for _ in range(count)]) for _ in range(2)]
    bounds.append(d.ints([0 if d.seldom() else d.of(1, 1, 1, -1, 2, -3) for _ in range(count)]))
    masks = [d.of(0, 0, 1, 2, 3, 4, 5), d.of(0, 1, 2, 6), d.of(0, 0, 1, 2, 4), d.of(0, 0, 1, 2, 5), d.of(0, 0, 1, 2, 3)]
    if op == "StridedSlice":
        return inputs(op, d.tensor(shape), *bounds, *masks)
    try:
        part = tf.strided_slice(np.zeros(shape), *bounds, *masks).shape.as_list()
    except tf.errors.OpError:
        part = shape
    return inputs(op, d.ints(shape), *bounds, d.tensor(d.near(part)), *masks)


@ops("GatherV2")
def gather(d: Draw, op: str) -> Arguments:
    shape = d.shape(1)
    axis, batch = d.axis(shape), d.of(0, 0, 1, 2)
    indices = d.indices(d.near(shape[:batch]) + d.shape(0, 2), shape[axis % len(shape)] if shape else 1)
    return inputs(op, d.tensor(shape), indices, d.ints(axis), batch - indices.ndim if batch and d.flag() else batch)


@ops("GatherNd ScatterNd TensorScatterAdd")
def points(d: Draw, op: str) -> Arguments:
    shape, outer = d.shape(1), d.shape(0, 2)
    depth = max(0, d.between(0, len(shape)))
    indices, updates = d.indices([*outer, depth], min(shape[:depth], default=1)), d.tensor(d.near(outer + shape[depth:]))
    policy = {"bad_indices_policy": d.of("", "ERROR", "IGNORE")}
    if op == "ScatterNd":
        return inputs(op, indices, updates, d.ints(shape)) | policy
    return inputs(op, d.tensor(shape), indices, *([] if op == "GatherNd" else [updates])) | policy


@ops("DynamicStitch")
def stitch(d: Draw, op: str) -> Arguments:
    rest, order = d.shape(0, 2), d.rng.permutation(7) % d.of(5, 7)  # TensorFlow leaves any gap uninitialised.
    indices = [np.int32(part) for part in (order[0], order[1:].reshape(d.of([6], [2, 3])), order[:0])]
    return inputs(op, indices, [d.tensor(d.near([*part.shape, *rest])) for part in indices])


@ops("OneHot")
def one_hot(d: Draw, op: str) -> Arguments:
    shape, depth = d.shape(0, 3), d.between(0, 4)
    indices = d.indices(shape, depth + 1).astype(d.of(np.uint8, np.int8, np.int32, np.int64))
    return inputs(op, indices, np.int32(depth), d.tensor([]), d.tensor([]), d.between(-1, len(shape)))


@ops("Select SelectV2")
def select(d: Draw, op: str) -> Arguments:
    shape = d.shape()
    if op == "Select":
        return inputs(op, d.mask(d.near(d.of(shape, shape[:1], []))), d.tensor(shape), d.tensor(d.near(shape)))
    return inputs(op, d.mask(d.part(shape)), d.tensor(d.part(shape)), d.tensor(d.part(shape)))


@ops("SegmentSum SegmentMax SegmentMean UnsortedSegmentSum UnsortedSegmentMax")
def segments(d: Draw, op: str) -> Arguments:
    shape = d.shape(1)
    if op.startswith("Unsorted"):
        return inputs(op, d.tensor(shape), d.indices(d.near(shape[: d.of(0, 1, 2)]), 4), d.ints(d.between(4, 5)))
    ids = d.indices(d.near(shape[:1]) or [1], 4)
    return inputs(op, d.tensor(shape), ids if d.seldom() else np.sort(ids))


@ops("MatMul BatchMatMul BatchMatMulV2")
def product(d: Draw, op: str) -> Arguments:
    m, k, n = (d.of(d.size(), d.size(), 19, 70) for _ in range(3))
    batch, flips = [] if op == "MatMul" else d.shape(0, 2), [d.flag(), d.flag()]
    batches = [d.part(batch) if op.endswith("V2") else d.near(batch) for _ in range(2)]
    matrices = [d.near(dims[::-1] if flip else dims) for dims, flip in zip([[m, k], [k, n]], flips)]
    return inputs(op, *(d.tensor(batch + matrix) for batch, matrix in zip(batches, matrices)), *flips)


@ops("Einsum")
def einsum(d: Draw, op: str) -> Arguments:
    sizes, batch = {label: d.size() for label in "abcd"}, d.shape(0, 2)
    terms = ["".join(d.of(*sizes) for _ in range(d.of(0, 1, 2, 3))) for _ in range(d.of(1, 2, 2))]
    output = "".join(label for label in d.rng.permutation(sorted(set("".join(terms)))) if d.flag())
    dots = d.of("", "...")
    operands = [d.tensor((d.part(batch) if dots else []) + d.near([sizes[label] for label in term])) for term in terms]
    return inputs(op, operands, f"{','.join(dots + term for term in terms)}->{output}{dots}")


@ops("BiasAdd BiasAddGrad")
def bias(d: Draw, op: str) -> Arguments:
    shape, layout = d.shape(2, 5), d.of("NHWC", "NCHW")
    vector = [d.tensor(d.near(shape[1:2] if layout == "NCHW" else shape[-1:]))] if op == "BiasAdd" else []
    return inputs(op, d.tensor(shape), *vector, layout)


@ops("SoftmaxCrossEntropyWithLogits SparseSoftmaxCrossEntropyWithLogits")
def cross_entropy(d: Draw, op: str) -> Arguments:
    shape = [d.size(), d.size()]
    labels = d.indices(d.near(shape[:1]), shape[1]) if op.startswith("Sparse") else d.tensor(d.part(shape))
    return inputs(op, d.tensor(d.near(shape), True), labels)


def sliding(d: Draw, explicit: bool = True) -> tuple[list[int], Arguments]:
    """The shape of some images, and how a window moves over them."""
    attrs = {"strides": [1, d.between(1, 3), d.between(1, 3), 1], "padding": d.of("SAME", "VALID")}
    if explicit and d.of(False, False, True):
        attrs |= {"padding": "EXPLICIT", "explicit_paddings": [0, 0, *(d.of(0, 1) for _ in range(4)), 0, 0]}
    return [d.size(), d.size() + d.of(0, 4), d.size() + d.of(0, 4), d.of(d.size(), 18)], attrs


def output_like(d: Draw, op: str, **arguments: Any) -> np.ndarray:
    try:
        shape = getattr(tf.raw_ops, op)(**tensors(arguments, tf.constant)).shape.as_list()
    except tf.errors.OpError as error:
        raise ValueError("there is no gradient to compare") from error
    if 0 in shape:
        raise ValueError("TensorFlow leaves such gradients uninitialised, or crashes")
    return d.tensor(shape if op == "AvgPool" else d.near(shape))


@ops("Conv2D Conv2DBackpropInput Conv2DBackpropFilter DepthwiseConv2dNative")
@ops("DepthwiseConv2dNativeBackpropInput DepthwiseConv2dNativeBackpropFilter")
def convolution(d: Draw, op: str) -> Arguments:
    (shape, attrs), (forward, _, unknown) = sliding(d), op.partition("Backprop")
    window = d.near([d.of(1, 2, 3), d.of(1, 2, 3), shape[3], d.of(d.size(), 34) if forward == "Conv2D" else d.size()])
    if forward != "Conv2D":
        attrs["strides"][2] = attrs["strides"][1]
    elif d.flag():
        attrs |= {"dilations": [1, d.of(1, 2), d.of(1, 2), 1]}
    if op == "Conv2D" and d.of(False, False, True):
        shape[3], window[-1] = 2 * shape[3], 2 * window[-1]
    x, weights = d.tensor(shape), d.tensor(window)
    if not unknown:
        return inputs(op, x, weights) | attrs
    dy = output_like(d, forward, input=x, filter=weights, **attrs)
    sizes = np.int32(shape[1:3] if forward == "Conv2D" and d.flag() else shape)
    return inputs(op, *((sizes, weights) if unknown == "Input" else (x, np.int32(window))), dy) | attrs


@ops("MaxPool AvgPool MaxPoolGrad AvgPoolGrad")
def pooling(d: Draw, op: str) -> Arguments:
    shape, attrs = sliding(d, op.startswith("Max"))
    attrs["ksize"] = [1, d.between(2, 3), d.between(2, 3), 1]
    if op == "MaxPool" and d.of(False, False, True):
        attrs["ksize"] = attrs["strides"] = [1, 1, 1, d.of(2, 3)]
    if op.startswith("Avg") and 0 in shape:
        raise ValueError("TensorFlow checks nothing else about an empty input")
    x = d.tensor(shape)
    if not op.endswith("Grad"):
        return inputs(op, x) | attrs
    dy = output_like(d, op[:-4], **inputs(op[:-4], x), **attrs)
    return inputs(op, *((x, dy) if op == "MaxPoolGrad" else (np.int32(shape),)), dy) | attrs


@ops("FusedBatchNormV3 FusedBatchNormGradV3")
def batch_norm(d: Draw, op: str) -> Arguments:
    shape, first = d.shape(4, 5), d.flag()
    if 0 in shape and len(shape) == 5:
        raise ValueError("TensorFlow gives an empty volume's gradient the wrong rank")
    layout = ("NCDHW" if first else "NDHWC") if len(shape) == 5 else ("NCHW" if first else "NHWC")
    vectors = [np.abs(d.tensor(d.near([shape[1 if first else -1]]), dtype=tf.float32)) + 1 for _ in range(4)]
    attrs = {"epsilon": 1e-2, "data_format": layout, "is_training": d.flag()}
    if op == "FusedBatchNormV3":
        return inputs(op, d.tensor(shape), *vectors) | attrs | {"exponential_avg_factor": d.of(1.0, 0.25)}
    return inputs(op, d.tensor(shape), d.tensor(d.near(shape)), *vectors) | attrs


@ops("ExtractImagePatches")
def patches(d: Draw, op: str) -> Arguments:
    shape, attrs = sliding(d, False)
    return inputs(op, d.tensor(shape), [1, d.of(1, 2, 3), d.of(1, 4), 1]) | attrs | {"strides": [1, 2, 1, 1], "rates": [1, d.of(1, 2), d.of(1, 2), 1]}


@ops("ImageProjectiveTransformV3")
def warp(d: Draw, op: str) -> Arguments:
    shape = d.shape(4, 4)
    transforms = np.float32(d.rng.normal(size=[d.of(1, shape[0]), 8]) * [1, 1, 4, 1, 1, 4, 0.01, 0.01])
    modes = d.of("NEAREST", "BILINEAR") if d.dtype.is_floating else "NEAREST", d.of("CONSTANT", "NEAREST", "REFLECT", "WRAP")
    return inputs(op, d.tensor(shape), transforms, np.int32([d.size(), d.size()]), np.float32(2), *modes)


@ops("MatrixDiagV3 MatrixDiagPartV3 MatrixSetDiagV3")
def diagonal(d: Draw, op: str) -> Arguments:
    batch, rows, columns = d.shape(0, 2), d.size(), d.size()
    k = d.between(1 - rows, columns - 1)
    matrices, line = d.tensor([*batch, rows, columns]), d.tensor([*batch, min(rows + min(k, 0), columns - max(k, 0))])
    if op == "MatrixDiagV3":
        return inputs(op, line, np.int32(k), np.int32(d.of(rows, -1)), np.int32(d.of(columns, -1)), d.tensor([]))
    return inputs(op, matrices, *((line, np.int32(k)) if op == "MatrixSetDiagV3" else (np.int32(k), d.tensor([]))))


@ops("DenseBincount")
def count(d: Draw, op: str) -> Arguments:
    shape = d.shape(1, 2)
    return inputs(op, d.indices(shape, 5), d.ints(d.between(0, 6)), d.tensor(d.of([0], shape)), d.flag())


@ops("Bucketize")
def bucketize(d: Draw, op: str) -> Arguments:
    return inputs(op, d.tensor(d.shape(), True), [-2.0, 0.0, 0.0, 3.0])


@ops("RandomUniform")
def uniform(d: Draw, op: str) -> Arguments:
    return inputs(op, d.ints(d.shape()), d.dtype, d.between(2, 99999), d.between(2, 99999))


# Outputs whose values TensorFlow does not specify.
SPECIFIED_OUTPUTS = {"FusedBatchNormV3": 3, "FusedBatchNormGradV3": 3}


# What TensorFlow's kernels for a CPU refuse, though the op has a meaning there. A binary may answer.
GAPS = ("do not yet support dilation", "only support NHWC", "Unhandled input dimensions", "No WhereOp", "currently supported")


def tensors(arguments: Arguments, convert: Callable[[np.ndarray], tf.Tensor]) -> Arguments:
    def each(value: Any) -> Any:
        if isinstance(value, np.ndarray | np.generic):
            return convert(np.asarray(value))
        return [each(item) for item in value] if isinstance(value, list) else value

    return {name: each(value) for name, value in arguments.items()}


def hidden(value: np.ndarray) -> tf.Tensor:
    """A tensor whose shape and value are unknown while the graph is built, so that only kernels check them."""
    return tf.compat.v1.placeholder_with_default(value, None)


def mismatch(got: np.ndarray, want: tf.Tensor) -> str | None:
    tolerance = TOLERANCE.get(want.dtype, 0)
    expected = np.asarray((tf.cast(want, tf.float32) if want.dtype == tf.bfloat16 else want).numpy())
    if want.dtype == tf.string:
        got, expected = got.astype("S99"), expected.astype("S99")
    return difference(got, expected, tolerance, tolerance)


def faults(op: str, args: argparse.Namespace, folder: Path) -> Iterator[tuple[str, Arguments]]:
    rng, function, graph = np.random.default_rng([args.seed, *op.encode()]), getattr(tf.raw_ops, op), tf.Graph()
    accepted, refused = [], []
    for dtype in [*TYPES, *[tf.float32] * 8] * args.calls:
        try:
            arguments = RECIPES[op](Draw(rng, dtype), op)
            with graph.as_default():
                outputs = tf.nest.flatten(function(**tensors(arguments, hidden)))
            names = [output.name for output in outputs[: SPECIFIED_OUTPUTS.get(op)]]
            accepted.append((names, arguments, tf.nest.flatten(function(**tensors(arguments, tf.constant)))))
        except (TypeError, ValueError, tf.errors.NotFoundError):
            continue
        except tf.errors.OpError as error:
            if not any(words in error.message for words in ("allowed values", *GAPS)):
                refused.append((names, arguments, error))
    (folder / "graph.pb").write_bytes(graph.as_graph_def().SerializeToString())

    def run(names: list[str]) -> subprocess.CompletedProcess[str]:
        command = [args.bin, "run", folder / "graph.pb", "--out", folder / "out.npz", *(f"--fetch={n}" for n in names)]
        return subprocess.run(command, capture_output=True, text=True, timeout=60, check=False)

    together = run([name for names, _, _ in accepted for name in names]).returncode == 0
    for names, arguments, wanted in accepted:
        if names and not together and (done := run(names)).returncode != 0:
            yield f"refused: {done.stderr.strip()}", arguments
        elif names:
            with np.load(folder / "out.npz") as got:
                found = [fault for name, want in zip(names, wanted) if (fault := mismatch(got[name], want))]
            yield from ((f"differs: {fault}", arguments) for fault in found[:1])
    for names, arguments, error in refused:
        code = type(error).__name__.removesuffix("Error")
        if names and code not in (said := run(names).stderr):
            reason = error.message.rpartition("}} ")[2].splitlines()[0]
            yield f"{'another code' if said else 'accepted'}: TensorFlow says {code}, {reason}", arguments


def summary(value: Any) -> str:
    if isinstance(value, np.ndarray | np.generic):
        return f"{value.dtype}{list(value.shape)}" + (f"={value.tolist()}" if 0 < value.size < 7 else "")
    return f"[{', '.join(map(summary, value))}]" if isinstance(value, list) else str(value)


def report(op: str, args: argparse.Namespace) -> None:
    with tempfile.TemporaryDirectory() as folder:
        found = list(faults(op, args, Path(folder)))
    for fault, arguments in found:
        print(f"{op} {fault} | {', '.join(f'{name}: {summary(it)}' for name, it in arguments.items())}", flush=True)
    sys.exit(bool(found))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--bin", required=True, metavar="PATH", help="the binary under test")
    parser.add_argument("--seed", type=int, default=1, metavar="N")
    parser.add_argument("--calls", type=int, default=2, metavar="N", help="for each op and type")
    parser.add_argument("ops", nargs="*", metavar="OP", help="default: every op that has a recipe")
    args = parser.parse_intermixed_args()

    agreed, names = 0, args.ops or sorted(RECIPES)
    for op in names:
        # TensorFlow aborts on some arguments, so each op has a process of its own.
        process = multiprocessing.get_context("fork").Process(target=report, args=(op, args))
        process.start()
        process.join()
        agreed += process.exitcode == 0
        if process.exitcode not in (0, 1):
            print(f"{op} was not compared: TensorFlow crashed", flush=True)
    print(f"{agreed} of {len(names)} ops agree")
    return int(agreed < len(names))


if __name__ == "__main__":
    sys.exit(main())
