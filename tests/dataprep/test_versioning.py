"""Numbered versions: reading, restoring and pruning them, and readers that stay open."""

import json
import os
import pickle
import shutil
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from click.testing import CliRunner

import dataprep
from dataprep.conversion.publishing import retention
from dataprep.history.trace import trace
from jobs.cli import main
from readers import DataprepError, RandomAccess, TaskQueue, open_reader
from readers.io import owned, storage
from tests.archives import write_tar
from tests.inline import inline  # noqa: F401
from tests.stored import examples_of, file_records, manifest_of, parse, read_all, tree

FIXTURES = Path(__file__).parents[1] / "fixtures"
FAST = {"sync": False, "records_per_file": 4}


@pytest.fixture
def commit(tmp_path, out):
    """Make the source a file of four rows for each of `days`, and convert it."""

    def convert(*days, mode="update", to=out, **options):
        (source := tmp_path / "days").mkdir(exist_ok=True)
        for file in source.iterdir():
            if int(file.stem) not in days:
                file.unlink()
        for day in days:
            if not (file := source / f"{day}.parquet").exists():
                pq.write_table(pa.table({"id": rows(day)}), file)
        return dataprep.convert(source, to, **{mode: True}, **FAST | options)

    return convert


def rows(*days):
    return [10 * day + row for day in days for row in range(4)]


def ids(source, **options):
    return [parse(record)["id"][0] for record in read_all(open_reader(source, **options))]


def kept(out):
    return [one.number for one in dataprep.versions(out).versions]


def cli(*arguments):
    done = CliRunner().invoke(main, list(map(str, arguments)))
    return json.loads(done.stdout) if "--json" in arguments else done.stdout


def test_each_commit_is_a_version_that_costs_only_what_it_replaced(commit, out):
    commit(1, 2, 3)
    first, ledger = tree(out / "data"), next(out.glob("_ledger/*")).stat().st_size
    shared = (out / "data/data-00001.recordio").stat().st_ino
    result = commit(2, 3, 4)
    assert (result.version, result.records, result.total_records) == (2, 4, 12)
    (aside,) = out.glob("_versions/files/*")
    assert aside.read_bytes() == first["data-00000.recordio"]
    held = aside.stat().st_size + ledger + (out / "_versions/00001.json").stat().st_size
    assert (result.old_versions, result.old_bytes) == (1, held)
    assert (out / "data/data-00001.recordio").stat().st_ino == shared
    listed = [shard["path"] for shard in manifest_of(out)["shards"]]
    assert sorted(str(path.relative_to(out)) for path in out.rglob("*.recordio")) == listed
    assert [parse(record)["id"][0] for record in file_records(aside)] == rows(1)

    os.utime(out.parent / "days/2.parquet")
    assert (commit(2, 3, 4).version, commit(7, mode="overwrite").version) == (2, 3)
    assert [ids(f"{out}@{n}") for n in (1, 2, 3)] == [rows(1, 2, 3), rows(2, 3, 4), rows(7)]
    assert all(dataprep.verify(f"{out}@{n}", workers=1).ok for n in (1, 2, 3))
    found = [(v.action, v.records, v.added, v.removed) for v in dataprep.versions(out).versions]
    assert found == [("create", 12, 12, 0), ("update", 12, 4, 4), ("overwrite", 4, 4, 12)]


def test_a_version_is_named_wherever_a_dataset_is(commit, out, tmp_path, monkeypatch):
    commit(1, 2, split="a=0.5,b=0.5", split_key="id")
    sides = {name: ids(out / name) for name in "ab"}
    commit(5, mode="overwrite")
    monkeypatch.chdir(tmp_path)
    assert ids("out@1/a") == ids("out/a@1") == ids("out@1", split="a") == sides["a"]
    assert ids("out@1/b/*.recordio") == sides["b"]
    assert cli("inspect", "out@1", "--json")["version"] == 1
    assert (
        trace(open_reader("out@1/b"), 0).inputs[0].source.endswith(f"{sides['b'][0] // 10}.parquet")
    )
    assert dataprep.stats("out@1", workers=1).records == 8
    assert dataprep.convert("out@1/a", "copy", **FAST).records == len(sides["a"])
    assert dataprep.convert("out@1/b", "out", overwrite=True, **FAST).version == 3
    assert ids("out") == sides["b"]
    for source, problem in (
        ("out@4", "no version 4.*newest is 3"),
        ("out@0", "no version 0"),
        ("out@1/c", "no such split"),
        (["out@1", "out@2"], "two versions"),
        (["out", "out@1"], "two versions"),
        (["out@1", "out@1/a"], "named twice"),
    ):
        with pytest.raises(DataprepError, match=problem):
            open_reader(source)
    with pytest.raises(DataprepError, match="dataprep restore"):
        commit(1, to="out@1")


