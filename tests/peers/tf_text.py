"""TensorFlow's median call of a model that parses 1,000 Examples, or vectorises 1,000 sentences.

`--export` writes the model as a conformance case. Without it, this prints one JSON line. The input is a tensor already,
so no conversion from Python is timed.
"""

import argparse
import json
import statistics
import time
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf

ROWS = 1000
RNG = np.random.default_rng(0)
WORDS = ["".join(RNG.choice(list("abcdefghijklmnopqrstuvwxyz"), RNG.integers(2, 10))) for _ in range(5000)]


def words(count: int) -> list[str]:
    """They follow Zipf's law, as those of a language do."""
    return [WORDS[rank % len(WORDS)] for rank in RNG.zipf(1.2, count)]


def parse_examples(module: tf.Module) -> list[bytes]:
    """A click log's: 13 numbers, 8 ids, an embedding, a name, and a history of any length."""
    spec = {f"number_{at}": tf.io.FixedLenFeature([], tf.float32) for at in range(13)}
    spec |= {f"id_{at}": tf.io.FixedLenFeature([], tf.int64, 0) for at in range(8)}
    spec |= {"embedding": tf.io.FixedLenFeature([32], tf.float32), "name": tf.io.FixedLenFeature([], tf.string)}

    def serve(x: tf.Tensor) -> dict[str, tf.Tensor]:
        features = tf.io.parse_example(x, spec | {"history": tf.io.VarLenFeature(tf.int64)})
        return features | {"history": features["history"].values}

    def example() -> bytes:
        feature = {f"number_{at}": {"float_list": {"value": RNG.random(1)}} for at in range(13)}
        feature |= {f"id_{at}": {"int64_list": {"value": RNG.integers(1, 10**6, 1)}} for at in range(8)}
        feature["embedding"] = {"float_list": {"value": RNG.random(32)}}
        feature["history"] = {"int64_list": {"value": RNG.integers(1, 10**6, RNG.integers(1, 20))}}
        feature["name"] = {"bytes_list": {"value": [words(1)[0].encode()]}}
        return tf.train.Example(features={"feature": feature}).SerializeToString()

    module.serve = serve
    return [example() for _ in range(ROWS)]


def vectorise_sentences(module: tf.Module) -> list[bytes]:
    """Keras's `TextVectorization`, on sentences of 5 to 30 words."""
    module.layer = keras.layers.TextVectorization(vocabulary=sorted(set(WORDS[:4000])), output_sequence_length=32)
    module.table = module.layer._lookup_layer.lookup_table
    module.serve = lambda x: {"ids": module.layer(x)}
    return [(" ".join(words(RNG.integers(5, 31))).capitalize() + ".").encode() for _ in range(ROWS)]


WORKLOADS = {"parse-examples": parse_examples, "vectorise-sentences": vectorise_sentences}


def export(workload: str, folder: Path) -> None:
    module = tf.Module()
    x = np.array(WORKLOADS[workload](module), "S")
    signature = tf.function(module.serve).get_concrete_function(tf.TensorSpec([None], tf.string, "x"))
    tf.saved_model.save(module, str(folder / "model"), signature)
    np.save(folder / "x.npy", x)
    outputs = signature(tf.constant(x))
    arrays = {name: np.array(it, "S" if it.dtype == tf.string else None) for name, it in outputs.items()}
    np.savez(folder / "expected.npz", **arrays)
    case = {"graph": "model", "signature": "serving_default", "cpus": 1, "feeds": {"x": "x.npy"}, "fetches": list(outputs)}
    (folder / "case.json").write_text(json.dumps(case))


def median_call_us(folder: Path) -> float:
    model = tf.saved_model.load(str(folder / "model"))
    x = tf.constant(np.load(folder / "x.npy"))
    times = []
    for _ in range(300):
        start = time.perf_counter()
        model.signatures["serving_default"](x=x)
        times.append(time.perf_counter() - start)
    return statistics.median(times) * 1e6


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--export", choices=WORKLOADS)
    args = parser.parse_args()
    if args.export:
        export(args.export, args.folder)
    else:
        print(json.dumps({"workload": args.folder.name, "median_us": round(median_call_us(args.folder), 2)}))
