"""DUQ, and the ways to parametrise class probabilities other than the softmax."""

from typing import Any

import keras

from bayesian_layers import distance
from bayesian_layers.model import BayesianModel
from bayesian_layers.recipes.job import Job
from bayesian_layers.recipes.methods import register
from bayesian_layers.tabular.encoder import TableEncoder

_CLASSES = ("classification",)


@register("duq", tasks=_CLASSES)
def duq(job: Job) -> BayesianModel:
    """DUQ, with its gradient penalty taken on the preprocessed inputs. Token ids get no penalty."""
    network = job.network("duq")
    if job.pretrained:
        return job.fit(job.wrap(network, "duq"), penalties=[distance.DUQTraining(0.0)])
    first = next(
        layer for layer in network.layers if isinstance(layer, TableEncoder | keras.layers.Rescaling)
    )

    def call(layer: keras.Layer, *args: Any, **kwargs: Any) -> Any:
        outputs = layer(*args, **kwargs)
        return distance.PenaltyPoint()(outputs) if layer is first else outputs

    marked = keras.models.clone_model(network, clone_function=lambda layer: layer, call_function=call)
    return job.fit(job.wrap(marked, "duq"), penalties=[distance.DUQTraining()])


@register("ova", tasks=_CLASSES)
def one_vs_all(job: Job) -> BayesianModel:
    return job.fit(job.wrap(job.network(), "one-vs-all"))


@register("dm", tasks=_CLASSES)
def distinction_maximisation(job: Job) -> BayesianModel:
    return job.fit(job.wrap(job.network("dm")))


@register("ova-dm", tasks=_CLASSES)
def one_vs_all_distance(job: Job) -> BayesianModel:
    """Its scores are sharp only if the centres lie far apart, which a slow head and weight decay prevent."""
    if job.settings.architecture == "mlp":
        job = job.with_plan(head_rate=10.0, weight_decay=job.plan.weight_decay / 10)
    return job.fit(job.wrap(job.network("ova-dm"), "one-vs-all-distance"))
