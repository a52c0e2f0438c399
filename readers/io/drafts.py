"""Publishes a file or a folder whole. All that is not a dataset is published this way.

Files are written into a draft, a hidden work folder on the target's store, and then take the place
of the target. A file does so in one step. So does a local folder, by a rename or by an exchange
with the old folder.

That is impossible on an object store, on a mount point, on a file system without exchanges (such as
NFS), and in a folder that also holds other files. There the files are placed one by one, and the
folder's marker (such as `_SUCCESS`) is missing from the first change to the last. If that is cut
short, the draft stays until another is published, so one whole copy always exists.
"""

from __future__ import annotations

import contextlib
import ctypes
import os
import re
import shutil
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Self

from readers.errors import DataprepError
from readers.io import owned, storage
from readers.io.ahead import run_in_threads

_AT_FDCWD, _RENAME_EXCHANGE = -100, 2


class Draft:
    """A new hidden work folder in `parent`, named after `label`.

    It pickles, so workers can write to it. A local draft can be published to any store. As a
    context manager, it removes itself at the end of the block.
    """

    def __init__(self, parent: str, label: str) -> None:
        self._parent, self._prefix = parent, f".{label}.draft-"
        self.path = storage.join(parent, self._prefix + os.urandom(8).hex())
        self._is_only_copy = False
        owned.make_work_folder(self.path)

    @classmethod
    def for_folder(cls, target: str) -> Self:
        """Make a draft beside the folder `target`, or inside one that could not be swapped."""
        parent = storage.parent(target)
        is_confined = storage.is_remote(target) or (
            os.path.isdir(target) and (os.path.ismount(target) or not os.access(parent, os.W_OK))
        )
        return cls(target if is_confined else parent, storage.basename(target))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.discard()

    def new_path(self) -> str:
        """Return a path in the draft that no other call, in any process, returns."""
        return storage.join(self.path, os.urandom(8).hex())

    def check_visible(self, remedy: str) -> None:
        """Refuse to go on in a worker whose machine doesn't have the draft."""
        if not storage.is_file(storage.join(self.path, owned.MARKER)):
            raise DataprepError(f"A worker can't see the folder {self.path}. {remedy}")

    def remove_file(self, path: str) -> None:
        """Delete one file of the draft, to give its space back early."""
        owned.remove_files(self.path, [path.removeprefix(f"{self.path}/")])

    def discard(self) -> None:
        """Delete the draft, unless it holds the only whole copy of a half-published folder."""
        if not self._is_only_copy:
            owned.remove_tree(self.path)

    def remove_abandoned(self) -> None:
        """Delete the other drafts with this label, which killed jobs left."""
        for name in storage.names_in(self._parent):
            path = storage.join(self._parent, name)
            if path != self.path and re.fullmatch(re.escape(self._prefix) + "[0-9a-f]{16}", name):
                owned.remove_tree(path)

    def publish_file(self, source: str, target: str, *, durable: bool = True) -> None:
        """Replace `target` with the draft's file `source`, in one step."""
        if storage.is_remote(target):
            _place(source, storage.parent(target), storage.basename(target), keep_source=False)
            return
        if durable:
            storage.sync(source)
        os.replace(source, target)
        if durable:
            storage.sync(storage.parent(target))

    def publish_folder(
        self,
        files: Mapping[str, str],
        target: str,
        *,
        marker: str,
        record: str | None,
        replaces: Collection[str] = (),
        check: Callable[[], None] = lambda: None,
    ) -> None:
        """Put files of the draft into the folder `target`, which is whole while it has `marker`.

        Args:
            files: The path in the draft of each file, by its relative path in `target`.
            target: The folder, which may be missing.
            marker: The one of `files` that is placed last.
            record: The name under which to leave a record of the files in `target`, if any.
            replaces: The relative paths in `target` that are ours and that go.
            check: Called before each change. It raises if the output is no longer this job's.
        """
        owned.check_inside(target, [*files, *replaces])
        owned.check_free(target, files.keys() - replaces)
        run_in_threads(storage.sync, files.values())
        if _can_swap(target) and set(owned.list_entries(target)) <= {*replaces, record}:
            whole = self.new_path()
            files = _assemble(files, whole, record)
            check()
            if _swap(whole, target):
                storage.sync(storage.parent(target))
                return
        try:
            self._publish_in_place(files, target, marker, record, replaces, check)
        except BaseException as error:
            if self._is_only_copy:
                error.add_note(
                    f"{target} is half replaced. The new files are kept in {self.path} until the "
                    "same command is run again."
                )
            raise

    def _publish_in_place(
        self,
        files: Mapping[str, str],
        target: str,
        marker: str,
        record: str | None,
        replaces: Collection[str],
        check: Callable[[], None],
    ) -> None:
        overwrites = any(name in files for name in replaces if name != marker)

        def place(name: str) -> None:
            check()
            _place(files[name], target, name, keep_source=overwrites)

        check()
        if record:
            owned.write_record(target, record, [*files, *replaces])
        self._is_only_copy = overwrites
        owned.remove_files(target, {marker}.intersection(replaces))
        folders = _make_parents(target, files)
        run_in_threads(place, files.keys() - {marker})
        if stale := set(replaces) - files.keys():
            check()
            owned.remove_files(target, stale)
            owned.remove_empty_folders(target, stale)
            if record:
                owned.write_record(target, record, files)
        run_in_threads(storage.sync, folders)
        place(marker)
        storage.sync(target)
        self._is_only_copy = False


def _assemble(files: Mapping[str, str], folder: str, record: str | None) -> dict[str, str]:
    """Move local files into a new folder under their final names, and return their new paths."""
    folders = _make_parents(folder, files)
    moved = {name: storage.join(folder, name) for name in files}
    for name, source in files.items():
        os.rename(source, moved[name])
    if record:
        owned.write_record(folder, record, files)
    run_in_threads(storage.sync, folders)
    return moved


def _place(source: str, folder: str, name: str, *, keep_source: bool) -> None:
    if storage.is_remote(source) or not storage.is_remote(folder):
        owned.place_file(source, folder, name, keep_source=keep_source)
    else:
        storage.upload(source, storage.join(folder, name))


def _make_parents(folder: str, names: Iterable[str]) -> set[str]:
    """Make `folder` and the subfolders that hold `names`, and return their paths."""
    folders = {folder, *(storage.parent(storage.join(folder, name)) for name in names)}
    run_in_threads(storage.make_folder, folders)
    return folders


def _can_swap(target: str) -> bool:
    """Return False for a folder that must stay the same folder, such as the working directory."""
    if storage.is_remote(target) or os.path.islink(target):
        return False
    return not (os.path.isdir(target) and os.path.samefile(target, "."))


def _swap(new: str, target: str) -> bool:
    """Put the folder `new` in the place of `target` in one step. Return False if the OS can't."""
    with contextlib.suppress(OSError):
        if os.path.isdir(target):
            shutil.copymode(target, new)
        os.rename(new, target)  # It fails unless the target is missing or empty.
        return True
    exchange = getattr(ctypes.CDLL(None), "renameat2", None)
    old_and_new = (_AT_FDCWD, os.fsencode(new), _AT_FDCWD, os.fsencode(target))
    return exchange is not None and exchange(*old_and_new, _RENAME_EXCHANGE) == 0
