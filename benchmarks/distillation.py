"""How much of a posterior one pass keeps.

The folder holds `mnist_train.npz`, `mnist_test.npz`, `notmnist_test.npz` and `uci/kin8nm.csv`.
"""

from pathlib import Path
from typing import Any, NamedTuple

import keras
import numpy as np
from _results import DOCS, markdown, run, write_result
from scipy import stats
from sklearn.metrics import roc_auc_score

import bayesian_layers as bl

MEMBERS, WIDTHS = 5, (128, 128)
COLUMNS = {
    "Data, teacher": "{title}",
    "NLL: plain, teacher, student": "{plain_nll:.3f}, {teacher_nll:.3f}, {student_nll:.3f}",
    "Gain kept": "{gain_kept:.0%}",
    "Rank correlation": "{rank_correlation:.2f}",
    "AUROC: teacher, student": "{teacher_auroc:.3f}, {student_auroc:.3f}",
}


class Task(NamedTuple):
    """Each split is `(x, y)`. `foreign` are inputs unlike the training rows."""

    train: Any
    validation: Any
    test: Any
    foreign: np.ndarray
    likelihood: str
    units: int
    epochs: int
    key: str


def mnist(folder: Path) -> Task:
    def read(name: str) -> tuple[np.ndarray, np.ndarray]:
        with np.load(folder / f"{name}.npz") as file:
            return file["image"].reshape(-1, 784) / np.float32(255), file["label"]

    (x, y), foreign = read("mnist_train"), read("notmnist_test")[0]
    splits = (x[:55_000], y[:55_000]), (x[55_000:], y[55_000:]), read("mnist_test")
    return Task(*splits, foreign, "categorical", 10, 8, "mutual_information")


def kin8nm(folder: Path) -> Task:
    """Foreign rows are test rows at twice their distance from the mean."""
    table = np.random.default_rng(0).permutation(
        np.loadtxt(folder / "uci/kin8nm.csv", "float32", delimiter=",", skiprows=1)
    )
    table = (table - table[:6000].mean(0)) / table[:6000].std(0)
    train, validation, test = ((part[:, :-1], part[:, -1:]) for part in np.split(table, [6000, 6700]))
    return Task(train, validation, test, 2 * test[0], "heteroscedastic", 2, 60, "epistemic_variance")


def body(task: Task) -> keras.Sequential:
    layers = [keras.layers.Dense(width, "relu") for width in WIDTHS]
    return keras.Sequential([keras.Input(task.train[0].shape[1:]), *layers])


def plain(task: Task) -> Any:
    """Trained to the epoch with the best validation loss."""
    network = body(task)
    network.add(keras.layers.Dense(task.units))
    model = bl.BayesianModel(network, task.likelihood)
    model.compile(keras.optimizers.Adam(0.002), steps_per_execution=47)
    best = keras.callbacks.EarlyStopping(patience=task.epochs, restore_best_weights=True)
    model.fit(*task.train, 128, task.epochs, verbose=0, callbacks=[best], validation_data=task.validation)
    return model


def with_dropout(task: Task) -> Any:
    network = bl.models.mlp(task.train[0].shape[1:], task.units, hidden_units=WIDTHS, method="mc-dropout")
    model = bl.BayesianModel(network, task.likelihood)
    model.compile(keras.optimizers.Adam(0.002), steps_per_execution=47)
    model.fit(*task.train, 128, 100, verbose=0)
    return model


def nll(model: Any, rows: Any) -> float:
    return -float(np.mean(model.predictive(rows[0]).log_prob(rows[1])))


def compare(task: Task, members: list[Any], teacher: Any, student: Any, rows: Any) -> dict[str, float]:
    """The plain NLL is the mean over the ensemble's members."""
    found = {"plain_nll": float(np.mean([nll(member, rows) for member in members]))}
    epistemic = {}
    for name, model in ("teacher", teacher), ("student", student):
        epistemic[name], foreign = (
            model.predict(x, verbose=0)[task.key].ravel() for x in (rows[0], task.foreign)
        )
        is_foreign = np.repeat([False, True], [len(rows[0]), len(foreign)])
        found[f"{name}_nll"] = nll(model, rows)
        found[f"{name}_auroc"] = roc_auc_score(is_foreign, np.concatenate([epistemic[name], foreign]))
    gain = found["plain_nll"] - found["teacher_nll"]
    found["gain_kept"] = (found["plain_nll"] - found["student_nll"]) / gain
    found["rank_correlation"] = stats.spearmanr(*epistemic.values())[0]
    return found


def main(data: Path, out: Path = DOCS) -> None:
    rows = []
    for read in mnist, kin8nm:
        keras.utils.set_random_seed(0)
        task = read(data)
        members = [plain(task) for _ in range(MEMBERS)]
        teachers = {"ensemble": bl.BayesianModel([member.network for member in members], task.likelihood)}
        if read is kin8nm:
            teachers["mc-dropout"] = with_dropout(task)
        for name, teacher in teachers.items():
            student = bl.inference.distill(teacher, body(task), task.train[0])
            found = compare(task, members, teacher, student, task.test)
            rows.append([cell.format(title=f"{read.__name__}, {name}", **found) for cell in COLUMNS.values()])
    write_result("distillation", markdown(COLUMNS, rows), data, out=out)


if __name__ == "__main__":
    run(main, "the folder of data")
