"""The command's scores against the saved model's own predictions, and the report drawn from them."""

import base64
import copy
import html.parser
import io
import json
from unittest import mock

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
from bayesian_layers.experiments.report.comparison import NLL
from bayesian_layers.experiments.report.findings import findings
from bayesian_layers.experiments.report.pictures import pictures
from bayesian_layers.experiments.running.confident_errors import confident_mistakes
from bayesian_layers.experiments.running.demo import with_demo_inputs
from bayesian_layers.experiments.running.folder import ANSWERS, write_json
from bayesian_layers.experiments.scoring import check_scoring, describe_dataset, score
from bayesian_layers.experiments.scoring.answers import answers

SLOPES = {"far": 1.65, "near": 1.75}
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


def test_the_verdict_follows_the_paired_interval(tmp_path, linear_model):
    x = np.random.default_rng(0).normal(size=(2, 2000))
    np.savez(tmp_path / "line.npz", x=x[0, :, None], label=2 * x[0] + x[1])
    dataset = read_files([str(tmp_path / "line.npz")])
    models = {name: linear_model([[[slope]]], bl.likelihoods.Gaussian(1.0)) for name, slope in SLOPES.items()}
    methods = {name: score(model, dataset) for name, model in models.items()}
    results = json.loads(json.dumps({"config": {}, "data": describe_dataset(dataset), "methods": methods}))
    table = bl.evaluation.compare(*models.values(), *dataset.test.arrays(), resamples=200)
    interval = NLL.difference(*results["methods"].values())
    assert interval == pytest.approx(tuple(table.loc["nll", ["lower", "upper"]]), abs=1e-5)
    assert "near gives" in findings(results)[0]
    assert "over every other method is more than the luck" in findings(results)[0]
    del results["methods"]["far"]["paired"]  # As an earlier release scored it. Their intervals overlap.
    assert "lead over far may be chance" in findings(results)[0]
    del results["methods"]["near"]["test"]["nll"]  # As an infinite one is stored.
    assert "far has an NLL of" in findings(results)[0]
    del results["methods"]["far"]["test"]["nll"]
    assert "is infinite" in findings(results)[0]


def test_the_class_distance_is_drawn_on_a_linear_axis(run):
    """Most of its values are negative, and a logarithmic axis would put those all in one bar."""
    results = copy.deepcopy(run[1])
    entry = results["methods"]["temperature"]
    entry["ood"]["score"] = "class-distance"
    entry["curves"]["ood"] = {"test": [-2.8, -1.7], "ood": [-0.4, 0.1]}
    with mock.patch.object(bl.plots, "ood_histogram", wraps=bl.plots.ood_histogram) as drawn:
        pictures(results | {"methods": {"temperature": entry}}, None)
    assert drawn.call_args.kwargs["log"] is False


def test_a_small_gain_in_auroc_counts_only_if_it_is_steady(run):
    results = copy.deepcopy(run[1])
    plain = results["methods"]["deterministic"] = copy.deepcopy(results["methods"]["temperature"])
    plain["ood"]["auroc"], results["methods"]["temperature"]["ood"]["auroc"] = 0.8, 0.805
    first, *others = findings(results)
    assert first.startswith("temperature beats the plain network")
    assert "0.805 for temperature, against 0.800" in first
    assert len(others) == 2
    assert max(map(len, comparison_table(results, 80).splitlines())) <= 80
    plain["ood"]["auroc"], plain["paired"]["auroc"]["errors"] = 0.77, [0.03, -0.03] * 100
    assert findings(results)[0].startswith("No method beats the plain network")


@pytest.mark.parametrize(("rows", "reading"), [(17, "too few rows to tell"), (1700, "overconfident")])
def test_few_rows_give_no_verdict(rows, reading):
    test = {"nll": 0.7, "accuracy": 12 / 17, "intervals": {"nll": [0.69, 0.71], "accuracy": [0.7, 0.71]}}
    entry = {"test": test, "curves": {"reliability": {"confidence": [0.81], "rows": [rows]}}}
    data = {"task": "classification", "rows": {"test": rows}}
    ranking, calibration = findings({"config": {}, "data": data, "methods": {"a": entry, "b": entry}})
    assert reading in calibration
    assert ("too few rows to rank" in ranking) == (rows == 17)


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
    assert "too few rows to tell" in findings(results)[2]
    with pytest.raises(DataError, match="--split-by"):
        check_scoring(dataset, shift="corruptions")


def test_scoring_again_keeps_the_figures_whose_flags_are_not_repeated(tmp_path):
    random, labels = np.random.default_rng(0), np.arange(40) % 2
    for name in "data", "test", "ood":
        np.savez(
            tmp_path / f"{name}.npz", image=random.integers(0, 255, (40, 8, 8, 1), "uint8"), label=labels
        )
    np.savez(tmp_path / "votes.npz", counts=1 + 3 * np.eye(2, dtype=int)[labels])
    flags = [
        word for name in ("data", "test", "ood") for word in (f"--{name}", str(tmp_path / f"{name}.npz"))
    ]
    flags += ["--method", "deterministic", "--model", "mlp", "--epochs", "1", "--out", str(tmp_path / "run")]

    def scores(*more):
        assert not cli.main(["run", *flags, *more])
        return json.loads((tmp_path / "run/deterministic/scores.json").read_text())

    first = scores("--extra-scores", "", "--shift", "rotation", "--label-counts", str(tmp_path / "votes.npz"))
    second = scores("--extra-scores", "knn")
    assert second["scored_with"] == first["scored_with"] | {"extra_scores": ["knn"]}
    assert second["shift"] == first["shift"]
    assert second["test"]["human_cross_entropy"] == first["test"]["human_cross_entropy"]
