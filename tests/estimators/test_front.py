"""An estimator stands wherever a model does, and its answers follow what is attached."""

import inspect

import keras
import numpy as np
import pytest
from sklearn.exceptions import NotFittedError
from sklearn.metrics import log_loss
from sklearn.pipeline import make_pipeline

import bayesian_layers as bl
from bayesian_layers.calibration import (
    fit_conformal,
    fit_miss_rate,
    fit_temperature,
    update_conformal,
)
from bayesian_layers.decisions import Deferral, LeastCost

NEED_AN_AUTOENCODER = ("NegativeLogDensity", "LikelihoodRatio", "Typicality")
PUBLIC = [getattr(m, name) for m in (bl.calibration, bl.evaluation, bl.decisions) for name in m.__all__]
TAKE_A_MODEL = [
    one
    for one in PUBLIC
    if {"model", "old"} & set(inspect.signature(one).parameters) and one.__name__ not in NEED_AN_AUTOENCODER
]


@pytest.mark.parametrize("function", TAKE_A_MODEL, ids=lambda function: function.__name__)
def test_whatever_takes_a_model_reads_it_through_the_front(function):
    """Only the front knows that an estimator is not fitted; anything else finds no `BayesianModel`."""
    unfitted = bl.estimators.BayesianClassifier()
    given = {"model": unfitted, "old": unfitted, "new": unfitted}
    parameters = inspect.signature(function).parameters.values()
    with pytest.raises(NotFittedError):
        function(**{p.name: given.get(p.name, np.zeros((2, 2))) for p in parameters if p.default is p.empty})


def test_a_pipeline_is_told_what_to_pass(classifier, new_grades):
    with pytest.raises(ValueError, match="pass the last step"):
        fit_temperature(make_pipeline(classifier), *new_grades)


def test_a_frame_and_labels_are_scored_as_scikit_learn_scores_them(classifier, new_grades):
    frame, labels = new_grades
    frame = frame.iloc[:, ::-1].assign(weight=np.arange(len(frame)) % 3 + 1.0)
    far, nll = frame[:50].assign(size=30.0), log_loss(labels, classifier.predict_proba(frame))
    found = bl.evaluation.evaluate(
        classifier, frame, np.char.upper(labels), ood=far, sample_weight="weight", resamples=2
    )
    assert found.test["accuracy"].value == pytest.approx(classifier.score(frame, labels, frame.weight))
    np.testing.assert_allclose(found.ood_scores["entropy"], classifier.predictive(far).entropy, atol=1e-5)
    shifted = bl.evaluation.evaluate_shift(classifier, [("none", 1, (frame, labels))], resamples=2)
    assert shifted.mean["nll"].value == pytest.approx(nll, 1e-4)
    assert -np.mean(classifier.predictive(frame).log_prob(labels)) == pytest.approx(nll, 1e-4)
    score = bl.evaluation.Mahalanobis(classifier, frame, labels)
    assert np.median(score(far)) > np.quantile(score(frame), 0.9)
    with pytest.raises(ValueError, match=r"'high', 'low', 'mid'. Received: 'dear'"):
        fit_temperature(classifier, frame[:2], ["low", "dear"])


def test_whole_numbers_are_labels_for_an_estimator_and_class_numbers_for_its_model(
    classifier, new_grades, monkeypatch
):
    frame, numbers = new_grades[0], np.searchsorted(classifier.classes_, new_grades[1])
    monkeypatch.setattr(classifier, "classes_", np.array([1, 2, 3]))
    by_label = fit_temperature(classifier, frame, numbers + 1).temperature
    assert by_label == fit_temperature(classifier.model_, classifier.model_inputs(frame), numbers).temperature
    assert classifier.score(frame, numbers + 1) > 0.6


