"""Trains a perceptron on a 2 by 2 mesh of four processes: `rondel launch -n 4 -- python train.py [rondel|gloo]`.

One axis shares out the batch, and the other the hidden layer.
"""

import os
import sys

import jax
import jax.numpy as jnp
import numpy as np
import rondel.jax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

Weights = tuple[jax.Array, jax.Array]


def loss_of(weights: Weights, inputs: jax.Array, targets: jax.Array) -> jax.Array:
    first, second = weights
    return jnp.mean((jnp.tanh(inputs @ first) @ second - targets) ** 2)


@jax.jit
def step(weights: Weights, inputs: jax.Array, targets: jax.Array) -> tuple[Weights, jax.Array]:
    loss, gradients = jax.value_and_grad(loss_of)(weights, inputs, targets)
    return jax.tree.map(lambda weight, gradient: weight - 0.5 * gradient, weights, gradients), loss


def main() -> None:
    if sys.argv[1:] != ["gloo"]:
        rondel.jax.install()
    coordinator = f"{os.environ['MASTER_ADDR']}:{os.environ['MASTER_PORT']}"
    size, rank = int(os.environ["WORLD_SIZE"]), int(os.environ["RANK"])
    jax.distributed.initialize(coordinator, size, rank, coordinator_bind_address=coordinator)

    mesh = Mesh(np.array(jax.devices()).reshape(2, 2), ("batch", "hidden"))
    rng = np.random.default_rng(0)

    def spread(whole: np.ndarray, *axes: str | None) -> jax.Array:
        sharding = NamedSharding(mesh, PartitionSpec(*axes))
        return jax.make_array_from_callback(whole.shape, sharding, lambda part: whole[part].astype(np.float32))

    examples = rng.normal(size=(64, 8))
    inputs, targets = spread(examples, "batch"), spread(np.sin(examples[:, :4]), "batch")
    weights = spread(rng.normal(size=(8, 32)) / 4, None, "hidden"), spread(rng.normal(size=(32, 4)) / 4, "hidden")
    for index in range(30):
        weights, loss = step(weights, inputs, targets)
        if index % 10 == 0:
            print(f"step {index}: loss {float(loss):.4f}")
    whole = jax.jit(lambda it: it, out_shardings=NamedSharding(mesh, PartitionSpec()))(weights)
    print("weights", *(np.asarray(part).tobytes().hex() for part in whole))


if __name__ == "__main__":
    main()
