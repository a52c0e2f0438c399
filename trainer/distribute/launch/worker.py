"""The worker's side of `trainer.distribute.launch.process`."""

from __future__ import annotations

import logging
import os
import pickle
import signal
import sys
import threading
import time
import traceback
from typing import Any

import cloudpickle

from dataprep.runtime.userfile import UserCodeError, user_error
from readers.errors import CorruptDataError, DataprepError, require
from trainer.distribute.launch.faults import is_lost_peer

_HEARTBEAT_SECONDS = 0.5


class _Launcher:
    def __init__(self, descriptor: int) -> None:
        os.set_inheritable(descriptor, False)
        self._pipe = open(descriptor, "wb")  # noqa: SIM115
        self._lock = threading.Lock()

    def tell(self, kind: str, value: Any = None) -> None:
        with self._lock:
            try:
                pickle.dump((kind, value), self._pipe)
                self._pipe.flush()
            except BrokenPipeError:
                _end()

    def beat(self) -> None:
        while True:
            self.tell("alive")
            time.sleep(_HEARTBEAT_SECONDS)


class _Lines(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return ("Warning: " if record.levelno >= logging.WARNING else "") + record.getMessage()


def _end() -> None:
    os.killpg(0, signal.SIGKILL)  # The launcher made this process the head of a group of its own.


def _end_with_launcher() -> None:
    os.read(sys.stdin.fileno(), 1)
    _end()


def _run(order: dict[str, Any], launcher: _Launcher) -> Any:
    sys.path += [folder for folder in order["path"] if folder not in sys.path]
    group = None
    if order["join"]:
        require("tensorflow", "train")
        from trainer.distribute.group import Group

        group = Group.join(order["timeout"])
    function, payload = pickle.loads(order["job"])
    return function(payload, group, lambda progress: launcher.tell("progress", progress))


def _portable(error: BaseException) -> DataprepError:
    """The error as one that the launcher can unpickle, with the traceback for --debug."""
    if type(error) in (CorruptDataError, UserCodeError):
        portable = type(error)(str(error))
    elif isinstance(error, DataprepError | OSError):
        portable = DataprepError(str(error))
    else:
        portable = user_error("A worker failed", error)
    portable.worker_traceback = "".join(traceback.format_exception(error))  # type: ignore[attr-defined]
    return portable  # type: ignore[return-value]


def main() -> None:
    launcher = _Launcher(int(sys.argv[1]))
    threading.Thread(target=launcher.beat, daemon=True).start()
    order = pickle.load(sys.stdin.buffer)
    waiter = threading.Thread(target=_end_with_launcher)
    waiter.start()
    handler = logging.StreamHandler()
    handler.setFormatter(_Lines())
    log = logging.getLogger("dataprep")
    log.addHandler(handler)
    log.setLevel(logging.INFO)
    log.propagate = False
    try:
        launcher.tell("result", cloudpickle.dumps(_run(order, launcher)))
    except BaseException as error:
        if is_lost_peer(error):
            launcher.tell("lost", f"{type(error).__name__}.")
        else:
            launcher.tell("error", pickle.dumps(_portable(error)))
    # To leave now would look like a lost worker to the peers that are still at work.
    waiter.join()


if __name__ == "__main__":
    main()
