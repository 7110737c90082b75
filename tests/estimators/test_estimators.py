"""The estimators, on tables whose law is known."""

import pickle

import keras
import numpy as np
import pandas as pd
import pytest
import tensorflow as tf
from scipy import special, stats
from sklearn.metrics import log_loss
from sklearn.model_selection import GridSearchCV, ShuffleSplit
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils import estimator_checks

from bayesian_layers.estimators import BayesianClassifier, BayesianRegressor


def test_a_raw_frame_gives_nearly_the_true_law(regressor, new_homes):
    frame, prices, mean, deviation = new_homes
    found, spread = regressor.predict(frame, return_std=True)
    assert np.sqrt(np.mean((found - mean) ** 2)) < 3500  # Missing any one effect would cost 4,000.
    assert np.corrcoef(spread, deviation)[0, 1] > 0.6
    lower, upper = regressor.predict_interval(frame, level=0.9)
    assert 0.87 < np.mean((lower <= prices) & (prices <= upper)) < 0.93
    true_nll = -stats.norm.logpdf(prices, mean, deviation).mean()
    assert -np.mean(regressor.predictive(frame).log_prob(prices)) < true_nll + 0.2
    assert any("5-fold cross-validation" in note for note in regressor.notes_)


def test_a_row_far_outside_the_range_is_uncertain(regressor, new_homes):
    near = new_homes[0][:50]
    here, far = (regressor.predictive(rows) for rows in (near, near.assign(size=-5.0)))
    assert np.min(far.epistemic_variance) > np.var(new_homes[1]) > 10 * np.mean(here.epistemic_variance)


@pytest.mark.parametrize("likelihood", ["hurdle", "negative-binomial"])
def test_far_outside_the_range_a_skewed_target_has_its_own_mean_and_more_than_its_variance(likelihood):
    random = np.random.default_rng(0)
    x = random.uniform(size=(300, 1))
    y = np.round(random.lognormal(3 + x[:, 0], 1.5)) * (random.uniform(size=300) < 0.7)
    regressor = BayesianRegressor(likelihood=likelihood, epochs=2, random_state=0).fit(x, y)
    mean, deviation = regressor.predict([[50.0]], return_std=True)
    assert mean[0] == pytest.approx(y.mean(), rel=0.1)
    assert deviation[0] > y.std()


def test_far_outside_the_range_a_mean_that_is_cut_at_zero_does_not_run_away():
    random = np.random.default_rng(0)
    x = random.uniform(size=(300, 1))
    y = 5 + 5 * x[:, 0] ** 3 + random.uniform(-4, 4, 300)
    regressor = BayesianRegressor(epochs=2, random_state=0).fit(x, y)
    assert regressor.model_.likelihood.support.least == 0
    mean, deviation = regressor.predict([[1000.0]], return_std=True)
    assert mean[0] == pytest.approx(y.mean(), rel=0.1) and deviation[0] > y.std()


def test_a_level_that_float32_cannot_tell_from_1_is_refused(regressor, new_homes):
    assert np.isfinite(regressor.predictive(new_homes[0][:2]).interval(0.99999)).all()
    with pytest.raises(ValueError, match=r"at most 0\.99999"):
        regressor.predict_interval(new_homes[0][:2], level=1 - 1e-8)


def test_columns_are_found_by_name_and_unseen_categories_are_reported(regressor, new_homes):
    frame = new_homes[0][:5]
    np.testing.assert_array_equal(regressor.predict(frame.iloc[:, ::-1]), regressor.predict(frame))
    with pytest.warns(UserWarning, match="Atlantis"):
        assert np.isfinite(regressor.predict(frame.assign(town="Atlantis"))).all()
    with pytest.raises(ValueError, match="size"):
        regressor.predict(frame.drop(columns="size"))


def test_the_model_is_saved_exported_and_pickled_with_its_encoding(regressor, new_homes, tmp_path):
    frame = new_homes[0][:20]
    x, (mean, deviation) = regressor.model_inputs(frame), regressor.predict(frame, return_std=True)
    regressor.model_.save(tmp_path / "model.keras")
    regressor.model_.export(tmp_path / "1")
    served = tf.saved_model.load(str(tmp_path / "1")).signatures["serving_default"]
    loaded = keras.models.load_model(tmp_path / "model.keras", safe_mode=True)
    for found in loaded.predict(x, batch_size=1), served(**tf.nest.map_structure(tf.constant, x)):
        np.testing.assert_allclose(found["mean"][:, 0], mean, rtol=1e-5)
        np.testing.assert_allclose(found["variance"][:, 0], deviation**2, rtol=1e-3)
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(regressor)).predict(frame), mean)


def test_300_rows_of_mostly_noise_are_not_overfitted():
    random = np.random.default_rng(0)
    x = random.normal(size=(3300, 12))
    chance = special.expit(1.5 * x[:, 0])
    labels = np.where(random.random(len(x)) < chance, "yes", "no")
    classifier = BayesianClassifier(random_state=0).fit(x[:300], labels[:300])
    assert list(classifier.classes_) == ["no", "yes"]
    found = log_loss(labels[300:], classifier.predict_proba(x[300:]))
    assert found < log_loss(labels[300:], chance[300:]) + 0.04
    far = classifier.predict_proba(np.eye(12)[:1] * 100)
    assert far.max() < 0.7 < classifier.predict_proba(np.eye(12)[:1] * 2).max()


