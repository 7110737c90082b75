"""Bins and ramps, against NumPy."""

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from bayesian_layers.tabular.binning import bin_edges, describe_number
from bayesian_layers.tabular.embeddings import PiecewiseEncoder


@settings(deadline=None, max_examples=30)
@given(st.lists(st.floats(-1e6, 1e6, width=32).map(lambda v: round(v, 2)), min_size=1), st.integers(1, 6))
def test_ramps_interpolate_between_the_edges_and_features_are_centred(values, bins):
    column = np.float32(values)
    number = describe_number(column, bins)
    edges, features = number["edges"], PiecewiseEncoder(numbers=[number])(column[:, None]).numpy()
    assert len(edges) <= bins + 1
    ends = [column.min(), column.max()]
    np.testing.assert_allclose([edges[0], edges[-1]], ends, rtol=1e-5, atol=np.ptp(ends) / 30)
    assert edges[0] <= ends[0] and (np.diff(edges) > 0).all()
    np.testing.assert_allclose(features.mean(0), 0, atol=1e-2)
    if len(edges) > 2:
        passed = np.interp(column, edges, np.arange(len(edges)))
        np.testing.assert_allclose(
            features[:, 1:].sum(1) / number["ramp_height"], passed - passed.mean(), atol=1e-3
        )


def test_an_edge_is_a_rows_own_value_only_if_several_rows_share_it():
    column = np.r_[np.full(3, 0.123456), np.random.default_rng(0).lognormal(8, 1, 100)]
    number = describe_number(column, 16)
    assert {*number["edges"], number["median"]} & {*column} == {0.123456}


def test_no_bin_lies_between_values_that_differ_by_rounding():
    cosines = np.cos(np.arange(7, dtype="float32") * np.float32(2 * np.pi / 7))
    assert len(np.unique(cosines)) > len(bin_edges(cosines, 16)) == 4


def test_a_column_that_is_mostly_zero_keeps_bins_for_the_rest():
    assert len(bin_edges(np.r_[np.zeros(9500), np.arange(1, 501)], 16)) > 12
