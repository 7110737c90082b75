"""The report: one HTML file with no script and nothing to fetch. The template escapes every value."""

import dataclasses
import importlib.resources
import os
from collections.abc import Sequence
from typing import Any

import jinja2

from bayesian_layers._files import atomic_path
from bayesian_layers.experiments.report import comparison
from bayesian_layers.experiments.report.comparison import Results
from bayesian_layers.experiments.report.examples import SURE, Mistakes
from bayesian_layers.experiments.report.findings import findings, ood_sources, shifted_rows
from bayesian_layers.experiments.report.pictures import pictures

_CLASSES_SHOWN, _GROUPS_SHOWN = 10, 30


def write_report(
    results: Results, path: str | os.PathLike[str], mistakes: Sequence[Mistakes] = (), *, targets: Any = None
) -> None:
    """Writes the report of `results`, the contents of a `results.json`.

    Args:
        targets: a regression's test targets, if the report may show them.
    """
    methods = results["methods"]
    write_page(
        "page.html",
        path,
        data=results["data"],
        config=results["config"],
        methods=methods,
        findings=findings(results),
        mistakes=mistakes,
        sure=SURE,
        ood_sources=ood_sources(results),
        headline=comparison.present(comparison.HEADLINE, methods),
        further=comparison.present(comparison.FURTHER, methods),
        pictures=pictures(results, targets),
        shows_targets=targets is not None,
        shift=next((entry["shift"] for entry in methods.values() if "shift" in entry), None),
        scores=_breakdown(methods, "ood", "scores", comparison.AUROC),
        corruptions=_breakdown(methods, "shift", "by_corruption", comparison.NLL),
        classes=_hardest_classes(results),
        groups=_least_covered(methods),
    )


def write_page(template: str, path: str | os.PathLike[str], **values: Any) -> None:
    """Fills one of this folder's templates."""
    environment = jinja2.Environment(
        loader=jinja2.FunctionLoader(_template),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
    )
    environment.filters["number"] = comparison.number
    environment.filters["shifted_rows"] = shifted_rows
    page = environment.get_template(template).render(**values)
    with atomic_path(path) as staged:
        staged.write_text(page, encoding="utf-8", errors="replace")


def _template(name: str) -> str:
    return importlib.resources.files(__package__).joinpath(name).read_text(encoding="utf-8")


def _breakdown(methods: dict[str, Results], group: str, part: str, column: comparison.ScoreColumn) -> Any:
    """Columns and rows for a table of one figure, with a column for each score or corruption."""
    rows = {name: entry.get(group, {}).get(part, {}) for name, entry in methods.items()}
    keys = dict.fromkeys(key for row in rows.values() for key in row)
    return [dataclasses.replace(column, group=key, title=comparison.title_of(key)) for key in keys], rows


def _least_covered(methods: dict[str, Results]) -> dict[str, list[Results]]:
    """Each method's conformal figures, for the groups of lowest coverage."""
    found = [entry["conformal"]["groups"] for entry in methods.values() if "conformal" in entry]
    cells = {
        name: [groups[name] for groups in found]
        for name in (found[0] if found else ())
        if all(name in groups for groups in found)
    }
    order = sorted(cells, key=lambda name: sum(cell["coverage"] for cell in cells[name]))
    return {name: cells[name] for name in order[:_GROUPS_SHOWN]}


def _hardest_classes(results: Results) -> list[dict[str, Any]]:
    """The classes of lowest accuracy over all methods, with each method's accuracy and confidence on them."""
    curves = [
        entry["curves"]["classes"] for entry in results["methods"].values() if "classes" in entry["curves"]
    ]
    if not curves:
        return []
    order = sorted(
        range(len(curves[0]["group"])), key=lambda i: sum(curve["accuracy"][i] for curve in curves)
    )
    return [
        {
            "name": results["data"]["class_names"][int(curves[0]["group"][i])],
            "rows": int(curves[0]["rows"][i]),
            "cells": [(curve["accuracy"][i], curve["confidence"][i]) for curve in curves],
        }
        for i in order[:_CLASSES_SHOWN]
    ]
