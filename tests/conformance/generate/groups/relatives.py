"""The relatives of the ops in `ops`: older and newer versions, volumes, resizing, random numbers and fusions."""

from collections.abc import Callable
from itertools import product
from typing import Any

import numpy as np
import tensorflow as tf
import tensorflow.compat.v1 as tf1
from tensorflow import raw_ops as raw
from tensorflow.python.framework import op_def_library, op_def_registry

from case import EXACT, Case, Group
from draw import f16, f32, f64, i32, i64, u8
from parts import after

group = Group("relatives")

POSITIVE = (0.25, 3)


@group.per_dtype([f32, f64])
def more_elementwise(c: Case, dtype: tf.DType) -> None:
    x, unit, large = (c.draw.const([9], dtype, span) for span in ((-3, 3), (-0.9, 0.9), (1.1, 6)))
    c.fetch([op(x=x) for op in (raw.Expm1, raw.Atan, raw.Sinh, raw.Cosh, raw.Asinh, raw.Rint)], tf.math.erfc(large))
    c.fetch([op(x=unit) for op in (raw.Tan, raw.Asin, raw.Acos, raw.Atanh)], tf.acosh(large), tf.math.lgamma(large))
    sparse = x * tf.cast(x > 0, dtype)
    c.fetch([op(x=sparse, y=large) for op in (raw.Xdivy, raw.Xlogy, raw.Xlog1py, raw.Mod)], raw.MulNoNan(x=x, y=sparse))
    c.fetch(tf.atan2(x, unit), raw.ClipByValue(t=x, clip_value_min=unit, clip_value_max=large))
    for op in (tf.nn.selu, tf.nn.softsign, tf.math.reciprocal):
        c.fetch_with_gradients(op(x), x)
    c.fetch(tf.math.cumprod(unit, reverse=True), raw.LinSpace(start=x[0], stop=x[1], num=5))


@group.case(tolerance=EXACT)
def narrow_and_unsigned_integers(c: Case) -> None:
    for dtype in (tf.int8, tf.int16, u8, tf.uint16, tf.uint32, tf.uint64, i32):
        x, y = c.draw.const([12], dtype), c.draw.const([12], dtype, (1, 7))
        bits = (raw.BitwiseAnd, raw.BitwiseOr, raw.BitwiseXor, raw.LeftShift, raw.RightShift)
        c.fetch([op(x=x, y=y) for op in (*bits, raw.Mul, raw.Sub, raw.FloorDiv, raw.Less)], raw.Invert(x=x))
        c.fetch(tf.reduce_max(x), tf.cast(x, f64), tf.bitcast(x, u8))
    wide = c.draw.const([20], f32, (-99, 99))
    c.fetch(tf.cast(raw.Cast(x=wide, DstT=tf.bfloat16, Truncate=True), f32))


@group.case(tolerance=EXACT)
def more_movement(c: Case) -> None:
    x = c.draw.const([4, 6, 4, 8])
    c.fetch(tf.roll(x, [2, -7], [1, -1]), tf.reverse_sequence(x, [0, 6, 3, 1], 1), tf.linalg.band_part(x, 1, -1))
    c.fetch(tf.linalg.band_part(x, 0, 2), tf.nn.space_to_depth(x, 2), tf.nn.depth_to_space(x, 2))
    c.fetch(tf.space_to_batch(x, [2, 3], [[1, 1], [0, 2]]), tf.batch_to_space(x, [2, 2], [[1, 2], [0, 1]]))
    c.fetch(raw.SpaceToBatch(input=x, paddings=[[0, 2], [1, 1]], block_size=2), tf.batch_to_space(x, [4], [[0, 0]]))
    c.fetch(raw.Concat(concat_dim=1, values=[x, x]), raw.Gather(params=x, indices=[3, 0]))
    c.fetch(raw.Reverse(tensor=x, dims=[True, False, False, True]), tf.dynamic_partition(x, [1, 0, 1, 2], 4))
    for mode in ("REFLECT", "SYMMETRIC"):
        c.fetch_with_gradients(tf.pad(x[0, :, :, 0], [[2, 3], [1, 0]], mode), x)
    points, updates = [[1, 2], [3, 0], [0, 5]], c.draw.const([3, 4, 8])
    for op in (raw.TensorScatterUpdate, raw.TensorScatterAdd, raw.TensorScatterSub, raw.TensorScatterMax):
        c.fetch(op(tensor=x, indices=points, updates=updates))
    c.fetch(raw.TensorStridedSliceUpdate(input=x, begin=[3], end=[0], strides=[-2], value=x[:2]))
    c.fetch(tf1.sparse_to_dense([[0, 1], [2, 2]], [3, 4], [5, 6], -1))


