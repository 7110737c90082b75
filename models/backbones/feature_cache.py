"""Keeps each row's features on disk, so that a frozen backbone sees a row only once."""

import contextlib
import hashlib
import os
import sqlite3
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

Compute = Callable[[np.ndarray], np.ndarray]


def cache_folder() -> Path:
    return Path(os.environ.get("KERAS_HOME", "~/.keras"), "bayesian_layers", "features").expanduser()


def _row_key(row: Any) -> bytes:
    content = row if isinstance(row, bytes) else repr(row.shape).encode() + row.tobytes()
    return hashlib.sha256(content).digest()


@contextlib.contextmanager
def cached(compute: Compute, key: str) -> Iterator[Compute]:
    """Gives `compute`, remembering its results in the file of `key`.

    A row is known by its content. So other splits of the same data, a folder with a few more photos and a run
    that was killed all reuse what is there.
    """
    path = cache_folder() / f"{key}.sqlite"
    path.parent.mkdir(parents=True, exist_ok=True)

    def remembering(rows: np.ndarray) -> np.ndarray:
        keys = [_row_key(row) for row in rows]
        query = f"SELECT row, features FROM rows WHERE row IN ({','.join('?' * len(keys))})"
        known = dict(database.execute(query, keys))
        if missing := [place for place, one in enumerate(keys) if one not in known]:
            values = compute(rows[missing]).astype("<f4")
            new = {keys[place]: one.tobytes() for place, one in zip(missing, values, strict=True)}
            with database:
                database.executemany("INSERT OR REPLACE INTO rows VALUES (?, ?)", new.items())
            known |= new
        return np.stack([np.frombuffer(known[one], "<f4") for one in keys])

    try:
        with contextlib.closing(sqlite3.connect(path, timeout=60)) as database:
            database.execute("CREATE TABLE IF NOT EXISTS rows (row BLOB PRIMARY KEY, features BLOB)")
            yield remembering
    except sqlite3.Error as error:
        raise OSError(f"Cannot use the cache of features {path} ({error}). It is safe to delete.") from error
