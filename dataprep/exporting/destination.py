"""Where an export goes. Parts are written to a hidden folder beside it, and appear together."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable
from typing import NamedTuple

from readers.datasets.manifest import has_manifest
from readers.errors import DataprepError, OutputExistsError, UsageError
from readers.io import storage

SUCCESS = "_SUCCESS"
_FILE_NAME = re.compile(r".*\.(?:(parquet)|(?:jsonl|ndjson)(?:\.(gz|zst))?)", re.IGNORECASE)
# A folder of this name would be taken for a file that it isn't.
_OTHER_FILE = re.compile(r".*\.(csv|tsv|json|arrow|feather|orc|avro|pq|gz|zst|zip|tar)", re.I)
_OURS = re.compile(rf"{SUCCESS}|([\w.-]+/)?part-\d{{5,}}\.(parquet|jsonl)")
_CODECS = {"gz": "gzip", "zst": "zstd"}


class Encoding(NamedTuple):
    """`format` is parquet, jsonl, or arrow for parts that the driver reads back."""

    format: str
    codec: str | None = None


class Destination:
    """One file, if the name says of which format, or else a folder of them."""

    def __init__(self, path: str, format: str | None, overwrite: bool) -> None:
        self.path, self._overwrite = path, overwrite
        if format not in (None, "parquet", "jsonl"):
            raise UsageError(f"format must be parquet or jsonl; got {format!r}.")
        name = storage.basename(path)
        named = _FILE_NAME.fullmatch(name)
        self.is_file = named is not None
        self.encoding = Encoding(format or "parquet")
        if named:
            codec = _CODECS.get((named[2] or "").lower())
            self.encoding = Encoding("parquet" if named[1] else "jsonl", codec)
        if format not in (None, self.encoding.format) or (
            _OTHER_FILE.fullmatch(name) and not named
        ):
            raise UsageError(
                f"{name} doesn't name {format or 'a format that export writes'}. End it in "
                ".parquet, .jsonl, .jsonl.gz or .jsonl.zst for one file, or name a folder."
            )
        self._check_free()
        self._beside = storage.parent(path)
        self._prefix = f".{name}.exporting-"
        self.staging = storage.join(self._beside, self._prefix + os.urandom(8).hex())

    def _check_free(self) -> list[str]:
        """The files that the export replaces."""
        is_folder = storage.is_folder(self.path)
        if is_folder if self.is_file else storage.is_file(self.path):
            found = "a folder" if is_folder else "a file"
            raise OutputExistsError(f"{self.path} is {found}. Choose another name.")
        if self.is_file:
            old = [self.path] * storage.is_file(self.path)
        else:
            old = [file.path for file in storage.walk(self.path)] if is_folder else []
            for path in old:
                if not _OURS.fullmatch(path[len(self.path) + 1 :]):
                    what = "a dataset" if has_manifest(self.path) else path
                    raise OutputExistsError(
                        f"{self.path} holds {what}, which no export wrote. Choose another folder."
                    )
        if old and not self._overwrite:
            raise OutputExistsError(
                f"{self.path} exists. Choose another name, or pass --overwrite."
            )
        return old

    def check_apart(self, sources: Iterable[str]) -> None:
        """Refuse to replace the data, or to leave files among it."""
        own = _resolved(self.path)
        for source in map(_resolved, sources):
            if f"{own}/".startswith(f"{source}/") or source.startswith(f"{own}/"):
                raise DataprepError(
                    f"{self.path} and the data in {source} overlap. Export to another place."
                )

    def commit_file(self, staged: str) -> None:
        self._check_free()
        if storage.is_remote(staged):
            storage.publish(staged, self.path)
        else:
            os.replace(staged, self.path)
            storage.sync(self._beside)

    def commit_folder(self, staged: dict[str, str]) -> None:
        """`staged` has each file by its name in the folder."""
        old = self._check_free()
        # An object store can't rename a folder, so there the marker tells when it is whole.
        remote = storage.is_remote(self.path)
        folder = self.path if remote else storage.join(self.staging, "new")
        storage.remove(storage.join(folder, SUCCESS))
        targets = {storage.join(folder, name): path for name, path in staged.items()}
        for path in old if remote else ():
            storage.remove(path)
        for target, path in targets.items():
            storage.make_folder(storage.parent(target))
            storage.publish(path, target)
        for inner in {storage.parent(target) for target in targets}:
            storage.sync(inner)
        storage.write_atomically(storage.join(folder, SUCCESS), b"")
        if not remote:
            if storage.is_folder(self.path):
                os.rename(self.path, storage.join(self.staging, "old"))
            os.rename(folder, self.path)
            storage.sync(self._beside)

    def clear_staging(self, *, of_killed_exports_too: bool) -> None:
        storage.remove_tree(self.staging)
        for name in storage.names_in(self._beside) if of_killed_exports_too else ():
            if re.fullmatch(re.escape(self._prefix) + "[0-9a-f]{16}", name):
                storage.remove_tree(storage.join(self._beside, name))


def _resolved(path: str) -> str:
    return path if storage.is_remote(path) else os.path.realpath(path)
