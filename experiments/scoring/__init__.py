"""Scores a trained model, as the plain JSON of `results.json`."""

from bayesian_layers.experiments.scoring.figures import check_scoring, describe_dataset, score
from bayesian_layers.experiments.scoring.latency import latencies

__all__ = ["check_scoring", "describe_dataset", "latencies", "score"]
