"""Special functions, quantisation and fused recurrent cells."""

import numpy as np
import tensorflow as tf

from .draw import Arguments, Draw, inputs, ops

QUANTISED = [tf.qint8, tf.quint8, tf.qint16, tf.quint16]


@ops("BesselI0 BesselI0e BesselI1 BesselI1e BesselJ0 BesselJ1 BesselK0 BesselK0e BesselK1 BesselK1e BesselY0 BesselY1")
@ops("Dawsn Digamma Expint FresnelCos FresnelSin Spence PopulationCount")
def special(d: Draw, op: str) -> Arguments:
    x = d.tensor([9])
    return inputs(op, x[x != 0] if op == "BesselY1" else x)  # TensorFlow's is NaN at its pole.


@ops("Erfinv Ndtri")
def quantile(d: Draw, op: str) -> Arguments:
    return inputs(op, np.asarray([*d.uniform([6], -0.2, 1), 0, 1, -1, 2], d.of(np.float32, np.float64)))


@ops("Igamma Igammac IgammaGradA RandomGammaGrad Zeta Polygamma NextAfter ApproximateEqual")
def special_pair(d: Draw, op: str) -> Arguments:
    if d.dtype not in (tf.float32, tf.float64):
        raise ValueError("TensorFlow's series round to 16 bits at each term")
    return inputs(op, np.abs(d.tensor([9])), np.abs(d.tensor([9] if op == "ApproximateEqual" else d.part([9]))))


@ops("Betainc")
def beta(d: Draw, op: str) -> Arguments:
    return inputs(op, d.uniform([5], 0.1, 9), d.uniform(d.of([], [5]), 0.1, 9), d.uniform([5], -0.1, 1.1))


@ops("FakeQuantWithMinMaxArgs FakeQuantWithMinMaxVars FakeQuantWithMinMaxVarsPerChannel FakeQuantWithMinMaxArgsGradient")
@ops("FakeQuantWithMinMaxVarsGradient FakeQuantWithMinMaxVarsPerChannelGradient")
def fake(d: Draw, op: str) -> Arguments:
    values = [d.uniform([4, 3], -4, 4) for _ in range(1 + op.endswith("Gradient"))]
    least = d.uniform([3] if "Channel" in op else [], -3, 1)
    bounds = [least, least + d.uniform([], 0.5, 4)]
    return inputs(op, *values, *(map(float, bounds) if "Args" in op else bounds), d.between(2, 12), d.flag())


def ranges(d: Draw) -> tuple[int, np.ndarray, np.ndarray]:
    """An axis of the shape [2, 3, 4], and the bounds along it."""
    axis = d.of(-1, -1, 1)
    shape = [3] if axis == 1 else []
    return axis, d.uniform(shape, -3, 0.4), d.uniform(shape, 0.5, 4)


@ops("QuantizeAndDequantizeV2 QuantizeAndDequantizeV3 QuantizeAndDequantizeV4")
def round_trip(d: Draw, op: str) -> Arguments:
    axis, *bounds = ranges(d)
    bits = d.of(2, 4, 8)
    rounding = d.of("HALF_TO_EVEN", "HALF_UP")
    attrs = {"num_bits": np.int32(bits)} if op.endswith("3") else {"num_bits": bits, "round_mode": rounding}
    flags = {name: d.flag() for name in ("signed_input", "range_given", "narrow_range")}
    return inputs(op, d.uniform([2, 3, 4], -4, 4), *bounds) | attrs | flags | {"axis": axis}


@ops("QuantizeV2 Dequantize")
def quantise(d: Draw, op: str) -> Arguments:
    (axis, *bounds), dtype = ranges(d), d.of(*QUANTISED)
    attrs = {"mode": d.of("MIN_COMBINED", "SCALED", *["MIN_FIRST"] * (axis < 0)), "narrow_range": d.flag(), "axis": axis}
    if op == "QuantizeV2":
        return inputs(op, d.uniform([2, 3, 4], -4, 4), *bounds, dtype) | attrs
    levels = d.rng.integers(0, 1 << 16, [2, 3, 4]).astype(dtype.name.removeprefix("q"))
    return inputs(op, levels.view(dtype.as_numpy_dtype), *bounds) | attrs


@ops("LSTMBlockCell BlockLSTM BlockLSTMV2")
def lstm(d: Draw, op: str) -> Arguments:
    batch, width, cells = (d.of(1, 2, 3) for _ in range(3))
    x = [d.uniform([batch, width], -2)] if op.endswith("Cell") else [np.int64(4), d.uniform([4, batch, width], -2)]
    shapes = [[batch, cells]] * 2 + [[width + cells, 4 * cells]] + [[cells]] * 3 + [[4 * cells]]
    return inputs(op, *x, *(d.uniform(shape, -1) for shape in shapes)) | {"cell_clip": d.of(-1.0, 0.3), "use_peephole": d.flag()}


@ops("GRUBlockCell")
def gru(d: Draw, op: str) -> Arguments:
    batch, width, cells = (d.of(1, 2, 3) for _ in range(3))
    shapes = [batch, width], [batch, cells], [width + cells, 2 * cells], [width + cells, cells], [2 * cells], [cells]
    return inputs(op, *(d.uniform(d.near(shape), -1) for shape in shapes))
