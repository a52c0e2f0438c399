import bz2
import csv
import gzip
import io
import lzma
import math
import pickle
import random
import re
from datetime import UTC, date, datetime
from decimal import Decimal
from unittest import mock

import pyarrow as pa
import pyarrow.compute as pc
import pytest
from hypothesis import given
from hypothesis import strategies as st

from readers import CorruptDataError, DataprepError, Task, open_reader
from readers.tables.text import blocks, dialect
from tests.readers.tables.rows import refusal, rows, table


def saved(lines, **options):
    out = io.StringIO()
    csv.writer(out, **{"lineterminator": "\n", **options}).writerows(lines)
    return out.getvalue()


def column_file(write, cells, delimiter=","):
    return write(saved([["n", "x"], *enumerate(cells)], delimiter=delimiter))


def test_flights_have_the_published_sums_and_null_counts(shared_data):
    flights = table(shared_data / "real" / "flights.csv.gz")
    assert flights.num_rows == 336_776
    assert flights["dep_delay"].null_count == 8_255
    assert pc.sum(flights["dep_delay"]).as_py() == 4_152_200
    assert pc.sum(flights["distance"]).as_py() == 350_217_607
    assert flights["tailnum"].null_count == 2_512
    assert flights["time_hour"][0].as_py() == datetime(2013, 1, 1, 10, tzinfo=UTC)


def redate(lines, form):
    return [lines[0]] + [
        [*line[:8], date.fromisoformat(line[8]).strftime(form), *line[9:]] for line in lines[1:]
    ]


def decimal_commas(lines):
    return [
        [cell.replace(".", ",") if cell.lstrip("-")[:1].isdigit() else cell for cell in line]
        for line in lines
    ]


RESAVED = {
    "semicolons": lambda lines: saved(lines, delimiter=";"),
    "tabs": lambda lines: saved(lines, delimiter="\t"),
    "decimal commas": lambda lines: saved(decimal_commas(lines), delimiter=";"),
    "BOM and CRLF": lambda lines: "\ufeff" + saved(lines, lineterminator="\r\n"),
    "CR": lambda lines: saved(lines, lineterminator="\r"),
    "all quoted": lambda lines: saved(lines, quoting=csv.QUOTE_ALL),
    "title": lambda lines: "Palmer penguins\n" + saved(lines),
    "padded title": lambda lines: saved([["Palmer penguins"] + [""] * 16, [""] * 17, *lines]),
    "details": lambda lines: "Exported,2024-01-05\nBy,Palmer Station\n\n" + saved(lines),
    "comments": lambda lines: "# one, two, three\n# four\n" + saved(lines),
    "Excel's hint": lambda lines: "sep=;\r\n" + saved(lines, delimiter=";"),
    "empty rows": lambda lines: saved([*lines[:9], [], [" "], *lines[9:], [""] * 17, []]),
    "trailing delimiter": lambda lines: saved([[*line, ""] for line in lines]),
    "padded": lambda lines: re.sub(r',(?![ "])', ", ", saved(lines)),
    "no last line end": lambda lines: saved(lines).rstrip(),
    "day first": lambda lines: saved(redate(lines, "%d/%m/%Y")),
    "month first": lambda lines: saved(redate(lines, "%m/%d/%Y")),
    "dotted dates": lambda lines: saved(redate(lines, "%d.%m.%Y")),
    "month names": lambda lines: saved(redate(lines, "%b %d, %Y")),
}


@pytest.mark.parametrize("form", RESAVED)
def test_resaved_penguins_give_the_same_records(shared_data, write, form):
    original = shared_data / "real" / "penguins-raw.csv"
    lines = list(csv.reader(io.StringIO(original.read_text())))
    expected = rows(original)
    assert len(expected) == 344
    assert expected[0]["Stage"] == "Adult, 1 Egg Stage"
    assert expected[0]["Date Egg"] == date(2007, 11, 11)
    assert (expected[1]["Delta 13 C (o/oo)"], expected[3]["Sex"]) == (-24.69454, None)
    assert rows(write(RESAVED[form](lines))) == expected


