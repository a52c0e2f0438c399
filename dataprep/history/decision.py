"""Decides, from what a dataset records, which inputs a job must convert. Nothing else asks."""

from __future__ import annotations

import logging
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from dataprep.conversion.job import Job
from dataprep.conversion.sources.files import FileSource
from dataprep.conversion.sources.ranges import RangeSource
from dataprep.history.ledger import Ledger, Page, UnitEntry
from dataprep.history.recipe import Recipe, differences
from dataprep.history.units import unit_name
from dataprep.hooks import usage
from dataprep.runtime.engines import Engine
from readers.datasets.manifest import Manifest, Shard
from readers.errors import CorruptDataError
from readers.io import storage
from readers.wording import counted

if TYPE_CHECKING:
    from dataprep.history.matching import Match

Source = FileSource | RangeSource

_log = logging.getLogger("dataprep")


@dataclass
class Kept:
    """What an update keeps of a dataset.

    pages: the ledger's pages, less the inputs that go.
    removals: by a shard's path, a numpy array of the numbers of its records that go.
    used, classes: as in a `Ledger`.
    """

    manifest: Manifest
    pages: list[Page]
    removals: dict[str, Any]
    used: dict[str, str]
    classes: list[str] | None


@dataclass
class Decision:
    """action: "create", "overwrite", "append", "update" or "nothing".
    reasons: why an update converts everything.
    changes: how many inputs are "added", "changed", "retried", "removed" or "unchanged".
    unread: the entries of units that weren't opened, having the stamps that the dataset knows.
    known: for each unit that was opened, how many of its inputs an append leaves out.
    is_second_pass: whether an append gives inputs that the dataset has to another hook.
    kept: for an update. With the action "nothing" it has new stamps, which spare the next update
        the comparison.
    """

    action: str
    reasons: list[str] = field(default_factory=list)
    changes: dict[str, int] = field(default_factory=dict)
    kept: Kept | None = None
    unread: dict[str, UnitEntry] = field(default_factory=dict)
    known: dict[str, int] = field(default_factory=dict)
    is_second_pass: bool = False


@dataclass
class Request:
    """A job, and the dataset in `output` that it finds. `scope` is as in a `Ledger`."""

    output: str
    manifest: Manifest | None
    job: Job
    recipe: Recipe
    scope: str
    source: Source
    engine: Engine


def decide(request: Request) -> Decision:
    """Open as much of the source as it takes, and set which of its inputs are wanted."""
    options = request.job.options
    if request.manifest is not None and options.append:
        request.source.prepare(request.manifest.class_names or ())
        return _append(request, request.manifest)
    if request.manifest is not None and options.update:
        return _update(request, request.manifest)
    return _everything(request.source, "create" if request.manifest is None else "overwrite", [])


def _everything(source: Source, action: str, reasons: list[str]) -> Decision:
    source.prepare(())
    source.open()
    return Decision(action, reasons)


def _append(request: Request, manifest: Manifest) -> Decision:
    source, options = request.source, request.job.options
    ledgers = [Ledger.read(request.output, one) for one in manifest.conversions if "ledger" in one]
    alike = _with_the_same_recipe(request, ledgers)
    unread = {}
    if len(alike) == len(ledgers) and not options.limit and source.can_open_some(is_append=True):
        unread = {
            unit: entry
            for unit, ledger, entry in _with_the_same_stamp(source, ledgers)
            if ledger.present[unit_name(unit)] + entry.known == entry.inputs
        }
    source.open(source.units.keys() - unread if unread else None)
    match, is_second_pass = _new_inputs(source, ledgers), False
    if len(alike) < len(ledgers):
        own = _new_inputs(source, alike)
        if not match.inputs:
            match, is_second_pass = own, True
        elif others := own.inputs - match.inputs:
            _log.warning(
                "%s converted with another hook or other options, and will stay as they are. "
                "--update would convert them again.",
                counted(others, "input was", "inputs were"),
            )
    source.wanted = match.wanted
    known = {unit: len(mask) - int(mask.sum()) for unit, mask in match.wanted.items()}
    unchanged = sum(known.values()) + sum(entry.inputs or 0 for entry in unread.values())
    return Decision(
        "nothing" if unchanged and not match.inputs else "append",
        changes={"added": match.inputs, "unchanged": unchanged},
        unread=unread,
        known=known,
        is_second_pass=is_second_pass,
    )


