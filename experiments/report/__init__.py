"""`report.html` and the terminal's table, both from the contents of `results.json` alone."""

from bayesian_layers.experiments.report.page import write_report
from bayesian_layers.experiments.report.tables import comparison_table

__all__ = ["comparison_table", "write_report"]
