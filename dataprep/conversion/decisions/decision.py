"""The outcomes of comparing a source with a dataset."""

from __future__ import annotations

import logging
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import KW_ONLY, dataclass, field
from typing import TYPE_CHECKING

from dataprep.conversion.sources.base import ListedSource, Masks, Source
from dataprep.history.ledger import Ledger, Page, UnitEntry
from dataprep.units import unit_name
from readers.datasets.manifest import Manifest

if TYPE_CHECKING:
    import numpy as np

    from dataprep.history.matching import Amended, Match

_log = logging.getLogger("dataprep")


@dataclass(frozen=True)
class Kept:
    """What an update keeps of a dataset.

    Attributes:
        pages: The ledgers' pages, less the inputs that go.
        removals: By a shard's path, the rising numbers of its records that go.
        used, classes: As in a `Ledger`.
    """

    manifest: Manifest
    pages: list[Page]
    removals: dict[str, np.ndarray]
    used: dict[str, str]
    classes: list[str] | None


@dataclass(frozen=True)
class Before:
    """The dataset before an update, against which the update's losses are measured.

    Attributes:
        records: Its records, with those that `--dedup` removed.
        inputs: Its inputs, without the rejected ones.
        compare: Pairs the source with it. It is None if the hook is another one, or is unknown.
        has_vanished: True if some of its inputs are known to be gone.
        retries: The number of its rejected inputs, if trying those again is all that is to do.
    """

    records: int
    inputs: int
    compare: Callable[[], Match] | None = None
    has_vanished: bool = False
    retries: int = 0


@dataclass(frozen=True)
class SourceChanges:
    """How the source differs from the dataset.

    Attributes:
        listed: The source's inputs, or None if the stamps made a listing needless.
        changes: How many inputs are "added", "changed", "retried", "removed" or "unchanged".
        unread: The ledger's entries of the units that weren't listed, since their stamps held.
    """

    listed: ListedSource | None
    _: KW_ONLY
    changes: dict[str, int] = field(default_factory=dict)
    unread: dict[str, UnitEntry] = field(default_factory=dict)

    @property
    def unchanged(self) -> int:
        return self.changes.get("unchanged", 0)

    def count_skipped(self, source: Source) -> Counter[str]:
        """Count, by reason, what all the source's units hold beside their inputs."""
        skipped = Counter(source.count_skipped())
        for counts in self.listed.skipped_by_unit().values() if self.listed else ():
            skipped.update(counts)
        for entry in self.unread.values():
            skipped.update(entry.skipped)
        return +skipped


class UpToDate(SourceChanges):
    """There is nothing to commit."""


@dataclass(frozen=True)
class Decision(SourceChanges):
    """There is something to commit.

    Attributes:
        action: "create", "overwrite", "append" or "update". It is "nothing" for an update that
            only stores new stamps, which spare the next update the comparison.
        wanted: The inputs to convert.
        reasons: Why an update converts everything.
        kept: For an update, what stays of the dataset.
        before: For an update, the dataset as it is.
        amended: For an append, the conversions whose inputs grew, by their numbers.
    """

    listed: ListedSource
    action: str
    wanted: Masks = None
    reasons: list[str] = field(default_factory=list)
    kept: Kept | None = None
    before: Before | None = None
    amended: dict[int, Amended] = field(default_factory=dict)

    @property
    def removed(self) -> int:
        """The number of records that leave the dataset in an update or an append."""
        masks = (mask for one in self.amended.values() for mask in one.stays.values())
        replaced = sum(len(mask) - int(mask.sum()) for mask in masks)
        return sum(map(len, self.kept.removals.values())) if self.kept else replaced

    def count_known(self, unit: str) -> int:
        """Count the inputs of a listed unit that an append leaves out."""
        if self.action != "append" or self.wanted is None:
            return 0
        return len(self.wanted[unit]) - int(self.wanted[unit].sum())

    def announce(self, output: str) -> None:
        """Warn, before the work begins, if it is more than the user may expect."""
        if self.reasons:
            _log.warning("All of %s must be converted again: %s.", output, "; ".join(self.reasons))


def find_same_stamps(source: Source, ledgers: list[Ledger]) -> Iterator[tuple[str, UnitEntry, int]]:
    """Yield each unit whose stamp a ledger has, with its entry and its inputs present there."""
    names = {unit_name(name): name for name, unit in source.units.items() if unit.stamp}
    for ledger in ledgers:
        for name, entry in ledger.units.items():
            if name in names and entry.stamp == source.units[names[name]].stamp:
                yield names[name], entry, ledger.present[name]
