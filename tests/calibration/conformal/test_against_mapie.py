"""Where MAPIE has the method, it finds the same regions."""

import numpy as np
import pytest
from mapie.classification import SplitConformalClassifier
from mapie.regression import ConformalizedQuantileRegressor, SplitConformalRegressor
from mapie.risk_control import MultiLabelClassificationController
from scipy import special, stats
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.linear_model import LinearRegression

import bayesian_layers as bl
from bayesian_layers import calibration

RANDOM = np.random.default_rng(0)
X = np.float32(RANDOM.normal(size=(600, 5)))
LABELS, Y = np.argmax(X + RANDOM.gumbel(size=X.shape), 1), X[:, 0] + RANDOM.standard_t(3, 600)


class Softmax(ClassifierMixin, BaseEstimator):
    def fit(self, x, y):
        self.classes_, self.n_features_in_ = np.arange(5), 5
        return self

    def predict_proba(self, x):
        return special.softmax(np.float64(x), 1)

    def predict(self, x):
        return x.argmax(1)


def test_sets_by_probability(given):
    model = given("categorical", 5)
    calibration.fit_conformal(model, X[:300], LABELS[:300])
    oracle = SplitConformalClassifier(Softmax().fit(X, LABELS), 0.9).conformalize(X[:300], LABELS[:300])
    np.testing.assert_array_equal(
        model.predict(X[300:])["prediction_set"], oracle.predict_set(X[300:])[1][..., 0]
    )


def test_the_threshold_of_aps(given):
    """Each library randomises the scores in its own way, so they agree only to sampling error."""
    x = np.float32(RANDOM.normal(size=(8000, 5)))
    labels = np.argmax(2 * x + RANDOM.gumbel(size=x.shape), 1)
    stage = calibration.fit_conformal(given("categorical", 5), x, labels, score="aps", batch_size=8000)
    oracle = SplitConformalClassifier(Softmax().fit(x, labels), 0.9, "aps", random_state=0).conformalize(
        x, labels
    )
    oracle.predict_set(x[:1])
    assert stage.bounds == pytest.approx(tuple(oracle._mapie_classifier.quantiles_), abs=0.01)


def shifted_by(offset):
    return LinearRegression().fit(X[:, :1], np.float64(X[:, 0]) + offset)


@pytest.mark.parametrize("score", ["deviation", "quantile"])
def test_intervals(given, score):
    model, x = given(bl.likelihoods.Gaussian(0.5), 1), X[:, :1]
    calibration.fit_conformal(model, x[:300], Y[:300], score=score)
    if score == "deviation":
        theirs = (
            SplitConformalRegressor(shifted_by(0), 0.9).conformalize(x[:300], Y[:300]).predict_interval(x)
        )
    else:
        quantiles = [shifted_by(stats.norm(0, 0.5).ppf(p)) for p in (0.05, 0.95, 0.5)]
        oracle = ConformalizedQuantileRegressor(quantiles, 0.9, prefit=True).conformalize(x[:300], Y[:300])
        theirs = oracle.predict_interval(x, symmetric_correction=True)
    ours = model.predict(x)
    np.testing.assert_allclose(np.c_[ours["lower"], ours["upper"]], theirs[1][..., 0], atol=1e-4)


def test_the_threshold_of_risk_control(given):
    truth = RANDOM.random(X.shape) < special.expit(2 * X)
    x, truth = X[truth.any(1)], truth[truth.any(1)].astype(int)
    oracle = MultiLabelClassificationController(
        special.expit, method="crc", predict_params=np.arange(150, 450) / 1000
    )
    oracle.calibrate(x, truth)
    ours = calibration.fit_miss_rate(given("bernoulli", 5), x, truth).threshold
    assert ours == pytest.approx(float(np.ravel(oracle.best_predict_param)[0]), abs=0.0015)
