"""Turns what a hook gives into records, and writes each to its split's parts."""

from __future__ import annotations

from array import array
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from dataprep.conversion.job import ConvertTask, Job, TaskResult
from dataprep.conversion.parts import PartSink, write_side_file
from dataprep.conversion.stages import stages_for
from dataprep.conversion.tasks.labels import LABEL, LabelNumbers, LabelTrace
from dataprep.conversion.tasks.splitting import ABSENT, SplitColumn, features_of
from dataprep.encoding.features import SchemaBuilder, round_schema
from dataprep.encoding.plain import PlainLayout
from dataprep.encoding.rows import RowEncoder, describe_example, drop_rests
from dataprep.history.log import InputLog
from dataprep.runtime.breadcrumb import leave_breadcrumb
from readers.arrow.buffers import number_array
from readers.errors import DataprepError
from readers.formats.blocks import check_record_size
from readers.schema import Schema

if TYPE_CHECKING:
    import numpy as np
    import pyarrow as pa

    from dataprep.encoding.declared import DeclaredTypes

_RETURNS = "bytes, an Example, a dict of values, None, or a list or generator of those"
# In place of a record's features: it is one of the source's, or bytes that we know nothing of.
_PASSED, _OPAQUE = object(), object()
_ROWS_HELD = 128

# A record, its features, and its split.
Serialized = tuple[bytes, Any, str | None]


class Records(NamedTuple):
    """A batch of records.

    schema: None for bytes that we know nothing of.
    splits: each record's split, where `--split-by` decides it.
    """

    values: pa.Array
    schema: Schema | None
    splits: Sequence[str] | None = None


