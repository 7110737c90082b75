"""Small files that would expand past a limit, and a few words of the message that each must get."""

import gzip
import io
import zipfile

import numpy as np
import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq

SHEET = "xl/worksheets/sheet1.xml"
STRINGS = '<Relationship Id="s" Target="s.xml" Type="x/sharedStrings"/></Relationships>'


def workbook(path, rows, *, after="", before="", strings=(), parts=None):
    """A workbook whose sheet has the XML of these rows."""
    openpyxl.Workbook().save(empty := io.BytesIO())
    with zipfile.ZipFile(empty) as archive:
        contents = {name: archive.read(name).decode() for name in archive.namelist()}
    links = "xl/_rels/workbook.xml.rels"
    contents[links] = contents[links].replace("</Relationships>", STRINGS)
    contents["xl/s.xml"] = "<sst>" + "".join(f"<si>{text}</si>" for text in strings) + "</sst>"
    contents[SHEET] = f"{before}<worksheet><sheetData>{''.join(rows)}</sheetData>{after}</worksheet>"
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in (contents | (parts or {})).items():
            archive.writestr(name, content)
    return path


def row(number, column="A", cell="><v>1</v>"):
    return f'<row r="{number}"><c r="{column}{number}" {cell}</c></row>'


def merged(reference):
    return f'<mergeCells><mergeCell ref="{reference}"/></mergeCells>'


def repeated_text(path, length, rows, *, groups=1, **options):
    column = pa.DictionaryArray.from_arrays(np.zeros(rows, np.int32), ["a" * length])
    table = pa.table({"text": column})
    with pq.ParquetWriter(path, table.schema, compression="zstd", store_schema=False, **options) as writer:
        for _ in range(groups):
            writer.write_table(table)


def constant(path, value, groups, **options):
    table = pa.table({"x": value})
    with pq.ParquetWriter(path, table.schema, compression="zstd", **options) as writer:
        for _ in range(groups):
            writer.write_table(table)


def npz(path, descr, shape, *, name="x", compression=zipfile.ZIP_DEFLATED):
    """An array's header, without its values."""
    np.save(small := io.BytesIO(), np.zeros((20, 2)))
    with zipfile.ZipFile(path, "w", compression) as archive:
        with archive.open(f"{name}.npy", "w") as file:
            np.lib.format.write_array_header_1_0(
                file, {"descr": descr, "fortran_order": False, "shape": shape}
            )
        if name != "x":
            archive.writestr("x.npy", small.getvalue())


def text(path, start, part, times):
    with path.open("wb") as file:
        file.write(start)
        for _ in range(times):
            file.write(part)


def idx(path, *shape):
    path.write_bytes(gzip.compress(np.array([0x803, *shape], ">u4").tobytes()))


LONG = ["<t>" + "a" * 32_000 + "</t>"]
SHARED = 't="s"><v>0</v>'
ENTITIES = '<!DOCTYPE w [<!ENTITY a "aaaaaaaaaa"><!ENTITY b "&a;&a;&a;&a;&a;&a;&a;&a;">]>'
CELLS, TEXT, ARRAYS = "the limit is 50,000,000", "the limit is 536,870,912", "the limit is 2,147,483,648"
DELTA = {"use_dictionary": False, "column_encoding": "DELTA_BYTE_ARRAY"}

FILES = {
    "last-column.xlsx": (lambda p: workbook(p, [row(i, "XFD") for i in range(1, 30_001)]), CELLS),
    "far-row.xlsx": (lambda p: workbook(p, [row(1), row(2_000_000_000)]), CELLS),
    "one-text.xlsx": (
        lambda p: workbook(p, [row(i, "A", SHARED) for i in range(1, 20_000)], strings=LONG),
        TEXT,
    ),
    "all-merged.xlsx": (lambda p: workbook(p, [row(1), row(2)], after=merged("A2:XFD1048576")), CELLS),
    "merged-text.xlsx": (
        lambda p: workbook(
            p,
            [row(1, "A", SHARED), *(row(i, "B") for i in range(2, 20_000))],
            after=merged("A1:A20000"),
            strings=LONG,
        ),
        TEXT,
    ),
    "empty-cells.xlsx": (lambda p: workbook(p, ["<row>", "<c/>" * 3_000_000, "</row>"]), "XML tags"),
    "styles.xlsx": (
        lambda p: workbook(p, [row(1)], parts={"xl/styles.xml": "<xf/>" * 3_000_000}),
        "XML tags",
    ),
    "long-cell.xlsx": (lambda p: workbook(p, [row(1)], strings=["a" * 5_000_000]), "a cell past the limit"),
    "entities.xlsx": (
        lambda p: workbook(p, [row(1, "A", 't="str"><v>&b;</v>')], before=ENTITIES),
        "entities",
    ),
    "one-text.parquet": (lambda p: repeated_text(p, 10_000, 1_000_000), TEXT),
    "long-text.parquet": (lambda p: repeated_text(p, 20_000_000, 500), TEXT),
    "many-groups.parquet": (lambda p: repeated_text(p, 10_000, 10_000, groups=100), TEXT),
    "prefixes.parquet": (lambda p: constant(p, ["a" * 100_000] * 100, 60, **DELTA), TEXT),
    "wide-values.parquet": (
        lambda p: constant(p, pa.array([b"a" * 10**5] * 100, pa.binary(10**5)), 60),
        TEXT,
    ),
    "json.parquet": (lambda p: constant(p, pa.array(["1" * 10**5] * 100, pa.json_()), 60), TEXT),
    "rows.parquet": (lambda p: constant(p, pa.nulls(10**6, pa.int8()), 51), CELLS),
    "lists.parquet": (
        lambda p: constant(p, pa.ListArray.from_arrays([0, 10**6], pa.nulls(10**6, "i1")), 51),
        CELLS,
    ),
    "claims.npz": (lambda p: npz(p, "<f4", (10**5, 10**6)), ARRAYS),
    "claims-less.npz": (lambda p: npz(p, "<f4", (10**4, 10**4)), "not of the size that its header states"),
    "booleans.npz": (lambda p: npz(p, "|b1", (10**5, 10**4)), ARRAYS),
    "labels.npz": (lambda p: npz(p, "<i8", (10**12,), name="y"), ARRAYS),
    "empty-names.npz": (lambda p: npz(p, "<U0", (10**12,), name="class_names"), ARRAYS),
    "bzip2.npz": (lambda p: npz(p, "<f4", (0,), compression=zipfile.ZIP_BZIP2), "unusual method"),
    "big-images-idx3-ubyte.gz": (lambda p: idx(p, 10**6, 10**3, 10**3), ARRAYS),
    "short-images-idx3-ubyte.gz": (lambda p: idx(p, 10**3, 10**3, 10**3), "shorter than its header"),
    "nested.json": (lambda p: text(p, b"", b"[" * 200_000, 1), "nested too deeply"),
    "values.json": (lambda p: text(p, b'{"a\\"":[', b"[]," * 10**6, 26), CELLS),
    "cells.csv": (lambda p: text(p, b'a,"b"\n', b"1,\n" * 10**6, 26), CELLS),
    "columns.csv": (lambda p: text(p, b"", b"a," * 10**6, 5), "columns or more; the limit is 100,000"),
}
