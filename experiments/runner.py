"""The first release's import path for `running/`, which `tests/formats/make.py` uses."""

from bayesian_layers.experiments.running.jobs import make_jobs as _jobs
from bayesian_layers.experiments.running.results import retime
from bayesian_layers.experiments.running.sequence import run
from bayesian_layers.experiments.running.steps import train_and_save as _train

__all__ = ["_jobs", "_train", "retime", "run"]
