"""`--update`: converts the inputs that changed, and removes the records of those that are gone."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import TYPE_CHECKING

from dataprep.conversion.decisions.decision import (
    Before,
    Decision,
    Kept,
    UpToDate,
    find_same_stamps,
)
from dataprep.conversion.publishing.retention import size_of
from dataprep.conversion.request import Request
from dataprep.conversion.sources.base import ListedSource, Source, Workspace
from dataprep.conversion.stages import stages_for
from dataprep.history.ledger import Ledger
from dataprep.history.recipe import differences
from dataprep.hooks import usage
from dataprep.runtime.engines import Engine
from dataprep.units import unit_name
from readers.datasets.manifest import Manifest, Shard
from readers.errors import CorruptDataError
from readers.io import storage

if TYPE_CHECKING:
    import numpy as np

    from dataprep.history.matching import Match


def decide_update(
    request: Request, source: Source, manifest: Manifest, workspace: Workspace
) -> Decision | UpToDate:
    ledgers, reasons = _read_reusable_ledgers(request, source, manifest, workspace.engine)
    # Models were trained on these numbers, so even a class that is gone keeps its own.
    known = max((one.classes or [] for one in ledgers), key=len, default=manifest.class_names or [])

    def redo_all(listed: ListedSource, reasons: list[str], match: Match | None = None) -> Decision:
        before = _measure(request, manifest, ledgers, listed, match)
        return Decision(listed, "overwrite", reasons=reasons, before=before)

    if reasons:
        return redo_all(source.list_inputs(workspace, known), reasons)
    mentions = Counter(name for ledger in ledgers for name in ledger.units)
    same = {
        unit: entry
        for unit, entry, present in find_same_stamps(source, ledgers)
        if mentions[unit_name(unit)] == 1 and present == entry.inputs
    }
    # Units that were appended one by one may have had other types and classes than all together.
    is_same_source = len(ledgers) == 1 and ledgers[0].scope == source.scope
    if is_same_source and len(same) == len(source.units) == len(mentions):
        unchanged = sum(entry.inputs or 0 for entry in same.values())
        return UpToDate(None, changes={"unchanged": unchanged}, unread=same)
    hindrance = _find_hindrance(request, source)

    def choose_unread(context: Callable[[str], str], classes: list[str] | None) -> set[str]:
        if hindrance or not _numbers_hold(ledgers, classes):
            return set()
        return {unit for unit, entry in same.items() if entry.context == context(unit)}

    listed = source.list_inputs(workspace, known, choose_unread)
    if not _numbers_hold(ledgers, listed.class_names):
        return redo_all(listed, ["the source has other classes now"])
    if listed.splits and manifest.shards and not manifest.splits:
        return redo_all(listed, ["the source comes in splits now"])
    match = listed.find_changed(ledgers)
    kept, unread = _keep(manifest, ledgers, match), {unit: same[unit] for unit in listed.unread}
    changes = {**match.changes, "unchanged": sum(page.present for page in kept.pages)}
    changes["changed"] = match.changes["changed"] + match.redone
    is_changed = (
        any(match.changes.values())
        or match.redone
        or len(ledgers) > 1
        or kept.classes != listed.class_names
    )
    if is_changed and hindrance:
        return redo_all(listed, [f"the inputs changed, and {hindrance}"], match)
    stamps = {(unit_name(name), unit.stamp) for name, unit in source.units.items()}
    has_stamps = stamps >= {(name, entry.stamp) for name, entry in ledgers[0].units.items()}
    if is_same_source and has_stamps and not is_changed:
        return UpToDate(listed, changes=changes, unread=unread)
    action = "update" if is_changed else "nothing"
    before = _measure(request, manifest, ledgers, listed, match)
    return Decision(
        listed, action, match.wanted, kept=kept, before=before, changes=changes, unread=unread
    )


def _measure(
    request: Request,
    manifest: Manifest,
    ledgers: list[Ledger],
    listed: ListedSource,
    match: Match | None,
) -> Before:
    entries, pages = manifest.conversions, [page for one in ledgers for page in one.pages]
    records = manifest.records + sum(entry.get("duplicates", 0) for entry in entries)
    if not ledgers:
        return Before(records, sum(entry["converted"] + entry["dropped"] for entry in entries))
    before = Before(records, sum(page.present for page in pages))
    if match is not None:
        rejected = sum(page.rejected for page in pages)
        is_retry = (
            len(ledgers) == 1 and match.changes.total() == match.changes["retried"] == rejected
        )
        vanished = bool(match.changes["removed"])
        return Before(records, before.inputs, lambda: match, vanished, rejected * is_retry)
    if all(request.recipe.has_hook_of(ledger.recipe) for ledger in ledgers):
        return replace(before, compare=lambda: listed.find_changed(ledgers))
    return before


def _read_reusable_ledgers(
    request: Request, source: Source, manifest: Manifest, engine: Engine
) -> tuple[list[Ledger], list[str]]:
    """Return the dataset's ledgers, and any reasons why none of its records can be kept."""
    if not source.is_repeatable:
        return [], [f"nothing tells what changed in {source.describe()}"]
    if not all("ledger" in one for one in manifest.conversions):
        return [], ["some of it was made from a DataFrame, or by a dataprep that kept no ledger"]
    try:
        ledgers = [Ledger.read(request.output, one) for one in manifest.conversions]
    except CorruptDataError:
        return [], ["its ledger of inputs is missing or damaged"]
    recipe = request.recipe
    reasons = [text for one in ledgers for text in differences(one.recipe, recipe.stored)]
    reasons = list(dict.fromkeys(reasons)) or recipe.usage_differences(_all_used(ledgers), engine)
    return ledgers, reasons or _find_damage(request.output, manifest)


