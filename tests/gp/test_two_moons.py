import importlib
from pathlib import Path


def test_distance_aware_models_tell_far_points_from_the_moons(monkeypatch, tmp_path):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "examples")
    results = importlib.import_module("two_moons").main(size=150, methods=("duq", "sngp", "gp"), out=tmp_path)
    for name, figures in results.items():
        assert figures["auroc"] >= 0.99 and figures["accuracy"] > 0.85, (name, figures)
    assert (tmp_path / "two_moons.png").read_bytes().startswith(b"\x89PNG")
