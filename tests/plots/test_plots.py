"""Each plot draws the right numbers on the axis that it is given."""

import numpy as np
import pandas as pd
import pytest
import scipy.special
import sklearn.calibration
from matplotlib.figure import Figure

import bayesian_layers as bl
from bayesian_layers import plots


@pytest.fixture
def ax():
    return Figure().add_subplot()


def test_reliability_diagram_matches_scikit_learn(ax, classes):
    x, y = classes
    confidence, correct = scipy.special.softmax(x, -1).max(-1), x.argmax(-1) == y
    assert plots.reliability_diagram(confidence, correct, ax=ax) is ax
    observed, stated = sklearn.calibration.calibration_curve(correct, confidence, n_bins=15)
    np.testing.assert_allclose(ax.lines[-1].get_data(), [stated, observed], 1e-5)
    counts = np.histogram(confidence, 15, (0, 1))[0]
    np.testing.assert_allclose([bar.get_height() for bar in ax.patches], counts[counts > 0] / len(y))


def test_interval_calibration_of_uniform_values_is_the_diagonal(ax):
    levels, inside = plots.interval_calibration((np.arange(1000) + 0.5) / 1000, ax=ax).lines[-1].get_data()
    np.testing.assert_allclose(inside, levels, atol=1e-9)


def test_risk_coverage_lets_ties_in_together(ax):
    plots.risk_coverage_curve([0.3, 0.1, 0.3, 0.9], [1, 0, 0, 1], ax=ax)
    np.testing.assert_allclose(ax.lines[0].get_data(), [[0.25, 0.75, 1], [0, 1 / 3, 0.5]])


@pytest.mark.parametrize("log", [False, True])
def test_ood_histograms_lose_no_row(ax, log):
    plots.ood_histogram([0, 0, 1e-9, 0.01], [0.5, 0.9], log=log, ax=ax)
    inside, outside = (patch.get_data().values for patch in ax.patches)
    assert (inside.sum(), outside.sum(), inside @ outside) == (1, 1, 0)


def test_severity_curve_keeps_a_name_as_text(ax):
    plots.severity_curve({1: 0.8, 0: 0.9}, label=r"$\broken$", metric=r"$\nope$", ax=ax)
    ax.figure.draw_without_rendering()
    np.testing.assert_allclose(ax.lines[0].get_data(), [[0, 1], [0.9, 0.8]])


def test_regression_band_marks_the_misses(ax):
    plots.regression_band([2, 1], [[20], [10]], ([19, 9], [21, 11]), y=[25, 10], ax=ax)
    np.testing.assert_array_equal(ax.lines[0].get_data(), [[1, 2], [10, 20]])
    np.testing.assert_array_equal(ax.collections[-1].get_offsets(), [[2, 25]])
    with pytest.raises(ValueError, match="one number for each row"):
        plots.regression_band([2, 1], [20], ([19, 9], [21, 11]), ax=ax)


def test_surface_is_the_models_variance_the_right_way_round(ax, linear_model):
    model = linear_model([[[1.0], [0.0]], [[-1.0], [0.0]]], bl.likelihoods.Gaussian(1.0))
    plots.uncertainty_surface(model, [[0, 0], [2, 5]], y=[0, 1], margin=0, resolution=3, ax=ax)
    np.testing.assert_allclose(ax.collections[0].get_array(), [[1, 2, 5]] * 3, 1e-5)


def test_an_explanation_shows_the_largest_parts_first_and_sums_the_rest(ax):
    parts = pd.DataFrame([np.arange(14.0) - 3], columns=[f"${name}" for name in "abcdefghijklmn"])
    plots.explanation(parts, parts.assign(**{"$n": None}), ax=ax)
    widths, labels = [bar.get_width() for bar in ax.patches], [one.get_text() for one in ax.get_yticklabels()]
    assert (widths[:2], sum(widths)) == ([10, 9], parts.sum(axis=1).item())
    assert [*labels[:2], labels[-1]] == ["$n = (blank)", "$m = 9", "3 others"]


def test_an_explanation_of_an_image_sums_its_channels(ax):
    parts = np.random.default_rng(0).normal(size=(2, 4, 5, 3))
    plots.explanation(parts, abs(parts), row=1, ax=ax)
    np.testing.assert_allclose(ax.images[-1].get_array(), parts[1].sum(-1))
