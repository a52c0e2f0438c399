"""Counts the records whose key two datasets share, in bounded memory.

A key is known by a 128-bit digest. The two datasets are matched one hash bucket at a time.
"""

from __future__ import annotations

import itertools
from dataclasses import dataclass
from hashlib import blake2b

import numpy as np
import pyarrow as pa

from dataprep.buckets import BUCKETS, HashBuckets
from readers.arrow.buffers import bytes_of, offsets_from
from readers.examples.features import Stored

MEMORY_BYTES = 64 << 20
_DIGEST = np.dtype("S16")


@dataclass(frozen=True)
class Overlap:
    """How many `values` of the feature `key` are in both datasets, and in how many records."""

    key: str
    values: int
    records: int
    baseline_records: int


def key_digests(feature: Stored) -> np.ndarray:
    """Hash the values of each record that has any. The number 7 and the text 7 are equal."""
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


def key_buckets() -> HashBuckets:
    """Return empty buckets for the `key_digests` of one dataset."""
    return HashBuckets(_DIGEST, MEMORY_BYTES)


def _count_digests(keys: HashBuckets, bucket: int) -> tuple[np.ndarray, np.ndarray]:
    """Return a bucket's distinct digests, and how often each came."""
    pieces = [np.zeros(0, _DIGEST), *keys.read_bucket(bucket)]
    return np.unique(np.concatenate(pieces), return_counts=True)


def overlap(key: str, baseline: HashBuckets, data: HashBuckets) -> Overlap:
    """Count the digests that both datasets have, and the records that have them."""
    values = records = baseline_records = 0
    for bucket in range(BUCKETS):
        (old, old_counts), (new, new_counts) = (
            _count_digests(one, bucket) for one in (baseline, data)
        )
        _, in_old, in_new = np.intersect1d(old, new, assume_unique=True, return_indices=True)
        values += len(in_old)
        baseline_records += int(old_counts[in_old].sum())
        records += int(new_counts[in_new].sum())
    return Overlap(key, values, records, baseline_records)
