"""Groups any number of digests in bounded memory, for `--dedup` and for `compare`.

Equal digests begin with the same bytes, so they can be compared one bucket at a time.
"""

from __future__ import annotations

import contextlib
import tempfile
from collections.abc import Iterable, Iterator
from typing import IO

import numpy as np

from readers.arrow.buffers import offsets_from

BUCKETS = 256


class HashBuckets(contextlib.ExitStack):
    """Fixed-width entries that begin with a digest, dealt into buckets by its byte number `byte`.

    Whenever more than `memory` bytes are held, they go to a temporary file in the buckets' order.
    The file has no name, so it disappears with the `with` block or with a killed process.
    """

    def __init__(self, dtype: np.dtype, memory: int, byte: int = 0) -> None:
        super().__init__()
        self._dtype, self._memory, self._byte = dtype, memory, byte
        self.count = 0
        self._held = bytearray()
        self._file: IO[bytes] | None = None
        self._spills: list[np.ndarray] = []  # For each, the offsets of its buckets in the file.

    def add(self, entries: np.ndarray) -> None:
        self.count += len(entries)
        step = self._memory // self._dtype.itemsize + 1
        for start in range(0, len(entries), step):
            self._held += entries[start : start + step].tobytes()
            if len(self._held) > self._memory:
                self._spill()

    def read_bucket(self, bucket: int) -> Iterator[np.ndarray]:
        """Yield the entries of one bucket, in pieces that each fit in memory."""
        self._spill()
        for start, end in (offsets[bucket : bucket + 2] for offsets in self._spills):
            if self._file and start < end:
                self._file.seek(start)
                yield np.frombuffer(self._file.read(end - start), self._dtype)

    def read_groups(self) -> Iterable[Iterable[np.ndarray]]:
        """Return the pieces of each bucket in turn, or a single piece if all fits in memory."""
        if not self._spills:
            return [[np.frombuffer(self._held, self._dtype)]]
        return map(self.read_bucket, range(BUCKETS))

    def _spill(self) -> None:
        if not self._held:
            return
        self._file = self._file or self.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
        entries = np.frombuffer(self._held, self._dtype)
        buckets = bucket_numbers(entries, self._byte)
        sizes = np.bincount(buckets, minlength=BUCKETS) * entries.itemsize
        self._spills.append(self._file.seek(0, 2) + offsets_from(sizes))
        self._file.write(entries[buckets.argsort(kind="stable")].data)
        self._held = bytearray()


def bucket_numbers(entries: np.ndarray, byte: int = 0) -> np.ndarray:
    """Return the bucket of each entry, which is its byte number `byte`."""
    return entries.view(np.uint8)[byte :: entries.itemsize]
