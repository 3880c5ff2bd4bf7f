"""Keras's image models with random weights: exports one as a conformance case, or times TensorFlow on that export.

Timing prints one JSON line. It runs in a process of its own, so that the peak memory is that of serving alone.
"""

import argparse
import json
import statistics
import time
from pathlib import Path

import numpy as np
import tensorflow as tf


def export(name: str, folder: Path) -> None:
    import keras  # Serving does not need it.

    keras.utils.set_random_seed(0)
    model = getattr(keras.applications, name)(weights=None, classifier_activation=None)
    images = np.random.default_rng(0).uniform(-1, 1, (4, 224, 224, 3)).astype(np.float32)
    # Statistics from real activations keep the logits from vanishing or exploding, which would hide errors.
    for layer in model.layers:
        if isinstance(layer, keras.layers.BatchNormalization):
            layer.momentum = 0.0
    model(images, training=True)
    model.export(str(folder / "model"), verbose=False)

    loaded = tf.saved_model.load(str(folder / "model"))
    serve = loaded.signatures["serving_default"]
    (key,) = serve.structured_input_signature[1]
    expected = {fetch: value.numpy() for fetch, value in serve(**{key: images[:1]}).items()}
    np.save(folder / "image.npy", images[:1])
    np.savez(folder / "expected.npz", **expected)
    case = {"graph": "model", "signature": "serving_default", "cpus": 1, "feeds": {key: "image.npy"}}
    case |= {"init": [], "targets": [], "fetches": list(expected), "rtol": 1e-3, "atol": 1e-3}
    (folder / "case.json").write_text(json.dumps(case))


def measure(folder: Path) -> None:
    model = tf.saved_model.load(str(folder / "model"))
    serve = model.signatures["serving_default"]
    feeds = {key: tf.constant(np.load(folder / "image.npy")) for key in serve.structured_input_signature[1]}
    times = []
    for _ in range(40):
        start = time.perf_counter()
        serve(**feeds)
        times.append(time.perf_counter() - start)
    print(json.dumps({"median_us": statistics.median(times[10:]) * 1e6}))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--export", metavar="MODEL", help="a class of keras.applications, such as ResNet50")
    args = parser.parse_args()
    if args.export:
        export(args.export, args.folder)
    else:
        measure(args.folder)