def test_a_folder_whose_name_ends_like_a_version(commit, out, tmp_path):
    commit(8, to=tmp_path / "out@2")
    commit(1, mode="overwrite")
    assert ids(f"{out}@2") == ids(f"{out}@2@1") == rows(8)
    commit(2, mode="overwrite")
    with pytest.raises(DataprepError, match=r"out/@2 for the version.*out\[@\]2"):
        open_reader(f"{out}@2")
    assert (ids(f"{out}/@2"), ids(f"{out}[@]2")) == (rows(2), rows(8))


def test_a_restored_version_is_updated_from_its_own_ledger(commit, out):
    commit(1, 2, 3)
    first = tree(out / "data")
    commit(9, mode="overwrite", format="tfrecord")
    assert cli("restore", out, 1, "--json")["version"] == dataprep.restore(out, 1).number == 3
    assert (tree(out / "data"), ids(f"{out}@2")) == (first, rows(9))
    assert len(list(out.glob("_versions/files/*"))) == 1
    result = commit(1, 2, 3, 4)
    assert (result.version, result.records, ids(out)) == (4, 4, rows(1, 2, 3, 4))
    assert "restore of 1" in cli("versions", out)
    next(out.glob("_versions/files/*")).write_bytes(b"cut")
    with pytest.raises(DataprepError, match="version 2 can't be restored"):
        dataprep.restore(out, 2)
    assert ids(out) == rows(1, 2, 3, 4)


def test_versions_go_when_their_own_time_has_passed(commit, out, monkeypatch):
    commit(1, 2, 3)
    monkeypatch.setattr(retention, "now", lambda: "2030-01-01T00:00:00Z")
    commit(1, 2, 3, 4, keep_days=30)
    commit(3, 4, 5)
    reader, users = open_reader(f"{out}@2"), out / "_versions/files/notes.txt"
    users.write_text("mine")
    assert dataprep.versions(out, prune=True).pruned == []
    monkeypatch.setattr(retention, "now", lambda: "2030-01-09T00:00:00Z")
    assert cli("versions", out, "--prune", "--json")["pruned"] == [2]
    assert (kept(out), ids(f"{out}@1")) == ([1, 3], rows(1, 2, 3))
    with pytest.raises(DataprepError, match=r"Version 2 .* was pruned") as caught:
        open_reader(f"{out}@2")
    assert caught.value.kind == "pruned"
    assert commit(3, 4, 5, keep_days=0).old_bytes == 0
    with pytest.raises(DataprepError, match=r"Version 2 .* was pruned"):
        ids(reader)
    assert kept(out) == [3] and len(tree(out)) == 3 + 3  # The manifest, its ledger and the note.
    assert users.read_text() == "mine"


def test_anothers_versions_folder_is_left_alone(commit, out):
    commit(1)
    (out / "_versions").mkdir()
    for name in ("log.json", "00001.json"):
        (out / "_versions" / name).write_text("mine")
        with pytest.raises(DataprepError, match=name):
            commit(2, mode="overwrite")
        assert (out / "_versions" / name).read_text() == "mine" and ids(out) == rows(1)
        (out / "_versions" / name).unlink()


def test_a_flat_folder_has_no_versions(commit, out):
    commit(1)
    commit(1, 2)
    assert commit(3, mode="overwrite", flat=True).version is None
    assert os.listdir(out) == ["data-00000.recordio"]
    with pytest.raises(DataprepError, match="no manifest"):
        dataprep.versions(out)


def test_each_version_has_its_own_rejected_inputs(tmp_path, out):
    def prepare_data(file, name):
        return {"id": int(file.read())}

    (source := tmp_path / "files").mkdir()
    (source / "good").write_text("1")
    readers = []
    for name in ("first", "second"):
        (source / name).write_text("no number")
        dataprep.convert(source, out, hook=prepare_data, on_error="skip", overwrite=True, **FAST)
        readers.append(open_reader(out))
        (source / name).unlink()
    dataprep.restore(out, 1)
    names = [[Path(one["name"]).name for one in reader.rejected()] for reader in readers]
    assert names == [["first"], ["second"]]


def same_sizes(tmp_path, out, first, **options):
    """Overwrite with shards that have the old ones' names, sizes, record counts and blocks."""
    table = pa.table({"id": range(first, first + 90), "pad": [bytes(50_000)] * 90})
    pq.write_table(table, source := tmp_path / "wide.parquet")
    options = {"format": "tfrecord", "records_per_file": 80, "sync": False} | options
    dataprep.convert(source, out, overwrite=True, **options)
    return list(range(first, first + 90))


