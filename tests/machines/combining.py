"""Chooses among `check-device`'s cases, and puts many in one model, so that one trace tests them all."""

import math

import keras
import numpy as np

from bayesian_layers.experiments.devices.cases import Case, layer_cases


def side_by_side(cases):
    """The sum of the cases' logits. Each network reads the start of one wide row, in its own shape."""
    width = max(math.prod(case.shape) for case in cases)

    def network():
        row, branches = keras.Input((width,)), []
        for case in cases:
            x = keras.ops.reshape(row[:, : math.prod(case.shape)], (-1, *case.shape))
            branches.append(case.network()(keras.ops.cast(8 * x, "int32") if case.tokens else x))
        return keras.Model(row, sum(branches) / np.float32(len(cases)))

    return Case(network, (width,))


def as_outputs(cases):
    """One output for each of some cases, by name, that take the same inputs."""
    cases = {name.partition(":")[2].replace("-", "_"): case for name, case in cases.items()}
    first = next(iter(cases.values()))

    def network():
        x = keras.Input(first.shape, dtype="int32" if first.tokens else "float32")
        return keras.Model(x, {name: case.network()(x) for name, case in cases.items()})

    return Case(
        network,
        first.shape,
        first.tokens,
        {name: case.likelihood for name, case in cases.items()},
        lambda rows: {name: case.targets(rows) for name, case in cases.items()},
    )


# Each linear map and each way to perturb one is here at least once.
_LAYERS = (
    *("DenseLocalReparameterization", "DenseMembers", "DenseLoRAEnsemble", "EinsumDenseBatchEnsemble"),
    *("Conv1DReparameterization", "Conv2DFlipout:groups", "DepthwiseConv2DRank1", "Conv1DTransposeFlipout"),
    *("GRUCellFlipout", "EmbeddingReparameterization", "LatentGaussian", "MCDropout"),
)


def layers_together():
    cases = layer_cases()
    return side_by_side([cases[name] for name in _LAYERS])
