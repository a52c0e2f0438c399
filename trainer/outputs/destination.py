"""What every destination does."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Self

from trainer.outputs.columns import Predicted


@dataclass(frozen=True)
class Written:
    """What a commit made visible.

    Attributes:
        records: The number of rows, or None where the destination can't tell.
        escaped: For each CSV column, how many cells got a leading apostrophe.
    """

    records: int | None
    escaped: dict[str, int] = field(default_factory=dict)


class Destination(ABC):
    """Takes predictions in numbered parts. It pickles, and the copies write to the same place."""

    @abstractmethod
    def write_part(self, number: int, chunks: Iterable[Predicted], *, worker_id: int = 0) -> int:
        """Store a part in place of any earlier one of that number, and return its row count."""

    @abstractmethod
    def commit(self, numbers: Iterable[int]) -> Written:
        """Make these parts visible, all at once and in the order of their numbers."""

    def discard(self) -> None:  # noqa: B027
        """Remove whatever is not committed."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.discard()
