"""The example that compares the methods."""

import runpy
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[2] / "examples"
pytestmark = pytest.mark.filterwarnings("ignore:The chains")


def test_the_gap_example_runs_small(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES)
    main = runpy.run_path(str(EXAMPLES / "gap.py"))["main"]
    table = main(size=0.1, methods=["deterministic", "laplace, kronecker"], out=tmp_path)
    assert table["deterministic"]["spread, gap"] == 0 < table["laplace, kronecker"]["spread, gap"]
    assert table["deterministic"]["distance, gap"] > table["deterministic"]["distance, data"] > 0
    assert (tmp_path / "gap.png").read_bytes().startswith(b"\x89PNG")
