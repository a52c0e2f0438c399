"""Whether a hook's records still have the source's labels, so that its class names still hold.

A hook may renumber labels as easily as keep them, and wrong names are worse than none. So the
names stay only where each record can be traced to an input with the same label.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from dataprep.plan.job import TaskResult

if TYPE_CHECKING:
    import pyarrow as pa


def keeps_labels(given: Any, made: Any, records_in: pa.Array | None, records_out: pa.Array) -> bool:
    """`given` and `made` are the hook's batch and its result, and the others their records."""
    import pyarrow as pa
    import pyarrow.compute as pc

    if "label" not in given.schema.names or "label" not in made.schema.names:
        return False
    before, after = given["label"].to_pylist(), made["label"].to_pylist()
    if before == after:
        return not pa.types.is_boolean(made["label"].type)
    if records_in is not None and not pc.index_in(records_out, records_in).null_count:
        return True
    for name in (set(given.schema.names) & set(made.schema.names)) - {"label"}:
        try:
            if pc.count_distinct(given[name], "all").as_py() == len(given):
                rows = pc.index_in(made[name], given[name]).to_pylist()
                if None not in rows and [before[row] for row in rows] == after:
                    return True
        except pa.ArrowException:  # Arrow can't compare every type.
            continue
    return False


def agreed_class_names(results: Iterable[TaskResult]) -> list[str] | None:
    """The class names, if every task that wrote records reports the same."""
    names = [result.class_names for result in results if result.parts]
    return names[0] if names and all(one == names[0] for one in names) else None
