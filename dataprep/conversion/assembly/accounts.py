"""The counts of a conversion, as its result and its entry in the manifest give them."""

from __future__ import annotations

import logging
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from dataprep.conversion.decisions.decision import Decision, UpToDate
from dataprep.conversion.job import Tally
from dataprep.conversion.publishing import retention
from dataprep.conversion.publishing.staging import Staging
from dataprep.conversion.sources.base import Source
from dataprep.summary import ConvertResult
from readers.datasets.manifest import Shard, has_manifest, read_manifest


def count_entry(
    tally: Tally,
    skipped: Counter[str],
    unchanged: int,
    shards: Sequence[Shard] = (),
    splits: Iterable[str] = (),
) -> dict[str, Any]:
    """Return the fields that a `ConvertResult` and a conversion's entry in the manifest share.

    The `unchanged` inputs, which the dataset has already, count as skipped.
    """
    skipped = skipped + Counter({"that the dataset has already": unchanged})
    by_split: Counter[str | None] = Counter()
    for shard in shards:
        by_split[shard.split] += shard.records
    return {
        "records": by_split.total(),
        "shards": len(shards),
        "bytes": sum(shard.size for shard in shards),
        "splits": {name: by_split[name] for name in splits},
        "inputs": tally.inputs + skipped.total(),
        "converted": tally.converted,
        "dropped": tally.dropped,
        "rejected": len(tally.rejected),
        "skipped": skipped.total(),
        "skipped_reasons": dict(sorted(skipped.items())),
        "duplicates": tally.duplicates,
        "narrowed": tally.narrowed,
    }


def result_of_entry(output: str, entry: Mapping[str, Any], action: str) -> ConvertResult:
    """Return the result of a conversion that an earlier run committed as `entry`."""
    known = {k: v for k, v in entry.items() if k in ConvertResult.__dataclass_fields__}
    return ConvertResult(output=output, action=action, resumed=entry["inputs"], **known)


def with_totals(result: ConvertResult) -> ConvertResult:
    """Add to a result the dataset's version, its records and what its old versions hold."""
    if not has_manifest(result.output):
        return replace(result, total_records=result.records)
    newest, log = read_manifest(result.output), retention.read_log(result.output)
    return replace(
        result,
        version=newest.number,
        total_records=newest.records,
        old_versions=len(log),
        old_bytes=sum(retention.kept_files(log).values()),
    )


def describe_decision(
    result: ConvertResult, source: Source, decision: Decision | UpToDate
) -> ConvertResult:
    """Add to a result what the source was taken for, how it differed, and the dataset's totals."""
    unmatched = dict(decision.listed.unmatched) if decision.listed else {}
    result = replace(with_totals(result), read_as=source.describe(), unmatched=unmatched)
    if isinstance(decision, UpToDate):
        return replace(result, action="nothing", changes=decision.changes)
    return replace(
        result,
        action=decision.action,
        changes=decision.changes,
        reasons=decision.reasons,
        removed=decision.removed,
    )


def describe_plan(output: str, source: Source, decision: Decision | UpToDate) -> ConvertResult:
    """Return the result of a dry run."""
    result = describe_decision(ConvertResult(output=output, dry_run=True), source, decision)
    if result.changes or not decision.listed or (added := decision.listed.count_inputs()) is None:
        return result
    return replace(result, changes={"added": added})


def end_up_to_date(staging: Staging, source: Source, found: UpToDate) -> ConvertResult:
    """End a job that had no input to convert, and return its result."""
    result = _end_without_commit(staging, source, found, Tally())
    last = staging.base and staging.base.conversions[-1]
    # A retry of the last append gets that append's own result.
    if last and last["id"] == staging.job_id and all(one.stamp for one in source.units.values()):
        return describe_decision(result_of_entry(staging.output, last, "nothing"), source, found)
    return result


def end_as_repeat(
    staging: Staging, source: Source, decision: Decision, converted: Tally
) -> ConvertResult:
    """End an append whose records the dataset has already, and return its result."""
    unchanged = decision.unchanged + converted.converted + converted.dropped
    changes = {"added": 0, "unchanged": unchanged}
    found = UpToDate(decision.listed, changes=changes, unread=decision.unread)
    return _end_without_commit(staging, source, found, Tally(rejected=converted.rejected))


def _end_without_commit(
    staging: Staging, source: Source, found: UpToDate, tally: Tally
) -> ConvertResult:
    staging.clear()
    if staging.base is not None:
        logging.getLogger("dataprep").warning(
            "%s has all of this already. Nothing is added.", staging.output
        )
    counts = count_entry(tally, found.count_skipped(source), found.unchanged)
    return describe_decision(ConvertResult(output=staging.output, **counts), source, found)
