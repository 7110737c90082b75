"""`bayesian-layers monitor`, on one small run."""

import shutil

import numpy as np
import pandas as pd
import pytest

from bayesian_layers.experiments.cli import main
from tests.traces import traces

NAME = "<b>size</b>"


def write(path, rows, seed, *, shift=0.0, flipped=False, labels=True):
    random = np.random.default_rng(seed)
    frame = pd.DataFrame(
        {NAME: random.normal(shift, 1, rows), "town": random.choice(["Oslo", "Bergen"], rows)}
    )
    frame["band"] = np.where((frame[NAME] + random.normal(0, 0.3, rows) > 0) != flipped, "high", "low")
    frame.drop(columns=[] if labels else "band").to_csv(path, index=False)
    return str(path)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("monitored")
    flags = [
        "run",
        "--data",
        write(folder / "train.csv", 2500, 0),
        "--method",
        "deterministic",
        "--epochs",
        "3",
    ]
    flags += ["--out", str(folder / "run")]
    assert main(flags) == 0
    return folder / "run" / "deterministic", flags


def test_a_line_for_each_file_a_page_and_a_status(run, tmp_path, capsys):
    method, page = str(run[0]), run[0] / "monitor.html"
    quiet, moved = write(tmp_path / "a.csv", 400, 1), write(tmp_path / "b.csv", 400, 2, shift=2, labels=False)
    frame = pd.read_csv(quiet)
    frame.assign(band=frame["band"].mask(frame.index % 2 == 0)).to_csv(quiet, index=False)
    capsys.readouterr()
    assert main(["monitor", method, quiet]) == 0
    assert capsys.readouterr().out.startswith(f"{quiet}: no alarm; 400 rows; estimated accuracy")
    assert "No need to act." in page.read_text()

    assert main(["monitor", method, quiet, moved, "--false-alarm-rate", "0.001"]) == 3
    first, second = capsys.readouterr().out.splitlines()
    assert "NLL" in first and "NLL" not in second and "ALARM inputs;" in second and f"moved: {NAME}" in second
    text = page.read_text()
    assert "Act: the inputs have moved, since b.csv." in text and "at most 0.1%" in text
    assert NAME not in text and "&lt;b&gt;size" in text
    values = [*pd.read_csv(run[0].parents[1] / "train.csv")[NAME][:200], *frame[NAME][:50]]
    for file in page, run[0] / "reference.npz":
        assert traces(file, {str(mark): mark for mark in (tmp_path, run[0].parents[1], *values)}) == {}

    wrong, out = write(tmp_path / "c.csv", 400, 3, flipped=True), tmp_path / "page.html"
    assert main(["monitor", method, wrong, "--out", str(out)]) == 3
    assert "Act now: the model&#39;s errors have grown, since c.csv." in out.read_text()


def test_it_replaces_no_other_file_and_counts_none_twice(run, tmp_path, capsys):
    file = write(tmp_path / "a.csv", 50, 1)
    assert main(["monitor", str(run[0]), file, "--out", file]) == 1
    assert "is not a page of this command" in capsys.readouterr().err
    assert main(["monitor", str(run[0]), file, file]) == 1
    assert "Expected each file once" in capsys.readouterr().err


def test_a_run_with_no_reference_gets_one_without_training(run, tmp_path, capsys):
    shutil.copytree(run[0].parent, tmp_path / "run")
    method, file = tmp_path / "run" / "deterministic", write(tmp_path / "a.csv", 50, 1)
    for name in "reference.npz", "checksums.json":
        (method / name).unlink()
    assert main(["monitor", str(method), file]) == 1
    assert "Repeat the `run` command" in capsys.readouterr().err
    assert main([*run[1][:-1], str(tmp_path / "run")]) == 0
    assert "is already trained" in capsys.readouterr().out
    assert main(["monitor", str(method), file]) == 0
