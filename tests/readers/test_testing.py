import gzip
import io
import tarfile
import threading
import zipfile

import pyarrow as pa
import pyarrow.feather
import pyarrow.orc
import pyarrow.parquet as pq
import pytest

import dataprep
from readers import Metadata, Task, open_reader, registry
from readers.formats.table import FORMATS
from readers.testing import check_reader
from tests.readers.numbered import Numbered

ROWS = [{"n": n, "x": float("nan") if n == 3 else n / 2} for n in range(40)]
FILES = {f"{'ab'[n // 10]}/{n}.bin": b"%d" % n * n for n in range(20)}
SOURCES = [
    ("parquet", "t.parquet"),
    ("orc", "t.orc"),
    ("arrow", "t.arrow"),
    ("csv", "t.csv"),
    ("csv", "t.csv.gz"),
    ("jsonl", "t.jsonl"),
    ("lines", "lines.txt"),
    ("tar", "f.tar"),
    ("tar", "f.tar.gz"),
    ("zip", "f.zip"),
    ("folder", "files"),
    ("dataset", "recordio"),
    ("recordio", "recordio/data/*.recordio"),
    ("tfrecord", "tfrecord"),
]


@pytest.fixture(scope="module")
def samples(tmp_path_factory):
    folder = tmp_path_factory.mktemp("samples")
    pq.write_table(pa.Table.from_pylist(ROWS), folder / "t.parquet", row_group_size=9)
    pyarrow.orc.write_table(pa.Table.from_pylist(ROWS), folder / "t.orc")
    pyarrow.feather.write_feather(pa.Table.from_pylist(ROWS), folder / "t.arrow", chunksize=9)
    csv = "n,x\n" + "".join(f"{row['n']},{row['x']}\n" for row in ROWS)
    (folder / "lines.txt").write_text(csv)
    (folder / "t.csv").write_text(csv)
    (folder / "t.csv.gz").write_bytes(gzip.compress(csv.encode()))
    lines = [str(row).replace("'", '"').replace("nan", "NaN") for row in ROWS]
    (folder / "t.jsonl").write_text("\n".join(lines))
    with tarfile.open(folder / "f.tar", "w") as tar, zipfile.ZipFile(folder / "f.zip", "w") as zip:
        for name, data in FILES.items():
            member = tarfile.TarInfo(name)
            member.size = len(data)
            tar.addfile(member, io.BytesIO(data))
            zip.writestr(name, data)
            (folder / "files" / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / "files" / name).write_bytes(data)
    (folder / "f.tar.gz").write_bytes(gzip.compress((folder / "f.tar").read_bytes()))
    options = {"workers": 1, "records_per_file": 15}
    dataprep.convert(folder / "t.parquet", folder / "recordio", **options)
    dataprep.convert(
        folder / "t.parquet", folder / "tfrecord", format="tfrecord", flat=True, **options
    )
    return folder


@pytest.mark.parametrize(("name", "path"), SOURCES)
def test_built_in_readers_conform(samples, name, path):
    expected = ROWS if path.startswith("t.") else None
    check_reader(open_reader(samples / path, reader=name), expected=expected)


def test_no_built_in_reader_is_left_out():
    built_in = {k for k, home in registry._factories.items() if str(home).startswith("readers.")}
    elsewhere = {"odps", "delta", "iceberg"}  # Their own tests run the kit.
    assert built_in | FORMATS.keys() == {name for name, _ in SOURCES} | elsewhere


def test_vectors_and_readers_with_only_two_methods_conform(samples):
    class Minimal:
        def create_shards(self):
            return {"only": (0, 1)}

        def read_records(self, task):
            return [b"x"][task.start : task.end]

    check_reader(Minimal(), expected=[b"x"])
    check_reader(Numbered(9, 0, 4))
    check_reader(open_reader(samples / "t.csv", as_vector=True))


class IgnoresStart(Numbered):
    def read_records(self, task):
        return super().read_records(Task(task.shard_name, 5, 5 + task.end - task.start))


class IncludesEnd(Numbered):
    def read_records(self, task):
        return super().read_records(Task(task.shard_name, task.start, task.end + 1))


class KeepsAHandle(Numbered):
    def read_records(self, task):
        self.handle = threading.Lock()
        return super().read_records(task)


class SharesACursor(Numbered):
    def read_records(self, task):
        self.cursor = list(super().read_records(task))
        while self.cursor:
            yield self.cursor.pop(0)


class SkipsATask(Numbered):
    def tasks(self, records_per_task=None):
        return super().tasks(records_per_task)[1:]


class OtherBatches(Numbered):
    def read_batches(self, task):
        return (batch[::-1] for batch in super().read_batches(task))


class WrongColumns(Numbered):
    metadata = Metadata(["id"])

    def read_records(self, task):
        return ({"n": record} for record in super().read_records(task))


class FingerprintByAddress(Numbered):
    def fingerprint(self):
        return repr(self)


@pytest.mark.parametrize(
    ("faulty", "words"),
    [
        (IgnoresStart, "exactly its records"),
        (IncludesEnd, "more came"),
        (KeepsAHandle, "has been used pickles"),
        (SharesACursor, "read at once"),
        (SkipsATask, "covers each record"),
        (OtherBatches, "the batches of"),
        (WrongColumns, "aren't in the metadata"),
        (FingerprintByAddress, "fingerprint"),
    ],
)
def test_faulty_readers_are_caught(faulty, words):
    with pytest.raises(AssertionError, match=words):
        check_reader(faulty(9, 4))


def test_unexpected_records_are_caught():
    with pytest.raises(AssertionError, match=r"item 1 .* is b'1', not b'2'"):
        check_reader(Numbered(2), expected=[b"0", b"2"])
