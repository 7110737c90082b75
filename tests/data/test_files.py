"""Users' files: workbooks, encodings, money, headers, and values that must neither merge nor leak."""

import numpy as np
import openpyxl
import pandas as pd
import pytest

from bayesian_layers.data import DataError, Schema, read_files
from bayesian_layers.data.files import delimited, limits
from bayesian_layers.data.files.opening import open_source
from bayesian_layers.data.files.read_options import ReadOptions

ROWS = 60
NOISE = np.random.default_rng(0).normal(size=ROWS).round(2) + 0.0  # Without -0.0, which Excel does not keep.


@pytest.fixture
def write(tmp_path):
    def write_file(content, name="t.csv", encoding="utf-8"):
        if isinstance(content, dict):
            content = pd.DataFrame(content).to_csv(index=False, lineterminator="\n")
        (tmp_path / name).write_bytes(content.encode(encoding))
        return tmp_path / name

    return write_file


def opened(path, **options):
    return open_source(str(path), ReadOptions(**options), "test")


def cycled(*values):
    return np.resize(np.array(values, object), ROWS)


@pytest.fixture(scope="module")
def homes():
    return pd.DataFrame(
        {
            "sold": pd.date_range("2022-01-05", periods=ROWS, freq="11D"),
            "town": cycled("Zürich", "São Paulo", "L\N{RIGHT SINGLE QUOTATION MARK}Haÿ €"),
            "area": np.where(np.arange(ROWS) % 9 == 0, np.nan, np.arange(ROWS) + 0.125),
            "price": NOISE,
        }
    )


@pytest.mark.parametrize(("encoding", "separator"), [("cp1252", ","), ("utf-16", "\t"), ("utf-8-sig", ",")])
def test_excels_encodings(encoding, separator, homes, write):
    dataset = read_files(write(homes.to_csv(index=False, sep=separator), "t.txt", encoding))
    assert dataset.schema.categories == {"town": sorted(set(homes.town))}
    assert dataset.fingerprint == read_files(write(homes.to_csv(index=False))).fingerprint
    assert any("Windows-1252" in note for note in dataset.notes) == (encoding == "cp1252")


@pytest.mark.parametrize("cell", ["§§¤¶±", "\N{GRINNING FACE}" * 9, "Ã©", "₹12,34", "°C"])
def test_utf8_that_looks_like_noise_is_still_utf8(cell, write):
    assert list(opened(write(f"{cell}\tb\n{cell}\t1\n")).table.strings(cell)) == [cell]


def test_a_workbook_gives_its_csvs_values(homes, write, tmp_path):
    with pd.ExcelWriter(tmp_path / "t.xlsx") as book:
        pd.DataFrame({"Read me": ["Homes sold"]}).to_excel(book, sheet_name="Notes", index=False)
        homes.to_excel(book, sheet_name="Homes", index=False, startrow=2, startcol=1)
        book.sheets["Homes"]["A1"], book.sheets["Homes"]["H50"] = "Homes, 2024", "check this"
    dataset = read_files(tmp_path / "t.xlsx", decimal="comma")
    assert dataset.fingerprint == read_files(write(homes.to_csv(index=False))).fingerprint
    assert any("'Homes', is read" in note for note in dataset.notes)


def test_a_workbooks_text_may_have_thousands_points(tmp_path):
    path = tmp_path / "t.xlsx"
    pd.DataFrame({"price": ["743.936"], "area": ["1,5"]}).to_excel(path, index=False)
    assert opened(path).values("price", "number") == 743_936
    pd.DataFrame({"price": ["743.936"], "area": ["1,5"], "rate": [1.125]}).to_excel(path, index=False)
    assert opened(path).values("rate", "number") == 1.125
    with pytest.raises(DataError, match="--decimal"):
        opened(path).values("price", "number")


def test_a_workbooks_percentages_errors_damage_and_size(tmp_path, monkeypatch):
    book, path = openpyxl.Workbook(), tmp_path / "t.xlsx"
    for row in ["rate", "y"], [0.07, 1.5], [0.12345, "#DIV/0!"]:
        book.active.append(row)
    book.active["A2"].number_format = book.active["A3"].number_format = "0%"
    book.save(path)
    assert list(opened(path).values("rate", "number")) == [7, 12.345]
    with pytest.raises(DataError, match="row 3, column 'y': '#DIV/0!'"):
        opened(path).values("y", "number")
    with monkeypatch.context() as patch, pytest.raises(DataError, match="unpacked; the limit is 100"):
        patch.setattr(limits, "TEXT_BYTES", 100)
        opened(path)
    path.write_bytes(path.read_bytes()[:-200])
    with pytest.raises(DataError, match="not a readable workbook"):
        opened(path)


