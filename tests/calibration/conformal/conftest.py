"""Networks that return their first inputs, so that a test chooses the predictions."""

import keras
import pytest

import bayesian_layers as bl


@pytest.fixture(scope="session")
def given():
    def make(likelihood, width, extra=0):
        x = keras.Input((width + extra,))
        return bl.BayesianModel(keras.Model(x, x[:, :width]), likelihood)

    return make
