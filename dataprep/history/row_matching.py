"""Finds the rows of tables, datasets and plugins in a dataset's ledgers."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import NamedTuple, Protocol

import numpy as np

from dataprep.history.ledger import PRESENT, REJECTED, REMOVED, InputRun, Ledger, Page
from dataprep.history.matching import Match
from dataprep.units import unit_name
from readers.base import Task, Unit


class ComparableRows(Protocol):
    units: Mapping[str, Unit]
    is_in_files: bool
    is_batched: bool

    def spans(self) -> dict[str, tuple[int, int]]:
        """Return the first row's number and the row count of each listed unit."""

    def context(self, unit: str) -> str:
        """Return what decides the records of a unit beside its rows."""

    def digests(self, ranges: Iterable[Task]) -> Mapping[Task, str]:
        """Read these ranges, and return their digests, perhaps among others."""


class StoredRows(NamedTuple):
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

    def fits(self, span: tuple[int, int]) -> bool:
        first, count = span
        return first <= self.first and self.first + self.run.inputs <= first + count

    def window(self, mask: np.ndarray, first: int) -> np.ndarray:
        """Return the run's part of a shard's mask, which starts at row `first`."""
        return mask[max(self.first - first, 0) : max(self.first - first + self.run.inputs, 0)]

    def mask_in(self, masks: dict[int, np.ndarray]) -> np.ndarray:
        """Return the run's part of its page's mask in `masks`, which is added if it is missing."""
        mask = masks.setdefault(id(self.page), np.zeros(self.page.inputs, bool))
        return mask[self.start : self.end]


def runs_by_unit(ledgers: list[Ledger]) -> dict[str, list[tuple[Ledger, list[StoredRows]]]]:
    """Return, for each unit's name, its runs in each ledger that has some."""
    found = defaultdict(list)
    for ledger in ledgers:
        runs = defaultdict(list)
        for page in ledger.pages:
            for run, start, end in page.spans():
                if run.start is not None:
                    runs[run.unit].append(StoredRows(page, run, start, end))
        for unit, rows in runs.items():
            found[unit].append((ledger, rows))
    return found


def _is_stamped(source: ComparableRows, shard: str, ledger: Ledger) -> bool:
    stamp = ledger.entry(unit_name(shard)).stamp
    return bool(stamp) and stamp == source.units[shard].stamp


def all_wanted(spans: dict[str, tuple[int, int]], changeable: Collection[str]) -> Match:
    """Want every row. Only the masks of the `changeable` shards take memory."""
    masks = {shard: np.broadcast_to(True, count) for shard, (_, count) in spans.items()}
    return Match(masks | {shard: masks[shard].copy() for shard in changeable})


def changed_rows(source: ComparableRows, ledgers: list[Ledger], same: Collection[str]) -> Match:
    """Keep each run whose rows are still there. The units in `same` weren't planned."""
    versions, spans = runs_by_unit(ledgers), source.spans()
    shards = {unit_name(shard): shard for shard in spans}
    held, doubtful, lost = [], [], []
    for unit in versions.keys() - same:
        shard = shards.get(unit)
        for ledger, runs in versions[unit]:
            for rows in runs:
                if (
                    shard is None
                    or not rows.fits(spans[shard])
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

    holding = {rows.run.unit for rows in held}
    match = all_wanted(spans, [shards[unit] for unit in holding])

    def window(rows: StoredRows) -> np.ndarray:
        shard = shards.get(rows.run.unit)
        return rows.window(match.wanted[shard], spans[shard][0]) if shard else np.ones(0, bool)

    for rows in held:
        present = rows.states() == PRESENT
        if (present & ~window(rows)).any():  # Two appends gave it.
            lost.append(rows)
        else:
            window(rows)[present] = False
    for rows in lost:
        rows.mask_in(match.gone)[:] = rows.states() == PRESENT
    _count_row_changes(match, held, lost, window)
    match.unchanged = {shards[unit]: ~match.wanted[shards[unit]] for unit in holding}
    if source.is_batched:
        # A batch never spans units, but any row that comes or goes may move the unit's batches.
        moved = {rows.run.unit for rows in lost if (rows.states() == PRESENT).any()}
        counts = Counter[str]()
        for rows in held:
            counts[rows.run.unit] += int((rows.states() != REMOVED).sum())
        moved |= {unit for unit in holding if counts[unit] != spans[shards[unit]][1]}
        for rows in [r for r in held if r.run.unit in moved or REJECTED in r.states()]:
            present = rows.states() == PRESENT
            window(rows)[present] = rows.mask_in(match.gone)[present] = True
            match.redone += int(present.sum())
    match.remove_pages(page for one in ledgers for page in one.pages if page.has_files)
    return match


def _count_row_changes(
    match: Match,
    held: list[StoredRows],
    lost: list[StoredRows],
    window: Callable[[StoredRows], np.ndarray],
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
