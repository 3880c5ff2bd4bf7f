"""A training step with momentum, on processes of one thread each under MultiWorkerMirroredStrategy; or its export.

Arguments: `dense` or `convolutional`, and then the number of processes or `--export FOLDER`.
"""

import json
import multiprocessing
import os
import socket
import statistics
import sys
import time
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np

BATCHES = {"dense": (512, 784), "convolutional": (64, 32, 32, 3)}


def batch(name: str) -> tuple[Any, Any]:
    random = np.random.default_rng(0)
    return random.normal(size=BATCHES[name]).astype(np.float32), random.integers(0, 10, BATCHES[name][0])


def build(name: str, replicas: int) -> tuple[list[Any], Callable[[Any, Any], Any]]:
    """The variables and the step. A strategy adds up its replicas' gradients, so each divides its loss."""
    import keras
    import tensorflow as tf
    from keras import layers

    if name == "dense":
        body = [layers.Dense(width, activation="relu") for width in (1024, 512, 256)]
    else:
        body = [layers.Conv2D(width, 3, 2 if width > 32 else 1, "same", activation="relu") for width in (32, 64, 128)]
        body.append(layers.Flatten())
    model = keras.Sequential([keras.Input(BATCHES[name][1:]), *body, layers.Dense(10)])
    optimizer = keras.optimizers.SGD(0.001, momentum=0.9)
    optimizer.build(model.trainable_variables)

    def train(x: Any, y: Any) -> Any:
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(y, model(x))) / replicas
        gradients = tape.gradient(loss, model.trainable_variables)
        loss, *gradients = tf.identity_n([loss, *gradients], name="replica_mean")
        optimizer.apply(gradients, model.trainable_variables)
        return loss

    return [*model.variables, *optimizer.variables], train


def export(name: str, folder: Path) -> None:
    import tensorflow as tf

    variables, train = build(name, 1)
    module = tf.Module()
    module.state = [variable.value for variable in variables]
    specs = [tf.TensorSpec([None, *BATCHES[name][1:]]), tf.TensorSpec([None], tf.int64)]
    tf.saved_model.save(module, str(folder / "model"), {"train": tf.function(train, input_signature=specs)})
    for key, array in zip("xy", batch(name), strict=True):
        np.save(folder / f"{key}.npy", array)


def measure(name: str, rank: int, workers: list[str]) -> None:
    os.environ["TF_CONFIG"] = json.dumps({"cluster": {"worker": workers}, "task": {"type": "worker", "index": rank}})
    import tensorflow as tf

    tf.config.threading.set_intra_op_parallelism_threads(1)
    tf.config.threading.set_inter_op_parallelism_threads(1)
    strategy = tf.distribute.MultiWorkerMirroredStrategy() if len(workers) > 1 else tf.distribute.get_strategy()
    with strategy.scope():
        _, train = build(name, len(workers))
    x, y = (tf.constant(np.array_split(array, len(workers))[rank]) for array in batch(name))
    step = tf.function(lambda x, y: strategy.run(train, (x, y)))
    times = []
    for _ in range(70):
        start = time.perf_counter()
        step(x, y).numpy()
        times.append(time.perf_counter() - start)
    if rank == 0:
        print(json.dumps({"median_us": statistics.median(times[10:]) * 1e6}), flush=True)


def launch(name: str, count: int) -> None:
    with ExitStack() as stack:
        ports = [stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)]
    workers = [f"127.0.0.1:{port}" for port in ports]
    processes = [multiprocessing.Process(target=measure, args=(name, rank, workers)) for rank in range(count)]
    for process in processes:
        process.start()
    for process in processes:
        process.join()


if __name__ == "__main__":
    if sys.argv[2] == "--export":
        export(sys.argv[1], Path(sys.argv[3]))
    else:
        launch(sys.argv[1], int(sys.argv[2]))
