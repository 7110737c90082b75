"""The manual shows the committed figures."""

import json
from pathlib import Path

import pytest

from bayesian_layers.experiments.reproduce.summary import caption, table

DOCS = Path(__file__).absolute().parents[2] / "docs"


@pytest.mark.parametrize("path", sorted(DOCS.glob("results/*.json")), ids=lambda path: path.stem)
def test_each_table_is_that_of_its_file(path):
    summary = json.loads(path.read_text(encoding="utf-8"))
    page = (DOCS / "results.md").read_text(encoding="utf-8")
    assert caption(summary) in page
    for data_set in summary["sets"]:
        assert table(summary, data_set) in page


@pytest.mark.parametrize("path", sorted(DOCS.glob("results/*.txt")), ids=lambda path: path.stem)
def test_each_table_that_a_script_wrote_stands_once_or_is_linked(path):
    manual = "".join(page.read_text(encoding="utf-8") for page in DOCS.glob("*.md"))
    shown = manual.count(path.read_text(encoding="utf-8"))
    assert shown == manual.count(f"<!-- results/{path.name} -->") <= 1
    assert shown or f"](results/{path.name})" in manual
