"""Workbooks as Excel and other programs write them."""

import datetime

import openpyxl
import pytest
from openpyxl.cell.rich_text import CellRichText, TextBlock
from openpyxl.cell.text import InlineFont
from openpyxl.utils.datetime import MAC_EPOCH, WINDOWS_EPOCH

from bayesian_layers.data import DataError
from bayesian_layers.data.files.workbook import read_workbook
from tests.data.oversized import SHEET, workbook


@pytest.fixture
def write(tmp_path):
    def write_rows(rows, merged=(), epoch=WINDOWS_EPOCH):
        book = openpyxl.Workbook()
        book.epoch = epoch
        for cells in rows:
            book.active.append(cells)
        for cells in merged:
            book.active.merge_cells(cells)
        book.save(tmp_path / "t.xlsx")
        return tmp_path / "t.xlsx"

    return write_rows


def columns(path):
    table = read_workbook(path, lambda note: None)
    return {name: list(table.strings(name)) for name in table.cells}


@pytest.mark.parametrize("epoch", [WINDOWS_EPOCH, MAC_EPOCH])
def test_each_kind_of_cell(epoch, write):
    cells = {
        "2024-02-29": datetime.date(2024, 2, 29),
        "2024-02-29 13:05:00": datetime.datetime(2024, 2, 29, 13, 5),
        "3630": datetime.time(1, 0, 30),
        "93600": datetime.timedelta(hours=26),
        "FALSE": False,
        "0": 0,
        "-0.00000015": -1.5e-7,
        "1.1250": 1.125,
        "a <b> & é": " a <b> & é",
        "plain bold": CellRichText("plain ", TextBlock(InlineFont(b=True), "bold")),
    }
    assert columns(write([["x"], *([cell] for cell in cells.values())], epoch=epoch)) == {"x": list(cells)}


def test_shared_texts_prefixes_and_cells_without_a_place(tmp_path):
    strings = ["<t>town</t>", "<r><t>東</t></r><r><t>京</t></r><rPh><t>トウキョウ</t></rPh>", "<t/>"]
    rows = "".join(
        f'<x:row>\n <x:c t="s"><x:v>{i}</x:v></x:c><x:c/>\n <x:c t="{kind}"><x:v>{value}</x:v></x:c></x:row>'
        for i, (kind, value) in enumerate([("str", "sold"), ("d", "2024-01-31T00:00:00"), ("e", "#N/A")])
    )
    sheet = f'<x:worksheet xmlns:x="main"><x:sheetData>{rows}</x:sheetData></x:worksheet>'
    path = workbook(tmp_path / "t.xlsx", [], strings=strings, parts={SHEET: sheet})
    assert columns(path) == {"town": ["東京", ""], "sold": ["2024-01-31", "#N/A"]}


def test_excels_escapes_are_undone(tmp_path):
    strings = ["<t>note</t>", "<t>a_x000D_\nb</t>", "<t>_x005F_x000D_</t>"]
    rows = "".join(f'<row><c t="s"><v>{i}</v></c></row>' for i in range(3))
    sheet = f"<worksheet><sheetData>{rows}</sheetData></worksheet>"
    path = workbook(tmp_path / "t.xlsx", [], strings=strings, parts={SHEET: sheet})
    assert [text.split() for text in columns(path)["note"]] == [["a", "b"], ["_x000D_"]]


def test_merged_cells_are_filled_and_titles_and_remarks_are_not(write):
    rows = [
        ["Homes sold"],
        ["town", "Size", None, "price"],
        [None, "width", "depth"],
        ["Oslo", 1, 2, 10],
        [None, 3, None, 20],
        [None, 4, 5, 30],
        [None, 6, 7, 40],
        ["Lima", 8, 9, 50],
        ["Prices in thousands"],
    ]
    path = write(rows, ["A1:D1", "A2:A3", "B2:C2", "D2:D3", "A4:A6", "B5:C5", "A9:D9"])
    assert columns(path) == {
        "town": ["Oslo", "Oslo", "Oslo", "", "Lima", "Prices in thousands"],
        "width": ["1", "3", "4", "6", "8", ""],
        "depth": ["2", "3", "5", "7", "9", ""],
        "price": ["10", "20", "30", "40", "50", ""],
    }


def test_a_formula_with_no_value_is_refused_only_in_the_table(write):
    rows = [["=TODAY()"], ["x", "y"], *([i, 2 * i] for i in range(9)), [1, 2, None, "=SUM(B:B)"]]
    assert len(columns(write(rows))["y"]) == 10
    with pytest.raises(DataError, match="cell B13 holds a formula with no saved value"):
        columns(write([*rows, [5, "=2*A13"]]))


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        (["><f>1</f><v>0</v>", "><f>1</f><v>4</v>"], ["0", "4"]),
        (['t="str"><f>""</f><v></v>', "><f>1</f><v>4</v>"], ["", "4"]),
        (["><f>1</f><v>0</v>", "><f>1</f><v>0</v>"], None),  # XlsxWriter's placeholders.
        (["><f>1</f>", "><f>1</f><v>4</v>"], None),
    ],
)
def test_formulas_give_their_saved_values(values, expected, tmp_path):
    header = '<row><c t="str"><v>x</v></c><c t="str"><v>y</v></c></row>'
    path = workbook(tmp_path / "t.xlsx", [header, *(f"<row><c><v>1</v></c><c {v}</c></row>" for v in values)])
    if expected:
        assert columns(path)["y"] == expected
    else:
        with pytest.raises(DataError, match="cell B2 holds a formula"):
            columns(path)
