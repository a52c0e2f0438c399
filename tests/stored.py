"""Reads what a conversion stored with none of our code: `json`, `struct` and protobuf."""

import gzip
import json
import re
import struct
import zlib
from pathlib import Path

import cramjam

from tests.readers.examples import protos


def file_records(path, format=""):
    data, at, found = Path(path).read_bytes(), 0, []
    if ".tfrecord" in Path(path).name or format == "tfrecord":
        data = zlib.decompress(data, 47) if Path(path).suffix in (".gz", ".zlib", ".zz") else data
        while at < len(data):
            (size,) = struct.unpack_from("<Q", data, at)
            found.append(data[at + 12 : at + 12 + size])
            at += size + 16
        return found
    while at < len(data):
        magic, crc, compressor, size, count = struct.unpack_from("<5I", data, at)
        stored = data[at + 20 : at + 20 + size]
        assert (magic, crc) == (0x01020304, zlib.crc32(stored))
        payload = bytes([bytes, cramjam.snappy.decompress, gzip.decompress][compressor](stored))
        inner = 0
        for _ in range(count):
            (length,) = struct.unpack_from("<I", payload, inner)
            found.append(payload[inner + 4 : inner + 4 + length])
            inner += 4 + length
        assert inner == len(payload)
        at += 20 + size
    return found


def manifest_of(dataset):
    return json.loads((dataset / "manifest.json").read_text())


def shard_records(dataset, split=None):
    manifest = manifest_of(dataset)
    shards = [s for s in manifest["shards"] if split in (None, s.get("split"))]
    return [file_records(dataset / shard["path"], manifest["format"]) for shard in shards]


def records_of(dataset, split=None):
    return [record for shard in shard_records(dataset, split) for record in shard]


def parse(record):
    return {name: values for name, (_, values) in protos.parse(record).items()}


def examples_of(dataset, split=None):
    return [parse(record) for record in records_of(dataset, split)]


def timeless(data):
    return re.sub(rb'"time": "[-0-9T:]+Z"', b'"time": ""', data) if data[:1] == b"{" else data


def tree(folder):
    """Every file below a folder, with its bytes, but for the times that a manifest records."""
    files = (path for path in sorted(folder.rglob("*")) if path.is_file())
    return {str(path.relative_to(folder)): timeless(path.read_bytes()) for path in files}


def read_all(reader, records_per_task=None):
    return [r for task in reader.tasks(records_per_task) for r in reader.read_records(task)]
