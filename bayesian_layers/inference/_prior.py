"""The prior that the samplers share: independent, zero-mean Normal."""

import math

import keras


def check_prior_scale(prior_scale: float | None) -> None:
    if prior_scale is not None and not prior_scale > 0:
        raise ValueError(
            f"Expected `prior_scale` to be positive, infinite or None. Received: {prior_scale!r}"
        )


def natural_scale(variable: keras.Variable) -> float:
    """sqrt(2 / fan-in) for a kernel, which keeps a ReLU network's outputs of order 1; otherwise 1."""
    return math.sqrt(2 / math.prod(variable.shape[:-1])) if len(variable.shape) > 1 else 1.0


def prior_precision(variable: keras.Variable, prior_scale: float | None) -> float:
    """1 / scale². The logarithm of a Gaussian likelihood's noise is N(0, 5²) at any `prior_scale`."""
    is_noise = variable.name == "raw_noise"  # An optimizer is told nothing else about its variables.
    return (natural_scale(variable) if prior_scale is None or is_noise else prior_scale) ** -2
