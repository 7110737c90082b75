"""Recalibration recovers known factors, keeps its promises, and travels with the model."""

import keras
import numpy as np
import pytest
import scipy.optimize
import scipy.special
import tensorflow as tf

import bayesian_layers as bl
from bayesian_layers import calibration
from bayesian_layers.calibration.scaling import best_temperature
from bayesian_layers.model.held_out import HeldOut
from bayesian_layers.predictive import Parameters

EYE = np.eye(4)


def test_temperature_recovers_the_factor_and_keeps_every_label(linear_model, classes):
    x, y = classes
    model = linear_model([3 * EYE], "categorical")
    stage = calibration.fit_temperature(model, x, y)
    grid = np.linspace(2, 4, 401)
    losses = [
        -scipy.special.log_softmax(3 * x.astype(float) / t, -1)[np.arange(len(y)), y].mean() for t in grid
    ]
    assert stage.temperature == pytest.approx(grid[np.argmin(losses)], abs=0.01)
    assert stage.temperature == pytest.approx(3, rel=0.05)
    np.testing.assert_array_equal(model.predict(x)["mean"].argmax(-1), x.argmax(-1))
    shuffled = tf.data.Dataset.from_tensor_slices((x, y)).shuffle(4000).batch(500)
    assert calibration.fit_temperature(model, shuffled).temperature == pytest.approx(
        stage.temperature, rel=1e-2
    )
    assert len(model.stages) == 1


@pytest.mark.parametrize("average", [False, True])
def test_temperature_of_an_ensemble(linear_model, classes, average):
    x, y = classes
    kernels = [2 * EYE + np.random.default_rng(seed).normal(size=(4, 4)) for seed in range(3)]
    model = linear_model(kernels, "categorical")
    before = model.predictive(x)
    t = calibration.fit_temperature(model, x, y, average=average).temperature
    after, logits = model.predictive(x), np.stack([x @ kernel for kernel in kernels], 1)
    pooled = scipy.special.softmax(np.log(scipy.special.softmax(logits, -1).mean(1)) / t, -1)
    expected = pooled if average else scipy.special.softmax(logits / t, -1).mean(1)
    np.testing.assert_allclose(after.mean, expected, atol=1e-5)
    np.testing.assert_allclose(after.variance, after.aleatoric_variance + after.epistemic_variance, atol=1e-6)
    assert np.mean(after.log_prob(y)) > np.mean(before.log_prob(y))


def test_pooled_temperature_of_a_single_logit():
    logits = np.array([[[3.0], [-1.0]]], "float32")
    predictive = bl.Predictive(bl.likelihoods.Bernoulli(), Parameters(tf.constant(logits)))
    expected = scipy.special.expit(scipy.special.logit(scipy.special.expit(logits).mean()) / 2)
    np.testing.assert_allclose(
        calibration.Temperature(2, average=True).adjust(predictive).mean, [[expected]], 1e-5
    )


def test_raw_scores_keep_their_confidence():
    class Scores(bl.likelihoods.Categorical):
        def class_scores(self, parameters):
            return tf.exp(parameters)

    raw = bl.Predictive(Scores(), Parameters(tf.math.log([[[0.09, 0.01]], [[0.4, 0.1]]])))
    tempered = calibration.Temperature(2).adjust(raw)
    np.testing.assert_allclose(tempered.mean, [[0.75, 0.25], [2 / 3, 1 / 3]], 1e-5)
    np.testing.assert_allclose(tempered[1:].confidence, [0.4], 1e-5)


def test_rows_without_a_mistake_do_not_drive_the_temperature_to_zero(linear_model):
    model = linear_model([EYE], "categorical")
    calibration.fit_temperature(model, np.tile(EYE, (12, 1)), np.tile(np.arange(4), 12))
    np.testing.assert_allclose(model.predict(EYE)["confidence"], 49 / 50, atol=1e-3)


