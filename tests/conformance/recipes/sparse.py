"""Sparse and ragged tensors."""

import numpy as np
import tensorflow as tf

from .draw import Arguments, Draw, inputs, ops


def filled_shape(d: Draw, low: int = 1, high: int = 3) -> list[int]:
    return [d.of(1, 2, 3, 4) for _ in range(d.of(*range(low, high + 1)))]


@ops("SparseReorder SparseReshape SparseSlice SparseSplit SparseFillEmptyRows SparseSoftmax SetSize")
def layout(d: Draw, op: str) -> Arguments:
    shape = filled_shape(d, 2)
    indices, values, sizes = d.sparse(shape)
    order = d.rng.permutation(len(values))
    corner = [np.int64([d.of(0, 1, 2, 3) for _ in shape]) for _ in range(2)]
    arguments = {
        "SparseReorder": (indices[order], values[order], sizes),
        "SparseReshape": (indices, sizes, np.int64(d.of([-1], [shape[-1], -1], d.near(shape[::-1])))),
        "SparseSlice": (indices, values, sizes, *corner),
        "SparseSplit": (np.int64(d.axis(shape)), indices, values, sizes, d.of(1, 2, 3)),
        "SparseFillEmptyRows": (*d.of((indices, values), (indices[order], values[order])), sizes, d.tensor([])),
    }
    return inputs(op, *arguments.get(op, (indices, values, sizes)))


@ops("SparseConcat")
def concat(d: Draw, op: str) -> Arguments:
    shape = filled_shape(d)
    axis = d.axis(shape)
    parts = [d.sparse([d.size() if at == axis % len(shape) else n for at, n in enumerate(shape)]) for _ in range(3)]
    return inputs(op, *map(list, zip(*parts)), axis)


@ops("SparseAdd SparseSparseMaximum SparseSparseMinimum EditDistance")
def pair(d: Draw, op: str) -> Arguments:
    shape = filled_shape(d, 2)
    threshold = np.asarray(d.of(0, 2), d.dtype.real_dtype.as_numpy_dtype)
    last = {"SparseAdd": [threshold], "EditDistance": [d.flag()]}.get(op, [])
    return inputs(op, *d.sparse(shape), *d.sparse(shape), *last)


@ops("SparseDenseCwiseAdd SparseDenseCwiseMul SparseDenseCwiseDiv SparseTensorDenseAdd")
def with_dense(d: Draw, op: str) -> Arguments:
    shape = filled_shape(d)
    dense = d.tensor(d.part(shape) if "Cwise" in op else d.near(shape))
    return inputs(op, *d.sparse(shape), np.where(dense == 0, np.ones_like(dense), dense))


@ops("SparseReduceSum SparseReduceMax SparseReduceSumSparse SparseReduceMaxSparse")
def reduction(d: Draw, op: str) -> Arguments:
    shape = filled_shape(d)
    return inputs(op, *d.sparse(shape), np.int32(d.rng.permutation(len(shape))[: d.of(1, 2)]), d.flag())


@ops("SparseTensorDenseMatMul")
def product(d: Draw, op: str) -> Arguments:
    if d.dtype.is_complex:
        raise ValueError("the list of ops says that it takes no complex numbers")
    (m, k, n), flips = filled_shape(d, 3), [d.flag(), d.flag()]
    return inputs(op, *d.sparse([k, m] if flips[0] else [m, k]), d.tensor(d.near([n, k] if flips[1] else [k, n])), *flips)


@ops("SparseSegmentSum SparseSegmentMean SparseSegmentSqrtN SparseSegmentSumWithNumSegments")
@ops("SparseSegmentMeanWithNumSegments SparseSegmentSumGrad SparseSegmentMeanGrad SparseSegmentSqrtNGradV2")
def segments(d: Draw, op: str) -> Arguments:
    count = d.of(1, 3, 6) if "Grad" in op else d.size()  # Without indices, TensorFlow leaves a gradient uninitialised.
    last = [np.int32(d.between(4, 5))] if "Grad" in op or "Num" in op else []
    return inputs(op, d.tensor([4, *d.shape(0, 2)]), d.indices([count], 4), np.sort(d.indices([count], 4)), *last)


