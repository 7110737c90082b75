"""`checksums.json`: the SHA-256 of each file that a run has written in a folder, and may use again."""

import hashlib
import json
from pathlib import Path

from bayesian_layers._files import atomic_path

FILE_NAME = "checksums.json"


def digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _stored(folder: Path) -> dict[str, str]:
    try:
        stored = json.loads((folder / FILE_NAME).read_bytes())
    except (OSError, ValueError, RecursionError):
        return {}
    return stored if isinstance(stored, dict) else {}


def recorded(folder: Path, name: str) -> dict[str, str]:
    """The checksum of the file `name`, or those of the files below it."""
    return {file: value for file, value in _stored(folder).items() if f"{file}/".startswith(f"{name}/")}


def record(folder: Path, *names: str) -> None:
    """Notes what these files or sub-folders hold now."""
    stored = _stored(folder)
    for name in names:
        for file in recorded(folder, name):
            stored.pop(file, None)
        for path in (folder / name, *sorted((folder / name).rglob("*"))):
            if path.is_file():
                stored[path.relative_to(folder).as_posix()] = digest(path)
    if stored != _stored(folder):
        with atomic_path(folder / FILE_NAME) as scratch:
            scratch.write_text(json.dumps(stored, indent=1) + "\n", encoding="utf-8")


def differs(folder: Path, name: str) -> bool:
    """Whether `name` was recorded, and has since changed or gone. Versions 0.1 and 0.2 recorded nothing."""
    files = recorded(folder, name).items()
    return any(not (folder / file).is_file() or digest(folder / file) != value for file, value in files)
