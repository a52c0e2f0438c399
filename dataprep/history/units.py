"""The units of a source, each with a fingerprint that is taken without reading it."""

from __future__ import annotations

import os
import re
from typing import Any, NamedTuple, Protocol, runtime_checkable

import xxhash

from readers.base import Reader, digest
from readers.datasets.dataset import DatasetReader
from readers.files.base import FileReader
from readers.files.folder import FolderReader
from readers.io import storage
from readers.io.stamps import stamp_of
from readers.redaction import bare_url
from readers.schema import schema_to_json

_SECRET_SETTING = re.compile(r"(?i)(pass(word|wd)?|pwd|secret|token|key)=[^\s;&]+")


@runtime_checkable
class TableFiles(Protocol):
    """A table in files. The class itself would import pyarrow into every conversion."""

    def input_files(self) -> list[storage.FileInfo]: ...

    def prepare(self, run: Any) -> None: ...

    def streams(self) -> set[str]: ...


class Fingerprint(NamedTuple):
    """stamp: stays the same only while the unit does; empty where nothing can tell.
    outline: the same for the names, sizes and modification times alone, which a copy may keep.
    archive: for an archive, the number from which its members' stamps are counted.
    root: for a folder, where its files' names start.
    """

    stamp: str
    outline: str
    archive: int = 0
    root: str | None = None


def public_name(name: str) -> str:
    """A source's or a shard's name as it may be stored: no login, and no query but partitions."""
    if name.startswith("/"):
        return name
    place, mark, query = bare_url(name).partition("?") if "://" in name else (name, "", "")
    return _SECRET_SETTING.sub(r"\1=...", place) + mark + query


def unit_name(shard: str) -> str:
    """A shard's public name, which still differs wherever the shards' names do."""
    return shard if (name := public_name(shard)) == shard else f"{name}#{digest(shard)[:8]}"


def fingerprints(reader: Reader, scope: str) -> dict[str, Fingerprint]:
    """Each unit by the reader's name for it, in reading order.

    `scope` is a digest of what the user named: a plugin's fingerprint may say no more than how its
    own source changed.
    """
    if isinstance(reader, FolderReader):
        return {source: _of_folder(reader, source) for source in reader.sources}
    if isinstance(reader, FileReader):
        return {source: of_file(storage.info(source)) for source in reader.sources}
    if isinstance(reader, TableFiles):
        return {file.path: of_file(file) for file in reader.input_files()}
    if isinstance(reader, DatasetReader):
        return _of_datasets(reader)
    is_plugin = type(reader).source_units is Reader.source_units
    stamps = {
        name: digest([scope, stamp]) if stamp and is_plugin else stamp
        for name, stamp in reader.source_units()
    }
    return {name: Fingerprint(stamp, stamp) for name, stamp in stamps.items()}


def of_file(file: storage.FileInfo) -> Fingerprint:
    holder = file.path
    while not storage.is_remote(holder) and not os.path.exists(holder):  # It is in an archive.
        holder = storage.parent(holder)
    stamp = stamp_of(file._replace(path=holder))
    return Fingerprint(f"{stamp:x}", f"{file.size} {file.stamp}", stamp)


def _of_folder(reader: FolderReader, source: str) -> Fingerprint:
    root, exact, outline = reader.root_of(source), xxhash.xxh3_128(), xxhash.xxh3_128()
    for file, stamp in reader.stamped_files(source):
        name = os.fsencode(file.path[len(root) :])
        exact.update(b"%b\0%d\0" % (name, stamp))
        outline.update(b"%b\0%d %b\0" % (name, file.size, file.stamp.encode()))
    return Fingerprint(exact.hexdigest(), outline.hexdigest(), root=root)


def _of_datasets(reader: DatasetReader) -> dict[str, Fingerprint]:
    """The same bytes may get another meaning from their manifest or their side files."""
    splits, classes = reader.shard_splits(), reader.shard_classes()
    schemas = digest([schema_to_json(one.schema) for one in reader.manifests.values()])
    numberings = {
        id(names): digest(names) for names in {id(n): n for n in classes.values()}.values()
    }
    found = {}
    for name, checksum in reader.source_units():
        own = Fingerprint(checksum, checksum) if checksum else of_file(storage.info(name))
        meaning = [splits.get(name), numberings[id(classes[name])], schemas]
        found[name] = Fingerprint(digest([own.stamp, meaning]), own.outline)
    return found
