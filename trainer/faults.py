"""Tells the loss of a worker, which a restart cures, from an error, which it would repeat."""

from __future__ import annotations

import re
import sys

_ABOUT_PEERS = re.compile(r"[Cc]ollective ops is aborted|[Cc]oordination ?[Ss]ervice")


def is_lost_peer(error: BaseException) -> bool:
    """Return True if TensorFlow raised `error` because another process failed."""
    tf = sys.modules.get("tensorflow")
    if tf is None or not isinstance(error, tf.errors.OpError):
        return False
    kinds = (tf.errors.UnavailableError, tf.errors.DeadlineExceededError, tf.errors.AbortedError)
    return isinstance(error, kinds) or bool(_ABOUT_PEERS.search(error.message))
