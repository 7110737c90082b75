"""`--likelihood` reaches the model, and a choice that cannot work is refused before any training."""

import json

import keras
import numpy as np
import pytest
from scipy import stats

import bayesian_layers as bl
from bayesian_layers._registry import LIKELIHOODS
from bayesian_layers.experiments.cli import main
from bayesian_layers.experiments.cli.flags import NUMERIC_LIKELIHOODS
from bayesian_layers.training.methods import METHODS


@pytest.fixture
def counts(tmp_path):
    random = np.random.default_rng(0)
    x = random.uniform(-1, 1, 600)
    rows = np.c_[x, random.poisson(30 * np.exp(2 * x))]
    np.savetxt(tmp_path / "counts.csv", rows, "%g", ",", header="x,y", comments="")
    return ["run", "--data", str(tmp_path / "counts.csv"), "--out", str(tmp_path / "run")]


def test_the_flag_offers_every_likelihood_for_numbers():
    assert set(NUMERIC_LIKELIHOODS) == {
        name for name in LIKELIHOODS.names() if not bl.likelihoods.get(name).is_classification
    }


def test_a_poisson_run_comes_close_to_the_true_law(counts, tmp_path):
    flags = ["--likelihood", "poisson", "--method", "deterministic", "--epochs", "8", "--batch-size", "16"]
    assert main([*counts, *flags]) == 0
    model = keras.models.load_model(tmp_path / "run/deterministic/model.keras")
    assert isinstance(model.likelihood, bl.likelihoods.Poisson)
    entropy = stats.poisson(30 * np.exp(2 * np.linspace(-1, 1, 50))).entropy().mean()
    results = json.loads((tmp_path / "run/results.json").read_text())
    assert results["methods"]["deterministic"]["test"]["nll"] == pytest.approx(entropy, abs=0.2)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--likelihood poisson --method deterministic,gp", "gp cannot take the poisson likelihood"),
        ("--likelihood gamma", "needs targets that are above 0; got 0"),
        ("--likelihood poisson --task classification", "is for numbers; the task is classification"),
    ],
)
def test_a_likelihood_that_cannot_work_is_refused_at_once(flags, message, counts, tmp_path, capsys):
    with (tmp_path / "counts.csv").open("a") as file:
        file.write("-1,0\n")
    assert main([*counts, *flags.split()]) == 1
    assert message in capsys.readouterr().err
    assert not (tmp_path / "run").exists()


def test_heteroscedastic_classes_learn_how_noisy_each_label_is(make_job, tmp_path):
    x, chance = np.linspace(-1, 1, 600), np.random.default_rng(0).random(600)
    rows = np.c_[x, chance < np.where(x < 0, 0.02, 0.7)]
    np.savetxt(table := str(tmp_path / "noisy.csv"), rows, "%g", ",", header="x,y", comments="")
    job = make_job("deterministic", data=[table], heteroscedastic=True, epochs=6)
    model = METHODS.get(job.method).train(job)
    assert isinstance(model.likelihood, bl.likelihoods.HeteroscedasticCategorical)
    np.testing.assert_allclose(model.predictive([[-0.6], [0.6]]).mean[:, 1], [0.02, 0.7], atol=0.1)
