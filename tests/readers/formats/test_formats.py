import gzip
import random
import struct
import tracemalloc
import zlib

import cramjam
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from readers import CorruptDataError, DataprepError, Task, open_reader, recordio
from readers.formats import tfrecord
from readers.io import storage
from tests.stored import file_records, read_all

WRITERS = [
    *((recordio.Writer, c, "x.recordio") for c in ("auto", "none", "snappy", "gzip")),
    (tfrecord.TFRecordWriter, "none", "x.tfrecord"),
    (tfrecord.TFRecordWriter, "gzip", "x.tfrecord.gz"),
    (tfrecord.TFRecordWriter, "zlib", "x.tfrecord.zlib"),
]
every_writer = pytest.mark.parametrize("kind", WRITERS, ids=lambda k: f"{k[2]}-{k[1]}")


def write(folder, kind, records):
    writer_type, compression, name = kind
    with writer_type(folder / name, compression=compression) as writer:
        for record in records:
            writer.write(record)
    return folder / name


def chunk(payload, count, compressor=0):
    return (
        struct.pack("<5I", 0x01020304, zlib.crc32(payload), compressor, len(payload), count)
        + payload
    )


@pytest.mark.parametrize("compression", ["none", "snappy", "gzip"])
def test_files_of_the_go_library(shared_data, compression):
    path = shared_data / "recordio" / f"chunks-{compression}.recordio"
    expected = [(b"%d," % i) * (i % 17) for i in range(1000)]
    assert read_all(open_reader(path), 77) == expected
    index = recordio.Index(path)
    scanner = recordio.Scanner(path, 495, 10, index)
    assert index.num_records() == 1000
    assert [scanner.record() for _ in range(11)] == [*expected[495:505], None]
    assert (
        list(recordio.Scanner(path, 990)) == list(recordio.Scanner(path, 990, 99)) == expected[990:]
    )


def test_files_of_pyrecordio(shared_data):
    sizes = ((1, 200000), (2, 0), (3, 65536), (4, 1))
    expected = [bytes((i * k) % 251 for i in range(n)) for k, n in sizes]
    assert read_all(open_reader(shared_data / "recordio" / "large-records.recordio")) == expected
    empty = shared_data / "recordio" / "no-records.recordio"
    assert read_all(open_reader(empty)) == []
    assert recordio.Scanner(empty).record() is None


sizes = st.one_of(st.integers(0, 40), st.sampled_from([70_000, 262_139, 262_140, 300_000]))


@given(kind=st.sampled_from(WRITERS), lengths=st.lists(sizes, max_size=12), data=st.data())
def test_any_range_of_any_records_comes_back(tmp_path_factory, kind, lengths, data):
    numbers = random.Random(len(lengths))
    records = [numbers.randbytes(n) if n % 2 else b"a" * n for n in lengths]
    path = write(tmp_path_factory.mktemp("one"), kind, records)
    assert file_records(path) == records
    start = data.draw(st.integers(0, len(records)))
    end = data.draw(st.integers(start, len(records)))
    assert list(open_reader(path).read_records(Task(str(path), start, end))) == records[start:end]

    batched = tmp_path_factory.mktemp("batched") / kind[2]
    with kind[0](batched, compression=kind[1]) as writer:
        writer.write_batch(pa.array(records, pa.binary())[:start])
        writer.write_batch(pa.array(records, pa.large_binary())[start:])
    assert batched.read_bytes() == path.read_bytes()
    assert writer.crc32 == zlib.crc32(path.read_bytes())


def test_auto_compresses_only_what_gains(tmp_path):
    path = write(tmp_path, WRITERS[0], [random.Random(0).randbytes(300_000), b"a" * 300_000])
    data = path.read_bytes()
    assert [struct.unpack_from("<I", data, at + 8)[0] for at in (0, 300_024)] == [0, 1]


