"""Reads and writes `manifest.json`, which lists a dataset's files. Writing it commits them."""

from __future__ import annotations

import base64
import json
import re
from collections import defaultdict, deque
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from zlib_ng import zlib_ng

from readers.base import digest
from readers.errors import CorruptDataError, DataprepError
from readers.formats.blocks import Block, unpack_index
from readers.formats.record_index import RecordIndex
from readers.formats.shard import ShardFile, read_block_index
from readers.formats.table import FORMATS
from readers.io import storage
from readers.io.limits import MAX_MANIFEST_BYTES, MAX_RECORDS_PER_CHUNK
from readers.migrations import MANIFEST_VERSION, upgrade_manifest
from readers.schema import Schema, schema_from_json, schema_to_json

NAME = "manifest.json"
STAGING = "_staging"
LEDGERS = "_ledger"
VERSIONS = "_versions"
# While this file exists, a conversion into the folder is unfinished.
JOB_FILE = f"{STAGING}/job.json"
COMMIT_FILE = f"{STAGING}/commit.json"
_SUFFIXES = {row.suffix(one) for row in FORMATS.values() for one in row.compressions}
SHARD_NAME = re.compile(rf"data-[0-9]{{5,}}({'|'.join(map(re.escape, sorted(_SUFFIXES)))})")

_MARKER, _MARKED_BYTES = "dataprep", 256
_INSIDE = re.compile(r"[\w-][\w.-]*(/[\w-][\w.-]*)*")


class Shard(NamedTuple):
    """A shard's entry in the manifest. Its paths are relative to the dataset's folder.

    Attributes:
        index: The block index in base64, if it is short enough to lie in the manifest.
        index_path: The file that holds the block index otherwise.
        random_access: Whether the file at `index_path` also indexes each record.
    """

    path: str
    records: int
    size: int
    crc32: int
    index: str | None = None  # type: ignore[assignment]
    index_path: str | None = None
    split: str | None = None
    random_access: bool | None = None

    def open(self, root: str, format: str, compression: str) -> ShardFile:
        """Load the shard's block index and return its `ShardFile`. `root` is the dataset."""
        home = storage.join(root, self.index_path or NAME)
        lookups = RecordIndex(home, self.records, self.crc32) if self.random_access else None
        return ShardFile(
            *(storage.join(root, self.path), self.size, format, self._load_blocks(home, lookups)),
            compression=compression,
            checksum=self.crc32,
            record_index=lookups,
        )

    def under(self, folder: str) -> Shard:
        """Return the same entry with `folder` in front of its paths."""
        index_path = self.index_path and f"{folder}/{self.index_path}"
        return self._replace(path=f"{folder}/{self.path}", index_path=index_path)

    def aside(self) -> Shard:
        """Return the same entry with the paths where its files are kept once they are replaced."""
        mark = f"{self.size}-{self.crc32:08x}"
        index_mark = f"{mark}-records" if self.random_access else mark
        index_path = self.index_path and _aside(self.index_path, index_mark)
        return self._replace(path=_aside(self.path, mark), index_path=index_path)

    def _load_blocks(self, home: str, lookups: RecordIndex | None) -> list[Block]:
        """Read the block index from the file `home`, and check it against this entry."""
        try:
            if self.index:
                packed = base64.b64decode(self.index)
            else:
                packed = read_block_index(home, self.crc32, lookups)
        except (*storage.NO_SUCH_FILE, ValueError):
            packed = b""
        blocks = unpack_index(packed)
        ends = [block.offset + block.size for block in blocks]
        if (
            sum(block.records for block in blocks) != self.records
            or not all(0 < block.records <= MAX_RECORDS_PER_CHUNK for block in blocks)
            or [block.offset for block in blocks[1:]] != ends[:-1]
            or max(ends, default=0) > self.size
        ):
            raise CorruptDataError(
                f"{home}: the index of {self.path} is missing or damaged. Restore it from a copy, "
                "or copy the shards to a folder of their own and convert that."
            )
        return blocks


# A shard, and the numbers in it at which some of its records start and end.
ShardSlice = tuple[Shard, int, int]


def _aside(path: str, mark: str) -> str:
    """Name a replaced file so that no pattern for shards, such as `**/*.tfrecord`, matches it."""
    return f"{VERSIONS}/files/{path.replace('/', '.')}.{mark}"


class Commit(NamedTuple):
    """How a version came of the one before. `dataprep.DatasetVersion` describes the fields."""

    time: str | None = None
    action: str = "create"
    added: int = 0
    removed: int = 0
    restored: int | None = None


