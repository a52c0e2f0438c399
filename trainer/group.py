"""The workers of one job, as the layers below `distribute` see them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np

Value = TypeVar("Value")


class Group:
    """A group of one worker. `distribute.group.CollectiveGroup` is a group of several.

    All the workers of a group must call the same methods in the same order.
    """

    rank = 0
    size = 1

    @property
    def is_chief(self) -> bool:
        return self.rank == 0

    def all_reduce(self, values: Sequence[Any]) -> list[Any]:
        """Sum each tensor over the workers, inside a `tf.function`.

        None stays None, and `IndexedSlices` are joined end to end.
        """
        return list(values)

    def sum(self, counts: Sequence[int]) -> list[int]:
        """Sum each count over the workers."""
        return list(counts)

    def gather(self, value: Any) -> list[Any]:
        """Return every worker's small JSON value, by rank."""
        return [value]

    def from_chief(self, work: Callable[[], Value]) -> Value:
        """Run `work` on the chief alone, and return its small JSON result on every worker.

        `work` must not use the group.
        """
        return work()

    def broadcast(self, arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
        """Return the chief's arrays, bit for bit. All pass arrays of the same shapes and types."""
        return list(arrays)
