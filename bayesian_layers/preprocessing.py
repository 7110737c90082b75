"""The first release's import path for `tabular/encoder.py`. Its saved models name this module."""

from bayesian_layers.tabular.encoder import TableEncoder

__all__ = ["TableEncoder"]
