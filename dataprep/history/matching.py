"""Finds a source's inputs in ledgers: by their stamps where those agree, or else by their content.

An update pairs each input with one entry of its own unit. An append only asks whether any
conversion has had it, wherever it lay then.
"""

from __future__ import annotations

import itertools
from array import array
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from xxhash import xxh3_64_intdigest

from dataprep.conversion.sources.files import FileSource
from dataprep.conversion.sources.ranges import RangeSource
from dataprep.history.ledger import PRESENT, REJECTED, Ledger, Page, Run
from dataprep.history.task import contexts_of, stamps_of
from dataprep.history.units import unit_name
from readers.base import Task
from readers.inventory.listing import encode_name

_FILES_AT_ONCE = 1 << 16
# Odd, so that multiplying by one loses nothing.
_MIX = (np.uint64(0x9E3779B97F4A7C15), np.uint64(0xC2B2AE3D27D4EB4F))
_NO_CONTEXT = np.uint64(0)


@dataclass
class Match:
    """wanted: for each unit that was read, a mask of the inputs to convert.
    gone, stamps: by `id` of the page, a mask of the inputs to remove, and its files' new stamps.
    changes: how many inputs were "added", "changed", "retried" and "removed".
    """

    wanted: dict[str, Any] = field(default_factory=dict)
    gone: dict[int, Any] = field(default_factory=dict)
    stamps: dict[int, Any] = field(default_factory=dict)
    changes: Counter[str] = field(default_factory=Counter)

    @property
    def inputs(self) -> int:
        return sum(int(np.count_nonzero(mask)) for mask in self.wanted.values())


def _hashes(prefix: str, names: Iterable[str]) -> bytes:
    return array("Q", (xxh3_64_intdigest(encode_name(prefix + name)) for name in names)).tobytes()


def _mixed(names: Any, values: Any, contexts: Any = _NO_CONTEXT) -> Any:
    return names + values * _MIX[0] + contexts * _MIX[1]


def _pair(new: Any, old: Any) -> Any:
    """For each new key, the place of an equal old one that no other has, or -1."""
    places = np.full(len(new), -1)
    if len(old):
        new_order, old_order = new.argsort(kind="stable"), old.argsort(kind="stable")
        new, old = new[new_order], old[old_order]
        at = old.searchsorted(new) + np.arange(len(new)) - new.searchsorted(new)
        found = (at < len(old)) & (old[at % len(old)] == new)
        places[new_order[found]] = old_order[at[found]]
    return places


class _Files:
    """Files as columns of 64-bit numbers. A name is hashed after each of its unit's prefixes."""

    def __init__(self) -> None:
        self._columns: dict[str, bytearray] = defaultdict(bytearray)

    def add(self, count: int, **columns: Any) -> None:
        for name, values in columns.items():
            self._columns[name] += bytes(values) or bytes(8 * count)

    def __getitem__(self, name: str) -> Any:
        return np.frombuffer(self._columns[name], np.uint64)


def _listed(source: FileSource, prefixes: Any) -> tuple[_Files, dict[str, int]]:
    """The source's files, and how many each unit has. `prefixes(unit)` names their hashes."""
    files, counts = _Files(), {}
    for unit, items in source.items():
        counts[unit], rest = 0, iter(items)
        while some := list(itertools.islice(rest, _FILES_AT_ONCE)):
            counts[unit] += len(some)
            names = [item.name for item in some]
            files.add(
                len(some),
                stamps=stamps_of(some, source.units[unit].archive),
                contexts=contexts_of(some),
                **{key: _hashes(prefix, names) for key, prefix in prefixes(unit).items()},
            )
    return files, counts


def _by_unit(mask: Any, counts: dict[str, int]) -> dict[str, Any]:
    return dict(
        zip(counts, np.split(mask, np.cumsum(list(counts.values()), dtype=int)), strict=False)
    )


