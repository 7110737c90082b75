"""The statistics, on simulated values with no model."""

import numpy as np
import pytest
import scipy.stats
from hypothesis import given
from hypothesis import strategies as st

from bayesian_layers.monitoring.alarm import Alarm
from bayesian_layers.monitoring.columns import column_signals
from bayesian_layers.monitoring.evidence import ShareTest, _log_stake
from bayesian_layers.monitoring.signals import Blanks, Categories, Failures, Numbers


def alarm_of(reference, *, rate=0.01, tolerance=0.05, known=None):
    signals = {n: Categories(known) if v.dtype == object else Numbers.of(v) for n, v in reference.items()}
    return Alarm.of(signals, reference, rate=rate, tolerance=tolerance)


def feed(alarm, batch):
    alarm.update(alarm.count(batch), len(next(iter(batch.values()))))
    return [change.signal for change in alarm.changes()]


def normal(random, rows, **shifts):
    return {name: random.normal(shifts.get(name, 0.0), 1, rows) for name in "abcde"}


@given(st.floats(0.001, 0.99), st.integers(1, 300))
def test_a_bet_at_its_limit_is_fair(limit, rows):
    test = ShareTest([np.array([[0.0], [limit]])], 1e-300)
    wealth = np.array([test.step(test.start(), np.array([hits]), rows, 1)[0] for hits in range(rows + 1)])
    chances = scipy.stats.binom.logpmf(np.arange(rows + 1), rows, limit)[:, None]
    means = np.exp(wealth + chances - _log_stake(1)).sum(0)
    np.testing.assert_allclose(means[:4], 1, rtol=1e-6)
    assert means[4] < 1 + 1e-6


def test_the_stakes_sum_to_less_than_one():
    total = sum(np.exp(_log_stake(number)) for number in range(1, 10_000))
    assert total == pytest.approx(1 - 1 / np.log2(10_001))


def test_a_share_at_its_very_limit_fires_no_more_often_than_the_rate():
    random, rate, fired = np.random.default_rng(0), 0.3, 0
    test = ShareTest([np.array([[0.0], [0.3]])], rate)
    for _ in range(200):
        wealth = test.start()
        for number, hits in enumerate(random.binomial(20, 0.3, (150, 1)), 1):
            if test.fired(wealth := test.step(wealth, hits, 20, number)).any():
                fired += 1
                break
    assert 0 < fired <= 200 * rate


def test_the_bounds_hold_the_true_shares_at_edges_chosen_from_the_same_rows():
    random, missed = np.random.default_rng(0), 0
    for _ in range(300):
        signal = Numbers.of(values := random.normal(size=60))
        low, high = signal.bounds(signal.count(values), 60, 0.2)[:, 1:]
        truth = scipy.stats.norm.cdf(signal.edges)
        missed += ((truth < low) | (truth > high)).any()
    assert missed <= 300 * 0.2


@pytest.mark.parametrize("rows", [1, 100, 20_000])
def test_a_small_references_own_error_raises_no_alarm(rows):
    """With no tolerance to hide behind."""
    random, fired = np.random.default_rng(rows), 0
    for _ in range(25):
        alarm = alarm_of(normal(random, 80), rate=0.1, tolerance=1e-9)
        fired += any(feed(alarm, normal(random, rows)) for _ in range(5 if rows > 100 else 40))
    assert fired <= 2


def test_a_tiny_change_in_a_million_rows_raises_none_and_a_real_one_does():
    random = np.random.default_rng(0)
    alarm = alarm_of(normal(random, 50_000))
    assert not feed(alarm, normal(random, 1_000_000, a=0.1, b=-0.05))
    assert feed(alarm, normal(random, 2000, a=0.4)) == ["a"]


@pytest.mark.parametrize("rows", [1, 25])
def test_a_late_change_is_found_nearly_as_fast_as_an_early_one_and_its_alarm_ends(rows):
    def delay(alarm, **shifts):
        wanted = list(shifts)
        return next(n * rows for n in range(1, 2000) if feed(alarm, normal(random, rows, **shifts)) == wanted)

    random = np.random.default_rng(0)
    early, late = (alarm_of(normal(random, 2000)) for _ in range(2))
    late.tracks[0].batches = 10**7
    assert not feed(late, normal(random, 100_000))
    assert delay(early, c=1.5) <= 75
    assert delay(late, c=1.5) <= 125
    assert feed(late, normal(random, 100_000, c=1.5)) == ["c"]
    assert delay(late) <= 400