@pytest.mark.parametrize(
    ("cells", "values"),
    [
        (["1", "-2", "0", "+3", " 4 ", "NA", ""], [1, -2, 0, 3, 4, None, None]),
        (["1", "0.5", "-0.5", "1e3", ".5", "inf"], [1.0, 0.5, -0.5, 1000.0, 0.5, math.inf]),
        (["9223372036854775807", "-9223372036854775808"], [2**63 - 1, -(2**63)]),
        (["1,234.5", "2"], [1234.5, 2.0]),
        (["1.234", "2.345"], [1.234, 2.345]),
        (["true", "FALSE", ""], [True, False, None]),
        (["2024-02-29", "null"], [date(2024, 2, 29), None]),
        (["1 May 2024"], [date(2024, 5, 1)]),
        (["1/2/2024", "13/2/2024"], [date(2024, 2, 1), date(2024, 2, 13)]),
        (["2024-01-02 03:04:05.5"], [datetime(2024, 1, 2, 3, 4, 5, 500000)]),
        (["2024-01-02T03:00:00+02:00"], [datetime(2024, 1, 2, 1, tzinfo=UTC)]),
        (["1/13/2024 3:04 PM"], [datetime(2024, 1, 13, 15, 4)]),
    ],
)
def test_types_are_inferred(write, cells, values):
    read = table(column_file(write, cells))["x"].to_pylist()
    assert [(type(v), v) for v in read] == [(type(v), v) for v in values]


@pytest.mark.parametrize(
    "cells",
    [
        ["1", "007"],
        ["1", "-01"],
        ["1.5", "00.5"],
        ["16", "0x1F"],
        ["+15551234567"],
        ["1", "9223372036854775808"],
        ["0.5", "9007199254740993"],
        ["9007199254740993", "0.5"],
        ["1e5", "12e345"],
        ["true", "1"],
        ["2024-02-28", "2024-02-30"],
        ["2024-01-02 03:00:00", "2024-01-02 03:00:00Z"],
        ["DE", "NA"],
        [" padded ", "x"],
    ],
)
@pytest.mark.parametrize("gap", [0, 200])
def test_what_a_type_would_change_stays_text(write, small_blocks, cells, gap):
    cells = cells[:1] * gap + cells
    assert table(column_file(write, cells))["x"].to_pylist() == cells


def test_a_late_change_of_type_is_named(write, small_blocks, caplog):
    path = column_file(write, [*range(300), "about 3", 5])
    assert rows(path)[7]["x"] == "7"
    assert "'x' is read as text" in caplog.text and "line 302 holds 'about 3'" in caplog.text
    assert "line 302 holds 'about 3'" in refusal(path, types="x:int")
    assert rows(path, null_values="about 3")[-2:] == [{"n": 300, "x": None}, {"n": 301, "x": 5}]


@pytest.mark.parametrize("cell", ["1 234,5", "1\u202f234,5", "1\xa0234", "12 €", "5%", "(3.5)"])
def test_dressed_numbers_stay_text_with_a_warning(write, caplog, cell):
    assert rows(column_file(write, [cell], ";"))[0]["x"] == cell
    assert f"line 2 holds {cell!r}" in caplog.text


@pytest.mark.parametrize("mark", ["?", "-", "#DIV/0!"])
def test_a_mark_among_numbers_may_be_null_or_text(write, mark):
    path = column_file(write, [1, 2, mark])
    assert all(word in refusal(path) for word in ("line 4", "null_values=", "types=x:string"))
    assert table(path, null_values=mark)["x"].to_pylist() == [1, 2, None]
    assert table(path, types="x:string")["x"].to_pylist() == ["1", "2", mark]


def test_a_tsv_may_have_been_saved_with_another_delimiter(write):
    assert rows(write("a;b\nx, y;2\n", "t.tsv")) == [{"a": "x, y", "b": 2}]
    assert rows(write("a\nx, y\n", "u.tsv")) == [{"a": "x, y"}]


def test_a_late_fraction_makes_a_float_column(write, small_blocks):
    column = table(column_file(write, [*range(300), "0.5"]))["x"]
    assert (column.type, column[-1].as_py()) == (pa.float64(), 0.5)


@pytest.mark.parametrize(
    ("cell", "delimiter", "option", "value"),
    [
        ("01/02/2024", ",", {"date_format": "%d/%m/%Y"}, date(2024, 2, 1)),
        ("31/01/24", ",", {"date_format": "%d/%m/%y"}, date(2024, 1, 31)),
        ("1,234", ",", {"decimal": "."}, 1234),
        ("1,234", ",", {"decimal": ","}, 1.234),
        ("1,5", "\t", {"decimal": ","}, 1.5),
        ("1,5", ",", {"types": "x:string"}, "1,5"),
        ("1.234", ";", {"decimal": ","}, 1234),
        ("1.234", ";", {"decimal": "."}, 1.234),
    ],
)
def test_ambiguous_values_need_an_option(write, cell, delimiter, option, value):
    path = column_file(write, ["", cell], delimiter)
    message = refusal(path)
    assert f"line 3 holds {cell!r}" in message and next(iter(option)) in message
    assert rows(path, **option)[1]["x"] == value
    assert rows(path, columns="n") == [{"n": 0}, {"n": 1}]


