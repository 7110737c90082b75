"""Every Python example of the README and the manual runs, with short training, and does as it says."""

import ast
import dataclasses
import functools
import re
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import bayesian_layers as bl
from bayesian_layers.models.bert.checkpoint import read_config
from bayesian_layers.training.methods import METHODS
from tests.manual.claims import CLAIMS

ROOT = Path(__file__).absolute().parents[2]
# These stand by themselves, as the README does. The other pages go on from the example in index.md.
GUIDES = (
    "tables",
    "photos",
    "text",
    "segmentation",
    "trained",
    "calibration",
    "serving",
    "monitoring",
    "distributed",
    "migrating",
)


def examples_in(page):
    return re.findall(r"```python\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)


PAGES = [page for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))] if examples_in(page)]


def run_and_check(example, title, names, capsys):
    """Runs the statements one by one. The comment on a bare expression is a claim, which must hold."""
    lines = example.splitlines()
    for statement in ast.parse(example).body:
        comment = lines[statement.end_lineno - 1].encode()[statement.end_col_offset :].decode().strip("# ")
        capsys.readouterr()
        if isinstance(statement, ast.Expr):
            value = eval(compile(ast.Expression(statement.value), title, "eval"), names)
            value = capsys.readouterr().out if ast.unparse(statement).startswith("print(") else value
            assert not comment or CLAIMS[comment](value, SimpleNamespace(**names)), f"{title}: {comment}"
        else:
            exec(compile(ast.Module([statement], []), title, "exec"), names)


def test_every_claim_is_still_made():
    examples = "".join(example for page in PAGES for example in examples_in(page))
    assert [claim for claim in CLAIMS if f"# {claim}\n" not in examples] == []


@pytest.mark.parametrize("name", GUIDES)
def test_a_guide_has_a_picture_and_asks_its_export(name):
    page = ROOT / f"docs/{name}.md"
    pictures = re.findall(r"!\[.+?\]\((.+?)\)", page.read_text(encoding="utf-8"))
    assert pictures and all((page.parent / picture).exists() for picture in pictures)
    assert "answer = serve(" in "".join(examples_in(page))


def test_every_method_is_explained():
    page = (ROOT / "docs/methods.md").read_text(encoding="utf-8")
    assert sorted(re.findall(r"^\| `(\S+)` \|", page, re.MULTILINE)) == sorted(METHODS.names())


@pytest.fixture(scope="module")
def shortened():
    fit = bl.BayesianModel.fit

    def overriding(function, **short):
        return lambda *args, **options: function(*args, **options | short)

    @functools.wraps(fit)
    def short_fit(self, x, *args, epochs=1, **options):
        if isinstance(x, np.ndarray) and "validation_split" not in options:
            # Keras would trace its step again for a shorter last batch.
            options.setdefault("batch_size", next(size for size in range(32, 0, -1) if len(x) % size == 0))
        return fit(self, x, *args, **options | {"epochs": min(epochs, 2), "verbose": 0})

    def first_block_only(*args):
        return dataclasses.replace(read_config(*args), num_hidden_layers=1)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(bl.BayesianModel, "fit", short_fit)
        patch.setitem(bl.models.bert.__globals__, "read_config", first_block_only)
        for module, name, short in [
            (bl.inference, "hmc", {"warmup": 2, "draws": 4, "leapfrog_steps": 2}),
            (bl.estimators, "BayesianRegressor", {"epochs": 2}),
            (bl.shift, "corrupted_sets", {"corruptions": ["fog"]}),
        ]:
            patch.setattr(module, name, overriding(getattr(module, name), **short))
        yield


@pytest.fixture(scope="module")
def common_names(shortened):
    names = {}
    exec(*examples_in(ROOT / "docs/index.md"), names)
    return names


@pytest.mark.filterwarnings("ignore:The chains may not")
@pytest.mark.parametrize(
    "page", [page for page in PAGES if page.stem not in ("index", "photos")], ids=lambda page: page.stem
)
def test_the_examples_run(page, common_names, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    names = {}
    if page.stem not in ("README", *GUIDES):
        network = common_names["plain_network"]()
        network.set_weights(common_names["model"].network.get_weights())
        names = common_names | {"model": bl.BayesianModel(network, "categorical")}
    for number, example in enumerate(examples_in(page), 1):
        run_and_check(example, f"{page.name}, example {number}", names, capsys)
    exported = re.findall(r'\.export\("(serving/.+?)"', "".join(examples_in(page)))
    assert sorted(exported) == sorted(str(path.parent) for path in Path().glob("**/saved_model.pb"))
