"""Ends a collective that has waited too long for another worker.

TensorFlow's own `timeout_seconds` starts threads for each collective and keeps them until the time
is up, which exhausts a process within minutes. Here one thread watches a counter instead.
"""

from __future__ import annotations

import atexit
import logging
import threading

import tensorflow as tf

from trainer.data.batches import Tensors
from trainer.private.tensorflow import abort_collectives

_LONGEST_POLL_SECONDS = 1


class Watchdog:
    """Aborts this process's collectives when one has taken `timeout` seconds.

    The graph itself does the counting, so the time that a worker spends on its own never counts.
    """

    def __init__(self, timeout: float) -> None:
        self._timeout = timeout
        with tf.device("CPU:0"):
            self._crossings = tf.Variable(0, trainable=False, dtype=tf.int64)
        self._exiting = threading.Event()
        self._thread = threading.Thread(target=self._watch, name="watchdog", daemon=True)
        self._thread.start()
        atexit.register(self._stop)  # A thread that is inside TensorFlow at exit aborts Python.

    def count_after(self, tensors: Tensors) -> None:
        """Count once these tensors exist. Call it on a collective's inputs, then on its outputs."""
        with tf.control_dependencies(tf.nest.flatten(tensors, expand_composites=True)):
            self._crossings.assign_add(1, read_value=False)

    def _watch(self) -> None:
        period = min(self._timeout / 10, _LONGEST_POLL_SECONDS)
        # Counting polls, not the clock, leaves out a time when this process itself was stopped.
        last, waited = 0, 0.0
        while not self._exiting.wait(period):
            count = int(self._crossings.numpy())
            waited = waited + period if count == last and count % 2 else 0
            last = count
            if waited >= self._timeout:
                news = f"Another worker has not answered for {self._timeout:g} seconds"
                logging.getLogger("dataprep").warning("%s (--worker-timeout).", news)
                abort_collectives(news)
                return

    def _stop(self) -> None:
        self._exiting.set()
        self._thread.join()
