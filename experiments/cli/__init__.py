"""The command line. Importing it loads neither TensorFlow nor NumPy."""

from bayesian_layers.experiments.cli.dispatch import main
from bayesian_layers.experiments.cli.flags import make_parser

__all__ = ["main", "make_parser"]