def test_counts_take_their_likelihood_and_heavy_rows_outweigh_light_ones():
    random = np.random.default_rng(0)
    x = random.uniform(-1, 1, (200, 1))
    rates, is_true = 10 * np.exp(np.c_[x, -x]), np.arange(200) % 2 == 0
    counts = random.poisson(rates * np.where(is_true, 1, 5)[:, None])
    regressor = BayesianRegressor(likelihood="poisson", epochs=15, batch_size=16, random_state=0)
    regressor.fit(x, pd.DataFrame(counts, columns=["up", "down"]), sample_weight=np.where(is_true, 1, 1e-3))
    assert np.mean(np.abs(regressor.predict(x) / rates - 1)) < 0.15
    lower, upper = regressor.predict_interval(x)
    assert lower.shape == (200, 2)
    assert lower.min() >= 0
    np.testing.assert_array_equal(upper, upper.round())
    turned = pd.DataFrame(counts[:, ::-1], columns=["down", "up"])  # Targets are found by name too.
    assert regressor.score(x, turned) == pytest.approx(regressor.score(x, counts))
    np.testing.assert_array_equal(regressor._front().targets(turned), counts)
    with pytest.raises(ValueError, match=r"each target\. Missing: 'down'"):
        regressor.calibrate(x, turned.rename(columns={"down": "other"}))


@pytest.mark.parametrize("method", ["tabm", "ensemble"])
def test_other_methods_learn_a_large_target_that_varies_little(method):
    random = np.random.default_rng(0)
    frame = pd.DataFrame({"x": random.normal(size=300), "kind": random.choice(["a", "b"], 300)})
    mean = 1.7e9 + 10 * frame.x + 20 * (frame.kind == "a")
    before = np.random.get_state()[1].copy()
    regressor = BayesianRegressor(method, ensemble_size=3, epochs=8, batch_size=16, random_state=0)
    regressor.fit(frame, mean + random.normal(size=300), sample_weight=random.uniform(1, 2, 300))
    assert np.sqrt(np.mean((regressor.predict(frame) - mean) ** 2)) < 2
    assert np.min(np.ptp(regressor.predictive(frame).draws, 1)) > 0
    assert regressor.predictive(frame).draws.shape == (300, 3, 1)
    np.testing.assert_array_equal(np.random.get_state()[1], before)


def test_a_grid_search_over_a_pipeline_prefers_the_rate_that_learns(capsys):
    x = np.random.default_rng(0).normal(size=(200, 2))
    pipeline = make_pipeline(
        StandardScaler(), BayesianClassifier("deterministic", epochs=4, batch_size=8, random_state=0)
    )
    grid = {"bayesianclassifier__learning_rate": [1e-9, 0.02], "bayesianclassifier__verbose": [True]}
    search = GridSearchCV(pipeline, grid, cv=ShuffleSplit(1, test_size=50, random_state=0), refit=False)
    search.fit(x, x[:, 0] * x[:, 1] > 0)
    assert search.best_index_ == 1
    assert search.best_score_ > 0.85
    assert capsys.readouterr().out.count("deterministic  trained in") == 2


@pytest.mark.parametrize(
    ("estimator", "check"),
    [
        (BayesianRegressor(), "check_no_attributes_set_in_init"),
        (BayesianRegressor(), "check_fit2d_1sample"),
        (BayesianRegressor(), "check_supervised_y_no_nan"),
        (BayesianRegressor(), "check_estimators_unfitted"),
        (BayesianRegressor(epochs=2), "check_sample_weight_equivalence_on_dense_data"),
        (BayesianRegressor(), "check_estimator_sparse_matrix"),
        (BayesianRegressor(epochs=1), "check_methods_subset_invariance"),
        (BayesianClassifier(), "check_classifiers_regression_target"),
        (BayesianClassifier(), "check_estimators_empty_data_messages"),
        (BayesianClassifier(epochs=1), "check_n_features_in_after_fitting"),
    ],
)
def test_some_of_scikit_learns_checks(estimator, check):
    getattr(estimator_checks, check)(type(estimator).__name__, estimator)


@pytest.mark.parametrize(
    ("estimator", "options", "message"),
    [
        (BayesianRegressor("best"), {}, "auto.*got 'best'"),
        (BayesianRegressor("duq"), {}, "duq is for classification"),
        (BayesianRegressor("gp", likelihood="student-t"), {}, "gp cannot take the student-t"),
        (BayesianRegressor(likelihood="gamma"), {}, "above 0; got 0"),
        (BayesianClassifier(likelihood="poisson"), {}, "poisson likelihood is for numbers"),
        (BayesianRegressor(epochs=0), {}, "`epochs` to be a positive"),
        (BayesianRegressor(), {"sample_weight": -np.ones(9)}, "not negative"),
    ],
)
def test_bad_choices_are_refused(estimator, options, message):
    with pytest.raises(ValueError, match=message):
        estimator.fit(np.arange(9.0)[:, None], np.arange(9) % 3, **options)
