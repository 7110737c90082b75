"""The `--out` folder. It belongs to one set of settings, and is locked while a run writes to it."""

import contextlib
import hashlib
import json
import shutil
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from bayesian_layers._files import atomic_path
from bayesian_layers.experiments.config import STORED_IF_SET, RunError, Settings
from bayesian_layers.experiments.running import checksums
from bayesian_layers.experiments.running.sharing import file_name

MODEL, SCORES, VERSIONS = "model.keras", "scores.json", "versions"
ANSWERS, TRAINING, HELD_OUT = "answers.json", "training.json", "held_out.json"
REFERENCE = "reference.npz"  # For `bayesian-layers monitor`.
DEVICE_FILES = {"litert": "model.tflite", "onnx": "model.onnx"}
_IDENTITY = "run.json"


def version(out: Path) -> int:
    """Earlier ones are in `versions/N`, and their exports in `METHOD/serving/N`."""
    return (whole_json(out / _IDENTITY) or {}).get("version", 1)


def serving(method_folder: Path) -> str:
    return f"serving/{version(method_folder.parent)}"


def _encoded(content: Any) -> bytes:
    return (json.dumps(content, indent=1, allow_nan=False) + "\n").encode()


def write_json(path: Path, content: Any, *, reused: bool = True) -> None:
    """A file that a later run will read gets a checksum."""
    with atomic_path(path) as scratch:
        scratch.write_bytes(_encoded(content))
    if reused:
        checksums.record(path.parent, path.name)


def was_written(path: Path, content: Any) -> bool:
    """Whether the checksum shows that the file had this content."""
    checksum = checksums.recorded(path.parent, path.name).get(path.name)
    return checksum == hashlib.sha256(_encoded(content)).hexdigest()


def whole_json(path: Path) -> dict[str, Any] | None:
    """The file's content. None if it is missing or damaged."""
    try:
        content = json.loads(path.read_bytes())
    except (FileNotFoundError, NotADirectoryError, ValueError, RecursionError):
        return None
    return content if isinstance(content, dict) and not checksums.differs(path.parent, path.name) else None


def read_json(path: Path) -> Any:
    if (content := whole_json(path)) is None:
        raise RunError(f"{path} is damaged or missing. Delete what is left of it, and repeat the command.")
    return content


def stored_fingerprint(out: Path) -> str | None:
    """The fingerprint of the data that the folder's run was started with."""
    return (whole_json(out / _IDENTITY) or {}).get("data")


def predates_splitters(out: Path) -> bool:
    """Whether the folder holds a run of version 0.1 or 0.2, which split the rows as the files had them."""
    return (stored := whole_json(out / _IDENTITY)) is not None and "split" not in stored


@contextlib.contextmanager
def claimed(settings: Settings, fingerprint: str, make_way: Callable[[], int] = int) -> Iterator[None]:
    """Creates and locks the folder. Raises if it holds another run, or files that would be overwritten.

    Args:
        make_way: is called if only the data has changed, and gives a new version's number, or 0.
    """
    out = settings.folder
    if out.exists() and not out.is_dir():
        raise RunError(f"Expected --out to be a folder; {out} is a file.")
    identity = json.loads(json.dumps({"format": 1, "data": fingerprint, **settings.identity}))
    out.mkdir(parents=True, exist_ok=True)
    with _locked(out):
        if (before := whole_json(out / _IDENTITY)) is not None:
            if before.get("data") != fingerprint:
                _refuse_other_settings(out, before, identity | {"data": before.get("data")})
                if number := make_way():
                    write_json(out / _IDENTITY, before := before | {"data": fingerprint, "version": number})
            _refuse_other_settings(out, before, identity)
        else:
            _write_identity(settings, _by_name(identity) | {"split": "by value"})
        for folder in out, *(out / method for method in settings.method):
            for leftover in list(folder.glob(".partial-*" if folder == out else "**/.partial-*")):
                shutil.rmtree(leftover, ignore_errors=True)  # What a kill during a save left behind.
        yield


def _by_name(identity: dict[str, Any]) -> dict[str, Any]:
    """A pretrained model's folder may move. Its weights are part of the data's fingerprint."""
    return identity | {"pretrained": file_name(str(identity["pretrained"]))}


def _write_identity(settings: Settings, identity: dict[str, Any]) -> None:
    """Begins a run, or restores its `run.json` if the checksum shows that these were its settings."""
    out, path = settings.folder, settings.folder / _IDENTITY
    numbers = [
        int(one.name)
        for one in (*out.glob("*/serving/*"), *out.glob(f"{VERSIONS}/*"))
        if one.name.isdecimal()
    ]
    later = [identity | {"version": number + step} for number in numbers for step in (0, 1)]
    found = path.read_bytes() if path.exists() else None
    identity = next((one for one in later if was_written(path, one) or _encoded(one) == found), identity)
    if was_written(path, identity):
        print(f"{path} was damaged or missing, and is written again.", flush=True)
    elif found is None:
        if taken := [n for n in ("results.json", "report.html", *settings.method) if (out / n).exists()]:
            raise RunError(f"{out / taken[0]} exists and is not part of a run. Choose another --out.")
    elif found != _encoded(identity):  # Else it is the checksum that is damaged.
        raise RunError(
            f"{path} is damaged, so the run's settings are unknown. Restore it, repeat the command that "
            "began the run, or choose another --out."
        )
    write_json(path, identity)


def _refuse_other_settings(out: Path, before: dict[str, Any], identity: dict[str, Any]) -> None:
    def shown(value: Any) -> str:
        return "unset" if value is None else json.dumps(value)

    # A flag added since the folder was written counts as having had its default.
    before = _by_name(json.loads(json.dumps(Settings().identity)) | before)
    changes = [
        f"--{name.replace('_', '-')} was {shown(before.get(name))}, now {shown(value)}"
        for name, value in (dict.fromkeys(STORED_IF_SET) | _by_name(identity)).items()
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
