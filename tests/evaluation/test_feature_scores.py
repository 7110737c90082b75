import keras
import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial.distance import mahalanobis
from sklearn.covariance import LedoitWolf
from sklearn.metrics import roc_auc_score
from sklearn.neighbors import NearestNeighbors
from sklearn.preprocessing import normalize

import bayesian_layers as bl
from bayesian_layers.calibration.distances import NeighborDistance
from bayesian_layers.evaluation import feature_scores


def network():
    return keras.Sequential([keras.Input((64,)), keras.layers.Dense(9, "tanh"), keras.layers.Dense(10)])


def test_the_distance_to_neighbours_is_scikit_learns_averaged_over_members(digits):
    x, new, _, _ = digits
    members, expected = [network(), network()], []
    for member in members:
        known, asked = (normalize(member.layers[0](rows)) for rows in (x, new))
        expected.append(NearestNeighbors(n_neighbors=3).fit(known).kneighbors(asked)[0][:, -1])
    score = bl.evaluation.NearestNeighbors(bl.BayesianModel(members, "categorical"), x, k=3)
    np.testing.assert_allclose(score(new), np.mean(expected, 0), atol=1e-3)


@given(st.integers(0, 99), st.integers(9, 40), st.integers(2, 30))
def test_the_relative_distance_is_scikit_learns_even_with_fewer_rows_than_features(seed, count, width):
    rows, new = np.split(normalize(np.random.default_rng(seed).normal(1, 1, (count + 5, width))), [count])
    labels = np.arange(count) % 3
    means = np.stack([rows[labels == k].mean(0) for k in range(3)])
    within = LedoitWolf(assume_centered=True).fit(rows - means[labels])
    overall = np.linalg.inv(within.covariance_ + np.cov(means[labels].T, bias=True))
    to_all = [mahalanobis(row, rows.mean(0), overall) ** 2 for row in new]
    expected = np.min([within.mahalanobis(new - mean) for mean in means], 0) - to_all
    found = feature_scores._relative_distance(rows, labels)(tf.constant(new, tf.float32))
    np.testing.assert_allclose(found, expected, rtol=1e-3, atol=2e-3)


@pytest.mark.parametrize("count", [100, 2000])
def test_the_relative_distance_finds_a_new_class_among_many_idle_features(count):
    random = np.random.default_rng(0)
    labels, spread = np.arange(count + 600) % 6, np.geomspace(1, 0.1, 200)
    rows = normalize(
        random.normal(0, 0.6 * spread, (6, 200))[labels] + random.normal(0, spread, (len(labels), 200))
    )
    known = np.flatnonzero(labels[:count] < 5)
    scores = feature_scores._relative_distance(rows[known], labels[known])(
        tf.constant(rows[count:], "float32")
    )
    assert roc_auc_score(labels[count:] == 5, scores) > 0.9


def test_a_large_training_set_is_sampled_evenly(monkeypatch):
    monkeypatch.setattr(feature_scores, "_MOST_ENTRIES", 4000)
    batches = (([np.ones((100, 4))], np.full(100, number)) for number in range(100))
    (rows,), labels = feature_scores._sample(batches)
    assert 400 < len(rows) <= 1000 and abs(labels.mean() - 49.5) < 4


@pytest.mark.parametrize("kind", ["NearestNeighbors", "RelativeMahalanobis"])
def test_an_attached_score_is_saved_and_served_and_keeps_its_false_alarm_rate(kind, digits, tmp_path):
    x, held_out, y, _ = digits
    model = bl.BayesianModel(bl.models.mlp([64], 10, hidden_units=[40], method="mc-dropout"), "categorical")
    before = model.predict(held_out)
    score = getattr(bl.evaluation, kind)(model, *(x, y)[: 1 + (kind != "NearestNeighbors")])
    with pytest.raises(ValueError, match="at least 9 validation rows"):
        score.attach(held_out[:8], false_alarm_rate=0.1)
    score.attach(held_out[:199], false_alarm_rate=0.1)
    after = model.predict(held_out)
    np.testing.assert_allclose(after["mean"], before["mean"], atol=1e-6)
    np.testing.assert_allclose(after["ood_score"], score(held_out), atol=1e-3)
    assert after["is_ood"][:199].sum() in (19, 20)  # The row that is the threshold may round either way.
    assert 0.03 < after["is_ood"][199:].mean() < 0.2

    model.save(tmp_path / "model.keras")
    keras.models.load_model(tmp_path / "model.keras").export(tmp_path / "1")
    served = tf.saved_model.load(str(tmp_path / "1")).signatures["serving_default"](inputs=held_out)
    np.testing.assert_allclose(served["ood_score"], after["ood_score"], atol=1e-3)


@pytest.mark.parametrize("count", [4, 100, 1100])
def test_an_attached_score_keeps_only_means_of_three_or_more_rows(count):
    rows = normalize(np.random.default_rng(0).normal(size=(count, 16))).astype("float16")
    kept = NeighborDistance(np.concatenate([rows, rows, rows]), 3).without_rows()
    assert count // 4 <= len(kept.rows) <= count // 3
    assert np.linalg.norm(kept.rows[:, None] - rows, axis=-1).min() > 0.1
    np.testing.assert_allclose(np.float32(kept.rows).mean(0), np.float32(rows).mean(0), atol=0.02)


def test_those_means_detect_as_well_as_the_rows(digits):
    x, new, y, labels = digits
    exact, new = NeighborDistance(normalize(x[y < 7]), 3), tf.constant(normalize(new))
    before, after = (roc_auc_score(labels >= 7, one(new)) for one in (exact, exact.without_rows()))
    assert before > 0.9 and after > before - 0.005


class Subclassed(keras.Model):
    def __init__(self):
        super().__init__()
        self.hidden, self.head = keras.layers.Dense(9, "tanh"), keras.layers.Dense(10)

    def call(self, x):
        return self.head(self.hidden(x))


def test_features_are_found_in_subclassed_and_nested_networks(digits):
    x, new, _, _ = digits
    subclassed = Subclassed()
    subclassed(x[:1])
    flat = keras.Sequential([keras.Input((64,)), subclassed.hidden, subclassed.head])
    expected, *others = (
        bl.evaluation.NearestNeighbors(bl.BayesianModel(one, "categorical"), x)(new)
        for one in (flat, subclassed, keras.Sequential([keras.Input((64,)), flat]))
    )
    np.testing.assert_allclose(others, [expected] * 2, atol=1e-5)