def _with_the_same_recipe(request: Request, ledgers: list[Ledger]) -> list[Ledger]:
    """Those whose hook would make the same records of the same inputs as this job's."""
    recipe, holds = request.recipe, {}
    alike = [
        one for one in ledgers if not differences(one.recipe, recipe.stored, records_only=True)
    ]
    for used in {tuple(one.used.items()) for one in alike}:
        holds[used] = not recipe.usage_differences(dict(used), request.engine)
    return [one for one in alike if holds[tuple(one.used.items())]]


def _with_the_same_stamp(
    source: Source, ledgers: list[Ledger]
) -> Iterator[tuple[str, Ledger, UnitEntry]]:
    names = {unit_name(unit): unit for unit, one in source.units.items() if one.stamp}
    for ledger in ledgers:
        for name, entry in ledger.units.items():
            if name in names and entry.stamp == source.units[names[name]].stamp:
                yield names[name], ledger, entry


def _new_inputs(source: Source, ledgers: list[Ledger]) -> Match:
    from dataprep.history import matching

    if isinstance(source, FileSource):
        return matching.new_files(source, ledgers)
    return matching.new_rows(source, ledgers)


def _update(request: Request, manifest: Manifest) -> Decision:
    source, job = request.source, request.job
    ledgers, reasons = _reusable_ledgers(request, manifest)
    if reasons:
        return _everything(source, "overwrite", reasons)
    mentions = Counter(name for ledger in ledgers for name in ledger.units)
    same = {
        unit: entry
        for unit, ledger, entry in _with_the_same_stamp(source, ledgers)
        if mentions[unit_name(unit)] == 1 and ledger.present[unit_name(unit)] == entry.inputs
    }
    # Units that were appended one by one may have had other types and classes than all together.
    is_same_source = len(ledgers) == 1 and ledgers[0].scope == request.scope
    if is_same_source and len(same) == len(source.units) == len(mentions):
        unchanged = sum(entry.inputs or 0 for entry in same.values())
        return Decision("nothing", changes={"unchanged": unchanged}, unread=same)
    source.prepare(())

    def is_renumbered() -> bool:
        return not all(_numbers_hold(ledger.classes, source.class_names) for ledger in ledgers)

    hindrance = _hindrance(job, source)
    if hindrance or not source.can_open_some(is_append=False) or is_renumbered():
        same = {}
    same = {unit: entry for unit, entry in same.items() if entry.context == source.context(unit)}
    source.open(source.units.keys() - same if same else None)
    if is_renumbered():
        return Decision("overwrite", ["the classes are numbered differently now"])
    decision = _changes(request, manifest, ledgers, same)
    is_changed = any(count for kind, count in decision.changes.items() if kind != "unchanged")
    if is_changed or len(ledgers) > 1 or ledgers[0].classes != source.class_names:
        if hindrance:
            source.wanted = None
            return Decision("overwrite", [f"the inputs changed, and {hindrance}"])
        return decision
    decision.action = "nothing"
    stamps = {unit_name(unit): one.stamp for unit, one in source.units.items()}
    if is_same_source and stamps.items() >= {(n, e.stamp) for n, e in ledgers[0].units.items()}:
        decision.kept = None
    return decision


def _reusable_ledgers(request: Request, manifest: Manifest) -> tuple[list[Ledger], list[str]]:
    """The dataset's ledgers, or the reasons why none of its records can be kept."""
    if not all("ledger" in one for one in manifest.conversions):
        return [], ["some of it was made from a DataFrame, or by a dataprep that kept no ledger"]
    try:
        ledgers = [Ledger.read(request.output, one) for one in manifest.conversions]
    except CorruptDataError:
        return [], ["its ledger of inputs is missing or damaged"]
    recipe = request.recipe
    reasons = [text for one in ledgers for text in differences(one.recipe, recipe.stored)]
    reasons = list(dict.fromkeys(reasons)) or recipe.usage_differences(
        _all_used(ledgers), request.engine
    )
    return ledgers, reasons or _damage(request.output, manifest)


