"""How examples and benchmarks publish a measurement. The folders of benchmarks link to this file."""

import argparse
import json
import os
import re
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path

from bayesian_layers._files import atomic_path
from bayesian_layers.experiments.provenance import describe_machine

ROOT = Path(__file__).resolve().parents[1]
DOCS = ROOT / "docs"


def run(main: Callable[..., object], data: str | None = None) -> None:
    """Calls `main(data, out)` with the paths from the command line. `data` is the help for the first."""
    parser = argparse.ArgumentParser(description=sys.modules[main.__module__].__doc__)
    if data:
        parser.add_argument("data", type=Path, help=data)
    parser.add_argument(
        "--out", type=Path, default=DOCS, help="where results/ and images/ go (default: docs)"
    )
    main(**vars(parser.parse_args()))


def markdown(header: Iterable[str], rows: Iterable[Sequence[str]]) -> str:
    titles = list(header)
    return "".join(f"| {' | '.join(line)} |\n" for line in (titles, ["---"] * len(titles), *rows))


def formatted(title: str, rows: Mapping[str, Mapping[str, float]], formats: Mapping[str, str]) -> str:
    """A table with the rows' names under `title`, and a column for each of `formats`."""
    lines = (
        [name, *(format(figures[key], form) if key in figures else "" for key, form in formats.items())]
        for name, figures in rows.items()
    )
    return markdown([title, *formats], lines)


def write_result(name: str, table: str, *arguments: str | Path, out: Path = DOCS) -> None:
    """Prints the table with its command and machine, and writes that to `out/results/NAME.txt`.

    A page in `out` shows the file between `<!-- results/NAME.txt -->` and `<!-- end -->`, and is updated too.

    Args:
        arguments: those with which the running script measures this table.
    """
    text = f"{table}\nMeasured by `{_command(arguments)}` on {describe_machine()}.\n"
    print(text, flush=True)
    _write(out / "results" / f"{name}.txt", text)
    show(name, text, out)


def write_figures(path: Path, figures: object) -> None:
    """Keeps the figures of a costly table in full, as JSON."""
    _write(path, json.dumps(figures, indent=1) + "\n")


def show(name: str, text: str, out: Path = DOCS) -> None:
    start, end = f"<!-- results/{name}.txt -->", "<!-- end -->"
    for page in out.glob("*.md"):
        before = page.read_text(encoding="utf-8")
        if place := re.search(f"{re.escape(start)}(.*?){end}", before, re.DOTALL):
            _write(page, f"{before[: place.start(1)]}\n\n{text}\n{before[place.end(1) :]}")


def _command(arguments: Iterable[str | Path]) -> str:
    """With no path of this machine."""
    script = Path(sys.argv[0]).resolve()
    words = ["python", script.relative_to(ROOT).as_posix() if script.is_relative_to(ROOT) else script.name]
    words += [one if isinstance(one, str) else "FOLDER" if one.is_dir() else one.name for one in arguments]
    if (onednn := os.environ.get("TF_ENABLE_ONEDNN_OPTS")) is not None:
        words.insert(0, f"TF_ENABLE_ONEDNN_OPTS={onednn}")
    return " ".join(words)


def _write(path: Path, text: str) -> None:
    with atomic_path(path) as staged:
        staged.write_text(text, encoding="utf-8")
