"""DUQ, and the ways to parametrise class probabilities other than the softmax."""

from typing import Any

import keras

import bayesian_layers as bl
from bayesian_layers.recipes.job import Job
from bayesian_layers.recipes.methods import register
from bayesian_layers.tabular.encoder import TableEncoder

_CLASSES = ("classification",)


@register("duq", tasks=_CLASSES)
def duq(job: Job) -> bl.BayesianModel:
    """DUQ, with its gradient penalty taken on the preprocessed inputs. Token ids get no penalty."""
    network = job.network("duq")
    if job.text:
        return job.fit(job.wrap(network, "duq"), penalties=[bl.distance.DUQTraining(0.0)])
    first = next(
        layer for layer in network.layers if isinstance(layer, TableEncoder | keras.layers.Rescaling)
    )

    def call(layer: keras.Layer, *args: Any, **kwargs: Any) -> Any:
        outputs = layer(*args, **kwargs)
        return bl.distance.PenaltyPoint()(outputs) if layer is first else outputs

    marked = keras.models.clone_model(network, clone_function=lambda layer: layer, call_function=call)
    return job.fit(job.wrap(marked, "duq"), penalties=[bl.distance.DUQTraining()])


@register("ova", tasks=_CLASSES)
def one_vs_all(job: Job) -> bl.BayesianModel:
    return job.fit(job.wrap(job.network(), "one-vs-all"))


@register("dm", tasks=_CLASSES)
def distinction_maximisation(job: Job) -> bl.BayesianModel:
    return job.fit(job.wrap(job.network("dm")))


@register("ova-dm", tasks=_CLASSES)
def one_vs_all_distance(job: Job) -> bl.BayesianModel:
    return job.fit(job.wrap(job.network("ova-dm"), "one-vs-all-distance"))
