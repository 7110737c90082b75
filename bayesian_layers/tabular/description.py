"""Estimators that version 0.2.0 pickled look for their `Description` here."""

from bayesian_layers.data.columns.description import Description

__all__ = ["Description"]
