"""Made the files in `1/`: `python -m tests.formats.make FOLDER`. Run it again only into a new folder."""

import contextlib
import functools
import sys
import tempfile
from pathlib import Path
from unittest import mock

import keras
import numpy as np
import tensorflow as tf

import bayesian_layers as bl
from bayesian_layers.experiments.cli import main
from bayesian_layers.experiments.config import Settings
from bayesian_layers.experiments.data import load_problem
from bayesian_layers.experiments.devices.cases import builder_cases
from bayesian_layers.experiments.running.jobs import make_jobs
from bayesian_layers.experiments.running.steps import train_and_save
from bayesian_layers.experiments.training.checkpoint import Checkpoint
from bayesian_layers.recipes.methods import RECIPES
from tests.formats.test_formats import run_flags
from tests.gp import test_promises as gp
from tests.layers import test_layer_contract as core


def write_table(path):
    random = np.random.default_rng(0)
    size, town = random.normal(size=40).round(2), random.choice(["Oslo", "Lima"], 40)
    price = (50 + 10 * size + 5 * (town == "Oslo") + random.normal(size=40)).round(1)
    path.write_text(
        "size,town,price\n" + "".join(f"{a},{b},{c}\n" for a, b, c in zip(size, town, price, strict=True))
    )


def every_method(folder):
    """By the command's recipes, on the smallest networks. Those that take either task get a regression."""
    x = np.random.default_rng(0).normal(size=(30, 2)).astype("float32")
    np.savez(folder / "regression.npz", x=x, y=x[:, 0] ** 3)
    np.savez(folder / "classification.npz", x=x, label=(x[:, 0] > 0) * 1 + (x[:, 1] > 0))
    for module, name, options in [
        (bl, "RandomFeatureGaussianProcess", {"num_features": 8}),
        (bl.gp, "ExactGP", {"num_features": 8}),
        (bl.gp, "SparseGP", {"num_features": 8, "num_inducing": 4}),
        (bl.gp, "deep_network", {"num_features": 8}),
        (bl.models, "mlp", {"hidden_units": (4,)}),
    ]:
        mock.patch.object(module, name, functools.partial(getattr(module, name), **options)).start()
    for method in RECIPES.names():
        data = folder / f"{RECIPES.get(method).tasks[-1]}.npz"
        small = {"epochs": 4, "batch_size": 4, "samples": 4, "ensemble_size": 2}
        settings = Settings(data=[str(data)], method=[method], out=str(folder / "scratch"), **small)
        (job,) = make_jobs(settings, load_problem(data), tf.distribute.get_strategy())
        job.folder.mkdir(parents=True)
        train_and_save(job)
        yield method, keras.models.load_model(job.folder / "model.keras"), x[:3]
    mock.patch.stopall()


def every_layer():
    model, x = (
        bl.BayesianModel(core.functional(), bl.likelihoods.Gaussian(1.0), samples=6),
        core.all_inputs(3),
    )
    model.fit_posterior(x)
    yield "layers", model, x
    yield "gp-layers", *gp.variational_model()

    priors = ["cauchy", "scale-mixture", "horseshoe", "empirical-bayes", "tied", "previous"]
    families = ["cauchy", "mixture", "real-nvp", "normal", "low-rank", "full-covariance"]
    layers = [
        bl.DenseReparameterization(3, posterior=f, prior=p) for f, p in zip(families, priors, strict=True)
    ]
    model = bl.BayesianModel(keras.Sequential([keras.Input((3,)), *layers]), "categorical", samples=4)
    x, y = np.random.normal(size=(30, 3)).astype("float32"), np.arange(30) % 3
    model.compile("adam", metrics=[bl.metrics.ExpectedCalibrationError()])
    model.fit(x, y, verbose=0)
    bl.calibration.fit_temperature(model, x, y)
    bl.calibration.fit_conformal(model, x, y)
    model.attach(bl.decisions.Deferral.fit(model.predictive(x), budget=0.5))
    model.attach(bl.decisions.OpenSet.fit(model.predictive(x), false_alarm_rate=0.2))
    model.attach(bl.decisions.LeastCost(1 - np.eye(3)))
    yield "families-and-stages", model, x[:3]

    model = bl.BayesianModel(keras.Sequential([keras.Input((3,)), bl.DenseRank1(2)]), "heteroscedastic")
    bl.calibration.fit_variance_scale(model, x, x[:, 0])
    bl.calibration.fit_conformal(model, x, x[:, 0])
    yield "regression-stages", model, x[:3]

    case = builder_cases()["bert:mc-dropout"]
    yield (
        "bert",
        bl.BayesianModel(case.network(), "categorical", samples=4),
        np.array([[2, 4, 3, 0]], "int32"),
    )


def run_folder(folder):
    """One method finished, and one killed after its first epoch."""
    write_table(folder / "homes.csv")
    main([*run_flags(folder), "--method", "deterministic"])
    save = Checkpoint.on_epoch_end

    def save_and_stop(*arguments):
        save(*arguments)
        raise KeyboardInterrupt

    with mock.patch.object(Checkpoint, "on_epoch_end", save_and_stop):
        main([*run_flags(folder), "--method", "mc-dropout"])


if __name__ == "__main__":
    keras.utils.set_random_seed(0)
    out = Path(sys.argv[1]).absolute()
    out.mkdir()
    with tempfile.TemporaryDirectory() as scratch:
        for name, model, x in [*every_method(Path(scratch)), *every_layer()]:
            model.save(out / f"{name}.keras")
            np.savez(out / f"{name}.npz", *keras.tree.flatten(x), **model.predict(x, verbose=0))
    with contextlib.chdir(out):  # So that no path of this machine is stored.
        run_folder(Path())
    (out / "run/.lock").unlink()
