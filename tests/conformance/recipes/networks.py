"""The layers of neural networks."""

from typing import Any

import numpy as np
import tensorflow as tf

from .draw import Arguments, Draw, inputs, ops, tensors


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
