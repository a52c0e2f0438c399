"""Checkpoints on disk. Each is a folder that appears whole, by one rename, or not at all.

OUTPUT/checkpoints/step-000000120/checkpoint.json    the version, the state, each file's CRC
OUTPUT/checkpoints/step-000000120/*                  whatever the learner saved
"""

from __future__ import annotations

import contextlib
import fcntl
import json
import logging
import re
import time
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from readers.base import digest
from readers.errors import CorruptDataError, DataprepError, check_version
from readers.io import storage

VERSION = 1
FOLDER = "checkpoints"
INDEX = "checkpoint.json"
_NAME = re.compile(r"step-(\d+)")
_LOCK_WAIT_SECONDS = 20


class Checkpoint(NamedTuple):
    folder: Path
    state: dict[str, Any]


class CheckpointStore:
    """`keep` is how many checkpoints stay; 0 keeps all."""

    def __init__(self, output: str | Path, keep: int = 0) -> None:
        self.folder = Path(output, FOLDER)
        self._keep = keep
        self._damaged: list[Path] = []

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """Keeps a second job out. The lock ends with its process, however that ends."""
        self.folder.mkdir(parents=True, exist_ok=True)
        with open(self.folder / ".lock", "w") as file:
            # The chief of a job that was just killed may need a moment to go.
            deadline = time.monotonic() + _LOCK_WAIT_SECONDS
            while not _try_lock(file):
                if time.monotonic() > deadline:
                    raise DataprepError(
                        f"Another job is training into {self.folder.parent}. "
                        "Wait for it, or choose another --output."
                    )
                time.sleep(0.2)
            yield

    def save(self, step: int, state: dict[str, Any], write: Callable[[Path], None]) -> None:
        """`write` puts the files into the folder that it is given."""
        draft, final = self.folder / ".partial", self.folder / f"step-{step:09d}"
        storage.remove_tree(str(draft))
        draft.mkdir(parents=True)
        write(draft)
        files = {}
        for file in sorted(draft.iterdir()):
            storage.sync(str(file))
            files[file.name] = _checksum(file)
        content = json.loads(json.dumps({"files": files, "state": state}))
        index = {"version": VERSION, "digest": digest(content), **content}
        storage.write_atomically(str(draft / INDEX), json.dumps(index).encode())
        while self._damaged:
            self._remove(self._damaged.pop())
        draft.rename(final)
        storage.sync(str(self.folder))
        if self._keep:
            for old in self._folders()[self._keep :]:
                self._remove(old)

    def latest(self) -> Checkpoint | None:
        """The newest checkpoint that is whole, or None if none was ever written."""
        self._damaged = []
        problem = None
        for folder in self._folders():
            try:
                return read_checkpoint(folder)
            except CorruptDataError as error:
                problem = error
                self._damaged.append(folder)
                logging.getLogger("dataprep").warning("%s Trying the one before it.", error)
        if problem is not None:
            raise CorruptDataError(
                f"{problem} No checkpoint in {self.folder} is whole. "
                "Restore one from a copy, or train anew into another --output."
            )
        return None

    def _folders(self) -> list[Path]:
        """Newest first."""
        matches = filter(None, map(_NAME.fullmatch, storage.names_in(str(self.folder))))
        newest_first = sorted(matches, key=lambda match: -int(match[1]))
        return [self.folder / match[0] for match in newest_first]

    def _remove(self, folder: Path) -> None:
        # Renamed first, so that a kill can't leave half a checkpoint under a real name.
        trash = self.folder / ".removed"
        storage.remove_tree(str(trash))
        folder.rename(trash)
        storage.remove_tree(str(trash))


def read_checkpoint(folder: Path) -> Checkpoint:
    """Checks every file of a checkpoint, and gives its state."""

    def damaged(problem: str) -> CorruptDataError:
        return CorruptDataError(f"The checkpoint {folder} is damaged: {problem}.")

    try:
        index = json.loads((folder / INDEX).read_bytes())
        check_version(folder, index["version"], VERSION)
        content = {"files": index["files"], "state": index["state"]}
        if digest(content) != index["digest"]:
            raise damaged(f"{INDEX} has changed")
        for name, checksum in content["files"].items():
            if _checksum(folder / Path(name).name) != checksum:
                raise damaged(f"{name} has changed")
    except FileNotFoundError as error:
        raise damaged(f"{Path(error.filename).name} is missing") from None
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        raise damaged(f"{INDEX} can't be read") from None
    return Checkpoint(folder, content["state"])


def _checksum(path: Path) -> str:
    crc = 0
    with open(path, "rb") as file:
        while block := file.read(1 << 20):
            crc = zlib.crc32(block, crc)
        return f"{file.tell()}:{crc:08x}"


def _try_lock(file: Any) -> bool:
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    except OSError:  # Many FUSE mounts have no locks, and are still good for checkpoints.
        logging.getLogger("dataprep").warning(
            "%s can't be locked. Make sure that no other job writes there.", file.name
        )
    return True