def _digests(source: FileSource, chosen: Any, counts: dict[str, int]) -> Any:
    digests = np.zeros(len(chosen), np.uint64)
    if chosen.any():
        digests[chosen] = source.digests(_by_unit(chosen, counts))
    return digests


def _file_pages(ledgers: list[Ledger]) -> Iterator[tuple[Ledger, Page]]:
    return ((one, page) for one in ledgers for page in one.pages if page.has_files)


def new_files(source: FileSource, ledgers: list[Ledger]) -> Match:
    """The files that no ledger has under the same name or path, with the same content."""
    old = _Files()
    for ledger, page in _file_pages(ledgers):
        columns = page.columns()
        for run, start, end in page.spans():
            names, root = columns.names[start:end], ledger.entry(run.unit).root
            old.add(end - start, names=_hashes("", names), paths=_hashes(f"{root}/", names))
        present = np.asarray(columns.states) == PRESENT
        old.add(0, stamps=columns.stamps, digests=columns.digests, present=present.astype("u8"))
    new, counts = _listed(
        source, lambda unit: {"names": "", "paths": f"{source.units[unit].root}/"}
    )
    present = old["present"].astype(bool)

    def is_known(new_values: Any, old_values: Any) -> Any:
        return np.logical_or.reduce(
            [
                np.isin(_mixed(new[key], new_values), _mixed(old[key], old_values)[present])
                for key in ("names", "paths")
            ]
        )

    known = is_known(new["stamps"], old["stamps"])
    doubtful = ~known & is_known(np.zeros_like(new["stamps"]), np.zeros_like(old["stamps"]))
    known |= doubtful & is_known(_digests(source, doubtful, counts), old["digests"])
    return Match(_by_unit(~known, counts), changes=Counter(added=int((~known).sum())))


def changed_files(source: FileSource, ledgers: list[Ledger], same: Collection[str]) -> Match:
    """Pair the listed files with the ledgers' entries. The units in `same` weren't listed."""
    old, pages, states, unlisted = _Files(), [], bytearray(), bytearray()
    for ledger, page in _file_pages(ledgers):
        if all(run.unit in same for run in page.runs):
            continue
        pages.append(page)
        columns = page.columns()
        for run, start, end in page.spans():
            prefix = f"{run.unit}\0{ledger.entry(run.unit).context}\0"
            old.add(end - start, names=_hashes(prefix, columns.names[start:end]))
            unlisted += bytes([run.unit in same]) * run.inputs
        old.add(page.inputs, stamps=columns.stamps, digests=columns.digests)
        old.add(page.inputs, contexts=columns.contexts)
        states += columns.states
    new, counts = _listed(source, lambda u: {"names": f"{unit_name(u)}\0{source.context(u)}\0"})
    state = np.frombuffer(states, np.uint8)
    free = (state == PRESENT) & ~np.frombuffer(unlisted, bool)
    pairs = np.full(len(new["names"]), -1)

    def pair(chosen: Any, values: Any, column: str) -> None:
        numbers, places = np.flatnonzero(chosen), np.flatnonzero(free)
        found = _pair(
            _mixed(new["names"], values, new["contexts"])[numbers],
            _mixed(old["names"], old[column], old["contexts"])[places],
        )
        pairs[numbers[found >= 0]] = places[found[found >= 0]]
        free[pairs[pairs >= 0]] = False

    pair(pairs < 0, new["stamps"], "stamps")
    doubtful = (pairs < 0) & np.isin(new["names"], old["names"][free])
    pair(doubtful, _digests(source, doubtful, counts), "digests")

    match, stamps = Match(), old["stamps"].copy()
    stamps[pairs[pairs >= 0]] = new["stamps"][pairs >= 0]
    ends = np.cumsum([page.inputs for page in pages], dtype=int)
    for page, gone, own in zip(pages, np.split(free, ends), np.split(stamps, ends), strict=False):
        gone[:] = page.with_groups_of(gone)
        match.gone[id(page)], match.stamps[id(page)] = gone, own
    free &= state == PRESENT
    wanted = np.append(free, True)[pairs]
    changed = int((_pair(new["names"][wanted], old["names"][free]) >= 0).sum())
    retried = int((_pair(new["names"][wanted], old["names"][state == REJECTED]) >= 0).sum())
    match.wanted = _by_unit(wanted, counts)
    match.changes.update(
        added=max(int(wanted.sum()) - changed - retried, 0),
        changed=changed,
        retried=retried,
        removed=int(free.sum()) - changed,
    )
    return match