def test_one_column_settles_the_decimal_mark_of_another(write):
    assert rows(write("a;b\n1.234;2,5\n")) == [{"a": 1234, "b": 2.5}]
    assert rows(write("a;b\n1.234;2.5\n")) == [{"a": 1.234, "b": 2.5}]


def test_na_is_null_in_text_only_where_the_file_uses_it_for_numbers(write):
    path = write('n,country\nNA,NA\n1,"NA"\n2,""\n3,\n')
    assert table(path)["country"].to_pylist() == [None, "NA", "", None]
    assert table(path, columns=["country"])["country"].to_pylist() == [None, "NA", "", None]
    assert rows(path, types="country:string")[0] == {"n": None, "country": "NA"}


def test_stated_types(write):
    path = write("a,b (g),c,d,e\n007,1.10,20240131,1,2024-01-02\n")
    types = "a:int32, b (g):decimal(5,2),c:date,d:bool,e:timestamp"
    read = table(path, types=types, date_format="%Y%m%d")
    assert read.schema.field("a").type == pa.int32()
    assert [column[0].as_py() for column in read.columns] == [
        *(7, Decimal("1.10"), date(2024, 1, 31), True, datetime(2024, 1, 2))
    ]
    assert rows(path, types={"a": float}, columns="a") == [{"a": 7.0}]


@pytest.mark.parametrize(
    ("content", "options", "expected"),
    [
        ('a, b\n1, "x, y"\n', {}, [{"a": 1, "b": "x, y"}]),
        ('a,b\n5" nail,"x\ny"\n', {}, [{"a": '5" nail', "b": "x\ny"}]),
        ('a,b\n"x\n\n,\ny",1\n\n', {}, [{"a": "x\n\n,\ny", "b": 1}]),
        ('a,b\n"x \\"y\\\\",C:\\d\n', {"escape": "backslash"}, [{"a": 'x "y\\', "b": "C:\\d"}]),
        ('a\tb\n"x\ty"\n', {"quote": "none"}, [{"a": '"x', "b": 'y"'}]),
        ("1,x\n", {"header": "false"}, [{"column0": 1, "column1": "x"}]),
        ("a,a\n1,2\n", {"header": True, "names": "a,b"}, [{"a": 1, "b": 2}]),
        ("x,y,z\na,b\n1,2\n", {"skip_rows": "1"}, [{"a": 1, "b": 2}]),
        (",a\n0,x\n", {}, [{"column0": 0, "a": "x"}]),
        ("0,1,2\n3,4,5\n", {"header": True}, [{"0": 3, "1": 4, "2": 5}]),
        ("a b\n1 2\n", {"delimiter": "space"}, [{"a": 1, "b": 2}]),
        ("a;b\n1,5;2,5\n3,5;4,5\n", {}, [{"a": 1.5, "b": 2.5}, {"a": 3.5, "b": 4.5}]),
        (
            "id,tags\n1,a|b|c\n2,a|c|d\n",
            {},
            [{"id": 1, "tags": "a|b|c"}, {"id": 2, "tags": "a|c|d"}],
        ),
        ("n;price, net\nx;1,5\n", {}, [{"n": "x", "price, net": 1.5}]),
        (
            "1,5;2,5\n3,5;4,5\n",
            {"header": False, "columns": "column1"},
            [{"column1": 2.5}, {"column1": 4.5}],
        ),
        ("a, b\tc\nx, y\tz\n", {}, [{"a, b": "x, y", "c": "z"}]),
        ("a,b,c;d\nx,y,z;w\n", {}, [{"a": "x", "b": "y", "c;d": "z;w"}]),
        ("a\nx\ny\n", {}, [{"a": "x"}, {"a": "y"}]),
        ("a,b\n", {}, []),
        ("a,b\né,1\n".encode("utf-16"), {"encoding": "utf-16"}, [{"a": "é", "b": 1}]),
        ("a,b\né,1\n".encode("cp1252"), {"encoding": "cp1252"}, [{"a": "é", "b": 1}]),
    ],
)
def test_layouts(write, content, options, expected):
    assert rows(write(content), **options) == expected


