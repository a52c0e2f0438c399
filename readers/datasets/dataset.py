"""The reader of shards, for our datasets and for bare files that other tools wrote."""

from __future__ import annotations

import contextlib
import copy
import functools
import itertools
import json
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, NamedTuple, Self

from readers.base import Metadata, Paths, Reader, Task, Unit, check_range, digest
from readers.datasets.listing import ShardListing
from readers.datasets.manifest import (
    Manifest,
    is_changing,
    read_manifest,
)
from readers.datasets.shortcut import FoundDataset
from readers.datasets.versions import (
    Result,
    SavedVersion,
    read_rejected,
    read_shard,
    read_version,
)
from readers.errors import CorruptDataError, DataprepError
from readers.formats.shard import ShardFile
from readers.inventory.sniffing import record_format
from readers.inventory.split_folders import ALL
from readers.io import storage
from readers.io.ahead import STREAM_REQUESTS_AT_ONCE, map_ahead
from readers.io.sources import source_list
from readers.options import parse_list
from readers.redaction import stored_rejection
from readers.schema import Schema, join_classes, merge_schemas, schema_to_json

if TYPE_CHECKING:
    import pyarrow as pa

_INDEXES_KEPT = 1024


class ShardInfo(NamedTuple):
    """One shard that a `DatasetReader` serves. `size` is in bytes."""

    path: str
    records: int
    size: int
    format: str
    split: str | None = None


