"""Lists the names, arguments and flags that the manual shows. Run as a module, it writes `released.txt`."""

import argparse
import inspect
import re
from pathlib import Path

import bayesian_layers as bl
from bayesian_layers.experiments.cli import make_parser
from bayesian_layers.training.methods import METHODS

ROOT = Path(__file__).absolute().parents[2]
RELEASED = Path(__file__).with_name("released.txt")
# Every member of these classes is for users, `EXCEPT` a few.
WHOLE = ("BayesianModel", "Predictive", "BayesianOptimizer", "TaskEnsemble", "LayerFactory", "Monitor")
EXCEPT = re.compile(r"stamp|(\w+_)?origin")
# Of other classes, only these members are. The rest is how the package's parts talk to each other.
FOR_USERS = re.compile(
    r"posterior|prior|kl|weights_by_role|fit|outputs|adapt|matrix|diagonal|covariance|length_scale|amplitude"
    r"|scale|curve|for_export|[gs]et_state|distribution|units|scaled_to|attach|with_head"
    r"|predict|predict_proba|predict_interval|predictive|model_inputs"
)
OF_ESTIMATORS = ("partial_fit", "predict_outputs", "calibrate", "detach", "export")
FOR_USERS_OF = {
    "Backbone": ("load", "features", "width"),
    "Typicality": ("__call__",),
    "BayesianRegressor": OF_ESTIMATORS,
    "BayesianClassifier": (*OF_ESTIMATORS, "predict_set"),
}
NEVER_CONSTRUCTED = ("Backbone",)  # Users get one from `Backbone.load`.


def own_bases(cls):
    return [base for base in cls.__mro__ if base.__module__.startswith("bayesian_layers")]


def _members(cls):
    names = {member for base in own_bases(cls) for member in vars(base) if not member.startswith("_")}
    chosen = {name for name in names if cls.__name__ in WHOLE or FOR_USERS.fullmatch(name)}
    chosen -= set(filter(EXCEPT.fullmatch, chosen))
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


def signature(thing):
    """Such as `(x, y=, *, seed=)`, where `=` marks an argument that has a default."""
    named = [one for one in parameters(thing) if one.kind not in (one.VAR_POSITIONAL, one.VAR_KEYWORD)]
    words = [one.name + ("" if one.default is one.empty else "=") for one in named]
    positional = sum(one.kind != one.KEYWORD_ONLY for one in named)
    # A numeric likelihood takes its scaling in `**kwargs`. The parts but these are for its saved config.
    scaling = [part for part in ("target_mean", "target_scale") if part in getattr(thing, "no_scaling", ())]
    words += [f"{part}=" for part in scaling if f"{part}=" not in words]
    if positional < len(words):
        words.insert(positional, "*")
    return f"({', '.join(words)})" if words else ""


def flags():
    """Each flag of the command, and each of its choices."""
    (commands,) = (a for a in make_parser()._actions if isinstance(a, argparse._SubParsersAction))
    for command, parser in commands.choices.items():
        for action in parser._actions:
            flag = f"bayesian-layers {command} {(action.option_strings or [action.dest.upper()])[-1]}"
            yield from (flag, *(f"{flag} {choice}" for choice in action.choices or ()))
    yield from (f"bayesian-layers run --method {name}" for name in METHODS.names())


def words_in(pages):
    return set(re.findall(r"[\w-]+", " ".join(page.read_text(encoding="utf-8") for page in pages)))


def shown_in_the_manual():
    reference, guides = words_in(ROOT.glob("docs/reference/*.md")), words_in(ROOT.glob("docs/*.md"))
    shown = [(name, thing) for name, thing, _ in public_things() if name.split(".")[-1] in reference]
    names = [name + signature(thing) for name, thing in shown]
    last_words = {flag: flag.split()[-1] for flag in flags()}  # A positional argument's is in capitals.
    return sorted(names) + sorted(
        flag for flag, word in last_words.items() if word in guides or word.isupper()
    )


if __name__ == "__main__":
    RELEASED.write_text("\n".join(shown_in_the_manual()) + "\n", encoding="utf-8")
