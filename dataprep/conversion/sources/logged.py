"""A Delta or Iceberg table as a source. Its log gives the types and tells which files changed."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Protocol, runtime_checkable

from dataprep.conversion.sources.ranges import RangeSource
from dataprep.conversion.tasks.rows import RangeFeed
from dataprep.history.ledger import Ledger
from dataprep.runtime.engines import Engine
from dataprep.units import unit_name
from readers.datasets.manifest import has_manifest, read_manifest
from readers.errors import ChangedError

if TYPE_CHECKING:
    from readers.tables.lakehouse.base import LoggedTableReader


@runtime_checkable
class LoggedTable(Protocol):
    """Recognises a table with a log, whose class would import pyarrow into every conversion."""

    def input_files(self) -> object: ...

    def files_in(self, partitions: object) -> object: ...


class LoggedSource(RangeSource["LoggedTableReader"]):
    """One snapshot of a table. Only the files that are to be converted are opened."""

    @staticmethod
    def name_reader(reader: LoggedTableReader) -> list[str]:
        return [reader.source]

    def check_places(self) -> None:
        if not self.reader.source.startswith("iceberg://"):
            # Only the log's files are read, so the links in the table's folder don't matter.
            self.check_folders(may_be_output=False, enters=lambda _: False)

    def origin(self) -> dict[str, object]:
        return self.reader.origin()

    def unit_splits(self) -> Mapping[str, str | None]:
        return self.reader.file_splits()

    def make_feed(self, engine: Engine, known_classes: Sequence[str]) -> RangeFeed:
        if self.request.options.append and has_manifest(self.request.output):
            self._check_nothing_was_rewritten()
        return super().make_feed(engine, known_classes)

    def _check_nothing_was_rewritten(self) -> None:
        """Refuse to append files that may hold rows which the dataset has from replaced files."""
        from readers.tables.partitions import PartitionFilter

        output, reader = self.request.output, self.reader
        earlier = [
            (snapshot, Ledger.read(output, entry).units)
            for entry in read_manifest(output).conversions
            if (snapshot := entry.get("origin", {}).get("snapshot")) and "ledger" in entry
            if snapshot["table"] == reader.table_id
        ]
        had = {(name, one.stamp) for _, units in earlier for name, one in units.items()}
        new = {path for path, one in self.units.items() if (unit_name(path), one.stamp) not in had}
        intact = set(map(unit_name, reader.live_paths - new))
        for snapshot, units in earlier:
            overlap = new.intersection(reader.files_in(PartitionFilter(snapshot["partition"])))
            if overlap and not intact.issuperset(units):
                raise ChangedError(
                    f"{reader.source} has replaced files or changed columns since {output} got "
                    f"snapshot {snapshot['id']}, so --append could repeat rows. Give --update."
                )
