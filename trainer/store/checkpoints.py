"""Checkpoints, on a disk or in a store. Each is a folder that appears whole or not at all.

OUTPUT/checkpoints/step-000000120/checkpoint.json         the version, the state, each file's CRC
OUTPUT/checkpoints/step-000000120/*                       whatever the learner saved
OUTPUT/checkpoints/step-000000120/.dataprep-checkpoint    the files that are ours to remove

In a store, a folder without its checkpoint.json is an upload or a removal that was cut short. There
the folder's name ends in a random suffix, so no file is ever written twice: a chief that was cut
off, and whose requests arrive after its successor's, can't damage what the successor wrote.
"""

from __future__ import annotations

import contextlib
import json
import logging
import math
import os
import re
import time
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from dataprep.conversion.publishing.locking import BusyError, locked
from readers.base import digest
from readers.errors import CorruptDataError, DataprepError, check_version
from readers.io import owned, storage
from trainer import migrations
from trainer.store import transfer

VERSION = 2
FOLDER = "checkpoints"
INDEX = "checkpoint.json"
MODEL = "model.keras"
_RECORD = ".dataprep-checkpoint"
_NAME = re.compile(r"step-(\d+)(-[0-9a-f]+)?")
_LOCK_WAIT_SECONDS = 20
_LEASE_WAIT_SECONDS = 120


class Checkpoint(NamedTuple):
    """A whole checkpoint: its folder, and the state that was saved with its files."""

    path: str
    state: dict[str, Any]


class CheckpointStore:
    """The checkpoints of one run's output. `keep` is how many stay, and 0 keeps all."""

    def __init__(self, output: str | os.PathLike[str], keep: int = 0) -> None:
        self.output = os.fspath(output)
        self.folder = storage.join(self.output, FOLDER)
        self.check_lock: Callable[[], None] = lambda: None
        self._keep = keep
        self._damaged: list[str] = []

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """Keep a second job out for the block, in which `check_lock` raises if one takes over."""
        owned.check_inside(self.output, [f"{FOLDER}/{INDEX}"])
        storage.make_folder(self.folder)
        # The chief of a job that was just killed may need a moment to go. One on another machine
        # goes only when it finds that the rest of its job has.
        wait = _LEASE_WAIT_SECONDS if storage.is_remote(self.output) else _LOCK_WAIT_SECONDS
        deadline = time.monotonic() + wait
        with contextlib.ExitStack() as stack:
            while True:
                try:
                    self.check_lock = stack.enter_context(locked(self.output))
                    break
                except BusyError:
                    if time.monotonic() > deadline:
                        raise
                    time.sleep(0.5)
            yield

    def save(self, step: int, state: dict[str, Any], write: Callable[[Path], None]) -> str:
        """Save a checkpoint, remove those past `keep`, and return the new one's path.

        `write` puts the learner's files into the local folder that it is given.
        """
        with transfer.local_draft(self.folder) as (draft, folder):
            write(folder)
            files = {file.name: _checksum(str(file)) for file in sorted(folder.iterdir())}
            content = json.loads(json.dumps({"files": files, "state": state}))
            index = {"version": VERSION, "digest": digest(content), **content}
            (folder / INDEX).write_text(json.dumps(index))
            while self._damaged:
                self._remove(self._damaged.pop())
            path = storage.join(self.folder, f"step-{step:09d}")
            if storage.is_remote(path) or os.path.lexists(path):
                path += f"-{os.urandom(4).hex()}"
            draft.publish_folder(
                transfer.files_in(folder), path, marker=INDEX, record=_RECORD, check=self.check_lock
            )
        if self._keep:
            older = self._paths(before=step)
            kept = list(filter(_has_index, older))[: self._keep - 1]
            for old in older:
                if old not in kept:
                    self._remove(old)
        return path

    def latest(self) -> Checkpoint | None:
        """Return the newest checkpoint that is whole, or None if none was ever written."""
        self._damaged = []
        problem = None
        for path in self._paths():
            if storage.is_remote(path) and not _has_index(path):
                continue
            try:
                return read_checkpoint(path)
            except CorruptDataError as error:
                problem = error
                self._damaged.append(path)
                logging.getLogger("dataprep").warning("%s Trying the one before it.", error)
        if problem is not None:
            raise CorruptDataError(
                f"{problem} No checkpoint in {self.folder} is whole. "
                "Restore one from a copy, or train anew into another --output."
            )
        return None

    def latest_state(self) -> dict[str, Any] | None:
        """Return the state of the newest checkpoint that has one, without checking its files."""
        for path in self._paths():
            with contextlib.suppress(*storage.NO_SUCH_FILE, ValueError, LookupError, TypeError):
                index = json.loads(storage.read_bytes(storage.join(path, INDEX)))
                if digest({"files": index["files"], "state": index["state"]}) == index["digest"]:
                    check_version(path, index["version"], VERSION)
                    return index["state"]
        return None

    def _paths(self, before: float = math.inf) -> list[str]:
        """List the folders of the steps below `before`, newest first."""
        matches = filter(None, map(_NAME.fullmatch, storage.names_in(self.folder)))
        newest_first = sorted(matches, key=lambda match: -int(match[1]))
        return [
            storage.join(self.folder, match[0]) for match in newest_first if int(match[1]) < before
        ]

    def _remove(self, path: str) -> None:
        """Remove a checkpoint's own files. A link, or a folder with no record, is left alone."""
        if os.path.islink(path):
            return
        self.check_lock()
        files = owned.read_record(path, _RECORD)
        if files is None and (files := migrations.checkpoint_files(storage.join(path, INDEX))):
            owned.write_record(path, _RECORD, files)
        if files:
            owned.remove_published(path, _RECORD, files, marker=INDEX)


def read_checkpoint(folder: str | os.PathLike[str]) -> Checkpoint:
    """Check every file of a checkpoint against its index, and return its state."""
    path, name = os.fspath(folder), INDEX

    def damaged(problem: str) -> CorruptDataError:
        return CorruptDataError(f"The checkpoint {path} is damaged: {problem}.")

    try:
        index = json.loads(storage.read_bytes(storage.join(path, INDEX)))
        check_version(path, index["version"], VERSION)
        content = {"files": index["files"], "state": index["state"]}
        if digest(content) != index["digest"]:
            raise damaged(f"{INDEX} has changed")
        for name, checksum in content["files"].items():
            if _checksum(storage.join(path, storage.basename(name))) != checksum:
                raise damaged(f"{name} has changed")
    except FileNotFoundError:
        raise damaged(f"{name} is missing") from None
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        raise damaged(f"{INDEX} can't be read") from None
    return Checkpoint(path, content["state"])


def find_weights(path: str) -> str:
    """Return the Keras file or checkpoint folder for `path`, which may be a run's output."""
    if storage.is_file(path):
        return path
    if storage.is_file(storage.join(path, INDEX)):
        return read_checkpoint(path).path
    if storage.is_file(model := storage.join(path, MODEL)):
        return model
    if (latest := CheckpointStore(path).latest()) is not None:
        return latest.path
    raise DataprepError(
        f"{path} holds no trained model. Give the --output of `dataprep train`, one of its "
        "checkpoint folders, or a .keras or .weights.h5 file."
    )


def _has_index(path: str) -> bool:
    return storage.is_file(storage.join(path, INDEX))


def _checksum(path: str) -> str:
    size = crc = 0
    for block in transfer.read_blocks(path):
        size, crc = size + len(block), zlib.crc32(block, crc)
    return f"{size}:{crc:08x}"
