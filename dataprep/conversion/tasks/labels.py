"""The records' labels: numbering them by `--classes`, and whether the source's names still hold.

A hook may renumber labels as easily as keep them, and wrong names are worse than none. So the
names stay only where each record can be traced to an input with the same label.
"""

from __future__ import annotations

import numbers
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from dataprep.conversion.tasks.classes import LABEL
from readers.errors import DataprepError
from readers.examples.errors import RowError
from readers.files.classes import clean_name
from readers.schema import Schema

if TYPE_CHECKING:
    import pyarrow as pa


class LabelNumbers:
    """Under `--classes`, a `label` that is a name becomes its number, and a number is checked."""

    def __init__(self, names: Sequence[str]) -> None:
        self._numbers = {name: number for number, name in enumerate(names)}

    def of_value(self, label: Any) -> Any:
        if isinstance(label, bytes):
            label = label.decode(errors="surrogateescape")
        if isinstance(label, str):
            if (label := clean_name(label)) not in self._numbers:
                raise DataprepError(
                    f"The label {label!r:.80} is not in --classes. Add it to the end of the list."
                )
            return self._numbers[label]
        if isinstance(label, list | tuple):
            return list(map(self.of_value, label))
        if getattr(getattr(label, "dtype", None), "kind", "i") in "OSU":
            return self.of_value(label.tolist())
        # A negative label is the usual mark of a record that has no class.
        if isinstance(label, numbers.Integral) and int(label) >= len(self._numbers):
            raise DataprepError(
                f"The label {label} numbers none of the {len(self._numbers):,} names in --classes, "
                "which count from 0. To look it up by name, have a hook give it as text."
            )
        return label

    def of_row(self, row: Mapping[str, Any]) -> Mapping[str, Any]:
        return {**row, LABEL: self.of_value(row[LABEL])} if LABEL in row else row

    def of_table(self, table: pa.RecordBatch | pa.Table) -> pa.RecordBatch | pa.Table:
        """Turn the table's labels into numbers. A `RowError` names the row at fault."""
        import pyarrow as pa

        if LABEL not in table.schema.names:
            return table
        labels = table[LABEL].to_pylist()
        for row, label in enumerate(labels):
            try:
                labels[row] = self.of_value(label)
            except DataprepError as error:
                raise RowError(str(error), row) from None
        declared = table[LABEL].type
        if not any(word in str(declared) for word in ("string", "binary")):
            return table
        if pa.types.is_struct(declared) or pa.types.is_map(declared):
            return table
        numbered = pa.array(labels, pa.list_(pa.int64()) if declared.num_fields else pa.int64())
        return table.set_column(table.schema.names.index(LABEL), LABEL, numbered)


def check_labels(schema: Schema) -> None:
    """Refuse `--classes` if there was no label to number, or if labels stayed text."""
    if schema and LABEL not in schema:
        raise DataprepError(
            "--classes names the values of the feature 'label', and no record has one. Leave it "
            "out or, if the class is in another column, have a hook give that as 'label'."
        )
    if LABEL in schema and schema[LABEL].kind == "bytes" and not schema[LABEL].raw:
        raise DataprepError(
            "--classes can't number the text labels of records that come serialized. "
            "Have the hook give dicts."
        )


def keeps_labels(
    given: pa.RecordBatch,
    made: pa.RecordBatch | pa.Table,
    records_in: pa.Array | None,
    records_out: pa.Array,
) -> bool:
    """Return True if each row that a batch hook `made` has the label of a row that it was `given`.

    `records_in` and `records_out` are the two tables as records.
    """
    import pyarrow as pa
    import pyarrow.compute as pc

    if LABEL not in given.schema.names or LABEL not in made.schema.names:
        return False
    before, after = given[LABEL].to_pylist(), made[LABEL].to_pylist()
    if before == after:
        return not pa.types.is_boolean(made[LABEL].type)
    if records_in is not None and not pc.index_in(records_out, records_in).null_count:
        return True
    for name in (set(given.schema.names) & set(made.schema.names)) - {LABEL}:
        try:
            if pc.count_distinct(given[name], "all").as_py() == len(given):
                rows = pc.index_in(made[name], given[name]).to_pylist()
                if None not in rows and [before[row] for row in rows] == after:
                    return True
        except pa.ArrowException:  # Arrow can't compare every type.
            continue
    return False


def rows_keep_labels(given: pa.RecordBatch, rows: list[object]) -> bool:
    """Return True if a batch hook gave one row for each input, in order and with its label."""
    labels = [row.get(LABEL) if isinstance(row, Mapping) else None for row in rows]
    return (
        LABEL in given.schema.names
        and all(label is None or isinstance(label, numbers.Integral) for label in labels)
        and not any(isinstance(label, bool) for label in labels)
        and labels == given[LABEL].to_pylist()
    )