@dataclass(frozen=True)
class Manifest:
    """The contents of `manifest.json`. docs/format.md describes each field.

    Attributes:
        rejected: The relative path of the file that lists the rejected inputs.
        conversions: The counts, origin and ledger of each job that wrote to the dataset.
        number: The dataset's version, counted from 1.
        rejected_crc32: The CRC-32 of the file `rejected`, if it is known.
        feature_classes: The class names of features other than `label`.
    """

    format: str
    compression: str
    shards: list[Shard]
    schema: Schema | None = None
    class_names: list[str] | None = None
    splits: list[str] = field(default_factory=list)
    rejected: str | None = None
    conversions: list[dict[str, Any]] = field(default_factory=list)
    number: int = 1
    commit: Commit = field(default_factory=Commit)
    rejected_crc32: int | None = None
    feature_classes: dict[str, list[str]] = field(default_factory=dict)

    @property
    def records(self) -> int:
        return sum(shard.records for shard in self.shards)

    def files(self) -> list[str]:
        """Return the relative path of every file of the dataset except the manifest itself."""
        paths = [path for shard in self.shards for path in (shard.path, shard.index_path)]
        ledgers = [entry.get("ledger") for entry in self.conversions]
        return [path for path in (*paths, self.rejected, *ledgers) if path is not None]

    def kept_paths(self) -> dict[str, str]:
        """Return where each of `files` is kept once it is replaced.

        Two versions share a file if it has the same kept path in both. A ledger's name has its
        checksum already, so it stays where it is.
        """
        kept = {path: path for path in self.files()}
        for shard in self.shards:
            aside = shard.aside()
            kept[shard.path] = aside.path
            if shard.index_path and aside.index_path:
                kept[shard.index_path] = aside.index_path
        if self.rejected:
            kept[self.rejected] = _aside(self.rejected, f"{self.rejected_crc32 or 0:08x}")
        return kept

    def has_own_rejected(self, data: bytes) -> bool:
        """Return True if `data` is known to be this version's list of rejected inputs."""
        return zlib_ng.crc32(data) == self.rejected_crc32

    def fingerprint(self) -> str:
        return digest([(shard.records, shard.size, shard.crc32) for shard in self.shards])

    def slices_by_conversion(self) -> list[list[ShardSlice]]:
        """Return the records of each of `conversions`.

        A split's records are those of the conversions, end to end. A shard may hold those of
        several, since small shards are packed together.
        """
        left: dict[str | None, deque[tuple[Shard, int]]] = defaultdict(deque)
        for shard in self.shards:
            left[shard.split].append((shard, 0))
        found: list[list[ShardSlice]] = []
        for entry in self.conversions:
            found.append([])
            for split, count in (entry.get("splits") or {None: entry.get("records", 0)}).items():
                while count and left[split]:
                    shard, start = left[split].popleft()
                    found[-1].append((shard, start, end := min(shard.records, start + count)))
                    count -= end - start
                    if end < shard.records:
                        left[split].appendleft((shard, end))
        return found

    def to_bytes(self) -> bytes:
        """Serialize the manifest as JSON, with one line for each shard."""
        head = {_MARKER: "dataset", "version": MANIFEST_VERSION, "records": self.records}
        head |= {"number": self.number, "commit": None} | vars(self)
        head["commit"] = self.commit._asdict()
        head["schema"] = schema_to_json(self.schema)
        del head["shards"]
        if not self.feature_classes:
            del head["feature_classes"]
        lines = [f" {json.dumps(key)}: {json.dumps(value)}," for key, value in head.items()]
        shards = ({k: v for k, v in s._asdict().items() if v is not None} for s in self.shards)
        listed = ",\n".join(f"  {json.dumps(shard)}" for shard in shards)
        return "\n".join(["{", *lines, ' "shards": [', listed, " ]", "}", ""]).encode()

    @classmethod
    def from_bytes(cls, data: bytes, path: str) -> Manifest:
        """Parse and check a manifest of any released version. `path` names it in errors."""
        try:
            stored = upgrade_manifest(json.loads(data), path)
            stored.setdefault("feature_classes", {})
            fields = {name: stored[name] for name in cls.__dataclass_fields__}
            fields["schema"] = schema_from_json(fields["schema"])
            fields["shards"] = [Shard(**entry) for entry in fields["shards"]]
            fields["commit"] = Commit(**fields["commit"])
            manifest = cls(**fields)
            manifest._check(stored["records"])
        except (ValueError, TypeError, LookupError, AttributeError, RecursionError) as error:
            problem = f"it lacks {error}" if isinstance(error, KeyError) else error
            raise CorruptDataError(
                f"{path} is damaged: {problem}. Restore it from a copy, or convert again."
            ) from None
        return manifest

    def _check(self, records: int) -> None:
        """Raise `ValueError` if a field is invalid, or the shards don't add up to `records`."""
        if self.format not in FORMATS or self.compression not in FORMATS[self.format].compressions:
            raise ValueError(f"{self.format!r} with compression {self.compression!r} is unknown")
        if not _is_list_of(dict, self.conversions) or not all(
            type(job["id"]) is str for job in self.conversions
        ):
            raise ValueError("its list of conversions is not valid")
        if type(self.number) is not int or self.number < 1:
            raise ValueError("its number is not valid")
        if type(self.rejected_crc32 or 0) is not int:
            raise ValueError("the checksum of its rejected inputs is not valid")
        files = self.files()
        for path in files + self.splits:
            if not is_inside(path):
                raise ValueError(f"the path {path!r} is not inside the dataset")
        if len(set(files)) < len(files):
            raise ValueError("it lists a file twice")
        for path, count, size, crc32, index, index_path, split, _ in self.shards:
            if not (
                type(count) is type(size) is type(crc32) is int
                and min(count, size) > 0
                and type(path) is type(index or index_path) is str
                and (split in self.splits if self.splits else split is None)
            ):
                raise ValueError(f"the entry of {path} is not valid")
        named = [
            [] if self.class_names is None else self.class_names,
            *self.feature_classes.values(),
        ]
        if not all(_is_list_of(str, names) for names in named):
            raise ValueError("its class names are not a list of text")
        if self.records != records:
            raise ValueError(f"its shards hold {self.records} records instead of {records}")


