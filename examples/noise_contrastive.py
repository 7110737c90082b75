"""A Bayesian last layer is too sure between two clusters of data. A noise-contrastive prior helps."""

from collections import defaultdict
from pathlib import Path

import keras
import numpy as np
from _comparison import FIGURES, new_figure, print_table, save

import bayesian_layers as bl
from bayesian_layers.variational import NoiseContrastivePrior

PENALTIES = {
    "weight prior alone": [],
    "noise-contrastive": [NoiseContrastivePrior(input_scale=0.5, output_scale=1.0)],
}


def main(epochs: int = 60, seeds: int = 1, out: Path = FIGURES) -> dict[str, dict]:
    rng = np.random.default_rng(0)
    x = rng.choice([-1, 1], (512, 1)) * rng.uniform(1, 2, (512, 1))
    y = np.sin(2 * x) + 0.1 * rng.normal(size=x.shape)
    grid = np.linspace(-3, 3, 241)[:, None]
    regions = {"on the data": np.abs(np.abs(grid) - 1.5) < 0.5, "in the gap": np.abs(grid) < 0.75}
    results: dict[str, dict] = defaultdict(lambda: defaultdict(list))
    figure, axes = new_figure(2)

    for axis, (name, penalties) in zip(axes, PENALTIES.items(), strict=True):
        for seed in range(seeds):
            keras.utils.set_random_seed(seed)
            hidden = [keras.layers.Dense(32, activation="relu") for _ in range(2)]
            network = keras.Sequential([keras.Input((1,)), *hidden, bl.DenseLocalReparameterization(1)])
            model = bl.BayesianModel(network, "gaussian", samples=128)
            model.compile(keras.optimizers.Adam(0.01), penalties=penalties, steps_per_execution=8)
            model.fit(x, y, batch_size=64, epochs=epochs, verbose=0)
            predictive = model.predictive(grid)
            deviation, nll = (
                np.sqrt(predictive.epistemic_variance),
                -predictive.log_prob(np.sin(2 * grid) + 0.1 * np.random.normal(size=grid.shape)),
            )
            for region, inside in regions.items():
                results[f"Epistemic deviation {region}"][name].append(deviation[inside].mean())
                results[f"NLL of new data {region}"][name].append(nll.numpy()[inside[:, 0]].mean())
        axis.fill_between(grid[:, 0], *(np.ravel(end) for end in predictive.interval(0.9)), alpha=0.3)
        axis.plot(grid, predictive.mean, grid, np.sin(2 * grid), "k:", x, y, "k,")
        axis.set(title=name, ylim=(-3, 3))

    for title, table in results.items():
        print_table(title, table)
    save(figure, out / "noise_contrastive.png")
    return results


if __name__ == "__main__":
    main()