def _all_used(ledgers: list[Ledger]) -> dict[str, str]:
    used: dict[str, str] = {}
    for ledger in ledgers:
        usage.merge(used, ledger.used)
    return used


def _find_damage(output: str, manifest: Manifest) -> list[str]:
    """Name the first shard that is missing or has another size. `verify` finds other damage."""

    def is_there(shard: Shard) -> bool:
        if shard.index_path and size_of(storage.join(output, shard.index_path)) is None:
            return False
        return size_of(storage.join(output, shard.path)) == shard.size

    with ThreadPoolExecutor(8) as threads:
        found = zip(manifest.shards, threads.map(is_there, manifest.shards), strict=True)
        return [f"{shard.path} is missing or damaged" for shard, ok in found if not ok][:1]


def _find_hindrance(request: Request, source: Source) -> str | None:
    """Return why a record may depend on other inputs than its own, if it may."""
    hook, options = request.hook, request.options
    reasons = [stage.hindrance for stage in stages_for(options)]
    if hook and any(hook.form(kind, options) == "stream" for kind in source.input_kinds):
        reasons.append("prepare_stream may make a record of any of them")
    return next(filter(None, reasons), None)


def _numbers_hold(ledgers: list[Ledger], classes: list[str] | None) -> bool:
    """Return True if each of the ledgers' classes that is still there has the same number."""
    numbers = {name: number for number, name in enumerate(classes or ())}
    return all(
        bool(ledger.classes) == bool(classes)
        and all(numbers.get(name, at) == at for at, name in enumerate(ledger.classes or ()))
        for ledger in ledgers
    )


def _keep(manifest: Manifest, ledgers: list[Ledger], match: Match) -> Kept:
    """Take the inputs that are gone out of the pages, and find their records in the shards."""
    import numpy as np

    amended, stays = [match.amend(ledger) for ledger in ledgers], defaultdict(list)
    for split, mask in (pair for one in amended for pair in one.stays.items()):
        stays[split].append(mask)
    removed = {split: np.flatnonzero(~np.concatenate(masks)) for split, masks in stays.items()}
    pages = [page for one in amended for page in one.ledger.pages]
    pages = [page for page in pages if page.present or any(page.records.values())]
    removals = _by_shard(manifest, removed)
    return Kept(manifest, pages, removals, _all_used(ledgers), ledgers[-1].classes)


def _by_shard(manifest: Manifest, removed: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Turn the rising numbers of records in their splits into numbers in their shards."""
    starts, removals = Counter[str](), {}
    for shard in manifest.shards:
        split = shard.split or ""
        if (numbers := removed.get(split)) is not None:
            first, last = numbers.searchsorted([starts[split], starts[split] + shard.records])
            if first < last:
                removals[shard.path] = numbers[first:last] - starts[split]
        starts[split] += shard.records
    return removals
