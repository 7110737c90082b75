"""What the examples on real data share: their command line, and a table that they print and save."""

import argparse
from collections.abc import Callable, Mapping
from pathlib import Path

from _comparison import FIGURES


def run(main: Callable[[Path, Path], object], data: str) -> None:
    """Calls `main(data, out)` with the paths from the command line."""
    parser = argparse.ArgumentParser()
    parser.add_argument("data", type=Path, help=data)
    parser.add_argument("--out", type=Path, default=FIGURES, help="the folder for the table and the picture")
    arguments = parser.parse_args()
    main(arguments.data, arguments.out)


def write_table(
    path: Path, title: str, rows: Mapping[str, Mapping[str, float]], formats: Mapping[str, str]
) -> None:
    """A Markdown table with a column for each of `formats`."""
    lines = [[title, *formats], ["---"] * (1 + len(formats))]
    for name, figures in rows.items():
        lines.append(
            [name, *(format(figures[key], form) if key in figures else "" for key, form in formats.items())]
        )
    text = "".join(f"| {' | '.join(line)} |\n" for line in lines)
    print(text)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text, encoding="utf-8")
