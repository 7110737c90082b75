"""The page of results shows the committed figures."""

import json
from pathlib import Path

import pytest

from bayesian_layers.experiments.reproduce.summary import table

ROOT = Path(__file__).absolute().parents[2]


@pytest.mark.parametrize("path", sorted(ROOT.glob("docs/results/*.json")), ids=lambda path: path.stem)
def test_each_table_is_that_of_its_file(path):
    summary = json.loads(path.read_text(encoding="utf-8"))
    page = ROOT / "docs" / ("choosing.md" if path.stem == "methods" else "results.md")
    for data_set in summary["sets"]:
        assert table(summary, data_set) in page.read_text(encoding="utf-8")


@pytest.mark.parametrize("path", sorted(ROOT.glob("docs/results/*.txt")), ids=lambda path: path.stem)
def test_each_table_that_an_example_wrote_stands_once_in_the_manual(path):
    manual = "".join(page.read_text(encoding="utf-8") for page in ROOT.glob("docs/*.md"))
    assert manual.count(path.read_text(encoding="utf-8")) == 1
