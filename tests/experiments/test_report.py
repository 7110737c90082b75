"""The command's scores against the saved model's own predictions, and the report drawn from them."""

import base64
import copy
import html.parser
import io
import json

import keras
import numpy as np
import pandas as pd
import pytest
import scipy.ndimage
import scipy.special
import sklearn.metrics
from PIL import Image

import bayesian_layers as bl
from bayesian_layers.data import DataError, read_files
from bayesian_layers.experiments import cli
from bayesian_layers.experiments.config import Settings
from bayesian_layers.experiments.report import comparison_table, write_report
from bayesian_layers.experiments.report.findings import findings
from bayesian_layers.experiments.running.confident_errors import confident_mistakes
from bayesian_layers.experiments.running.demo import with_demo_inputs
from bayesian_layers.experiments.running.folder import ANSWERS, write_json
from bayesian_layers.experiments.scoring import check_scoring, describe_dataset, score
from bayesian_layers.experiments.scoring.answers import answers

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
    x, y = read_files(["digits"], wants="image", seed=0).test.arrays()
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
    assert "temperature gives" in findings(results)[2]
    assert "overlaps with that of rival" in findings(results)[2]
    rival["test"]["intervals"]["nll"] = [50, 60]
    assert "clear of every other" in findings(results)[2]


@pytest.mark.parametrize(
    ("auroc", "start"),
    [(0.819, "No method beats the plain network by 0.02"), (0.821, "temperature beats the plain network by")],
)
def test_the_first_finding_compares_each_auroc_with_the_plain_networks(run, auroc, start):
    results = copy.deepcopy(run[1])
    plain = results["methods"]["deterministic"] = copy.deepcopy(results["methods"]["temperature"])
    plain["ood"]["auroc"], results["methods"]["temperature"]["ood"]["auroc"] = 0.8, auroc
    first, *others = findings(results)
    assert first.startswith(start)
    assert f"{auroc} for temperature, against 0.800" in first
    assert len(others) == 2
    assert max(map(len, comparison_table(results, 80).splitlines())) <= 80


def test_the_demo_keeps_the_fingerprint_and_shows_the_surest_mistakes(run, tmp_path, linear_model):
    digits = read_files()
    settings, dataset = with_demo_inputs(Settings(), digits)
    assert dataset.fingerprint == digits.fingerprint
    x, y = dataset.train.arrays()
    kernel = 20 * np.linalg.lstsq(x, np.eye(10)[y], rcond=1e-3)[0]
    for name, scale in ("deterministic", 1), ("modest", 0.01):
        model = linear_model([scale * kernel], "categorical")
        write_json(tmp_path / name / ANSWERS, answers(model, dataset, settings.shift))
    letters, turned, _ = confident_mistakes(
        tmp_path, ["deterministic", "modest"], dataset, show_rows=settings.show_rows
    )

    x, y = dataset.test.arrays()
    x = scipy.ndimage.rotate(x.reshape(-1, 8, 8), 30, (1, 2), reshape=False, order=1, mode="grid-constant")
    p = scipy.special.softmax(x.reshape(-1, 64) @ kernel, 1)
    sureness = p.max(1) * (p.argmax(1) != y)
    assert turned.shares == pytest.approx({"deterministic": np.mean(sureness >= 0.9), "modest": 0})
    worst = turned.examples[0]
    picture = np.asarray(Image.open(io.BytesIO(base64.b64decode(worst.picture.split(",")[1]))))[..., 0]
    (row,) = np.flatnonzero(abs(x * 255 / 16 - picture).max((1, 2)) < 0.51)
    assert sureness[row] == pytest.approx(sureness.max(), abs=2e-6)  # Several are 1 after rounding.
    assert (worst.label, worst.answers[0][0]) == (str(y[row]), str(p[row].argmax()))
    assert (letters.rows, letters.examples[0].label) == (360, None)

    write_report(run[1], tmp_path / "report.html", [turned])
    assert Page(tmp_path / "report.html").links[0] == worst.picture


def test_a_mistake_on_a_text_is_shown_as_text_and_only_if_asked(run, tmp_path):
    np.savez(tmp_path / "texts.npz", x=[MARKUP] * 30, label=np.arange(30) % 2)
    dataset = read_files(tmp_path / "texts.npz", wants="text")
    found = {"label": [0, 1], "answer": [1, 1], "confidence": [0.95, 0.99]}
    write_json(tmp_path / "deterministic" / ANSWERS, {"test": found})
    for show_rows in False, True:
        mistakes = confident_mistakes(tmp_path, ["deterministic"], dataset, show_rows=show_rows)
        write_report(run[1], tmp_path / "report.html", mistakes)
        page = Page(tmp_path / "report.html")
        assert (page.text.count(MARKUP), page.text.count("Row 1")) == (show_rows, not show_rows)
        assert "script" not in page.tags


def test_the_demo_shows_no_rows_that_the_user_gave(run):
    assert not run[1]["config"]["show_rows"]


def test_regression_under_a_shift_by_column(tmp_path, linear_model):
    year, x = np.arange(300), np.random.default_rng(0).normal(size=300)
    table = pd.DataFrame({"year": year, "x": x, "price": 2 * x + np.where(year < 240, 0.5, 3)})
    table.to_csv(tmp_path / "sales.csv", index=False)
    dataset = read_files([str(tmp_path / "sales.csv")], split_by="year")
    entry = score(linear_model([[[2.0]]], bl.likelihoods.Gaussian(1.0)), dataset)
    assert [
        entry[group][name] for group in ("test", "shift") for name in ("rmse", "coverage_90")
    ] == pytest.approx([0.5, 1, 3, 0], abs=1e-4)
    results = {"config": {}, "data": describe_dataset(dataset), "methods": {"exact": entry}}
    write_report(json.loads(json.dumps(results, allow_nan=False)), tmp_path / "report.html")
    text = Page(tmp_path / "report.html").text
    assert "they are too wide" in text
    assert "RMSE goes from 0.5000 to 3.000" in text
    results["data"]["rows"]["test"] = 10  # Ten hits in ten are no surprise at 90%.
    assert "within chance of 90%" in findings(results)[2]
    with pytest.raises(DataError, match="--split-by"):
        check_scoring(dataset, shift="corruptions")
