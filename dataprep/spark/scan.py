"""Any reader's tasks as the partitions of a DataFrame."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence

import pyarrow as pa
from pyspark.sql.datasource import DataSourceReader, InputPartition
from pyspark.sql.types import StructType

from dataprep.encoding.columns import schema_of
from dataprep.spark.columns import arrow_schema, fit_batch
from readers.base import Reader, Task
from readers.errors import DataprepError
from readers.examples import decode_batch, infer_schema
from readers.examples.errors import RowError
from readers.examples.features import Examples
from readers.schema import Schema, merge_schemas

RAW_SCHEMA = pa.schema({"record": pa.binary()})

_RAW_REMEDY = 'To read the records as bytes, add .option("raw", True).'
_SAMPLE_REMEDY = 'Raise .option("sample_records", N), or name the columns with .schema(...).'
_SHARDS_SAMPLED = 16


class Scan(DataSourceReader):
    """Serves a reader of rows."""

    def __init__(self, reader: Reader, schema: StructType, records_per_task: int | None) -> None:
        self._reader, self._schema = reader, arrow_schema(schema)
        self._records_per_task = records_per_task

    def partitions(self) -> Sequence[InputPartition]:
        return [InputPartition(task) for task in self._reader.tasks(self._records_per_task)]

    def read(self, partition: InputPartition) -> Iterator[pa.RecordBatch]:
        if partition.value is not None:  # Spark makes one up when there is no task.
            for batch in self._rows(partition.value):
                yield fit_batch(batch, self._schema)

    def _rows(self, task: Task) -> Iterator[pa.RecordBatch]:
        return self._reader.read_batches(task)


class RawScan(Scan):
    def _rows(self, task: Task) -> Iterator[pa.RecordBatch]:
        for records in self._reader.read_batches(task):
            yield pa.RecordBatch.from_arrays([records], RAW_SCHEMA.names)


class ExampleScan(Scan):
    """Decodes Examples by the manifest's schema, the `sampled` one, or else the DataFrame's.

    With `whole`, a feature that the sample didn't show is an error and not left out.
    """

    def __init__(
        self,
        reader: Reader,
        schema: StructType,
        records_per_task: int | None,
        sampled: Schema | None,
        whole: bool,
    ) -> None:
        super().__init__(reader, schema, records_per_task)
        known = reader.metadata.schema or sampled or schema_of(self._schema)
        self._features = {
            name: feature
            for name, feature in known.items()
            if (feature.path[0] if feature.path else name) in schema.names
        }
        self._is_sampled, self._whole = sampled is not None, whole

    def _rows(self, task: Task) -> Iterator[pa.RecordBatch]:
        start = task.start
        for records in self._reader.read_batches(task):
            try:
                batch = decode_batch(records, self._features)
            except RowError as error:
                remedy = _SAMPLE_REMEDY if self._is_sampled else ""
                raise DataprepError(
                    f"{task.shard_name}: record {start + error.row}: {error} {remedy}".strip()
                ) from None
            if self._is_sampled and self._whole:
                for name in set(Examples(records).names) - set(self._features):
                    raise DataprepError(
                        f"{task.shard_name} has the feature {name!r}, which the records that "
                        f"were sampled for the schema lack. {_SAMPLE_REMEDY}"
                    )
            start += len(records)
            yield batch


def sample_schema(reader: Reader, records: int) -> Schema:
    """The features of about this many records, from the starts of shards all over the data."""
    shards = [task for task in reader.tasks() if task.end > task.start]
    if records < sum(task.end - task.start for task in shards):
        shards = shards[:: -(-len(shards) // _SHARDS_SAMPLED)]
        records = -(-records // len(shards))
    schemas = []
    for shard in shards:
        task = Task(shard.shard_name, shard.start, min(shard.end, shard.start + records))
        try:
            found = map(infer_schema, reader.read_batches(task))
            schemas.append(functools.reduce(merge_schemas, found))
        except RowError as error:
            raise DataprepError(f"{task.shard_name}: {error} {_RAW_REMEDY}") from None
    schema = functools.reduce(merge_schemas, schemas) if schemas else {}
    if not schema:
        raise DataprepError(
            "No record has a feature, so there are no columns. Name them with .schema(...). "
            + _RAW_REMEDY
        )
    return schema
