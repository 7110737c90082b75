"""scikit-learn estimators that take a raw table, and predict with uncertainty."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from bayesian_layers.estimators.classifier import BayesianClassifier
    from bayesian_layers.estimators.cross_conformal import CrossConformalRegressor
    from bayesian_layers.estimators.regressor import BayesianRegressor

__all__ = ["BayesianClassifier", "BayesianRegressor", "CrossConformalRegressor"]
_MODULES = {
    "BayesianClassifier": "classifier",
    "BayesianRegressor": "regressor",
    "CrossConformalRegressor": "cross_conformal",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
