"""Finds the rows of tables, datasets and plugins in a dataset's ledgers."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import NamedTuple, Protocol

import numpy as np

from dataprep.history.ledger import PRESENT, REJECTED, InputRun, Ledger, Page
from dataprep.history.matching import Match
from dataprep.history.units import unit_name
from readers.base import Task, Unit


class ComparableRows(Protocol):
    units: Mapping[str, Unit]

    def spans(self) -> dict[str, tuple[int, int]]:
        """Return the first row's number and the row count of each listed unit."""

    def context(self, unit: str) -> str:
        """Return what decides the records of a unit beside its rows."""

    def digests(self, ranges: Iterable[Task]) -> Mapping[Task, str]:
        """Read these ranges, and return their digests, perhaps among others."""


class _StoredRows(NamedTuple):
    """A run of a ledger, whose inputs are `start` up to `end` in its page."""

    page: Page
    run: InputRun
    start: int
    end: int

    @property
    def first(self) -> int:
        return self.run.start or 0

    def task(self, shard: str) -> Task:
        return Task(shard, self.first, self.first + self.run.inputs)

    def states(self) -> np.ndarray:
        if (states := self.page.states) is None:
            return np.full(self.run.inputs, PRESENT, np.uint8)
        return np.frombuffer(states, np.uint8)[self.start : self.end]


def _versions(ledgers: list[Ledger]) -> dict[str, list[tuple[Ledger, list[_StoredRows]]]]:
    """Return, for each unit's name, its runs in each ledger that has some."""
    found = defaultdict(list)
    for ledger in ledgers:
        runs = defaultdict(list)
        for page in ledger.pages:
            for run, start, end in page.spans():
                if run.start is not None:
                    runs[run.unit].append(_StoredRows(page, run, start, end))
        for unit, rows in runs.items():
            found[unit].append((ledger, rows))
    return found


def _fits(rows: _StoredRows, span: tuple[int, int]) -> bool:
    first, count = span
    return first <= rows.first and rows.first + rows.run.inputs <= first + count


def _is_stamped(source: ComparableRows, shard: str, ledger: Ledger) -> bool:
    stamp = ledger.entry(unit_name(shard)).stamp
    return bool(stamp) and stamp == source.units[shard].stamp


def _window(mask: np.ndarray, rows: _StoredRows, first: int) -> np.ndarray:
    """Return the part of a shard's mask that a run covers. The mask starts at row `first`."""
    return mask[max(rows.first - first, 0) : max(rows.first - first + rows.run.inputs, 0)]


def _all_wanted(spans: dict[str, tuple[int, int]], changeable: Collection[str]) -> Match:
    """Want every row. Only the masks of the `changeable` shards take memory."""
    masks = {shard: np.broadcast_to(True, count) for shard, (_, count) in spans.items()}
    return Match(masks | {shard: masks[shard].copy() for shard in changeable})


def new_rows(source: ComparableRows, ledgers: list[Ledger]) -> Match:
    """Find the rows of each shard that follow any earlier unit which it repeats or begins with.

    A unit counts only if all of it is there again, since single rows may well be equal by chance.
    """
    versions, spans = _versions(ledgers), source.spans()
    by_size = defaultdict(set)
    for ledger in ledgers:
        for unit, entry in ledger.units.items():
            by_size[entry.inputs].add(unit)
    same, doubtful = [], []
    for shard, span in spans.items():
        for unit in sorted({unit_name(shard), *by_size[span[1]]}):
            for ledger, runs in versions.get(unit, ()):
                runs = [rows for rows in runs if (rows.states() == PRESENT).any()]
                if unit == unit_name(shard) and _is_stamped(source, shard, ledger):
                    same.append((shard, runs))
                elif all(_fits(rows, span) for rows in runs):
                    doubtful.append((shard, runs))
    for most in (1, None):  # Most differ in their first run already.
        digests = source.digests(r.task(shard) for shard, runs in doubtful for r in runs[:most])
        doubtful = [
            (shard, runs)
            for shard, runs in doubtful
            if all(digests[rows.task(shard)] == rows.run.digest for rows in runs[:most])
        ]
    match = _all_wanted(spans, {shard for shard, _ in [*same, *doubtful]})
    for shard, runs in [*same, *doubtful]:
        for rows in runs:
            window = _window(match.wanted[shard], rows, spans[shard][0])
            window &= rows.states()[: len(window)] != PRESENT
    match.changes["added"] = match.inputs
    return match


def changed_rows(source: ComparableRows, ledgers: list[Ledger], same: Collection[str]) -> Match:
    """Keep each run whose rows are still there. The units in `same` weren't planned."""
    versions, spans = _versions(ledgers), source.spans()
    shards = {unit_name(shard): shard for shard in spans}
    held, doubtful, lost = [], [], []
    for unit in versions.keys() - same:
        shard = shards.get(unit)
        for ledger, runs in versions[unit]:
            for rows in runs:
                if (
                    shard is None
                    or not _fits(rows, spans[shard])
                    or ledger.entry(unit).context != source.context(shard)
                ):
                    lost.append(rows)
                elif _is_stamped(source, shard, ledger):
                    held.append(rows)
                else:
                    doubtful.append(rows)
    digests = source.digests(rows.task(shards[rows.run.unit]) for rows in doubtful)
    for rows in doubtful:
        is_same = digests[rows.task(shards[rows.run.unit])] == rows.run.digest
        (held if is_same else lost).append(rows)

    match = _all_wanted(spans, {shards[rows.run.unit] for rows in held})

    def window(rows: _StoredRows) -> np.ndarray:
        shard = shards.get(rows.run.unit)
        return _window(match.wanted[shard], rows, spans[shard][0]) if shard else np.ones(0, bool)

    for rows in held:
        present = rows.states() == PRESENT
        if (present & ~window(rows)).any():  # Two appends gave it.
            lost.append(rows)
        else:
            window(rows)[present] = False
    for rows in lost:
        present = rows.states() == PRESENT
        gone = match.gone.setdefault(id(rows.page), np.zeros(rows.page.inputs, bool))
        gone[rows.start : rows.end] = present
    _count_row_changes(match, held, lost, window)
    for rows in held:  # A batch's records go together, so its other rows are wanted again too.
        if rows.page.grouped and id(rows.page) in match.gone:
            gone = match.gone[id(rows.page)]
            more = (rows.page.with_groups_of(gone) & ~gone)[rows.start : rows.end]
            more &= rows.states() == PRESENT
            window(rows)[more] = gone[rows.start : rows.end][more] = True
            match.changes["changed"] += int(more.sum())
    match.remove_pages(page for one in ledgers for page in one.pages if page.has_files)
    return match


def _count_row_changes(
    match: Match,
    held: list[_StoredRows],
    lost: list[_StoredRows],
    window: Callable[[_StoredRows], np.ndarray],
) -> None:
    changes = match.changes
    for rows in lost:
        present, wanted = rows.states() == PRESENT, window(rows)
        changed = int((present[: len(wanted)] & wanted).sum())
        changes.update(changed=changed, removed=int(present.sum()) - changed)
    for rows in held:
        if rows.page.rejected:
            changes["retried"] += int(((rows.states() == REJECTED) & window(rows)).sum())
    changes["added"] = max(match.inputs - changes["changed"] - changes["retried"], 0)
