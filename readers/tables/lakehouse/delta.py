"""The reader of Delta tables, whose log `deltalake` replays.

The library gets a local copy of the part of the log that it needs. Its own client would want other
credentials than ours, spelled another way, and knows fewer stores.
"""

from __future__ import annotations

import base64
import collections
import contextlib
import re
import string
import tempfile
import uuid
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any
from urllib.parse import unquote

import numpy as np
import pyarrow as pa

from readers.errors import CorruptDataError, DataprepError, SourceMissingError, require
from readers.inventory.table_logs import DELTA_LOG
from readers.io import storage
from readers.options import parse_count
from readers.tables.files import map_on_threads
from readers.tables.lakehouse.base import WITH_SPARK, LiveFile, LoggedTableReader, TableSnapshot
from readers.tables.lakehouse.columns import Identity, TableColumn

if TYPE_CHECKING:
    from deltalake import DeltaTable

_READ_FEATURES = (
    *("columnMapping", "deletionVectors", "timestampNtz", "typeWidening", "v2Checkpoint"),
    *("vacuumProtocolCheck", "variantType"),
)
_LOG_FILE = re.compile(
    r"(?P<version>[0-9]{20})\.(?:json|(?P<checkpoint>checkpoint)"
    r"(?:\.[0-9]{10}\.(?P<parts>[0-9]{10})|\.[0-9a-f-]{36})?\.(?:parquet|json))"
)
_Z85_TO_BASE85 = str.maketrans(
    string.digits + string.ascii_letters + ".-:+=^!/*?&<>()[]{}@%$#",
    string.digits + string.ascii_letters.swapcase() + "!#$%&()*+-;<=>?@^_`{|}~",
)


class DeltaReader(LoggedTableReader):
    """Serves the rows of one version of a Delta table. docs/lakehouse.md has the options."""

    title = "Delta"

    def _load(self, snapshot: str | None) -> TableSnapshot:
        version = None if snapshot is None else parse_count("snapshot", snapshot)
        with self._open(version) as (table, _):
            for feature in table.protocol().reader_features or ():
                if feature.removesuffix("-preview") not in _READ_FEATURES:
                    raise DataprepError(
                        f"{self.source} uses the Delta feature {feature}, which dataprep doesn't "
                        f"read. {WITH_SPARK}"
                    )
            metadata = table.metadata()
            mode = metadata.configuration.get("delta.columnMapping.mode", "none").lower()
            columns = [
                TableColumn.of(field, lambda one: _identify(one, mode))
                for field in pa.schema(table.schema().to_arrow())
            ]
            files = [
                LiveFile(
                    self._locate(add["path"]),
                    add["size_bytes"],
                    values := {key: add["partition"][key] for key in metadata.partition_columns},
                    values,
                    [add["deletion_vector"]] if add.get("deletion_vector") else [],
                )
                for add in _add_actions(table)
            ]
            return TableSnapshot(str(metadata.id), table.version(), columns, files)

    def _deleted_rows(self, files: list[LiveFile]) -> Iterator[tuple[str, np.ndarray]]:
        counts = {file.path: file.deletes[0]["cardinality"] for file in files}
        with self._open(self.snapshot_id) as (table, copy):
            vectors = [one for add in _add_actions(table) if (one := add.get("deletion_vector"))]
            if any(one["storageType"] == "p" for one in vectors):
                raise DataprepError(
                    f"{self.source} has deletion vectors in another table's folder, as a shallow "
                    f"clone does. {WITH_SPARK}"
                )
            stored = {one["pathOrInlineDv"] for one in vectors if one["storageType"] == "u"}
            self._copy(map(_vector_file, stored), copy)
            for batch in pa.RecordBatchReader.from_stream(table.deletion_vectors()):
                for uri, kept in zip(batch["filepath"], batch["selection_vector"], strict=True):
                    path = self._locate(uri.as_py().removeprefix(table.table_uri))
                    deleted = np.flatnonzero(~kept.values.to_numpy(zero_copy_only=False))
                    if counts.get(path) == len(deleted):
                        del counts[path]
                        yield path, deleted
        if counts:
            raise CorruptDataError(
                f"The deletion vector of {min(counts)} differs from what the log says. {WITH_SPARK}"
            )

    def _locate(self, uri: str) -> str:
        """Return the path of a file that the log names. A shallow clone's lie in another table."""
        is_absolute = re.match(r"/|[a-z][a-z0-9]*:/", uri)
        path = unquote(uri)
        return storage.normalize(path) if is_absolute else storage.join(self.source, path)

    @contextlib.contextmanager
    def _open(self, version: int | None) -> Iterator[tuple[DeltaTable, str]]:
        """Yield the table at a version, or at its newest, and the folder with its log's copy."""
        deltalake = require("deltalake", "delta")
        log = storage.join(self.source, DELTA_LOG)
        version, names = _log_files(self.source, storage.names_in(log), version)
        names += [f"_sidecars/{name}" for name in storage.names_in(storage.join(log, "_sidecars"))]
        with tempfile.TemporaryDirectory() as copy:
            self._copy((f"{DELTA_LOG}/{name}" for name in names), copy)
            yield deltalake.DeltaTable(copy, version=version), copy

    def _copy(self, names: Iterable[str], folder: str) -> None:
        def copy(_: None, name: str) -> None:
            if ".." in name.split("/"):
                raise CorruptDataError(f"The log of {self.source} names {name}, outside the table.")
            storage.make_folder(storage.parent(target := storage.join(folder, name)))
            storage.write_bytes(target, storage.read_bytes(storage.join(self.source, name)))

        map_on_threads(copy, None, names)


