"""Shifted data for testing, and training that prepares a model for it."""

from bayesian_layers.shift.augmentation import augmix
from bayesian_layers.shift.corruptions import CORRUPTIONS, corrupt
from bayesian_layers.shift.penalties import JensenShannonConsistency, OutlierExposure, with_outliers
from bayesian_layers.shift.sets import corrupted_sets, published_sets, rotated_sets

__all__ = [
    "CORRUPTIONS",
    "JensenShannonConsistency",
    "OutlierExposure",
    "augmix",
    "corrupt",
    "corrupted_sets",
    "published_sets",
    "rotated_sets",
    "with_outliers",
]
