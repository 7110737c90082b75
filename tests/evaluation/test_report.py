"""The command's scores against the saved model's own predictions, and the report drawn from them."""

import copy
import html.parser
import json

import keras
import numpy as np
import pandas as pd
import pytest
import sklearn.metrics

import bayesian_layers as bl
from bayesian_layers.experiments import cli
from bayesian_layers.experiments.data import DataError, load_problem
from bayesian_layers.experiments.report import comparison_table, write_report
from bayesian_layers.experiments.report.findings import findings
from bayesian_layers.experiments.scoring import check_scoring, describe, score

MARKUP = "<script>alert(1)</script> {{ 7 * 7 }} $\\x$ 猫"


class Page(html.parser.HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.links, self.text = [], [], ""
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.links += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self.text += data


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    out = tmp_path_factory.mktemp("report")
    noise = np.random.default_rng(0).uniform(0, 16, (60, 8, 8, 1)).astype("float32")
    np.savez(out / "noise.npz", image=noise, label=np.zeros(60, int))
    flags = [
        "--method",
        "temperature",
        "--augmix",
        "--shift",
        "--shift-rows",
        "60",
        "--epochs",
        "4",
        "--ood",
        str(out / "noise.npz"),
    ]
    assert not cli.main(["run", *flags, "--out", str(out / "run")])
    return out / "run", json.loads((out / "run" / "results.json").read_text()), noise


def test_results_are_those_of_the_saved_model(run):
    out, results, noise = run
    entry, model = (
        results["methods"]["temperature"],
        keras.models.load_model(out / "temperature" / "model.keras"),
    )
    assert [type(stage).__name__ for stage in model.stages] == ["Temperature"]
    x, y = load_problem(["digits"], wants="image", seed=0).test.arrays()
    p, strange = model.predict(x)["mean"], model.predict(noise)["mean"]
    assert entry["test"]["accuracy"] == pytest.approx(np.mean(p.argmax(-1) == y))
    assert entry["test"]["nll"] == pytest.approx(sklearn.metrics.log_loss(y, p), rel=1e-4)
    truth, doubt = np.arange(len(y) + 60) >= len(y), 1 - np.concatenate([p, strange]).max(-1)
    assert entry["ood"]["score"] == "confidence"
    assert entry["ood"]["auroc"] == pytest.approx(sklearn.metrics.roc_auc_score(truth, doubt), abs=1e-4)
    assert entry["ood"]["aupr"] == pytest.approx(
        sklearn.metrics.average_precision_score(truth, doubt), abs=1e-4
    )
    assert {"knn", "relative-mahalanobis", "energy"} < set(entry["ood"]["scores"])
    clean, *shifted = (figures["accuracy"] for figures in entry["shift"]["by_severity"].values())
    assert clean == pytest.approx(np.mean(p[:60].argmax(-1) == y[:60]))
    assert 0.5 < entry["shift"]["accuracy"] == pytest.approx(np.mean(shifted))
    assert shifted[-1] < shifted[0]
    assert len(entry["shift"]["by_corruption"]) == 15


def test_the_page_opens_with_the_table_stands_alone_and_keeps_names_as_text(run, tmp_path):
    results = copy.deepcopy(run[1])
    results["data"] |= {"name": MARKUP, "target": MARKUP, "class_names": [MARKUP] * 10, "notes": [MARKUP]}
    write_report(results, tmp_path / "report.html")
    page = Page(tmp_path / "report.html")
    assert page.tags.index("table") < page.tags.index("h2") < page.tags.index("img")
    assert "script" not in page.tags
    assert page.text.count(MARKUP) == 14
    assert len(page.links) == 6
    assert all(link.startswith("data:image/svg+xml") for link in page.links)
    accuracy = f"{results['methods']['temperature']['test']['accuracy']:.2%}"
    assert accuracy in page.text
    assert accuracy in comparison_table(results)


def test_the_verdict_claims_no_more_than_the_intervals_allow(run):
    results = copy.deepcopy(run[1])
    leader = results["methods"]["temperature"]
    rival = results["methods"]["rival"] = copy.deepcopy(leader)
    rival["test"]["nll"] += 0.01
    assert "temperature gives" in findings(results)[0]
    assert "overlaps with that of rival" in findings(results)[0]
    rival["test"]["intervals"]["nll"] = [50, 60]
    assert "clear of every other" in findings(results)[0]


def test_regression_under_a_shift_by_column(tmp_path, linear_model):
    year, x = np.arange(300), np.random.default_rng(0).normal(size=300)
    table = pd.DataFrame({"year": year, "x": x, "price": 2 * x + np.where(year < 240, 0.5, 3)})
    table.to_csv(tmp_path / "sales.csv", index=False)
    problem = load_problem([str(tmp_path / "sales.csv")], split_by="year")
    entry = score(linear_model([[[2.0]]], bl.likelihoods.Gaussian(1.0)), problem)
    assert [
        entry[group][name] for group in ("test", "shift") for name in ("rmse", "coverage_90")
    ] == pytest.approx([0.5, 1, 3, 0], abs=1e-4)
    results = {"config": {}, "data": describe(problem), "methods": {"exact": entry}}
    write_report(json.loads(json.dumps(results, allow_nan=False)), tmp_path / "report.html")
    text = Page(tmp_path / "report.html").text
    assert "they are too wide" in text
    assert "Under shift its RMSE is 3.000" in text
    results["data"]["rows"]["test"] = 10  # Ten hits in ten are no surprise at 90%.
    assert "within chance of 90%" in findings(results)[1]
    with pytest.raises(DataError, match="--split-by"):
        check_scoring(problem, shift="corruptions")
