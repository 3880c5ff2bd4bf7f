"""How `corners.py` draws the arguments of each op."""

from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

FLOATS = [tf.float32, tf.float64, tf.float16, tf.bfloat16]
INTEGERS = [tf.int32, tf.int64, tf.int8, tf.int16, tf.uint8, tf.uint16, tf.uint32, tf.uint64]
TYPES = [*FLOATS, *INTEGERS, tf.bool, tf.string]

Arguments = dict[str, Any]


def tensors(arguments: Arguments, convert: Callable[[np.ndarray], tf.Tensor]) -> Arguments:
    def each(value: Any) -> Any:
        if isinstance(value, np.ndarray | np.generic):
            return convert(np.asarray(value))
        return [each(item) for item in value] if isinstance(value, list) else value

    return {name: each(value) for name, value in arguments.items()}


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
@ops("Softmax LogSoftmax LeakyRelu Selu Softsign Expm1 Rint Invert Acos Acosh Asin Asinh Atan Atanh Cosh Inv Lgamma")
@ops("Sinh Tan Snapshot DeepCopy MatrixDiag MatrixDiagPart")
def unary(d: Draw, op: str) -> Arguments:
    # TensorFlow's Erf of an infinite float64 is NaN.
    return inputs(op, d.tensor(d.shape(), op != "L2Loss" and (op, d.dtype) != ("Erf", tf.float64)))


@ops("Add AddV2 Div DivNoNan Equal FloorDiv FloorMod Greater GreaterEqual Less LessEqual LogicalAnd LogicalOr Maximum")
@ops("Minimum Mul NotEqual Pow RealDiv SquaredDifference Sub TruncateDiv Mod MulNoNan TruncateMod Atan2 Xdivy Xlogy")
@ops("Xlog1py BitwiseAnd BitwiseOr BitwiseXor LeftShift RightShift")
def binary(d: Draw, op: str) -> Arguments:
    shape, extreme = d.shape(0, 3), d.dtype.is_floating or op != "Pow"
    lenient = {"incompatible_shape_error": d.flag()} if op in ("Equal", "NotEqual") else {}
    return inputs(op, d.tensor(d.part(shape), extreme), d.tensor(d.part(shape), extreme)) | lenient


@ops("EluGrad LeakyReluGrad Relu6Grad ReluGrad RsqrtGrad SigmoidGrad SoftplusGrad SqrtGrad TanhGrad ReciprocalGrad")
@ops("SeluGrad SoftsignGrad")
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


@ops("Pad PadV2 MirrorPad MirrorPadGrad")
def pad(d: Draw, op: str) -> Arguments:
    shape = d.shape()
    margins = d.ints([[d.between(0, max(n - 1, 0)) for _ in range(2)] for n in d.near(shape)]).reshape(-1, 2)
    last = {"Pad": [], "PadV2": [d.tensor([])]}.get(op, [d.of("REFLECT", "SYMMETRIC")])
    if op == "MirrorPadGrad":
        shape = [int(max(0, n + sum(margin))) for n, margin in zip(shape, margins)]
    return inputs(op, d.tensor(shape), margins, *last)


@ops("Slice")
def plain_slice(d: Draw, op: str) -> Arguments:
    shape = d.shape()
    begin = [d.between(0, n) for n in shape]
    return inputs(op, d.tensor(shape), d.ints(begin), d.ints([d.between(-1, n - at) for n, at in zip(shape, begin)]))


@ops("StridedSlice StridedSliceGrad TensorStridedSliceUpdate")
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
    if op == "TensorStridedSliceUpdate":
        return inputs(op, d.tensor(shape), *bounds, d.tensor(d.part(part)), *masks)
    return inputs(op, d.ints(shape), *bounds, d.tensor(d.near(part)), *masks)


@ops("GatherV2")
def gather(d: Draw, op: str) -> Arguments:
    shape = d.shape(1)
    axis, batch = d.axis(shape), d.of(0, 0, 1, 2)
    indices = d.indices(d.near(shape[:batch]) + d.shape(0, 2), shape[axis % len(shape)] if shape else 1)
    return inputs(op, d.tensor(shape), indices, d.ints(axis), batch - indices.ndim if batch and d.flag() else batch)


@ops("GatherNd ScatterNd TensorScatterAdd TensorScatterSub TensorScatterMin TensorScatterMax TensorScatterUpdate")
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


