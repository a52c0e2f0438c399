"""Lists a folder of shards that has no manifest, and reads what TFDS's side files say of them."""

from __future__ import annotations

import collections
import json
import re
from dataclasses import dataclass, field

from readers.errors import CorruptDataError, DataprepError
from readers.formats.table import FORMATS
from readers.inventory import table_logs
from readers.inventory.sniffing import record_format
from readers.inventory.split_folders import splits_of_files
from readers.io import storage
from readers.io.numbering import check_numbering
from readers.wording import counted

_TFDS_INFO = "dataset_info.json"
_TFDS_TEMPLATE = "{DATASET}-{SPLIT}.{FILEFORMAT}-{SHARD_X_OF_Y}"
_TFDS_NAME = re.compile(r".*/\w+-([\w-]+)\.\w+-\d{5}-of-\d{5}")
_SIDE_FILE = re.compile(
    r"(readme|license|notice)|.*\.(json|txt|md|ya?ml|pbtxt|idx|index|tfindex|subwords|tokens)", re.I
)


@dataclass
class BareFolder:
    """The shards in a folder that another tool wrote.

    `splits`, `records` and `class_names` are keyed by a shard's path. They are filled only where a
    side file, such as TFDS's `dataset_info.json`, gives them, or for `splits` the shards' paths.
    """

    shards: list[storage.FileInfo] = field(default_factory=list)
    skipped: collections.Counter[str] = field(default_factory=collections.Counter)
    splits: dict[str, str] = field(default_factory=dict)
    records: dict[str, int] = field(default_factory=dict)
    class_names: dict[str, list[str]] = field(default_factory=dict)

    @classmethod
    def read(cls, folder: str) -> BareFolder:
        """List a folder. Refuse it if a shard is missing or it holds several TFDS datasets."""
        found, described = cls(), []
        for file in table_logs.walk(folder):
            if storage.is_hidden(file.path[len(folder) + 1 :]):
                found.skipped["hidden files"] += 1
            elif is_side_file(file):
                found.skipped["side files"] += 1
                described += [file.path] * (storage.basename(file.path) == _TFDS_INFO)
            else:
                found.shards.append(file)
        if len(described) > 1:
            raise DataprepError(
                f"{folder} holds several datasets or versions, such as "
                f"{' and '.join(map(storage.parent, described[:2]))}. Name one of them."
            )
        for path in described:
            found._read_tfds(path)
        if not found.splits:
            stated = splits_of_files([file.path for file in found.shards])
            splits = {path: split for path, split in stated.items() if split}
            found.splits = splits if len(set(splits.values())) > 1 else {}
        check_numbering(file.path for file in found.shards)
        return found

    def add(self, other: BareFolder) -> None:
        """Merge in another folder's splits, record counts, class names and skipped files."""
        self.skipped += other.skipped
        self.splits |= other.splits
        self.records |= other.records
        self.class_names |= other.class_names

    def check_records(self, path: str, count: int) -> None:
        """Refuse a shard whose record count differs from the side file's.

        This catches a file that was cut between two records, which its own checksums can't show.
        """
        if count != self.records.get(path, count):
            raise CorruptDataError(
                f"{path} holds {counted(count, 'record')}, and {_TFDS_INFO} lists "
                f"{self.records[path]:,}. Restore the file from a copy, or make it again."
            )

    def _read_tfds(self, path: str) -> None:
        """Read each shard's split, record count and class names from TFDS's `dataset_info.json`."""
        try:
            info = json.loads(storage.read_bytes(path))
            if not isinstance(info, dict) or not isinstance(info.get("splits"), list):
                self._split_by_names()
                return
            format = info.get("fileFormat", "tfrecord")
            for split in info["splits"]:
                lengths = split.get("shardLengths", [])
                for number, length in enumerate(lengths):
                    name = split.get("filepathTemplate", _TFDS_TEMPLATE)
                    for word, value in {
                        "DATASET": info["name"],
                        "SPLIT": split["name"],
                        "FILEFORMAT": format,
                        "SHARD_X_OF_Y": f"{number:05}-of-{len(lengths):05}",
                        "SHARD_INDEX": f"{number:05}",
                        "NUM_SHARDS": f"{len(lengths):05}",
                    }.items():
                        name = name.replace(f"{{{word}}}", value)
                    shard = storage.join(storage.parent(path), name)
                    self.splits[shard], self.records[shard] = split["name"], int(length)
        except (ValueError, TypeError, LookupError, AttributeError, RecursionError) as error:
            raise CorruptDataError(
                f"{path} is damaged ({error!r}). Restore it, or name the shards by a glob."
            ) from None
        if format not in FORMATS:
            raise DataprepError(
                f"{path} describes {format} files, which aren't read here. Prepare the dataset "
                "with file_format='tfrecord'."
            )
        if self.splits:
            self._check_listed(path)
        if storage.is_file(labels := storage.join(storage.parent(path), "label.labels.txt")):
            names = storage.read_bytes(labels).decode().splitlines()
            self.class_names = dict.fromkeys(self.splits, names)

    def _split_by_names(self) -> None:
        """Take each shard's split from its file name, if all the names follow TFDS's pattern."""
        names = {file.path: _TFDS_NAME.fullmatch(file.path) for file in self.shards}
        if all(names.values()):
            self.splits = {path: name[1] for path, name in names.items() if name}

    def _check_listed(self, info: str) -> None:
        """Refuse the folder unless its shards are exactly those that the file `info` lists."""
        present = {file.path for file in self.shards}
        for paths, problem in (
            (self.splits.keys() - present, f"is missing, and {info} lists it. Restore it"),
            (present - self.splits.keys(), f"is in no split of {info}. Move it away"),
        ):
            if paths:
                raise DataprepError(f"{min(paths)} {problem}, or name the shards by a glob.")


def is_side_file(file: storage.FileInfo) -> bool:
    """Return True if a file is named like a README or an index, and holds no records."""
    is_named = _SIDE_FILE.fullmatch(storage.basename(file.path))
    return bool(is_named) and not (file.size and record_format(file.path))