@pytest.mark.parametrize(
    ("cells", "values"),
    [
        (["$2,142", "$980", "15"], [2142, 980, 15]),
        (["-$1,200.50", "$-3", "($4.25)", "$ (5)", "$ -"], [-1200.5, -3, -4.25, -5, 0]),
        (["1.234,50\N{NO-BREAK SPACE}€", "12 €"], [1234.5, 12]),
        (["CHF 1'200", "CHF 3.5"], [1200, 3.5]),
        (["₹12,34,567", "₹5"], [1234567, 5]),
        (["13%", "-0.5 %", "n/a", "0"], [13, -0.5, np.nan, 0]),
        (["(1.5)", "2"], [-1.5, 2]),
    ],
)
def test_money_and_percentages(cells, values, write):
    source = opened(write({"c": cells, "y": "a"}))
    assert source.column_type("c") == "number"
    np.testing.assert_array_equal(source.values("c", "number"), values)


@pytest.mark.parametrize("cells", [["$5", "€5"], ["13%", "0.13"]])
def test_mixed_units_are_refused(cells, write):
    with pytest.raises(DataError, match=r"line 3.*one unit"):
        opened(write({"c": cells, "y": "a"})).values("c", "number")


@pytest.mark.parametrize(
    "labels", [("3G", "4G"), ("<=50K", ">50K"), ("0", "1", "2", "3+"), ("<5", ">=5"), ("1.1", "1.10", "1.2")]
)
def test_labels_with_digits_are_classes(labels, write):
    path = write({"x": NOISE, "y": cycled(*labels)})
    dataset = read_files(path, test=path)
    assert [dataset.class_names[i] for i in dataset.test.arrays()[1]] == list(cycled(*labels))


def test_categories_with_digits_are_inputs_and_a_slip_among_numbers_is_not(write):
    columns = {"net": cycled("3G", "4G"), "kids": cycled("0", "1", "3+"), "y": NOISE}
    assert read_files(write(columns)).schema.categories == {"net": ["3G", "4G"], "kids": ["0", "1", "3+"]}
    with pytest.raises(DataError, match="'3x' is not a plain number"):
        read_files(write(columns | {"kids": ["3x", *cycled("0", "1")[1:]]}))


def test_long_and_padded_labels_stay_apart_and_equal_numbers_do_not(write, tmp_path):
    long = (10**16, 10**16 + 1, 10**16 + 2)
    pd.DataFrame({"x": NOISE, "y": np.resize(long, ROWS)}).to_parquet(tmp_path / "t.parquet")
    for path in tmp_path / "t.parquet", write({"x": NOISE, "y": cycled(*long)}):
        assert read_files(path).class_names == tuple(map(str, long))
    assert read_files(write({"x": NOISE, "y": cycled("007", "7")})).class_names == ("007", "7")
    assert read_files(write({"x": NOISE, "y": cycled("1", "1.0", "2")})).class_names == ("1", "2")
    assert (
        read_files(write({"x": NOISE, "y": cycled("1.1", "1.10", "2")}), task="regression").num_outputs == 1
    )


@pytest.mark.parametrize(
    ("text", "first"),
    [
        ("name\ty\n" + "Doe, John\t0\nRoe, Jane\t1\n" * 30, {"name": "Doe, John", "y": "0"}),
        ("tags,y\n" + "a|b|c,0\nd|e|f,1\n" * 30, {"tags": "a|b|c", "y": "0"}),
        ("tags,y\n" + "a;b;c,0\n", {"tags": "a;b;c", "y": "0"}),
        ("name|y\n" + "a, b, c|0\n" * 3, {"name": "a, b, c", "y": "0"}),
        ("w, kg;h, cm\n" + "1,5;2,5\n" * 9, {"w, kg": "1,5", "h, cm": "2,5"}),
        ('"a;b",y\n' + '"c;d",1\n' * 9, {"a;b": "c;d", "y": "1"}),
        ("sep=;\nx;y\n" + "1,5;2\n" * 9, {"x": "1,5", "y": "2"}),
        ("x\n3,5\n8,25\n", {"x": "3,5"}),
    ],
)
def test_the_real_header_and_separator(text, first, write):
    table = opened(write(text)).table
    assert {name: table.strings(name)[0] for name in table.cells} == first


def test_labelled_text_without_a_header_is_refused(write):
    with pytest.raises(DataError, match="line 1 looks like data"):
        opened(write("".join(f"Doe, {'x' * i}\t{i % 2}\n" for i in range(30))))


