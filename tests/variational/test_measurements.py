"""What the scripts on variational layers show, at a small size."""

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
    size = {"epochs": 15, "repeats": 40, "batch_sizes": (512,), "networks": ("dense",)}
    (shared,), (flipout,), (local,) = run("benchmarks/gradient_variance.py", **size).values()
    assert max(flipout, local) < shared / 2


def test_each_diversity_penalty_raises_disagreement_and_pairwise_kl(run):
    size = {"epochs": 20, "seeds": 1, "families": ("BatchEnsemble",), "weights": (1.0,), "validation": True}
    found = run("benchmarks/diversity.py", **size)
    (plain,) = found["BatchEnsemble, no penalty"]
    for kind in "weights", "functions":
        ((disagreement, divergence, accuracy, _),) = found[f"BatchEnsemble, {kind} at 1"]
        assert disagreement > 1.25 * plain[0] and divergence > 2 * plain[1]
        assert accuracy > 0.93


def test_iblm_is_ahead_of_the_default_at_the_start_and_after_one_epoch(run):
    """Its worst seed must beat the default's best. Each table is `[seeds, epochs]`."""
    accuracy, nll = run("benchmarks/iblm.py", epochs=(0, 1), seeds=2, networks=("dense",))
    lead = np.min(accuracy["dense, I-BLM"], 0) - np.max(accuracy["dense, default"], 0)
    assert lead[0] > 0.2 and lead[1] > 0.03
    assert (np.max(nll["dense, I-BLM"], 0) < 0.85 * np.min(nll["dense, default"], 0)).all()


def test_pruning_by_signal_to_noise_beats_chance(run):
    (ranked,), (at_random,) = run("benchmarks/pruning.py", epochs=30, seeds=1).values()
    assert ranked[1] > ranked[0] - 0.03 > 0.85
    assert ranked[2] > at_random[2] + 0.2


def test_a_noise_contrastive_prior_raises_the_uncertainty_in_a_gap(run, tmp_path):
    found = run("examples/noise_contrastive.py", epochs=60, seeds=1, out=tmp_path)
    (plain,), (gap,) = found["Epistemic deviation in the gap"].values()
    (on_data,) = found["Epistemic deviation on the data"]["noise-contrastive"]
    assert gap > 3 * max(plain, on_data)
