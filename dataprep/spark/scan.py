"""Reads any reader's tasks as the partitions of a DataFrame, on every supported version of Spark.

A `Scan` knows the DataFrame's schema, and how to read one task as Arrow batches. Both
`read_dataframe` and the data sources of `spark.read.format` are built on it.
"""

from __future__ import annotations

import functools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import pyarrow as pa
from pyspark.sql import DataFrame, SparkSession
from pyspark.sql.types import StructType

from dataprep.encoding.columns import schema_of
from dataprep.spark import private, sequences
from dataprep.spark.backend import backend_of
from dataprep.spark.columns import arrow_schema, fit_batch, spark_schema
from dataprep.spark.paths import DefaultFileSystem
from readers.base import Reader, Task
from readers.errors import DataprepError
from readers.examples import decode_batch, infer_schema
from readers.examples.annexes import with_annexes
from readers.examples.errors import RowError
from readers.examples.features import ParsedExamples
from readers.files.base import FileReader
from readers.io.sources import source_list
from readers.options import check_integer, parse_list
from readers.registry import Source, open_reader
from readers.schema import Schema, merge_schemas
from readers.tables.base import check_columns

SAMPLE_RECORDS = 10_000

_RAW_REMEDY = 'To read the records as bytes, pass raw=True, or .option("raw", True).'
_SAMPLE_REMEDY = "Raise the option sample_records, or name the columns in a schema."
_SHARDS_SAMPLED = 16


