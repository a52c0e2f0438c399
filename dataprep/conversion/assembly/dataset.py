"""Builds the new dataset's manifest, ledger and list of rejected inputs, and commits them."""

from __future__ import annotations

import json
import logging
import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

from dataprep.conversion.assembly import accounts
from dataprep.conversion.assembly.checks import RecordTypes
from dataprep.conversion.assembly.kept import count_kept, rewrite_shards
from dataprep.conversion.assembly.receipts import make_receipt
from dataprep.conversion.assembly.tidying import pack_small_shards
from dataprep.conversion.decisions.decision import Decision
from dataprep.conversion.job import Converted, join_schemas
from dataprep.conversion.publishing import appending, commit
from dataprep.conversion.publishing.staging import Staging
from dataprep.conversion.request import Request
from dataprep.conversion.runner import TaskRunner
from dataprep.conversion.sources.base import Source
from dataprep.encoding import advice
from dataprep.history.ledger import Ledger, UnitEntry
from dataprep.hooks import usage
from dataprep.progress import Progress
from dataprep.summary import ConvertResult
from dataprep.units import unit_name
from readers.datasets.manifest import Commit, Manifest, Shard
from readers.io import storage
from readers.schema import Schema

_PAGES_AT_ONCE = 64

_log = logging.getLogger("dataprep")


class Outcome(NamedTuple):
    """All that the steps before the commit found and made.

    Attributes:
        converted: Its parts are the new shards.
        digest: The digest of the new records, if an append had to take it.
    """

    request: Request
    source: Source
    decision: Decision
    converted: Converted
    types: RecordTypes
    digest: str | None


def commit_dataset(outcome: Outcome, runner: TaskRunner) -> ConvertResult:
    """Make the new shards, and those that an append or an update keeps, the output's dataset."""
    request, source, decision, converted, types, _ = outcome
    staging, options, base, kept = (
        runner.staging,
        request.options,
        runner.staging.base,
        decision.kept,
    )
    old = base.shards if base else []
    if kept:
        old = rewrite_shards(kept.manifest.shards, kept.removals, runner)
    new = [part.shard.under(staging.inside) for part in converted.parts]
    splits = list(filter(None, runner.job.order_splits(old + new if kept else new)))

    shards, earlier = old + new, staging.existing if kept or base else None
    if earlier and decision.action != "nothing":
        shards = pack_small_shards(shards, earlier, runner)

    skipped = decision.count_skipped(source)
    entry = added = accounts.count_entry(converted, skipped, decision.unchanged, new, splits)
    if kept:  # An update's entry replaces all earlier ones, so it counts the whole dataset.
        (tally := count_kept(decision)).add(converted)
        entry = accounts.count_entry(tally, skipped, 0, shards, splits)
    usage.merge(used := dict(kept.used) if kept else {}, converted.used)
    used = dict(sorted(used.items()))

    # An update that had to convert everything is still what the user ran.
    action = "update" if options.update and decision.action == "overwrite" else decision.action
    manifest = Manifest(
        format=options.format,
        compression=options.compression,
        shards=shards,
        schema=_choose_schema(outcome, base, old + new),
        class_names=types.class_names or (base.class_names if base else None),
        feature_classes=types.feature_classes,
        splits=list(dict.fromkeys([*(base.splits if base else ()), *splits])),
        rejected=_stage_rejections(staging, converted.rejected),
        conversions=[*(base.conversions if base else ()), entry | _record(outcome, staging, used)],
        commit=Commit(action=action, added=added["records"]),
    )
    _advise(manifest, converted, is_update=kept is not None)

    request.progress(Progress("Committing", 0, len(new), "shards"))
    runner.wait_for_syncs()
    receipt = {**make_receipt(request, source), "used": used}
    commit.commit(staging.output, manifest, earlier, options, staging.check_lock, receipt)
    request.progress(Progress("Committing", len(new), len(new), "shards"))
    result = ConvertResult(output=staging.output, resumed=converted.resumed, **added)
    return accounts.describe_decision(result, source, decision)


