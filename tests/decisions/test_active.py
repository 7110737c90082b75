"""Row selection against the definitions, by enumeration."""

import functools
import tracemalloc

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import entropy

from bayesian_layers.decisions import select_rows


def information(draws):
    """I(y_1, ..., y_n; w), listing every labelling."""
    joint = functools.reduce(lambda a, b: (a[:, :, None] * b[:, None]).reshape(len(a), -1), draws)
    return entropy(joint.mean(0)) - entropy(draws, axis=2).mean(1).sum()


def greedy(draws, count):
    picks = []
    for _ in range(count):
        picks.append(max(set(range(len(draws))) - set(picks), key=lambda i: information(draws[[*picks, i]])))
    return picks


def test_streamed_scores_match_numpy(classes):
    draws = np.random.default_rng(0).dirichlet(np.ones(3), (100, 6))
    for method, scores in {
        "entropy": entropy(draws.mean(1), axis=1),
        "bald": np.array([information(row[None]) for row in draws]),
    }.items():
        batches = (classes(draws[i : i + 7]) for i in range(0, 100, 7))
        np.testing.assert_array_equal(select_rows(batches, 5, method=method), np.argsort(-scores)[:5])


@pytest.mark.parametrize("seed", range(3))
def test_batch_bald_matches_enumeration(classes, seed):
    draws = np.random.default_rng(seed).dirichlet(np.ones(3), (150, 8))
    assert select_rows(classes(draws), 4, method="batch-bald").tolist() == greedy(draws, 4)


def test_batch_bald_with_sampled_labellings_is_nearly_as_informative(classes):
    draws = np.random.default_rng(0).dirichlet(np.full(4, 3), (20, 32))
    picks = select_rows(classes(draws), 8, method="batch-bald")
    assert information(draws[picks]) > 0.995 * information(draws[greedy(draws, 8)])


@given(st.integers(0, 1000))
def test_batch_bald_picks_each_row_once(classes, seed):
    draws = np.random.default_rng(seed).dirichlet(np.full(3, 0.05), (9, 4)).clip(1e-30)
    assert sorted(select_rows(classes(draws), 9, method="batch-bald")) == list(range(9))


def test_only_batch_bald_passes_over_a_copy(classes):
    yes = np.array([[0.99, 0.99, 0.01, 0.01], [0.99, 0.99, 0.01, 0.01], [0.9, 0.1, 0.9, 0.1]])
    predictive = classes(np.stack([yes, 1 - yes], -1))
    assert select_rows(predictive, 2, method="bald").tolist() == [0, 1]
    assert select_rows(predictive, 2, method="batch-bald").tolist() == [0, 2]


def test_memory_does_not_grow_with_the_pool(classes):
    batch = classes(np.random.default_rng(0).dirichlet(np.ones(10), (1000, 32)))
    tracemalloc.start()
    select_rows([batch] * 100, 10)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 10 * batch.draws.numpy().nbytes


def test_bad_pools(classes, values):
    draws = np.full((3, 2, 2), 0.5)
    for message, pool in [
        ("is empty", []),
        ("is empty", classes(draws[:0])),
        ("only 1 rows", classes(draws[:1])),
        ("draws that differ", classes(draws)),
        ("one class for each row", values(np.zeros((3, 2)))),
        ("Expected a Predictive", draws),
    ]:
        with pytest.raises(ValueError, match=message):
            select_rows(pool, 2)
