"""Reads a stock Keras model: what its compiled loss says of its outputs, and what its class overrides."""

from collections.abc import Iterable, Mapping
from typing import Any

import keras

from bayesian_layers.likelihoods import Bernoulli, Categorical, Gaussian, Likelihood, Poisson
from bayesian_layers.model.losses import KerasLoss

PROBABILITIES, RATES = "probabilities", "rates"  # What a network may return in place of their logarithms.


def compiled_losses(network: keras.Layer) -> Any:
    """A `KerasLoss`, or for several outputs a dict or a list of them. None if there is no compiled loss."""
    loss = getattr(network, "loss", None) if getattr(network, "compiled", False) else None
    if isinstance(loss, Mapping):
        return {name: KerasLoss(one) for name, one in loss.items()}
    if isinstance(loss, list | tuple):
        return [KerasLoss(one) for one in loss] if len(loss) > 1 else KerasLoss(loss[0])
    if loss is None:
        return None
    outputs = getattr(network, "outputs", None) or [None]
    if len(outputs) == 1:
        return KerasLoss(loss)
    return (
        {name: KerasLoss(loss) for name in network.output}
        if isinstance(network.output, Mapping)
        else [KerasLoss(loss) for _ in outputs]
    )


def likelihoods_for(network: keras.Layer) -> Any:
    """The `likelihood` argument that the network's compiled loss stands for."""
    losses = compiled_losses(network)
    if losses is None:
        raise ValueError(
            "Expected a `likelihood`, or a network that is compiled with a loss to take it from. Name one, "
            'as in `bl.BayesianModel(network, "categorical")`.'
        )
    if isinstance(losses, dict) and len(losses) == 1 and not isinstance(getattr(network, "output", {}), dict):
        (losses,) = losses.values()
    return keras.tree.map_structure(_likelihood_for, losses)


def _likelihood_for(loss: KerasLoss) -> Likelihood:
    kinds = {"categorical": Categorical, "bernoulli": Bernoulli, "gaussian": Gaussian, "poisson": Poisson}
    if loss.likelihood not in kinds:
        raise ValueError(
            f"Expected a cross-entropy, a loss on errors such as 'mse', or 'poisson', to take the likelihood "
            f'from. Received: {loss}. Name the likelihood, as in `bl.BayesianModel(network, "gaussian")`.'
        )
    return kinds[loss.likelihood](
        **({} if loss.ignore_class is None else {"ignore_class": loss.ignore_class})
    )


def returned_under(loss: KerasLoss | None, likelihood: Likelihood) -> str | None:
    """`PROBABILITIES` or `RATES`, if the loss says that the network returns those."""
    if loss is None:
        return None
    if loss.likelihood == "poisson" and type(likelihood) is Poisson:
        return RATES
    is_plain = type(likelihood) in (Categorical, Bernoulli)
    return PROBABILITIES if is_plain and loss.reads == "probabilities" else None


def compile_arguments(network: keras.Model) -> dict[str, Any]:
    """The arguments that the network was compiled with. The optimizer and the metrics are new copies."""
    config = network.get_compile_config()
    kept = ("optimizer", "loss_weights", "metrics", "weighted_metrics", "run_eagerly", "steps_per_execution")
    arguments = keras.saving.deserialize_keras_object({name: config[name] for name in kept})
    return arguments | {"loss": network.loss}


def own_steps(network: keras.Layer) -> int:
    """How many steps the network's own `fit` has taken."""
    optimizer = getattr(network, "optimizer", None)
    return int(optimizer.iterations.numpy()) if isinstance(optimizer, keras.Optimizer) else 0


def overrides(model: Any, name: str, base: type = keras.Model) -> bool:
    """Whether `model` is a `base` with a method `name` of its own. IVON's wrapper of a step is none."""
    if not isinstance(model, base):
        return False
    is_assigned = name in vars(model) and not hasattr(vars(model)[name], "__wrapped__")
    return is_assigned or getattr(type(model), name) is not getattr(base, name)


def require_no_overrides(networks: Iterable[keras.Layer], names: Iterable[str], fix: str) -> None:
    """Refuses a network with one of these methods of its own, which a `BayesianModel` would pass over."""
    for network in networks:
        if found := [name for name in names if overrides(network, name)]:
            raise ValueError(
                f"{type(network).__name__} has its own `{found[0]}`, which a BayesianModel would not run. "
                f"{fix}"
            )
