"""Image models: decoding, resizing, convolutions and detection."""

from collections.abc import Callable

import keras
import numpy as np
import tensorflow as tf
from keras import layers

from draw import Draw, strings
from model import Group, Model, Tensors, functional, stack, state_of, traced

GROUP = Group("vision")


def from_bytes(decode: Callable[[tf.Tensor], tf.Tensor], files: list[tf.Tensor], atol: float = 1e-5) -> Model:
    """A classifier of encoded images of any size."""
    net = keras.Sequential([keras.Input([12, 12, 3]), layers.Conv2D(4, 3, activation="relu"), layers.Flatten(), layers.Dense(3)])

    def serve(images: tf.Tensor) -> Tensors:
        pixels = tf.map_fn(lambda file: tf.image.resize(decode(file), (12, 12)) / 255, images, fn_output_signature=tf.float32)
        return {"pixels": pixels, "scores": tf.nn.softmax(net(pixels))}

    return traced(serve, {"images": strings(file.numpy() for file in files)}, state_of(net), atol=atol)


def resized(draw: Draw, *methods: str, antialias: bool = False) -> Model:
    """An image made shorter and wider by each method."""
    resizers = {method: layers.Resizing(7, 16, method, antialias=antialias) for method in methods}
    return functional(lambda x: {method: resize(x) for method, resize in resizers.items()}, {"x": draw.fractions(2, 12, 10, 3)})


@GROUP
def jpeg_bytes(draw: Draw) -> Model:
    """Baseline, progressive and grey JPEG. Decoders may differ by a few levels of 255."""
    files = [tf.io.encode_jpeg(draw.picture(21, 30)), tf.io.encode_jpeg(draw.picture(32, 17), progressive=True)]
    files.append(tf.io.encode_jpeg(draw.picture(16, 16, 1)))
    return from_bytes(lambda file: tf.io.decode_jpeg(file, 3), files, atol=0.02)


@GROUP
def png_bytes(draw: Draw) -> Model:
    """Grey, RGB and RGBA PNG."""
    return from_bytes(lambda file: tf.io.decode_png(file, 3), [tf.io.encode_png(draw.picture(15, 20, n)) for n in (1, 3, 4)])


@GROUP
def base64_image(draw: Draw) -> Model:
    """An image in web-safe base 64, whose format the model finds out."""
    files = [tf.io.encode_base64(tf.io.encode_png(draw.picture(15, 20))) for _ in range(2)]
    return from_bytes(lambda text: tf.io.decode_image(tf.io.decode_base64(text), 3, expand_animations=False), files)


@GROUP
def resize_common(draw: Draw) -> Model:
    """`Resizing` by the three usual methods."""
    return resized(draw, "bilinear", "nearest", "bicubic")


@GROUP
def resize_lanczos(draw: Draw) -> Model:
    """`Resizing` by Lanczos's kernels."""
    return resized(draw, "lanczos3", "lanczos5")


@GROUP
def resize_antialiased(draw: Draw) -> Model:
    """`Resizing` with antialiasing, as models ported from Pillow or PyTorch use it."""
    return resized(draw, "bilinear", "bicubic", antialias=True)


@GROUP
def resize_area(draw: Draw) -> Model:
    """A thumbnail by `tf.image.resize`'s mean over areas."""
    return traced(lambda x: {"small": tf.image.resize(x, (5, 4), "area")}, {"x": draw.fractions(2, 12, 10, 3)})


@GROUP
def crop_and_rescale(draw: Draw) -> Model:
    """`uint8` pixels resized to an aspect ratio, cropped about the centre, rescaled and classified."""
    prepare = layers.Resizing(14, 14, crop_to_aspect_ratio=True), layers.CenterCrop(10, 10), layers.Rescaling(1 / 127.5, -1)
    return stack(draw.picture(20, 26)[None], *prepare, layers.Conv2D(4, 3), layers.GlobalMaxPooling2D())


