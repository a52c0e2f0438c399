"""Takes out of a dataset the records of the inputs that an append replaces, since they grew."""

from __future__ import annotations

import os
from collections import defaultdict
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from dataprep.conversion.assembly.kept import rewrite_shards
from dataprep.conversion.decisions.decision import Decision
from dataprep.conversion.decisions.repeats import hash_slices
from dataprep.conversion.publishing.staging import Staging
from dataprep.conversion.runner import TaskRunner
from dataprep.history.ledger import Ledger
from readers.datasets.manifest import ShardSlice
from readers.io import storage

if TYPE_CHECKING:
    import numpy as np


def remove_replaced(decision: Decision, runner: TaskRunner) -> Staging:
    """Stage the shards and ledgers that lose records, and make those the append's `base`."""
    staging, base = runner.staging, runner.staging.base
    if base is None or not decision.amended:
        return staging
    import numpy as np

    entries, slices = list(base.conversions), base.slices_by_conversion()
    numbers = defaultdict(list)
    for at, (ledger, stays) in decision.amended.items():
        left = {}
        for split, mask in stays.items():
            mine = [one for one in slices[at] if (one[0].split or "") == split]
            if ledger.has_moved_records:
                mask = _find_moved(ledger, split, mine, runner)
            left[split] = int(mask.sum())
            for shard, start, end in mine:
                numbers[shard.path].append(np.flatnonzero(~mask[: end - start]) + start)
                mask = mask[end - start :]
        entries[at] = _amend_entry(entries[at], ledger, left, staging)
    removals = {path: gone for path, some in numbers.items() if len(gone := np.concatenate(some))}
    shards = rewrite_shards(base.shards, removals, runner)
    return replace(staging, base=replace(base, shards=shards, conversions=entries))


def _find_moved(
    ledger: Ledger, split: str, slices: list[ShardSlice], runner: TaskRunner
) -> np.ndarray:
    """Return a mask of the stored records whose hashes the ledger still has."""
    import numpy as np

    from dataprep.history.file_matching import pair_keys

    stored = b"".join(map(bytes, hash_slices(runner, runner.staging.output, slices)))
    staying = b"".join(bytes(page.columns().hashes.get(split, b"")) for page in ledger.pages)
    return pair_keys(np.frombuffer(stored, np.uint64), np.frombuffer(staying, np.uint64)) >= 0


def _amend_entry(
    entry: dict[str, Any], ledger: Ledger, left: dict[str, int], staging: Staging
) -> dict[str, Any]:
    """Write the ledger, and return its conversion's entry with the records `left` in each split."""
    path = f"{staging.inside}/ledger.{os.urandom(6).hex()}"
    return {key: value for key, value in entry.items() if key != "digest"} | {
        "records": sum(left.values()),
        "splits": {split: left.get(split, 0) for split in entry["splits"]},
        "ledger": path,
        "ledger_crc32": ledger.write(storage.join(staging.output, path), ()),
    }
