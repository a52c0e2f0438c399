"""Tells by an append's records whether it repeats an earlier one, where its inputs can't tell.

That is so for a DataFrame, for a conversion that kept no ledger, and for inputs that a changed hook
has had before.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import Any

import numpy as np

from dataprep.conversion.job import Job
from dataprep.history.log import record_hashes
from dataprep.runtime.engines import Engine
from readers.datasets.manifest import Manifest, Shard


class Repeats:
    """Compares the `parts` in a job's folder with the dataset `base` in `output`."""

    def __init__(
        self, job: Job, engine: Engine, parts: list[Shard], output: str, base: Manifest
    ) -> None:
        self._job, self._engine, self._parts = job, engine, parts
        self._output, self._base = output, base
        self.records = sum(part.records for part in parts)

    def equals_a_conversion(self, *, only_without_ledger: bool) -> bool:
        """Whether one conversion added just these records, in any order.

        The digests that it takes are noted in the manifest's entries, so none is taken twice.
        """
        for entry, shards in zip(
            self._base.conversions, self._base.shards_by_conversion(), strict=True
        ):
            is_candidate = self.records and self.records == sum(one.records for one in shards)
            if is_candidate and not (only_without_ledger and "ledger" in entry):
                if "digest" not in entry:
                    entry["digest"] = self._digest(self._output, shards)
                if entry["digest"] == self.digest:
                    return True
        return False

    @functools.cached_property
    def digest(self) -> str:
        return self._digest(self._job.folder, self._parts)

    def count_stored(self) -> int:
        """How many of the records the dataset has already."""
        new = np.concatenate([np.zeros(0, np.uint64), *self._hashes(self._job.folder, self._parts)])
        new, counts = np.unique(new, return_counts=True)
        is_stored = np.zeros(len(new), bool)
        for old in self._hashes(self._output, self._base.shards if len(new) else []):
            places = new.searchsorted(old) % len(new)
            is_stored[places[new[places] == old]] = True
        return int(counts[is_stored].sum())

    def _digest(self, folder: str, shards: list[Shard]) -> str:
        return f"{sum(int(hashes.sum()) for hashes in self._hashes(folder, shards)) % 2**64:016x}"

    def _hashes(self, folder: str, shards: list[Shard]) -> Iterator[Any]:
        shared = (folder, self._base.format, self._base.compression, self._job.stores)
        return (hashes for _, hashes in self._engine.run(_hashes_of, shared, shards))


def _hashes_of(shared: tuple[str, str, str, Any], shard: Shard) -> Any:
    batches = shard.open(*shared[:3]).read(0, shard.records)
    return np.fromiter((one for batch in batches for one in record_hashes(batch)), np.uint64)
