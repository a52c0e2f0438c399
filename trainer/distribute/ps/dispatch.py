"""Hands microbatches to whichever workers are alive, and collects what they report.

Each tensor that crosses between processes costs a call, so a microbatch travels as one tensor of
strings, and a report as one of numbers.
"""

from __future__ import annotations

import itertools
import logging
import queue
import struct
import threading
import time
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from readers.errors import DataprepError
from trainer.data.batches import Spec, Tensors, count_examples, count_rows, slice_rows

_ATTEMPTS = 3
_CLOCK_BITS = 20


class Microbatch(NamedTuple):
    """Some examples of a batch. `number` seeds whatever is random in their forward pass."""

    number: int
    examples: int
    tensors: list[bytes]


class WorkOrder(NamedTuple):
    """What a worker's graph is told. `key` is different for every attempt at a microbatch, and
    `version` counts the updates that the weights had seen when the microbatch was handed out."""

    batch: Tensors
    number: tf.Tensor
    key: tf.Tensor
    version: tf.Tensor


class Report(NamedTuple):
    """A worker's answer. `counts` is what it adds to the metrics' variables, laid end to end."""

    microbatch: Microbatch
    key: int
    version: int
    counts: np.ndarray


class _Sent(NamedTuple):
    microbatch: Microbatch
    version: int
    attempt: int
    deadline: float


class Dispatcher:
    """Runs `work(order) -> (version, counts)` on the workers, for batches cut in `microbatches`.

    `ClusterCoordinator` moves the work of a dead worker to another. That of a frozen one is handed
    out again here, after `timeout` seconds, and only the later attempt is reported.
    """

    def __init__(
        self,
        coordinator: tf.distribute.coordinator.ClusterCoordinator,
        work: Callable[[WorkOrder], tuple[tf.Tensor, tf.Tensor]],
        spec: Spec,
        *,
        microbatches: int,
        timeout: float,
    ) -> None:
        self._coordinator, self._timeout = coordinator, timeout
        self._tickets = itertools.count()
        self._sent: dict[int, _Sent] = {}
        self._answers: queue.SimpleQueue[tuple[int, np.ndarray | Exception]] = queue.SimpleQueue()

        def run(message: tf.Tensor) -> tf.Tensor:
            order = _unpack(message, spec)
            version, counts = work(order)
            return tf.concat([tf.cast([order.key, version], tf.float64), counts], 0)

        cut = tf.function(lambda batch: _pack(batch, microbatches), autograph=False)
        self._cut = cut.get_concrete_function(spec)
        with coordinator.strategy.scope():
            graph = tf.function(run, autograph=False)
            self._run = graph.get_concrete_function(tf.TensorSpec([None], tf.string))

    def __len__(self) -> int:
        """Count the microbatches that were sent and are not yet received."""
        return len(self._sent)

    def cut(self, batch: Tensors, number: int) -> list[Microbatch]:
        """Cut the batch with this number into microbatches, and leave out the empty ones."""
        rows = self._cut(batch).numpy()
        bounds = _bounds(count_examples(batch), len(rows))
        return [
            Microbatch(number * len(rows) + index, stop - start, list(rows[index]))
            for index, (start, stop) in enumerate(bounds)
            if stop > start
        ]

    def send(self, microbatch: Microbatch, version: int, attempt: int = 1) -> None:
        ticket = next(self._tickets)
        self._sent[ticket] = _Sent(microbatch, version, attempt, time.monotonic() + self._timeout)
        message = tf.constant(
            [*microbatch.tensors, struct.pack("<3q", microbatch.number, ticket, version)]
        )
        answer = self._coordinator.schedule(self._run, args=(message,))
        # The coordinator can wait for one given result or for all, but not for the next.
        threading.Thread(target=self._await, args=(ticket, answer), daemon=True).start()

    def receive(self) -> Report:
        """Wait for the next report. Each microbatch that was sent gets exactly one."""
        while True:
            oldest = next(iter(self._sent))
            try:
                patience = max(self._sent[oldest].deadline - time.monotonic(), 0)
                ticket, answer = self._answers.get(timeout=patience)
            except queue.Empty:
                self._send_again(self._sent.pop(oldest))
                continue
            if isinstance(answer, Exception):
                raise answer
            if ticket in self._sent:
                microbatch = self._sent.pop(ticket).microbatch
                return Report(microbatch, int(answer[0]), int(answer[1]), answer[2:])

    def _await(self, ticket: int, answer: tf.distribute.coordinator.RemoteValue) -> None:
        try:
            self._answers.put((ticket, answer.fetch()))
        except Exception as error:
            self._answers.put((ticket, error))

    def _send_again(self, sent: _Sent) -> None:
        if sent.attempt == _ATTEMPTS:
            raise DataprepError(
                f"No worker finished a batch within {self._timeout:g} seconds (--worker-timeout), "
                f"{_ATTEMPTS} times over. Check the workers' logs. The same command resumes."
            )
        logging.getLogger("dataprep").warning(
            "A batch has had no answer for %g seconds, and is handed out again.", self._timeout
        )
        self.send(sent.microbatch, sent.version, sent.attempt + 1)


def _bounds(examples: int | tf.Tensor, microbatches: int) -> list[tuple]:
    return list(
        itertools.pairwise(examples * index // microbatches for index in range(microbatches + 1))
    )


def _pack(batch: Tensors, microbatches: int) -> tf.Tensor:
    rows = []
    for start, stop in _bounds(count_rows(batch), microbatches):
        tensors = tf.nest.flatten(slice_rows(batch, start, stop), expand_composites=True)
        rows.append(tf.stack([tf.io.serialize_tensor(tensor) for tensor in tensors]))
    return tf.stack(rows)


def _unpack(message: tf.Tensor, spec: Spec) -> WorkOrder:
    specs = tf.nest.flatten(spec, expand_composites=True)
    *texts, header = tf.unstack(message, len(specs) + 1)
    tensors = [
        tf.ensure_shape(tf.io.parse_tensor(text, one.dtype), one.shape)
        for text, one in zip(texts, specs, strict=True)
    ]
    number, ticket, version = tf.unstack(tf.io.decode_raw(header, tf.int64), 3)
    # The coordinator repeats a dead worker's call as it was, and that worker may have parked half
    # a gradient. The clock tells the two attempts apart.
    clock = tf.cast(tf.timestamp() * 1e6, tf.int64) % 2**_CLOCK_BITS
    batch = tf.nest.pack_sequence_as(spec, tensors, expand_composites=True)
    return WorkOrder(batch, number, ticket * 2**_CLOCK_BITS + clock, version)
