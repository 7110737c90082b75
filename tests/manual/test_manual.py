"""Every Python example of the README and the manual runs, with short training."""

import functools
import re
from pathlib import Path

import pytest

import bayesian_layers as bl

ROOT = Path(__file__).absolute().parents[2]


def examples_in(page):
    return re.findall(r"```python\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)


PAGES = [page for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))] if examples_in(page)]


@pytest.fixture(scope="module")
def shortened():
    fit, hmc = bl.BayesianModel.fit, bl.inference.hmc

    @functools.wraps(fit)
    def short_fit(self, *args, epochs=1, **options):
        return fit(self, *args, **options | {"epochs": min(epochs, 2), "verbose": 0})

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(bl.BayesianModel, "fit", short_fit)
        short = {"warmup": 2, "draws": 4, "leapfrog_steps": 2}
        patch.setattr(bl.inference, "hmc", lambda *args, **options: hmc(*args, **options | short))
        patch.setattr(
            bl.shift, "corrupted_sets", functools.partial(bl.shift.corrupted_sets, corruptions=["fog"])
        )
        yield


@pytest.fixture(scope="module")
def common_names(shortened):
    names = {}
    exec(*examples_in(ROOT / "docs/index.md"), names)
    return names


@pytest.mark.filterwarnings("ignore:The chains may not")
@pytest.mark.parametrize("page", [page for page in PAGES if page.stem != "index"], ids=lambda page: page.stem)
def test_the_examples_run(page, common_names, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {}
    if page.parent.name == "docs":  # The README must stand by itself.
        network = common_names["plain_network"]()
        network.set_weights(common_names["model"].network.get_weights())
        names = common_names | {"model": bl.BayesianModel(network, "categorical")}
    for number, example in enumerate(examples_in(page), 1):
        exec(compile(example, f"{page.name}, example {number}", "exec"), names)
    exported = re.findall(r'\.export\("(.+?)"', "".join(examples_in(page)))
    assert sorted(exported) == sorted(str(path.parent) for path in Path().glob("**/saved_model.pb"))