def _is_list_of(kind: type, value: object) -> bool:
    return type(value) is list and all(type(item) is kind for item in value)


def is_inside(path: str) -> bool:
    """Return True if a relative path can't lead out of the dataset's folder."""
    return _INSIDE.fullmatch(path) is not None


def is_marked(data: bytes) -> bool:
    """Return True if `data` begins as our manifests do."""
    return f'"{_MARKER}"'.encode() in data[:_MARKED_BYTES]


def has_manifest(folder: str) -> bool:
    """Return True if the folder has a `manifest.json` of ours. Other tools use the name too."""
    path = storage.join(folder, NAME)
    if not storage.is_file(path):
        return False
    with storage.open_read(path, buffered=False) as file:
        head = file.read(_MARKED_BYTES)
    return is_marked(head) or any(
        name.startswith("data-00000.") for name in storage.names_in(storage.join(folder, "data"))
    )


def read_manifest(folder: str, name: str = NAME) -> Manifest:
    path = storage.join(folder, name)
    if storage.info(path).size > MAX_MANIFEST_BYTES:
        raise CorruptDataError(f"{path} is over the limit of {MAX_MANIFEST_BYTES:,} bytes.")
    return Manifest.from_bytes(storage.read_bytes(path), path)


def dataset_root(path: str) -> str | None:
    """Return the dataset that `path` is, or whose shard or shard folder it is, or else None.

    Raises:
        DataprepError: If the path belongs to a conversion that has not finished.
    """
    folder = path if storage.is_folder(path) else storage.parent(path)
    for root in (folder, storage.parent(folder)):
        try:
            if has_manifest(root):
                return root
        except PermissionError:
            if root == folder:
                raise
            break  # A store may grant access to one prefix alone.
        # Until it commits, a job leaves the flat shards that it will replace whole.
        if is_being_written(root) and (
            storage.is_file(storage.join(root, COMMIT_FILE)) or not flat_shards(root)
        ):
            raise unfinished(root)
    return None


def is_being_written(root: str) -> bool:
    """Return True if a conversion into the folder has started and not finished."""
    return storage.is_file(storage.join(root, JOB_FILE))


def is_changing(root: str) -> bool:
    """Return True if a conversion or a restore may have put files in the shard folders."""
    return is_being_written(root) or storage.is_file(storage.join(root, COMMIT_FILE))


def flat_shards(folder: str) -> list[str]:
    """Return the names in a folder that look like our shards, as `--flat` writes them."""
    return sorted(filter(SHARD_NAME.fullmatch, storage.names_in(folder)))


def unfinished(root: str) -> DataprepError:
    """Build the error for reading a dataset whose conversion has not finished."""
    return DataprepError(
        f"{root} is an unfinished conversion. Run the same convert command to finish it."
    )