@pytest.mark.parametrize("block", [1, 3, 100])
def test_rows_keep_their_lines_and_numbers_wherever_a_block_ends(block, write, monkeypatch):
    monkeypatch.setattr(delimited, "_BLOCK_ROWS", block)
    text = 'a,b\n1,x\n,\n2,"p\n\nq"\n\n3, "r,s"\n4,"t ""u"""\n5,6" nail\n--,--\n6,y,,\n7,z'
    table = opened(write(text)).table
    assert list(table.strings("b")) == ["x", "p\n\nq", "r,s", 't "u"', '6" nail', "y", "z"]
    assert list(table.lines) == [2, 4, 8, 9, 10, 12, 13]
    assert list(table.row_numbers) == [1, 3, 5, 6, 7, 9, 10]
    with pytest.raises(DataError, match="line 14 has 3 cells"):
        opened(write(text + "\n8,a,b\n"))


@pytest.mark.parametrize(
    "ids",
    [
        {"id": np.arange(1, ROWS + 1)},
        {"patient": np.arange(ROWS)[::-1] + 1000},
        {"order_id": np.arange(ROWS) ** 2 * 1.0},
        {"Invoice No.": np.arange(ROWS) * 17},
        {"entry": np.arange(ROWS) * 10},
        {"case": np.delete(np.arange(ROWS + 3), [4, 9, 30])},
    ],
)
def test_row_numbers_are_left_out(ids, write):
    dataset = read_files(write(ids | {"noise": NOISE, "y": np.repeat(["a", "b"], ROWS // 2)}))
    assert list(dataset.schema.columns) == ["noise"]
    assert any(f"{next(iter(ids))!r} is left out" in note for note in dataset.notes)


def test_a_sorted_column_that_may_be_an_id_is_kept_with_a_note(write):
    dataset = read_files(write({"customer": np.arange(ROWS) ** 2, "y": NOISE}))
    assert list(dataset.schema.columns) == ["customer"]
    assert "--ignore 'customer'" in dataset.notes[-1]


@pytest.mark.parametrize(
    ("column", "said"),
    [
        ({"born": cycled("25/03/69", "01/02/85")}, "from 1985-02-01 to 2069-03-25"),
        ({"born": cycled("25-Mar-69", "1-Feb-85")}, "two-digit years"),
        ({"visit": 45292 + 7 * np.arange(ROWS), "x": NOISE}, "45292 would be 2024-01-01"),
        ({"birthDate": cycled(25569, 30000.5)}, "is read as Excel's serial dates"),
        ({"born": cycled("25/03/1969", "01/02/1985")}, None),
        ({"salary": cycled(25569, 45400)}, None),
    ],
)
def test_doubtful_dates_get_a_note(column, said, write):
    notes = read_files(write(column | {"y": NOISE})).notes
    notes = [note for note in notes if "two-digit" in note or "serial" in note]
    assert [said in note for note in notes] == [True] if said else not notes


@pytest.mark.parametrize(
    ("training", "flags", "new", "value"),
    [
        ("8.000;1", {"decimal": "comma"}, "c\n8.000", 8000),
        ("3,5;1", {}, "c\n8.000", 8000),
        ("12;1,5", {}, "c;d\n8.000;1", 8000),
        ("1.234,5;1.5", {}, "c;d\n8.000;2.5", 8000),
        ("3.5;1", {}, "c\n8,000", 8000),
        ("3,5;1,5", {}, "c,d\n8.000,2.5", 8),
        ("25/03/1999;1", {}, "c\n01/02/1970", 31),
        ("03/25/1999;1", {}, "c\n01/02/1970", 1),
        ("03/04/1999;1", {"date_order": "dmy"}, "c\n01/02/1970", 31),
        ("25/03/1999;1", {}, "c\n01/02/1970\n01/13/1970", 1),
        ("0.25;1", {}, "c\n13%", 0.13),
        ("25;1", {}, "c\n13%", 13),
        ("25%;1", {}, "c\n13", 13),
        ("25%;1", {}, "c\n0.13", "fraction or a percentage"),
        ("2020-01-01;1", {}, "c\n01/02/1970", "--date-order"),
    ],
)
def test_new_rows_are_read_in_the_notationof_training(training, flags, new, value, write, tmp_path):
    read_files(write("c;d;y\n" + f"{training};a\n{training};b\n" * 9), **flags).schema.save(tmp_path)
    if ",d" not in new and ";d" not in new:
        new = new.replace("\n", "\t1\n").replace("c\t1", "c\td") + "\t1"
    source, schema = opened(write(new, "new.csv")), Schema.load(tmp_path)
    if isinstance(value, str):
        with pytest.raises(DataError, match=value):
            source.features(schema)
    else:
        assert source.features(schema)[0, 0] == pytest.approx(value)
        changed = ",d" in new or "01/13" in new
        assert any("though the training" in note for note in source.options.notes) == changed
