"""The records' labels: numbering them by `--classes`, and whether the source's names still hold.

A hook may renumber labels as easily as correct a few, and wrong names are worse than none. So each
record is traced to its input, and the names stay if most records of every class keep their label.
"""

from __future__ import annotations

import contextlib
import numbers
import operator
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from readers.errors import DataprepError
from readers.examples.errors import RowError
from readers.schema import Schema
from readers.wording import clean_name

if TYPE_CHECKING:
    import pyarrow as pa

LABEL = "label"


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


class LabelTrace:
    """Counts, for each label of the source, how many of its records a hook kept and changed.

    Attributes:
        counts: For each label, as text, the numbers of kept and of changed records.
        is_lost: True once a record can't be traced, or has a label that numbers no class.
    """

    def __init__(self, classes: int) -> None:
        self.counts: dict[str, list[int]] = {}
        self.is_lost, self._classes = False, classes

    def add(self, before: Any, after: Any) -> None:
        """Count a record with the label `after`, made of an input with the label `before`."""
        old, new = _as_numbers(before), _as_numbers(after)
        if new != old:
            self.is_lost |= new is None or max(new, default=0) >= self._classes
        if old and max(old) >= 0:  # Giving a label to an input without one changes no class.
            counts = self.counts.setdefault(str(old[0]) if len(old) == 1 else "several", [0, 0])
            counts[new != old] += 1

    def add_batch(self, given: pa.RecordBatch, made: pa.RecordBatch | pa.Table) -> None:
        """Trace the rows that a batch hook `made` to those that it was `given`."""
        if LABEL not in given.schema.names or LABEL not in made.schema.names:
            self.is_lost = True
            return
        before, after = given[LABEL].to_pylist(), made[LABEL].to_pylist()
        if before != after:
            ways = []
            for rows in _origins(given, made):
                ways.append([before[row] for row in rows])
                if ways[-1] == after:
                    break
            if not ways:
                self.is_lost = True
                return
            before = max(ways, key=lambda way: sum(map(operator.eq, way, after)))
        for pair in zip(before, after, strict=True):
            self.add(*pair)

    def add_rows(self, given: pa.RecordBatch, rows: Sequence[object]) -> None:
        """Trace the list of rows that a batch hook made, by their plain values or their order."""
        import pyarrow as pa

        columns = {}
        for name in given.schema.names:
            values = [row.get(name) if isinstance(row, Mapping) else None for row in rows]
            with contextlib.suppress(pa.ArrowException, TypeError, ValueError, OverflowError):
                if name == LABEL or type(values[0]) in (int, str):
                    columns[name] = pa.array(values)
        self.add_batch(given, pa.table(columns))


def names_hold(counts: Mapping[str, Sequence[int]]) -> bool:
    """Return True if the `LabelTrace.counts` of a whole job show corrections at most."""
    kept, changed = (sum(pair[side] for pair in counts.values()) for side in (0, 1))
    return kept >= 2 * changed and all(moved <= max(stay, 1) for stay, moved in counts.values())


def _as_numbers(label: Any) -> list[int] | None:
    """Return a label, or a list of them, as integers. Return None for any other type."""
    label = label.tolist() if hasattr(label, "tolist") else label
    labels = [] if label is None else list(label) if isinstance(label, list | tuple) else [label]
    return labels if all(type(one) is int for one in labels) else None


def _origins(given: pa.RecordBatch, made: pa.RecordBatch | pa.Table) -> Iterable[Sequence[int]]:
    """Yield the ways to match each row of `made` to one of `given`: by a column, or by order."""
    import pyarrow as pa
    import pyarrow.compute as pc

    shared = [name for name in given.schema.names if name in made.schema.names]
    has_key = False
    if len(made) == len(given):
        yield range(len(given))
    for name in shared:
        with contextlib.suppress(pa.ArrowException):  # Arrow can't compare every type.
            if name != LABEL and pc.count_distinct(given[name], "all").as_py() == len(given):
                rows = pc.index_in(made[name], given[name])
                if not rows.null_count:
                    has_key = True
                    yield rows.to_pylist()
    # A hook that only filters gives rows that are among the given ones in all their columns.
    if len(shared) > 1 and len(made) != len(given) and not has_key:
        old, new = (map(repr, one.select(shared).to_pylist()) for one in (given, made))
        places = {row: place for place, row in enumerate(old)}
        found = [places.get(row, -1) for row in new]
        yield from [] if -1 in found else [found]
