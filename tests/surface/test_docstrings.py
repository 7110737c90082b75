"""The reference is made of the docstrings, so each public name needs one that describes its arguments."""

import ast
import functools
import inspect
import re
import textwrap
from pathlib import Path

import keras

import bayesian_layers as bl
from tests.surface.listing import own_bases, parameters, public_things

THINGS = list(public_things())
CALLABLES = [(name, thing, owner) for name, thing, owner in THINGS if callable(thing)]


def described_in(docstring):
    sections = re.findall(r"^(?:Args|Attributes):\n((?: .*\n?)+)", inspect.cleandoc(docstring or ""), re.M)
    return set(re.findall(r"^    (\w+): \S", "".join(sections), re.M))


def described(name, thing, owner):
    """A class may leave arguments to a base class that it names, and a method to one that it overrides."""
    if inspect.isclass(thing):
        named = [base for base in own_bases(thing) if base is thing or f"`{base.__name__}`" in thing.__doc__]
        return set().union(*(described_in(base.__doc__) for base in named))
    found, member = described_in(thing.__doc__), name.rpartition(".")[2]
    for base in own_bases(owner) if owner else ():
        found |= described_in(getattr(base, member).__doc__) if member in vars(base) else set()
    if owner is bl.BayesianModel and hasattr(keras.Model, member):
        found |= set(inspect.signature(getattr(keras.Model, member)).parameters)
    return found


def test_every_class_and_function_has_a_docstring_of_its_own():
    assert [name for name, thing, owner in CALLABLES if not owner and not thing.__doc__] == []


def test_every_argument_is_described():
    missing = [
        f"{name}({one.name})"
        for name, thing, owner in CALLABLES
        for one in parameters(thing)
        if one.kind not in (one.VAR_POSITIONAL, one.VAR_KEYWORD)
        and one.name not in described(name, thing, owner)
    ]
    assert missing == []


def test_the_examples_call_public_names_with_arguments_that_they_take():
    classes = [base for _, thing, _ in THINGS if inspect.isclass(thing) for base in own_bases(thing)]
    documented = [*classes, *(thing for _, thing, _ in THINGS)]
    texts = {one.__doc__ for one in documented if one.__doc__}
    examples = [code for text in texts for code in re.findall(r"```python\n(.*?)```", text, re.DOTALL)]
    nodes = [node for code in examples for node in ast.walk(ast.parse(textwrap.dedent(code)))]
    calls = [n for n in nodes if isinstance(n, ast.Call) and re.fullmatch(r"bl\.[\w.]+", ast.unparse(n.func))]
    assert len(calls) > 50
    for call in calls:
        function = functools.reduce(getattr, ast.unparse(call.func).split(".")[1:], bl)
        inspect.signature(function).bind(*call.args, **{one.arg: one.value for one in call.keywords})


def test_the_reference_lists_every_public_name():
    pages = Path(__file__).absolute().parents[2].glob("docs/reference/*.md")
    words = set(re.findall(r"\w+", "".join(page.read_text(encoding="utf-8") for page in pages)))
    assert [name for name, _, owner in THINGS if not owner and name.rpartition(".")[2] not in words] == []
