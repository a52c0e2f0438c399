"""What all sources that are readers share: their fingerprints, and where the output may lie."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Generic, TypeVar

from dataprep.conversion.request import Request
from dataprep.conversion.sources import places
from dataprep.conversion.sources.base import ChooseUnread, ListedSource, Workspace
from readers import registry
from readers.base import Reader, Unit, digest
from readers.datasets.manifest import has_manifest, read_manifest
from readers.datasets.origin import origins
from readers.inventory.split_folders import OwnSplits

R = TypeVar("R", bound=Reader)


class ReaderSource(Generic[R]):
    """A `Source` whose units are the reader's `source_units`.

    `is_callers` says that the caller opened the reader, with options that we don't see.
    """

    is_repeatable = True
    input_kinds: Sequence[str]

    def __init__(
        self, reader: R, request: Request, reader_options: Mapping[str, Any], *, is_callers: bool
    ) -> None:
        self.reader, self.request, self.is_callers = reader, request, is_callers
        self.check_places()
        self.scope = self.make_scope(reader_options)
        units = reader.source_units()
        # A plugin's fingerprint may say no more than how its own source changed.
        if type(reader).source_units is Reader.source_units:
            units = _restamp(units, lambda stamp: [request.scope, stamp])
        if is_callers:
            own = reader.fingerprint()
            units = _restamp(units, lambda stamp: [stamp, own])
        self.units: Mapping[str, Unit] = {unit.name: unit for unit in units}
        places.check_distinct(self.units)

    @staticmethod
    def name_reader(reader: R) -> list[str]:
        """Return the names of the sources behind a reader that the caller opened."""
        return [f"a {type(reader).__qualname__}"]

    @property
    def named_places(self) -> Sequence[str]:
        """The paths and patterns that the user gave, or none for a reader that is the caller's."""
        return () if self.is_callers else self.request.source_names

    def check_places(self) -> None:
        """Refuse an output that would be read back in."""

    def check_whole(self) -> None:
        """Refuse a source with a file whose name shows that it is still being copied."""

    def check_finished(self) -> None:
        """Refuse a source that is still being written. Only an update asks."""

    def make_scope(self, reader_options: Mapping[str, Any]) -> str:
        return self.request.scope

    def own_splits(self) -> OwnSplits:
        """Decide whether to keep the splits that the source comes with."""
        options = self.request.options
        if options.split_folders:
            return OwnSplits.ALWAYS
        if options.is_split or options.split_none or options.flat:
            return OwnSplits.NEVER
        return self.own_splits_by_default()

    def own_splits_by_default(self) -> OwnSplits:
        """Decide as `own_splits` does, for a job whose options say nothing of splits."""
        options, output = self.request.options, self.request.output
        if (options.append or options.update) and has_manifest(output):
            dataset = read_manifest(output)
            made = [one["options"] for one in origins(dataset)] if dataset.splits else []
            rules = [str(one.get("split", "folders")) for one in made]
            by_column = any("split_by" in one for one in made)
            # A dataset that kept its source's splits goes on doing so, even for a single one.
            if set(rules) == {"folders"} and not by_column:
                return OwnSplits.ALWAYS
            # The folders would put keys on other sides than the dataset's rule did. An append
            # with no splits is refused, and told to give that rule.
            if options.append and (by_column or any("=" in rule for rule in rules)):
                return OwnSplits.NEVER
        return OwnSplits.IF_SEVERAL

    def describe(self) -> str:
        return registry.read_as(self.reader)

    def origin(self) -> dict[str, object]:
        return {}

    def count_skipped(self) -> Mapping[str, int]:
        return self.reader.skipped

    @abstractmethod
    def list_inputs(
        self,
        workspace: Workspace,
        known_classes: Sequence[str] = (),
        choose_unread: ChooseUnread | None = None,
    ) -> ListedSource: ...


def _restamp(units: list[Unit], facts: Callable[[str], list[str]]) -> list[Unit]:
    """Replace each stamp by a digest of `facts(stamp)`. An empty stamp stays empty."""
    return [unit._replace(stamp=unit.stamp and digest(facts(unit.stamp))) for unit in units]
