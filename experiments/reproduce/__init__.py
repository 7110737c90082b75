"""`bayesian-layers reproduce`: published experiments, each one TOML file here, over the one runner."""

from pathlib import Path

FOLDER = Path(__file__).parent


def reproduction_names() -> list[str]:
    return sorted(path.stem for path in FOLDER.glob("*.toml"))
