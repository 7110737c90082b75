"""A network with several outputs has a likelihood, metrics and stages for each."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from scipy import special, stats

import bayesian_layers as bl

RANDOM = np.random.default_rng(0)
X = RANDOM.normal(size=(60, 4)).astype("float32")
Y = {"kind": np.where(np.arange(60) < 50, X[:, :3].argmax(1), 255), "size": RANDOM.poisson(np.exp(X[:, 3]))}


def two_heads(as_list=False, dense=keras.layers.Dense):
    x = keras.Input((4,))
    hidden = keras.layers.Dense(6, "tanh")(x)
    heads = {"size": dense(1, name="size")(hidden), "kind": dense(3, name="kind")(hidden)}
    return keras.Model(x, list(heads.values()) if as_list else heads)


def likelihoods():
    return {"size": "poisson", "kind": bl.likelihoods.Categorical(ignore_class=255)}


@pytest.mark.parametrize("as_list", [False, True])
def test_the_loss_is_the_weighted_sum_and_each_output_has_its_metrics(as_list):
    def given(values):
        return [values["size"], values["kind"]] if as_list else values

    network = two_heads(as_list)
    model = bl.BayesianModel(network, given(likelihoods()))
    model.compile(
        keras.optimizers.SGD(0.0),
        loss_weights=given({"size": 0.25, "kind": 2.0}),
        metrics=given({"size": ["mae"], "kind": ["accuracy"]}),
    )
    logs = model.fit(X, given(Y), validation_data=(X, given(Y)), verbose=0).history
    log_rate, logits = network(X) if as_list else map(network(X).get, ["size", "kind"])
    rate = np.exp(log_rate[:, 0]) * Y["size"].mean()  # The first `fit` has scaled the counts.
    size = -stats.poisson(rate).logpmf(Y["size"]).mean()
    kind = -special.log_softmax(logits, -1)[range(50), Y["kind"][:50]].sum() / 60
    expected = {
        "loss": size / 4 + 2 * kind,
        "size_nll": size,
        "kind_nll": kind,
        "size_mae": np.abs(rate - Y["size"]).mean(),
        "kind_accuracy": np.mean(np.argmax(logits, 1)[:50] == Y["kind"][:50]),
    }
    for prefix in "", "val_":
        assert {name: logs[prefix + name][0] for name in expected} == pytest.approx(expected, rel=1e-4)
    assert type(model.predictive(X)) is (list if as_list else dict)


def test_flat_keys_and_each_outputs_stages_survive_saving_and_export(tmp_path):
    model = bl.BayesianModel(two_heads(dense=bl.DenseFlipout), likelihoods(), samples=4)
    raw = model.predictive(X)
    assert list(bl.calibration.fit_temperature(model, X, Y)) == ["kind"]
    factor = bl.calibration.fit_variance_scale(model, X, Y, output="size").factor
    expected = model.predict(X)
    assert {"kind_mean", "kind_entropy", "size_mean", "size_variance"} < set(expected)
    np.testing.assert_allclose(expected["size_mean"], raw["size"].mean, 1e-4)
    assert factor > 1 and (expected["size_variance"] > raw["size"].variance).numpy().all()
    model.save(tmp_path / "a.keras")
    loaded = keras.models.load_model(tmp_path / "a.keras")
    loaded.export(tmp_path / "1")
    served = tf.saved_model.load(tmp_path / "1").signatures["serving_default"](tf.constant(X))
    assert served.keys() == expected.keys()
    for key, values in expected.items():
        np.testing.assert_allclose(served[key], values, 1e-4, 1e-6)
    accuracy = np.mean(expected["kind_mean"].argmax(1)[:50] == Y["kind"][:50])
    assert bl.evaluation.evaluate(model, X, Y, output="kind").test["accuracy"].value == pytest.approx(
        accuracy
    )


@pytest.mark.parametrize(
    ("act", "words"),
    [
        (lambda: bl.BayesianModel(two_heads(), "poisson").predict(X), "a likelihood for each output"),
        (lambda: bl.BayesianModel(two_heads(), {"size": "poisson", "sort": "categorical"}), "'size', 'sort'"),
        (lambda: bl.BayesianModel(two_heads(), likelihoods()).fit_posterior(X, Y["size"]), "'size', 'kind'"),
        (lambda: bl.evaluation.evaluate(bl.BayesianModel(two_heads(), likelihoods()), X, Y), "`output`"),
    ],
)
def test_a_mismatch_names_the_outputs(act, words):
    with pytest.raises(ValueError, match=words):
        act()