@pytest.mark.parametrize(
    ("content", "options", "words"),
    [
        ('a,b\n"x\ny",2\n\n3\n', {}, ["line 5", "1 fields", "ragged=skip"]),
        ("a,b\n" + "1,2\n" * 99 + "3,4,5\n", {}, ["line 101", "3 fields"]),
        ("a,b\nrow,x,y\nnext,z,w\n", {}, ["line 2", "3 fields"]),
        ("a,b\n" + "1,2\n" * 99 + '3,"x\n4,y\n', {}, ["line 101", "never ends"]),
        ('a,"b\n1,2\n', {}, ["line 1", "never ends"]),
        ('a,b\n1,"x\n2,"y"\n', {}, ["line 2", "closing quote"]),
        ("a,b,a\n1,2,3\n", {}, ["line 1", "'a'", "names="]),
        ("Who,,Size,\nid,name,w,h\n1,x,2,3\n", {}, ["line 1", "skip_rows=1"]),
        ("1,x\n2,y\n", {}, ["line 1", "header=false"]),
        (b"a,b\n" + b"1,2\n" * 99 + b"\xe9,1\n", {}, ["line 101", "encoding="]),
        ("a,b\n".encode("utf-16"), {}, ["line 1", "encoding=utf-16"]),
        (b"a,b\n\x81,1\n", {"encoding": "cp1252"}, ["isn't cp1252"]),
        ("a,b;c\nx,y;z\n", {}, ["line 1", "`delimiter`"]),
        ("a,b|c\nx,y|z\n", {}, ["',' or '|'"]),
        ("0,1,2\n3,4,5\n", {}, ["line 1", "header=true"]),
        ("\n", {}, ["is empty"]),
        ("age,b\n1,2\n", {"columns": "ages"}, ["Did you mean 'age'"]),
        ("a,b\n1,2\n", {"types": "c:int"}, ["no column 'c'"]),
        ("a,b\n1,2\n", {"types": "a:integer"}, ["isn't a type"]),
        ("a,b\n300,2\n", {"types": "a:int8"}, ["line 2", "'300'"]),
        ("a,b\n1,2\n", {"names": "x,y"}, ["header=false"]),
        ("a,b\n1,2\n", {"delimiter": "::"}, ["one ASCII character"]),
    ],
)
def test_refusals_name_the_place_and_the_remedy(write, small_blocks, content, options, words):
    message = refusal(write(content), **options)
    assert all(word in message for word in words), message


def test_what_is_left_out_is_counted(write, small_blocks):
    path = write("Title\n\na,b\n1,2\n,\n\n3\n4,5\n")
    assert rows(path, 1, ragged="skip") == [{"a": 1, "b": 2}, {"a": 4, "b": 5}]
    skipped = open_reader(path, ragged="skip").skipped
    assert skipped == {"title rows": 1, "empty rows": 3, "ragged rows": 1}


@pytest.mark.parametrize("compress", [bytes, gzip.compress])
@pytest.mark.parametrize("count", [1, 90])
def test_a_totals_row_is_ambiguous(write, small_blocks, compress, count):
    path = write(compress(b"id,n\n" + b"7,1\n" * count + b"Total,9\n" + b",\n" * 70))
    assert all(word in refusal(path) for word in (f"line {count + 2}", "total_row=skip"))
    assert rows(path, 7, total_row="skip") == [{"id": 7, "n": 1}] * count
    assert open_reader(path, total_row="skip").skipped == {"total rows": 1, "empty rows": 70}
    assert rows(path, total_row="keep")[-1] == {"id": "Total", "n": 9}


def test_a_title_that_begins_with_total_is_data(write):
    assert len(rows(write("film,by\nUp,Docter\nTotal Recall,Verhoeven\n"))) == 2


def test_a_quote_that_swallows_rows_of_a_tsv_is_ambiguous(write):
    path = write('a\tb\tn\n1\t"Go on.\t2\n2\tPlain.\t2\n3\tShe left."\t2\n4\tx\t2\n', "t.tsv")
    assert all(word in refusal(path) for word in ("line 2", "quote=none", "quote=double"))
    assert [row["b"] for row in rows(path, quote="none")] == [
        '"Go on.',
        "Plain.",
        'She left."',
        "x",
    ]
    assert [row["a"] for row in rows(path, quote="double")] == [1, 4]
    assert rows(write('a\tb\tn\n1\t"x\ny"\t2\n', "u.tsv")) == [{"a": 1, "b": "x\ny", "n": 2}]


