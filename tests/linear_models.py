"""Models whose predictive is known in closed form, so that nothing needs training."""

import keras
import numpy as np
import pytest

import bayesian_layers as bl


def _linear(kernel):
    network = keras.Sequential(
        [keras.Input(kernel.shape[:1]), keras.layers.Dense(kernel.shape[1], use_bias=False)]
    )
    network.set_weights([kernel])
    return network


@pytest.fixture
def linear_model():
    """A deep ensemble with a linear member for each kernel."""
    return lambda kernels, likelihood: bl.BayesianModel([_linear(np.asarray(k)) for k in kernels], likelihood)


@pytest.fixture
def classes():
    """Logits of four classes, and labels drawn from them."""
    random = np.random.default_rng(0)
    logits = 2 * random.normal(size=(4000, 4)).astype("float32")
    return logits, np.argmax(logits + random.gumbel(size=logits.shape), -1)


@pytest.fixture
def line():
    """y = 2 x + noise of standard deviation 1.5."""
    random = np.random.default_rng(1)
    x = random.normal(size=(4000, 1)).astype("float32")
    return x, 2 * x[:, 0] + 1.5 * random.normal(size=4000)