@ops("DenseToDenseSetOperation DenseToSparseSetOperation SparseToSparseSetOperation")
def sets(d: Draw, op: str) -> Arguments:
    groups = filled_shape(d, 1, 2)
    kinds = op.removesuffix("SetOperation").split("To")
    first, second = (d.sparse([*groups, 5]) if kind == "Sparse" else [d.tensor([*groups, 4])] for kind in kinds)
    return inputs(op, *first, *second, d.of("a-b", "b-a", "intersection", "union"))


@ops("SparseBincount RaggedBincount SparseCountSparseOutput RaggedCountSparseOutput DenseCountSparseOutput")
def counts(d: Draw, op: str) -> Arguments:
    indices, _, sizes = d.sparse(filled_shape(d, 1, 2))
    shape = filled_shape(d, 1, 2) if op.startswith("Dense") else [len(indices)]
    values, is_binary = d.indices(shape, 6), d.flag()
    source = {"S": [indices, values, sizes], "R": [d.splits(len(indices)), values], "D": [values]}[op[0]]
    weights = d.tensor([0] if is_binary else d.of([0], shape))
    if op.endswith("Bincount"):
        return inputs(op, *source, d.ints(d.between(1, 7)), weights, is_binary)
    return inputs(op, *source, weights, is_binary, d.of(-1, 8), d.of(-1, 3))


@ops("SerializeSparse SerializeManySparse DeserializeSparse DeserializeManySparse")
def serialised(d: Draw, op: str) -> Arguments:
    parts = d.sparse(filled_shape(d, 2))
    if op.startswith("Serialize"):
        if d.dtype == tf.string:
            raise ValueError("the bytes differ, as the list of ops says")
        return inputs(op, *parts)
    return inputs(op, tf.io.serialize_many_sparse(tf.SparseTensor(*parts)).numpy(), d.dtype)


def ragged(d: Draw) -> tuple[list[np.ndarray], np.ndarray]:
    """The splits of each level, and the values."""
    values = d.tensor([d.size() + d.size(), *filled_shape(d, 0, 1)])
    levels = [d.splits(len(values))]
    if d.flag():
        levels.insert(0, d.splits(len(levels[0]) - 1))
    return [d.ints(level) for level in levels], values


@ops("RaggedGather RaggedTensorToSparse")
def ragged_rows(d: Draw, op: str) -> Arguments:
    levels, values = ragged(d)
    indices = d.indices(filled_shape(d, 1, 2), len(levels[0]) - 1)
    return inputs(op, levels, values, *([indices, len(levels) + indices.ndim - 1] if op == "RaggedGather" else []))


@ops("RaggedTensorToTensor")
def ragged_to_dense(d: Draw, op: str) -> Arguments:
    levels, values = ragged(d)
    shape = d.of(-1, [d.of(-1, -1, 1, 5) for _ in range(len(levels) + 1)] + list(values.shape[1:]))
    kinds = ["ROW_SPLITS"] * len(levels)
    if d.flag():
        kinds = ["FIRST_DIM_SIZE"] + ["VALUE_ROWIDS"] * len(levels)
        levels = [d.ints(len(levels[0]) - 1)] + [d.ints(np.repeat(range(len(it) - 1), np.diff(it))) for it in levels]
    return inputs(op, d.ints(shape), values, d.tensor(d.of([], list(values.shape[1:]))), levels, kinds)


@ops("RaggedRange")
def ranges(d: Draw, op: str) -> Arguments:
    rows = d.size()
    return inputs(op, *(d.tensor(d.of([], [rows])) for _ in range(3)), d.of(tf.int32, tf.int64))


@ops("RaggedFillEmptyRows")
def fill_ragged(d: Draw, op: str) -> Arguments:
    count = d.size()
    return inputs(op, np.sort(d.rng.integers(0, 4, count)), d.tensor([count]), np.int64(d.of(4, 6)), d.tensor([]))
