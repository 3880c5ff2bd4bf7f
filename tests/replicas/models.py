"""Models as people write them, each with the variables that TensorFlow gives after training it on one device."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from keras import layers

v1 = tf.compat.v1

# With 4 replicas, the shares of a batch are uneven, and those of the last are a single row or none.
ROWS, BATCH, EPOCHS = 22, 10, 2

Arrays = dict[str, Any]


@dataclass
class Case:
    """The options of `rondel run`, and the checkpoint and the fetches that should come of them."""

    options: list[str]
    variables: Arrays
    fetches: Arrays = field(default_factory=dict)


def data(folder: Path) -> tuple[Arrays, list[str]]:
    random = np.random.default_rng(1)
    arrays = {
        "x": random.normal(size=(ROWS, 6, 4)).astype(np.float32),
        "ids": random.integers(0, 12, (ROWS, 3)),
        "y": random.integers(0, 3, ROWS),
    }
    options = ["--batch", str(BATCH), "--epochs", str(EPOCHS)]
    for name, array in arrays.items():
        np.save(folder / f"{name}.npy", array)
        options += ["--feed", f"{name}={folder / name}.npy"]
    return arrays, options


def batches(arrays: Arrays) -> list[Arrays]:
    return [{name: array[at : at + BATCH] for name, array in arrays.items()} for at in range(0, ROWS, BATCH)] * EPOCHS


def read(prefix: Path) -> Arrays:
    reader = tf.train.load_checkpoint(str(prefix))
    return {key: reader.get_tensor(key) for key in reader.get_variable_to_shape_map() if not key.startswith("_")}


def with_keras(folder: Path, body: Callable[[Any, Any], Any], optimizer: Any, steps_in_graph: int = 1) -> Case:
    keras.utils.set_random_seed(1)
    inputs = [keras.Input([6, 4]), keras.Input([3], dtype="int64")]
    model = keras.Model(inputs, layers.Dense(3)(body(*inputs)))
    optimizer.build(model.trainable_variables)
    loss_of = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    accuracy = keras.metrics.SparseCategoricalAccuracy()

    def step(x: Any, ids: Any, y: Any) -> tuple[Any, Any]:
        with tf.GradientTape() as tape:
            logits = model([x, ids], training=True)
            loss = loss_of(y, logits) + sum(model.losses)
        gradients = tape.gradient(loss, model.trainable_variables)
        loss, *gradients = tf.identity_n([loss, *gradients], name="replica_mean")
        optimizer.apply(gradients, model.trainable_variables)
        accuracy.update_state(y, logits)
        return loss, logits

    def train(x: Any, ids: Any, y: Any) -> Arrays:
        for _ in tf.range(steps_in_graph - 1):
            step(x, ids, y)
        loss, logits = step(x, ids, y)
        unmarked = {"mean_loss": loss_of(y, logits), "worst": tf.reduce_max(logits), "rows": tf.shape(x)[0]}
        return {"loss": loss, "logits": logits, "accuracy": accuracy.result(), **unmarked}

    module = tf.Module()
    module.state = [variable.value for variable in (*model.variables, *optimizer.variables, *accuracy.variables)]
    specs = [tf.TensorSpec([None, 6, 4]), tf.TensorSpec([None, 3], tf.int64), tf.TensorSpec([None], tf.int64)]
    function = tf.function(train, input_signature=specs)
    tf.saved_model.save(module, str(folder / "model"), {"train": function})

    arrays, options = data(folder)
    results = [function(**batch) for batch in batches(arrays)]
    tf.train.Checkpoint(module).write(str(folder / "expected"))
    last_epoch = results[-len(results) // EPOCHS :]
    fetches = {**results[-1], "logits": np.concatenate([result["logits"] for result in last_epoch])}
    return Case([str(folder / "model"), "--signature", "train", *options], read(folder / "expected"), fetches)


def embedded(x: Any, ids: Any) -> Any:
    words = layers.Embedding(12, 4)(ids)
    hidden = layers.Conv1D(5, 3, activation="gelu", kernel_regularizer="l2")(layers.Concatenate(1)([x, words]))
    return layers.GlobalAveragePooling1D()(layers.LayerNormalization()(hidden))


def recurrent(x: Any, ids: Any) -> Any:
    words = layers.Embedding(12, 4)(ids)
    return layers.LSTM(5)(layers.MultiHeadAttention(2, 3)(x, words))


def with_graph(folder: Path, optimizer: Callable[[], Any], cpus: int = 1) -> Case:
    """A graph of TensorFlow 1, with no mark, placeholders of unknown shape, and a table that it looks up twice."""
    with tf.Graph().as_default() as graph:
        v1.set_random_seed(1)
        x, ids, y = (v1.placeholder(dtype, name=name) for name, dtype in [("x", "float32"), ("ids", "int64"), ("y", "int64")])
        table = v1.get_variable("table", [12, 4])
        words = tf.reduce_sum(tf.nn.embedding_lookup(table, ids), 1) + tf.nn.embedding_lookup(table, y)
        with tf.device(f"/cpu:{cpus - 1}"):
            logits = tf.matmul(tf.tanh(tf.reduce_mean(x, 1) + words), v1.get_variable("weights", [4, 3]))
            loss = tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(y, logits), name="loss")
        optimizer().minimize(loss, v1.train.get_or_create_global_step(), name="train")
        init = tf.group(v1.global_variables_initializer(), name="start")
        (folder / "graph.pb").write_bytes(graph.as_graph_def().SerializeToString())

        arrays, options = data(folder)
        with v1.Session(config=v1.ConfigProto(device_count={"CPU": cpus})) as session:
            session.run(init)
            losses = [session.run([loss, "train"], {f"{name}:0": rows for name, rows in it.items()})[0] for it in batches(arrays)]
            variables = session.run({variable.op.name: variable for variable in v1.global_variables()})
    steps = ["--init", "start", "--target", "train", "--fetch", "loss"]
    return Case([str(folder / "graph.pb"), *steps, *options], variables, {"loss": losses[-1]})


CASES: dict[str, Callable[[Path], Case]] = {
    "keras-embedding": lambda folder: with_keras(folder, embedded, keras.optimizers.AdamW(0.01, global_clipnorm=0.5)),
    "keras-recurrent": lambda folder: with_keras(folder, recurrent, keras.optimizers.SGD(0.1, momentum=0.9)),
    "keras-loop": lambda folder: with_keras(folder, embedded, keras.optimizers.SGD(0.1, gradient_accumulation_steps=2), 3),
    "graph-descent": lambda folder: with_graph(folder, lambda: v1.train.GradientDescentOptimizer(0.1)),
    "graph-adagrad": lambda folder: with_graph(folder, lambda: v1.train.AdagradOptimizer(0.1), cpus=2),
    "graph-adam": lambda folder: with_graph(folder, lambda: v1.train.AdamOptimizer(0.01)),
}
