"""The `--out` folder. It belongs to one set of settings, and is locked while a run writes to it."""

import contextlib
import json
import shutil
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from bayesian_layers._files import atomic_path
from bayesian_layers.experiments.config import RunError, Settings

ANSWERS, TRAINING = "answers.json", "training.json"
_IDENTITY = "run.json"


def write_json(path: Path, content: Any) -> None:
    with atomic_path(path) as scratch:
        scratch.write_text(json.dumps(content, indent=1, allow_nan=False) + "\n", encoding="utf-8")


def read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_text(encoding="utf-8"))
    except ValueError as error:
        raise RunError(
            f"Cannot read {path} ({error}). It is damaged: delete it, and repeat the command."
        ) from error


def stored_fingerprint(out: Path) -> str | None:
    """The fingerprint of the data that the folder's run was started with."""
    return _read_identity(out).get("data") if (out / _IDENTITY).is_file() else None


def predates_splitters(out: Path) -> bool:
    """Whether the folder holds a run of version 0.1 or 0.2, which split the rows as the files had them."""
    return (out / _IDENTITY).is_file() and "split" not in _read_identity(out)


def _read_identity(out: Path) -> dict[str, Any]:
    try:
        return read_json(out / _IDENTITY)
    except RunError as error:
        raise RunError(
            f"{out / _IDENTITY} is damaged, so the run's settings are unknown. Restore it, or choose "
            "another --out."
        ) from error


@contextlib.contextmanager
def claimed(settings: Settings, fingerprint: str) -> Iterator[None]:
    """Creates and locks the folder. Raises if it holds another run, or files that would be overwritten."""
    out = settings.folder
    if out.exists() and not out.is_dir():
        raise RunError(f"Expected --out to be a folder; {out} is a file.")
    identity = json.loads(json.dumps({"format": 1, "data": fingerprint, **settings.identity}))
    out.mkdir(parents=True, exist_ok=True)
    with _locked(out):
        if (out / _IDENTITY).exists():
            _refuse_other_settings(out, identity)
        elif taken := [n for n in ("results.json", "report.html", *settings.method) if (out / n).exists()]:
            raise RunError(f"{out / taken[0]} exists and is not part of a run. Choose another --out.")
        else:
            write_json(out / _IDENTITY, identity | {"split": "by value"})
        for folder in out, *(out / method for method in settings.method):
            for leftover in list(folder.glob(".partial-*" if folder == out else "**/.partial-*")):
                shutil.rmtree(leftover, ignore_errors=True)  # What a kill during a save left behind.
        yield


def _refuse_other_settings(out: Path, identity: dict[str, Any]) -> None:
    def shown(value: Any) -> str:
        return "unset" if value is None else json.dumps(value)

    # A flag added since the folder was written counts as having had its default.
    before = json.loads(json.dumps(Settings().identity)) | _read_identity(out)
    changes = [
        f"--{name.replace('_', '-')} was {shown(before.get(name))}, now {shown(value)}"
        for name, value in identity.items()
        if name != "data" and before.get(name) != value
    ]
    if changes or before.get("data") != identity["data"]:
        raise RunError(
            f"{out} holds a run with other settings: {'; '.join(changes) or 'the data differs'}. "
            "Repeat its command to resume it, or choose another --out."
        )


@contextlib.contextmanager
def _locked(out: Path) -> Iterator[None]:
    """A lock that the system drops when the process dies, however it dies."""
    with (out / ".lock").open("w") as lock:
        if sys.platform != "win32":
            import fcntl

            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise RunError(f"Another run is writing to {out}. Wait, or choose another --out.") from None
            except OSError:  # Some network file systems have no locks.
                pass
        yield
