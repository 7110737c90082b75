"""An autoencoder of Fashion-MNIST scores MNIST's digits, which it has never seen.

Digits are mostly black, and so are easier to predict than the clothes themselves (Nalisnick et al., 2019a).
As in Ren et al. (2019), the background model is chosen on a third set, notMNIST's letters.
"""

import gzip
from collections.abc import Callable
from pathlib import Path

import keras
import numpy as np
from _results import DOCS, formatted, run, write_result

import bayesian_layers as bl

FASHION = Path("/usr/share/datasets/fashion-mnist")  # From Debian's dataset-fashion-mnist.
PIXELS, LEVELS = 784, 16
MUTATION_RATE, DECAYS = 0.3, (0.0, 1.0, 10.0)  # Of the background model.


def grey_levels(images: np.ndarray) -> np.ndarray:
    """`[rows, 784]`. Black is a level of its own."""
    return np.ceil(images.reshape(-1, PIXELS) * ((LEVELS - 1) / 255)).astype("float32")


def clothes(part: str, rows: int) -> np.ndarray:
    with gzip.open(FASHION / f"{part}-images-idx3-ubyte.gz") as file:
        return grey_levels(np.frombuffer(file.read(16 + rows * PIXELS), np.uint8, offset=16))


def others(path: Path, rows: int) -> np.ndarray:
    with np.load(path) as file:
        return grey_levels(np.random.default_rng(0).permutation(file["image"])[:rows])


def train(x: np.ndarray, epochs: int, decay: float = 0.0) -> bl.BayesianModel:
    """The decoder gives each pixel four features, and from them a logit for each grey level."""
    encoder = [keras.layers.Rescaling(1 / LEVELS), keras.layers.Dense(128, "relu")]
    decoder = [
        keras.layers.Dense(128, "relu"),
        keras.layers.Dense(4 * PIXELS),
        keras.layers.Reshape((PIXELS, 4)),
        keras.layers.Dense(LEVELS),
    ]
    network = keras.Sequential([keras.Input((PIXELS,)), *encoder, bl.LatentGaussian(16), *decoder])
    model = bl.BayesianModel(network, "categorical", samples=8)
    rate = keras.optimizers.schedules.CosineDecay(0.003, epochs * len(x) / 100)
    model.compile(keras.optimizers.AdamW(rate, weight_decay=decay))
    model.fit(x, x, batch_size=100, epochs=epochs, verbose=0)
    return model


def auroc(score: Callable[[np.ndarray], np.ndarray], inside: np.ndarray, outside: np.ndarray) -> float:
    return bl.metrics.ood_detection(score(inside), score(outside))["auroc"]


def main(
    data: Path, out: Path = DOCS, rows: int = 20_000, epochs: int = 4, tests: int = 2000
) -> dict[str, dict[str, float]]:
    keras.utils.set_random_seed(0)
    (x, validation), random = np.split(clothes("train", rows + tests // 4), [rows]), np.random.default_rng(0)
    model = train(x, epochs)

    mutated = np.where(random.random(x.shape) < MUTATION_RATE, random.integers(LEVELS, size=x.shape), x)
    ratios = {decay: bl.evaluation.LikelihoodRatio(model, train(mutated, epochs, decay)) for decay in DECAYS}
    letters = others(data / "notmnist_test.npz", len(validation))
    chosen = max(DECAYS, key=lambda decay: auroc(ratios[decay], validation, letters))

    typicality = bl.evaluation.Typicality(model, x[:tests])
    scores = {
        "Negative log density": bl.evaluation.NegativeLogDensity(model),
        "Likelihood ratio, no weight decay": ratios[0.0],
        f"Likelihood ratio, the chosen decay of {chosen:g}": ratios[chosen],
        "Typicality": typicality,
        "Typicality, groups of 10": lambda x: typicality(x, group_size=10),
    }
    inside, digits = clothes("t10k", tests), others(data / "mnist_test.npz", tests)
    results = {name: {"AUROC": auroc(score, inside, digits)} for name, score in scores.items()}
    write_result("foreign_images", formatted("Score, on MNIST", results, {"AUROC": ".2f"}), data, out=out)
    return results


if __name__ == "__main__":
    run(main, "a folder with mnist_test.npz and notmnist_test.npz, each with an array `image`")
