"""The loss that a model was compiled with says whether its last activation is removed."""

import keras
import numpy as np
import pytest
from keras import layers, losses

import bayesian_layers as bl
from bayesian_layers.models import convert

X = np.random.default_rng(0).normal(size=(5, 3)).astype("float32")


class Subclassed(keras.Model):
    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.last = layers.Dense(2, "sigmoid")

    def call(self, x):
        return self.last(x)


def sequential(*ending):
    return keras.Sequential([keras.Input((3,)), *ending])


NETWORKS = {
    "sigmoid": lambda: sequential(layers.Dense(2, "sigmoid")),
    "sigmoid layer": lambda: sequential(layers.Dense(2), layers.Activation("sigmoid")),
    "softmax": lambda: sequential(layers.Dense(2, "softmax")),
    "subclassed": Subclassed,
}


def keeps_activation(network, loss, **options):
    """For each output, whether the converted network still gives the same values."""
    expected = network(X)
    network.compile("sgd", loss)
    found = convert(network, "batch-ensemble", ensemble_size=1, **options).network(X)
    return keras.tree.map_structure(lambda new, old: np.allclose(new, old, atol=1e-5), found, expected)


@pytest.mark.parametrize("kind", NETWORKS)
@pytest.mark.parametrize(
    ("loss", "is_kept"),
    [("mse", True), (losses.Huber(), True), ("poisson", True), ("binary_crossentropy", False), (None, False)],
)
def test_a_regression_keeps_its_activation_and_a_classifier_gives_logits(kind, loss, is_kept):
    assert keeps_activation(NETWORKS[kind](), loss) == is_kept


def test_the_argument_overrides_the_loss():
    assert not keeps_activation(NETWORKS["sigmoid"](), "mse", logits=True)
    assert keeps_activation(NETWORKS["sigmoid"](), "binary_crossentropy", logits=False)


@pytest.mark.parametrize(
    ("is_keyed", "loss"),
    [
        (True, {"share": "mae", "kind": "binary_crossentropy"}),
        (True, ["binary_crossentropy", "mae"]),  # Keras orders a dict's outputs by key.
        (False, {"share": "mae", "kind": "binary_crossentropy"}),
        (False, ["mae", "binary_crossentropy"]),
        (False, ["mae", None]),
    ],
)
def test_each_output_follows_its_own_loss(is_keyed, loss):
    x = keras.Input((3,))
    outputs = {name: layers.Dense(1, "sigmoid", name=name)(x) for name in ("share", "kind")}
    kept = keeps_activation(keras.Model(x, outputs if is_keyed else list(outputs.values())), loss)
    assert kept == ({"share": True, "kind": False} if is_keyed else [True, False])


def test_a_converted_regression_predicts_what_it_did():
    trained = sequential(layers.Dense(1, "sigmoid"))
    trained.compile("sgd", "mse")
    model = bl.BayesianModel(convert(trained, "deterministic").network, bl.likelihoods.Gaussian(0.1))
    np.testing.assert_allclose(model.predictive(X).mean, trained(X), atol=1e-6)