def _log_files(table: str, names: list[str], version: int | None) -> tuple[int, list[str]]:
    """Return the version to read, with its last whole checkpoint and the commits since then."""
    commits: dict[int, str] = {}
    pieces = collections.defaultdict(list)
    for match in filter(None, map(_LOG_FILE.fullmatch, names)):
        if match["checkpoint"]:
            pieces[int(match["version"]), int(match["parts"] or 1)].append(match[0])
        else:
            commits[int(match["version"])] = match[0]
    checkpoints = {at: found for (at, parts), found in pieces.items() if len(found) >= parts}
    if not (versions := [*commits, *checkpoints]):
        raise SourceMissingError(
            f"{table} is no Delta table: it has no {DELTA_LOG}. Check the path."
        )
    version = max(versions) if version is None else version
    start = max((at for at in checkpoints if at <= version), default=-1)
    if version > max(versions) or not commits.keys() >= set(range(start + 1, version + 1)):
        oldest = 0 if 0 in commits else min(checkpoints, default=min(versions))
        raise DataprepError(
            f"The log of {table} can't give version {version}. It runs from {oldest} to "
            f"{max(versions)}. Choose another `snapshot`, or restore the log's missing files."
        )
    since = [name for at, name in commits.items() if start <= at <= version]
    return version, [*checkpoints.get(start, ()), *since]


def _add_actions(table: DeltaTable) -> list[dict[str, Any]]:
    """Return the log's entry for each live file, without its statistics."""
    actions = pa.table(table.get_add_actions())
    used = ("path", "size_bytes", "partition", "deletion_vector")
    return actions.select([name for name in used if name in actions.schema.names]).to_pylist()


def _identify(field: pa.Field, mode: str) -> Identity:
    mapping = field.metadata if field.metadata and mode != "none" else {}
    name = mapping.get(b"delta.columnMapping.physicalName", field.name.encode()).decode()
    number = mapping.get(b"delta.columnMapping.id") if mode == "id" else None
    return Identity(number and int(number), [name])


def _vector_file(text: str) -> str:
    """Return a deletion vector's path in the table, from its folder and its UUID in Z85."""
    name = uuid.UUID(bytes=base64.b85decode(text[-20:].translate(_Z85_TO_BASE85)))
    return f"{text[:-20]}/deletion_vector_{name}.bin".lstrip("/")
