"""The wheel, built from the sdist and installed away from the checkout."""

import ast
import email
import importlib.metadata
import os
import re
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).absolute().parents[2]


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    source = tmp_path_factory.mktemp("source") / "checkout"
    leftovers = shutil.ignore_patterns(".*", "*.egg-info", "__pycache__", "runs", "dist", "bazel-*")
    shutil.copytree(ROOT, source, symlinks=True, ignore=leftovers)
    subprocess.run([sys.executable, "-m", "build", source], check=True, capture_output=True)
    return next((source / "dist").glob("*.whl"))


def test_it_holds_every_source_file_under_one_name(wheel):
    held = {name for name in zipfile.ZipFile(wheel).namelist() if ".dist-info/" not in name}
    expected = {
        Path(folder, name).relative_to(ROOT).as_posix()
        for folder, _, names in os.walk(ROOT / "bayesian_layers", followlinks=True)
        for name in names
        if not name.endswith(".pyc")
    }
    assert held == expected


def test_every_import_is_declared(wheel):
    def canonical(name):
        return re.sub(r"[-_.]+", "-", name).lower()

    archive = zipfile.ZipFile(wheel)
    metadata = email.message_from_bytes(archive.read(next(n for n in archive.namelist() if "METADATA" in n)))
    lines = [line for line in metadata.get_all("Requires-Dist") if '"dev"' not in line]
    declared = {canonical(re.match(r"[\w.-]+", line).group()) for line in lines}
    imported = set()
    for name in (name for name in archive.namelist() if name.endswith(".py")):
        for node in ast.walk(ast.parse(archive.read(name))):
            if isinstance(node, ast.Import):
                imported |= {alias.name.split(".")[0] for alias in node.names}
            elif isinstance(node, ast.ImportFrom) and not node.level:
                imported.add(node.module.split(".")[0])
    owners = importlib.metadata.packages_distributions()
    outside = imported - sys.stdlib_module_names - {"bayesian_layers"}
    assert {
        name for name in outside if declared.isdisjoint(map(canonical, owners.get(name, [name])))
    } == set()


def test_the_installed_command_runs_beside_a_models_py(wheel, tmp_path):
    site, work = tmp_path / "site", tmp_path / "work"
    subprocess.run(
        [sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--target", site, wheel], check=True
    )
    work.mkdir()
    for name in ("models.py", "experiments.py"):
        (work / name).write_text("raise SystemExit('a file of the user was imported')")

    def command(*arguments, **environment):
        environment = {**os.environ, "PYTHONPATH": f"{site}{os.pathsep}{work}", **environment}
        environment.pop("TF_CPP_MIN_LOG_LEVEL", None)
        line = [site / "bin" / "bayesian-layers", *arguments]
        return subprocess.run(line, cwd=work, env=environment, capture_output=True, text=True)

    helped = command("--help", PYTHONVERBOSE="1")
    assert helped.returncode == 0 and str(site / "bayesian_layers") in helped.stderr
    assert "import 'tensorflow'" not in helped.stderr
    ran = command("run", "--data", "digits", "--method", "deterministic", "--epochs", "1", "--out", "out")
    assert ran.returncode == 0, ran.stderr
    assert not re.search(r"cuda|oneDNN|absl|WARNING", ran.stdout + ran.stderr, re.IGNORECASE)
    assert (work / "out" / "report.html").exists() and (work / "out/deterministic/serving/1").is_dir()
