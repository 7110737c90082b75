"""Laplace, IVON and the temperature at their defaults, beside the plain network that each would replace."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import keras
import numpy as np
from _results import DOCS, markdown, run, write_result
from sklearn.datasets import load_digits

import bayesian_layers as bl

VALIDATION_ROWS, BATCH_SIZE = 300, 50
Rows = tuple[np.ndarray, np.ndarray]


class Case(NamedTuple):
    name: str
    network: Callable[[], keras.Model]
    likelihood: str
    rows: Rows
    training_rows: int
    epochs: int


def cases(data: Path) -> Iterator[Case]:
    table = np.genfromtxt(data / "uci" / "concrete.csv", delimiter=",", skip_header=1)
    x = (table[:, :-1] - table[:, :-1].mean(0)) / table[:, :-1].std(0)
    yield Case("MLP, concrete", lambda: bl.models.mlp((8,), 1), "gaussian", (x, table[:, -1]), 500, 100)
    x, y = load_digits(return_X_y=True)
    yield Case("MLP, digits", lambda: bl.models.mlp((64,), 10), "categorical", (x / 16, y), 700, 50)
    with np.load(data / "mnist_test.npz") as mnist:
        x, y = mnist["image"][:2800].reshape(-1, 28, 28, 1) / 255, mnist["label"][:2800]
    yield Case("LeNet, MNIST", lambda: bl.models.lenet((28, 28, 1), 10), "categorical", (x, y), 1500, 15)
    halved = x.reshape(-1, 14, 2, 14, 2, 1).mean((2, 4))
    yield Case(
        "WRN-10-1, MNIST at 14 by 14",
        lambda: bl.models.wide_resnet((14, 14, 1), 10, depth=10, width=1),
        "categorical",
        (halved, y),
        1500,
        10,
    )


def trained(case: Case, optimizer: keras.Optimizer, train: Rows, validation: Rows) -> keras.Model:
    """With the weights of its best epoch on the validation rows."""
    keras.utils.set_random_seed(0)
    model = bl.BayesianModel(case.network(), case.likelihood)
    model.compile(optimizer, steps_per_execution=case.training_rows // BATCH_SIZE)
    best = keras.callbacks.EarlyStopping(patience=case.epochs, restore_best_weights=True)
    model.fit(*train, BATCH_SIZE, case.epochs, verbose=0, callbacks=[best], validation_data=validation)
    return model


def measure(case: Case) -> dict[str, np.ndarray]:
    """Each method's NLL of each test row."""
    x, y = case.rows
    order = np.random.default_rng(0).permutation(len(y))
    parts = np.split(order, [case.training_rows, case.training_rows + VALIDATION_ROWS])
    train, validation, test = ((x[part].astype("float32"), y[part]) for part in parts)

    def nll(model: bl.BayesianModel) -> np.ndarray:
        return -np.asarray(model.predictive(test[0]).log_prob(test[1]), np.float64)

    plain = trained(case, keras.optimizers.Adam(), train, validation)
    ivon = bl.inference.IVON(num_examples=case.training_rows)
    found = {
        "Plain": nll(plain),
        "Laplace": nll(bl.inference.laplace(plain, *train)),
        "IVON": nll(ivon.posterior(trained(case, ivon, train, validation))),
    }
    if plain.likelihood.is_classification:
        bl.calibration.fit_temperature(plain, *validation)
    else:
        bl.calibration.fit_variance_scale(plain, *validation)
    return found | {"Temperature": nll(plain)}


def main(data: Path, out: Path = DOCS) -> None:
    lines = []
    for case in cases(data):
        nlls = measure(case)
        plain = nlls.pop("Plain")
        changes = [nll - plain for nll in nlls.values()]
        cells = [f"{one.mean():+.3f} ± {2 * one.std() / len(one) ** 0.5:.3f}" for one in changes]
        lines.append([case.name, f"{plain.mean():.3f}", *cells])
        print(*lines[-1], sep="  ", flush=True)
    write_result("no_harm", markdown(["Network", "Plain NLL", *nlls], lines), data, out=out)


if __name__ == "__main__":
    run(main, "the folder that holds mnist_test.npz and uci/concrete.csv")
