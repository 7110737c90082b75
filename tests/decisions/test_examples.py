"""Each example runs at a small size, ends in a figure, and gives figures that make sense at that size."""

import importlib
from pathlib import Path

import numpy as np
import pytest
from PIL import Image


@pytest.fixture
def example(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).absolute().parents[2] / "examples")
    return importlib.import_module


@pytest.mark.parametrize(
    ("name", "size", "result", "low", "high"),
    [
        ("defer", {"epochs": 15}, "least expected cost", 0, 1),
        ("open_set", {"epochs": 4}, "SNGP, mutual information", 0.1, 1),
        ("active_learning", {"labels": 40}, "batch-bald", 0.6, 1),
        ("optimization", {"evaluations": 15}, "Branin: GP, ei", 0, 5),
        ("emulation", {"tests": 30}, "GP", 0, 8),
        ("bandit", {"rounds": 6}, "Thompson sampling", 0, 120),
        ("lifelong", {"tasks": 2, "epochs": 5}, "a BatchEnsemble member each", 0.7, 1),
    ],
)
def test_example(example, tmp_path, name, size, result, low, high):
    assert low <= example(name).main(seeds=1, out=tmp_path, **size)[result][0] <= high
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
