"""Watches a model after deployment: have its inputs moved, and have its errors grown?"""

from bayesian_layers.monitoring.check import Check
from bayesian_layers.monitoring.monitor import Monitor

__all__ = ["Check", "Monitor"]
