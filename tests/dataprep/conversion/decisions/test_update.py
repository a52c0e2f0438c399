import json
import os
import shutil
import struct
import zipfile
import zlib
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import dataprep
from dataprep.history.trace import trace
from readers import DataprepError, open_reader
from readers.inventory.loader import Loader
from tests import commands
from tests.archives import write_tar
from tests.odps.projects import server  # noqa: F401
from tests.stored import examples_of, manifest_of, records_of, tree

FIXTURES = Path(__file__).parents[3] / "fixtures"
LOGGING = """
    def prepare_data(file, name):
        with open(f"{HERE}/calls", "a") as calls:
            print(name, file=calls)
        text = file.read().decode()
        assert text != "bad" or flag("mended")
        return {"name": name, "text": text}
"""


@pytest.fixture
def tars(tmp_path):
    """Four tars of five files. Call it to write one of them again, with some files changed."""

    def write(number, **changes):
        files = {f"f{number}_{n}": f"text {number} {n}" for n in range(5)} | changes
        entries = [(name, text.encode()) for name, text in files.items() if text is not None]
        write_tar(write.folder / f"{number}.tar", entries)

    write.folder = tmp_path / "tars"
    write.folder.mkdir()
    for number in range(4):
        write(number)
    return write


@pytest.fixture
def update(tmp_path, tars, out, hook_file):
    """Update the output from the tars, and return the result and the inputs that were converted."""
    hook = hook_file(LOGGING)

    def run(**options):
        (tmp_path / "calls").write_text("")
        job = {"hook": hook, "on_error": "skip", "records_per_file": 5} | options
        result = dataprep.convert(tars.folder, out, update=True, **job)
        seen = sorted((tmp_path / "calls").read_text().split())
        if not result.dry_run:
            dataprep.convert(tars.folder, tmp_path / "fresh", overwrite=True, **job)
            assert sorted(records_of(out)) == sorted(records_of(tmp_path / "fresh"))
        return result, seen

    return run


@pytest.mark.parametrize("engine", ["local", pytest.param("spark", marks=pytest.mark.slow)])
def test_only_what_changed_is_converted(tmp_path, tars, out, update, engine, request):
    if engine == "spark":
        request.getfixturevalue("spark")
    tars(0, f0_1="bad")
    assert update()[0].action == "create"
    tars(1, f1_0="edited", f1_1=None, extra="new")
    (tars.folder / "3.tar").rename(tmp_path / "gone.tar")
    (tmp_path / "mended").touch()
    before = tree(out)
    plan, seen = update(dry_run=True)
    changes = {"added": 1, "changed": 1, "retried": 1, "removed": 6, "unchanged": 12}
    assert (plan.changes, plan.removed, seen, tree(out)) == (changes, 7, [], before)
    result, seen = update(engine=engine)
    assert (result.changes, seen) == (changes, ["extra", "f0_1", "f1_0"])
    assert not (out / "rejected.jsonl").exists() and dataprep.verify(out).ok


def test_untouched_shards_stay_and_no_change_reads_nothing(tars, out, update, monkeypatch):
    update()
    inodes = {path.name: path.stat().st_ino for path in (out / "data").iterdir()}
    tars(2, f2_0="edited")
    update()
    now = {path.name: path.stat().st_ino for path in (out / "data").iterdir()}
    assert inodes.items() - now.items() == {("data-00002.recordio", inodes["data-00002.recordio"])}
    before = tree(out)
    monkeypatch.setattr(Loader, "load", None)
    monkeypatch.setattr("readers.files.base.FileReader.scan", None)
    hook = tars.folder.parent / "code" / "hook.py"
    result = dataprep.convert(tars.folder, out, hook=hook, records_per_file=5, update=True)
    assert (result.action, result.changes, tree(out)) == ("nothing", {"unchanged": 20}, before)


def test_a_touched_tar_is_compared_and_not_converted(tars, update):
    update()
    os.utime(tars.folder / "0.tar")
    result, seen = update()
    assert (result.action, seen) == ("nothing", [])


@pytest.mark.parametrize(
    ("first", "then", "reason"),
    [
        ({}, {"records_per_file": 7}, "records_per_file changed from 5 to 7"),
        ({"shuffle": True}, {"shuffle": True}, "a shuffle mixes all records"),
        ({"dedup": "text"}, {"dedup": "text"}, "--dedup compares all records"),
    ],
    ids=["option", "shuffle", "dedup"],
)
def test_it_says_why_everything_is_converted(tars, update, caplog, first, then, reason):
    update(**first)
    tars(0, f0_0="edited")
    result, seen = update(**then)
    assert (result.action, len(seen)) == ("overwrite", 20)
    assert reason in result.reasons[0] and reason in caplog.text


