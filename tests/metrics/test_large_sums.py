"""Every metric is right in float32 over twenty million entries, over many batches, and at extreme logits."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import special
from tensorflow.compiler.tf2xla.python import xla

import bayesian_layers as bl
from bayesian_layers import metrics
from bayesian_layers.metrics.classes import ClassMetric
from bayesian_layers.metrics.regression import RegressionMetric
from bayesian_layers.metrics.sums import sums_by_cell
from bayesian_layers.predictive import Parameters

KINDS = [kind for kind in map(vars(metrics).get, metrics.__all__) if isinstance(kind, type)]
each_metric = pytest.mark.parametrize("kind", KINDS, ids=lambda kind: kind.__name__)
each_class_metric = pytest.mark.parametrize(
    "kind", [kind for kind in KINDS if issubclass(kind, ClassMetric)], ids=lambda kind: kind.__name__
)


def make(kind, **options):
    return kind(3, **options) if kind is metrics.ClasswiseCalibrationError else kind(**options)


def batch_for(kind):
    """Targets and a predictive of seven rows and two draws."""
    random = np.random.default_rng(0)
    is_regression = issubclass(kind, RegressionMetric)
    likelihood = bl.likelihoods.get("heteroscedastic" if is_regression else "categorical")
    outputs = tf.constant(random.normal(size=(7, 2, 2 if is_regression else 3)), tf.float32)
    y = random.normal(size=7) if is_regression else np.eye(3)[random.integers(3, size=7)]
    return np.float32(y), bl.Predictive(likelihood, Parameters(likelihood.parameters(outputs)))


@pytest.mark.parametrize(
    ("kind", "expected", "jit_compile"),
    [(metrics.BrierScore, 0.17, False), (metrics.ExpectedCalibrationError, 0.1, True)],
)
def test_twenty_million_pixels_in_one_batch(kind, expected, jit_compile):
    metric, y = kind(), tf.tile(tf.constant([[[1.0, 1, 1, 1, 0]]]), [32, 800, 160])
    tf.function(metric.update_state, jit_compile=jit_compile)(y, tf.fill([32, 800, 800, 1], 0.9))
    assert float(metric.result()) == pytest.approx(expected, rel=1e-5)


def test_sums_by_cell_match_float64():
    random, cells = np.random.default_rng(0), 3
    values, cell = np.float32(0.1 + 1e-3 * random.random(3_000_000)), random.integers(2, size=3_000_000)
    expected = np.bincount(cell, values, cells)
    np.testing.assert_allclose(sums_by_cell(values, np.int32(cell), cells), expected, rtol=2e-7)


def test_a_batch_whose_size_xla_learns_at_run_time_is_summed():
    @tf.function(jit_compile=True, autograph=False)
    def sums(values, cell, rows):
        return sums_by_cell(*(xla.set_dynamic_dimension_size(part, 0, rows) for part in (values, cell)), 3)

    cell = np.arange(2000, dtype=np.int32).reshape(1000, 2) % 3
    np.testing.assert_array_equal(sums(tf.ones([1000, 2]), cell, tf.constant(300)), [200, 200, 200])


@each_metric
def test_small_batches_still_count_after_a_billion_rows_in_a_users_function(kind, caplog):
    """Float32 cannot add 1 to the sums that the first batch leaves. AutoGraph has nothing to say."""
    y, predictive = batch_for(kind)
    metric, exact, first = make(kind), make(kind, dtype="float64"), np.eye(7, dtype="float32")[0] * 2**25
    metric.update_state(y, predictive, first)

    @tf.function
    def stream():
        for _ in tf.range(500):
            metric.update_state(y, predictive.with_parameters(predictive.parameters))

    stream()
    exact.update_state(y, predictive, np.float64(first) + 500)
    # A graph may round a probability's last bit otherwise than eager code does, and that is added 500 times.
    for found, expected in (metric.mass, exact.mass), (metric.total, exact.total):
        np.testing.assert_allclose(found, expected, rtol=2e-6, atol=500 * np.finfo(np.float32).eps)
    assert "AutoGraph" not in caplog.text


@pytest.mark.parametrize("replicas", [1, 2], ids=["xla", "two replicas"])
def test_the_remainders_survive_compilation(replicas, two_replicas):
    strategy = two_replicas if replicas == 2 else tf.distribute.get_strategy()
    with strategy.scope():
        metric = metrics.ExpectedCalibrationError()

    @tf.function(jit_compile=replicas == 1, autograph=False)
    def step(y, weight):
        strategy.run(metric.update_state, (y, tf.constant([0.9]), weight))

    step(tf.ones(1), tf.constant([2.0**25]))
    for _ in range(200):
        step(tf.zeros(1), tf.ones(1))
    assert metric.mass.numpy().sum() == replicas * (2**25 + 200)
    assert float(metric.result()) == pytest.approx(2**25 / (2**25 + 200) - 0.9, rel=2e-6)


@each_class_metric
@settings(max_examples=4)
@given(st.integers(0, 1000), st.sampled_from([1.0, 1e3, 1e6]))
def test_huge_and_masked_logits_score_as_their_probabilities(kind, seed, size):
    random = np.random.default_rng(seed)
    logits, y = np.float32(size * random.normal(size=(20, 3))), np.eye(3)[random.integers(2, size=20)]
    logits[:, 2] = -np.inf
    log_p = special.log_softmax(np.float64(logits), -1)
    if issubclass(kind, metrics.NegativeLogLikelihood):
        expected = -log_p[y > 0].mean()
    else:
        expected = float(make(kind, dtype="float64")(y, np.exp(log_p)))
    predictive = bl.Predictive(bl.likelihoods.Categorical(), Parameters(tf.constant(logits[:, None])))
    for found in make(kind, from_logits=True)(y, logits), make(kind)(y, predictive):
        assert float(found) == pytest.approx(expected, rel=1e-4, abs=1e-6)


def test_one_infinite_logit_is_certainty():
    nll = metrics.NegativeLogLikelihood(from_logits=True)([1, 0, 0], [np.inf, -np.inf, 1e6])
    assert float(nll) == pytest.approx(1e6 / 3)


@pytest.mark.parametrize("jit_compile", [False, True])
def test_logits_taken_for_probabilities_stop_a_stock_model(jit_compile):
    model = keras.Sequential([keras.Input((3,)), keras.layers.Dense(3)])
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile("sgd", loss, metrics=[metrics.ExpectedCalibrationError()], jit_compile=jit_compile)
    for run in model.fit, model.evaluate:
        with pytest.raises((ValueError, tf.errors.InvalidArgumentError), match="from_logits=True"):
            run(np.random.normal(size=(8, 3)), np.zeros(8), verbose=0)


def test_a_diverged_network_and_a_bad_label_of_no_weight_are_no_errors_in_a_graph():
    metric = metrics.BrierScore()
    update = tf.function(metric.update_state)
    update(tf.constant([1, 255]), tf.constant([0.9, 0.5]), tf.constant([1.0, 0.0]))
    assert float(metric.result()) == pytest.approx(0.01)
    update(tf.constant([1, 1]), tf.constant([0.9, np.nan]), tf.ones(2))
    assert np.isnan(metric.result())


@pytest.mark.parametrize(
    "kind",
    [*filter(lambda kind: issubclass(kind, RegressionMetric), KINDS), metrics.NegativeLogLikelihood],
)
def test_a_target_that_float32_cannot_hold_scores_as_it_does_near_zero(kind):
    y, predictive = batch_for(metrics.Sharpness)
    for metric in kind, metrics.RiskCoverageArea:
        found = metric()(1.7e9 + np.float64(y), predictive.with_origin(np.array([1.7e9])), np.ones((7, 1)))
        assert float(found) == pytest.approx(float(metric()(y, predictive)), rel=1e-5)