def _all_used(ledgers: list[Ledger]) -> dict[str, str]:
    used: dict[str, str] = {}
    for ledger in ledgers:
        usage.merge(used, ledger.used)
    return used


def _damage(output: str, manifest: Manifest) -> list[str]:
    """Only what shows without reading. `verify` finds the rest."""

    def is_there(shard: Shard) -> bool:
        try:
            if shard.index_path:
                storage.info(storage.join(output, shard.index_path))
            return storage.info(storage.join(output, shard.path)).size == shard.size
        except storage.NO_SUCH_FILE:
            return False

    with ThreadPoolExecutor(8) as threads:
        found = zip(manifest.shards, threads.map(is_there, manifest.shards), strict=True)
        return [f"{shard.path} is missing or damaged" for shard, ok in found if not ok][:1]


def _hindrance(job: Job, source: Source) -> str | None:
    """Why a record may depend on other inputs than its own."""
    if job.options.shuffle:
        return "a shuffle mixes all records"
    if job.options.dedup:
        return "--dedup compares all records"
    kinds = ("files", "samples") if isinstance(source, FileSource) else ("rows", "records")
    if job.hook and any(job.hook.form(kind, job.options) == "stream" for kind in kinds):
        return "prepare_stream may make a record of any of them"
    return None


def _numbers_hold(old: list[str] | None, new: list[str] | None) -> bool:
    """Whether each class that is in both has the same number."""
    numbers = {name: number for number, name in enumerate(new or ())}
    return bool(old) == bool(new) and all(
        numbers.get(n, at) == at for at, n in enumerate(old or ())
    )


def _changes(
    request: Request, manifest: Manifest, ledgers: list[Ledger], same: dict[str, UnitEntry]
) -> Decision:
    import numpy as np

    from dataprep.history import matching

    source, names = request.source, {unit_name(unit) for unit in same}
    if isinstance(source, FileSource):
        match = matching.changed_files(source, ledgers, names)
    else:
        match = matching.changed_rows(source, ledgers, names)
    source.wanted = match.wanted
    pages, starts, removed = [], Counter[str](), defaultdict(list)
    for old in (page for ledger in ledgers for page in ledger.pages):
        page, gone = old, match.gone.get(id(old))
        if page.has_files != isinstance(source, FileSource):
            gone = np.ones(page.inputs, bool)
            match.changes["removed"] += page.present
        if gone is not None or page.rejected:
            gone = np.zeros(page.inputs, bool) if gone is None else gone
            page, stays = old.without(gone, match.stamps.get(id(old)))
            for split, mask in stays.items():
                removed[split].append(np.flatnonzero(~mask) + starts[split])
        starts.update(old.records)
        pages += [page] if page.present or any(page.records.values()) else []
    removals = _by_shard(manifest, {split: np.concatenate(one) for split, one in removed.items()})
    kept = Kept(manifest, pages, removals, _all_used(ledgers), ledgers[-1].classes)
    changes = {**match.changes, "unchanged": sum(page.present for page in pages)}
    return Decision("update", changes=changes, kept=kept, unread=same)


def _by_shard(manifest: Manifest, removed: Mapping[str, Any]) -> dict[str, Any]:
    """Rising numbers of records in their splits, as numbers in their shards."""
    starts, removals = Counter[str](), {}
    for shard in manifest.shards:
        split = shard.split or ""
        if (numbers := removed.get(split)) is not None:
            first, last = numbers.searchsorted([starts[split], starts[split] + shard.records])
            if first < last:
                removals[shard.path] = numbers[first:last] - starts[split]
        starts[split] += shard.records
    return removals
