import math

import keras
import numpy as np
import pytest

from bayesian_layers import models


@pytest.mark.parametrize(
    ("method", "published"),
    [
        ("deterministic", 36_479_194),
        ("batch-ensemble", 36_557_548),
        ("rank1", 36_635_872),
        ("mfvi", 72_940_426),
        ("sngp", 36_483_024),
    ],
)
def test_wrn_28_10_has_the_published_size(method, published, monkeypatch):
    # Only the shapes matter here, and zeros are far cheaper to make than truncated normals.
    monkeypatch.setattr(
        keras.initializers.HeNormal, "__call__", lambda _, shape, dtype=None: np.zeros(shape, dtype)
    )
    network = models.wide_resnet((32, 32, 3), 10, method=method)
    assert sum(math.prod(weight.shape) for weight in network.trainable_weights) == published


@pytest.mark.parametrize(
    ("method", "like"), [("mc-dropout", "deterministic"), ("rank1-cauchy", "rank1"), ("mcd-gp", "sngp")]
)
def test_dropout_and_cauchy_factors_add_no_weights(method, like):
    found, expected = (
        [weight.shape for weight in models.mlp((3,), 2, hidden_units=[4], method=name).trainable_weights]
        for name in (method, like)
    )
    assert found == expected


def test_lenet_has_the_classic_size_and_takes_small_images():
    assert models.lenet((28, 28, 1), 10).count_params() == 156 + 2416 + 48120 + 10164 + 850
    assert models.lenet((3, 5, 2), 4)(np.zeros((2, 3, 5, 2))).shape == (2, 4)


def test_options_reach_the_layers():
    network = models.mlp((2, 3), 5, hidden_units=[7], method="batch-ensemble", ensemble_size=3)
    kernels, factors, biases = 6 * 7 + 7 * 5, 3 * (6 + 7 + 7 + 5), 3 * (7 + 5)
    assert sum(math.prod(weight.shape) for weight in network.trainable_weights) == kernels + factors + biases


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: models.wide_resnet((8, 8, 3), 2, depth=11), "6n \\+ 4"),
        (lambda: models.lenet((64,), 2), "height, width, channels"),
        (lambda: models.mlp((4,), 2, method="rank2"), "rank1.*got 'rank2'"),
        (lambda: models.mlp((4,), 2, method="sngp", ensemble_size=2), "got ensemble_size"),
    ],
)
def test_bad_arguments_are_named(build, message):
    with pytest.raises(ValueError, match=message):
        build()
