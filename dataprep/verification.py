"""`dataprep.verify`: reads every byte of a dataset against its checksums."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from dataprep.history.ledger import read_checked
from dataprep.progress import OnProgress, Progress
from dataprep.runtime.engines import run_tasks
from readers.datasets.dataset import DatasetReader
from readers.errors import DataprepError
from readers.io import storage


@dataclass(frozen=True, kw_only=True)
class VerifyResult:
    """`records` counts those of undamaged shards. `problems` says what is wrong, by file."""

    records: int
    shards: int
    problems: dict[str, str]

    @property
    def ok(self) -> bool:
        return not self.problems


def verify(
    data: Any, *, workers: int | None = None, progress: OnProgress | None = None
) -> VerifyResult:
    """Check every shard of a dataset, or of bare files, going on past the damaged ones."""
    reader = DatasetReader(data)
    checksums = reader.checksums()
    paths = list(checksums)
    records, problems = 0, {}
    checked = run_tasks(_check, reader, checksums.items(), workers=workers)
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


def _check(reader: DatasetReader, shard: tuple[str, int | None]) -> int | str:
    """The shard's record count, or its problem."""
    path, crc32 = shard
    try:
        file = reader.shard_file(path)
        records = sum(len(batch) for batch in file.read(0, file.records))
        # Blocks were checked as they were read. This covers what lies around them.
        if crc32 is not None and file.crc32_from_blocks() != crc32:
            return f"{path}: its checksum is not the manifest's. Restore it from a copy."
    except (DataprepError, OSError) as error:
        return str(error)
    return records
