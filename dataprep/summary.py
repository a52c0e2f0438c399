"""The accounts of a conversion."""

from __future__ import annotations

from dataclasses import dataclass, field


@dataclass(frozen=True, kw_only=True)
class ConvertResult:
    """What one conversion did. `inputs = converted + dropped + rejected + skipped`.

    records, shards, bytes: what it wrote; for an append or an update, what it added.
    splits: the records that it wrote to each split.
    dropped: inputs for which the hook gave no record.
    rejected: inputs that failed under `on_error="skip"`. The output's rejected.jsonl lists them.
    skipped: what the reader passed over, such as dot files, and inputs that the dataset had
        already. `skipped_reasons` counts each kind.
    narrowed: the features whose float64 values were stored as float32.
    resumed: the inputs that an earlier run of the same command had finished.
    duplicates: the records that `dedup` removed.
    action: "create", "overwrite", "append", "update" or "nothing".
    reasons: why an update converted everything.
    changes: for an append or an update, how many inputs were "added", "changed", "retried",
        "removed" or "unchanged". A dry run has no counts but these and `removed`.
    removed: the records that an update took out.
    read_as: what the source was taken for.
    unmatched: with `annotations`, the files with no row and the rows with no file.
    """

    output: str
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
