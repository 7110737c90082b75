"""Metrics of a whole predictive, and detection figures, against SciPy, scikit-learn and brute force."""

import itertools

import keras
import numpy as np
import pytest
import scipy.special
import scipy.stats
import sklearn.metrics
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st

import bayesian_layers as bl
from bayesian_layers import metrics
from bayesian_layers.predictive import Parameters


def mixture(rows=40, components=35):
    random = np.random.default_rng(0)
    loc, scale = random.normal(size=(rows, components)), random.uniform(0.3, 2, (rows, components))
    loc, scale = (part * np.geomspace(0.5, 3, rows)[:, None] for part in (loc, scale))
    parameters = tf.constant(np.stack([loc, scale], -1)[:, :, None], tf.float32)
    return (
        2 * random.normal(size=rows),
        loc,
        scale,
        bl.Predictive(bl.likelihoods.Gaussian(1), Parameters(parameters)),
    )


def test_regression_metrics():
    y, loc, scale, predictive = mixture()
    cdf = scipy.stats.norm.cdf(y[:, None], loc, scale).mean(1)
    variance = loc.var(1) + (scale**2).mean(1)
    offsets = np.arange(-40, 40, 0.02) + 0.01
    curve = scipy.stats.norm.cdf((y + offsets[:, None])[..., None], loc, scale).mean(-1)
    levels = np.arange(1, 20) / 20
    ranked = ((y - loc.mean(1)) ** 2)[np.argsort(variance)]
    for metric, expected in [
        (
            metrics.NegativeLogLikelihood(),
            -np.log(scipy.stats.norm.pdf(y[:, None], loc, scale).mean(1)).mean(),
        ),
        (
            metrics.ContinuousRankedProbabilityScore(),
            0.02 * ((curve - (offsets > 0)[:, None]) ** 2).sum(0).mean(),
        ),
        (metrics.IntervalCoverage(0.8), np.mean((cdf > 0.1) & (cdf < 0.9))),
        (metrics.Sharpness(), np.sqrt(variance.mean())),
        (metrics.RegressionCalibrationError(), np.abs((cdf[:, None] <= levels).mean(0) - levels).mean()),
        (metrics.RiskCoverageArea(), np.mean(ranked.cumsum() / np.arange(1, 41))),
    ]:
        metric.update_state(y[:13], predictive[:13])
        metric.update_state(y[13:], predictive[13:])
        tolerance = 3e-3 if metric.name == "risk_coverage_area" else 1e-4  # Near-equal rows tie there.
        assert float(metric.result()) == pytest.approx(expected, rel=tolerance), metric.name


def test_diversity_is_the_mean_over_ordered_pairs():
    p = scipy.special.softmax(2 * np.random.default_rng(0).normal(size=(30, 4, 3)), -1)
    pairs = list(itertools.permutations(p.transpose(1, 0, 2), 2))
    differ = np.mean([a.argmax(-1) != b.argmax(-1) for a, b in pairs])
    assert float(metrics.Disagreement()(None, p)) == pytest.approx(differ)
    divergence = np.mean([scipy.stats.entropy(a, b, axis=-1) for a, b in pairs])
    assert float(metrics.PairwiseDivergence()(None, p)) == pytest.approx(divergence, rel=1e-5)
    assert float(metrics.Disagreement()(None, p[:, :1])) == 0


def test_normalized_disagreement_divides_by_the_error_rate_of_the_average():
    random = np.random.default_rng(0)
    p, y, weight = random.dirichlet([1, 1, 1], (30, 4)), random.integers(3, size=30), random.random(30)
    pairs = itertools.combinations(p.argmax(-1).T, 2)
    differ, chosen = np.mean([a != b for a, b in pairs], 0), p.mean(1).argmax(-1)
    metric = metrics.NormalizedDisagreement()
    for rows in slice(7), slice(7, None):
        metric.update_state(y[rows], p[rows], weight[rows])
    assert float(metric.result()) == pytest.approx(weight @ differ / (weight @ (chosen != y)), rel=1e-5)
    assert np.isnan(metrics.NormalizedDisagreement()(chosen, p))