def test_nor_does_one_near_miss(linear_model):
    model = linear_model([EYE], "categorical")
    x = np.concatenate([np.tile(EYE, (12, 1)), np.float32([[1, 0.999, 0, 0]])])
    calibration.fit_temperature(model, x, np.append(np.tile(np.arange(4), 12), 1))
    np.testing.assert_allclose(model.predict(EYE)["confidence"], 1 - 0.8 / 51, atol=2e-3)


def best_inverse(margins, doubt=0.0):
    """The factor on two classes' margins that minimises the cross-entropy, in float64."""
    return scipy.optimize.brentq(lambda b: margins @ (scipy.special.expit(-b * margins) - doubt), 1e-3, 1e3)


@pytest.mark.parametrize("mask", [-1e4, -1e9, -np.inf])
@pytest.mark.parametrize("mistakes", [0, 3, 8])
def test_a_masked_class_has_no_bearing_on_the_temperature(mask, mistakes):
    margins = np.random.default_rng(0).uniform(1, 3, 400) * np.where(np.arange(400) < mistakes, -1, 1)
    logits = np.c_[margins, np.zeros(400), np.full(400, mask)]
    logits = np.r_[logits, [[0, mask, mask]] * 300, [[mask, 0, 0]]]  # The mask alone decides these rows.
    predictive = bl.Predictive(
        bl.likelihoods.Categorical(), Parameters(tf.constant(logits[:, None], "float32"))
    )
    stage = best_temperature(HeldOut(predictive, tf.one_hot([0] * 701, 3), tf.ones(701)))
    expected = 1 / best_inverse(margins, max(1 - mistakes / 5, 0) / 402)
    assert stage.temperature == pytest.approx(expected, rel=2e-3)


@pytest.mark.parametrize("size", [1e-9, 1e5, 1e12])
def test_a_temperature_and_a_variance_scale_of_any_size(linear_model, size):
    random = np.random.default_rng(0)
    z = random.normal(size=(500, 1)).astype("float32")
    y = random.random((500, 1)) < scipy.special.expit(2 * z)
    stage = calibration.fit_temperature(linear_model([[[size]]], "bernoulli"), z, y.astype(int))
    assert stage.temperature == pytest.approx(size / best_inverse(np.where(y, z, -z)[:, 0]), rel=2e-3)
    stage = calibration.fit_variance_scale(linear_model([[[0.0]]], bl.likelihoods.Gaussian(size)), z, z)
    assert stage.factor == pytest.approx(np.mean(z**2) / size**2, rel=1e-2, abs=0)


def test_the_temperature_of_a_calibrated_model_stays_near_one(linear_model):
    """300 rows with about five mistakes, where the temperature of lowest NLL strays by a fifth."""
    random, model, found, lowest = np.random.default_rng(0), linear_model([[[1.0]]], "bernoulli"), [], []
    for _ in range(20):
        z = random.normal(8, 4, (300, 1)).astype("float32")
        y = random.random((300, 1)) < scipy.special.expit(z)
        found.append(calibration.fit_temperature(model, z, y.astype(int)).temperature)
        lowest.append(1 / best_inverse(np.where(y, z, -z)[:, 0]))
    assert np.abs(np.log(found)).mean() < 0.03 < 0.1 < np.abs(np.log(lowest)).mean()
    sure = np.full((300, 1), 20.0)  # Rows that are all right and sure show nothing.
    assert calibration.fit_temperature(model, sure, np.ones(300)).temperature == 1


def test_variance_scale_is_the_mean_squared_z_score(linear_model, line):
    x, y = line
    model = linear_model([[[2.0]]], bl.likelihoods.Gaussian(0.5))
    factor = calibration.fit_variance_scale(model, x, y).factor
    assert factor == pytest.approx(np.mean((y - 2 * x[:, 0]) ** 2) / 0.25, rel=1e-2)


def test_variance_scale_keeps_the_mean_and_scales_both_parts(linear_model, line):
    x, y = line
    model = linear_model([[[1.5]], [[2.5]]], bl.likelihoods.Gaussian(0.5))
    factor = calibration.fit_variance_scale(model, x, y).factor
    after = model.predictive(x)
    assert factor > 2
    np.testing.assert_allclose(after.mean, 2 * x, atol=1e-5)
    np.testing.assert_allclose(after.epistemic_variance, factor * 0.25 * x**2, rtol=1e-3, atol=1e-6)
    np.testing.assert_allclose(after.variance, factor * 0.25 * (1 + x**2), rtol=1e-3)


