"""Quantiles of a distribution of which only the CDF can be computed, such as a mixture.

The logit of most CDFs is nearly straight, in y or for amounts in log y. So the secant method finds a quantile
in a few steps. It stays within a bracket, and bisection takes over where it makes no progress. A value that
has been found no longer moves, so a row's answer does not depend on the other rows.
"""

import math
import statistics
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from bayesian_layers.likelihoods.support import LARGEST, SMALLEST, Support

_SECANT_STEPS, _HALVINGS, _WIDENINGS = 12, 32, 40
_HALF_SPACING = 1.01 * 2.0**-24  # Adding this share of a float32 moves it to the next one.
_CLOSE = 2e-6  # A CDF that misses the probability by this share of the nearer tail has reached it.

Cdf = Callable[[tf.Tensor], tf.Tensor]


def quantiles(
    cdf: Cdf,
    probabilities: Sequence[float],
    mean: tf.Tensor,
    deviation: Any,
    support: Support,
    *,
    is_guess: bool = False,
) -> list[tf.Tensor]:
    """For each probability, the least y at which the `cdf` reaches it.

    Args:
        cdf: takes the rows once for each probability, end to end.
        mean, deviation: of each row's distribution.
        is_guess: whether they may be far from that, as where there is no finite variance.
    """

    def each(function: Callable[[float], Any]) -> tf.Tensor:
        return tf.concat([function(p) for p in probabilities], 0)

    zeros, normal = tf.zeros_like(mean), statistics.NormalDist()
    wanted, logit = each(lambda p: zeros + p), each(lambda p: zeros + math.log(p / (1 - p)))
    close = each(lambda p: zeros + _CLOSE * min(p, 1 - p) + 2 * _HALF_SPACING * p)

    # Cantelli's inequality brackets the quantile of any distribution with this mean and variance.
    low = each(lambda p: mean - deviation * math.sqrt((1 - p) / p))
    high = each(lambda p: mean + deviation * math.sqrt(p / (1 - p)))
    low, high = _within(support, *(_widened(cdf, wanted, low, high) if is_guess else (low, high)))
    if support.has_zero:
        is_zero = cdf(tf.zeros_like(wanted)) >= wanted
        low = tf.where(is_zero, high, low)

    # The search starts as if the distribution were Normal. `run` is the change in y for each unit of logit.
    first = each(lambda p: mean + deviation * normal.inv_cdf(p) - support.discrete / 2)
    low, y = _next(support, low, high, first, True)
    run = each(lambda p: zeros + deviation * p * (1 - p) / normal.pdf(normal.inv_cdf(p)))
    by_logs = _goes_by_logs(support)

    def step(number: tf.Tensor, *state: tf.Tensor) -> tuple[tf.Tensor, ...]:
        low, high, y, last_y, last_miss, run = state
        found = tf.stop_gradient(cdf(y))
        is_short = found < wanted
        low, high = tf.where(is_short, y, low), tf.where(is_short, high, y)
        if not support.discrete:
            is_close = tf.abs(found - wanted) <= close
            low, high = tf.where(is_close, y, low), tf.where(is_close, y, high)
        miss = tf.math.log(tf.maximum(found, SMALLEST) / tf.maximum(1 - found, _HALF_SPACING)) - logit
        moved, rise = tf.math.log(y / last_y) if by_logs else y - last_y, miss - last_miss
        run = tf.stop_gradient(tf.where(moved * rise > 0, moved / rise, run))
        proposed = y * tf.exp(tf.minimum(-miss * run, 10.0)) if by_logs else y - miss * run
        low, following = _next(support, low, high, proposed, number < _SECANT_STEPS)
        return number + 1, low, high, following, y, miss, run

    _, _, found, *_ = tf.while_loop(
        lambda number, low, high, *_: tf.reduce_any(low < high) & (number < _SECANT_STEPS + _HALVINGS),
        step,
        (0, low, high, y, y, logit, tf.stop_gradient(run / y if by_logs else run)),
    )
    found = support.limited(tf.where(is_zero, 0.0, found) if support.has_zero else found)
    parts = tf.split(found, len(probabilities)) if len(probabilities) > 1 else [found]
    return [tf.ensure_shape(part, mean.shape) for part in parts]


def _goes_by_logs(support: Support) -> bool:
    """Skewed amounts span many decades."""
    return support.low == 0 and not support.discrete


def _next(
    support: Support, low: tf.Tensor, high: tf.Tensor, proposed: tf.Tensor, may_jump: Any
) -> tuple[tf.Tensor, tf.Tensor]:
    """`low`, which becomes `high` once no value is left between them; and the value to try next."""
    least = tf.stop_gradient(tf.minimum(tf.abs(low), tf.abs(high)) * _HALF_SPACING)
    middle = tf.sqrt(low) * tf.sqrt(high) if _goes_by_logs(support) else (low + high) / 2
    is_open = high - low > (tf.maximum(2 * least, 1.0) if support.discrete else 2 * least)
    if support.discrete:
        least, middle, proposed = tf.maximum(least, 1.0), tf.floor(middle), tf.math.ceil(proposed)
    y = tf.where((proposed >= low) & (proposed <= high) & may_jump, proposed, middle)
    y = tf.minimum(tf.maximum(y, low + least), high - least)
    return tf.where(is_open, low, high), tf.where(is_open, y, high)


def _widened(cdf: Cdf, wanted: tf.Tensor, low: tf.Tensor, high: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """Moves the two apart until the quantile lies between them."""

    def is_short(low: tf.Tensor, high: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        return cdf(low) >= wanted, cdf(high) < wanted

    def widen(low: tf.Tensor, high: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        (down, up), step = is_short(low, high), 4 * (high - low) + 1e-6 * (abs(low) + SMALLEST)
        return tf.where(down, low - step, low), tf.where(up, high + step, high)

    return tf.while_loop(
        lambda *ends: tf.reduce_any(is_short(*ends)), widen, (low, high), maximum_iterations=_WIDENINGS
    )


def _within(support: Support, low: tf.Tensor, high: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """A NaN row stays NaN, and an infinite bound becomes a finite one."""
    if support.is_real_line:
        return low, high
    least, most = support.low - 1 if support.discrete else support.low or SMALLEST, min(support.high, LARGEST)
    low, high = (tf.floor(low) - 1, tf.math.ceil(high)) if support.discrete else (low, high)
    return tf.where(low < least, least, low), tf.where(high > most, most, high)