@every_writer
def test_no_flipped_bit_and_no_cut_changes_a_record(tmp_path, kind):
    records = [b"first record", b"", b"third " * 5]
    path = write(tmp_path, kind, records)
    whole = path.read_bytes()
    flips = [whole[:i] + bytes([whole[i] ^ 1 << i % 8]) + whole[i + 1 :] for i in range(len(whole))]
    # A plain TFRecord file cut between records is a valid one; only a manifest can tell.
    between = {28, 44} if kind[2] == "x.tfrecord" else set()
    for damaged in flips + [whole[:n] for n in range(1, len(whole)) if n not in between]:
        path.write_bytes(damaged)
        try:
            found = read_all(open_reader(path))
        except CorruptDataError as error:
            assert f"{path}: at offset " in str(error)
        else:  # gzip's header has bytes that mean nothing, such as a time.
            assert (found, kind[2], len(damaged)) == (records, "x.tfrecord.gz", len(whole))


def test_damage_is_placed_at_its_record(tmp_path):
    path = write(tmp_path, WRITERS[4], [b"x" * 100] * 5000)
    data = bytearray(path.read_bytes())
    data[116 * 4000 + 50] ^= 1
    path.write_bytes(data)
    with pytest.raises(CorruptDataError, match=f"at offset {116 * 4000}: the record's checksum"):
        read_all(open_reader(path))


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("x.recordio", struct.pack("<5I", 0x01020304, 0, 0, 0xFFFFFFF0, 1)),
        ("x.recordio", chunk(b"\xf0\xff\xff\xff", 1)),
        ("x.recordio", chunk(b"\0" * 8, 0xFFFFFFFF)),
        ("x.recordio", chunk(b"\0" * 8, 1)),
        ("x.recordio", chunk(b"\0" * 8, 0)),
        ("x.tfrecord", tfrecord._header(1 << 60) + b"abc"),
        ("x.tfrecord", tfrecord._header(1 << 29) + b"abc"),
        ("x.tfrecord", gzip.compress(tfrecord._header(1 << 29) + b"abc")),
    ],
    ids=range(8),
)
def test_a_lying_length_allocates_nothing(tmp_path, name, content):
    (tmp_path / name).write_bytes(content)
    tracemalloc.start()
    with pytest.raises(CorruptDataError, match=f"{name}: at offset 0"):
        read_all(open_reader(tmp_path / name))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 20 << 20


@pytest.mark.parametrize("compressor", [1, 2])
def test_a_chunk_that_is_a_bomb_is_refused(tmp_path, monkeypatch, compressor):
    monkeypatch.setattr("readers.formats.recordio.MAX_INFLATED_CHUNK_BYTES", 1 << 20)
    framed = struct.pack("<I", 2 << 20) + bytes(2 << 20)
    payload = bytes(cramjam.snappy.compress(framed)) if compressor == 1 else gzip.compress(framed)
    (tmp_path / "x").write_bytes(chunk(payload, 1, compressor))
    with pytest.raises(CorruptDataError, match="doesn't inflate within 1,048,576 bytes"):
        read_all(open_reader(tmp_path / "x"))


@every_writer
def test_a_range_costs_that_range(tmp_path, monkeypatch, kind):
    numbers = random.Random(0)
    records = [numbers.randbytes(10_000) for _ in range(3000)]
    path = write(tmp_path, kind, records)
    reader = open_reader(path)
    reader.create_shards()
    taken = []

    class Counting:
        def __init__(self, path, **_):
            self.file = open(path, "rb")  # noqa: SIM115
            self.seek, self.close = self.file.seek, self.file.close

        def read(self, size):
            taken.append(len(data := self.file.read(size)))
            return data

        def __enter__(self):
            return self

        def __exit__(self, *_):
            self.close()

    monkeypatch.setattr(storage, "open_read", Counting)
    for start in (2900, 1500, 2000):
        taken.clear()
        assert list(reader.read_records(Task(str(path), start, start + 3))) == records[start:][:3]
        assert 0 < sum(taken) < (6e6 if "tfrecord." in kind[2] else 1e6)


def test_gzip_members_end_to_end(tmp_path):
    data = write(tmp_path, WRITERS[5], [b"a", b"b"]).read_bytes()
    (tmp_path / "joined").write_bytes(data + data)
    assert read_all(open_reader(tmp_path / "joined")) == [b"a", b"b", b"a", b"b"]


def test_a_writer_refuses_what_is_not_a_record(tmp_path):
    with recordio.Writer(tmp_path / "x") as writer:
        with pytest.raises(TypeError, match="got str"):
            writer.write("text")
        with pytest.raises(DataprepError, match="null"):
            writer.write_batch(pa.array([b"a", None]))