@pytest.mark.parametrize("options", [{}, {"random_access": True}, {"compression": "gzip"}], ids=str)
def test_open_readers_never_get_another_versions_bytes(tmp_path, out, options):
    wanted = same_sizes(tmp_path, out, 1000, **options)
    untouched, started, lookups = open_reader(out), open_reader(out), RandomAccess(out)
    stream, copied = RandomAccess(out, decode=True), pickle.dumps(untouched)
    batches = started.read_batches(started.tasks()[0])
    records = next(batches).to_pylist()
    lookups[0]
    for first in (2000, 3000):
        same_sizes(tmp_path, out, first, **options)
    records += [record for batch in batches for record in batch.to_pylist()]
    assert [parse(record)["id"][0] for record in records] == wanted[:80]
    assert ids(untouched) == [int(one["id"]) for one in stream] == wanted
    assert [parse(lookups[n])["id"][0] for n in range(90)] == wanted
    dataprep.restore(out, 1)
    assert ids(untouched) == ids(pickle.loads(copied)) == wanted


@pytest.mark.slow
def test_a_cache_never_serves_another_versions_bytes(tmp_path, s3):
    out, cache = f"{s3}/cached", {"cache_dir": tmp_path / "cache"}
    wanted, readers = [], []
    for first in (1000, 2000):
        wanted.append(same_sizes(tmp_path, out, first, random_access=True, workers=1))
        readers += [(RandomAccess(out, decode=True, **options), first) for options in ({}, cache)]
        assert RandomAccess(out, decode=True, **cache)[3]["id"] == first + 3
    for records, first in readers:
        assert records[85]["id"] == first + 85
        assert [int(one["id"]) for one in records] == list(range(first, first + 90))
    assert [ids(f"{out}@{n}", **cache) for n in (1, 2)] == wanted
    assert dataprep.restore(out, 1, keep_days=0).number == 3 and ids(out, **cache) == wanted[0]
    assert not storage.names_in(f"{out}/_versions")


class Killed(BaseException):
    pass


@pytest.mark.parametrize("renames", [False, True], ids=["copies", "renames"])
@pytest.mark.parametrize("step", ["restore", "prune"])
def test_a_kill_at_every_step(commit, out, tmp_path, monkeypatch, step, renames):
    commit(1, 2, random_access=True)
    commit(3, mode="overwrite", random_access=True)
    changes_left = [1000]

    def counted(function):
        def call(*arguments, **options):
            changes_left[0] -= 1
            if changes_left[0] < 0:
                raise Killed
            return function(*arguments, **options)

        return call

    def rename(source, target):  # As HDFS publishes.
        if os.path.exists(source):
            os.replace(source, target)

    def run(folder):
        if step == "restore":
            return dataprep.restore(folder, 1)
        return dataprep.versions(folder, prune=True, keep_days=0)

    monkeypatch.setattr(storage, "publish", counted(rename if renames else storage.publish))
    monkeypatch.setattr(storage, "write_atomically", counted(storage.write_atomically))
    monkeypatch.setattr(storage, "sync", lambda _: None)
    monkeypatch.setattr(owned, "_remove_each", lambda paths: [*map(remove, paths)])
    remove = counted(storage.remove)
    run(expected := shutil.copytree(out, tmp_path / "expected"))
    for kill in range(1000 - changes_left[0]):
        copy = shutil.copytree(out, tmp_path / str(kill))
        reader, changes_left[0] = open_reader(copy), kill
        with pytest.raises(Killed):
            run(copy)
        changes_left[0] = 1000
        assert ids(reader) == rows(3)
        assert all(ids(f"{copy}@{n}") == (rows(3) if n == 2 else rows(1, 2)) for n in kept(copy))
        for lease in copy.glob("_staging/lease-*"):  # Its process, which is this one, lives on.
            lease.unlink()
        run(copy)
        assert tree(copy) == tree(expected)


def test_an_overwrite_after_a_killed_one_tries_its_rejected_inputs(tmp_path, out, monkeypatch):
    def prepare_data(file, name):
        assert name == "1" or os.statvfs(tmp_path / "service")  # No rerun sees this change.
        return {"id": int(name)}

    def die(*_, **__):
        raise Killed

    source = write_tar(tmp_path / "in.tar", [("1", b"a"), ("2", b"b")])
    options = {"hook": prepare_data, "on_error": "skip", "overwrite": True, **FAST}
    with monkeypatch.context() as patch, pytest.raises(Killed):
        patch.setattr(retention, "prune", die)
        dataprep.convert(source, out, **options)
    (tmp_path / "service").touch()
    assert dataprep.convert(source, out, **options).version == 2
    assert (ids(f"{out}@1"), ids(out)) == ([1], [1, 2])