def _choose_schema(outcome: Outcome, base: Manifest | None, shards: list[Shard]) -> Schema | None:
    """Return the features of all the dataset's records, or None if some have no schema."""
    schema = outcome.types.schema
    if base is None or not base.shards:
        return schema if shards or base else outcome.decision.listed.empty_schema()
    if outcome.converted.parts and None in (base.schema, schema):
        return None
    return join_schemas(base.schema, schema)


def _stage_rejections(staging: Staging, rejected: list[dict[str, str]]) -> str | None:
    """Write the list of rejected inputs if it grew, and return its path from the output."""
    earlier = list(map(json.dumps, appending.read_rejections(staging.output, staging.base)))
    listed = set(earlier)
    if not (new := [line for line in map(json.dumps, rejected) if line not in listed]):
        return staging.base.rejected if staging.base else None
    lines = "".join(f"{line}\n" for line in earlier + new).encode()
    storage.write_atomically(storage.join(staging.folder, commit.REJECTED), lines, durable=False)
    return f"{staging.inside}/{commit.REJECTED}"


def _record(outcome: Outcome, staging: Staging, used: dict[str, str]) -> dict[str, Any]:
    """Write the ledger, and return what the conversion's entry has beside its counts."""
    request, source, decision, converted, _, digest = outcome
    has_ledger, kept = source.is_repeatable and not request.options.flat, decision.kept
    units = dict(_unit_entries(outcome)) if has_ledger else {}
    origin = {**request.recipe.origin(request.source_names, units, used), **source.origin()}
    if kept and decision.action == "nothing":
        origin["time"] = kept.manifest.conversions[-1]["origin"]["time"]
    entry: dict[str, Any] = {"id": staging.job_id, "origin": origin}
    if has_ledger:
        classes, pages = decision.listed.class_names, kept.pages if kept else []
        ledger = Ledger(request.recipe.stored, used, source.scope, classes, units, pages)
        entry["ledger"] = f"{staging.inside}/ledger.{os.urandom(6).hex()}"
        path = storage.join(staging.output, entry["ledger"])
        entry["ledger_crc32"] = ledger.write(path, _read_pages(staging.folder, converted.pages))
    return entry | ({"digest": digest} if digest else {})


def _unit_entries(outcome: Outcome) -> Iterator[tuple[str, UnitEntry]]:
    """Yield the ledger's entry of each unit. An append has only the units that it listed."""
    decision, listed = outcome.decision, outcome.decision.listed
    counts, skipped = listed.count_by_unit(), listed.skipped_by_unit()
    for name, unit in outcome.source.units.items():
        if name in counts:
            inputs = None if outcome.request.options.limit else counts[name]
            known, passed = decision.count_known(name), dict(skipped.get(name, {}))
            entry = UnitEntry(unit.stamp, listed.context(name), unit.root, inputs, known, passed)
            yield unit_name(name), entry._replace(content=listed.content(name))
        elif decision.kept and name in decision.unread:
            yield unit_name(name), decision.unread[name]


def _read_pages(folder: str, names: list[str]) -> Iterator[bytes]:
    paths = [storage.join(folder, name) for name in names]
    if not storage.is_remote(folder):
        yield from map(storage.read_bytes, paths)
        return
    with ThreadPoolExecutor(8) as threads:
        for start in range(0, len(paths), _PAGES_AT_ONCE):
            yield from threads.map(storage.read_bytes, paths[start : start + _PAGES_AT_ONCE])


def _advise(manifest: Manifest, converted: Converted, *, is_update: bool) -> None:
    if converted.parts:
        advice.suggest_raw_arrays(manifest.schema)
    elif not is_update:
        _log.warning("No records came of this conversion.")
    filled = {shard.split for shard in manifest.shards}
    for name in manifest.splits:
        if filled and name not in filled:
            _log.warning("The split %r has no records. Check the rule that fills it.", name)