@group.case()
def searches_and_segments(c: Case) -> None:
    ids, x = c.draw.const([12], i32, (0, 5)), c.draw.const([12, 6])
    c.fetch(list(tf.unique_with_counts(ids)), list(raw.ListDiff(x=ids, y=[1, 4])), tf.math.in_top_k(ids, x, 2))
    for op in (raw.UnsortedSegmentMax, raw.UnsortedSegmentMin, raw.UnsortedSegmentProd):
        c.fetch(op(data=x, segment_ids=ids, num_segments=8))
    for op in (raw.SegmentMax, raw.SegmentMin, raw.SegmentProd, raw.SegmentMean):
        c.fetch(op(data=x, segment_ids=[0, 0, 0, 2, 2, 3, 3, 3, 3, 6, 6, 7]))


@group.case(tolerance=(1e-4, 1e-4))
def volumes(c: Case) -> None:
    x, kernel = c.draw.const([2, 5, 6, 4, 3]), c.draw.const([2, 3, 2, 3, 4], f32, (-0.5, 0.5))
    for strides, padding in product(([1, 1, 1, 1, 1], [1, 2, 1, 3, 1]), ("SAME", "VALID")):
        c.fetch_with_gradients(tf.nn.conv3d(x, kernel, strides, padding), x, kernel)
        for op in (tf.nn.max_pool3d, tf.nn.avg_pool3d):
            c.fetch_with_gradients(op(x, [1, 2, 3, 2, 1], strides, padding), x)


@group.case(tolerance=(1e-3, 1e-3))
def tiled_convolutions(c: Case) -> None:
    """Large enough for several tiles, with channels that fill no whole vector."""
    x = tf.random.stateless_uniform([2, 29, 31, 37], [1, 2], -1, 1)
    for shape, strides in (([3, 3, 37, 83], 1), ([1, 1, 37, 150], 1), ([1, 1, 37, 20], 2), ([5, 4, 37, 9], 2)):
        kernel = tf.random.stateless_uniform(shape, [3, 4], -0.1, 0.1)
        y = tf.nn.conv2d(x, kernel, strides, "SAME")
        dx, dk = tf.gradients(y, [x, kernel], tf.sin(y))
        c.fetch(y[:, ::7, ::5, ::4], tf.reduce_sum(y, [1, 2]), dx[:, ::7, ::5], tf.reduce_sum(dk, [0, 1]))
    for strides in (1, 2):
        kernel = tf.random.stateless_uniform([3, 3, 37, 1], [5, 6], -1, 1)
        y = tf.nn.depthwise_conv2d(x, kernel, [1, strides, strides, 1], "SAME")
        c.fetch(y[:, ::7, ::5], tf.reduce_sum(y, [1, 2]), tf.gradients(y, kernel))


@group.case(tolerance=(1e-4, 1e-4))
def more_layers(c: Case) -> None:
    x = c.draw.const([2, 7, 6, 5])
    c.fetch(tf.nn.lrn(x, 1, 2.0, 0.5, 0.75), tf.nn.max_pool2d(x, 3, 2, [[0, 0], [1, 2], [0, 1], [0, 0]]))
    c.fetch_with_gradients(raw.MaxPoolV2(input=x, ksize=[1, 2, 3, 1], strides=[1, 2, 1, 1], padding="SAME"), x)
    scale, offset, mean, variance = (c.draw.const([5], f32, POSITIVE) for _ in range(4))
    for op, training in product((raw.FusedBatchNorm, raw.FusedBatchNormV2), (False, True)):
        y = op(x=x, scale=scale, offset=offset, mean=mean, variance=variance, is_training=training)[0]
        c.fetch_with_gradients(y, x, scale, offset)
    first = tf.transpose(x, [0, 3, 1, 2])
    y = tf1.nn.fused_batch_norm(first, scale, offset, data_format="NCHW")[0]
    c.fetch_with_gradients(y, x, scale)
    c.fetch(tf.nn.atrous_conv2d(x, c.draw.const([3, 3, 5, 2]), 2, "SAME"))


@group.case(tolerance=(1e-3, 1e-4))
def resizing(c: Case) -> None:
    x = c.draw.const([1, 5, 7, 2])
    ops = (raw.ResizeNearestNeighbor, raw.ResizeBilinear, raw.ResizeBicubic)
    for op, size, mode in product(ops, ([9, 4], [1, 14]), ({}, {"align_corners": True}, {"half_pixel_centers": True})):
        c.fetch_with_gradients(op(images=x, size=size, **mode), x)


