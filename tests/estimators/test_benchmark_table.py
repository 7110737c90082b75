"""The result files show the figures that the benchmarks wrote."""

import json
import runpy
from pathlib import Path

import pytest

ROOT = Path(__file__).absolute().parents[2]


@pytest.mark.parametrize("script", ["run.py", "scale.py"])
def test_the_tables_are_those_of_the_result_file(script, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks/tables")
    names = runpy.run_path(str(ROOT / "benchmarks/tables" / script))
    tables = names["tables"](json.loads(names["RESULT"].read_text(encoding="utf-8")))
    assert tables
    for name, table in tables.items():
        assert table in (ROOT / f"docs/results/{name}.txt").read_text(encoding="utf-8")
