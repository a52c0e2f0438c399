"""The outcome of looking for a source's inputs in a dataset's ledgers.

An update pairs each input with one entry of its own unit, in `file_matching` and `row_matching`.
An append only asks whether any conversion has had the input, wherever it lay then, in
`file_matching` and `known_units`.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from dataprep.history.ledger import PRESENT, Ledger, Page


class Amended(NamedTuple):
    """A ledger less the inputs that go, and for each split a mask of its old records that stay."""

    ledger: Ledger
    stays: dict[str, np.ndarray]


@dataclass
class Match:
    """How a source differs from a dataset.

    Attributes:
        wanted: For each unit that was listed, a mask of the inputs to convert.
        unchanged: For an update, the same of those that the dataset has with the same content.
        gone: By the `id` of a page, a mask of its inputs to remove.
        replaced: The same for those among `gone` that grew into another input.
        stamps: By the `id` of a page, the stamps that its files have now.
        changes: How many inputs were "added", "changed", "retried" and "removed".
        redone: How many unchanged inputs are wanted only because their batches changed.
    """

    wanted: dict[str, np.ndarray] = field(default_factory=dict)
    unchanged: dict[str, np.ndarray] = field(default_factory=dict)
    gone: dict[int, np.ndarray] = field(default_factory=dict)
    replaced: dict[int, np.ndarray] = field(default_factory=dict)
    stamps: dict[int, np.ndarray] = field(default_factory=dict)
    changes: Counter[str] = field(default_factory=Counter)
    redone: int = 0

    @property
    def inputs(self) -> int:
        """The number of inputs to convert."""
        return sum(int(np.count_nonzero(mask)) for mask in self.wanted.values())

    def remove_pages(self, pages: Iterable[Page]) -> None:
        """Mark all the inputs of these pages as gone."""
        for page in pages:
            self.gone[id(page)] = np.ones(page.inputs, bool)
            self.changes["removed"] += page.present

    def splits_a_record(self, page: Page) -> bool:
        """Return True if a record came both of inputs that are gone and of inputs that stay."""
        others = page.with_groups_of(gone := self.gone[id(page)]) & ~gone
        return others.any() and PRESENT in np.asarray(page.columns().states)[others]

    def amend(self, ledger: Ledger) -> Amended:
        """Take the inputs that are gone, and the rejected ones, out of a ledger's pages."""
        pages, stays = [], defaultdict(list)
        for page in ledger.pages:
            key, kept = id(page), {s: np.ones(count, bool) for s, count in page.records.items()}
            if key in self.gone or page.rejected:
                gone = self.gone.get(key, np.zeros(page.inputs, bool))
                page, kept = page.without(gone, self.stamps.get(key), self.replaced.get(key))
            pages.append(page)
            for split, mask in kept.items():
                stays[split].append(mask)
        masks = {split: np.concatenate(some) for split, some in stays.items()}
        return Amended(replace(ledger, pages=pages), masks)
