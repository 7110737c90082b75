"""A file past a limit is refused before it expands, and one within the limits is read."""

import json
import tracemalloc

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from bayesian_layers.data import DataError
from bayesian_layers.data.files import limits
from bayesian_layers.data.files.opening import open_source
from bayesian_layers.data.files.read_options import ReadOptions
from tests.data.oversized import DELTA, FILES, row, workbook

POOLS = []  # Arrow crashes if a pool goes before its buffers do.


def opened(path):
    return open_source(str(path), ReadOptions(), "train")


@pytest.mark.parametrize("name", FILES)
def test_a_file_past_a_limit_is_refused_in_little_memory(name, tmp_path):
    write, words = FILES[name]
    write(path := tmp_path / name)
    before, arrow = pa.default_memory_pool(), pa.proxy_memory_pool(pa.default_memory_pool())
    POOLS.append(arrow)
    pa.set_memory_pool(arrow)
    tracemalloc.start()
    try:
        with pytest.raises(DataError, match=words):
            opened(path)
        assert tracemalloc.get_traced_memory()[1] + arrow.max_memory() < 100e6
    finally:
        tracemalloc.stop()
        pa.set_memory_pool(before)
        path.unlink()


def test_blank_lines_below_a_wide_header_are_not_widened(tmp_path):
    line = ",".join(f"c{i}" for i in range(500)) + "\n"
    (path := tmp_path / "t.csv").write_text(line + "\n" * 20_000 + line.replace("c", ""))
    tracemalloc.start()
    try:
        assert list(opened(path).table.row_numbers) == [20_001]
        assert tracemalloc.get_traced_memory()[1] < 20e6
    finally:
        tracemalloc.stop()


def test_stray_and_empty_cells_far_from_a_table_cost_nothing(tmp_path):
    header = row(1, "A", 't="str"><v>x</v>')
    rows = [f'<row r="{i}"><c r="A{i}"><v>{i}</v></c><c r="XFD{i}" s="0"/></row>' for i in range(2, 4002)]
    path = workbook(tmp_path / "t.xlsx", [header, *rows, row(5000, "XFD"), row(1_048_576)])
    table = opened(path).table
    assert list(table.strings("x")) == [*map(str, range(2, 4002)), "1"]
    assert list(table.row_numbers[-2:]) == [4000, 1_048_575]


@pytest.mark.parametrize(
    "options",
    [{}, {"use_dictionary": False}, {"dictionary_pagesize_limit": 64, "write_batch_size": 8}, DELTA],
)
def test_a_parquet_files_text_is_measured_closely_in_any_encoding(options, tmp_path, monkeypatch):
    texts = [None if i % 9 == 0 else f"{'a' * 500}{i % 40}" for i in range(1000)]
    pq.write_table(pa.table({"text": texts}), path := tmp_path / "t.parquet", row_group_size=300, **options)
    size = sum(len(text or "") for text in texts)
    monkeypatch.setattr(limits, "TEXT_BYTES", int(1.03 * size))
    assert list(opened(path).table.strings("text")) == [text or "" for text in texts]
    monkeypatch.setattr(limits, "TEXT_BYTES", int(0.97 * size))
    with pytest.raises(DataError, match="bytes of text"):
        opened(path)


@pytest.mark.parametrize("chunk", [7, 64])
@pytest.mark.parametrize("suffix", ["csv", "json"])
def test_separators_inside_a_cell_are_not_counted(suffix, chunk, tmp_path, monkeypatch):
    rows = [[f'a,"b,\n[c]",{chr(92) * (i % 4)}', "yes"] for i in range(100)]
    path, cells = tmp_path / f"t.{suffix}", {"csv": 202, "json": 301}[suffix]
    if suffix == "csv":
        pd.DataFrame(rows, columns=["text", "y"]).to_csv(path, index=False)
    else:
        path.write_text(json.dumps({"train": rows}))
    monkeypatch.setattr(limits, "CHUNK_BYTES", chunk)
    monkeypatch.setattr(limits, "CELLS", cells)
    opened(path)
    monkeypatch.setattr(limits, "CELLS", cells - 1)
    with pytest.raises(DataError, match=f"{cells} cells or more"):
        opened(path)


@pytest.mark.parametrize("code", [0xD800, 0x110000])
def test_an_array_of_text_that_is_no_unicode_is_refused(code, tmp_path):
    np.savez(path := tmp_path / "t.npz", x=np.uint32([97, code]).view("U1"))
    with pytest.raises(DataError, match="no characters"):
        opened(path)


def test_only_the_arrays_that_are_used_count(tmp_path, monkeypatch):
    np.savez_compressed(path := tmp_path / "t.npz", x=np.ones((20, 5), "f4"), unused=np.zeros(10**5))
    monkeypatch.setattr(limits, "ARRAY_BYTES", 400)
    assert opened(path).x.sum() == 100