@group.case()
def counts_and_diagonals(c: Case) -> None:
    ids, x = c.draw.indices([3, 7], 6), c.draw.const([2, 4, 5])
    c.fetch(raw.Bincount(arr=ids, size=5, weights=c.draw.const([3, 7])), raw.Bucketize(input=x, boundaries=[-1, 0, 0.5]))
    c.fetch([raw.DenseBincount(input=ids, size=5, weights=tf.zeros([0]), binary_output=it) for it in (False, True)])
    c.fetch(tf.linalg.diag(x), tf.linalg.diag(x, k=-1, num_cols=7, padding_value=3), raw.MatrixDiag(diagonal=x))
    c.fetch_with_gradients(tf.linalg.diag_part(x, k=2), x)
    c.fetch(tf.linalg.set_diag(x, x[:, 0, :3], k=-1))


@group.case(tolerance=(1e-3, 1e-4))
def warps_and_patches(c: Case) -> None:
    x, transforms = c.draw.const([2, 5, 6, 2]), c.draw.const([2, 8]) * [1, 1, 3, 1, 1, 3, 0.01, 0.01]
    given = {"images": x, "transforms": transforms, "output_shape": [4, 7], "fill_value": 2}
    for interpolation, mode in product(("NEAREST", "BILINEAR"), ("CONSTANT", "NEAREST", "REFLECT", "WRAP")):
        c.fetch(raw.ImageProjectiveTransformV3(**given, interpolation=interpolation, fill_mode=mode))
    c.fetch([tf.image.extract_patches(x, [1, 2, 3, 1], [1, 2, 1, 1], [1, 1, 2, 1], it) for it in ("SAME", "VALID")])


@group.case()
def rare_forms(c: Case) -> None:
    x, weights = c.draw.const([2, 5, 4, 6], i32), c.draw.const([2, 2, 6, 3], i32)
    window = {"strides": [1, 2, 1, 1], "padding": "SAME"}
    y = raw.Conv2D(input=x, filter=weights, **window)
    c.fetch(y, raw.Conv2DBackpropInput(input_sizes=[5, 4], filter=weights, out_backprop=y, **window))
    pooled = raw.MaxPool(input=x, ksize=[1, 2, 2, 1], **window)
    c.fetch(raw.MaxPoolGrad(orig_input=x, orig_output=pooled, grad=pooled, ksize=[1, 2, 2, 1], **window))
    c.fetch(raw.MaxPool(input=x, ksize=[1, 1, 1, 3], strides=[1, 1, 1, 3], padding="VALID"))
    c.fetch(raw.ReluGrad(gradients=x + 1, features=x), raw.SqrtGrad(y=[0.0, 2.0], dy=[0.0, 1.0]))
    c.fetch(tf.scatter_nd([[1], [1], [3]], [True, False, True], [5]))


@group.case(tolerance=(1e-4, 1e-4))
def fusions(c: Case) -> None:
    def fused(op: str, ops: list[str], args: list[tf.Tensor], **inputs: Any) -> tf.Tensor:
        # Internal ops have no Python wrapper, which is what fills in the defaults.
        optional = (attr.name for attr in op_def_registry.get(op).attr if attr.HasField("default_value"))
        given = {name: None for name in optional if name != "num_host_args"} | inputs | {"args": args, "fused_ops": ops}
        return op_def_library.apply_op(op, "fused", **given, **({"num_args": len(args)} if op == "_FusedConv2D" else {}))

    x, kernel, bias = c.draw.const([2, 6, 5, 3]), c.draw.const([3, 3, 3, 4]), c.draw.const([4])
    norm = [c.draw.const([4], f32, POSITIVE) for _ in range(4)]
    conv = {"input": x, "filter": kernel, "strides": [1, 1, 1, 1], "padding": "SAME", "host_args": []}
    for activation in ([], ["Relu"], ["Relu6"], ["Elu"], ["LeakyRelu"]):
        c.fetch(fused("_FusedMatMul", ["BiasAdd", *activation], [bias], a=x[0, 0], b=kernel[0, 0]))
        c.fetch(fused("_FusedConv2D", ["BiasAdd", *activation], [bias], **conv))
        c.fetch(fused("_FusedConv2D", ["FusedBatchNorm", *activation], norm, **conv))


