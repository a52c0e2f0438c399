"""What `storage` promises, and conversions that are killed and resumed, on every store."""

import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import dataprep
from dataprep.conversion.publishing import locking
from readers import DataprepError, open_reader
from readers.io import owned, storage
from readers.io.drafts import Draft
from tests import commands, faults
from tests.archives import sorted_files, write_tar
from tests.readers.io.stores import servers
from tests.stored import read_all

SERVERS = [
    servers.disk,
    *(
        pytest.param(server, marks=pytest.mark.system)
        for server in (
            servers.seaweedfs,
            servers.azurite,
            servers.gcs_emulator,
            servers.oss_server,
            servers.hdfs_stand_in,
        )
    ),
]


@pytest.fixture(scope="module", params=SERVERS, ids=lambda server: server.__name__)
def bucket(request, tmp_path_factory):
    with request.param(tmp_path_factory.mktemp("store")) as url:
        yield url


@pytest.fixture
def top(bucket):
    """Return a folder that isn't there yet."""
    return f"{bucket}/{os.urandom(4).hex()}"


def put(path, data=b"x"):
    storage.make_folder(storage.parent(path))
    with storage.open_write(path) as file:
        file.write(data)
    return path


def test_what_is_missing_is_missing_and_can_be_removed(top):
    assert not storage.is_file(top) and not storage.is_folder(top)
    assert storage.names_in(top) == []
    for read in (storage.info, storage.read_bytes, storage.open_read):
        with pytest.raises(FileNotFoundError):
            read(f"{top}/a")
    with pytest.raises(FileNotFoundError):
        storage.read_range(f"{top}/a", 0, 1)
    storage.remove(f"{top}/a")
    owned.remove_tree(top)
    with pytest.raises(DataprepError, match="no such file or folder"):
        storage.expand(top)


def test_a_file_reads_back_whole_and_in_ranges(top):
    data = os.urandom(300_000)
    path, empty = put(f"{top}/a", data), put(f"{top}/empty", b"")
    assert (storage.read_bytes(path), storage.read_bytes(empty)) == (data, b"")
    assert (storage.info(path).size, storage.info(empty).size) == (len(data), 0)
    for offset, size in ((0, 1), (5, 100), (299_990, 10), (299_990, 100), (7, 0)):
        assert storage.read_range(path, offset, size) == data[offset : offset + size]
    for buffered in (True, False):
        with storage.open_read(path, buffered=buffered) as file:
            assert file.seek(0, os.SEEK_END) == len(data) and file.read(1) == b""
            assert storage.read_at(file, 1000, 5) + file.read(3) == data[1000:1008]
            assert file.read() == data[1008:]


def test_listings_give_whole_urls_and_see_each_change(top):
    names = ["a/part-2", "a/part-10", "a b/é.txt", "ab"]
    paths = [put(f"{top}/{name}") for name in names]
    put(f"{top}-beside/c")
    assert sorted(file.path for file in storage.walk(top)) == sorted(paths)
    assert storage.walk(f"{top}/a") == [storage.info(path) for path in paths[:2]]
    assert sorted(storage.names_in(top)) == ["a", "a b", "ab"]
    assert storage.is_folder(f"{top}/a") and not storage.is_file(f"{top}/a")
    assert storage.expand(f"{top}/*/part-*") == paths[:2]
    assert storage.expand(f"{top}/a*") == [f"{top}/a", f"{top}/a b", f"{top}/ab"]
    assert storage.expand(f"{top}/**/*.txt") == [paths[2]]
    storage.remove(paths[0])
    put(f"{top}/a/new")
    assert sorted(storage.names_in(f"{top}/a")) == ["new", "part-10"]
    owned.remove_tree(f"{top}/a", proof=paths[3])
    assert [file.path for file in storage.walk(top)] == paths[2:]
    assert storage.is_file(f"{top}-beside/c")


def test_a_path_that_looks_like_a_pattern_is_removed_as_it_is(top):
    others = [put(f"{top}/r1/c/a"), put(f"{top}/r[1]/c1")]
    owned.make_work_folder(f"{top}/r[1]/c")
    for name in ("c/a", "c/b[0]/x", "c[1]", "c*"):
        put(f"{top}/r[1]/{name}")
    owned.remove_tree(f"{top}/r[1]/c")
    owned.remove_files(f"{top}/r[1]", ["c[1]", "c*"])
    assert [file.path for file in storage.walk(top)] == others
    if not top.startswith("s3"):  # SeaweedFS still lists a folder whose files are gone.
        assert storage.names_in(f"{top}/r[1]") == ["c1"]


def test_a_missing_bucket_is_refused_and_not_made(top):
    if not top.startswith(("s3", "gs", "az")):
        pytest.skip("this store has no buckets, or its test server takes any")
    missing = f"{storage.root_of(top)}-mistyped"
    storage.make_folder(f"{missing}/out")
    assert not storage.is_folder(missing)


def test_local_files_replace_a_published_folder(top, tmp_path):
    for names in (["a", "old/b", "done"], ["a", "new/c", "done"]):
        with Draft(str(tmp_path), "upload") as draft:
            files = {name: put(draft.new_path(), names[1].encode()) for name in names}
            old = owned.read_record(top, ".record") or ()
            draft.publish_folder(files, top, marker="done", record=".record", replaces=old)
    assert sorted(owned.list_entries(top)) == [".record", "a", "done", "new/c"]
    assert storage.read_bytes(f"{top}/a") == b"new/c"


