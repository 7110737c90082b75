import keras
import numpy as np
import pytest
import tensorflow as tf

import bayesian_layers as bl
from bayesian_layers.inference._density import Density
from bayesian_layers.inference._prior import WeightPrior

layers = keras.layers


def network():
    """With the inputs that each output of each weight sums, or None where there is no sum."""
    tokens = keras.Input((4,), dtype="int32")
    x = layers.Embedding(50, 6)(tokens)
    x = layers.DepthwiseConv1D(3, padding="same", name="mine")(x)
    x = layers.SeparableConv1D(5, 2, depth_multiplier=2, use_bias=False)(x)
    x = layers.MultiHeadAttention(2, 7)(x, x)
    x = layers.Conv1D(2, 3, use_bias=False)(x)
    return keras.Model(tokens, x), [None, 3, None, 2, 12, *[5, None] * 3, 14, None, 15]


def test_each_kind_of_weight_has_the_prior_of_its_fan_in():
    built, fan_ins = network()
    variances = [9 * 2 / count if count else 1 for count in fan_ins]
    np.testing.assert_allclose(np.reciprocal(WeightPrior().precisions(built.trainable_weights)), variances)
    density = Density(bl.BayesianModel(built, "categorical"), 1, WeightPrior())
    expected = -sum(np.sum(w**2) / (2 * v) for w, v in zip(built.get_weights(), variances, strict=True))
    assert density._log_prior(density.positions_of([built])[0]).numpy() == pytest.approx(expected, rel=1e-4)


def test_the_gain_is_1_for_a_regression_and_for_a_chain_saved_without_one():
    def pull(optimizer, variables):
        """The prior's precision for the first weight, from one noiseless step with no gradient."""
        before = variables[0].numpy()
        optimizer.apply([tf.zeros(v.shape) for v in variables], variables)
        return np.mean((1 - variables[0].numpy() / before) / 0.01)

    model = bl.BayesianModel(keras.Sequential([keras.Input((8,)), layers.Dense(1)]), "gaussian")
    config = bl.inference.SGLD(0.01, num_examples=1, temperature=0, precondition=False).get_config()
    assert pull(bl.inference.SGLD.from_config(config), model.trainable_weights) == pytest.approx(4, rel=1e-3)
    weights = model.network.trainable_weights
    assert pull(bl.inference.SGLD.from_config(config), weights) == pytest.approx(4 / 9, rel=1e-3)
    del config["prior_gain"]
    assert pull(bl.inference.SGLD.from_config(config), weights) == pytest.approx(4, rel=1e-3)


@pytest.mark.parametrize(("kind", "gain"), [("poisson", 1), ("bernoulli", 3), ("mse", 1)])
def test_the_gain_follows_the_likelihood_or_the_loss(kind, gain):
    """With inputs of zero, the prior alone moves the kernel."""
    bare = keras.Sequential([keras.Input((8,)), layers.Dense(1, use_bias=False)])
    model, before = bare if kind == "mse" else bl.BayesianModel(bare, kind), bare.get_weights()[0]
    optimizer = bl.inference.SGLD(0.01, num_examples=1, temperature=0, precondition=False)
    model.compile(optimizer, "mse" if kind == "mse" else None, run_eagerly=True)
    model.fit(np.zeros((2, 8)), np.ones((2, 1)), verbose=0)
    np.testing.assert_allclose(bare.get_weights()[0], before * (1 - 0.01 * 4 / gain**2), rtol=1e-5)
