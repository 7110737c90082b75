"""Hyperparameter ensembles (Wenzel et al. 2020), with the greedy selection of Caruana et al. (2004)."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from bayesian_layers._arguments import require_count
from bayesian_layers._compat.replicas import scope_of
from bayesian_layers._inputs.sources import Data
from bayesian_layers._progress import progress
from bayesian_layers.inference._networks import WithOwnNoise
from bayesian_layers.inference._posterior import with_own_noise
from bayesian_layers.likelihoods import Gaussian, Heteroscedastic
from bayesian_layers.likelihoods.numeric import Numeric
from bayesian_layers.model import BayesianModel
from bayesian_layers.model.access import model_like, reader_of, require_one_output
from bayesian_layers.model.held_out import labelled, predicted
from bayesian_layers.model.preconditions import broken_weight


@progress("Searching")
def hyper_ensemble(
    train: Callable[..., BayesianModel],
    space: Mapping[str, tuple[float, float] | list[Any]],
    x: Any,
    y: Any = None,
    *,
    trials: int = 12,
    ensemble_size: int = 4,
    restarts: int = 1,
    seed: int = 0,
) -> BayesianModel:
    """Searches hyperparameters at random, and ensembles the models that predict best together.

    This is the hyper-deep ensemble of Wenzel et al. (2020). Members are added greedily by validation NLL
    (Caruana et al., 2004). A trial whose training diverges is skipped.

    ```python
    def train(rate):
        model = bl.BayesianModel(bl.models.mlp((8,), 3), "categorical")
        model.compile(keras.optimizers.Adam(rate))
        model.fit(x, y, epochs=20, verbose=0)
        return model


    ensemble = bl.inference.hyper_ensemble(train, {"rate": (1e-4, 1e-2)}, x_val, y_val)
    ```

    Args:
        train: takes one keyword argument for each entry of `space`, and returns a newly trained
            `BayesianModel`. The architectures may differ, but the likelihood may not. Each model keeps its
            own learned noise. If validation rows have scaled a predicted noise, the ensemble gets the
            members' average factor. Members may differ in their scaling of the targets only under a Gaussian
            or heteroscedastic likelihood; give any other `scaled_to(y)`.
        space: the values to try, by name. A tuple `(low, high)` is searched log-uniformly, and a list is
            chosen from.
        x: validation inputs, as arrays; or a data set of `(x, y)` batches. No model may have trained on them.
        y: the targets, unless `x` is a data set.
        trials: the number of random settings to train.
        ensemble_size: the most members. There are fewer, but at least two, if more would raise the NLL.
        restarts: how often each chosen setting is trained again, before the members are chosen anew among all
            models. This lets members differ in their initial weights too, so `train` must not fix its seed.
        seed: fixes the settings that are tried.
    """
    require_count(trials=trials, ensemble_size=ensemble_size)
    if not 2 <= ensemble_size <= trials:
        raise ValueError(f"Expected 2 <= ensemble_size <= trials. Received: {ensemble_size=}, {trials=}")
    if restarts != 0:
        require_count(restarts=restarts)
    models: list[BayesianModel] = []
    log_probs, data = [], None

    def add(setting: Mapping[str, Any]) -> None:
        nonlocal data
        model = train(**setting)
        if not isinstance(model, BayesianModel):
            raise ValueError(f"Expected `train` to return a BayesianModel. Received: {model!r}")
        require_one_output(model, "an ensemble of hyperparameters")
        models.append(model)
        if _kind(model) != _kind(models[0]):
            raise ValueError(f"Expected one likelihood. Received: {_kind(models[0])} and {_kind(model)}")
        if _origins(model) != _origins(models[0]):
            raise ValueError(
                "Expected models that subtract the same offsets from values that float32 cannot hold, but "
                "each `fit` took its own. Train all on the same rows, or subtract an offset first."
            )
        data = data or labelled(model, x, y).rereadable(math.inf)
        log_probs.append(_log_probs(model, data))

    generator = np.random.default_rng(seed)
    settings = [{name: _draw(name, one, generator) for name, one in space.items()} for _ in range(trials)]
    for setting in settings:
        add(setting)
    for index in select_greedily(np.array(log_probs), ensemble_size) * restarts:
        add(settings[index])
    chosen = [models[index] for index in select_greedily(np.array(log_probs), ensemble_size)]
    with scope_of(chosen[0]):
        if any(_units(model) != _units(chosen[0]) for model in chosen):
            return _in_units_of_first(chosen)
        networks, likelihoods = zip(*map(with_own_noise, chosen), strict=True)
        if isinstance(shared := likelihoods[0], Numeric):
            factors = np.broadcast_arrays(*(one.noise_factor for one in likelihoods))
            if np.ptp(factors, 0).any():
                shared.set_scaling({"noise_factor": np.exp(np.log(factors).mean(0))})
        return model_like(chosen[0], list(networks), shared)


def _in_units_of_first(models: list[BayesianModel]) -> BayesianModel:
    """The ensemble of models whose fits scaled the targets differently. Members share a likelihood."""
    first = models[0].likelihood
    if not isinstance(first, Gaussian | Heteroscedastic):
        raise ValueError(
            "Expected the best models to have one scaling of the targets, but each `fit` took its own. "
            "Give each `likelihood.scaled_to(y)` of the same `y`."
        )
    units = [first.target_mean.tolist(), first.target_scale.tolist()]
    shared = Heteroscedastic(**first.get_scaling() | {"noise_factor": 1.0}, ignore_nan=first.ignore_nan)
    shared.support = first.support
    return model_like(models[0], [WithOwnNoise(one.network, one.likelihood, units) for one in models], shared)


def _log_probs(model: BayesianModel, data: Data) -> np.ndarray:
    """Of each row. They are NaN for a model whose training diverged, which `select_greedily` passes over."""
    if broken_weight(model) is not None:
        return np.full(data.count(), np.nan, np.float32)
    return np.concatenate([p.log_prob(b.y, sample_weight=b.weight) for b, p in predicted(model, data)])


def select_greedily(log_probs: np.ndarray, most: int) -> list[int]:
    """From `[models, rows]`, adds one model at a time: the one that lowers the mixture's NLL the most."""
    left = [index for index, row in enumerate(log_probs) if np.isfinite(row).all()]
    if len(left) < 2:
        raise ValueError(
            f"Expected two or more models with a finite NLL. Received: {len(left)}. Narrow the space."
        )
    chosen: list[int] = []
    total, lowest = np.full(log_probs.shape[1], -np.inf), math.inf
    while left and len(chosen) < most:
        totals = np.logaddexp(total, log_probs[left])
        nlls = math.log(len(chosen) + 1) - totals.mean(1)
        best = int(nlls.argmin())
        if len(chosen) >= 2 and nlls[best] >= lowest:
            break
        total, lowest = totals[best], nlls[best]
        chosen.append(left.pop(best))
    return chosen


