"""Counts the records whose key two datasets share, in bounded memory.

A key is known by a 128-bit digest. The digests are dealt into buckets by their first byte, which
go to disk when they grow, and the two datasets are matched a bucket at a time.
"""

from __future__ import annotations

import itertools
import os
from dataclasses import dataclass
from hashlib import blake2b

import numpy as np
import pyarrow as pa

from readers.arrow.buffers import bytes_of, offsets_from
from readers.examples.features import Stored

MEMORY_BYTES = 64 << 20
_DIGEST = np.dtype("S16")
_BUCKETS = 256


@dataclass(frozen=True)
class Overlap:
    """How many `values` of the feature `key` are in both datasets, and in how many records."""

    key: str
    values: int
    records: int
    baseline_records: int


def key_digests(feature: Stored) -> np.ndarray:
    """A digest of the values in each record that has any. The number 7 and the text 7 are equal."""
    values = feature.values
    if pa.types.is_temporal(values.type):
        values = values.view(f"int{values.type.bit_width}")
    elif pa.types.is_float16(values.type):
        values = values.cast(pa.float32())
    if "binary" not in str(values.type):
        values = values.cast(pa.large_string())
    data, offsets = bytes_of(values.cast(pa.large_binary()))
    content, sizes = data.data, np.diff(offsets).data
    bounds = offsets_from(feature.counts[feature.counts > 0])
    digests = bytearray()
    items, ranges = (itertools.pairwise(one.tolist()) for one in (bounds, offsets[bounds]))
    for (first, last), (start, end) in zip(items, ranges, strict=True):
        digest = blake2b(sizes[first:last], digest_size=_DIGEST.itemsize)
        digest.update(content[start:end])
        digests += digest.digest()
    return np.frombuffer(digests, _DIGEST)


class KeyBuckets:
    """The digests of one dataset's keys. Those that don't fit in memory go to files in `folder`."""

    def __init__(self, folder: str) -> None:
        self._folder = folder
        self._held = [bytearray() for _ in range(_BUCKETS)]
        self.count = 0

    def add(self, digests: np.ndarray) -> None:
        self.count += len(digests)
        buckets = digests.view(np.uint8)[:: _DIGEST.itemsize]
        ordered = digests[np.argsort(buckets, kind="stable")]
        bounds = offsets_from(np.bincount(buckets, minlength=_BUCKETS))
        for held, (start, end) in zip(self._held, itertools.pairwise(bounds), strict=True):
            held += ordered[start:end].tobytes()
        if sum(map(len, self._held)) > MEMORY_BYTES:
            for bucket, held in enumerate(self._held):
                with open(self._path(bucket), "ab") as file:
                    file.write(held)
                held.clear()

    def counted(self, bucket: int) -> tuple[np.ndarray, np.ndarray]:
        """A bucket's distinct digests, and how often each came."""
        parts = [np.frombuffer(self._held[bucket], _DIGEST)]
        if os.path.exists(self._path(bucket)):
            parts.append(np.fromfile(self._path(bucket), _DIGEST))
        return np.unique(np.concatenate(parts), return_counts=True)

    def _path(self, bucket: int) -> str:
        return os.path.join(self._folder, str(bucket))


def overlap(key: str, baseline: KeyBuckets, data: KeyBuckets) -> Overlap:
    values = records = baseline_records = 0
    for bucket in range(_BUCKETS):
        (old, old_counts), (new, new_counts) = baseline.counted(bucket), data.counted(bucket)
        _, in_old, in_new = np.intersect1d(old, new, assume_unique=True, return_indices=True)
        values += len(in_old)
        baseline_records += int(old_counts[in_old].sum())
        records += int(new_counts[in_new].sum())
    return Overlap(key, values, records, baseline_records)
