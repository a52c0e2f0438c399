"""Tells an append which table files, partitions and shards a dataset has had, and which grew.

A table's file is known by its bytes, and any unit by its name and stamp. Where no bytes were
hashed, as for a plugin's shard or in a ledger of an earlier release, the digests of all the unit's
rows stand in for them. Rows are never matched one by one.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from dataprep.history.contents import HashedFile
from dataprep.history.ledger import KNOWN, PRESENT, Ledger, UnitEntry
from dataprep.history.matching import Match
from dataprep.history.row_matching import ComparableRows, StoredRows, all_wanted, runs_by_unit
from dataprep.units import unit_name
from readers.base import Task
from readers.errors import ChangedError


@dataclass(eq=False)
class _EarlierUnit:
    """A unit as one conversion read it, with the runs whose rows the dataset has had."""

    name: str
    ledger: Ledger
    entry: UnitEntry
    runs: list[StoredRows]

    @property
    def digest(self) -> str | None:
        return self.entry.content.digest if self.entry.content else None


def new_rows(
    source: ComparableRows, ledgers: list[Ledger], hashed: Mapping[str, HashedFile]
) -> Match:
    """Want the rows of the new units and of those that grew, and those rejected before."""
    spans = source.spans()
    by_name, by_digest = defaultdict(list), defaultdict(list)
    for name, found in runs_by_unit(ledgers).items():
        for ledger, runs in found:
            if runs := [rows for rows in runs if np.isin(rows.states(), KNOWN).any()]:
                by_name[name].append(unit := _EarlierUnit(name, ledger, ledger.entry(name), runs))
                by_digest[unit.digest].append(unit)

    same: dict[str, list[_EarlierUnit]] = {}
    outgrown: set[_EarlierUnit] = set()
    heirs: dict[str | None, list[str]] = defaultdict(list)
    beginnings = _find_by_rows(source, by_name, by_digest[None], hashed)
    for shard, (first, count) in spans.items():
        named, stamp = by_name[unit_name(shard)], source.units[shard].stamp
        file, begun = hashed.get(shard), beginnings[shard]
        equal = [unit for unit in named if stamp and unit.entry.stamp == stamp]
        equal += by_digest[file.content.digest] if file else []
        if equal or any(count in (unit.entry.inputs, _end(unit) - first) for unit in begun):
            same[shard] = equal + begun
            continue
        if file:
            by_bytes = [unit for digest in file.beginnings for unit in by_digest[digest]]
            begun += _one_of_each(by_bytes, unit_name(shard))
            if named and not begun:
                _check_is_new(source, shard, named[-1], (first, count))
            for digest in {unit.digest for unit in by_bytes if _has_records(unit)}:
                heirs[digest].append(shard)
                if len(heirs[digest]) > len(by_digest[digest]):
                    raise _forked(sorted(heirs[digest], key=lambda one: hashed[one].content.size))
        outgrown.update(begun)

    match = all_wanted(spans, same)
    for rows in (rows for unit in outgrown for rows in unit.runs):
        if count := int((rows.states() == PRESENT).sum()):
            rows.mask_in(match.gone)[:] = rows.mask_in(match.replaced)[:] = True
            match.changes["changed"] += count
    for shard, units in same.items():
        for unit, rows in ((one, rows) for one in units for rows in one.runs):
            window = rows.window(match.wanted[shard], spans[shard][0])
            window &= unit not in outgrown and ~np.isin(rows.states()[: len(window)], KNOWN)
    return match


def _has_records(unit: _EarlierUnit) -> bool:
    return any(PRESENT in rows.states() for rows in unit.runs)


def _forked(rising: list[str]) -> ChangedError:
    """Return the refusal of files, in order of size, that grew from the same earlier file."""
    return ChangedError(
        f"{rising[0]} and {rising[-1]} both begin with a file that the dataset has, so its rows "
        "would be repeated. If a log is being rotated, append again when that is done. Otherwise "
        f"append {rising[0]} alone first."
    )


def _end(unit: _EarlierUnit) -> int:
    return max(rows.first + rows.run.inputs for rows in unit.runs)


def _one_of_each(units: list[_EarlierUnit], name: str) -> list[_EarlierUnit]:
    """Choose one of the equal files that a conversion read, and if it can the one called `name`."""
    ranked = sorted(units, key=lambda unit: unit.name == name)
    return list({(id(unit.ledger), unit.digest): unit for unit in ranked}.values())


def _find_by_rows(
    source: ComparableRows,
    by_name: Mapping[str, list[_EarlierUnit]],
    unhashed: list[_EarlierUnit],
    hashed: Mapping[str, HashedFile],
) -> dict[str, list[_EarlierUnit]]:
    """Return, for each shard, the earlier units without hashed bytes whose rows all begin it."""
    spans = source.spans()
    names = {shard: {unit_name(shard)} for shard in spans}
    # A file may have been renamed, so its first run is looked up among those of its length.
    by_length: dict[int | None, dict[Task, dict[str | None, set[str]]]] = defaultdict(dict)
    for unit in unhashed if source.is_in_files else ():
        by_run = by_length[unit.entry.inputs].setdefault(unit.runs[0].task(""), defaultdict(set))
        by_run[unit.runs[0].run.digest].add(unit.name)
    firsts = {
        Task(shard, task.start, task.end): by_run
        for shard, (_, count) in spans.items()
        for task, by_run in by_length[count].items()
    }
    digests = source.digests(firsts)
    for task, by_run in firsts.items():
        names[task.shard_name].update(by_run.get(digests[task], ()))

    found = {
        shard: [
            unit
            for name in sorted(names[shard])
            for unit in by_name.get(name, ())
            if not (unit.digest and shard in hashed) and all(rows.fits(span) for rows in unit.runs)
        ]
        for shard, span in spans.items()
    }
    for most in (1, None):  # Most differ in their first run already.
        tasks = (r.task(shard) for shard in spans for u in found[shard] for r in u.runs[:most])
        digests = source.digests(tasks)
        for shard, units in found.items():
            units[:] = [
                u
                for u in units
                if all(digests[r.task(shard)] == r.run.digest for r in u.runs[:most])
            ]
    # A conversion that left known rows out counts only together with one that had them.
    return {s: units if not all(u.entry.known for u in units) else [] for s, units in found.items()}


def _check_is_new(
    source: ComparableRows, shard: str, last: _EarlierUnit, span: tuple[int, int]
) -> None:
    """Refuse a file that may have grown, but whose rows can't be compared with its `last` ones."""
    now = source.context(shard)  # Ledger 1 has only its first word, the digest of the types.
    is_comparable = last.digest or last.entry.context in (now, now.partition(" ")[0])
    if not is_comparable and all(rows.fits(span) for rows in last.runs):
        raise ChangedError(
            f"{shard} was converted before, without a record of its bytes, and its columns have "
            "other types now. So nothing tells whether it grew or is new. If it is new, rename "
            "it. If it grew, convert all the dataset's sources with --update."
        )
