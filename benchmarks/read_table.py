"""The CPU time and peak memory of reading, checking and splitting a CSV of a million rows and 20 columns."""

import argparse
import multiprocessing
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.csv
from _memory import peak_bytes


def write_table(path: Path, rows: int) -> None:
    """14 columns of numbers, half of them with gaps; 4 of categories; a date; and the target."""
    random = np.random.default_rng(0)
    columns = {
        f"n{i}": pa.array(random.normal(0, 10, rows).round(4), mask=random.random(rows) < 0.02 * (i % 2))
        for i in range(14)
    }
    levels = pa.array([f"level_{level}" for level in range(8)])
    columns |= {f"c{i}": levels.take(random.integers(0, 8, rows)) for i in range(4)}
    columns["day"] = pa.array(random.integers(18_000, 20_000, rows).astype("datetime64[D]"))
    columns["y"] = pa.array(random.normal(0, 1, rows).round(5))
    pyarrow.csv.write_csv(pa.table(columns), path, pyarrow.csv.WriteOptions(quoting_style="none"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=1_000_000)
    arguments = parser.parse_args()
    sys.argv[0] = "bayesian-layers"  # The command reads its files before it imports TensorFlow.
    from bayesian_layers.data import read_files

    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "table.csv")
        writer = multiprocessing.Process(target=write_table, args=(path, arguments.rows))
        writer.start()  # Apart, so that its memory is not counted.
        writer.join()
        start = time.process_time()
        read_files(path)
        seconds = time.process_time() - start
    print(f"{arguments.rows:,} rows: {seconds:.1f} CPU-seconds, peak {peak_bytes() / 2**20:,.0f} MiB")


if __name__ == "__main__":
    main()
