"""Keeps each row's features on disk, so that a frozen backbone sees a row only once."""

import contextlib
import hashlib
import os
import sqlite3
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

Compute = Callable[[np.ndarray], np.ndarray]

_CHECKSUM_BYTES = 4


def cache_folder() -> Path:
    return Path(os.environ.get("KERAS_HOME", "~/.keras"), "bayesian_layers", "features").expanduser()


def _row_key(row: Any) -> bytes:
    content = row if isinstance(row, bytes) else repr(row.shape).encode() + row.tobytes()
    return hashlib.sha256(content).digest()


def _checksum(key: bytes, features: bytes) -> bytes:
    return zlib.crc32(key + features).to_bytes(_CHECKSUM_BYTES)


class _Store:
    """Features by key, in an SQLite file. SQLite does not notice a changed value, so each has a checksum."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._database = sqlite3.connect(path, timeout=60)

    def read(self, keys: list[bytes]) -> dict[bytes, bytes]:
        """Those that are there and whole."""
        found = {}
        for key in keys:
            for (stored,) in self._execute("SELECT CAST(features AS BLOB) FROM rows WHERE row = ?", [key]):
                if stored and stored.endswith(_checksum(key, features := stored[:-_CHECKSUM_BYTES])):
                    found[key] = features
        return found

    def write(self, new: dict[bytes, bytes]) -> None:
        values = [part for key, one in new.items() for part in (key, one + _checksum(key, one))]
        self._execute(f"INSERT OR REPLACE INTO rows VALUES {','.join(['(?, ?)'] * len(new))}", values)

    def close(self) -> None:
        self._database.close()

    def _execute(self, statement: str, values: list[bytes]) -> list[Any]:
        """Starts a new file if this one is damaged."""

        def attempt() -> list[Any]:
            with self._database as database:
                database.execute("PRAGMA synchronous = OFF")  # What a power cut spoils is computed again.
                database.execute("CREATE TABLE IF NOT EXISTS rows (row BLOB PRIMARY KEY, features BLOB)")
                return database.execute(statement, values).fetchall()

        try:
            return attempt()
        except (sqlite3.Error, UnicodeDecodeError) as error:
            if getattr(error, "sqlite_errorcode", None) in (sqlite3.SQLITE_BUSY, sqlite3.SQLITE_FULL):
                raise
        self.close()
        self._path.unlink(missing_ok=True)
        self._database = sqlite3.connect(self._path, timeout=60)
        return attempt()


@contextlib.contextmanager
def cached(compute: Compute, key: str) -> Iterator[Compute]:
    """Gives `compute`, remembering its results in the file of `key`. What is damaged is computed again.

    A row is known by its content. So other splits of the same data, a folder with a few more photos and a run
    that was killed all reuse what is there.
    """
    path = cache_folder() / f"{key}.sqlite"
    path.parent.mkdir(parents=True, exist_ok=True)

    def remembering(rows: np.ndarray) -> np.ndarray:
        keys = [_row_key(row) for row in rows]
        known = store.read(keys)
        if missing := [place for place, one in enumerate(keys) if one not in known]:
            values = compute(rows[missing]).astype("<f4")
            new = {keys[place]: one.tobytes() for place, one in zip(missing, values, strict=True)}
            store.write(new)
            known |= new
        return np.stack([np.frombuffer(known[one], "<f4") for one in keys])

    try:
        with contextlib.closing(_Store(path)) as store:
            yield remembering
    except sqlite3.Error as error:
        raise OSError(f"Cannot use the cache of features {path} ({error}). It is safe to delete.") from error
