"""Each example, at a small size, ends in a figure and beats its baseline."""

import importlib
from pathlib import Path

import numpy as np
import pytest
from PIL import Image


@pytest.fixture
def example(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).absolute().parents[2] / "examples")
    return importlib.import_module


def lost(score):
    return 1 - np.mean(score)


# The size; a result as a loss; and for each method, its baseline and the share of that loss it may have.
EXAMPLES = {
    "defer": (
        {"epochs": 15},
        np.mean,
        {
            "defer the least confident": ("defer at random (expected)", 0.6),
            "least expected cost": ("the likeliest class", 0.9),
        },
    ),
    "open_set": ({"epochs": 8}, lost, {"SNGP, mutual information": ("plain network, confidence", 0.8)}),
    "active_learning": (
        {"seeds": 2, "labels": 100, "methods": ("batch-bald",)},
        lost,
        {"batch-bald": ("random", 0.9)},
    ),
    "optimization": (
        {"evaluations": 24, "problems": ("Branin",)},
        np.mean,
        {"Branin: GP, ei": ("Branin: random search", 0.2)},
    ),
    "emulation": ({"tests": 30}, np.mean, {"GP": ("cubic response surface", 0.6)}),
    "bandit": (
        {"policies": ("Thompson sampling", "greedy")},
        np.mean,
        {"Thompson sampling": ("greedy", 0.95)},
    ),
    "lifelong": (
        {},
        lost,
        {
            "a BatchEnsemble member each": ("fine-tuning", 0.75),
            "variational continual learning": ("fine-tuning", 0.75),
        },
    ),
}


@pytest.mark.parametrize("name", EXAMPLES)
def test_example(example, tmp_path, name):
    size, loss, rivals = EXAMPLES[name]
    results = example(name).main(out=tmp_path, **{"seeds": 1} | size)
    for method, (baseline, share) in rivals.items():
        assert loss(results[method]) < share * loss(results[baseline]), method
    with Image.open(tmp_path / f"{name}.png") as figure:
        assert len(figure.getcolors(2**20)) > 50


def test_the_test_functions_have_their_published_minima(example):
    problems = example("optimization").PROBLEMS
    points = {
        "Branin": [np.pi, 2.275],
        "Hartmann-6": [0.20169, 0.150011, 0.476874, 0.275332, 0.311652, 0.6573],
    }
    for name, (function, _, minimum) in problems.items():
        assert function(np.array(points[name])) == pytest.approx(minimum, abs=1e-5)
