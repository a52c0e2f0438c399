"""Feeds our parsers damaged bytes. Anything but a result or a `DataprepError` is a fault.

`python -m tests.fuzzing [SECONDS]` runs atheris on each, under a memory cap. The tests run seeded
mutations of the same examples.
"""

import contextlib
import logging
import struct
import subprocess
import sys
import tarfile
import tempfile
import zlib
from pathlib import Path

with contextlib.ExitStack() as instrumenting:
    if __name__ == "__main__" and len(sys.argv) > 2:
        import atheris

        instrumenting.enter_context(atheris.instrument_imports(include=["readers"]))
    from readers import DataprepError, open_reader, recordio, tfrecord
    from readers.datasets.manifest import Manifest
    from readers.examples import decode_batch, decode_numpy, decode_record, infer_schema

from tests.archives import write_tar
from tests.readers.examples.protos import serialize
from tests.stored import read_all

DATASET = Path(__file__).parent / "fixtures" / "dataset-v1" / "recordio"


def read_as(reader, data, folder):
    (folder / "input").write_bytes(data)
    read_all(open_reader(folder / "input", reader=reader))


def fuzz_recordio(data, folder):
    # A fuzzer can't guess checksums, so the second form has the first chunk's put right.
    with contextlib.suppress(DataprepError):
        read_as("recordio", data, folder)
    crc, size = struct.pack("<I", zlib.crc32(data[20:])), struct.pack("<I", len(data[20:]))
    read_as("recordio", data[:4] + crc + data[8:12] + size + data[16:], folder)


def fuzz_tfrecord(data, folder):
    with contextlib.suppress(DataprepError):
        read_as("tfrecord", data, folder)
    read_as("tfrecord", zlib.compress(data), folder)


def fuzz_tar(data, folder):
    with contextlib.suppress(DataprepError):
        read_as("tar", data, folder)
    blocks = [bytearray(data[at : at + 512]) for at in range(0, len(data), 512)]
    for block in blocks:
        if block[257:262] == b"ustar":
            block[148:156] = b"%06o\0 " % (sum(block) - sum(block[148:156]) + 256)
    read_as("tar", b"".join(blocks), folder)


def fuzz_example(data, folder):
    with contextlib.suppress(DataprepError):
        decode_record(data)
    records = [data, data, serialize(a=[1, 300], b=[0.5], c=[b"x", b""])]
    for known in (records[2:], records):
        with contextlib.suppress(DataprepError):
            schema = infer_schema(known)
            decode_batch(records * 30, schema).validate(full=True)
            decode_numpy(records, schema)


def fuzz_manifest(data, folder):
    manifest = Manifest.from_bytes(data, "manifest.json")
    assert all(".." not in path.split("/") and path[0] != "/" for path in manifest.files())
    for shard in manifest.shards:
        file = shard.open(str(DATASET), manifest.format, manifest.compression)
        for batch in file.read(0, file.records):
            decode_batch(batch, manifest.schema or {})


TARGETS = {
    "recordio": fuzz_recordio,
    "tfrecord": fuzz_tfrecord,
    "tar": fuzz_tar,
    "example": fuzz_example,
    "manifest": fuzz_manifest,
}


def examples(name, folder):
    """Sound inputs to start from."""
    path = folder / "example"
    if name in ("recordio", "tfrecord"):
        module = recordio if name == "recordio" else tfrecord
        for compression in ("none", "gzip", "snappy" if module is recordio else "zlib"):
            with module.Writer(path, compression=compression) as writer:
                for record in (b"first", b"", b"third " * 9):
                    writer.write(record)
            yield path.read_bytes()
    elif name == "tar":
        entries = [
            ("d/é" * 40, b"1"),
            ("a", b"2"),
            ("h", tarfile.LNKTYPE, "a"),
            ("s", tarfile.SYMTYPE, "h"),
        ]
        for dialect in (tarfile.PAX_FORMAT, tarfile.GNU_FORMAT):
            yield write_tar(path, entries, format=dialect).read_bytes().rstrip(b"\0") + bytes(1536)
        yield write_tar(path, entries, "w:gz").read_bytes()
    elif name == "example":
        yield serialize(a=[1, -1, 300], b=[0.5], c=[b"text", b""], d=None)
    else:
        yield (DATASET / "manifest.json").read_bytes()


def attempt(name, data, folder):
    """Whether the parser took the bytes."""
    try:
        TARGETS[name](data, folder)
    except DataprepError:
        return False
    return True


def fuzz(seconds, name):
    logging.disable()
    with tempfile.TemporaryDirectory() as scratch:
        folder, corpus = Path(scratch), Path(scratch, "corpus")
        corpus.mkdir()
        for number, data in enumerate(examples(name, folder)):
            (corpus / str(number)).write_bytes(data)
        limits = [
            f"-max_total_time={seconds}",
            "-rss_limit_mb=1024",
            "-timeout=10",
            "-max_len=8192",
        ]

        def one(data):
            attempt(name, data, folder)

        atheris.Setup([name, str(corpus), *limits], one)
        atheris.Fuzz()


if __name__ == "__main__":
    if len(sys.argv) > 2:
        fuzz(*sys.argv[1:])
    for target in TARGETS:
        command = [sys.executable, "-m", "tests.fuzzing", *(sys.argv[1:] or ["60"]), target]
        done = subprocess.run(
            command, stderr=subprocess.STDOUT, stdout=subprocess.PIPE, text=True, errors="replace"
        )
        print(
            f"{target}: {done.stdout[-4000:] if done.returncode else done.stdout.splitlines()[-1]}"
        )
        if done.returncode:
            sys.exit(1)
