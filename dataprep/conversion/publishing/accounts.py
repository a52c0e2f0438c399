"""What a conversion records of itself: its counts, its rejected inputs, its origin and ledger."""

from __future__ import annotations

import json
import os
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from typing import Any

from dataprep.conversion.job import TaskResult
from dataprep.conversion.publishing.commit import REJECTED
from dataprep.conversion.publishing.staging import Staging
from dataprep.history.decision import Decision
from dataprep.history.ledger import Ledger
from dataprep.history.recipe import Recipe
from dataprep.summary import ConvertResult
from readers.datasets.manifest import Shard
from readers.io import storage
from readers.redaction import stored_rejection

_PAGES_AT_ONCE = 64


@dataclass
class Record:
    """What the job that commits knows of its source.

    ledger: with no pages and no usage yet, or None where none can be kept.
    receipt: by which a job that finishes this one's commit tells whether it is the same job.
    """

    recipe: Recipe
    sources: list[str]
    decision: Decision
    ledger: Ledger | None = None
    receipt: dict[str, Any] = field(default_factory=dict)


def counts(
    results: Sequence[TaskResult],
    shards: Sequence[Shard],
    splits: Iterable[str],
    skipped: Mapping[str, int],
) -> dict[str, Any]:
    """The fields that a `ConvertResult` and a conversion's entry in the manifest share."""
    by_split: Counter[str | None] = Counter()
    for shard in shards:
        by_split[shard.split] += shard.records
    return {
        "records": by_split.total(),
        "shards": len(shards),
        "bytes": sum(shard.size for shard in shards),
        "splits": {name: by_split[name] for name in splits},
        "inputs": sum(result.inputs for result in results) + sum(skipped.values()),
        "converted": sum(result.converted for result in results),
        "dropped": sum(result.dropped for result in results),
        "rejected": sum(len(result.rejected) for result in results),
        "skipped": sum(skipped.values()),
        "skipped_reasons": dict(sorted(skipped.items())),
        "duplicates": sum(result.duplicates for result in results),
        "narrowed": list(dict.fromkeys(name for result in results for name in result.narrowed)),
    }


def with_unchanged(skipped: Mapping[str, int], unchanged: int) -> Counter[str]:
    return Counter(skipped) + Counter({"that the dataset has already": unchanged})


def result_of(output: str, entry: Mapping[str, Any], **fields: Any) -> ConvertResult:
    known = {k: v for k, v in entry.items() if k in ConvertResult.__dataclass_fields__}
    return ConvertResult(output=output, **known | fields)


def new_rejections(staging: Staging, rejected: list[dict[str, str]]) -> tuple[bytes, bytes]:
    """The lines that an append finds in the list of rejected inputs, and those that it adds."""
    path = staging.base and staging.base.rejected
    stored = storage.read_bytes(storage.join(staging.output, path)) if path else b""
    entries = (stored_rejection(**json.loads(line)) for line in stored.splitlines())
    earlier = "".join(f"{json.dumps(entry)}\n" for entry in entries).encode()
    listed = set(earlier.splitlines(keepends=True))
    lines = (f"{json.dumps(entry)}\n".encode() for entry in rejected)
    return earlier, b"".join(line for line in lines if line not in listed)


def stage_rejections(staging: Staging, earlier: bytes, new: bytes) -> str | None:
    """The path of the dataset's list of rejected inputs, from the output."""
    if not new:
        return staging.base.rejected if staging.base else None
    storage.write_atomically(storage.join(staging.folder, REJECTED), earlier + new, durable=False)
    return f"{staging.inside}/{REJECTED}"


def stage_provenance(
    staging: Staging, record: Record, results: list[TaskResult], used: dict[str, str]
) -> dict[str, Any]:
    """Write the ledger, and give what the conversion's entry has beside its counts."""
    ledger, kept = record.ledger, record.decision.kept
    origin = record.recipe.origin(record.sources, ledger.units if ledger else (), used)
    if kept and record.decision.action == "nothing":
        origin["time"] = kept.manifest.conversions[-1]["origin"]["time"]
    if ledger is None:
        return {"id": staging.job_id, "origin": origin}
    ledger = replace(ledger, used=used, pages=kept.pages if kept else [])
    name = f"ledger.{os.urandom(6).hex()}"
    crc = ledger.write(storage.join(staging.folder, name), _pages(staging.folder, results))
    path = f"{staging.inside}/{name}"
    return {"id": staging.job_id, "origin": origin, "ledger": path, "ledger_crc32": crc}


def _pages(folder: str, results: list[TaskResult]) -> Iterator[bytes]:
    paths = [storage.join(folder, result.page) for result in results if result.page]
    if not storage.is_remote(folder):
        yield from map(storage.read_bytes, paths)
        return
    with ThreadPoolExecutor(8) as threads:
        for start in range(0, len(paths), _PAGES_AT_ONCE):
            yield from threads.map(storage.read_bytes, paths[start : start + _PAGES_AT_ONCE])
