"""Tells the loss of a worker, which a restart cures, from an error, which it would repeat."""

from __future__ import annotations

import logging
import re
import sys
from collections.abc import Callable
from typing import TypeVar

from readers.errors import DataprepError

T = TypeVar("T")

_ABOUT_PEERS = re.compile(r"[Cc]ollective ops is aborted|[Cc]oordination ?[Ss]ervice")


class WorkerLostError(DataprepError):
    """A worker died or stopped answering."""


def is_lost_peer(error: BaseException) -> bool:
    """Whether TensorFlow raised this because of another process."""
    tf = sys.modules.get("tensorflow")
    if tf is None or not isinstance(error, tf.errors.OpError):
        return False
    kinds = (tf.errors.UnavailableError, tf.errors.DeadlineExceededError, tf.errors.AbortedError)
    return isinstance(error, kinds) or bool(_ABOUT_PEERS.search(error.message))


def with_restarts(attempt: Callable[[], T], restarts: int) -> T:
    """Calls `attempt` again each time that it loses a worker, `restarts` times at most."""
    used = 0
    while True:
        try:
            return attempt()
        except WorkerLostError as error:
            if used == restarts:
                raise WorkerLostError(
                    f"{error} No restart is left (--max-restarts {restarts}). "
                    "A training job resumes from its last checkpoint when it is run again."
                ) from None
            used += 1
            logging.getLogger("dataprep").warning(
                "%s Starting the workers again (restart %d of %d).", error, used, restarts
            )
