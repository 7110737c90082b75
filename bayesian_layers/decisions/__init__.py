"""Decisions under uncertainty: deferring, rejecting, active learning, optimisation and lifelong learning."""

from bayesian_layers.decisions.acquisition import (
    expected_improvement,
    thompson_sample,
    upper_confidence_bound,
)
from bayesian_layers.decisions.active import select_rows
from bayesian_layers.decisions.costs import LeastCost
from bayesian_layers.decisions.lifelong import TaskEnsemble
from bayesian_layers.decisions.optimizer import BayesianOptimizer
from bayesian_layers.decisions.thresholds import Deferral, OpenSet

__all__ = [
    "BayesianOptimizer",
    "Deferral",
    "LeastCost",
    "OpenSet",
    "TaskEnsemble",
    "expected_improvement",
    "select_rows",
    "thompson_sample",
    "upper_confidence_bound",
]