@pytest.mark.parametrize("task", ["classes", "line"])
def test_conformal_coverage_over_repeated_splits(linear_model, request, task):
    """With 20 rows coverage at level 0.8 is Beta(17, 4): a rank off by one would move its mean by 0.05."""
    x, y = request.getfixturevalue(task)
    model = (
        linear_model([3 * EYE], "categorical")
        if task == "classes"
        else linear_model([[[1.0]]], bl.likelihoods.Gaussian(0.2))
    )
    everything, random, shares = model.predictive(x), np.random.default_rng(0), []
    for _ in range(200):
        held, rest = np.split(random.permutation(len(y)), [20])
        found = calibration.fit_conformal(model, x[held], y[held], level=0.8).outputs(everything)
        if task == "classes":
            covered = found["prediction_set"].numpy()[np.arange(len(y)), y]
        else:
            covered = (found["lower"].numpy()[:, 0] <= y) & (y <= found["upper"].numpy()[:, 0])
        shares.append(covered[rest].mean())
    assert abs(np.mean(shares) - 17 / 21) < 3 * np.std(shares) / np.sqrt(len(shares)) < 0.025


@pytest.mark.parametrize("task", ["classes", "line"])
def test_stages_are_saved_and_exported(linear_model, request, task, tmp_path):
    x, y = request.getfixturevalue(task)
    if task == "classes":
        model, recalibrate, added = (
            linear_model([3 * EYE], "categorical"),
            calibration.fit_temperature,
            {"prediction_set"},
        )
    else:
        model, recalibrate = (
            linear_model([[[1.0]]], bl.likelihoods.Gaussian(0.2)),
            calibration.fit_variance_scale,
        )
        added = {"lower", "upper"}
    plain = model.predict(x[:9])
    recalibrate(model, x[:500], y[:500])
    calibration.fit_conformal(model, x[500:1000], y[500:1000])
    expected = model.predict(x[:9])
    assert set(expected) - set(plain) == added
    assert not np.allclose(expected["variance"], plain["variance"], atol=0.01)
    model.save(tmp_path / "model.keras")
    model.export(tmp_path / "1")
    served = tf.saved_model.load(tmp_path / "1")
    for found in (
        keras.models.load_model(tmp_path / "model.keras").predict(x[:9]),
        served.signatures["serving_default"](tf.constant(x[:9])),
    ):
        for name, values in expected.items():
            np.testing.assert_allclose(np.asarray(found[name], float), values, atol=1e-5, err_msg=name)


def test_recalibrating_voids_a_conformal_bound_but_a_failure_changes_nothing(linear_model, classes):
    x, y = (part[:100] for part in classes)
    model = linear_model([EYE], "categorical")
    stage = calibration.fit_conformal(model, x, y)
    for attempt, message in [
        (lambda: calibration.fit_temperature(model, x, y + 1), "from 0 to 3"),
        (lambda: calibration.fit_temperature(model, x, y[:5]), "for 100 rows"),
        (lambda: calibration.fit_variance_scale(model, x, y), "fit_temperature"),
        (lambda: calibration.fit_conformal(model, x[:8], y[:8]), "at least 9 rows"),
        (lambda: calibration.fit_conformal(model, x, y, level=90), "between 0 and 1"),
        (lambda: calibration.fit_conformal(model.network, x, y), "Wrap a plain Keras model"),
    ]:
        with pytest.raises(ValueError, match=message):
            attempt()
        assert model.stages == (stage,)
    model.attach(bl.decisions.Deferral.fit(model.predictive(x), budget=0.1))
    model.attach(bl.decisions.LeastCost(1 - EYE))
    with pytest.warns(UserWarning, match="ConformalSets.*Deferral"):
        calibration.fit_temperature(model, x, y)
    assert {"prediction_set", "accept", "action"} & set(model.predict(x)) == {"action"}
