"""Images: lossless codecs, resampling, colour and boxes."""

import numpy as np
import tensorflow as tf

from .draw import Arguments, Draw, inputs, ops, text

FILTERS = ["lanczos1", "lanczos3", "lanczos5", "gaussian", "box", "triangle", "keyscubic", "mitchellcubic"]


def pictures(d: Draw) -> list[int]:
    return [d.of(1, 2), d.of(1, 3, 8), d.of(2, 5, 9), d.of(1, 3)]


def boxes(d: Draw, shape: list[int]) -> np.ndarray:
    corners = d.uniform([*shape, 2], -0.1, 0.5)
    return np.concatenate([corners, corners + d.uniform([*shape, 2], d.of(0.3, -0.2), 0.7)], -1)


@ops("DecodePng DecodeImage")
def png(d: Draw, op: str) -> Arguments:
    depth = d.of(np.uint8, np.uint8, np.uint16)
    pixels = d.rng.integers(0, np.iinfo(depth).max, [d.of(1, 4), d.of(1, 5), d.of(1, 2, 3, 4)]).astype(depth)
    file = tf.io.encode_png(pixels).numpy()
    dtype = d.of(tf.uint8, tf.uint16, *([tf.float32] if op == "DecodeImage" else []))
    return inputs(op, text(file[:40] if d.seldom() else file), d.of(0, 1, 3, 4), dtype)


@ops("EncodeJpeg EncodeJpegVariableQuality DecodeJpeg DecodeAndCropJpeg ExtractJpegShape")
def jpeg(d: Draw, op: str) -> Arguments:
    shape = [d.of(3, 16, 21), d.of(4, 17, 40), d.of(1, 3, 3)]
    pixels = np.uint8(tf.image.resize(d.uniform([4, 4, shape[2]], 0, 230), shape[:2]) + d.uniform(shape, 0, 25))
    options = {"quality": d.of(10, 75, 95), "progressive": d.flag(), "optimize_size": d.flag(), "chroma_downsampling": d.flag()}
    if op.startswith("Encode"):
        return inputs(op, pixels) | (options if op == "EncodeJpeg" else {"quality": np.int32(options["quality"])})
    file = text(tf.io.encode_jpeg(pixels, **options).numpy())
    if op == "ExtractJpegShape":
        return inputs(op, file, d.of(tf.int32, tf.int64))
    options = {"channels": d.of(0, 1, 3), "fancy_upscaling": d.flag(), "dct_method": d.of("", "INTEGER_ACCURATE")}
    if op == "DecodeJpeg":
        return inputs(op, file) | options | {"ratio": d.of(1, 1, 2, 4, 8)}
    return inputs(op, file, np.int32([1, 0, 2, shape[1]])) | options


@ops("ResizeArea")
def area(d: Draw, op: str) -> Arguments:
    return inputs(op, d.tensor(pictures(d)), np.int32([d.between(1, 9), d.between(1, 9)]), d.flag())


@ops("ScaleAndTranslate ScaleAndTranslateGrad")
def scale(d: Draw, op: str) -> Arguments:
    shape, size = pictures(d), [d.of(1, 4, 9), d.of(2, 7)]
    factors = d.of(np.float32(size) / np.float32(shape[1:3]), d.uniform([2], 0.3, 3))
    first = [d.tensor([shape[0], *size, shape[3]]), d.tensor(shape)] if "Grad" in op else [d.tensor(shape), np.int32(size)]
    return inputs(op, *first, factors, d.uniform([2], -2, 2) * d.flag(), d.of(*FILTERS), d.flag())


@ops("RGBToHSV HSVToRGB AdjustHue AdjustSaturation AdjustContrastv2")
def colour(d: Draw, op: str) -> Arguments:
    pixels = d.uniform(d.near([*pictures(d)[:3], 3]))
    amount = [d.uniform([], -1 if op == "AdjustHue" else 0, 1)] if op.startswith("Adjust") else []
    return inputs(op, pixels.astype(d.of(np.float32, np.float64)), *amount)


