from pathlib import Path

from tests.manual.test_manual import ROOT, examples_in


def test_the_guide_to_photos_runs(hub, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {}
    exec(*examples_in(ROOT / "docs/photos.md"), names)
    answers = names["model"].predict(names["photos"][200:])
    assert (answers["mean"].argmax(1) == names["labels"][200:]).mean() > 0.6
    assert answers["is_ood"].sum() in (4, 5) and Path("serving/photos/1/saved_model.pb").exists()
