"""The claims of docs/variational.md, from its own scripts at a small size."""

import runpy
from pathlib import Path

import numpy as np
import pytest

ROOT = Path(__file__).absolute().parents[2]


@pytest.fixture
def run(monkeypatch):
    def main(script, **size):
        monkeypatch.syspath_prepend((ROOT / script).parent)
        return runpy.run_path(str(ROOT / script))["main"](**size)

    return main


def test_full_covariance_and_a_flow_recover_the_correlation(run):
    found = run("examples/correlated_posterior.py", steps=2000, families=("full-covariance", "real-nvp"))
    exact = found.pop("exact")
    assert exact["correlation"] < -0.9
    for family in found.values():
        assert family["correlation"] == pytest.approx(exact["correlation"], abs=0.05)
        np.testing.assert_allclose(family["deviation"], exact["deviation"], rtol=0.25)
        np.testing.assert_allclose(family["mean"], exact["mean"], atol=0.06)


def test_flipout_and_local_reparameterization_lower_the_gradients_variance(run):
    size = {"epochs": 30, "repeats": 40, "batch_sizes": (512,), "networks": ("dense",)}
    (shared,), (flipout,), (local,) = run("benchmarks/gradient_variance.py", **size).values()
    assert max(flipout, local) < shared / 2


def test_each_diversity_penalty_raises_disagreement_and_pairwise_kl(run):
    found = run("benchmarks/diversity.py", epochs=20, seeds=1, families=("BatchEnsemble",), validation=True)
    (plain,) = found["BatchEnsemble, no penalty"]
    for kind in "weights", "functions":
        (default,), (heavy,) = (found[f"BatchEnsemble, {kind} at {weight}"] for weight in (0.1, 1))
        assert heavy[0] > 1.25 * plain[0] and heavy[1] > 2 * plain[1]
        assert plain[1] < default[1] < heavy[1]
        assert min(default[2], heavy[2]) > 0.93


def test_iblm_beats_chance_before_any_training(run):
    accuracy, _ = run("benchmarks/iblm.py", epochs=(0,), seeds=1, networks=("convolutional",))
    assert np.mean(accuracy["convolutional, default"]) < 0.2
    assert np.mean(accuracy["convolutional, I-BLM"]) > 0.3


def test_pruning_by_signal_to_noise_beats_chance(run):
    (ranked,), (at_random,) = run("benchmarks/pruning.py", epochs=30, seeds=1).values()
    assert ranked[1] > ranked[0] - 0.03 > 0.85
    assert ranked[2] > at_random[2] + 0.2


def test_a_noise_contrastive_prior_raises_the_uncertainty_in_a_gap(run, tmp_path):
    found = run("examples/noise_contrastive.py", epochs=60, seeds=1, out=tmp_path)
    (plain,), (gap,) = found["Epistemic deviation in the gap"].values()
    (on_data,) = found["Epistemic deviation on the data"]["noise-contrastive"]
    assert gap > 3 * max(plain, on_data)
