"""The accounts of a conversion."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class ConvertResult:
    """What one conversion did. `inputs = converted + dropped + rejected + skipped`.

    records, shards, bytes: what it wrote; for an append, what it added.
    splits: the records that it wrote to each split.
    dropped: inputs for which the hook gave no record.
    rejected: inputs that failed under `on_error="skip"`. The output's rejected.jsonl lists them.
    skipped: what the reader passed over, such as dot files; `skipped_reasons` counts each kind.
    narrowed: the features whose float64 values were stored as float32.
    resumed: the inputs that an earlier run of the same command had finished.
    """

    output: str
    records: int
    shards: int
    bytes: int
    splits: dict[str, int]
    inputs: int
    converted: int
    dropped: int
    rejected: int
    skipped: int
    skipped_reasons: dict[str, int]
    narrowed: list[str]
    resumed: int
    duplicates: int = 0
