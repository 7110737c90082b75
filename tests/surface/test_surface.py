"""What the latest release's manual shows, which `released.txt` lists, can still be called as it was."""

import functools
import re

import pytest

import bayesian_layers as bl
from tests.surface.listing import RELEASED, flags, signature

LINES = RELEASED.read_text(encoding="utf-8").splitlines()


def arguments(line):
    """The names that can be given by position, all the names, and those that must be given."""
    listed = line.partition("(")[2]
    positional, names = (re.findall(r"\w+", part) for part in (listed.partition("*")[0], listed))
    return positional, set(names), set(names) - set(re.findall(r"(\w+)=", listed))


def takes_every_call_of(released, today):
    (old_positional, old_names, old_required), (positional, names, required) = map(
        arguments, (released, today)
    )
    same_order = positional[: len(old_positional)] == old_positional
    return same_order and old_names <= names and required <= old_required


def signature_today(line):
    """None if the name has gone."""
    try:
        return signature(functools.reduce(getattr, line.partition("(")[0].split(".")[1:], bl))
    except AttributeError:
        return None


def test_no_name_or_argument_has_gone_moved_or_become_required():
    found = {line: signature_today(line) for line in LINES if line.startswith("bl")}
    assert {old: new for old, new in found.items() if new is None or not takes_every_call_of(old, new)} == {}


def test_no_flag_or_choice_has_gone():
    assert {line for line in LINES if line.startswith("bayesian-layers")} - set(flags()) == set()


@pytest.mark.parametrize(
    ("today", "is_compatible"),
    [
        ("(x=, y=, seed=, *, more=)", True),
        ("(y=, x=, *, seed=)", False),
        ("(x, *, y=, seed=)", False),
        ("(x, y=)", False),
        ("(x, y, *, seed=)", False),
        ("(x, y=, *, seed=, more)", False),
    ],
)
def test_which_changes_count_as_breaking(today, is_compatible):
    assert takes_every_call_of("f(x, y=, *, seed=)", today) == is_compatible
