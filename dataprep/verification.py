"""`dataprep.verify`: reads every byte of a dataset against its checksums."""

from __future__ import annotations

from dataclasses import dataclass

from dataprep.history.ledger import read_checked
from dataprep.progress import OnProgress, Progress
from dataprep.runtime.engines import run_tasks
from readers.base import Paths
from readers.datasets.dataset import DatasetReader
from readers.errors import CorruptDataError, DataprepError
from readers.formats.shard import ShardFile
from readers.io import storage


@dataclass(frozen=True, kw_only=True)
class VerifyResult:
    """What `verify` found.

    Attributes:
        records: The records in the undamaged shards.
        shards: The shards that were checked.
        problems: What is wrong, and the remedy, by the path of each damaged or stray file.
    """

    records: int
    shards: int
    problems: dict[str, str]

    @property
    def ok(self) -> bool:
        """True if no problem was found."""
        return not self.problems


def verify(
    data: Paths, *, workers: int | None = None, progress: OnProgress | None = None
) -> VerifyResult:
    """Check every shard of a dataset, or of bare files, going on past the damaged ones.

    Args:
        data: The path, glob or URL of a dataset, a split or shard files, or a list of those.
        workers: The number of worker processes, by default one for each core.
        progress: A function to call with a `(stage, done, total, unit)` tuple after each shard.

    Returns:
        The counts, and the problems by file. Damage is reported there, and doesn't raise.

    Raises:
        DataprepError: If `data` is missing, or its manifest can't be read.

    Example:
        >>> from pathlib import Path
        >>> import dataprep
        >>> _ = Path("ids.csv").write_text("id\\n1\\n2\\n")
        >>> _ = dataprep.convert("ids.csv", "ids", workers=1)
        >>> result = dataprep.verify("ids", workers=1)
        >>> result.ok, result.records
        (True, 2)
    """
    reader = DatasetReader(data)
    paths = list(reader.checksums())
    records, problems = 0, {}
    checked = run_tasks(_check, reader, paths, workers=workers)
    for done, (number, outcome) in enumerate(checked, 1):
        if isinstance(outcome, str):
            problems[paths[number]] = outcome
        else:
            records += outcome
        if progress:
            progress(Progress("Verifying", done, len(paths), "shards"))
    for root, manifest in reader.manifests.items():
        for entry in (one for one in manifest.conversions if "ledger" in one):
            try:
                read_checked(root, entry)
            except DataprepError as error:
                problems[storage.join(root, entry["ledger"])] = str(error)
    for path in reader.strays():
        problems[path] = (
            f"{path} is among the shards but not in the manifest. Tools that read the whole "
            "folder would take it for data: move it away."
        )
    ordered = dict(sorted(problems.items(), key=lambda problem: storage.natural_key(problem[0])))
    return VerifyResult(records=records, shards=len(paths), problems=ordered)


def _check(reader: DatasetReader, path: str) -> int | str:
    """Read a shard, and return its record count or a description of its damage."""
    try:
        return reader.with_shard(path, _count_records)
    except (DataprepError, OSError) as error:
        return str(error)


def _count_records(file: ShardFile) -> int:
    records = sum(len(batch) for batch in file.read(0, file.records))
    # Blocks were checked as they were read. This covers what lies around them.
    if file.checksum is not None:
        file.open().close()
        if not file.has_own_index():
            raise CorruptDataError(
                f"{file.path}: its checksum is not the manifest's. Restore it from a copy."
            )
    return records
