"""Lists every public name, argument and flag. `python tests/surface/listing.py` prints the pinned form."""

import argparse
import inspect
import re

import bayesian_layers as bl
from bayesian_layers.experiments.cli import make_parser
from bayesian_layers.recipes.methods import RECIPES


def _is_ours(thing):
    return (getattr(thing, "__module__", None) or "").startswith("bayesian_layers")


def _arguments(name, function):
    """A line for each argument, so that adding one changes no other line."""
    for place, one in enumerate(
        p for p in inspect.signature(function).parameters.values() if p.name != "self"
    ):
        if one.kind not in (one.VAR_POSITIONAL, one.VAR_KEYWORD):
            position = "" if one.kind == one.KEYWORD_ONLY else f"{place}: "
            yield f"{name}({position}{one.name}{'' if one.default is one.empty else '=...'})"


def _lines(name, thing):
    yield name
    if inspect.ismodule(thing):
        for inner in thing.__all__:
            yield from _lines(f"{name}.{inner}", getattr(thing, inner))
    elif inspect.isclass(thing):
        own = [base for base in thing.__mro__ if _is_ours(base)]
        constructors = [vars(base)["__init__"] for base in own if "__init__" in vars(base)]
        for constructor in constructors[:1]:
            yield from _arguments(name, constructor)
        for member in _members(thing, own):
            value = inspect.getattr_static(thing, member)
            yield f"{name}.{member}"
            if inspect.isfunction(value) or isinstance(value, classmethod):
                yield from _arguments(f"{name}.{member}", getattr(thing, member))
    elif inspect.isfunction(thing):
        yield from _arguments(name, thing)


# Of other classes, only these members are for users. The rest is how the package's parts talk to each other.
WHOLE = ("BayesianModel", "Predictive", "BayesianOptimizer", "TaskEnsemble", "LayerFactory")
FOR_USERS = re.compile(
    r"posterior|prior|kl|weights_by_role|fit|outputs|adapt|matrix|diagonal|covariance|length_scale|amplitude"
    r"|scale|curve|for_export|[gs]et_state|distribution"
)


def _members(cls, own):
    names = {member for base in own for member in vars(base) if not member.startswith("_")}
    return sorted(name for name in names if cls.__name__ in WHOLE or FOR_USERS.fullmatch(name))


def _flags():
    (commands,) = (a for a in make_parser()._actions if isinstance(a, argparse._SubParsersAction))
    for command, parser in commands.choices.items():
        for action in parser._actions:
            flag = f"bayesian-layers {command} {(action.option_strings or [action.dest.upper()])[-1]}"
            yield from (flag, *(f"{flag} {choice}" for choice in action.choices or ()))
    yield from (f"bayesian-layers run --method {name}" for name in RECIPES.names())


def listing():
    return sorted({*_lines("bl", bl), *_flags()})


if __name__ == "__main__":
    print(*listing(), sep="\n")
