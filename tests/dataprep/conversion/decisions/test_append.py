"""An append leaves out what it knows, replaces what grew, and adds all else. Once."""

import gzip
import json
import os
import shutil
import zlib
from dataclasses import replace
from pathlib import Path

import pytest

import dataprep
from dataprep.history.ledger import Ledger
from dataprep.history.trace import trace
from readers import DataprepError, Reader, open_reader
from tests.archives import write_tar
from tests.stored import examples_of, manifest_of, records_of, tree

FIXTURES = Path(__file__).parents[3] / "fixtures"


@pytest.fixture
def append(out):
    """Append, and check that the same command changes nothing the second time."""

    def run(source, **options):
        result, before = dataprep.convert(source, out, append=True, **options), tree(out)
        assert dataprep.convert(source, out, append=True, **options).action == "nothing"
        assert tree(out) == before
        return result

    return run


def test_a_table_file_is_known_by_its_bytes(folder, values, append, caplog):
    tables = folder({"a.csv": "id\n1\n2\n", "b.csv": "id\n3\n4\n"})
    for name in "abab":
        (tables / f"{name}.csv").touch()
        result = append(tables / f"{name}.csv")
    assert (values("id"), result.action) == ([1, 2, 3, 4], "nothing")
    assert "has all of this already" in caplog.text
    folder({"a.csv": "id\n1\n2\n5\n", "b.csv": "id\n6\n7\n", "copy.csv": "id\n3\n4\n"})
    result = append(tables)
    assert (result.changes, result.removed) == ({"added": 3, "changed": 2, "unchanged": 2}, 2)
    assert values("id") == [1, 2, 3, 4, 5, 6, 7]


@pytest.mark.parametrize(
    ("first", "then"),
    [
        ({"a.jsonl": '{"id":1}\n{"id":2}\n'}, {"a.jsonl": '{"id":30,"note":"x"}\n{"id":4}\n'}),
        ({"a.csv": "id,refund\n1,\n2,\n"}, {"a.csv": "30,5\n4,\n"}),
        (
            {"a.jsonl": '{"id":1}\n{"id":2}\n'},
            {"a.jsonl": '{"id":30}\n', "b.jsonl": '{"id":4,"note":"x"}\n'},
        ),
        ({"a.csv": "id\n1\n2\n3"}, {"a.csv": "0\n4\n"}),
    ],
    ids=["new key", "first value", "new key elsewhere", "half a line"],
)
@pytest.mark.parametrize(
    "options",
    [{}, {"shuffle": True}, {"dedup": "id"}, {"split": "a=0.5,b=0.5", "split_key": "id"}],
    ids=["plain", "shuffle", "dedup", "split"],
)
def test_a_log_that_grew_replaces_its_records(folder, values, append, first, then, options):
    append(source := folder(first), **options)
    folder({name: first.get(name, "") + more for name, more in then.items()})
    append(source, **options)
    assert values("id") == [1, 2, 4, 30]


@pytest.mark.parametrize("rows", [2, 3000])
@pytest.mark.parametrize("shuffle", [False, True])
def test_a_rotated_log_is_followed_among_others(out, folder, values, append, rows, shuffle):
    def lines(numbers):
        return "id\n" + "".join(f"{number}\n" for number in numbers)

    first, later = range(10, 10 + rows), [*range(10, 10 + rows), 5]
    source = folder({"a.csv": lines([1, 2]), "log.csv": lines(first), "z.csv": lines([3])})
    append(source, shuffle=shuffle)
    (source / "log.1.csv.gz").write_bytes(gzip.compress(lines(later).encode()))
    folder({"log.csv": lines([6])})
    append(source, shuffle=shuffle)
    assert values("id") == sorted([1, 2, 3, 6, *later])
    assert append(folder({"old.csv": lines(first)}, "backup")).action == "nothing"
    number = [one["id"] for one in examples_of(out)].index([3])
    assert trace(open_reader(out), number).inputs == [(f"{source}/z.csv", None, 0)]


def test_rows_that_are_equal_by_chance_are_all_kept(folder, values, append):
    append(folder({"mon.csv": "id\n1\n2\n"}))
    append(folder({"mon.csv": "id\n1\n2\n3\n"}))
    append(folder({"tue.csv": "id\n7\n8\n3\n"}) / "tue.csv")
    assert values("id") == [1, 2, 3, 3, 7, 8]


def test_snapshots_that_each_hold_the_last_one_give_each_row_once(folder, values, append):
    for day, rows in (("mon", "1\n"), ("tue", "1\n2\n"), ("wed", "1\n2\n3\n")):
        append(folder({f"{day}.csv": f"id\n{rows}"}))
    assert values("id") == [1, 2, 3]


def test_equal_files_of_two_partitions_are_two_inputs(folder, values, append):
    for day in (1, 2):
        append(folder({f"ds={day}/part-0.csv": "id\n7\n"}))
    assert values("ds") == [1, 2]