def test_evaluate_gives_the_normalized_disagreement_unless_there_is_no_error():
    network = keras.Sequential([keras.Input((3,)), bl.MCDropout(0.5), keras.layers.Dense(3)])
    model, x = bl.BayesianModel(network, "categorical", samples=4), np.random.normal(size=(40, 3))
    chosen = np.argmax(model.predictive(x).mean, -1)
    assert "normalized_disagreement" not in bl.evaluation.evaluate(model, x, chosen, resamples=2).test
    found = bl.evaluation.evaluate(model, x, np.r_[(chosen[:10] + 1) % 3, chosen[10:]], resamples=50).test
    value, low, high = found["normalized_disagreement"]
    assert low < value < high and value == pytest.approx(4 * found["disagreement"].value)


def test_risk_coverage_of_classes():
    metric = metrics.RiskCoverageArea()
    area = metric([0, 0, 1, 1], [[0.6, 0.4], [0.99, 0.01], [0.7, 0.3], [0.1, 0.9]])
    assert float(area) == pytest.approx((1 / 3 + 1 / 4) / 4)
    np.testing.assert_allclose(metric.curve(), [[0.25, 0.5, 0.75, 1], [0, 0, 1 / 3, 1 / 4]])


@given(*[st.lists(st.integers(0, 12), min_size=1, max_size=60)] * 2)
def test_detection_matches_scikit_learn_with_ties(inside, outside):
    truth, score = [0] * len(inside) + [1] * len(outside), inside + outside
    fpr, tpr, _ = sklearn.metrics.roc_curve(truth, score, drop_intermediate=False)
    assert metrics.ood_detection(inside, outside) == pytest.approx(
        {
            "auroc": sklearn.metrics.roc_auc_score(truth, score),
            "aupr": sklearn.metrics.average_precision_score(truth, score),
            "fpr_at_95_tpr": fpr[tpr >= 0.95][0],
        }
    )


def test_wrong_kinds_of_prediction_are_refused():
    y, *_, predictive = mixture()
    with pytest.raises(ValueError, match="a plain tensor"):
        metrics.Sharpness()(y, y)
    with pytest.raises(ValueError, match="is a regression"):
        metrics.BrierScore()(y, predictive)
    with pytest.raises(ValueError, match="1 NaN"):
        metrics.ood_detection([0.1, np.nan], [0.3])


def regression_metrics():
    kinds = (metrics.ContinuousRankedProbabilityScore, metrics.Sharpness, metrics.RiskCoverageArea)
    return [metrics.IntervalCoverage(0.5), metrics.RegressionCalibrationError(4), *(kind() for kind in kinds)]


def class_metrics():
    kinds = (metrics.Disagreement, metrics.PairwiseDivergence, metrics.RiskCoverageArea, metrics.BrierScore)
    kinds += (metrics.NormalizedDisagreement, metrics.ExpectedCalibrationError, metrics.NegativeLogLikelihood)
    return [kind() for kind in kinds]


@pytest.mark.parametrize(
    ("likelihood", "chosen", "shape", "setting"),
    [
        ("heteroscedastic", regression_metrics, (38,), "reloaded under xla"),
        ("heteroscedastic", regression_metrics, (37,), "two replicas"),
        ("categorical", class_metrics, (37,), "two replicas"),
        ("bernoulli", class_metrics, (38, 2), "reloaded under xla"),
    ],
)
def test_inside_a_bayesian_model(likelihood, chosen, shape, setting, two_replicas, tmp_path):
    random, replicas = np.random.default_rng(0), setting == "two replicas"
    x, y = random.normal(size=(shape[0], 3)), random.integers(2, size=shape)
    with (two_replicas if replicas else tf.distribute.get_strategy()).scope():
        network = keras.Sequential([keras.Input((3,)), bl.MCDropout(0.3), keras.layers.Dense(2)])
        model = bl.BayesianModel(network, likelihood, samples=4)
        model.compile(metrics=chosen(), jit_compile=not replicas)
    model.save(tmp_path / "model.keras")
    plain = keras.models.load_model(tmp_path / "model.keras", compile=False)
    predictive = bl.BayesianModel(plain.network, likelihood, samples=4).predictive(x)
    expected = {metric.name: float(metric(y, predictive)) for metric in chosen()}
    assert min(expected.values()) > 0
    if not replicas:
        model = keras.models.load_model(tmp_path / "model.keras")
    found = model.evaluate(x, y, batch_size=19, verbose=0, return_dict=True)
    assert {name: found[name] for name in expected} == pytest.approx(expected, rel=1e-4)