class _Rows(NamedTuple):
    """A run of a ledger, whose inputs are `start` up to `end` in its page."""

    page: Page
    run: Run
    start: int
    end: int

    @property
    def first(self) -> int:
        return self.run.start or 0

    def task(self, shard: str) -> Task:
        return Task(shard, self.first, self.first + self.run.inputs)

    def states(self) -> Any:
        if (states := self.page.states) is None:
            return np.full(self.run.inputs, PRESENT, np.uint8)
        return np.frombuffer(states, np.uint8)[self.start : self.end]


def _versions(ledgers: list[Ledger]) -> dict[str, list[tuple[Ledger, list[_Rows]]]]:
    """For each unit's name, its runs in each ledger that has some."""
    found = defaultdict(list)
    for ledger in ledgers:
        runs = defaultdict(list)
        for page in ledger.pages:
            for run, start, end in page.spans():
                if run.start is not None:
                    runs[run.unit].append(_Rows(page, run, start, end))
        for unit, rows in runs.items():
            found[unit].append((ledger, rows))
    return found


def _fits(rows: _Rows, span: tuple[int, int]) -> bool:
    first, count = span
    return first <= rows.first and rows.first + rows.run.inputs <= first + count


def _is_stamped(source: RangeSource, shard: str, ledger: Ledger) -> bool:
    stamp = ledger.entry(unit_name(shard)).stamp
    return bool(stamp) and stamp == source.units[shard].stamp


def _window(mask: Any, rows: _Rows, first: int) -> Any:
    """The part of a shard's mask that a run covers. `first` is the number of its first row."""
    return mask[max(rows.first - first, 0) : max(rows.first - first + rows.run.inputs, 0)]


def _all_wanted(spans: dict[str, tuple[int, int]], changeable: Collection[str]) -> Match:
    """Only the masks of the `changeable` shards take memory."""
    masks = {shard: np.broadcast_to(True, count) for shard, (_, count) in spans.items()}
    return Match(masks | {shard: masks[shard].copy() for shard in changeable})


def new_rows(source: RangeSource, ledgers: list[Ledger]) -> Match:
    """The rows of each shard, less those of any earlier unit that it repeats or begins with.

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


def changed_rows(source: RangeSource, ledgers: list[Ledger], same: Collection[str]) -> Match:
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

    def window(rows: _Rows) -> Any:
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
        if rows.page.grouped and (gone := match.gone.get(id(rows.page))) is not None:
            more = (rows.page.with_groups_of(gone) & ~gone)[rows.start : rows.end]
            more &= rows.states() == PRESENT
            window(rows)[more] = gone[rows.start : rows.end][more] = True
            match.changes["changed"] += int(more.sum())
    return match


def _count_row_changes(match: Match, held: list[_Rows], lost: list[_Rows], window: Any) -> None:
    changes = match.changes
    for rows in lost:
        present, wanted = rows.states() == PRESENT, window(rows)
        changed = int((present[: len(wanted)] & wanted).sum())
        changes.update(changed=changed, removed=int(present.sum()) - changed)
    for rows in held:
        if rows.page.rejected:
            changes["retried"] += int(((rows.states() == REJECTED) & window(rows)).sum())
    changes["added"] = max(match.inputs - changes["changed"] - changes["retried"], 0)
