"""Lists every public name, argument and flag. `python tests/surface/listing.py` prints the pinned form."""

import argparse
import inspect
import re

import bayesian_layers as bl
from bayesian_layers.experiments.cli import make_parser
from bayesian_layers.recipes.methods import RECIPES

# Every member of these classes is for users.
WHOLE = ("BayesianModel", "Predictive", "BayesianOptimizer", "TaskEnsemble", "LayerFactory")
# Of other classes, only these members are. The rest is how the package's parts talk to each other.
FOR_USERS = re.compile(
    r"posterior|prior|kl|weights_by_role|fit|outputs|adapt|matrix|diagonal|covariance|length_scale|amplitude"
    r"|scale|curve|for_export|[gs]et_state|distribution|units|scaled_to|attach|with_head"
    r"|predict|predict_proba|predict_interval|predictive|model_inputs"
)
FOR_USERS_OF = {"Backbone": ("load", "features", "width"), "Typicality": ("__call__",)}
NEVER_CONSTRUCTED = ("Backbone",)  # Users get one from `Backbone.load`.


def own_bases(cls):
    return [base for base in cls.__mro__ if base.__module__.startswith("bayesian_layers")]


def _members(cls):
    names = {member for base in own_bases(cls) for member in vars(base) if not member.startswith("_")}
    chosen = {name for name in names if cls.__name__ in WHOLE or FOR_USERS.fullmatch(name)}
    return sorted({*chosen, *FOR_USERS_OF.get(cls.__name__, ())})


def public_things(name="bl", thing=bl, owner=None):
    """Each public module, class, function and member: its name, itself, and the class that has it."""
    yield name, thing, owner
    if inspect.ismodule(thing):
        for inner in thing.__all__:
            yield from public_things(f"{name}.{inner}", getattr(thing, inner))
    elif inspect.isclass(thing) and owner is None:
        for member in _members(thing):
            yield from public_things(f"{name}.{member}", getattr(thing, member), thing)


def parameters(thing):
    """Those of a function, a method, or the first constructor that the package gives a class."""
    if inspect.isclass(thing) and thing.__name__ not in NEVER_CONSTRUCTED:
        thing = next((base.__init__ for base in own_bases(thing) if "__init__" in vars(base)), None)
    if not (inspect.isfunction(thing) or inspect.ismethod(thing)):
        return []
    return [one for one in inspect.signature(thing).parameters.values() if one.name != "self"]


def _lines():
    """A line for each argument, so that adding one changes no other line."""
    for name, thing, _ in public_things():
        yield name
        for place, one in enumerate(parameters(thing)):
            if one.kind not in (one.VAR_POSITIONAL, one.VAR_KEYWORD):
                position = "" if one.kind == one.KEYWORD_ONLY else f"{place}: "
                yield f"{name}({position}{one.name}{'' if one.default is one.empty else '=...'})"


def _flags():
    (commands,) = (a for a in make_parser()._actions if isinstance(a, argparse._SubParsersAction))
    for command, parser in commands.choices.items():
        for action in parser._actions:
            flag = f"bayesian-layers {command} {(action.option_strings or [action.dest.upper()])[-1]}"
            yield from (flag, *(f"{flag} {choice}" for choice in action.choices or ()))
    yield from (f"bayesian-layers run --method {name}" for name in RECIPES.names())


def listing():
    return sorted({*_lines(), *_flags()})


if __name__ == "__main__":
    print(*listing(), sep="\n")
