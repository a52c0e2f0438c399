"""The worker process: it calls the functions that its parent sends, one at a time."""

from __future__ import annotations

import contextlib
import gc
import importlib
import os
import pickle
import sys
import threading
import time
import traceback
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

from dataprep.progress import Progress
from dataprep.runtime import breadcrumb, journal
from readers.errors import DataprepError, UnexpectedError
from readers.io.allocator import keep_freed_memory
from readers.redaction import without_logins

_HEARTBEAT_SECONDS = 0.5

_parent: Connection
_sending = threading.Lock()


class Reply(NamedTuple):
    value: Any


class WorkerTraceback(Exception):
    """Where an error arose in another process, shown as its cause."""


class Failure(NamedTuple):
    """An error in a form that is sure to unpickle, with its traceback for `--debug`."""

    error: Exception
    traceback: str

    @classmethod
    def of(cls, error: Exception) -> Failure:
        message = without_logins(f"A task failed: {type(error).__name__}: {error}")
        plain: Exception = UnexpectedError(message)
        if isinstance(error, OSError) and error.errno:
            plain = OSError(error.errno, error.strerror, error.filename)
        elif isinstance(error, DataprepError):
            kind = next(k for k in type(error).__mro__ if k.__init__ is Exception.__init__)  # type: ignore[misc]
            plain = kind(str(error))
        return cls(plain, "".join(traceback.format_exception(error)))

    def to_error(self) -> Exception:
        self.error.__cause__ = WorkerTraceback(self.traceback)
        return self.error


def dumps(value: object) -> bytes:
    """Pickle `value` for another process, with the functions and classes that can't be imported."""
    import cloudpickle

    try:
        return cloudpickle.dumps(value)
    except (pickle.PicklingError, TypeError, AttributeError) as error:
        raise DataprepError(
            f"The job can't be sent between processes: {error}. Readers and hooks must pickle, "
            "so they should open files and connections on first use."
        ) from error


def report(progress: Progress) -> None:
    """Send progress from a worker to its parent."""
    _send(dumps(progress))


def _send(message: bytes) -> None:
    with _sending, contextlib.suppress(OSError):  # With the parent gone, the guard ends us.
        _parent.send_bytes(message)


def _beat() -> None:
    while True:
        breadcrumb.beat()
        time.sleep(_HEARTBEAT_SECONDS)


def main(channel: str, shared_memory: str, journal_file: str, *preload: str) -> None:
    global _parent
    _parent = Connection(int(channel))
    os.set_inheritable(int(channel), False)
    breadcrumb.share(int(shared_memory))
    threading.Thread(target=_beat, daemon=True).start()
    keep_freed_memory()
    sys.stdout.reconfigure(line_buffering=True)  # type: ignore[union-attr]
    for module in preload:
        importlib.import_module(module)
    gc.freeze()  # Our modules stay until exit, so no collection needs to visit them.
    gc.enable()
    shared: Any = None
    while True:
        try:
            path, new_shared, call, again = _parent.recv()
        except (EOFError, OSError):
            return
        try:
            # What was pickled by name must be importable as it was for the parent.
            sys.path += [folder for folder in path if folder not in sys.path]
            if new_shared is not None:
                shared = pickle.loads(new_shared)
            journal.current = journal.Journal(int(journal_file)) if again else None
            function, item = pickle.loads(call)
            reply = dumps(Reply(function(shared, item)))
        except Exception as error:
            reply = dumps(Failure.of(error))
        breadcrumb.leave_breadcrumb(None)
        _send(reply)
