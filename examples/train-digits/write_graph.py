"""Writes graph.pb: a 64-128-10 perceptron on the digits, trained data-parallel on two CPU devices.

Needs tensorflow-cpu and scikit-learn. The nodes to run are `init` once, then `train`, `loss` and `accuracy`.
"""

from pathlib import Path

import numpy as np
import tensorflow as tf
from sklearn.datasets import load_digits

DEVICES, BATCHES, BATCH = 2, 23, 64  # An epoch. The devices share each batch between them.


def logits_of(images: tf.Tensor, weights: list[tf.Tensor]) -> tf.Tensor:
    w1, b1, w2, b2 = weights
    return tf.nn.bias_add(tf.nn.relu(tf.nn.bias_add(images @ w1, b1)) @ w2, b2)


def average(value: tf.Tensor, instance: int) -> tf.Tensor:
    """The mean of `value` over the devices, by an all-reduce."""
    keys = {"group_size": DEVICES, "group_key": 1, "instance_key": instance}
    return tf.raw_ops.CollectiveReduceV2(input=value, **keys, ordering_token=[], merge_op="Add", final_op="Div")


def replica(
    start: dict[str, np.ndarray], images: np.ndarray, labels: np.ndarray
) -> tuple[list[tf.Variable], tf.Tensor, list[tf.Operation]]:
    """One device's weights, the mean loss, and a step of momentum on the next batch of its shard."""
    variables = [tf.Variable(value, name=name) for name, value in start.items()]
    step = tf.Variable(-1, name="step")
    with tf.control_dependencies([step.assign_add(1, read_value=False)]):
        batch = step.read_value() % BATCHES
    weights = [variable.read_value() for variable in variables]
    logits = logits_of(tf.gather(tf.constant(images, name="images"), batch), weights)
    losses, _ = tf.raw_ops.SparseSoftmaxCrossEntropyWithLogits(
        features=logits, labels=tf.gather(tf.constant(labels, name="labels"), batch)
    )
    loss = tf.reduce_mean(losses)
    mean_loss, *gradients = (average(value, key) for key, value in enumerate([loss, *tf.gradients(loss, weights)], 1))
    updates = [mean_loss.op]
    for variable, gradient in zip(variables, gradients, strict=True):
        velocity = tf.Variable(tf.zeros(variable.shape), name="velocity")
        state = {"var": variable.handle, "accum": velocity.handle}
        updates.append(tf.raw_ops.ResourceApplyMomentum(**state, lr=0.1, grad=gradient, momentum=0.9))
    return variables, mean_loss, updates


def build(rng: np.random.Generator) -> None:
    images, labels = load_digits(return_X_y=True)
    train, test = np.split(rng.permutation(len(labels)), [BATCHES * BATCH])
    images = (images - images[train].mean(axis=0)).astype(np.float32) / 8
    start = {
        "w1": rng.normal(0, 64**-0.5, (64, 128)).astype(np.float32),
        "b1": np.zeros(128, np.float32),
        "w2": rng.normal(0, 128**-0.5, (128, 10)).astype(np.float32),
        "b2": np.zeros(10, np.float32),
    }
    replicas = []
    for index, rows in enumerate(train.reshape(DEVICES, BATCHES, -1)):
        with tf.device(f"/device:CPU:{index}"), tf.name_scope(f"replica{index}"):
            replicas.append(replica(start, images[rows], labels[rows]))

    variables, loss, _ = replicas[0]
    with tf.device("/device:CPU:0"):
        tf.identity(loss, "loss")
        with tf.control_dependencies([tf.group([updates for _, _, updates in replicas], name="train")]):
            weights = [variable.read_value() for variable in variables]
        hits = tf.equal(tf.argmax(logits_of(tf.constant(images[test]), weights), 1), labels[test])
        tf.reduce_mean(tf.cast(hits, tf.float32), name="accuracy")
    tf.compat.v1.variables_initializer(tf.compat.v1.global_variables(), name="init")


if __name__ == "__main__":
    with tf.Graph().as_default() as graph:
        build(np.random.default_rng(1))
    Path(__file__).with_name("graph.pb").write_bytes(graph.as_graph_def().SerializeToString(deterministic=True))
