"""The protocol of a source, and of its inputs once they are listed."""

from __future__ import annotations

import uuid
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import ExitStack
from typing import TYPE_CHECKING, NamedTuple, Protocol

from dataprep.conversion.job import Converted
from dataprep.conversion.runner import TaskRunner
from dataprep.history.ledger import Ledger
from dataprep.runtime.engines import Engine
from readers.base import Unit
from readers.inventory.contents import FileContent
from readers.schema import Schema

if TYPE_CHECKING:
    import numpy as np
    import pyarrow as pa

    from dataprep.history.matching import Match

# The name of a source that is an Arrow stream.
IN_MEMORY = "a table in memory"
# For each listed unit, a mask of the inputs to convert. None stands for all inputs.
Masks = Mapping[str, "np.ndarray"] | None
# Takes `ListedSource.context` and the class names, as far as those are known before the listing.
# Returns the units that the dataset has already, and that therefore need no listing.
ChooseUnread = Callable[[Callable[[str], str], list[str] | None], Collection[str]]


class Workspace(NamedTuple):
    """What a source may use for listing. `cleanup` is closed once the inputs are converted.

    `open_runner` takes `ListedSource.splits`, and returns the job's runner. It is given only if all
    inputs will be converted, so that a source may begin with them while it lists.
    """

    folder: str
    engine: Engine
    cleanup: ExitStack
    open_runner: Callable[[tuple[str, ...]], TaskRunner] | None = None


class Source(Protocol):
    """A source that is open and fingerprinted, but not yet listed."""

    @property
    def units(self) -> Mapping[str, Unit]:
        """Each unit by its name, in reading order."""

    @property
    def scope(self) -> str:
        """A digest of what the user named, and of any files that are joined to the inputs."""

    @property
    def is_repeatable(self) -> bool:
        """True if the inputs can be read again and compared, as resuming and a ledger require."""

    @property
    def input_kinds(self) -> Sequence[str]:
        """What a hook may be given, of "files", "samples", "rows" and "records"."""

    def describe(self) -> str:
        """Say what the source was taken for, such as "files in 3 tars"."""

    def origin(self) -> Mapping[str, object]:
        """Return what the dataset's origin records beside the names, such as a snapshot."""

    def count_skipped(self) -> Mapping[str, int]:
        """Count, by reason, what was passed over and belongs to no unit."""

    def list_inputs(
        self,
        workspace: Workspace,
        known_classes: Sequence[str] = (),
        choose_unread: ChooseUnread | None = None,
    ) -> ListedSource:
        """List the units. Call this at most once.

        Args:
            known_classes: The classes that keep their numbers.
            choose_unread: Chooses units to leave out. A source that must see all doesn't ask.
        """


class UnrepeatableSource:
    """What the sources share whose rows can be read only once. Subclasses add `list_inputs`."""

    is_repeatable = False
    input_kinds = ("rows",)

    def __init__(self, name: str, scope: str) -> None:
        self._name, self.scope = name, scope
        # Nothing tells whether it has the rows that it had before, so each job is new.
        self.units = {name: Unit(name, outline=uuid.uuid4().hex)}

    def describe(self) -> str:
        return self._name

    def origin(self) -> dict[str, object]:
        return {}

    def count_skipped(self) -> dict[str, int]:
        return {}


class ListedSource(ABC):
    """The inputs of a source. The defaults are those of a source that is not repeatable.

    Attributes:
        class_names: The names behind the source's labels.
        feature_classes: The class names of its other features.
        splits: The splits that the source itself puts its inputs in.
        unread: The units that were not listed.
        unmatched: With annotations, the numbers of files with no row and of rows with no file.
    """

    class_names: list[str] | None = None
    feature_classes: dict[str, list[str]] | None = None
    splits: tuple[str, ...] = ()
    unread: Collection[str] = ()
    unmatched: Mapping[str, int] = {}

    @abstractmethod
    def convert(self, runner: TaskRunner, wanted: Masks) -> Converted:
        """Run the hook on the wanted inputs, and write their records into parts."""

    def count_inputs(self) -> int | None:
        """Count the inputs without converting them, or return None if that is impossible."""
        return None

    def count_by_unit(self) -> Mapping[str, int]:
        """Count the inputs of each listed unit. Call this after `convert` or a comparison."""
        return {}

    def skipped_by_unit(self) -> Mapping[str, Counter[str]]:
        """Count, by unit and reason, what the listing passed over."""
        return {}

    def context(self, unit: str) -> str:
        """Return text that changes with whatever decides a unit's records beside its inputs."""
        return ""

    def content(self, unit: str) -> FileContent | None:
        """Return the hashed bytes of a listed unit, if it is a table's file. Call this last."""
        return None

    def find_zeroed(self) -> str | None:
        """Return a listed archive whose end is still all zeros, if there is one."""
        return None

    def table_schema(self) -> pa.Schema | None:
        """Return the columns that the source declares, if it is a table."""
        return None

    def empty_schema(self) -> Schema | None:
        """Return the features that the dataset gets if no record comes."""
        return None

    def find_new(self, ledgers: list[Ledger]) -> Match:
        """Find the inputs that no ledger has. Only a repeatable source is asked."""
        raise NotImplementedError

    def find_changed(self, ledgers: list[Ledger]) -> Match:
        """Pair the inputs with the ledgers' entries. Only a repeatable source is asked."""
        raise NotImplementedError