@pytest.mark.parametrize("shuffle", [False, True])
def test_class_numbers_never_change(out, folder, shuffle):
    source = folder({"cat/1": "c", "dog/1": "d", "dog/2": "d"})
    dataprep.convert(source, out, update=True, shuffle=shuffle)
    result = dataprep.convert(folder({"ant/1": "a"}), out, update=True, shuffle=shuffle)
    assert result.records == (4 if shuffle else 1)
    shutil.rmtree(source / "cat")
    dataprep.convert(folder({"bee/1": "b"}), out, update=True, shuffle=shuffle)
    pairs = sorted((one["label"][0], one["data"][0]) for one in examples_of(out))
    assert pairs == [(1, b"d"), (1, b"d"), (2, b"a"), (3, b"b")]
    assert manifest_of(out)["class_names"] == ["cat", "dog", "ant", "bee"]


def test_a_table_whose_type_widens_is_converted_as_a_whole(tmp_path, out, folder):
    source = folder({"1.csv": "x\n1\n"})
    dataprep.convert(source, out, update=True)
    folder({"2.csv": "x\n2.5\n"})
    dataprep.convert(source, out, update=True)
    dataprep.convert(source, tmp_path / "fresh")
    assert sorted(records_of(out)) == sorted(records_of(tmp_path / "fresh"))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kept", "before", "after"),
    [
        ("id,c,n\n1,NA,1\n", "id,c,n\n2,US,2\n", "id,c,n\n2,US,NA\n"),
        ("id,c,n\n1,NA,1\n", "id,c,n\n2,US,NA\n", "id,c,n\n2,US,2\n"),
        ("id,d\n1,01/02/2024\n", "id,d\n2,25/02/2024\n", "id,d\n2,02/25/2024\n"),
        ("id;v\n1;1.234\n", "id;v\n2;2.5\n", "id;v\n2;7,5\n"),
    ],
)
def test_a_file_is_redone_when_another_changes_how_it_is_read(tmp_path, out, kept, before, after):
    (source := tmp_path / "days").mkdir()
    (source / "0.csv").write_text(kept)
    seen = []
    for text in (before, after):
        (source / "1.csv").write_text(text)
        dataprep.convert(source, out, update=True, workers=1)
        seen.append(records_of(out)[0])
    dataprep.convert(source, tmp_path / "fresh", workers=1)
    assert records_of(out) == records_of(tmp_path / "fresh") and seen[0] != seen[1]


def test_only_changed_odps_partitions_are_read(server, out, values):  # noqa: F811
    parts = {f"ds={day}": pa.table({"id": [day, day + 10]}) for day in range(3)}
    url = server.create({"id": "bigint"}, parts, keys={"ds": "bigint"})
    dataprep.convert(url, out, update=True)
    assert manifest_of(out)["conversions"][0]["origin"]["partitions"] == ["ds=0", "ds=1", "ds=2"]
    server.table(url).put("ds=1", pa.table({"id": [7]}))
    del server.table(url).parts["ds=2"]
    server.started.clear()
    dataprep.convert(url, out, update=True, allow_shrink=True)
    assert (values("id"), len(server.started)) == ([0, 7, 10], 1)
    assert (dataprep.convert(url, out, update=True).action, len(server.started)) == ("nothing", 1)


@pytest.mark.parametrize("shuffle", [False, True])
def test_each_record_is_traced_to_its_input(tars, out, update, shuffle):
    update(shuffle=shuffle, split="a=0.5,b=0.5")
    tars(1, f1_0=None, f1_1="edited")
    update(shuffle=shuffle, split="a=0.5,b=0.5")
    for number, example in enumerate(examples_of(out)):
        ((source, name, _),) = trace(open_reader(out), number).inputs
        assert name.encode() == example["name"][0] and source.endswith(f"{name[1]}.tar")