@group.case(steps=3, tolerance=EXACT)
def uniform_numbers(c: Case) -> None:
    seed = [c.draw.between(-99, 99), c.draw.between(1, 99)]
    seeds = {"seed": seed[0], "seed2": seed[1]}
    for dtype in (f16, f32, f64):
        c.fetch(raw.RandomUniform(shape=[3, 5], dtype=dtype, **seeds), tf.random.stateless_uniform([7], seed, dtype=dtype))
        c.fetch(raw.StatelessRandomUniform(shape=[7], seed=seed, dtype=dtype))
    for dtype in (i32, i64):
        c.fetch(raw.RandomUniformInt(shape=[9], minval=tf.constant(-5, dtype), maxval=50, **seeds))
        c.fetch([tf.random.stateless_uniform([9], seed, *span, dtype) for span in ((-5, 50), (None, None))])
    logits = c.draw.const([2, 5])
    c.fetch(raw.RandomShuffle(value=tf.range(11), **seeds), tf.random.experimental.stateless_shuffle(tf.range(9), seed))
    c.fetch(raw.Multinomial(logits=logits, num_samples=6, **seeds), tf.random.stateless_categorical(logits, 6, seed))
    state = tf.Variable([5, 0, 7], dtype=i64)
    c.fetch(raw.RngReadAndSkip(resource=state.handle, alg=1, delta=tf.constant(3, tf.uint64)))


@group.per_dtype([f32, f64], steps=3)
def normal_numbers(c: Case, dtype: tf.DType) -> None:
    seed = [c.draw.between(1, 99), c.draw.between(1, 99)]
    for op in (raw.RandomStandardNormal, raw.TruncatedNormal):
        c.fetch(op(shape=[41], dtype=dtype, seed=seed[0], seed2=seed[1]))
    c.fetch([op([41], seed, dtype=dtype) for op in (tf.random.stateless_normal, tf.random.stateless_truncated_normal)])


@group.case(steps=4)
def more_optimisers(c: Case) -> None:
    def apply(op: Callable[..., tf.Operation], slots: str, **inputs: Any) -> None:
        state = {name: tf.Variable(c.draw.array([5, 3], f32, (0.1, 0.4) if name == "mg" else POSITIVE)) for name in slots.split()}
        grad = c.draw.const([3 if "indices" in inputs else 5, 3])
        update = op(**{name: variable.handle for name, variable in state.items()}, grad=grad, lr=0.1, **inputs)
        c.fetch(after([update], lambda: [variable.read_value() for variable in state.values()]))

    moments = {"beta1_power": 0.8, "beta1": 0.9, "beta2": 0.99, "epsilon": 0.01}
    apply(raw.ResourceApplyAdaMax, "var m v", **moments)
    apply(raw.ResourceApplyAdamWithAmsgrad, "var m v vhat", beta2_power=0.9, **moments)
    for form, rows in (("", {}), ("Sparse", {"indices": [4, 0, 2]})):
        rule = {name: getattr(raw, f"Resource{form}Apply{name}") for name in ("Adagrad", "Adadelta", "Momentum")}
        apply(rule["Adagrad"], "var accum", **rows)
        apply(rule["Adadelta"], "var accum accum_update", rho=0.9, epsilon=0.01, **rows)
        apply(rule["Momentum"], "var accum", momentum=0.9, **rows)
    apply(raw.ResourceApplyCenteredRMSProp, "var mg ms mom", rho=0.9, momentum=0.5, epsilon=0.01)


@group.case(steps=2)
def variable_scatters(c: Case) -> None:
    for kind in ("Sub", "Mul", "Div", "Min", "Max"):
        v, updates = tf.Variable(c.draw.array([4, 3])), c.draw.const([3, 3], f32, POSITIVE)
        update = getattr(raw, f"ResourceScatter{kind}")(resource=v.handle, indices=[1, 3, 1], updates=updates)
        c.fetch(after([update], v.read_value))
    v, old = tf.Variable(c.draw.array([4, 3])), tf1.Variable(c.draw.array([4, 3]), use_resource=False)
    c.fetch(v.scatter_nd_add([[0, 1], [3, 2]], [1.0, 2.0])[1:, ::2] * 1, tf1.scatter_add(old, [2, 0], v[:2] * 0 + 1) * 1)
    w = tf.Variable(c.draw.array([4, 3]))
    c.fetch(w[1:, ::-2].assign(c.draw.const([3, 2])) * 1)


def sequences(c: Case) -> None:
    x = c.placeholder("x", c.draw.array([6, 2]))
    parts = tf.TensorArray(f32, 3, infer_shape=False).split(x, np.int64([1, 3, 2]))
    c.fetch_with_gradients(parts.concat(), x)
    c.fetch_with_gradients(tf.TensorArray(f32, 6).scatter([5, 0, 3, 1, 2, 4], x).gather([4, 5]), x)


group.add("v1-sequences", sequences, v1_control_flow=True)
group.add("v2-sequences", sequences)
