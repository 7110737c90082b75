"""`partial_fit`, and several labels a row."""

import numpy as np
import pandas as pd
import pytest
from scipy import special
from sklearn.metrics import log_loss

import bayesian_layers as bl
from bayesian_layers.estimators import BayesianClassifier, BayesianRegressor


def sales(first_day, rise, seed, rows=400):
    """Forty days, in which the price of one kind is higher by `rise`."""
    random = np.random.default_rng(seed)
    frame = pd.DataFrame(
        {
            "x": random.normal(size=rows),
            "kind": random.choice(["a", "b"], rows),
            "date": pd.Timestamp("2024-01-01")
            + pd.to_timedelta(first_day + random.integers(0, 40, rows), "D"),
        }
    )
    return frame, 2 * frame.x + rise * (frame.kind == "a") + 0.5 * random.normal(size=rows)


def test_an_update_learns_a_change_and_renews_the_guarantee_and_a_failed_one_changes_nothing():
    regressor = BayesianRegressor("deterministic", epochs=10, batch_size=32, random_state=0)
    regressor.partial_fit(*sales(0, 0, 0)).calibrate(*sales(40, 0, 1), level=0.9)
    frame, y = sales(120, 3, 3)

    def figures():
        lower, upper = regressor.predict_interval(frame)
        return np.mean((regressor.predict(frame) - y) ** 2) ** 0.5, y.between(lower, upper).mean()

    before, notes = regressor.predict_outputs(frame), list(regressor.notes_)
    assert np.mean((before["mean"] - y) ** 2) ** 0.5 > 1.8
    with pytest.raises(ValueError, match="at least 20 different rows"):
        regressor.partial_fit(*sales(80, 3, 2, rows=5))
    with pytest.raises(ValueError, match="as it was"):  # Too few for the guarantee, once it has trained.
        regressor.partial_fit(*sales(80, 3, 2, rows=24))
    np.testing.assert_equal(regressor.predict_outputs(frame), before)
    assert regressor.notes_ == notes

    regressor.partial_fit(*sales(80, 3, 2))
    error, covered = figures()
    assert error < 0.8
    assert 0.82 < covered < 0.97
    assert "the latest" in regressor.notes_[-1] and regressor.notes_[-1].startswith("Updated")

    frame, y = sales(120, 3, 4)
    regressor.partial_fit(frame, y + 20 * (frame.date < frame.date.quantile(0.6)))  # A fault, since mended.
    assert "its weights are as they were" in regressor.notes_[-1]


def test_an_update_drops_a_limit_that_the_new_targets_pass():
    x = np.random.default_rng(0).uniform(size=(100, 1))
    regressor = BayesianRegressor("deterministic", epochs=10, batch_size=16, random_state=0).fit(x, x[:, 0])
    lower, upper = regressor.predict_interval(x)
    assert (lower.min(), upper.max()) == (0, 1)
    lower, upper = regressor.partial_fit(x, 1.2 * x[:, 0] - 0.2).predict_interval(x)
    assert lower.min() < -0.05 and regressor.model_.likelihood.support.most == 1
    regressor.model_.compile("adam")
    regressor.model_.fit(regressor.model_inputs(x), 1.2 * x, verbose=0)
    assert regressor.predict_interval(x)[1].max() > 1.05


def test_an_update_needs_the_groups_that_the_first_fit_was_given():
    (frame, y), ids = sales(0, 0, 0, rows=60), np.arange(60) // 3
    regressor = BayesianRegressor("deterministic", time=False, epochs=1, random_state=0)
    with pytest.raises(ValueError, match="an ID for each new row"):
        regressor.fit(frame, y, groups=ids).partial_fit(frame, y)


def test_an_update_on_a_few_things_holds_out_whole_ones_as_the_first_fit_did():
    x = np.random.default_rng(0).normal(size=(40, 2)).repeat(5, 0)
    y = x[:, 0] + np.random.default_rng(1).normal(size=200)
    regressor = BayesianRegressor("deterministic", epochs=1, random_state=0).fit(x[:150], y[:150])
    assert "of other groups" in regressor.partial_fit(x[150:], y[150:]).notes_[-1]


def test_a_class_that_the_first_rows_lack_is_learned_later():
    x = np.random.default_rng(0).normal(size=(600, 1))
    labels = np.array(["low", "mid", "top"])[np.digitize(x[:, 0], [-0.5, 0.5])]
    first = np.flatnonzero(labels[:200] != "top")
    classifier = BayesianClassifier("deterministic", epochs=4, batch_size=16, random_state=0)
    classifier.partial_fit(x[first], labels[first], classes=["top", "mid", "low"])
    assert classifier.partial_fit(x[200:400], labels[200:400]).score(x[400:], labels[400:]) > 0.85
    with pytest.raises(ValueError, match="Received: 'new'"):
        classifier.partial_fit(x[:30], ["new"] * 30)


def test_several_labels_a_row_get_their_own_probabilities():
    random = np.random.default_rng(0)
    x = random.normal(size=(1500, 2))
    chances = special.expit(np.c_[3 * x[:, 0], 3 * x[:, 1] - 3, -3 * x[:, 0]])
    y = pd.DataFrame(random.random(chances.shape) < chances, columns=["wet", "rare", "dry"])
    classifier = BayesianClassifier(epochs=12, random_state=0).fit(x[:500], y[:500])
    found, x, y = classifier.predict_proba(x[500:]), x[500:], y[500:]
    assert list(classifier.classes_) == list(y)
    best, own = (3 * log_loss(np.ravel(y), np.ravel(p)) for p in (chances[500:], found))
    assert own < best + 0.08
    np.testing.assert_array_equal(classifier.predict(x), found > 0.5, strict=True)
    turned, accuracy = y.iloc[:, ::-1], np.mean((found > 0.5) == y.to_numpy())
    assert classifier.score(x, turned) == np.mean(((found > 0.5) == y.to_numpy()).all(1))
    assert bl.monitoring.Monitor(classifier, x, turned).reference["accuracy"] == pytest.approx(accuracy)
    table = bl.evaluation.compare(classifier.predict_outputs(x), classifier, x, turned, resamples=2)
    assert table.loc["accuracy", "old"] == pytest.approx(accuracy)
    bl.calibration.fit_miss_rate(classifier, x, y.iloc[:, ::-1], rate=0.05)
    hits = (classifier.predict(x) & y).sum(axis=1) / y.sum(axis=1)
    assert 0.95 <= hits.mean() < 0.96


@pytest.mark.parametrize(
    ("method", "y", "message"), [("auto", np.eye(9) * 2, "only 0 and 1"), ("gp", np.eye(9), "several labels")]
)
def test_other_forms_of_several_labels_are_refused(method, y, message):
    with pytest.raises(ValueError, match=message):
        BayesianClassifier(method).fit(np.arange(9.0)[:, None], y)
