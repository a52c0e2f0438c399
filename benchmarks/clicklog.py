"""A generated click log of 40 columns: 8 integer, 6 float and 26 short text, some with nulls."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

BATCH_ROWS = 50_000
_NULL_SHARE = 0.1


def click_log(rows: int, seed: int = 0) -> pa.RecordBatch:
    """`label` depends on `f0` and `i1`, so a model has something to learn."""
    random = np.random.default_rng(seed)
    numbers = {f"i{n}": random.lognormal(n, 1.5, rows).astype(np.int64) for n in range(1, 7)}
    numbers["i6"] -= 3
    numbers["time"] = 1_700_000_000_000 + random.integers(0, 10**10, rows)
    numbers |= {f"f{n}": random.normal(size=rows).astype(np.float32) for n in range(6)}
    odds = numbers["f0"] + np.log1p(numbers["i1"]) + random.logistic(size=rows)
    columns = {"label": pa.array((odds > 2.5).astype(np.int64))}

    def nulls(number: int) -> np.ndarray | None:
        return random.random(rows) < _NULL_SHARE if number % 4 == 3 else None

    for number, (name, values) in enumerate(numbers.items()):
        columns[name] = pa.array(values, mask=nulls(number))
    for number in range(26):
        words = _vocabulary(number)
        picks = (len(words) * random.random(rows) ** 3).astype(np.int64)
        columns[f"c{number}"] = words.take(pa.array(picks, mask=nulls(number)))
    return pa.record_batch(columns)


def batches(rows: int) -> Iterator[pa.RecordBatch]:
    for seed, start in enumerate(range(0, rows, BATCH_ROWS)):
        yield click_log(min(BATCH_ROWS, rows - start), seed)


def write_parquet(path: Path, rows: int) -> Path:
    with pq.ParquetWriter(path, click_log(1).schema) as writer:
        for batch in batches(rows):
            writer.write_batch(batch)
    return path


@functools.cache
def _vocabulary(column: int) -> pa.Array:
    """Hashes of 8 characters in the even columns, and words of 2 to 16 in the odd ones."""
    random = np.random.default_rng(column)
    count = 10 ** (1 + column % 5)
    lengths = random.integers(2, 17, count) if column % 2 else np.full(count, 8)
    digits = random.bytes(8 * count).hex()
    return pa.array([digits[16 * i : 16 * i + n] for i, n in enumerate(lengths.tolist())])
