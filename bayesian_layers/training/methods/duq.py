"""DUQ (van Amersfoort et al., 2020)."""

from typing import Any

import keras

from bayesian_layers import distance
from bayesian_layers.model import BayesianModel
from bayesian_layers.tabular.encoder import TableEncoder
from bayesian_layers.training.job import Job
from bayesian_layers.training.methods import METHODS


@METHODS.register("duq", tasks=("classification",))
def duq(job: Job) -> BayesianModel:
    """Its gradient penalty is taken on the preprocessed inputs. Token ids get no penalty."""
    network = job.network("duq")
    if job.fine_tunes:
        return job.fit(job.wrap(network, "duq"), penalties=[distance.DUQTraining(0.0)])
    first = next(
        layer for layer in network.layers if isinstance(layer, TableEncoder | keras.layers.Rescaling)
    )

    def call(layer: keras.Layer, *args: Any, **kwargs: Any) -> Any:
        outputs = layer(*args, **kwargs)
        return distance.PenaltyPoint()(outputs) if layer is first else outputs

    marked = keras.models.clone_model(network, clone_function=lambda layer: layer, call_function=call)
    return job.fit(job.wrap(marked, "duq"), penalties=[distance.DUQTraining()])
