"""What a task notes as it goes: each input's digest, and the input behind each record."""

from __future__ import annotations

from array import array
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING

from xxhash import xxh3_64_intdigest

if TYPE_CHECKING:
    import numpy as np
    import pyarrow as pa


def content_digest(data: bytes | Mapping[str, object]) -> int:
    """Hash a file's bytes, or the files of a sample."""
    if not isinstance(data, Mapping):
        return xxh3_64_intdigest(data)
    return sample_digest(hash_sample(data))


def hash_sample(sample: Mapping[str, object]) -> list[tuple[str, int]]:
    """Return the extension and the hash of each file of a sample."""
    return sorted((k, xxh3_64_intdigest(v)) for k, v in sample.items() if isinstance(v, bytes))


def sample_digest(files: Iterable[tuple[str, int]]) -> int:
    return xxh3_64_intdigest(ascii(list(files)).encode())


def record_hashes(records: list[bytes] | pa.Array) -> Iterable[int]:
    """Hash each record in a list or an Arrow array."""
    return map(xxh3_64_intdigest, records if isinstance(records, list) else records.to_pylist())


def _numbers() -> array[int]:
    return array("I")


class InputLog:
    """Inputs are numbered from 0 in their task. Calls follow the order of each split's records.

    hashed: keep each record's hash too, for a job that will move records out of that order.
    first: for each split, the first input behind each of its records.
    groups: for each split, (first record, records, last input) of records made of several inputs.
    digests, range_digests: the digest of each file that was loaded, and of each range of rows.
    streamed: whether the records depend on where the task begins and ends.
    """

    def __init__(self, *, hashed: bool = False) -> None:
        self.hashed = hashed
        self.streamed = False
        self.digests: dict[int, int] = {}
        self.range_digests: list[str] = []
        self.restart()

    def restart(self) -> None:
        """Forget the records, for a task that begins again."""
        self.first: dict[str | None, array[int]] = defaultdict(_numbers)
        self.groups: dict[str | None, list[tuple[int, int, int]]] = defaultdict(list)
        self.hashes: dict[str | None, array[int]] = defaultdict(lambda: array("Q"))
        self.rejections: list[int] = []

    def wrote(self, number: int, split: str | None, record: bytes) -> None:
        self.first[split].append(number)
        if self.hashed:
            self.hashes[split].append(xxh3_64_intdigest(record))

    def wrote_list(self, numbers: list[int], split: str | None, records: list[bytes]) -> None:
        """Log one record for each of the inputs `numbers`."""
        self.first[split].extend(numbers)
        if self.hashed:
            self.hashes[split].extend(record_hashes(records))

    def wrote_rows(self, numbers: np.ndarray, split: str | None, records: pa.Array) -> None:
        """Log one record for each of the inputs `numbers`."""
        self.first[split].frombytes(numbers.astype("I").tobytes())
        if self.hashed:
            self.hashes[split].extend(record_hashes(records))

    def wrote_group(
        self, first: int, last: int, split: str | None, records: list[bytes] | pa.Array
    ) -> None:
        """Log records that may come from any of the inputs `first` to `last`."""
        first, last, count = int(first), int(last), len(records)
        if last > first and count:
            self.groups[split].append((len(self.first[split]), count, last))
        self.first[split].extend(array("I", [first]) * count)
        if self.hashed:
            self.hashes[split].extend(record_hashes(records))

    def rejected(self, number: int) -> None:
        self.rejections.append(int(number))
