"""A text table that is converted during its survey must give what two passes over it give."""

import collections
import csv
import gzip
import io
import json
import random
import shutil

import pytest

import dataprep
from dataprep.conversion.sources import drafts
from dataprep.conversion.tasks.rows import RangeFeed
from readers import DataprepError
from readers.tables import files
from readers.tables.text import blocks, jsonl, survey
from tests.inline import inline  # noqa: F401
from tests.stored import examples_of, tree

# A column's usual values, and those of which one may come late.
JSON_COLUMNS = [
    ([1, 2, None], [2.5, "x", 2**60, 2**70, float("nan")]),
    ([0.5, 3], [2**60, True]),
    ([None], [1, "late", [1], {"a": 1}]),
    (["2024-01-31", "2024-02-01T10:00:00+01:00"], ["é", 1]),
    ([[], [1, 2], None], [[2.5], [None], [[1]]]),
    ([{"a": 1}, {}], [{"b": "x"}, {"a": 0.5}]),
    ([{}], [{"a": None}]),
]
CSV_COLUMNS = [
    (["1", "20", ""], ["2.5", "007", "x", "NA", "?", " 3", "1,234", str(2**60)]),
    (["0.5", "NA", "3"], ["null", str(2**60)]),
    ([""], ["1", "late", "NA"]),
    (["word", "two\nlines", "NA", 'a "b"'], ["null"]),
    (["01/02/2024"], ["31/01/2024", "x"]),
    (["2024-01-31"], ["2024-01-31 10:00:00"]),
    (["true", "false"], ["1"]),
]
DEEP = '{"c0": ' + "[" * 99 + "]" * 99 + "}"
OPTIONS = [
    {},
    {},
    {"on_error": "skip"},
    {"shard_size": 2000},
    {"records_per_file": 70, "format": "tfrecord"},
    {"split": "train=0.7,val=0.3", "split_key": "id"},
    {"columns": "c0,id"},
]


def write_table(folder, seed):
    """Write a few files with some late surprises, and return options to convert them with."""
    draw = random.Random(seed)
    kind = draw.choice(["jsonl", "jsonl", "csv", "csv", "txt"])
    columns = draw.sample(CSV_COLUMNS if kind == "csv" else JSON_COLUMNS, 2)
    count, above = draw.choice([2, 3, 3, 8]), draw.choice(["", "", "day={}/", "{split}/"])
    is_packed, surprise = count == 8 or draw.random() < 0.3, draw.choice([0, 0.7, 1.5]) / count
    for number in range(count):
        rows = [
            {"id": 1000 * number + at}
            | {f"c{n}": draw.choice(usual) for n, (usual, _) in enumerate(columns)}
            for at in range(draw.choice([1, 100, 250]) if number else 250)
        ]
        if draw.random() < surprise:
            late = draw.randrange(3 if kind == "jsonl" else 2)
            draw.choice(rows)[f"c{late}"] = draw.choice(columns[late % 2][1])
        lines = list(map(json.dumps, rows))
        if kind == "csv":
            text = io.StringIO()
            csv.writer(text, lineterminator="\0").writerows([rows[0], *map(dict.values, rows)])
            lines = text.getvalue().split("\0")
        if draw.random() < surprise / 2:
            odd = draw.choice(["\n" * 300, "\n", '{"id": ', "\udcff", DEEP])
            lines.insert(draw.randint(1, len(lines)), odd)
        data = "\n".join(lines).encode(errors="surrogateescape")
        name = above.format(number % 2, split=["train", "test"][number % 2]) + f"{number}.{kind}"
        (path := folder / (name + ".gz" * is_packed)).parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(gzip.compress(data) if is_packed else data)
    return (
        {"reader": "lines", **draw.choice(OPTIONS[:5])} if kind == "txt" else draw.choice(OPTIONS)
    )


@pytest.fixture
def small(monkeypatch):
    """Make a few kilobytes have many blocks and tasks. Count the tasks that read their rows."""
    monkeypatch.setattr(blocks, "BLOCK_BYTES", 64)
    monkeypatch.setattr(blocks.pa, "cpu_count", lambda: 1)
    monkeypatch.setattr(files, "TASK_BYTES", 2000)
    monkeypatch.setattr(survey, "_GROUP_BYTES", 1)
    counts, convert = collections.Counter(), RangeFeed.convert

    def counted(*arguments):
        counts["read again"] += 1
        return convert(*arguments)

    monkeypatch.setattr(RangeFeed, "convert", counted)
    return counts


