"""The manual shows the figures that the benchmark wrote."""

import json
import runpy
from pathlib import Path

ROOT = Path(__file__).absolute().parents[2]


def test_the_table_is_that_of_the_result_file(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks/tables")
    names = runpy.run_path(str(ROOT / "benchmarks/tables/run.py"))
    table = names["markdown"](json.loads(names["RESULT"].read_text(encoding="utf-8")))
    assert table in (ROOT / "docs/tables.md").read_text(encoding="utf-8")
