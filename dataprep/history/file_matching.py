"""Finds the files of archives and folders in a dataset's ledgers."""

from __future__ import annotations

import itertools
from array import array
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import Protocol

import numpy as np
from xxhash import xxh3_64_intdigest

from dataprep.history.ledger import KNOWN, PRESENT, REJECTED, Ledger, Page
from dataprep.history.matching import Match
from dataprep.history.stamps import contexts_of, stamps_of
from dataprep.units import unit_name
from readers.base import Unit
from readers.inventory.listing import encode_name
from readers.inventory.samples import Item

_FILES_AT_ONCE = 1 << 16
# Odd, so that multiplying by one loses nothing.
_MIX = (np.uint64(0x9E3779B97F4A7C15), np.uint64(0xC2B2AE3D27D4EB4F))
_NO_CONTEXT = np.uint64(0)


class ComparableFiles(Protocol):
    units: Mapping[str, Unit]

    def items(self) -> Iterator[tuple[str, Iterable[Item]]]:
        """Yield each listed unit with its files or samples."""

    def context(self, unit: str) -> str:
        """Return what decides the records of a unit beside its files."""

    def digests(self, chosen: Mapping[str, np.ndarray]) -> array[int]:
        """Read the files in a mask for each unit, and return their digests."""

    def smaller_digests(self, chosen: Mapping[str, np.ndarray]) -> list[list[int]]:
        """Return the digests of each chosen sample less some files. Plain files give no list."""

    def batch_lengths(self) -> list[int]:
        """Return the length of each batch of the listed files, or none if the hook takes none."""


def _hashes(prefix: str, names: Iterable[str]) -> bytes:
    return array("Q", (xxh3_64_intdigest(encode_name(prefix + name)) for name in names)).tobytes()


def _append_keys(names: list[str], root: str | None) -> dict[str, bytes]:
    """Hash the names and the paths, without the "./" that `tar cf x.tar .` puts before a name."""
    names = [name.removeprefix("./") for name in names]
    return {"names": _hashes("", names), "paths": _hashes(f"{root}/", names)}


def _mixed(
    names: np.ndarray, values: np.ndarray, contexts: np.ndarray | np.uint64 = _NO_CONTEXT
) -> np.ndarray:
    return names + values * _MIX[0] + contexts * _MIX[1]


def pair_keys(new: np.ndarray, old: np.ndarray) -> np.ndarray:
    """Return for each new key the place of an equal old one that no other key got, or -1."""
    places = np.full(len(new), -1)
    if len(old):
        new_order, old_order = new.argsort(kind="stable"), old.argsort(kind="stable")
        new, old = new[new_order], old[old_order]
        at = old.searchsorted(new) + np.arange(len(new)) - new.searchsorted(new)
        found = (at < len(old)) & (old[at % len(old)] == new)
        places[new_order[found]] = old_order[at[found]]
    return places


class _FileColumns:
    """Files as columns of 64-bit numbers."""

    def __init__(self) -> None:
        self._columns: dict[str, bytearray] = defaultdict(bytearray)

    def add(self, count: int, **columns: bytes | array[int] | np.ndarray) -> None:
        for name, values in columns.items():
            self._columns[name] += bytes(values) or bytes(8 * count)

    def __getitem__(self, name: str) -> np.ndarray:
        return np.frombuffer(self._columns[name], np.uint64)

    def is_in(self, other: _FileColumns, among: np.ndarray | slice, column: str) -> np.ndarray:
        """Return a mask of the files that one `among` the others equals, in name and `column`."""
        return np.logical_or.reduce(
            [
                np.isin(_mixed(self[key], self[column]), _mixed(other[key], other[column])[among])
                for key in ("names", "paths")
            ]
        )


def _listed(
    source: ComparableFiles, keys: Callable[[str, list[str]], dict[str, bytes]]
) -> tuple[_FileColumns, dict[str, int]]:
    """Return the source's files, and how many each unit has.

    `keys(unit, names)` gives the columns of hashed names.
    """
    files, counts = _FileColumns(), {}
    for unit, items in source.items():
        counts[unit], rest = 0, iter(items)
        while some := list(itertools.islice(rest, _FILES_AT_ONCE)):
            counts[unit] += len(some)
            files.add(
                len(some),
                stamps=stamps_of(some, source.units[unit].archive),
                contexts=contexts_of(some),
                **keys(unit, [item.name for item in some]),
            )
    return files, counts


def _by_unit(mask: np.ndarray, counts: dict[str, int]) -> dict[str, np.ndarray]:
    return dict(
        zip(counts, np.split(mask, np.cumsum(list(counts.values()), dtype=int)), strict=False)
    )


def _digests(source: ComparableFiles, chosen: np.ndarray, counts: dict[str, int]) -> np.ndarray:
    digests = np.zeros(len(chosen), np.uint64)
    if chosen.any():
        digests[chosen] = source.digests(_by_unit(chosen, counts))
    return digests


def _file_pages(ledgers: list[Ledger]) -> Iterator[tuple[Ledger, Page]]:
    return ((one, page) for one in ledgers for page in one.pages if page.has_files)