def test_the_top_of_a_single_column_is_not_taken_for_a_title(write):
    path = write("text\nhello, world\nwell, then\n")
    assert "skip_rows=1" in refusal(path)
    assert rows(path, skip_rows=1) == [{"hello": "well", "world": "then"}]


def test_files_of_a_folder_share_their_types(write, tmp_path):
    write("a,b\n1,1\n", "t/day=1/part-0.csv")
    write(gzip.compress(b"b;a\n0.5;007\n"), "t/day=2/part-1.csv.gz")
    write("", "t/day=2/part-2.csv")
    write("", "t/_SUCCESS")
    write("notes", "t/README.txt")
    assert rows(tmp_path / "t") == [
        {"a": "1", "b": 1.0, "day": 1},
        {"a": "007", "b": 0.5, "day": 2},
    ]
    assert open_reader(tmp_path / "t").skipped == {"hidden files": 1, "files of another kind": 1}


@given(
    st.lists(st.lists(st.text('x,;" \r\n\\é', max_size=9), min_size=2, max_size=2), max_size=25),
    st.sampled_from(["\n", "\r\n"]),
    st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    st.integers(1, 60),
    st.integers(1, 9),
)
def test_any_cut_gives_what_python_wrote(tmp_path_factory, cells, end, quoting, block, step):
    lines = [[f"id{number}", *line] for number, line in enumerate(cells)]
    # Python quotes a line break only if it is part of the line end.
    records = (saved([line], lineterminator="\r\n", quoting=quoting) for line in ["abc", *lines])
    path = tmp_path_factory.mktemp("csv") / "table.csv"
    path.write_bytes("".join(record[:-2] + end for record in records).encode())
    with mock.patch.object(blocks, "BLOCK_BYTES", block):
        read = rows(path, step, delimiter=",")
    assert [[value or "" for value in row.values()] for row in read] == lines


@pytest.mark.parametrize("compress", [bytes, gzip.compress, bz2.compress, lzma.compress])
def test_shuffled_tasks_cost_their_own_rows(write, monkeypatch, compress):
    monkeypatch.setattr(blocks, "BLOCK_BYTES", 200)
    content = saved([["n", "x"], *([n, f"line\n{n}"] for n in range(1000))]).encode()
    reader = open_reader(write(compress(content)))
    tasks = reader.tasks(25)
    random.Random(0).shuffle(tasks)
    copy = pickle.loads(pickle.dumps(reader))
    with (
        mock.patch.object(blocks, "inflate", wraps=blocks.inflate) as opened,
        mock.patch.object(dialect, "end_line", wraps=dialect.end_line) as parsed,
    ):
        for task in tasks:
            expected = [{"n": n, "x": f"line\n{n}"} for n in range(task.start, task.end)]
            assert list(copy.read_records(task)) == expected
    assert opened.call_count <= 4
    assert sum(len(call.args[0]) for call in parsed.call_args_list) < 2 * len(content)


def test_tasks_in_order_inflate_once_even_if_each_unpickles_the_reader(write, small_blocks):
    reader = open_reader(write(gzip.compress(saved([["n"], *zip(range(200))]).encode())))
    tasks, pickled = reader.tasks(7), pickle.dumps(reader)
    with mock.patch.object(blocks, "inflate", wraps=blocks.inflate) as opened:
        read = [row["n"] for task in tasks for row in pickle.loads(pickled).read_records(task)]
    assert (read, opened.call_count) == (list(range(200)), 1)


def test_a_cut_gzip_file_is_refused(write):
    with pytest.raises(CorruptDataError, match="cut or damaged"):
        rows(write(gzip.compress(b"a,b\n" + b"1,2\n" * 99)[:-6], "t.csv.gz"))


def test_a_changed_file_is_noticed(write):
    path = write("a,b\n1,2\n")
    reader = open_reader(path)
    before = reader.fingerprint()
    assert before == open_reader(path).fingerprint()
    assert before != open_reader(path, null_values="?").fingerprint()
    write("a,b\n1,23\n")
    assert before != open_reader(path).fingerprint()
    with pytest.raises(DataprepError, match="changed"):
        list(reader.read_records(Task(path, 0, 1)))