@GROUP
def colour_adjustments(draw: Draw) -> Model:
    """`tf.image`'s colour spaces and adjustments."""

    def serve(x: tf.Tensor) -> Tensors:
        adjusted = tf.image.adjust_contrast(tf.image.adjust_saturation(tf.image.adjust_hue(x, 0.1), 1.3), 0.8)
        return {"adjusted": tf.image.per_image_standardization(adjusted), "hsv": tf.image.rgb_to_hsv(x)}

    return traced(serve, {"x": draw.fractions(2, 6, 6, 3)})


@GROUP
def detector_nms(draw: Draw) -> Model:
    """A detector's last stage: hard and soft suppression of overlapping boxes."""

    def serve(boxes: tf.Tensor, scores: tf.Tensor) -> Tensors:
        kept = tf.image.non_max_suppression(boxes, scores, 10, 0.4, 0.1)
        soft, rescored = tf.image.non_max_suppression_with_scores(boxes, scores, 10, score_threshold=0.1, soft_nms_sigma=0.5)
        return {"boxes": tf.gather(boxes, kept), "soft": soft, "rescored": rescored}

    return traced(serve, {"boxes": draw.boxes(30), "scores": draw.fractions(30)})


@GROUP
def detector_padded_nms(draw: Draw) -> Model:
    """Batched suppression with a fixed number of results, which TensorFlow builds from loops."""

    def serve(boxes: tf.Tensor, scores: tf.Tensor) -> Tensors:
        kept, count = tf.image.non_max_suppression_padded(boxes, scores, 12, 0.3, 0.3, pad_to_max_output_size=True, tile_size=8)
        return {"kept": kept, "count": count}

    return traced(serve, {"boxes": draw.boxes(2, 20), "scores": draw.fractions(2, 20)})


@GROUP
def detector_combined_nms(draw: Draw) -> Model:
    """Suppression for each class and image at once, as in YOLO and RetinaNet."""

    def serve(boxes: tf.Tensor, scores: tf.Tensor) -> Tensors:
        return tf.image.combined_non_max_suppression(boxes, scores, 4, 12, 0.3, 0.8)._asdict()

    return traced(serve, {"boxes": draw.boxes(2, 20, 1), "scores": draw.fractions(2, 20, 3)})


@GROUP
def detector_crops(draw: Draw) -> Model:
    """The regions of a two-stage detector, some of which cross the image's edge."""

    def serve(x: tf.Tensor, boxes: tf.Tensor, image: tf.Tensor) -> Tensors:
        return {method: tf.image.crop_and_resize(x, boxes, image, (4, 3), method) for method in ("bilinear", "nearest")}

    return traced(serve, {"x": draw.floats(2, 9, 11, 3), "boxes": 1.2 * draw.boxes(5), "image": draw.ints(2, 5, dtype=np.int32)})


@GROUP
def unet(draw: Draw) -> Model:
    """A segmenter with separable, dilated and transposed convolutions, and a skip."""

    def body(x: keras.KerasTensor) -> keras.KerasTensor:
        skip = layers.GroupNormalization(2)(layers.SeparableConv2D(4, 3, padding="same", activation="silu")(x))
        low = layers.Conv2D(8, 3, padding="same", dilation_rate=2, groups=2)(layers.MaxPooling2D()(skip))
        ups = layers.Conv2DTranspose(4, 3, 2, "same")(low), layers.UpSampling2D(interpolation="bilinear")(low)
        return layers.Conv2D(3, 1, activation="softmax")(layers.Concatenate()([skip, *ups]))

    return functional(body, {"x": draw.floats(2, 12, 12, 3)})


@GROUP
def volumes(draw: Draw) -> Model:
    """An autoencoder of volumes."""
    down = layers.Conv3D(4, 3, padding="same", activation="relu"), layers.MaxPooling3D(), layers.BatchNormalization()
    up = layers.Conv3DTranspose(2, 3, 2, "same"), layers.AveragePooling3D(2, padding="same"), layers.UpSampling3D()
    return stack(draw.floats(2, 6, 6, 6, 2), *down, *up)


@GROUP
def conv_lstm(draw: Draw) -> Model:
    """A predictor of a video's next frame."""
    return stack(draw.floats(2, 4, 6, 6, 1), layers.ConvLSTM2D(3, 3, padding="same"), layers.Conv2D(1, 1))