def test_a_binary_table_is_known_without_comparing_rows(parquet, values, append, monkeypatch):
    monkeypatch.setattr("dataprep.history.rows.range_digest", None)
    append(parquet({"id": [1, 2]}, "a/1.parquet").parent)
    parquet({"id": [1, 2]}, "b/renamed.parquet")
    append(parquet({"id": [3, 4]}, "b/2.parquet").parent)
    assert values("id") == [1, 2, 3, 4]


def test_another_hook_gets_only_the_new_inputs(folder, values, append):
    append(source := folder({"1": "a", "2": "b"}), hook=lambda f, name: {"v": f"{name} old"})
    assert append(source, hook=lambda f, name: {"v": f"{name} new"}).action == "nothing"
    append(folder({"3": "c"}), hook=lambda f, name: {"v": f"{name} new"})
    assert values("v") == ["1 old", "2 old", "3 new"]


def test_a_tar_of_a_folder_has_the_folders_files(tmp_path, folder, values, append):
    append(write_tar(tmp_path / "x.tar", [("./cat/1", b"c"), ("./dog/1", b"d")]))
    append(folder({"cat/1": "c", "dog/1": "d", "dog/2": "e"}))
    assert values("data") == ["c", "d", "e"]


def test_sources_that_only_look_alike_are_all_appended(tmp_path, values, append):
    for day in "123":
        (tmp_path / day).mkdir()
        os.utime(write_tar(tmp_path / day / "data.tar", [("x/1", day.encode())]), (0, 0))
        append(tmp_path / day / "data.tar")
    assert values("data") == ["1", "2", "3"]


def prepare_batch(batch):
    return batch


@pytest.mark.parametrize("hook", [None, prepare_batch])
def test_a_sample_that_gained_files_replaces_its_record(out, folder, append, hook):
    job = {"group_by_key": True, "hook": hook, "reader_options": {"allow_missing": True}}
    first = {"a.jpg": "a", "a.x": "1", "a.y": "2", "b.jpg": "b"}
    append(folder(first), **job)
    append(folder({"b.x": "3", "b.y": "4"}), **job)
    found = sorted((one["__key__"], one["x"], one["y"]) for one in examples_of(out))
    assert found == [([b"a"], [b"1"], [b"2"]), ([b"b"], [b"3"], [b"4"])]
    assert append(folder(first, "backup"), **job).action == "nothing"


def test_a_grown_sample_needs_the_rest_of_its_batch(out, folder, append):
    job = {"group_by_key": True, "hook": prepare_batch}
    append(folder({"a.jpg": "a", "b.jpg": "b"}), **job)
    before = tree(out)
    with pytest.raises(DataprepError, match="inputs that this source lacks"):
        append(folder({"b.jpg": "b", "b.x": "1"}, "later"), **job)
    assert tree(out) == before


def test_an_updated_dataset_is_appended_once(tmp_path, folder, values, append):
    for files in ({"cat/1": "c", "dog/1": "d"}, {"ant/1": "a"}):
        dataprep.convert(folder(files), tmp_path / "mid", update=True)
        append(tmp_path / "mid")
    assert values("data") == ["a", "c", "d"]


def test_a_dataset_whose_shards_were_rewritten_is_refused(tmp_path, folder, values, append):
    source = folder({"cat/1": "a", "cat/2": "b", "dog/1": "c"})
    dataprep.convert(source, mid := tmp_path / "mid", update=True)
    append(mid)
    dataprep.convert(folder({"cat/2": "edited"}), mid, update=True)
    with pytest.raises(DataprepError, match="would be repeated"):
        append(mid)
    assert values("data") == ["a", "b", "c"]


def test_a_dataset_that_was_restored_to_other_shards_is_refused(tmp_path, folder, values, append):
    source = folder({"cat/1": "a", "cat/2": "b", "dog/1": "c"})
    dataprep.convert(source, mid := tmp_path / "mid", update=True)
    dataprep.convert(folder({"cat/2": "edited"}), mid, update=True)
    append(mid)
    dataprep.restore(mid, 1)
    with pytest.raises(DataprepError, match="would be repeated"):
        append(mid)
    assert values("data") == ["a", "c", "edited"]


def test_a_plugins_shard_is_known_by_all_its_rows(out, append):
    class Day(Reader):
        def __init__(self, day, count):
            self.day, self.count = day, count

        def create_shards(self):
            return {"rows": (0, self.count)}

        def read_records(self, task):
            return [b"%d %d" % (self.day, n) for n in range(task.start, task.end)]

    for day, count in ((1, 2), (2, 2), (1, 2), (2, 3)):
        append(Day(day, count))
    assert records_of(out) == [b"1 0", b"1 1", b"2 0", b"2 1", b"2 2"]


