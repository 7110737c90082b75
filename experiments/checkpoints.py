"""The first release's import path for `training/checkpoint.py`, which `tests/formats/make.py` uses."""

from bayesian_layers.experiments.training.checkpoint import Checkpoint

__all__ = ["Checkpoint"]