def outcome(source, out, **options):
    shutil.rmtree(out, ignore_errors=True)
    try:
        dataprep.convert(source, out, sync=False, **{"workers": 1} | options)
    except DataprepError as error:
        return str(error)
    return tree(out)


def in_two_passes(monkeypatch, source, out, **options):
    """Infer the types of every block, and only then convert."""
    with monkeypatch.context() as patch:
        patch.setattr(drafts, "can_share_out", lambda *_: False)
        patch.setattr(jsonl, "parse_as_known", lambda *_: None)
        return outcome(source, out, **options)


@pytest.mark.parametrize("seed", range(24))
def test_late_values_give_the_bytes_or_the_error_of_two_passes(tmp_path, monkeypatch, small, seed):
    source, out = tmp_path / "in", tmp_path / "out"
    options = write_table(source, seed)
    assert outcome(source, out, **options) == in_two_passes(monkeypatch, source, out, **options)


def write_numbers(folder, suffix, last="7", count=3, rows=200):
    folder.mkdir(exist_ok=True)
    line, head = ('{{"n": {}}}\n', "") if suffix.startswith("jsonl") else ("{},x\n", "n,v\n")
    for number in range(count):
        values = [*range(10**6, 10**6 + rows), last if number == count - 1 else number]
        data = (head + "".join(map(line.format, values))).encode()
        packed = gzip.compress(data) if suffix.endswith("gz") else data
        (folder / f"{number}.{suffix}").write_bytes(packed)
    return folder


@pytest.mark.parametrize(("suffix", "count"), [("jsonl", 3), ("jsonl.gz", 8), ("csv.gz", 3)])
def test_steady_types_need_no_second_pass(tmp_path, monkeypatch, small, suffix, count):
    source, opened = write_numbers(tmp_path / "in", suffix, count=count, rows=700), []
    monkeypatch.setattr("dataprep.history.contents._hash_file", opened.append)
    result = dataprep.convert(source, tmp_path / "out", workers=1)
    assert (result.records, result.resumed) == (701 * count, 0)
    assert not small and not opened
    shutil.copytree(source, tmp_path / "copy")  # An append knows a file by the survey's digest.
    monkeypatch.undo()
    assert dataprep.convert(tmp_path / "copy", tmp_path / "out", append=True).action == "nothing"


def test_only_the_tasks_with_too_narrow_types_are_redone(tmp_path, small):
    (source := tmp_path / "in").mkdir()
    (source / "0.jsonl").write_text('{"n": 1}\n' * 300 + '{"n": 0.5}\n' * 1000)
    (source / "1.jsonl").write_text('{"n": 0.5}\n')
    dataprep.convert(source, tmp_path / "out", workers=1)
    assert [one["n"] for one in examples_of(tmp_path / "out")] == [[1.0]] * 300 + [[0.5]] * 1001
    assert small["read again"] == 3  # Of 8: before the change, at it, and the other file's start.


def test_a_hook_sees_only_the_final_types(tmp_path, small):
    seen = set()
    source = write_numbers(tmp_path / "in", "jsonl", last="0.5")
    dataprep.convert(source, tmp_path / "out", hook=lambda row: seen.add(type(row["n"])) or row)
    assert seen == {float}


@pytest.mark.parametrize("last", ["7", "0.5"])
@pytest.mark.parametrize("workers", [1, 99])
def test_an_interrupted_job_keeps_the_drafts_that_hold(tmp_path, monkeypatch, small, last, workers):
    source, out = write_numbers(tmp_path / "in", "csv", last), tmp_path / "out"
    expected = in_two_passes(monkeypatch, source, out)

    def interrupt(progress):
        if progress.done > 300:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        outcome(source, out, progress=interrupt)
    resumed = dataprep.convert(source, out, workers=workers).resumed
    assert resumed == 402 if last == "7" else resumed < 402
    assert tree(out) == expected


def test_a_mended_table_needs_no_overwrite(tmp_path, small):
    source = write_numbers(tmp_path / "in", "jsonl", last='"x"')
    assert "2.jsonl, line 201" in outcome(source, tmp_path / "out")
    assert dataprep.convert(write_numbers(source, "jsonl"), tmp_path / "out").records == 603


def test_an_update_with_a_wider_type_converts_all(tmp_path, small):
    source, out = write_numbers(tmp_path / "in", "csv"), tmp_path / "out"
    dataprep.convert(source, out, update=True, workers=1)
    assert not small
    (source / "3.csv").write_text("n,v\n007,x\n")
    dataprep.convert(source, out, update=True, workers=1)
    numbers = [one["n"] for one in examples_of(out)]
    assert (len(numbers), numbers[0], numbers[-1]) == (604, [b"1000000"], [b"007"])
