"""How far each method's predictive is from HMC's, on a curve with a gap in its data."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from _comparison import FIGURES, save
from matplotlib.figure import Figure
from scipy import stats

import bayesian_layers as bl
from bayesian_layers import inference, models

ROWS, NOISE, WIDTH, SAMPLES = 40, 0.2, 16, 200
PRIOR_SCALE = 1.0  # Every method that has a prior on the weights has this one.
GRID = np.linspace(-3, 3, 61, dtype="float32")[:, None]
REGIONS = {"data": (abs(GRID[:, 0]) >= 1) & (abs(GRID[:, 0]) <= 2), "gap": abs(GRID[:, 0]) < 1}
LEVELS = (np.arange(50) + 0.5) / 50


def curve(generator: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    x = generator.uniform(1, 2, (ROWS, 1)) * np.resize([-1, 1], (ROWS, 1))
    return np.float32(x), np.float32(np.sin(2 * x) + NOISE * generator.normal(size=x.shape))


@dataclasses.dataclass
class Methods:
    """One hidden tanh layer and a known noise throughout, so that only the inference differs."""

    size: float
    seed: int

    def __post_init__(self) -> None:
        generator = np.random.default_rng(self.seed)
        self.data, self.validation = curve(generator), curve(generator)
        self.steps = 50 * math.ceil(30 * self.size)

    def model(self, method: str = "deterministic", decay: float = 0.0, **options: Any) -> bl.BayesianModel:
        layers = models.layer_factory(method, **options)
        l2 = keras.regularizers.L2(decay / (2 * ROWS * PRIOR_SCALE**2))
        prior = {"kernel_regularizer": l2, "bias_regularizer": l2} if decay else {}
        stack = [layers.dense(WIDTH, activation="tanh", **prior), layers.dropout(), layers.head(1, **prior)]
        network = keras.Sequential([keras.Input((1,)), *stack])
        return bl.BayesianModel(network, bl.likelihoods.Gaussian(NOISE), samples=SAMPLES)

    def fit(
        self, model: bl.BayesianModel, optimizer: Any = None, callback: Any = None, longer: int = 1
    ) -> Any:
        schedule = keras.optimizers.schedules.CosineDecay(0.03, self.steps)
        model.compile(optimizer or keras.optimizers.Adam(schedule), steps_per_execution=50, jit_compile=False)
        bl.set_num_examples(model, ROWS)
        batches = tf.data.Dataset.from_tensors(self.data).repeat()
        model.fit(batches, steps_per_epoch=longer * self.steps, callbacks=callback and [callback], verbose=0)
        return callback.posterior() if callback else model

    def hmc(self, seed: int) -> bl.BayesianModel:
        iterations = max(round(100 * self.size), 4)
        options = {"warmup": iterations, "draws": iterations, "leapfrog_steps": math.ceil(60 * self.size)}
        return inference.hmc(
            self.model(), *self.data, prior_scale=PRIOR_SCALE, monitor=GRID, seed=seed, **options
        )

    def chain(self, kind: type[inference.SGLD], rate: float, **options: Any) -> bl.BayesianModel:
        optimizer = kind(rate, num_examples=ROWS, prior_scale=PRIOR_SCALE, seed=self.seed, **options)
        collector = inference.SampleCollector(burn_in=self.steps, thin=50, max_samples=SAMPLES)
        return self.fit(self.model(), optimizer, collector, longer=6)

    def variational(self, layer: type[keras.Layer], **options: Any) -> bl.BayesianModel:
        prior = bl.priors.Normal(0, PRIOR_SCALE)
        options |= {"prior": prior, "bias_prior": prior, "bias_posterior": "normal"}
        network = keras.Sequential([keras.Input((1,)), layer(WIDTH, "tanh", **options), layer(1, **options)])
        return self.fit(bl.BayesianModel(network, bl.likelihoods.Gaussian(NOISE), samples=SAMPLES))

    def mode(self, decay: float = 1.0) -> bl.BayesianModel:
        return self.fit(self.model(decay=decay))

    def all(self) -> dict[str, Callable[[], bl.BayesianModel]]:
        data, posteriors, random = self.data, bl.posteriors, bl.DenseReparameterization

        def laplace(**options: str) -> bl.BayesianModel:
            return inference.laplace(self.mode(), *data, prior_precision=PRIOR_SCALE**-2, **options)

        def ensemble() -> bl.BayesianModel:
            networks = [self.model(decay=1).network for _ in range(4)]
            return self.fit(bl.BayesianModel(networks, bl.likelihoods.Gaussian(NOISE)))

        return {
            "hmc, other chains": lambda: self.hmc(self.seed + 1),
            "sgld": lambda: self.chain(inference.SGLD, 0.005),
            "csghmc": lambda: self.chain(inference.CyclicalSGHMC, 0.005, cycle_steps=self.steps),
            "svgd": lambda: inference.svgd(self.model(), *data, steps=self.steps, prior_scale=PRIOR_SCALE),
            "laplace, last layer": laplace,
            "laplace, kronecker": lambda: laplace(layers="all"),
            "laplace, diagonal": lambda: laplace(layers="all", structure="diagonal"),
            "swag": lambda: self.fit(
                self.mode(), keras.optimizers.Adam(0.03), inference.SWAG(thin=25), longer=2
            ),
            "deterministic": self.mode,
            "ensemble": ensemble,
            "hyper-ensemble": lambda: inference.hyper_ensemble(
                self.mode, {"decay": (0.01, 3)}, *self.validation, trials=5, restarts=0, seed=self.seed
            ),
            "mc-dropout": lambda: self.fit(self.model("mc-dropout", decay=1)),
            "batch-ensemble": lambda: self.fit(self.model("batch-ensemble", decay=1)),
            "rank1": lambda: self.fit(self.model("rank1", decay=1)),
            "mfvi": lambda: self.variational(bl.DenseLocalReparameterization),
            "vi, mixture": lambda: self.variational(random, posterior=posteriors.Mixture()),
            "vi, low rank": lambda: self.variational(random, posterior=posteriors.LowRank()),
            "vi, full covariance": lambda: self.variational(random, posterior=posteriors.FullCovariance()),
            "vi, flow": lambda: self.variational(random, posterior=posteriors.RealNVP()),
        }


def quantiles(predictive: bl.Predictive) -> np.ndarray:
    """`[grid, levels]`, of y."""
    y = np.linspace(-12, 12, 1201)
    cdfs = [stats.norm.cdf(y[:, None], row[:, 0], NOISE).mean(1) for row in np.asarray(predictive.draws)]
    return np.array([np.interp(LEVELS, cdf, y) for cdf in cdfs])


def main(
    size: float = 1.0, methods: Sequence[str] | None = None, seed: int = 0, out: Path = FIGURES
) -> dict[str, dict[str, float]]:
    """`size` scales the length of every run. Returns each method's row of the table."""
    problem = Methods(size, seed)
    makers = problem.all()
    makers = {"hmc": lambda: problem.hmc(seed)} | {name: makers[name] for name in methods or makers}
    figure = Figure(figsize=(16, 2.6 * math.ceil(len(makers) / 4)), layout="constrained")
    table = {}
    print("Wasserstein-1 distance from HMC's predictive, and the ratio of epistemic standard deviations")
    for place, (name, make) in enumerate(makers.items(), 1):
        keras.utils.set_random_seed(seed)
        model = make()
        predictive = model.predictive(GRID)
        found, spread = quantiles(predictive), np.sqrt(predictive.epistemic_variance)[:, 0]
        if name == "hmc":
            reference, reference_spread = found, spread
            print("HMC:", {key: round(value, 3) for key, value in model.network.diagnostics.items()})
        table[name] = {f"distance, {r}": abs(found - reference)[rows].mean() for r, rows in REGIONS.items()}
        table[name]["spread, gap"] = spread[REGIONS["gap"]].mean() / reference_spread[REGIONS["gap"]].mean()
        print(f"  {name:<22}", *(f"{key} {value:.3f}  " for key, value in table[name].items()), flush=True)

        axis = figure.add_subplot(math.ceil(len(makers) / 4), 4, place, title=name, ylim=(-4, 4))
        axis.fill_between(GRID[:, 0], found[:, 2], found[:, -3], alpha=0.3, label="90% interval")
        axis.plot(GRID, predictive.mean, label="mean")
        axis.plot(GRID, reference[:, [2, -3]], "k--", linewidth=0.8, label=["HMC's interval", None])
        axis.plot(*problem.data, "k.", markersize=3)
    figure.axes[0].legend()
    save(figure, out / "gap.png")
    return table


if __name__ == "__main__":
    main()
