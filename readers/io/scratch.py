"""Temporary files that other processes can open by name, and that no kill leaves behind."""

from __future__ import annotations

import contextlib
import fcntl
import glob
import os
import subprocess
import tempfile
import weakref

from readers.io import owned

_PREFIX = "dataprep-scratch-"
# Nothing is ever written to its input, which ends when the folder's owner does, however it dies.
_REMOVE_AT_END_OF_INPUT = 'read line; rm -rf -- "$0"'


class Scratch:
    """Names new files in a folder that lasts as long as this object. A pickled copy has its own."""

    def __init__(self) -> None:
        self._folder: str | None = None

    def __reduce__(self) -> tuple[type[Scratch], tuple[()]]:
        return Scratch, ()

    def __call__(self) -> str:
        """Return a new path in the folder, which is made at the first call."""
        if self._folder is None:
            self._folder = self._make_folder()
        return os.path.join(self._folder, os.urandom(8).hex())

    def _make_folder(self) -> str:
        _remove_abandoned()
        folder = tempfile.mkdtemp(prefix=_PREFIX)
        janitor = subprocess.Popen(
            ["/bin/sh", "-c", _REMOVE_AT_END_OF_INPUT, folder],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )
        lock = os.open(folder, os.O_RDONLY)
        with contextlib.suppress(OSError):  # Some disks have no locks.
            fcntl.flock(lock, fcntl.LOCK_EX)
        owned.make_work_folder(folder)  # Only now may another job ask whether it is abandoned.
        weakref.finalize(self, _remove, folder, lock, janitor, os.getpid())
        return folder


def _remove(folder: str, lock: int, janitor: subprocess.Popen[bytes], owner: int) -> None:
    if os.getpid() == owner:  # A forked loader worker must not take it from the others.
        with contextlib.suppress(OSError):
            owned.remove_tree(folder)
        os.close(lock)
        janitor.kill()
        janitor.communicate()


def _remove_abandoned() -> None:
    """Remove the folders of jobs that died together with their janitors."""
    for folder in glob.glob(os.path.join(glob.escape(tempfile.gettempdir()), f"{_PREFIX}*")):
        with contextlib.suppress(OSError), contextlib.ExitStack() as stack:
            if os.path.exists(os.path.join(folder, owned.MARKER)):
                lock = os.open(folder, os.O_RDONLY)
                stack.callback(os.close, lock)
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                owned.remove_tree(folder)
