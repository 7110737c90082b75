"""Heads that classify by distance, so that inputs far from the data score low for every class."""

from bayesian_layers.distance.duq import DUQ, DUQTraining, PenaltyPoint
from bayesian_layers.distance.logits import DistanceLogits

__all__ = ["DUQ", "DUQTraining", "DistanceLogits", "PenaltyPoint"]