def test_the_commands_show_the_origin_and_hide_secrets(tmp_path, out, hook_file):
    pq.write_table(pa.table({"id": range(100, 130)}), tmp_path / "t.parquet", 8)
    hook = hook_file("def prepare_data(row, by, api_key): return row if row['id'] % by else None")
    parameters = {"by": 2, "api_key": "hunter2"}
    dataprep.convert(tmp_path / "t.parquet", out, hook=hook, hook_params=parameters)
    found = commands.succeed("trace", out, 9)
    assert found["inputs"] == [{"source": f"{tmp_path}/t.parquet", "name": None, "row": 19}]
    shown = commands.run("inspect", out).stdout
    assert "t.parquet" in shown and "hook.py" in shown and "by=2" in shown
    assert b"hunter2" not in b"".join(tree(out).values())
    assert "There is no record 15" in commands.fail("trace", out, 15)


def test_a_stored_ledger_opens_and_a_newer_one_is_refused(out):
    shutil.copytree(FIXTURES / "ledger-v1", out)
    names = [trace(open_reader(out), number).inputs[0].name for number in range(3)]
    assert names == [example["filename"][0].decode() for example in examples_of(out)]
    manifest = manifest_of(out)
    entry = manifest["conversions"][0]
    stored = (out / entry["ledger"]).read_bytes()
    (out / entry["ledger"]).write_bytes(newer := stored[:16] + struct.pack("<I", 3) + stored[20:])
    assert not dataprep.verify(out).ok
    entry["ledger_crc32"] = zlib.crc32(newer)
    (out / "manifest.json").write_text(json.dumps(manifest))
    with pytest.raises(DataprepError, match="from a newer dataprep"):
        trace(open_reader(out), 0)


def prepare_batch(batch):
    """Make records that depend on their neighbours, as padding does."""
    texts = [str(text) for text in batch["data"].to_pylist()]
    return {"text": texts, "batch": [" ".join(texts)] * len(texts)}


@pytest.mark.parametrize(
    ("changes", "redone"),
    [({"f1_4": "edited"}, 1), ({"f1_2": "edited"}, 2), ({"g": "new"}, 2), ({"f1_2": None}, 2)],
    ids=["last", "middle", "added", "removed"],
)
def test_whole_batches_of_files_are_redone(tmp_path, tars, out, changes, redone):
    job = {"hook": prepare_batch, "batch_size": 2}
    dataprep.convert(tars.folder, out, update=True, **job)
    tars(1, **changes)
    assert dataprep.convert(tars.folder, out, update=True, **job).records == redone
    dataprep.convert(tars.folder, tmp_path / "fresh", **job)
    assert sorted(records_of(out)) == sorted(records_of(tmp_path / "fresh"))


def test_a_stream_is_redone_whole(tars, out):
    def prepare_stream(files):
        yield {"all": b"".join(file.read() for file, _ in files)}

    dataprep.convert(tars.folder, out, hook=prepare_stream, update=True)
    tars(1, f1_2="edited")
    result = dataprep.convert(tars.folder, out, hook=prepare_stream, update=True)
    assert "prepare_stream" in result.reasons[0] and b"edited" in records_of(out)[0]


@pytest.mark.parametrize("size", [None, 2])
def test_whole_batches_of_rows_are_redone(tmp_path, out, parquet, size):
    job = {"hook": prepare_batch, "batch_size": size}
    for last in (["c", "d", "e"], ["c", "d", "e", "f"]):
        parquet({"data": ["a", "b"]}, "t/1.parquet")
        parquet({"data": last}, "t/2.parquet")
        result = dataprep.convert(tmp_path / "t", out, update=True, **job)
    dataprep.convert(tmp_path / "t", tmp_path / "fresh", **job)
    assert result.records == 4 and sorted(records_of(out)) == sorted(records_of(tmp_path / "fresh"))


@pytest.mark.parametrize(
    ("first", "then", "feature", "expected"),
    [
        ({"c/1": "meow", "d/2": "woof"}, {"d/2": "woof", "c/3": "purr"}, "data", ["purr", "woof"]),
        (
            {"1.csv": "x\n1\n", "2.csv": "x\n2\n"},
            {"2.csv": "x\n2\n", "3.csv": "x\n3\n"},
            "x",
            [2, 3],
        ),
    ],
    ids=["files", "table"],
)
def test_a_zip_with_the_same_size_and_time_is_listed_again(
    tmp_path, out, values, first, then, feature, expected
):
    for members in (first, then):
        with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
            for name, text in members.items():
                archive.writestr(zipfile.ZipInfo(name), text)
        os.utime(tmp_path / "a.zip", (1e9, 1e9))
        dataprep.convert(tmp_path / "a.zip", out, update=True)
    assert values(feature) == expected