def test_folder_markers_are_not_files(top):
    if not top.startswith(("s3", "gs", "oss")):
        pytest.skip("this store has real folders")
    path = put(f"{top}/a/1")
    for marker in ("a_$folder$", "a/b_$folder$"):
        storage.write_bytes(f"{top}/{marker}", b"")
    assert [file.path for file in storage.walk(top)] == [path] == storage.expand(f"{top}/a/*")
    assert storage.names_in(top) == ["a"]


def test_a_file_that_is_replaced_is_always_there_and_whole(top):
    versions = [bytes([number]) * 20_000 for number in range(12)]
    path, done = put(f"{top}/manifest.json", versions[0]), threading.Event()
    before, looked = storage.info(path).stamp, threading.Event()

    def watch():
        while not done.is_set():
            assert storage.is_file(path) and storage.read_bytes(path) in versions
            looked.set()

    with ThreadPoolExecutor(1) as thread:
        watching = thread.submit(watch)
        try:
            for version in versions[1:]:
                storage.write_atomically(path, version)
                looked.clear()
                faults.wait_for(lambda: looked.is_set() or watching.done())
        finally:
            done.set()
        watching.result()
    assert storage.read_bytes(path) == versions[-1] and storage.info(path).stamp != before
    assert storage.names_in(top) == ["manifest.json"]


def test_copying_and_publishing_can_be_repeated(top):
    source, target = put(f"{top}/staged/1", b"new"), put(f"{top}/data/1", b"older")
    for _ in range(2):
        storage.duplicate(source, target)
        assert storage.read_bytes(source) == storage.read_bytes(target) == b"new"
    for _ in range(2):
        storage.publish(source, f"{top}/data/2")
    owned.remove_tree(f"{top}/staged", proof=target)
    assert [storage.read_bytes(file.path) for file in storage.walk(top)] == [b"new", b"new"]


def test_of_jobs_that_start_together_at_most_one_gets_the_output(top, monkeypatch):
    monkeypatch.setattr(locking, "_SECONDS_PER_BEAT", 0.2)
    start, end = threading.Barrier(3), threading.Barrier(3)

    def contend(_):
        start.wait(60)
        try:
            with locking.locked(top):
                end.wait(100)
                return 1
        except DataprepError:
            end.wait(100)
            return 0

    with ThreadPoolExecutor(3) as threads:
        assert sum(threads.map(contend, range(3))) <= 1
    with locking.locked(top) as check:
        with pytest.raises(DataprepError, match="Another job"), locking.locked(top):
            pass
        check()


HOOK = """
import os, signal, pathlib

def prepare_data(file, name):
    trap = pathlib.Path(__file__).with_name("kill-at-" + name.replace("/", "-"))
    if os.path.exists(trap):
        os.unlink(trap)
        os.kill(int(os.readlink(trap.with_name("driver"))), signal.SIGKILL)
    return {"name": name, "data": file.read()}
"""


def test_a_killed_conversion_resumes_to_the_local_bytes(top, tmp_path):
    files = sorted_files(8)
    tar, hook = write_tar(tmp_path / "in.tar", files), tmp_path / "hook.py"
    hook.write_text(HOOK)
    source, out, local = put(f"{top}/raw/in.tar", tar.read_bytes()), f"{top}/out", tmp_path / "out"
    dataprep.convert(tar, local, hook=hook, records_per_file=10, workers=1)
    arguments = ["convert", f"{top}/raw/*.tar", out, "--hook", hook, "--records-per-file", 10]
    names = list(dict(files))
    (tmp_path / f"kill-at-{names[len(names) // 2].replace('/', '-')}").touch()
    with faults.start(*arguments, "--workers", 1) as job:
        os.symlink(str(job.pid), tmp_path / "driver")
        assert job.wait(200) == -signal.SIGKILL
    with pytest.raises(DataprepError, match="unfinished"):
        open_reader(out)
    assert commands.succeed(*arguments, "--workers", 1)["resumed"] > 0

    def shards(folder):
        return [storage.read_bytes(file.path) for file in storage.walk(f"{folder}/data")]

    assert shards(out) == shards(local) and not [
        f for f in storage.walk(out) if "_staging" in f.path
    ]
    first, records = open_reader(out), read_all(open_reader(local))
    dataprep.convert(source, out, hook=hook, overwrite=True, workers=1)
    extra = write_tar(tmp_path / "more.tar", sorted_files(1, seed=1))
    for folder in (out, local):
        dataprep.convert(extra, folder, hook=hook, append=True, workers=1)
    assert read_all(open_reader(out)) == read_all(open_reader(local))
    assert len(shards(out)) == 2 and dataprep.verify(out, workers=1).ok

    assert read_all(first) == read_all(open_reader(f"{out}@1")) == records
    assert dataprep.restore(out, 1, keep_days=0).number == 4
    assert shards(out) == shards(local)[:-1] and read_all(first) == records
    assert not [file for file in storage.walk(out) if "_versions" in file.path]
