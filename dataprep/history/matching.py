"""The outcome of looking for a source's inputs in a dataset's ledgers.

`file_matching` and `row_matching` find inputs by their stamps where those agree, or else by their
content. An update pairs each input with one entry of its own unit. An append only asks whether any
conversion has had the input, wherever it lay then.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field

import numpy as np

from dataprep.history.ledger import Page


@dataclass
class Match:
    """How a source differs from a dataset.

    Attributes:
        wanted: For each unit that was listed, a mask of the inputs to convert.
        gone: By the `id` of a page, a mask of its inputs to remove.
        stamps: By the `id` of a page, the stamps that its files have now.
        changes: How many inputs were "added", "changed", "retried" and "removed".
    """

    wanted: dict[str, np.ndarray] = field(default_factory=dict)
    gone: dict[int, np.ndarray] = field(default_factory=dict)
    stamps: dict[int, np.ndarray] = field(default_factory=dict)
    changes: Counter[str] = field(default_factory=Counter)

    @property
    def inputs(self) -> int:
        """The number of inputs to convert."""
        return sum(int(np.count_nonzero(mask)) for mask in self.wanted.values())

    def remove_pages(self, pages: Iterable[Page]) -> None:
        """Mark all the inputs of these pages as gone."""
        for page in pages:
            self.gone[id(page)] = np.ones(page.inputs, bool)
            self.changes["removed"] += page.present
