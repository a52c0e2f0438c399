"""The first pass over text: shared among workers, or cut short, it must find the same."""

import json
import pickle
from unittest import mock

import cramjam
import pytest
from hypothesis import given
from hypothesis import strategies as st

from readers import DataprepError, Task, open_reader
from readers.io import compressed
from readers.tables.text import json_blocks, jsonl, survey
from tests.readers.tables.rows import refusal, rows
from tests.stored import read_all

CELLS = ["1", "007", "2.5", '"1,234"', "NA", "x", "2024-01-31", "01/02/2024", "31/01/2024", "true"]
VALUES = [1, 2.5, 2**60, "x", None, [], [1], [2.5], {"a": 1}, {"b": "x"}, {"a": "x"}]


def in_other_processes(function, shared, items):
    sent = [pickle.loads(pickle.dumps((function, shared, item))) for item in items]
    return reversed([(n, pickle.loads(pickle.dumps(f(s, i)))) for n, (f, s, i) in enumerate(sent)])


def outcome(folder, run):
    reader = open_reader(folder)
    try:
        reader.prepare(run)
        return reader.schema, read_all(reader)
    except DataprepError as error:
        return str(error)


def files_of(values):
    return st.lists(
        st.lists(st.sampled_from(values), min_size=1, max_size=2), min_size=2, max_size=3
    )


@given(
    files_of(CELLS).map(lambda f: ("csv", [["n,v", *(f"1,{c}" for c in one)] for one in f]))
    | files_of(VALUES).map(lambda f: ("jsonl", [[json.dumps({"v": v}) for v in one] for one in f]))
)
def test_files_surveyed_apart_give_what_one_pass_gives(tmp_path_factory, drawn):
    folder, (suffix, files) = tmp_path_factory.mktemp("table"), drawn
    for number, lines in enumerate(files):
        (folder / f"{number}.{suffix}").write_text("\n".join(lines))
    with mock.patch.object(survey, "_GROUP_BYTES", 1):
        apart, whole = outcome(folder, in_other_processes), outcome(folder, None)
    assert apart == whole or (isinstance(apart, str) and isinstance(whole, str))


@pytest.mark.parametrize(("name", "line"), [("csv", "{},x\n"), ("jsonl", '{{"n": {}}}\n')])
def test_a_limit_reads_only_the_start(write, small_blocks, tmp_path, name, line):
    text = "n,v\n" * (name == "csv") + "".join(map(line.format, range(2000)))
    write(text.encode() + b"\xff\n", f"1.{name}")
    write(b"\xff\n", f"2.{name}")
    reader = open_reader(tmp_path)
    reader.expect_at_most(3)
    first = Task(next(iter(reader.create_shards())), 0, 3)
    assert [row["n"] for row in reader.read_records(first)] == [0, 1, 2]
    assert "isn't UTF-8" in refusal(tmp_path)


def test_a_limit_reads_on_where_the_start_is_ambiguous(write, small_blocks):
    reader = open_reader(write("day\n" + "01/02/2024\n" * 500 + "31/01/2024\n"))
    reader.expect_at_most(1)
    assert read_all(reader)[0]["day"].month == 2


def test_zstd_frames_are_entered_in_the_middle(write, small_blocks, monkeypatch):
    monkeypatch.setattr(compressed, "_MARK_BYTES", 1)
    text = "".join(f'{{"n": {n}}}\n' for n in range(300)).encode()
    frames = [bytes(cramjam.zstd.compress(text[at : at + 500])) for at in range(0, len(text), 500)]
    path = write(b"".join(frames), "t.jsonl.zst")
    reader = open_reader(path)
    for task in reversed(reader.tasks(7)):
        assert [row["n"] for row in reader.read_records(task)] == list(range(task.start, task.end))
    assert not reader.streams()
    assert "cut or damaged" in refusal(write(b"".join(frames)[:-3], "cut.jsonl.zst"))


@pytest.mark.parametrize("first", [1.5, float("inf")])
def test_lines_of_many_megabytes(write, first):
    written = [
        {"x": first, "text": "a", "ids": [1]},
        {"x": 2, "text": "é" * 600_000, "ids": None},
        {"x": None, "text": None, "ids": [*range(200_000), 0.5]},
    ]
    assert rows(write("\n".join(map(json.dumps, written)), "t.jsonl")) == written


@pytest.mark.parametrize(
    ("end", "message"),
    [
        ('"x": "text"}', "changes its type"),
        ('"x": 9007199254740993}', "would be rounded"),
        ('"x": 1, "x": 2}', "comes twice"),
        ('"x": 1', "Expecting"),
    ],
)
def test_a_long_line_is_checked_like_any_other(write, end, message):
    said = refusal(write(f'{{"x": 1.5}}\n{{"s": "{"a" * 1_100_000}", {end}\n', "t.jsonl"))
    assert "line 2" in said and message in said


def test_sparse_lines_are_read_a_few_at_a_time(write, monkeypatch):
    monkeypatch.setattr(jsonl, "_CELLS_READ_AT_ONCE", 500)
    monkeypatch.setattr(json_blocks, "_LINES_SURVEYED_AT_ONCE", 7)
    lines = [json.dumps({f"k{n % 50}": n}) for n in range(200)]
    reader = open_reader(write("\n".join(lines), "t.jsonl"))
    assert {len(batch) for batch in reader.read_batches(reader.tasks()[0])} == {10}
    assert [row[f"k{n % 50}"] for n, row in enumerate(read_all(reader, 33))] == list(range(200))
    assert "line 201" in refusal(write("\n".join([*lines, '{"k3": "x"}']), "bad.jsonl"))


def test_lines_with_few_of_many_keys_keep_their_values(write):
    values = [0.5, 2, "text", [1, None], {"inner": True}, None]
    rows = [{f"k{n % 600}": values[n % 6], "id": n} for n in range(1200)]
    read = read_all(open_reader(write("\n".join(map(json.dumps, rows)), "t.jsonl")))
    assert read == [{**dict.fromkeys(read[0]), **row} for row in rows]


def test_a_nan_that_changes_a_type_is_located(write, small_blocks):
    text = '{"x": "a long enough text to end a block"}\n{}\n{"x": NaN}\n'
    assert "line 3: key 'x' changes its type" in refusal(write(text, "t.jsonl"))
