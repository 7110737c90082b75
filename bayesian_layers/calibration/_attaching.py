"""Fits a stage for a model's one output, or for each of several."""

import contextlib
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from bayesian_layers._inputs.sources import Data
from bayesian_layers.likelihoods import Likelihood
from bayesian_layers.model import BayesianModel
from bayesian_layers.model.access import fix_seed, likelihoods_of, output_name, stamp_of
from bayesian_layers.model.held_out import labelled
from bayesian_layers.model.outputs import SINGLE
from bayesian_layers.predictive import Stage, Threshold


def attach_fitted(
    model: BayesianModel,
    fit: Callable[[Data, str], Stage],
    rows: tuple[Any, Any, Any],
    output: str | Sequence[str] | None,
    suits: Callable[[Likelihood], bool],
    replaces: type[Stage] | None = None,
) -> Any:
    """Attaches what `fit` makes of the `(x, y, sample_weight)` rows for the named output, and returns it.

    Where there are several outputs and none is named, it does so for each that `suits`. Then, and for a list
    of names, it returns a dict.

    Args:
        replaces: the class of the stages that a new one takes the place of, if not only its own.
    """
    likelihoods = likelihoods_of(model)
    is_one = isinstance(output, str) or (output is None and SINGLE in likelihoods)
    if output is None:
        names = [name for name, one in likelihoods.items() if is_one or suits(one)]
    else:
        names = [output_name(model, name) for name in ([output] if isinstance(output, str) else output)]
    if not names:
        raise ValueError(f"Expected an output that this calibration suits. None of {list(likelihoods)} does.")
    data, stages = labelled(model, *rows), {}
    data = data.rereadable(float("inf")) if len(names) > 1 else data
    if replaces and issubclass(replaces, Threshold):
        fix_seed(model)
    for name in names:
        stages[name] = fit(data, name)
        stages[name].output = name or None
        model.detach(replaces or type(stages[name]), output=name or None)
        stages[name].stamp = stamp_of(model, name)
        model.attach(stages[name])
    return stages[names[0]] if is_one else stages


@contextlib.contextmanager
def replacing(model: BayesianModel, kind: type[Stage], name: str) -> Iterator[None]:
    """Takes off an output's stages that a new one of this kind voids, and puts them back on failure."""
    before = model.stages
    model.detach(kind, output=name or None)
    model.detach(Threshold, output=name or None)
    try:
        yield
    except BaseException:
        for stage in before:
            model.attach(stage)
        raise
    if void := [type(s).__name__ for s in before if isinstance(s, Threshold) and s not in model.stages]:
        warnings.warn(f"Recalibration removed {void}, whose rates no longer hold. Fit again.", stacklevel=8)