@ops("SegmentSum SegmentMax SegmentMean SegmentMin SegmentProd UnsortedSegmentSum UnsortedSegmentMax")
@ops("UnsortedSegmentMin UnsortedSegmentProd")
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


@ops("MatrixDiagV2 MatrixDiagPartV2 MatrixSetDiagV2 MatrixDiagV3 MatrixDiagPartV3 MatrixSetDiagV3")
def diagonal(d: Draw, op: str) -> Arguments:
    batch, rows, columns = d.shape(0, 2), d.size(), d.size()
    low = d.between(1 - rows, columns - 1)
    high = d.of(low, d.between(low, columns - 1), d.between(low, columns - 1))
    k = np.int32(d.of(low, [low]) if low == high and d.flag() else [low, high])
    band = [high - low + 1] if low < high else []
    packed = d.tensor(d.near([*batch, *band, min(rows + min(high, 0), columns - max(low, 0))]))
    align = {"align": f"{d.of('LEFT', 'RIGHT')}_{d.of('LEFT', 'RIGHT')}"} if op.endswith("3") else {}
    if op.startswith("MatrixDiagV"):
        sizes = [np.int32(d.of(d.between(size, size), -1)) for size in (rows, columns)]
        return inputs(op, packed, k, *sizes, d.tensor([])) | align
    return inputs(op, d.tensor([*batch, rows, columns]), *((packed, k) if "Set" in op else (k, d.tensor([])))) | align


@ops("SparseToDense")
def sparse(d: Draw, op: str) -> Arguments:
    shape = d.shape(1, 3)
    indices = d.indices([d.size(), len(shape)], min(shape, default=1))
    indices = d.of(indices, np.unique(indices, axis=0), np.unique(indices, axis=0))
    values = d.tensor(d.of([], d.near([len(indices)])))
    return inputs(op, indices[:, 0] if len(shape) == 1 and d.flag() else indices, d.ints(shape), values, d.tensor([]), d.flag())


@ops("MatrixBandPart")
def band(d: Draw, op: str) -> Arguments:
    shape = d.shape(2)
    return inputs(op, d.tensor(shape), *(d.ints(d.between(-1, n)) for n in [0, 0, *shape][-2:]))