def test_a_classifier_follows_a_temperature_its_sets_and_its_costs(classifier, new_grades):
    frame, labels = new_grades
    before = classifier.predict_proba(frame).astype(np.float64)
    classifier.attach(bl.calibration.Temperature(2.0))
    cooled = np.sqrt(before) / np.sqrt(before).sum(1, keepdims=True)
    np.testing.assert_allclose(classifier.predict_proba(frame), cooled, atol=1e-5)

    with pytest.raises(ValueError, match="calibrate"):
        classifier.predict_set(frame)
    sets = classifier.calibrate(frame, labels, level=0.8, by="town").predict_set(frame)
    covered = sets[labels[:, None] == classifier.classes_]
    for town in "Oslo", "Lima":
        assert 0.8 <= covered[frame.town == town].mean() < 0.82

    costs = np.array([[0, 9, 9, 0.8], [1, 0, 1, 0.8], [1, 1, 0, 0.8]])
    classifier.attach(LeastCost(costs))
    cheapest = np.array([*classifier.classes_, None])[(cooled @ costs).argmin(1)]
    assert list(classifier.predict(frame)) == list(cheapest)
    assert {None, "high", "low"} <= set(cheapest)
    assert classifier.score(frame, labels) == pytest.approx(np.mean(cheapest == labels))
    assert list(classifier.predict_outputs(frame)["prediction"]) == [label or "" for label in cheapest]

    classifier.detach()
    assert list(classifier.predict(frame)) == list(classifier.classes_[before.argmax(1)])
    np.testing.assert_allclose(classifier.predict_proba(frame), cooled, atol=1e-5)


def test_rules_are_fitted_to_labels(classifier, new_grades):
    frame, labels = new_grades
    classifier.attach(Deferral.fit(classifier.predictive(frame), labels, error_rate=0.1))
    fit_miss_rate(classifier, frame, labels, rate=0.1, label="mid")
    found = classifier.predict_outputs(frame)
    assert 0.08 < np.mean((found["prediction"] != labels)[found["accept"]]) <= 0.1
    assert 0.9 <= found["selected"][labels == "mid"].mean() < 0.92


def test_an_interval_follows_the_guarantee(regressor, new_homes):
    frame, prices = new_homes[0], new_homes[1] + 1.5e4 * np.random.default_rng(0).normal(size=2000)

    def covered(*level):
        lower, upper = regressor.predict_interval(frame[1000:], *level)
        return np.mean((lower <= prices[1000:]) & (prices[1000:] <= upper))

    assert covered(0.8) < 0.6
    regressor.calibrate(frame[:1000], prices[:1000], level=0.8, adapt=0.01)
    assert covered() == covered(0.8) == pytest.approx(0.8, abs=0.04)
    with pytest.raises(ValueError, match=r"calibrate\(X, y, level=0.95\)"):
        covered(0.95)
    update_conformal(regressor, frame[:100], prices[:100] + 1e5)
    assert covered() > 0.9
    with pytest.raises(ValueError, match=r"a column that the model reads.*'county'"):
        fit_conformal(regressor, frame, prices, by="county")


def test_a_saved_model_reads_a_frame_and_any_spelling(classifier, new_grades, tmp_path):
    frame = new_grades[0][:8].assign(town="Oslo")
    classifier.model_.save(tmp_path / "model.keras")
    model, packed = keras.models.load_model(tmp_path / "model.keras"), classifier.model_inputs(frame)
    packed["categories"] = np.char.upper(packed["categories"].astype(str)).astype(object)
    for x in frame.iloc[:, ::-1].assign(town=" oslo"), frame.to_dict("list"), packed:
        np.testing.assert_allclose(model.predict(x)["mean"], classifier.predict_proba(frame), atol=1e-6)
    assert model.schema.class_names == ("high", "low", "mid")


def test_shifted_rows_are_read_as_a_frame_with_labels(classifier, new_grades):
    frame, labels = (part[:100] for part in new_grades)
    shifted = frame.assign(size=frame["size"] + 5), labels
    stage = bl.calibration.fit_distance_scaling(
        classifier, frame, labels, training_data=(frame, labels), shifted_data=shifted
    )
    assert stage in classifier.model_.stages


def test_of_two_classes_the_prediction_follows_a_miss_rate():
    random = np.random.default_rng(0)
    x = random.normal(size=(600, 2))
    y = np.where(x[:, 0] + random.normal(size=600) > 1.5, "ill", "well")
    classifier = bl.estimators.BayesianClassifier("deterministic", epochs=3, random_state=0).fit(
        x[:200], y[:200]
    )
    x, y = x[200:], y[200:]
    fit_miss_rate(classifier, x, y, rate=0.1, label="ill")
    assert 0.9 <= np.mean(classifier.predict(x)[y == "ill"] == "ill") < 0.94
