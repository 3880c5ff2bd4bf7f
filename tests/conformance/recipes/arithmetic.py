"""Arithmetic, reductions, products and searches."""


import numpy as np
import tensorflow as tf

from .draw import REALS, Arguments, Draw, inputs, ops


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
    to = d.of(*REALS, tf.complex64)
    x = d.tensor(d.shape(), not (d.dtype.is_floating and to.is_integer))  # C++ leaves overflow from floats undefined.
    if d.dtype.real_dtype.is_floating and to.is_unsigned:
        x = np.abs(x).astype(x.dtype)
    return {"x": x, "DstT": to, "Truncate": d.flag()}


@ops("All Any Max Mean Min Prod Sum EuclideanNorm")
def reduction(d: Draw, op: str) -> Arguments:
    shape = d.shape()
    if op == "Mean" and d.dtype.is_complex and 0 in shape:
        raise ValueError("TensorFlow's mean of no complex numbers is 0, though that of no real ones is NaN")
    axes = d.of(d.axis(shape), [d.axis(shape) for _ in range(d.of(0, 1, 2))])
    return inputs(op, d.tensor(shape, op not in ("Prod", "EuclideanNorm")), d.ints(axes), d.flag())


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


@ops("Range")
def steps(d: Draw, op: str) -> Arguments:
    return inputs(op, d.tensor([]), d.tensor([]), d.tensor([]))


@ops("SegmentSum SegmentMax SegmentMean SegmentMin SegmentProd UnsortedSegmentSum UnsortedSegmentMax")
@ops("UnsortedSegmentMin UnsortedSegmentProd")
def segments(d: Draw, op: str) -> Arguments:
    if d.dtype.is_complex and not op.endswith("Sum"):
        raise ValueError("the list of ops says that it takes no complex numbers")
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


@ops("LinSpace")
def spaced(d: Draw, op: str) -> Arguments:
    return inputs(op, d.tensor(d.near([])), d.tensor([]), d.ints(d.between(1, 6)))


@ops("ClipByValue")
def clip(d: Draw, op: str) -> Arguments:
    if d.dtype.is_complex:
        raise ValueError("the list of ops says that it takes no complex numbers")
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


@ops("DenseBincount")
def count(d: Draw, op: str) -> Arguments:
    shape = d.shape(1, 2)
    return inputs(op, d.indices(shape, 5), d.ints(d.between(0, 6)), d.tensor(d.of([0], shape)), d.flag())


@ops("Bucketize")
def bucketize(d: Draw, op: str) -> Arguments:
    return inputs(op, d.tensor(d.shape(), True), [-2.0, 0.0, 0.0, 3.0])


@ops("LowerBound UpperBound")
def bounds(d: Draw, op: str) -> Arguments:
    rows = d.size()
    return inputs(op, np.sort(d.tensor([rows, d.size()])), d.tensor(d.near([rows, 4]), True), d.of(tf.int32, tf.int64))


@ops("HistogramFixedWidth")
def histogram(d: Draw, op: str) -> Arguments:
    return inputs(op, d.tensor(d.shape()), np.sort(d.tensor([2])), np.int32(d.between(1, 7)))


@ops("NthElement")
def nth(d: Draw, op: str) -> Arguments:
    shape = [*d.shape(0, 2), 4]
    return inputs(op, d.tensor(shape), np.int32(d.between(0, 3)), d.flag())


@ops("UniqueV2 UniqueWithCountsV2")
def distinct_slices(d: Draw, op: str) -> Arguments:
    shape = d.of([9], [6, 1], [1, 5, 1], [2, 3])
    return inputs(op, d.tensor(shape), d.ints([d.axis(shape)]))
