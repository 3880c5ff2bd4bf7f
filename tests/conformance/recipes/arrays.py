"""Ops that move elements."""


import numpy as np
import tensorflow as tf

from .draw import INTEGERS, Arguments, Draw, inputs, ops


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


@ops("Reshape ExpandDims Squeeze Transpose ConjugateTranspose ReverseV2 Tile BroadcastTo Fill")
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
    return inputs(op, *arguments[op.removeprefix("Conjugate")]())


@ops("BroadcastGradientArgs BroadcastArgs")
def broadcast_arguments(d: Draw, op: str) -> Arguments:
    shape = d.shape()
    return inputs(op, d.ints(d.part(shape)), d.ints(d.part(shape)))


@ops("InvertPermutation")
def invert(d: Draw, op: str) -> Arguments:
    return inputs(op, d.ints(d.rng.permutation(d.size()) + d.between(0, 0)))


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


@ops("Diag DiagPart")
def whole_diagonal(d: Draw, op: str) -> Arguments:
    shape = d.shape(1, 2)
    return inputs(op, d.tensor(shape if op == "Diag" else d.near(shape * 2)))


@ops("UnravelIndex")
def unravel(d: Draw, op: str) -> Arguments:
    return inputs(op, d.indices(d.of([], [4]), 6), d.ints(d.of([6], [2, 3], [3, 1, 4])))


@ops("InplaceUpdate InplaceAdd InplaceSub")
def in_place(d: Draw, op: str) -> Arguments:
    rest = d.shape(0, 2)
    return inputs(op, d.tensor([4, *rest]), np.int32(d.rng.permutation(4)[:2]), d.tensor(d.near([2, *rest])))
