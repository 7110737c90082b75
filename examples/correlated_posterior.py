"""Linear regression on two nearly equal features: which posteriors see that the weights are correlated?"""

import keras
import numpy as np
import tensorflow as tf

import bayesian_layers as bl

FAMILIES = ("normal", "mixture", "low-rank", "full-covariance", "real-nvp")
ROWS, NOISE = 50, 0.5


def describe(mean: np.ndarray, covariance: np.ndarray) -> dict:
    deviation = np.sqrt(np.diag(covariance))
    return {"mean": mean, "deviation": deviation, "correlation": covariance[0, 1] / deviation.prod()}


def main(steps: int = 6000, families: tuple[str, ...] = FAMILIES) -> dict[str, dict]:
    rng = np.random.default_rng(0)
    x = rng.multivariate_normal([0, 0], [[1, 0.95], [0.95, 1]], ROWS)
    y = x @ [1.0, -0.5] + NOISE * rng.normal(size=ROWS)
    covariance = np.linalg.inv(np.eye(2) + x.T @ x / NOISE**2)
    results = {"exact": describe(covariance @ x.T @ y / NOISE**2, covariance)}
    whole = tf.data.Dataset.from_tensors((x, y)).repeat(steps)

    for family in families:
        keras.utils.set_random_seed(0)
        layer = bl.DenseReparameterization(1, use_bias=False, posterior=family, num_examples=ROWS)
        model = bl.BayesianModel(keras.Sequential([keras.Input((2,)), layer]), bl.likelihoods.Gaussian(NOISE))
        rate = keras.optimizers.schedules.CosineDecay(0.02, steps)
        model.compile(keras.optimizers.Adam(rate), steps_per_execution=100)
        model.fit(whole, verbose=0)
        draws = layer.posterior.sample(100_000, seed=(0, 0)).numpy()[..., 0]
        results[family] = describe(draws.mean(0), np.cov(draws.T))

    for name, found in results.items():
        print(
            f"{name:<16}",
            *(f"{key} {np.round(value.astype(float), 2)!s:<14}" for key, value in found.items()),
        )
    return results


if __name__ == "__main__":
    main()
