"""Plots of uncertainty. Each draws on Matplotlib axes, and returns them.

```python
rows = bl.evaluation.evaluate(model, x_test, y_test).rows
ax = bl.plots.reliability_diagram(rows["confidence"], rows["correct"])
ax.figure.savefig("reliability.png")
```
"""

from bayesian_layers.plots.calibration import interval_calibration, reliability_diagram
from bayesian_layers.plots.explanations import explanation
from bayesian_layers.plots.functions import regression_band, uncertainty_surface
from bayesian_layers.plots.robustness import ood_histogram, risk_coverage_curve, severity_curve

__all__ = [
    "explanation",
    "interval_calibration",
    "ood_histogram",
    "regression_band",
    "reliability_diagram",
    "risk_coverage_curve",
    "severity_curve",
    "uncertainty_surface",
]