def new_files(source: ComparableFiles, ledgers: list[Ledger]) -> Match:
    """Find the files that no ledger has under the same name or path, with the same content.

    A sample that has an earlier one's files, and more, replaces that one.
    """
    old, pages = _FileColumns(), []
    for ledger, page in _file_pages(ledgers):
        pages.append(page)
        columns = page.columns()
        for run, start, end in page.spans():
            old.add(0, **_append_keys(columns.names[start:end], ledger.entry(run.unit).root))
        states = np.asarray(columns.states, np.uint64)
        old.add(0, stamps=columns.stamps, digests=columns.digests, states=states)
    new, counts = _listed(source, lambda unit, names: _append_keys(names, source.units[unit].root))
    had, present = np.isin(old["states"], KNOWN), old["states"] == PRESENT
    new.add(0, blank=np.zeros_like(new["stamps"]))
    old.add(0, blank=np.zeros_like(old["stamps"]))

    known = new.is_in(old, had, "stamps")
    doubtful = ~known & new.is_in(old, had, "blank")
    new.add(0, digests=_digests(source, doubtful, counts))
    known |= doubtful & new.is_in(old, had, "digests")

    match, other = Match(), doubtful & ~known
    if other.any() and (smaller := source.smaller_digests(_by_unit(other, counts))):
        owners, parts = np.repeat(np.flatnonzero(other), [*map(len, smaller)]), _FileColumns()
        digests = array("Q", itertools.chain(*smaller))
        parts.add(0, names=new["names"][owners], paths=new["paths"][owners], digests=digests)
        replaced = present & old.is_in(parts, slice(None), "digests")
        # The other inputs of their batches are converted again too, if the source has them.
        mates = [page.with_groups_of(own) for page, own in _by_page(pages, replaced)]
        gone = np.concatenate(mates) & present
        gone &= replaced | old.is_in(new, known, "stamps") | old.is_in(new, known, "digests")
        known &= ~(new.is_in(old, gone, "stamps") | new.is_in(old, gone, "digests"))
        match.gone = {id(page): own for page, own in _by_page(pages, gone) if own.any()}
        match.replaced = {id(page): own for page, own in _by_page(pages, replaced)}
        match.changes["changed"] = int(gone.sum())
    match.wanted = _by_unit(~known, counts)
    return match


def _by_page(pages: list[Page], values: np.ndarray) -> Iterator[tuple[Page, np.ndarray]]:
    ends = np.cumsum([page.inputs for page in pages], dtype=int)
    return zip(pages, np.split(values, ends), strict=False)


def changed_files(source: ComparableFiles, ledgers: list[Ledger], same: Collection[str]) -> Match:
    """Pair the listed files with the ledgers' entries. The units in `same` weren't listed."""
    old, pages, states, unlisted = _FileColumns(), [], bytearray(), bytearray()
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
        old.add(page.inputs, **_batch_columns(columns.batches))
        states += columns.states
    new, counts = _listed(
        source, lambda u, names: {"names": _hashes(f"{unit_name(u)}\0{source.context(u)}\0", names)}
    )
    state = np.frombuffer(states, np.uint8)
    free = (state == PRESENT) & ~np.frombuffer(unlisted, bool)
    pairs = np.full(len(new["names"]), -1)

    def pair(chosen: np.ndarray, values: np.ndarray, column: str) -> None:
        numbers, places = np.flatnonzero(chosen), np.flatnonzero(free)
        found = pair_keys(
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
    wanted = pairs < 0
    changed = int((pair_keys(new["names"][wanted], old["names"][free]) >= 0).sum())
    retried = int((pair_keys(new["names"][wanted], old["names"][state == REJECTED]) >= 0).sum())
    match.changes.update(
        added=max(int(wanted.sum()) - changed - retried, 0),
        changed=changed,
        retried=retried,
        removed=int(free.sum()) - changed,
    )
    match.unchanged = _by_unit(~wanted, counts)
    if not wanted.all() and (lengths := source.batch_lengths()):
        redone = ~wanted & ~_in_same_batches(pairs, lengths, old)
        wanted, free[pairs[redone]], match.redone = wanted | redone, True, int(redone.sum())
    match.wanted = _by_unit(wanted, counts)
    match.gone = {id(page): own for page, own in _by_page(pages, free)}
    match.stamps = {id(page): own for page, own in _by_page(pages, stamps)}
    match.remove_pages(page for one in ledgers for page in one.pages if not page.has_files)
    return match


def _batch_columns(lengths: list[int]) -> dict[str, np.ndarray]:
    """Return each file's place in its batch, and the length of that batch."""
    sizes = np.array(lengths, np.int64)
    places = np.arange(sizes.sum()) - np.repeat(sizes.cumsum() - sizes, sizes)
    return {"places": places, "lengths": np.repeat(sizes, sizes)}


def _in_same_batches(pairs: np.ndarray, lengths: list[int], old: _FileColumns) -> np.ndarray:
    """Return a mask of the files whose batch has just the files of an old batch, in its order."""
    new = _batch_columns(lengths)
    firsts = np.arange(len(pairs)) - new["places"]
    holds = (pairs >= 0) & (pairs == pairs[firsts] + new["places"])
    for name, values in new.items():
        holds &= old[name].view(np.int64)[pairs] == values
    return ~np.isin(firsts, firsts[~holds])