@ops("CropAndResize CropAndResizeGradImage CropAndResizeGradBoxes")
def crop(d: Draw, op: str) -> Arguments:
    shape, count, size = pictures(d), d.size(), [d.of(1, 3), d.of(1, 4)]
    chosen = boxes(d, [count]), np.int32(d.indices([count], shape[0]))
    gradient, method = d.uniform([count, *size, shape[3]]), d.of("bilinear", "nearest")
    if op == "CropAndResize":
        return inputs(op, d.tensor(shape), *chosen, np.int32(size), method, 2.0)
    if op.endswith("Image"):
        return inputs(op, gradient, *chosen, np.int32(shape), tf.float32, method)
    return inputs(op, gradient, d.tensor(shape), *chosen)


@ops("NonMaxSuppression NonMaxSuppressionV2 NonMaxSuppressionV3 NonMaxSuppressionV4 NonMaxSuppressionV5")
@ops("NonMaxSuppressionWithOverlaps")
def suppress(d: Draw, op: str) -> Arguments:
    count = d.of(0, 1, 12, 12)
    overlap, least = np.float32(d.of(0, 0.3, 0.5, 1)), d.uniform([], 0, 0.4)
    rest = {
        "": [0.3],
        "V2": [overlap],
        "V4": [overlap, least, d.flag()],
        "V5": [overlap, least, np.float32(d.of(0, 0.5)), d.flag()],
    }.get(op.removeprefix("NonMaxSuppression"), [overlap, least])
    first = d.uniform([count, count]) if op.endswith("Overlaps") else boxes(d, [count])
    return inputs(op, first, d.uniform([count]).round(d.of(1, 5)), np.int32(d.between(0, 9)), *rest)


@ops("CombinedNonMaxSuppression")
def suppress_by_class(d: Draw, op: str) -> Arguments:
    batch, count, classes = d.of(1, 2), d.of(1, 9), d.of(1, 3)
    limits = np.int32(d.between(1, 4)), np.int32(d.between(1, 9)), d.uniform([]), d.uniform([], 0, 0.5)
    return inputs(op, boxes(d, [batch, count, d.of(1, classes)]), d.uniform([batch, count, classes]), *limits, d.flag(), d.flag())


@ops("DrawBoundingBoxes DrawBoundingBoxesV2")
def draw_boxes(d: Draw, op: str) -> Arguments:
    shape = pictures(d)
    return inputs(op, d.tensor(shape), boxes(d, [shape[0], 3]), *([d.uniform([2, 4])] if op.endswith("2") else []))


@ops("ExtractGlimpse ExtractGlimpseV2")
def glimpse(d: Draw, op: str) -> Arguments:
    shape = pictures(d)
    window = np.int32([d.of(1, 3), 4]), d.uniform([shape[0], 2], -1, 2)
    return inputs(op, d.uniform(shape), *window, d.flag(), d.flag(), False, "zero")


@ops("StatelessSampleDistortedBoundingBox SampleDistortedBoundingBoxV2")
def random_crop(d: Draw, op: str) -> Arguments:
    corners = d.uniform([1, d.of(1, 3), 2], 0, 0.5)
    arguments = inputs(op, d.ints([d.of(9, 50), d.of(20, 64), 3]), np.concatenate([corners, corners + 0.4], -1), d.uniform([]))
    return arguments | ({"seed": d.ints([d.between(0, 999), 3])} if op.startswith("Stateless") else d.seeds())


@ops("MaxPoolWithArgmax Dilation2D Dilation2DBackpropInput Dilation2DBackpropFilter")
def maxima(d: Draw, op: str) -> Arguments:
    x, strides = d.tensor([d.of(1, 2), 6, 7, 2]), [1, d.of(1, 2), d.of(1, 3), 1]
    if op == "MaxPoolWithArgmax":
        return inputs(op, x, [1, d.of(1, 2), 3, 1], strides, d.of("SAME", "VALID"), tf.int64, d.flag())
    window = d.tensor([2, d.of(1, 3), 2])
    attrs = {"strides": strides, "rates": [1, d.of(1, 2), 1, 1], "padding": d.of("SAME", "VALID")}
    gradient = [d.tensor(tf.raw_ops.Dilation2D(input=x, filter=window, **attrs).shape.as_list())] if "Backprop" in op else []
    return inputs(op, x, window, *gradient) | attrs
