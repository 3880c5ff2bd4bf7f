"""Seeded random numbers."""


import numpy as np
import tensorflow as tf

from .draw import Arguments, Draw, inputs, ops


@ops("StatelessRandomUniform StatelessRandomNormal StatelessTruncatedNormal StatelessRandomUniformFullInt")
@ops("StatelessRandomUniformInt")
def stateless(d: Draw, op: str) -> Arguments:
    last = [d.tensor([]), d.tensor([], True)] if op.endswith("UniformInt") else [d.dtype]
    return inputs(op, d.ints(d.shape()), d.ints([d.between(-9, 99999) for _ in d.near([0, 0])]), *last)


@ops("RandomUniform")
def uniform(d: Draw, op: str) -> Arguments:
    return inputs(op, d.ints(d.shape()), d.dtype, d.between(2, 99999), d.between(2, 99999))


@ops("RandomGamma RandomPoissonV2")
def seeded_rates(d: Draw, op: str) -> Arguments:
    rates = d.uniform(d.shape(0, 2), 0.1, d.of(2, 40)).astype(d.of(np.float32, np.float64, np.float16))
    return inputs(op, d.ints(d.shape(1, 2)), rates) | d.seeds()


@ops("StatelessRandomGammaV2 StatelessRandomPoisson StatelessRandomBinomial")
def stateless_rates(d: Draw, op: str) -> Arguments:
    batch = d.of([], [3])
    rates = d.uniform(batch, 0.1, d.of(2, 90)).astype(d.of(np.float32, np.float64))
    rest = {"Poisson": [rates, tf.int32], "Binomial": [np.asarray(rates.round()), d.uniform(batch).astype(rates.dtype)]}
    seed = d.ints([d.between(0, 99999), 1])
    return inputs(op, d.ints([4, *batch]), seed, *rest.get(op.removeprefix("StatelessRandom"), [rates]))


@ops("UniformCandidateSampler LogUniformCandidateSampler")
def candidates(d: Draw, op: str) -> Arguments:
    return inputs(op, d.rng.integers(0, 20, [3, 2]), 2, d.of(1, 9), d.flag(), d.of(20, 1000)) | d.seeds()


@ops("ComputeAccidentalHits")
def hits(d: Draw, op: str) -> Arguments:
    return inputs(op, d.rng.integers(0, 6, [3, 2]), d.rng.permutation(6)[:4], 2)
