"""One network forecasts 48 hours of all 414 hourly series of M4 (Makridakis et al., 2020), as quantiles."""

from pathlib import Path

import keras
import numpy as np
import tensorflow as tf
from _comparison import new_figure, save
from _results import DOCS, formatted, run, write_result
from numpy.lib.stride_tricks import sliding_window_view
from scipy import stats

import bayesian_layers as bl

CONTEXT, HORIZON, BATCH = 192, 48, 128
LEVELS = np.arange(1, 10) / 10


def describe(past: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The network's inputs, and its outputs' origin and unit: the last day, and a day's usual change."""
    days = past.reshape(len(past), -1, 24)
    last = days[:, -1]
    unit = np.abs(np.diff(days, axis=1)).mean((1, 2))[:, None] + 1e-4 * past.mean(1, keepdims=True)
    earlier = (days[:, :-1] - last[:, None]).reshape(len(past), -1) / unit / 2
    coarse = earlier[:, :-24].reshape(len(past), -1, 3).mean(2)
    shape = (last - last.mean(1, keepdims=True)) / (last.std(1, keepdims=True) + unit)
    return np.c_[coarse, earlier[:, -24:], shape].astype("float32"), np.tile(last, HORIZON // 24), unit


def train(history: np.ndarray, steps: int) -> bl.BayesianModel:
    keras.utils.set_random_seed(0)
    windows = sliding_window_view(history, CONTEXT + HORIZON, 1)
    whole = np.argwhere(np.isfinite(windows[:, :, 0]))
    series, starts = whole[np.random.choice(len(whole), steps * BATCH)].T
    past, future = np.split(windows[series, starts], [CONTEXT], 1)
    x, origin, unit = describe(past)

    likelihood = bl.likelihoods.Quantiles(LEVELS)
    hidden = [layer for _ in range(2) for layer in (keras.layers.Dense(256, "relu"), bl.MCDropout(0.1))]
    head = keras.layers.Dense(likelihood.units(HORIZON), kernel_initializer="zeros")
    model = bl.BayesianModel(
        keras.Sequential([keras.Input(x.shape[1:]), *hidden, head]), likelihood, samples=8
    )
    rate = keras.optimizers.schedules.CosineDecay(0.002, steps)
    model.compile(keras.optimizers.Adam(rate), jit_compile=True, steps_per_execution=50)
    model.fit(x, (future - origin) / unit, batch_size=BATCH, verbose=0)
    return model


def forecast(model: bl.BayesianModel, history: np.ndarray) -> np.ndarray:
    """`[levels, series, hours]`."""
    x, origin, unit = describe(history[:, -CONTEXT:])
    predictive = model.predictive(x)
    return origin + unit * tf.stack([predictive.quantile(level) for level in LEVELS]).numpy()


def seasonal_naive(history: np.ndarray) -> np.ndarray:
    """The last day repeated, with the Normal spread of a random walk from day to day. As `forecast`."""
    change = np.sqrt(np.nanmean((history[:, 24:] - history[:, :-24]) ** 2, 1, keepdims=True))
    spread = change * np.sqrt(1 + np.arange(HORIZON) // 24)
    return np.tile(history[:, -24:], HORIZON // 24) + stats.norm.ppf(LEVELS)[:, None, None] * spread


def score(quantiles: np.ndarray, future: np.ndarray) -> dict[str, float]:
    errors, levels = future - quantiles, LEVELS[:, None, None]
    pinball = np.maximum(levels * errors, (levels - 1) * errors).mean(0)
    return {
        "Weighted quantile loss": 2 * pinball.sum() / np.abs(future).sum(),
        "80% coverage": np.mean((quantiles[0] <= future) & (future <= quantiles[-1])),
    }


def main(data: Path, out: Path = DOCS, steps: int = 3000) -> dict[str, dict[str, float]]:
    with np.load(data) as file:
        history, future = file["history"], file["future"]
    quantiles = forecast(train(history, steps), history)
    results = {
        "Seasonal naive, with a spread": score(seasonal_naive(history), future),
        "The network's quantiles": score(quantiles, future),
    }
    formats = {"Weighted quantile loss": ".4f", "80% coverage": ".1%"}
    write_result("forecast", formatted("Forecast", results, formats), data, out=out)
    figure, axes = new_figure(3)
    for axis, series in zip(axes, (0, 150, 300), strict=True):
        axis.plot(range(-72, HORIZON), np.r_[history[series, -72:], future[series]], "k", linewidth=0.8)
        axis.fill_between(range(HORIZON), quantiles[0, series], quantiles[-1, series], alpha=0.5)
        axis.set(title=f"H{series + 1}, with the 80% interval", xlabel="Hours ahead")
    save(figure, out / "images/forecast.png")
    return results


if __name__ == "__main__":
    run(main, "an .npz with `history`, [414, hours] and NaN before a series starts, and `future`, [414, 48]")
