"""The first release's import path for `devices/cases.py`, which `tests/formats/make.py` uses."""

from bayesian_layers.experiments.devices.cases import CLASSES, Case, builder_cases, layer_cases

__all__ = ["CLASSES", "Case", "builder_cases", "layer_cases"]
