"""The accounts of a conversion."""

from __future__ import annotations

from dataclasses import dataclass, field


@dataclass(frozen=True, kw_only=True)
class ConvertResult:
    """What one call of `convert` did. `inputs = converted + dropped + rejected + skipped`.

    Attributes:
        output: The dataset's folder or URL.
        version: The dataset's newest version after this call. A flat folder has None.
        total_records: All the records of that version.
        old_versions: How many replaced versions the dataset keeps.
        old_bytes: The size of the files that only those versions need.
        records: The records that were written. An append or an update counts only the new ones.
        shards: The shards that hold those records.
        bytes: The size of those shards.
        splits: The records that were written to each split.
        inputs: The files, samples, rows or records of the source.
        converted: The inputs that gave at least one record.
        dropped: The inputs for which the hook gave no record.
        rejected: The inputs that failed under `on_error="skip"`. `rejected.jsonl` lists them.
        skipped: What the reader passed over, such as dot files, and the inputs that the dataset
            had already.
        skipped_reasons: The number skipped for each reason.
        narrowed: The float64 features that the option `float32` rounded.
        resumed: The inputs that an earlier run of the same command had finished.
        duplicates: The records that `dedup` removed.
        action: `"create"`, `"overwrite"`, `"append"`, `"update"` or `"nothing"`.
        reasons: Why an update converted everything.
        changes: For an append or an update, how many inputs were `"added"`, `"changed"`,
            `"retried"`, `"removed"` or `"unchanged"`.
        removed: The records that an update took out, or that an append replaced.
        read_as: What the source was taken for, such as `"files in 3 tars"`.
        unmatched: With `annotations`, how many files had no row, and how many rows no file.
        dry_run: True for a plan, which has no counts but `changes` and `removed`.
        duration_seconds: How long the call took.

    Example:
        >>> from pathlib import Path
        >>> import dataprep
        >>> Path("days").mkdir()
        >>> _ = Path("days/mon.csv").write_text("id\\n1\\n2\\n")
        >>> dataprep.convert("days", "events", update=True, workers=1).action
        'create'
        >>> _ = Path("days/tue.csv").write_text("id\\n3\\n")
        >>> result = dataprep.convert("days", "events", update=True, workers=1)
        >>> result.action, result.records, result.changes["unchanged"]
        ('update', 1, 2)
    """

    output: str
    version: int | None = None
    total_records: int = 0
    old_versions: int = 0
    old_bytes: int = 0
    records: int = 0
    shards: int = 0
    bytes: int = 0
    splits: dict[str, int] = field(default_factory=dict)
    inputs: int = 0
    converted: int = 0
    dropped: int = 0
    rejected: int = 0
    skipped: int = 0
    skipped_reasons: dict[str, int] = field(default_factory=dict)
    narrowed: list[str] = field(default_factory=list)
    resumed: int = 0
    duplicates: int = 0
    action: str = "create"
    reasons: list[str] = field(default_factory=list)
    changes: dict[str, int] = field(default_factory=dict)
    removed: int = 0
    read_as: str = ""
    unmatched: dict[str, int] = field(default_factory=dict)
    dry_run: bool = False
    duration_seconds: float = field(default=0.0, compare=False)