class DatasetReader(Reader):
    """Serves the records of RecordIO and TFRecord shards as bytes.

    Args:
        uri: Datasets, their split folders, shard files, globs, or folders of bare shards.
            `OUT@3` is version 3 of a dataset. A reader stays on the version that it opened.
        split: The one split to serve, or "all". By default all are served, but not by loaders.
        columns: The features that `metadata` describes and a conversion keeps. The records
            themselves are always served whole.
    """

    _format: str | None = None
    # Set by a conversion that renumbers the labels, before it asks for `metadata`.
    class_names: list[str] | None = None
    # Set for Spark's `basePath`: the folder below which `key=value` folders are columns.
    base_folder: str | None = None

    def __init__(
        self, uri: Paths, *, split: str | None = None, columns: str | Sequence[str] | None = None
    ) -> None:
        self.columns = None if columns is None else parse_list(columns)
        self._sources = [storage.normalize(source) for source in source_list(uri)]
        self._split, self.serves_all_splits = split, split == ALL
        self._list_shards({uri.root: uri.manifest} if isinstance(uri, FoundDataset) else {})

    def _list_shards(self, chosen: Mapping[str, Manifest]) -> None:
        self._found = ShardListing(self._sources, self._split, chosen)
        self.splits = self._found.splits
        self._indexed: dict[str, ShardFile] = {}
        self._scanned: dict[str, ShardFile] = {}

    @property
    def manifest(self) -> Manifest | None:
        """The manifest if all the shards come from one dataset, or else None."""
        only_one = len(self.manifests) == 1 and not self._found.bare_files()
        return next(iter(self.manifests.values())) if only_one else None

    @property
    def manifests(self) -> Mapping[str, Manifest]:
        """The manifest of each dataset that is served, by the dataset's folder."""
        return self._found.manifests

    @property
    def versions(self) -> list[int]:
        """The version of each dataset that is served, in the order of `manifests`."""
        return [manifest.number for manifest in self.manifests.values()]

    def at_versions(self, saved: Iterable[SavedVersion]) -> Self:
        """Return a reader of the same sources, with each dataset at its `saved` version.

        A dataset stays as it is if its source names a version, if it has the saved records now, or
        if it never had them.

        Raises:
            PrunedError: If a saved version is gone.
        """
        earlier: dict[str, Manifest] = {}
        for (root, now), (number, fingerprint) in zip(self.manifests.items(), saved, strict=False):
            is_free = root not in self._found.named_roots and fingerprint != now.fingerprint()
            if is_free and number < now.number:
                then = read_version(root, number)
                earlier |= {root: then} if fingerprint in (None, then.fingerprint()) else {}
        if not earlier:
            return self
        reader = copy.copy(self)
        for cached in ("shards", "metadata"):
            vars(reader).pop(cached, None)
        reader._list_shards({**self.manifests, **earlier})
        return reader

    def own_splits(self) -> list[str]:
        """Return the splits of the datasets whose roots were named."""
        return list(dict.fromkeys(self.splits))

    def shard_splits(self) -> dict[str, str]:
        """Return each shard's split by its path, leaving out the shards that are in none."""
        return self._found.shard_splits()

    def shard_classes(self) -> dict[str, list[str] | None]:
        """Return the class names that each shard's labels stand for, by the shard's path."""
        listed = {path: manifest.class_names for path, manifest, _ in self._found.listed()}
        return {
            path: listed.get(path, self._found.bare.class_names.get(path))
            for path in self._found.entries
        }

    def folder_values(self) -> dict[str, dict[str, int | str | None]]:
        """Return the keys and values of the `key=value` folders above each bare shard.

        With a `base_folder`, the shards of datasets have them too.
        """
        base, bare = self.base_folder, self._found.bare_files()
        paths = list(self._found.entries) if base else [file.path for file in bare]
        if not any("=" in path for path in paths):
            return {}
        from readers.tables.folders import PartitionFolders

        return {
            path: {key: value.as_py() for key, value in values.items()}
            for path, values in PartitionFolders(self._sources).values(paths, base).items()
        }

    @functools.cached_property
    def shards(self) -> list[ShardInfo]:
        """The shards in reading order. Bare files are scanned on first use, to count records."""
        with ThreadPoolExecutor(8) as threads:
            list(threads.map(self.shard_file, [file.path for file in self._found.bare_files()]))
        shards = []
        for path, entry in self._found.entries.items():
            if isinstance(entry, storage.FileInfo):
                file = self._scanned[path]
                split = self._found.bare.splits.get(path)
                shards.append(ShardInfo(path, file.records, file.size, file.format, split))
            else:
                root, s = entry
                format = self.manifests[root].format
                shards.append(ShardInfo(path, s.records, s.size, format, s.split))
        return shards

    def _read_as(self) -> str:
        return "records of a dataset"

    def shard_file(self, path: str) -> ShardFile:
        """Return a shard with its block index, which is loaded or built on first use."""
        return self._indexed.get(path) or self.with_shard(path, lambda file: file)

    def shard_files(self, paths: Sequence[str]) -> Iterator[ShardFile]:
        """Yield `shard_file` of each path, fetching several indexes from a store at once."""
        if any(path not in self._indexed and storage.is_remote(path) for path in paths):
            return map_ahead(self.shard_file, paths, STREAM_REQUESTS_AT_ONCE)
        return map(self.shard_file, paths)

    def with_shard(self, path: str, read: Callable[[ShardFile], Result]) -> Result:
        """Call `read` on a shard's file. If that fails, look where a commit may have moved it."""
        entry = self._found.entries[path]
        if isinstance(entry, storage.FileInfo):
            if path not in self._scanned:
                scanned = ShardFile.scan(entry, self._format or _format_of(entry))
                self._found.bare.check_records(path, scanned.records)
                self._scanned[path] = scanned
            return read(self._scanned[path])
        root, shard = entry
        file, result = read_shard(root, self.manifests[root], shard, self._indexed.get(path), read)
        if len(self._indexed) >= _INDEXES_KEPT and path not in self._indexed:
            self._indexed = {}
        self._indexed[path] = file
        return result

    def create_shards(self) -> dict[str, tuple[int, int]]:
        return {shard.path: (0, shard.records) for shard in self.shards}

    def read_batches(self, task: Task) -> Iterator[pa.Array]:
        name = task.shard_name
        check_range(
            task, {name: (0, self.shard_file(name).records)} if name in self._found.entries else {}
        )
        return self._read(task)

    def _read(self, task: Task) -> Iterator[pa.Array]:
        start = task.start

        def begin(file: ShardFile) -> Iterator[pa.Array]:
            batches = file.read(start, task.end)
            return itertools.chain([next(batches)], batches)

        while start < task.end:
            batches = self.with_shard(task.shard_name, begin)
            # The shard may move during the task. Real damage fails again, in `begin`.
            with contextlib.suppress(CorruptDataError, OSError):
                for batch in batches:
                    start += len(batch)
                    yield batch

    def read_records(self, task: Task) -> Iterator[bytes]:
        for batch in self.read_batches(task):
            yield from batch.to_pylist()

    @functools.cached_property
    def metadata(self) -> Metadata:
        manifests = list(self.manifests.values())
        manifests = [manifest for manifest in manifests if manifest.shards] or manifests
        if not manifests or self._found.bare_files():
            classes = list(self.shard_classes().values())
            is_shared = classes and all(names == classes[0] for names in classes)
            return Metadata(class_names=self.class_names or (classes[0] if is_shared else None))
        class_names = self.class_names or manifests[0].class_names
        if not self.class_names and any(
            manifest.class_names != class_names for manifest in manifests
        ):
            raise DataprepError(
                f"The datasets {', '.join(self.manifests)} number their classes differently. "
                "Merge them with `dataprep convert A B OUT`, which renumbers the labels, or "
                "convert each with --classes A."
            )
        schemas = [manifest.schema for manifest in manifests if manifest.schema is not None]
        if len(schemas) < len(manifests):
            return Metadata(class_names=class_names)
        schema = functools.reduce(merge_schemas, schemas)
        if self.columns is not None:
            schema = _select_features(schema, self.columns)
        dtypes = {name: f.dtype or f.kind or "null" for name, f in schema.items()}
        named = {name: names for name in schema if (names := self._classes_of(name))}
        return Metadata(list(schema), dtypes, None, schema, class_names, named or None)

    def _classes_of(self, feature: str) -> list[str] | None:
        """Return a feature's class names, if every dataset with that feature states them."""
        stated = {
            root: manifest.feature_classes.get(feature, [])
            for root, manifest in self.manifests.items()
            if feature in (manifest.schema or ())
        }
        names = join_classes(feature, stated) if stated else None
        return names if all(stated.values()) else None

    @property
    def skipped(self) -> Mapping[str, int]:
        return dict(self._found.bare.skipped)

    def checksums(self) -> dict[str, int | None]:
        """Return each shard's CRC-32 as its manifest lists it, or None for a bare file."""
        entries = self._found.entries.items()
        return {
            path: None if isinstance(e, storage.FileInfo) else e[1].crc32 for path, e in entries
        }

    def strays(self) -> list[str]:
        """Return the files in the datasets' shard folders that their manifests don't list."""
        found = []
        for root, manifest in self.manifests.items():
            is_settled = not is_changing(root) and read_manifest(root).number == manifest.number
            listed = set(manifest.files()) if is_settled else set()
            for folder in sorted(
                {storage.parent(shard.path) for shard in manifest.shards if listed}
            ):
                names = (f"{folder}/{n}" for n in storage.names_in(storage.join(root, folder)))
                found += [
                    storage.join(root, n)
                    for n in names
                    if n not in listed and not storage.is_hidden(n)
                ]
        return found

    def rejected(self) -> Iterator[dict[str, str]]:
        """Yield the `name` and `error` of each input that the datasets' conversions rejected."""
        for root, manifest in self.manifests.items():
            if manifest.rejected:
                path = storage.join(root, manifest.rejected)
                try:
                    for entry in map(json.loads, read_rejected(root, manifest).splitlines()):
                        yield stored_rejection(str(entry["name"]), str(entry["error"]))
                except (*storage.NO_SUCH_FILE, ValueError, TypeError, KeyError, RecursionError):
                    raise CorruptDataError(
                        f"{path}, the list of rejected inputs, is missing or damaged. The records "
                        "are not affected. Restore it from a copy, or make it an empty file."
                    ) from None

    def source_units(self) -> list[Unit]:
        checksums = {
            path: digest([s.records, s.size, s.crc32]) for path, _, s in self._found.listed()
        }
        # The same bytes may get another meaning from their manifest or their side files.
        splits, classes = self.shard_splits(), self.shard_classes()
        schemas = digest([schema_to_json(one.schema) for one in self.manifests.values()])
        numberings = {
            key: digest(names) for key, names in {id(n): n for n in classes.values()}.items()
        }
        units = []
        for path in self._found.entries:
            stamp = outline = checksums.get(path, "")
            if not stamp:
                _, stamp, outline, *_ = Unit.of_file(storage.info(path))
            meaning = [splits.get(path), numberings[id(classes[path])], schemas]
            units.append(Unit(path, digest([stamp, meaning]), outline))
        return units

    def fingerprint(self) -> str:
        return digest(
            [
                (storage.basename(e.path), e.size, e.stamp)
                if isinstance(e, storage.FileInfo)
                else (e[1].records, e[1].size, e[1].crc32)
                for e in self._found.entries.values()
            ]
        )


def _select_features(schema: Schema, columns: list[str]) -> Schema:
    """Return the features that `columns` name, each with the parts of its nested column."""
    from readers.tables.base import check_columns

    def names_of(name: str) -> set[str]:
        return {name, *schema[name].path[:1], name.partition(".")[0]}

    check_columns(columns, sorted({one for name in schema for one in names_of(name)}))
    return {name: f for name, f in schema.items() if not names_of(name).isdisjoint(columns)}


def format_reader(format: str) -> Callable[[Paths], DatasetReader]:
    """Return a factory of readers that read every bare file as `format`, whatever it holds."""

    def open_as(uri: Paths) -> DatasetReader:
        reader = DatasetReader(uri)
        reader._format = format
        return reader

    return open_as


def _format_of(file: storage.FileInfo) -> str:
    if (format := record_format(file.path)) is None:
        raise DataprepError(
            f"{file.path}: at offset 0: neither RecordIO nor TFRecord starts here. If the file is "
            "not a shard, move it away or name the shards by a glob; otherwise it is damaged."
        )
    return format