def test_rejected_rows_are_tried_again(tmp_path, out, folder, values, append):
    def hook(row):
        assert row["id"] != 2 or (tmp_path / "mended").exists()
        return row

    append(source := folder({"a.csv": "id\n1\n2\n"}), hook=hook, on_error="skip")
    (tmp_path / "mended").touch()
    append(source, hook=hook, on_error="skip")
    assert values("id") == [1, 2]
    append(folder({"a.csv": "id\n1\n2\n3\n"}), hook=hook, on_error="skip")
    assert values("id") == [1, 2, 3] and dataprep.verify(out).ok


@pytest.fixture
def released(tmp_path, out):
    """Copy a dataset to which release 0.1 appended src/log.csv with 1 and 2, and then with 3."""
    shutil.copytree(FIXTURES / "appended-v2", out)
    manifest, name = manifest_of(out), f"{tmp_path}/src/log.csv"
    for entry in manifest["conversions"]:  # The log lay elsewhere then.
        ledger = Ledger.read(str(out), entry)
        pages = [replace(p, runs=[r._replace(unit=name) for r in p.runs]) for p in ledger.pages]
        units = dict(zip([name], ledger.units.values(), strict=True))
        replace(ledger, units=units, pages=pages).write(str(out / entry["ledger"]), ())
        entry["ledger_crc32"] = zlib.crc32((out / entry["ledger"]).read_bytes())
    (out / "manifest.json").write_text(json.dumps(manifest))


@pytest.mark.usefixtures("released")
@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({"log.csv": "id\n1\n2\n3\n"}, [1, 2, 3]),
        ({"renamed.csv": "id\n1\n2\n3\n"}, [1, 2, 3]),
        ({"log.csv": "id\n1\n2\n3\n4\n"}, [1, 2, 3, 4]),
        ({"log.csv": "id\n7\n8\n3\n"}, [1, 2, 3, 3, 7, 8]),
    ],
    ids=["same", "renamed", "grown", "new"],
)
def test_appends_go_on_from_those_of_the_last_release(folder, values, append, files, expected):
    append(folder(files))
    assert values("id") == expected
    shutil.rmtree(folder({}))
    append(folder({"log.csv": "id\n1\n2\n3\n4\n5\n"}))
    assert values("id") == sorted([*expected, *{4, 5} - {*expected}])


@pytest.mark.usefixtures("released")
def test_a_released_log_that_cannot_be_compared_is_refused(folder, append):
    with pytest.raises(DataprepError, match="nothing tells whether it grew"):
        append(folder({"log.csv": "id\n1\n2\n3\n4.5\n"}))


@pytest.mark.usefixtures("released")
def test_an_update_converts_a_released_dataset_again_once(out, folder, values):
    source = folder({"log.csv": "id\n1\n2\n3\n4.5\n"})
    first, second = (dataprep.convert(source, out, update=True) for _ in range(2))
    assert "read some inputs differently" in first.reasons[0] and second.action == "nothing"
    assert values("id") == [1, 2, 3, 4.5]


@pytest.mark.parametrize("rotated", ["app.csv.1", "app.csv.2.gz", "app.csv-20240301"])
def test_a_rotated_log_gives_the_rows_that_it_gained(folder, values, append, rotated):
    append(logs := folder({"app.csv": "id\n1\n2\n"}))
    text = b"id\n1\n2\n3\n"
    (logs / rotated).write_bytes(gzip.compress(text) if rotated.endswith("gz") else text)
    folder({"app.csv": "id\n4\n"})
    append(logs)
    assert sorted(values("id")) == [1, 2, 3, 4]


def test_two_files_that_grew_from_one_are_appended_in_turn(folder, values, append):
    append(logs := folder({"app.csv": "id\n1\n"}))
    folder({"app.csv.1": "id\n1\n2\n", "app.csv": "id\n1\n2\n3\n"})
    with pytest.raises(DataprepError, match=r"append \S+app.csv.1 alone first"):
        append(logs)
    append(logs / "app.csv.1")
    append(logs)
    assert values("id") == [1, 2, 3]


def test_an_append_takes_over_a_failed_one_only_with_its_inputs(tmp_path, out, values, append):
    def hook(file, name):
        return {"id": int(file.read())}

    def arrive(name, *ids):
        return write_tar(tmp_path / f"{name}.tar", [(f"{name}/{one}", one.encode()) for one in ids])

    tars = [arrive("a", *"1234"), arrive("b", "x"), arrive("c", *"6789")]
    with pytest.raises(DataprepError, match="failed on b/x"):
        dataprep.convert(tars, out, append=True, hook=hook, workers=1)
    arrive("b", "5")
    with pytest.raises(DataprepError, match="can't resume"):
        append(later := arrive("d", "10"), hook=hook, workers=1)
    append([*tars, later], hook=hook, workers=1)
    assert values("id") == [*range(1, 11)]
