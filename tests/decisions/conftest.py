import numpy as np
import pytest
import tensorflow as tf

import bayesian_layers as bl
from bayesian_layers.predictive import Parameters


@pytest.fixture(scope="session")
def classes():
    """Makes a Predictive from probabilities `[rows, draws, classes]`."""

    def make(probabilities):
        logits = tf.constant(np.log(probabilities), tf.float32)
        return bl.Predictive(bl.likelihoods.Categorical(), Parameters(logits))

    return make


@pytest.fixture(scope="session")
def values():
    """Makes a regression Predictive from the draws' means, `[rows, draws]`, with noise of deviation 3."""

    def make(means):
        parameters = np.stack(np.broadcast_arrays(means, 3.0), -1)[:, :, None]
        return bl.Predictive(bl.likelihoods.Gaussian(3.0), Parameters(tf.constant(parameters, tf.float32)))

    return make
