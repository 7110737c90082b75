"""`BayesianModel.update` learns from new rows, keeps what the old ones taught, and keeps the outputs."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import bayesian_layers as bl
from bayesian_layers.model.refitting import refit
from bayesian_layers.model.update_split import held_rows, split_stream
from bayesian_layers.predictive import Stage
from tests.model.test_stale import STAGES


def line(rows, slope, seed):
    random = np.random.default_rng(seed)
    x = random.normal(size=(rows, 1)).astype("float32")
    return x, slope * x + random.normal(size=(rows, 1)).astype("float32")


def test_the_posterior_becomes_the_prior_as_in_bayess_rule():
    layer = bl.DenseLocalReparameterization(1, use_bias=False)
    model = bl.BayesianModel(keras.Sequential([keras.Input((1,)), layer]), bl.likelihoods.Gaussian(1.0))
    layer.kernel_weight.assign(2.0, 0.1, np.ones((1, 1), bool))  # As after 100 rows.
    bl.set_num_examples(model, 100)
    x, y = line(100, 2.5, 0)
    precision = 100 + np.sum(x**2)
    model.compile(train_samples=4)  # With whole batches, it takes most of the noise out of the gradients.
    model.update(x, y, validation_data=line(500, 2.5, 1), batch_size=100, epochs=100)
    assert float(layer.posterior.mean()[0, 0]) == pytest.approx((200 + np.sum(x * y)) / precision, abs=0.04)
    assert float(layer.posterior.stddev()[0, 0]) == pytest.approx(precision**-0.5, rel=0.15)
    assert layer.num_examples == 200


def test_an_update_is_undone_only_by_validation_rows_that_clearly_prefer_the_start():
    def slope_after(held):
        network = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1, use_bias=False)])
        network.set_weights([np.array([[2.0]])])
        ones = np.ones((held, 1), "float32")  # Each favours the old slope, by 0.125 nats at most.
        model = bl.BayesianModel(network, bl.likelihoods.Gaussian(1.0))
        model.update(x := line(200, 0, 0)[0], 2.5 * x, validation_data=(ones, 2 * ones), batch_size=200)
        return network.get_weights()[0].item()

    assert slope_after(10) == pytest.approx(2.5, abs=0.05)
    assert slope_after(1000) < 2.07


def test_a_plain_network_learns_a_new_style_and_keeps_the_old(digits):
    x, x_test, y, y_test = digits
    model = bl.BayesianModel(bl.models.mlp((64,), 10, hidden_units=(64,)), "categorical")
    model.compile(keras.optimizers.Adam(0.01))
    model.fit(x[:900], y[:900], batch_size=100, epochs=15, verbose=0)

    def accuracies():
        rows = x_test, np.roll(x_test, 1, 1)
        return [np.mean(model.predict(one)["mean"].argmax(1) == y_test) for one in rows]

    (old, new), steps, start = accuracies(), model.optimizer.iterations.numpy(), model.get_weights()
    model.update(np.roll(x[900:], 1, 1), y[900:])
    old_after, new_after = accuracies()
    assert 1 - new_after < (1 - new) / 2 and model.optimizer.iterations.numpy() == steps
    model.set_weights(start)
    model.fit(np.roll(x[900:1400], 1, 1), y[900:1400], batch_size=100, epochs=15, verbose=0)
    assert old - old_after < (old - accuracies()[0]) / 2


def test_every_stage_can_be_fitted_again():
    stages = [kind for kind in keras.saving.get_custom_objects().values() if kind.__name__ in STAGES]
    unknown = [kind for kind in stages if refit.dispatch(kind) is refit.dispatch(Stage) and kind.depends_on]
    assert len(stages) == len(STAGES) and not unknown


def head(units):
    return keras.Sequential([keras.Input((1,)), bl.RandomFeatureGaussianProcess(units, num_features=32)])


def test_the_new_version_has_the_old_ones_outputs_and_rates(tmp_path):
    def rows(count, seed, offset=0.0):
        x, y = line(count, 2, seed)
        return x, (y[:, 0] > offset).astype(int)

    model, (x, y) = bl.BayesianModel(head(2), "categorical", samples=4), rows(300, 0)
    model.fit_posterior(x, y)
    bl.gp.update_posterior(model, x, y)
    bl.calibration.fit_temperature(model, x, y, average=True)
    bl.calibration.fit_distance_scaling(model, x, y, training_data=x)
    bl.calibration.fit_conformal(model, x, y, level=0.8, score="aps", by="class")
    model.attach(bl.decisions.Deferral.fit(model.predictive(x), budget=0.3, score="entropy"))
    model.attach(bl.decisions.LeastCost([[0, 1], [5, 0]]))
    model.save(tmp_path / "model.keras")
    model = keras.models.load_model(tmp_path / "model.keras")
    before, (x, y) = model.predict(x), rows(2000, 1, 1.5)
    batches = tf.data.Dataset.from_tensor_slices(rows(900, 3, 1.5)).shuffle(900).batch(128)
    model.update(*rows(600, 2, 1.5), validation_data=batches)
    after = model.predict(x)
    assert list(after) == list(before) and model.stages[0].average
    assert np.mean(after["prediction_set"][np.arange(2000), y]) == pytest.approx(0.8, abs=0.05)
    assert np.mean(after["accept"]) == pytest.approx(0.7, abs=0.05)
    assert np.mean(after["mean"].argmax(1) == y) > 0.85


@pytest.mark.parametrize("inputs", ["distinct", "few", "copies", "augmented"])
def test_a_shuffled_data_set_is_split_evenly_and_for_good(inputs):
    ids = np.arange(600)
    x = np.float32({"few": ids % 3, "copies": ids % 100}.get(inputs, ids))[:, None]
    batches = tf.data.Dataset.from_tensor_slices((x, x % 2, ids)).shuffle(600, seed=0).batch(64)
    if inputs == "augmented":
        batches = batches.map(lambda x, y, ids: (x + tf.random.stateless_normal([], [ids[0], 0]), y, ids))
    few, others = split_stream(batches, 5)
    held, again, rest = (np.sort(np.concatenate([b[2] for b in side])) for side in (few, few, others))
    assert len(held) == 120 and list(held) == list(again) and sorted([*held, *rest]) == list(ids)
    in_order = held_rows(tf.data.Dataset.from_tensor_slices((x, x % 2)).batch(64), 5)
    for chosen in held, in_order:  # A row's copies go with it, and each of a few inputs is on both sides.
        assert len(np.unique(x[chosen])) == {"few": 3, "copies": 20}.get(inputs, 120)


def test_an_update_that_fails_changes_nothing():
    model, (x, y) = bl.BayesianModel(head(1), bl.likelihoods.Gaussian(1.0), samples=4), line(100, 2, 0)
    model.fit_posterior(x, y)
    bl.calibration.fit_conformal(model, x, y, level=0.95)
    before = model.predict(x)
    with pytest.raises(ValueError, match=r"as it was.*at least 19 rows"):
        model.update(x, -y, validation_data=(x[:20], y[:20]))
    np.testing.assert_equal(model.predict(x), before)


def test_an_update_that_fails_leaves_a_predicted_noise_as_it_was():
    keras.utils.set_random_seed(0)
    network, (x, y) = keras.Sequential([keras.Input((1,)), keras.layers.Dense(2)]), line(100, 2, 0)
    model = bl.BayesianModel(network, "heteroscedastic")
    bl.calibration.fit_conformal(model, x, y, level=0.95)
    before = model.predict(x)
    with pytest.raises(ValueError, match="as it was"):
        model.update(x, -y, validation_data=(x[:20], y[:20]), epochs=1)
    np.testing.assert_equal(model.predict(x), before)


def test_an_update_that_fails_keeps_a_limit_that_its_targets_passed():
    network, (x, y) = keras.Sequential([keras.Input((1,)), keras.layers.Dense(2)]), line(100, 2, 0)
    model = bl.BayesianModel(network, "heteroscedastic")
    model.likelihood.set_limits(0.0, None)
    bl.calibration.fit_conformal(model, x, abs(y), level=0.95)
    with pytest.raises(ValueError, match="as it was"):
        model.update(x, -abs(y), validation_data=(x[:20], abs(y[:20])), epochs=1)
    assert model.likelihood.support.least == 0


def test_what_cannot_be_updated_is_refused():
    x, y = line(30, 2, 0)
    model = bl.gp.regression(x, y)
    with pytest.raises(ValueError, match="exact GP"):
        model.update(x, y)
    rule = bl.decisions.Deferral.from_config({"threshold": 1.0, "score": "variance"})  # As 0.2 stored it.
    model.attach(rule)
    with pytest.raises(ValueError, match="does not record the rate"):
        model.update(x, y)


@pytest.mark.parametrize("method", ["laplace", "svgd"])
def test_a_finished_posterior_moves_towards_the_new_rows(method):
    network = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1)])
    network.set_weights([np.array([[2.0]]), np.zeros(1)])
    plain, (x, y) = bl.BayesianModel(network, bl.likelihoods.Gaussian(1.0), samples=4), line(100, 2, 0)
    options = {"particles": 3, "steps": 200} if method == "svgd" else {}
    model = getattr(bl.inference, method)(plain, x, y, **options)

    def slope():
        return np.diff(model.predict(np.float32([[0], [1]]))["mean"][:, 0])[0]

    before = slope()
    model.update(*line(100, 3, 1), validation_data=line(200, 3, 2))
    assert before + 0.25 < slope() < 3.1
    np.testing.assert_array_equal(network.get_weights()[0], [[2.0]])
    assert network.trainable_weights
