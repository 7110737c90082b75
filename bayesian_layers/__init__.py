"""Keras layers and models that know what they do not know."""

import importlib
import os
import sys
from typing import TYPE_CHECKING, Any


def _started_as_command() -> bool:
    script = os.path.splitext(os.path.basename(sys.argv[0]))[0] if sys.argv else ""
    return script == "bayesian-layers" or (script == "-m" and "bayesian_layers" in sys.orig_argv)


def __getattr__(name: str) -> Any:
    if not name.startswith("_") and name != "experiments":
        api = importlib.import_module("bayesian_layers._api")
        if name in getattr(api, "__all__", ()):
            return getattr(api, name)
    raise AttributeError(f"module 'bayesian_layers' has no attribute {name!r}")


# Importing the package registers every class, so that saved models load. The command alone puts that off:
# it answers `--help` at once, and quietens TensorFlow before importing it.
if TYPE_CHECKING or not _started_as_command():
    from bayesian_layers._api import *  # noqa: F403
    from bayesian_layers._api import __all__ as __all__