def test_a_task_queue_resumes_on_its_version(commit, out):
    commit(1, 2, 3)
    queue = TaskQueue(out / "data/*", records_per_task=4)
    queue.done(queue.get("worker").id)
    state = json.loads(json.dumps(queue.state_dict()))
    commit(5, mode="overwrite")
    (queue := TaskQueue(out / "data/*", records_per_task=4)).load_state_dict(state)
    tasks = iter(lambda: queue.get("worker"), None)
    found = [parse(one)["id"][0] for task in tasks for one in queue.reader.read_records(task)]
    assert (found, queue.reader.versions) == (rows(2, 3), [1])
    with pytest.raises(DataprepError, match="data fingerprint"):
        TaskQueue(f"{out}@2", records_per_task=4).load_state_dict(state)
    dataprep.versions(out, prune=True, keep_days=0)
    with pytest.raises(DataprepError, match="pruned"):
        TaskQueue(out, records_per_task=4).load_state_dict(state)


@pytest.mark.parametrize("name", ["dataset-v1/recordio", "dataset-v1/tfrecord-gzip", "dataset-v2"])
def test_a_dataset_of_an_earlier_release_is_its_own_version_1(commit, out, name):
    shutil.copytree(FIXTURES / name, out)
    records, state = read_all(open_reader(f"{out}@1")), TaskQueue(out, split="all").state_dict()
    del state["data versions"]
    assert commit(1, mode="overwrite").version == 2
    (queue := TaskQueue(out)).load_state_dict(state)
    assert read_all(queue.reader) == records
    dataprep.restore(out, 1)
    assert read_all(open_reader(out)) == records and dataprep.verify(out, workers=1).ok


def test_the_stored_versions_open(out):
    shutil.copytree(FIXTURES / "dataset-v3", out)
    assert [ids(f"{out}@{n}") for n in kept(out)] == [[1, 2, 3], [1, 2, 4], [5], [1, 2, 3]]
    dataprep.restore(out, 2, keep_days=0)
    assert ids(out) == [1, 2, 4] and not (out / "_versions").exists()
    (out / "_versions").mkdir()
    (out / retention.LOG).write_text('{"version": 2}')
    with pytest.raises(DataprepError, match="newer dataprep"):
        dataprep.versions(out)


@pytest.mark.parametrize("mode", ["update", "append"])
def test_small_shards_are_packed_in_order(tmp_path, out, mode):
    def prepare_data(file, name):
        return {"id": int(file.read())}

    (source := tmp_path / "files").mkdir()
    options = {mode: True, "hook": prepare_data, "sync": False, "split": "a=0.5,b=0.5"}
    for number in range(24):
        (source / f"{number}.bin").write_text(str(number))
        dataprep.convert(source, out, **options)
    assert len(manifest_of(out)["shards"]) <= 14
    sides = [ids(out / name) for name in "ab"]
    assert sorted(sides[0] + sides[1]) == list(range(24)) and sides == list(map(sorted, sides))
    assert all(sorted(ids(f"{out}@{n}")) == list(range(n)) for n in (9, 17, 23))
    for number, example in enumerate(examples_of(out)):
        assert trace(open_reader(out), number).inputs[0].name == f"{example['id'][0]}.bin"
    (source / "2.bin").unlink()
    assert dataprep.convert(source, out, **options | {"append": False, "update": True}).removed == 1
    assert sorted(ids(out)) == [0, 1, *range(3, 24)]


def test_an_append_leaves_shards_that_are_small_on_purpose(commit, out):
    commit(*range(9))
    commit(*range(10), mode="append", records_per_file=None)
    assert len(manifest_of(out)["shards"]) == 10


def test_a_full_update_is_an_update_and_restore_takes_the_versions_name(commit, out):
    commit(1)
    assert commit(1, 2, shuffle=True).reasons
    said = CliRunner().invoke(main, ["restore", f"{out}@1"]).output
    assert f"{out} is at version 3, with the 4 records of version 1." in said
    assert [one.action for one in dataprep.versions(out).versions][1:] == ["update", "restore"]
    for unclear in ([out], [f"{out}@1", 2]):
        with pytest.raises(DataprepError, match="Name one version"):
            dataprep.restore(*unclear)


def test_an_append_passes_over_known_inputs_without_a_warning(commit, caplog):
    commit(1)
    assert commit(1, 2, mode="append").changes["unchanged"] == 4
    assert not caplog.records