def read_dataframe(
    spark: SparkSession,
    data: Source,
    *,
    columns: Sequence[str] | str | None = None,
    schema: StructType | str | None = None,
    raw: bool = False,
    records_per_task: int | None = None,
    sample_records: int = SAMPLE_RECORDS,
    **options: Any,
) -> DataFrame:
    r"""Read a dataset, a folder of shards or a table as a Spark DataFrame.

    Each of the reader's tasks becomes one partition, which an executor reads. The DataFrame stays
    on the version of the data that this call finds.

    Args:
        spark: The session to make the DataFrame in.
        data: A dataset, a split, a shard, a glob, a table's files or folder, an `odps://` URL, a
            list of one kind of those, or a reader. On Spark Connect a path can't be relative.
        columns: The columns to read, as a list or as "a,b". By default all are read.
        schema: The columns to read and their types, as a `StructType` or as "id int, name string".
        raw: Whether to return the undecoded records, in one binary column named "record".
        records_per_task: The number of records in a partition. By default a partition is one shard,
            or some tens of megabytes of a table.
        sample_records: The number of records to infer the schema from, for shards that have no
            manifest.
        **options: Keywords for `readers.open_reader`, such as `split`.

    Returns:
        The DataFrame. Its rows are read only when Spark runs an action on it.

    Raises:
        DataprepError: The data can't be opened or holds files instead of rows, a column is unknown,
            `raw` is set for a table, or `columns` is given with `schema` or `raw`.

    Example:
        >>> import pathlib, dataprep
        >>> from pyspark.sql import SparkSession
        >>> _ = pathlib.Path("pets.csv").write_text("kind,kg\ncat,4\ndog,21\n")
        >>> spark = SparkSession.builder.getOrCreate()
        >>> dataprep.read_dataframe(spark, "pets.csv", columns=["kg"]).collect()
        [Row(kg=4), Row(kg=21)]
    """
    check_integer("sample_records", sample_records, least=1)
    if columns is not None and (raw or schema is not None):
        raise DataprepError("`columns` can't go with `schema` or `raw`, which name the columns.")
    if not hasattr(data, "read_records"):
        sources = list(map(DefaultFileSystem.of(spark).resolve, source_list(data)))
        data = sources[0] if len(sources) == 1 else sources
    reader = open_reader(data, **options)
    if isinstance(reader, FileReader):
        raise DataprepError(f"{data} holds files, not rows or records. Convert it first.")
    is_table = reader.metadata.arrow_schema is not None
    if is_table and raw:
        raise DataprepError(f"{data} is a table, which has no raw records. Leave `raw` out.")
    if is_table and columns is not None and not isinstance(data, Reader):
        reader = open_reader(data, columns=columns, **options)
    scan = Scan(reader, columns) if is_table else ExampleScan(reader, columns, sample_records)
    scan = RawScan(reader) if raw else scan
    if isinstance(schema, str):
        schema = spark.createDataFrame([], schema).schema
    schema = schema or scan.schema()
    tasks = list(reader.tasks(records_per_task))
    backend = backend_of(spark)
    backend.check_paths(task.shard_name for task in tasks)
    sent = backend.share((scan, arrow_schema(schema), tasks))

    def read(batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        scan, wanted, tasks = sent.value
        for batch in batches:
            for number in batch[0].to_pylist():
                yield from scan.read(tasks[number], wanted)

    with private.without_pandas_warning():
        return spark.range(0, len(tasks), 1, len(tasks) or 1).mapInArrow(read, schema)


@dataclass
class Scan:
    """Reads a table for Spark. The subclasses read shards of records.

    The driver calls `schema`, unless the user gave one, and then pickles the scan. The executors
    call `read`.
    """

    reader: Reader
    columns: Sequence[str] | str | None = None

    def schema(self) -> StructType:
        """Return the DataFrame's schema: the chosen columns, or all of them, in Spark's types."""
        schema = spark_schema(self._all_columns())
        names = parse_list(self.columns or schema.names)
        check_columns(names, schema.names)
        return StructType([schema[name] for name in names])

    def read(self, task: Task, schema: pa.Schema) -> Iterator[pa.RecordBatch]:
        """Yield one task's rows as batches that have exactly the columns and types of `schema`."""
        return (fit_batch(batch, schema) for batch in self._rows(task, schema))

    def _all_columns(self) -> pa.Schema:
        return self.reader.metadata.arrow_schema

    def _rows(self, task: Task, schema: pa.Schema) -> Iterator[pa.RecordBatch]:
        return self.reader.read_batches(task)


class _RecordScan(Scan):
    """A scan of shards, which can add the keys of their `key=value` folders as columns.

    Spark's `partitionBy` moves columns out of the records and into the names of such folders.
    """

    @functools.cached_property
    def _folder_keys(self) -> dict[str, dict[str, pa.Scalar]]:
        """Each shard's folder keys, typed so that a key has the same type in every shard."""
        values: dict[str, dict[str, int | str | None]] = getattr(
            self.reader, "folder_values", dict
        )()
        names = dict.fromkeys(name for keys in values.values() for name in keys)
        columns = {name: pa.array(keys.get(name) for keys in values.values()) for name in names}
        return {
            shard: {name: column[row] for name, column in columns.items()}
            for row, shard in enumerate(values)
        }

    def _key_types(self) -> dict[str, pa.DataType]:
        keys = next(iter(self._folder_keys.values()), {})
        return {name: pa.string() if v.type == pa.null() else v.type for name, v in keys.items()}

    def _with_keys(self, task: Task, columns: dict[str, pa.Array], rows: int) -> pa.RecordBatch:
        """Build a batch of `columns` and of the folder keys of the task's shard."""
        keys = self._folder_keys.get(task.shard_name, {})
        return pa.record_batch({name: pa.repeat(v, rows) for name, v in keys.items()} | columns)


@dataclass
class RawScan(_RecordScan):
    """Reads undecoded records into the binary column `name`, and the folder keys if `with_keys`."""

    name: str = "record"
    with_keys: bool = False

    def _all_columns(self) -> pa.Schema:
        return pa.schema({self.name: pa.binary(), **(self._key_types() if self.with_keys else {})})

    def _rows(self, task: Task, schema: pa.Schema) -> Iterator[pa.RecordBatch]:
        for records in self.reader.read_batches(task):
            yield self._with_keys(task, {self.name: records}, len(records))


@dataclass
class ExampleScan(_RecordScan):
    """Decodes Examples into columns.

    The features are those of the manifest. With no manifest they are those of the user's schema, or
    else are inferred from a sample of the records.

    Attributes:
        sample_records: The number of records in that sample.
        as_text: Whether to read the sample's bytes features as strings, as spark-tfrecord does.
    """

    sample_records: int = SAMPLE_RECORDS
    as_text: bool = False
    _sampled: Schema | None = None

    def _all_columns(self) -> pa.Schema:
        if (features := self.reader.metadata.schema) is None:
            features = self._sampled = {
                name: replace(f, dtype="string") if self.as_text and f.kind == "bytes" else f
                for name, f in sample_schema(self.reader, self.sample_records).items()
            }
        own = decode_batch([], features).schema
        keys = [key for key in self._key_types().items() if key[0] not in own.names]
        return pa.schema([*own, *keys])

    def _rows(self, task: Task, schema: pa.Schema) -> Iterator[pa.RecordBatch]:
        start = task.start
        for records in self.reader.read_batches(task):
            try:
                columns = self._decode(records, schema)
            except RowError as error:
                remedy = _SAMPLE_REMEDY if self._sampled else ""
                raise DataprepError(
                    f"{task.shard_name}: record {start + error.row}: {error} {remedy}".strip()
                ) from None
            if self._sampled and not self.columns:
                examples = ParsedExamples(records)
                names = infer_schema(records) if examples.sequences else examples.names
                for name in set(names) - set(with_annexes(self._sampled)):
                    raise DataprepError(
                        f"{task.shard_name} has the feature {name!r}, which the records that "
                        f"were sampled for the schema lack. {_SAMPLE_REMEDY}"
                    )
            start += len(records)
            yield self._with_keys(task, columns, len(records))

    def _decode(self, records: pa.Array, schema: pa.Schema) -> dict[str, pa.Array]:
        if (known := self.reader.metadata.schema or self._sampled) is None:
            stored = pa.schema(field for field in schema if field.name not in self._key_types())
            if ParsedExamples(records).sequences:
                return sequences.decode(records, stored)
            known = schema_of(stored)
        wanted = {n: f for n, f in known.items() if (f.path[0] if f.path else n) in schema.names}
        batch = decode_batch(records, wanted)
        return dict(zip(batch.schema.names, batch.columns, strict=True))


def sample_schema(reader: Reader, records: int) -> Schema:
    """Infer the features of about `records` records, from the starts of evenly spaced shards."""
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
            "No record has a feature, so there are no columns. Name them in a schema. "
            + _RAW_REMEDY
        )
    return schema
