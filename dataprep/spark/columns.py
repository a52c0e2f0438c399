"""Arrow columns in the types that Spark has, with the same values."""

from __future__ import annotations

import pyarrow as pa
from pyspark.sql import Column, functions
from pyspark.sql.types import ArrayType, DataType, DecimalType, DoubleType, StructField, StructType

from dataprep.spark import private
from readers.arrow.casts import cast_exactly
from readers.errors import DataprepError
from readers.tables.base import check_columns

_WIDEST_DECIMAL = 38
_WIDER = {
    pa.uint8(): pa.int16(),
    pa.uint16(): pa.int32(),
    pa.uint32(): pa.int64(),
    pa.uint64(): pa.decimal128(20, 0),
    pa.float16(): pa.float32(),
    pa.date64(): pa.date32(),
}


def spark_schema(schema: pa.Schema) -> StructType:
    return private.from_arrow_schema(pa.schema({f.name: _nearest(f.type) for f in schema}))


def arrow_schema(schema: StructType) -> pa.Schema:
    return private.to_arrow_schema(schema)


def column(name: str) -> Column:
    """By its whole name, dots included."""
    return functions.col("`" + name.replace("`", "``") + "`")


def without_decimals(kind: DataType) -> DataType:
    if isinstance(kind, ArrayType):
        return ArrayType(without_decimals(kind.elementType), kind.containsNull)
    return DoubleType() if isinstance(kind, DecimalType) else kind


def is_vector(field: StructField) -> bool:
    return field.dataType.simpleString() == "vector"


def plain_column(field: StructField, *, sparse: bool = False) -> Column:
    """An ML vector becomes an array or, with `sparse`, a struct of size, indices and values."""
    vector = column(field.name)
    if not is_vector(field):
        return vector
    if sparse:
        stored = functions.unwrap_udt(vector)
        every = functions.transform(stored["values"], lambda _, index: index)
        plain = functions.struct(
            functions.coalesce(stored["size"], functions.size(stored["values"])).alias("size"),
            functions.coalesce(stored["indices"], every).alias("indices"),
            stored["values"].alias("values"),
        )
    else:
        from pyspark.ml.functions import vector_to_array

        plain = vector_to_array(vector)
    return functions.when(vector.isNotNull(), plain)


def fit_batch(batch: pa.RecordBatch, schema: pa.Schema) -> pa.RecordBatch:
    """The columns that `schema` names, in its types."""
    check_columns(schema.names, batch.schema.names)
    columns = []
    for field in schema:
        source = batch.column(field.name)
        if isinstance(source, pa.ExtensionArray):
            source = source.storage
        fitted = cast_exactly(source, field.type)
        if fitted is None or (fitted.null_count and not field.nullable):
            raise DataprepError(
                f"Column {field.name!r} is {source.type}, and Spark's {field.type} can't hold all "
                "its values. Give it another type in a schema: a time as BIGINT or STRING "
                "keeps its nanoseconds."
            )
        columns.append(fitted)
    return pa.RecordBatch.from_arrays(columns, schema=schema)


def _nearest(kind: pa.DataType) -> pa.DataType:
    if isinstance(kind, pa.BaseExtensionType):
        return _nearest(kind.storage_type)
    if pa.types.is_map(kind):
        return pa.map_(_nearest(kind.key_type), _nearest(kind.item_type))
    if isinstance(kind, pa.ListType | pa.LargeListType | pa.FixedSizeListType):
        return pa.list_(_nearest(kind.value_type))
    if pa.types.is_struct(kind):
        return pa.struct({field.name: _nearest(field.type) for field in kind})
    if pa.types.is_time(kind) or (pa.types.is_decimal(kind) and kind.precision > _WIDEST_DECIMAL):
        return pa.string()
    return _WIDER.get(kind, kind)
