"""The worker process: it runs the tasks that its parent sends, and ends when the parent does."""

from __future__ import annotations

import os
import pickle
import queue
import sys
import threading
import traceback
from multiprocessing.connection import Connection
from typing import Any

from dataprep.runtime.breadcrumb import leave_breadcrumb, share_breadcrumb
from readers.errors import DataprepError, UnexpectedError
from readers.io.allocator import keep_freed_memory

_busy = threading.Event()


def main(channel: int, breadcrumb: int) -> None:
    connection = Connection(channel)
    os.set_inheritable(channel, False)
    share_breadcrumb(breadcrumb)
    keep_freed_memory()
    sys.stdout.reconfigure(line_buffering=True)  # type: ignore[union-attr]
    # Loaded while the parent is still planning.

    messages: queue.SimpleQueue[bytes | None] = queue.SimpleQueue()
    threading.Thread(target=_listen, args=(connection, messages), daemon=True).start()
    shared: Any = None
    while (message := messages.get()) is not None:
        _busy.set()
        try:
            path, new_shared, call = pickle.loads(message)
            # What was pickled by name must be importable as it was for the parent.
            sys.path += [folder for folder in path if folder not in sys.path]
            if new_shared is not None:
                shared = pickle.loads(new_shared)
            function, item = pickle.loads(call)
            reply = (None, function(shared, item))
        except Exception as error:
            reply = (_portable(error), traceback.format_exc())  # type: ignore[assignment]
        leave_breadcrumb(None)
        _busy.clear()
        try:
            connection.send(reply)
        except OSError:
            return


def _listen(connection: Connection, messages: queue.SimpleQueue[bytes | None]) -> None:
    try:
        while True:
            messages.put(connection.recv_bytes())
    except (EOFError, OSError):
        if _busy.is_set():
            os._exit(1)
        messages.put(None)


def _portable(error: Exception) -> Exception:
    """The error in a form that is sure to unpickle."""
    if isinstance(error, OSError) and error.errno:
        return OSError(error.errno, error.strerror, error.filename)
    if isinstance(error, DataprepError):
        kind = next(k for k in type(error).__mro__ if k.__init__ is Exception.__init__)  # type: ignore[misc]
        return kind(str(error))
    return UnexpectedError(f"A task failed: {type(error).__name__}: {error}")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
