"""Training and validation have one loss, and no setting of it is ignored."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from scipy import special

import bayesian_layers as bl

X = np.random.default_rng(0).normal(size=(24, 4)).astype("float32")
Y = np.arange(24) % 3


class AddsFive(keras.layers.Layer):
    def call(self, x):
        self.add_loss(tf.constant(5.0))
        return x


class AddsSquares(keras.layers.Layer):
    def call(self, x):
        self.add_loss(0.1 * tf.reduce_mean(tf.reduce_sum(x**2, 1)))
        return x


def network():
    dense = keras.layers.Dense(3, kernel_regularizer="l1")
    return keras.Sequential([keras.Input((4,)), AddsFive(), dense, AddsSquares()])


def by_hand(net):
    """The NLL, and the rest of the loss."""
    kernel = net.layers[1].kernel.numpy()
    logits = X @ kernel
    nll = -special.log_softmax(logits, -1)[range(24), Y].mean()
    return nll, 5 + 0.1 * np.square(logits).sum(1).mean() + 0.01 * np.abs(kernel).sum()


def still(net, likelihood="categorical", **options):
    model = bl.BayesianModel(net, likelihood)
    model.compile(keras.optimizers.SGD(0.0), **options)
    return model


def losses(model):
    logs = model.fit(X, Y, batch_size=10, validation_data=(X, Y), verbose=0).history
    return logs["loss"][0], logs["val_loss"][0]


@pytest.mark.parametrize("options", [{}, {"train_samples": 2, "run_eagerly": True}])
def test_added_losses_count_once_in_training_and_in_validation(options):
    net = network()
    assert losses(still(net, **options)) == pytest.approx([sum(by_hand(net))] * 2, rel=1e-5)


def test_an_activity_regularizer_counts_as_it_does_in_keras():
    """Whether it is divided by the batch's size depends on the version of Keras."""
    net = keras.Sequential([keras.Input((4,)), keras.layers.Dense(3, activity_regularizer="l2")])
    logs = still(net).fit(X, Y, validation_data=(X, Y), verbose=0).history
    net.compile(loss=keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    assert logs["loss"] + logs["val_loss"] == pytest.approx([net.evaluate(X, Y, verbose=0)] * 2, rel=1e-5)
    assert logs["loss"][0] > 1.005 * logs["nll"][0]


def test_an_ensembles_added_losses_are_averaged():
    nets = [network(), network()]
    nll, rest = np.mean([by_hand(net) for net in nets], 0)
    averaged = np.mean([special.softmax(net(X), -1) for net in nets], 0)
    nll_of_average = -np.log(averaged[range(24), Y]).mean()
    assert losses(still(nets)) == pytest.approx([nll + rest, nll_of_average + rest], rel=1e-5)


def test_a_penalty_that_runs_the_network_leaves_its_added_losses_as_they_were():
    net = network()
    model = still(net, penalties=[lambda step: 0 * tf.reduce_sum(step.forward(10 * step.x)) + 2])
    assert losses(model) == pytest.approx([sum(by_hand(net)) + 2, sum(by_hand(net))], rel=1e-5)


def test_a_likelihood_that_trains_on_another_loss_validates_on_it_too():
    train, validation = losses(still(network(), "one-vs-all"))
    assert validation == pytest.approx(train, rel=1e-5)


def test_a_networks_own_losses_property_is_honoured():
    class Doubled(keras.Sequential):
        @property
        def losses(self):
            return [2 * loss for loss in super().losses]

    net = Doubled([keras.Input((4,)), *network().layers])
    nll, rest = by_hand(net)
    assert losses(still(net)) == pytest.approx([nll + 2 * rest] * 2, rel=1e-5)


@pytest.mark.parametrize("loss_weights", [3.0, [3.0]])
def test_loss_weights_multiply_the_nll(loss_weights):
    net = network()
    nll, rest = by_hand(net)
    assert losses(still(net, loss_weights=loss_weights)) == pytest.approx([3 * nll + rest] * 2, rel=1e-5)


def test_an_overridden_compute_loss_is_refused():
    class Own(bl.BayesianModel):
        def compute_loss(self, *args, **kwargs):
            return tf.constant(0.0)

    model = Own(network(), "categorical")
    model.compile()
    for act in model.fit, model.evaluate, model.train_on_batch:
        with pytest.raises(ValueError, match="compute_loss"):
            act(X, Y)


def test_plain_fit_trains_in_float64():
    keras.config.set_floatx("float64")
    try:
        layer = bl.DenseFlipout(1, kernel_regularizer="l2", dtype="float64")
        net = keras.Sequential([keras.Input((4,)), layer])
        net.compile(keras.optimizers.Adam(0.1), "mse")
        history = net.fit(np.float64(X), 9 * np.float64(X[:, :1]), epochs=5, verbose=0).history["loss"]
    finally:
        keras.config.set_floatx("float32")
    assert layer.kernel.dtype == "float64" and history[-1] < history[0]


@pytest.mark.parametrize("size", [2e5, 1e-5])
def test_targets_out_of_reach_under_a_given_noise_get_a_warning_that_names_the_cure(size, recwarn):
    y, net = size * (1 + 0.2 * X[:, 0]), keras.Sequential([keras.Input((4,)), keras.layers.Dense(1)])
    still(net, bl.likelihoods.Gaussian(size / 10).scaled_to(y)).fit(X, y, epochs=0, verbose=0)
    assert not [one for one in recwarn if "scaled_to" in str(one.message)]
    with pytest.warns(UserWarning, match="scaled_to"):
        still(net, bl.likelihoods.Gaussian(size / 10)).fit(X, y, epochs=0, verbose=0)


def test_a_loaded_model_does_not_train_on_without_a_penalty_that_could_not_be_saved(tmp_path):
    def small_outputs(step):
        return tf.reduce_mean(tf.square(step.outputs))

    model = bl.BayesianModel(keras.Sequential([keras.Input((4,)), keras.layers.Dense(2)]), "categorical")
    model.compile("sgd", penalties=[small_outputs])
    model.save(tmp_path / "model.keras")
    loaded, y = keras.models.load_model(tmp_path / "model.keras"), np.arange(len(X)) % 2
    assert loaded.evaluate(X, y, verbose=0) == model.evaluate(X, y, verbose=0)
    with pytest.raises(ValueError, match="`small_outputs`, which has no `get_config`"):
        loaded.fit(X, y, verbose=0)
