"""Imports the packages that only an extra installs."""

import importlib
from types import ModuleType


def import_extra(module: str, extra: str) -> ModuleType:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise ImportError(
            f"Pretrained models need {module}: run `pip install 'bayesian-layers[{extra}]'` ({error})."
        ) from error