class Output:
    """The records of one attempt at a task. `serialize` may refuse a value, and changes nothing.

    given: the dataset's record that the hook has in hand. `earlier` has the hashes of others that
        it may still hold. A record that comes back keeps `source_schema`.
    trace: what the hook does to the labels, if the source has names for them.
    given_label: the label of the one input that the hook has in hand, or `ABSENT`.
    """

    def __init__(self, job: Job, task: ConvertTask, log: InputLog) -> None:
        options = job.options
        self.encoder = RowEncoder(**options.encoding)
        self.features = SchemaBuilder()
        self.split_column = SplitColumn(options.split_by) if options.split_by else None
        self.labels = LabelNumbers(options.classes) if options.classes else None
        self.given: bytes | None = None
        self.earlier: set[int] = set()
        self.source_schema: Schema | None = None
        self.trace: LabelTrace | None = None
        self.given_label: Any = ABSENT
        self._job, self._task, self._log = job, task, log
        self._encode = self.encoder.encode
        self._declared: DeclaredTypes | None = None
        self._writers: dict[str | None, PartSink] = {}
        self._opaque = self._has_source_schema = False
        self._stages = stages_for(options)
        has_splits = bool(options.is_split or job.source_splits)
        self._is_ranked = has_splits and any(stage.needs_ranks for stage in self._stages)
        self._ranks: dict[str | None, array[int]] = defaultdict(lambda: array("q"))
        self._ranked = 0
        self._layout: PlainLayout | None = None
        # For each split, the inputs and the payloads of the rows that wait to be encoded.
        self._held: dict[str | None, tuple[list[int], list[list[bytes]]]] = {}

    def rows_of(self, batch: pa.RecordBatch) -> Iterable[dict[str, Any]]:
        """Return the rows as dicts. Their values keep the table's types if they come back."""
        if self._declared is None:
            from dataprep.encoding.declared import DeclaredTypes

            self._declared = DeclaredTypes(self.encoder)
            self._encode = self._declared.encode
        return self._declared.rows(batch)

    def serialize(self, value: Any, split: Any) -> Serialized:
        """Encode one value that the hook gave.

        Under `--split-by`, `split` is the input's own value of that column, or `ABSENT`.
        """
        features: Any
        if type(value) is dict or isinstance(value, Mapping):
            record, features = self._encode(self.labels.of_row(value) if self.labels else value)
        elif isinstance(value, bytes | bytearray | memoryview):
            value = record = bytes(value)
            is_given = record == self.given or (self.earlier and hash(record) in self.earlier)
            features = _PASSED if is_given else _OPAQUE
        elif hasattr(value, "SerializeToString"):
            record, features = value.SerializeToString(deterministic=True), _OPAQUE
            if value.DESCRIPTOR.name == "Example":
                features = _PASSED if self._is_given(value, record) else describe_example(value)
            value = record
        else:
            raise DataprepError(f"The hook gave a {type(value).__name__}. It must give {_RETURNS}.")
        if isinstance(value, bytes) and self._job.options.float32:
            record = drop_rests(record, self._job.options.float32)
        check_record_size(len(record))
        if self.trace is not None:
            self._trace_label(self.trace, value, features)
        if self.split_column is not None:
            given = None if self._log.streamed else self.given  # A stream holds many inputs.
            split = self.split_column.of_output(value, split, given)
        return record, features, split

    def _trace_label(self, trace: LabelTrace, value: Any, features: Any) -> None:
        if (label := self.given_label) is ABSENT:
            # A batch is traced as a whole, and a stream only where it passes records on.
            trace.is_lost |= self._log.streamed and features is not _PASSED
        elif features is _PASSED:
            trace.add(label, label)
        else:
            row = features_of(value) if isinstance(value, bytes) else value
            trace.add(label, row.get(LABEL))

    def _is_given(self, example: Any, record: bytes) -> bool:
        if self.given is None or self.source_schema is None or len(record) != len(self.given):
            return False
        return type(example).FromString(self.given) == example

    def hold(self, number: int, row: dict[str, Any], split: Any) -> bool:
        """Take a small row that is like the first, to encode it by column. Else return False."""
        if self._layout is None or (payloads := self._layout.take(row)) is None:
            return False
        if (held := self._held.get(split)) is None:
            if split not in self._writers:
                return False
            held = self._held[split] = [], []
        held[0].append(number)
        held[1].append(payloads)
        if len(held[0]) == _ROWS_HELD:
            leave_breadcrumb(None)  # Writing is not on the input's time.
            self._write_held()
        return True

    def expect_rows_like(self, row: dict[str, Any]) -> None:
        """Let `hold` take rows like this written one, unless each needs a closer look."""
        if not (
            self.labels or self.trace or self.split_column or self._declared or self._is_ranked
        ):
            self._write_held()
            self._layout = PlainLayout.of(row, self._job.options.exact)

    def _write_held(self) -> None:
        held, self._held = self._held, {}
        for split, (numbers, rows) in held.items():
            assert self._layout is not None
            self._writers[split].write_list(records := self._layout.encode(rows))
            self._log.wrote_list(numbers, split, records)

    def write(self, number: int, serialized: Serialized) -> None:
        """Write a record made of the input `number`."""
        record, features, split = serialized
        self._write(number, record, features, split)
        self._log.wrote(number, split, record)

    def write_group(self, first: int, last: int, group: Iterable[tuple[int, Serialized]]) -> None:
        """Write records made of the inputs `first` to `last`, each with the input that ranks it."""
        written = defaultdict(list)
        for number, (record, features, split) in group:
            self._write(number, record, features, split)
            written[split].append(record)
        for split, records in written.items():
            self._log.wrote_group(first, last, split, records)

    def _write(self, number: int, record: bytes, features: Any, split: str | None) -> None:
        if self._held:
            self._write_held()
        if features is not _PASSED:
            if features is _OPAQUE:
                self._opaque = True
            else:
                self.features.add_record(features)
        elif not self._has_source_schema:
            self._add_schema(self.source_schema)
            self._has_source_schema = True
        (self._writers.get(split) or self._open(split)).write(record)
        if self._is_ranked:
            self._ranks[split].append(self._ranked if self.split_column else number)
            self._ranked += 1

    def write_batch(
        self, numbers: Sequence[int] | np.ndarray, split: Any, records: Records, *, one_to_one: bool
    ) -> None:
        """Write records made of the inputs `numbers`: with `one_to_one`, one record of each."""
        import numpy as np

        count, inputs = len(records.values), np.asarray(numbers)
        if not count:
            return
        self._write_held()
        self._add_schema(records.schema)
        places = np.arange(count)
        divisions = [(split, records.values, places)]
        if records.splits is not None:
            names, codes = np.unique(records.splits, return_inverse=True)
            chosen = {str(name): places[codes == code] for code, name in enumerate(names)}
            divisions = [(n, records.values.take(number_array(at)), at) for n, at in chosen.items()]
        for name, values, at in divisions:
            (self._writers.get(name) or self._open(name)).write_batch(values)
            if one_to_one:
                self._log.wrote_rows(inputs[at], name, values)
            else:
                self._log.wrote_group(inputs[0], inputs[-1], name, values)
            if self._is_ranked:
                ranks = (
                    self._ranked + at if self.split_column else inputs[at * len(inputs) // count]
                )
                self._ranks[name].frombytes(ranks.astype(np.int64).tobytes())
        self._ranked += count

    def _add_schema(self, schema: Schema | None) -> None:
        if schema is None:
            self._opaque = True
        else:
            self.features.add_schema(schema)

    def _open(self, split: str | None) -> PartSink:
        if self.split_column is not None:
            self.split_column.check_count([*self._writers, split])
        task = self._task
        self._writers[split] = self._stages[0].open_sink(self._job, task.name, task.number, split)
        return self._writers[split]

    def finish(self, result: TaskResult) -> None:
        """Close the parts, and note them and their schema in `result`."""
        self._write_held()
        task = self._task
        for split, writer in self._writers.items():
            ranks = self._ranks[split]
            for at, part in enumerate(writer.finish()):
                part = part._replace(task=task.number, continues=task.continues and not at)
                if self._is_ranked:
                    mine, ranks = ranks[: part.shard.records], ranks[part.shard.records :]
                    result.side_files.append(write_side_file(self._job, task.name, [bytes(mine)]))
                    part = part._replace(ranks=result.side_files[-1].name)
                result.parts.append(part)
        result.has_records = bool(result.parts)
        result.opaque = self._opaque
        result.label_counts = self.trace.counts if self.trace else {}
        if (schema := self.features.schema()) is not None:
            schema = self._declared.restore(schema) if self._declared else schema
            result.schema = rounded = round_schema(schema, self._job.options.float32)
            result.narrowed = [name for name in schema if rounded[name] != schema[name]]

    def discard(self) -> None:
        for writer in self._writers.values():
            writer.discard()
