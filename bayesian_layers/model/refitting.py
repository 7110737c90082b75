"""How `BayesianModel.update` fits each kind of stage again. The stage's own module registers that here."""

import dataclasses
import functools
from typing import Any, NamedTuple

import tensorflow as tf

from bayesian_layers.predictive import Stage


class NewRows(NamedTuple):
    """The rows of an update, as batches.

    Attributes:
        training: those that the weights have learned from.
        validation: held-out rows. For a threshold, they have been used for nothing else.
    """

    training: tf.data.Dataset
    validation: tf.data.Dataset


@functools.singledispatch
def refit(stage: Stage, model: Any, rows: NewRows) -> None:
    """Attaches a stage with the settings of this one. A rule that was not fitted is attached as it is."""
    model.attach(dataclasses.replace(stage))


def require_refittable(stage: Stage) -> None:
    is_known = not stage.depends_on or refit.dispatch(type(stage)) is not refit.dispatch(Stage)
    if not is_known or getattr(stage, "fitted_for", ()) is None:
        cause = "its file does not record the rate that it was fitted for" if is_known else "it is your own"
        raise ValueError(
            f"`update` cannot fit the stage {type(stage).__name__} again, because {cause}. Remove it with "
            f"`model.detach`, and after the update fit it with {stage.fitted_by}."
        )
