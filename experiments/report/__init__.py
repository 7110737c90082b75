"""`report.html` and the terminal's table. Their figures come from the contents of `results.json`."""

from bayesian_layers.experiments.report.comparison import comparison_table
from bayesian_layers.experiments.report.page import write_report

__all__ = ["comparison_table", "write_report"]