@ops("SpaceToBatchND BatchToSpaceND SpaceToBatch BatchToSpace")
def batch_blocks(d: Draw, op: str) -> Arguments:
    general = op.endswith("ND")
    blocks = [d.between(1, 3) for _ in range(d.of(1, 2, 3))] if general else [d.between(2, 3)] * 2
    cells, rest = [d.size() for _ in blocks], d.shape(0, 2) if general else [d.size()]
    margins = [[d.between(0, min(1, n)), d.between(0, n // 2)] for n in cells]
    if op.startswith("Space"):
        shape = [d.size(), *(n * block - sum(margin) for n, block, margin in zip(cells, blocks, margins)), *rest]
    else:
        shape = [d.size() * int(np.prod(blocks)), *cells, *rest]
    return inputs(op, d.tensor(d.near(shape)), *([d.ints(blocks), d.ints(margins)] if general else [d.ints(margins), blocks[0]]))


@ops("SpaceToDepth DepthToSpace")
def depth_blocks(d: Draw, op: str) -> Arguments:
    block = d.between(2, 3)
    factors = [1, block, block, 1] if op == "SpaceToDepth" else [1, 1, 1, block * block]
    return inputs(op, d.tensor(d.near([d.size() * factor for factor in factors])), block)


@ops("Roll Reverse ReverseSequence")
def reorder(d: Draw, op: str) -> Arguments:
    shape = d.shape(2 if op == "ReverseSequence" else 1)
    x, axes = d.tensor(shape), [d.axis(shape) for _ in range(d.of(1, 2, 3))]
    if op == "ReverseSequence":
        batch, sequence = (int(axis) for axis in d.rng.permutation(len(shape))[:2])
        return inputs(op, x, d.indices(d.near([shape[batch]]), shape[sequence] + 1), sequence, batch)
    return inputs(op, x, *([d.ints([d.between(-7, 7) for _ in axes]), d.ints(axes)] if op == "Roll" else [d.mask(d.near([len(shape)]))]))


@ops("Bitcast")
def bitcast(d: Draw, op: str) -> Arguments:
    return inputs(op, d.tensor([*d.shape(0, 2), d.of(2, 4, 8)]), d.of(*INTEGERS))


@ops("DynamicPartition")
def partition(d: Draw, op: str) -> Arguments:
    shape = d.shape()
    return inputs(op, d.tensor(shape), d.indices(d.near(shape[: d.of(0, 1, 2)]), 3).astype(np.int32), 3)


@ops("LinSpace")
def spaced(d: Draw, op: str) -> Arguments:
    return inputs(op, d.tensor(d.near([])), d.tensor([]), d.ints(d.between(1, 6)))


@ops("ClipByValue")
def clip(d: Draw, op: str) -> Arguments:
    shape = d.shape()
    return inputs(op, d.tensor(shape, True), *(d.tensor(d.of([], d.near(shape))) for _ in range(2)))


@ops("Unique UniqueWithCounts ListDiff")
def distinct(d: Draw, op: str) -> Arguments:
    vectors = [d.tensor(d.of([12], d.shape(1, 1)), True) for _ in range(2 if op == "ListDiff" else 1)]
    return inputs(op, *vectors, d.of(tf.int32, tf.int64))


@ops("InTopK InTopKV2")
def in_top_k(d: Draw, op: str) -> Arguments:
    batch, classes, k = d.size(), d.size(), d.between(0, 3)
    return inputs(op, d.tensor([batch, classes], True), d.indices(d.near([batch]), classes), k if op == "InTopK" else d.ints(k))


@ops("ResizeBilinear ResizeBicubic ResizeNearestNeighbor ResizeBilinearGrad ResizeBicubicGrad ResizeNearestNeighborGrad")
def resize(d: Draw, op: str) -> Arguments:
    shape, size = d.shape(4, 4), [d.between(1, 9), d.between(1, 9)]
    corners, centres = d.of((False, False), (True, False), (False, True))
    if op in ("ResizeBilinearGrad", "ResizeBicubicGrad"):
        return inputs(op, d.tensor([*shape[:1], *size, *shape[3:]], dtype=tf.float32), d.tensor(shape), corners, centres)
    return inputs(op, d.tensor(shape), np.int32(size), corners, centres)


@ops("LRN")
def local_response(d: Draw, op: str) -> Arguments:
    return inputs(op, d.tensor(d.shape(4, 4)), d.between(0, 3), d.of(1.0, 2.0), d.of(1.0, 0.1), d.of(0.5, 0.75, 1.0))


@ops("MaxPool3D AvgPool3D Conv3D")
def volume(d: Draw, op: str) -> Arguments:
    shape, window = [d.size(), *(d.size() + d.of(0, 3) for _ in range(3)), d.size()], [d.of(1, 2, 3) for _ in range(3)]
    if 0 in shape:
        raise ValueError("TensorFlow checks nothing else about an empty input")
    first = d.tensor(d.near([*window, shape[4], d.size()])) if op == "Conv3D" else [1, *window, 1]
    return inputs(op, d.tensor(shape), first, [1, *(d.of(1, 2) for _ in range(3)), 1], d.of("SAME", "VALID"))


@ops("Conv")
def general_convolution(d: Draw, op: str) -> Arguments:
    batch, space = [d.of(1, 2, 3) for _ in range(d.of(0, 1, 2))], [d.of(3, 4, 7) for _ in range(d.of(2, 3))]
    depth, groups = d.of(1, 3), d.of(1, 2) if len(space) == 2 else 1
    window = d.tensor([*(d.of(1, 2, 3) for _ in space), depth, groups * d.of(1, 2)])
    arguments = inputs(op, d.tensor([*batch, *space, depth * groups]), window, [1, *(d.of(1, 2) for _ in space), 1])
    return arguments | {"padding": d.of("SAME", "VALID"), "batch_dims": len(batch), "groups": groups}


@ops("StatelessRandomUniform StatelessRandomNormal StatelessTruncatedNormal StatelessRandomUniformFullInt")
@ops("StatelessRandomUniformInt")
def stateless(d: Draw, op: str) -> Arguments:
    last = [d.tensor([]), d.tensor([], True)] if op.endswith("UniformInt") else [d.dtype]
    return inputs(op, d.ints(d.shape()), d.ints([d.between(-9, 99999) for _ in d.near([0, 0])]), *last)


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