def test_signals_are_ranked_by_the_size_of_their_change():
    random = np.random.default_rng(0)
    assert feed(alarm_of(normal(random, 2000)), normal(random, 1000, a=1, b=12, d=-2, e=5)) == list("beda")


@pytest.mark.parametrize(
    ("before", "harmless", "changed"),
    [
        (
            lambda r, n: np.full(n, 7.0),
            lambda v, r: v * (1 + 1e-6),
            lambda v, r: v + (r.random(len(v)) < 0.3),
        ),
        (lambda r, n: np.zeros(n), lambda v, r: v + (r.random(len(v)) < 0.02), lambda v, r: v - 1),
        (lambda r, n: r.integers(0, 20, n) * 1.0, lambda v, r: v - 0.02, lambda v, r: v // 2),
        (lambda r, n: r.normal(size=n), lambda v, r: v * 1.05, lambda v, r: v * 2.5),
        (lambda r, n: r.lognormal(0, 3, n), lambda v, r: v * 1.1, lambda v, r: np.maximum(v, 0.5)),
        (lambda r, n: np.full(n, np.nan), lambda v, r: v, lambda v, r: r.normal(size=len(v))),
        (
            lambda r, n: r.normal(size=n),
            lambda v, r: np.where(r.random(len(v)) < 0.02, np.nan, v),
            lambda v, r: np.where(r.random(len(v)) < 0.15, np.nan, v),
        ),
    ],
    ids=["constant", "zeros", "whole", "spread", "skewed", "empty", "blanks"],
)
def test_each_kind_of_number(before, harmless, changed):
    random = np.random.default_rng(0)
    alarm = alarm_of({"x": before(random, 2000)})
    assert not feed(alarm, {"x": harmless(before(random, 50_000), random)})
    assert feed(alarm, {"x": changed(before(random, 500), random)})


@pytest.mark.parametrize("count", [3, 500])
@pytest.mark.parametrize("value", ["new", "", "rare"])
def test_a_category_that_is_new_blank_or_was_rare(count, value):
    random, known = np.random.default_rng(0), [*map(str, range(count)), "rare"]

    def rows(size, share):
        return {
            "x": np.where(random.random(size) < share, value, random.choice(known[:-1], size)).astype(object)
        }

    alarm = alarm_of(rows(2000, 0), known=known)
    assert not feed(alarm, rows(50_000, 0.02))
    assert feed(alarm, rows(500, 0.2))
    words = {"new": "not learned", "": "blank", "rare": "rare" if count == 3 else "one of"}
    assert words[value] in alarm.changes()[0].event


def test_errors_are_judged_against_their_own_share_and_one_bad_day_is_no_decay():
    random = np.random.default_rng(0)

    def mistakes(rows, share):
        return {"wrong": random.random(rows) < share}

    alarm = Alarm.of({"wrong": Failures("")}, mistakes(10_000, 0.01), rate=0.01, tolerance=0.05)
    assert not feed(alarm, mistakes(100_000, 0.013))
    assert not feed(alarm, mistakes(24, 1.0))
    assert not feed(alarm, mistakes(100_000, 0.0))
    assert feed(alarm, mistakes(3000, 0.04))


def test_a_number_is_a_clock_only_by_its_name_and_its_values():
    random = np.random.default_rng(0)
    years, seconds = random.integers(2015, 2019, 99) * 1.0, random.uniform(1.6e9, 1.7e9, 99)
    clocks = {"Year": years, "createdAt": seconds, "week": np.arange(99.0) // 9, "yr": np.zeros(99)}
    others = {
        "year_built": years,
        "revenue": seconds,
        "lap time": random.uniform(60, 90, 99),
        "age": years * 0,
    }
    signals = column_signals(clocks | others, None, ())
    assert [name for name, signal in signals.items() if isinstance(signal, Blanks)] == list(clocks)