def _draw(name: str, values: Any, generator: np.random.Generator) -> Any:
    if isinstance(values, list) and values:
        return values[generator.integers(len(values))]
    if isinstance(values, tuple) and len(values) == 2 and 0 < values[0] <= values[1] < math.inf:
        return math.exp(generator.uniform(*np.log(values)))
    raise ValueError(
        f"Expected a list of choices or a tuple (low, high) with 0 < low <= high for {name!r}. "
        f"Received: {values!r}"
    )


def _scaling(model: BayesianModel) -> dict[str, np.ndarray]:
    return model.likelihood.get_scaling() if isinstance(model.likelihood, Numeric) else {}


def _units(model: BayesianModel) -> dict[str, Any]:
    return {name: part.tolist() for name, part in _scaling(model).items() if name != "noise_factor"}


def _origins(model: BayesianModel) -> tuple[Any, Any]:
    """The inputs' and the targets'. They are subtracted as rows are read, which is once for all models."""
    of_targets = np.asarray(model.likelihood.origin)
    return reader_of(model).signature.get_state().get("origins"), of_targets.any() and of_targets.tolist()


def _kind(model: BayesianModel) -> tuple[str, dict[str, Any]]:
    config, free = model.likelihood.get_config(), ("name", "dtype", *_scaling(model))
    return type(model.likelihood).__name__, {k: v for k, v in config.items() if k not in free}
