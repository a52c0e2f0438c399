"""Converts schemas and columns between Arrow's types and Spark's, without changing a value."""

from __future__ import annotations

import pyarrow as pa
from pyspark.errors import PySparkTypeError
from pyspark.sql import Column, functions
from pyspark.sql.types import ArrayType, DataType, DecimalType, DoubleType, StructField, StructType

from dataprep.spark import private
from readers.arrow.casts import cast_exactly
from readers.errors import DataprepError
from readers.schema import MASK, Schema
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
    """Convert an Arrow schema to Spark's, with the nearest type for each one that Spark lacks."""
    return private.from_arrow_schema(
        pa.schema({f.name: _nearest_spark_type(f.type) for f in schema})
    )


def arrow_schema(schema: StructType) -> pa.Schema:
    """Convert a Spark schema to the schema of the Arrow batches that Spark sends and expects."""
    try:
        return private.to_arrow_schema(schema)
    except PySparkTypeError as error:
        raise DataprepError(f"{error} Cast that column, or leave it out.") from None


def column(name: str) -> Column:
    """Refer to a DataFrame's column by its literal name, even if that has dots or backticks."""
    return functions.col("`" + name.replace("`", "``") + "`")


def without_decimals(kind: DataType) -> DataType:
    """Replace decimals with doubles in a type, including those inside arrays."""
    if isinstance(kind, ArrayType):
        return ArrayType(without_decimals(kind.elementType), kind.containsNull)
    return DoubleType() if isinstance(kind, DecimalType) else kind


def is_vector(field: StructField) -> bool:
    """Return True if the field holds Spark ML vectors."""
    return field.dataType.simpleString() == "vector"


def plain_column(field: StructField, *, sparse: bool = False) -> Column:
    """Select a column in a form that Arrow can hold.

    An ML vector becomes an array or, with `sparse`, a struct of its size, indices and values. Any
    other column is unchanged.
    """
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


def refuse_masks(schema: Schema) -> None:
    """Refuse features for Spark's layout if they hold nulls that only a manifest could restore."""
    for name in (f.path[0] for f in schema.values() if f.path[-1:] == (MASK,)):
        raise DataprepError(
            f"Column {name!r} has a null inside an array, a map or a struct, which part files "
            "can't hold. Fill or filter those nulls, or write a dataset: leave recordType and "
            "partitionBy out, and choose a new folder."
        )


def fit_batch(batch: pa.RecordBatch, schema: pa.Schema) -> pa.RecordBatch:
    """Select the columns of `schema` and cast them to its types. Refuse a cast that loses data."""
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


def _nearest_spark_type(kind: pa.DataType) -> pa.DataType:
    """Return the Arrow type nearest to `kind` that Spark has an equivalent of."""
    if isinstance(kind, pa.BaseExtensionType):
        return _nearest_spark_type(kind.storage_type)
    if pa.types.is_map(kind):
        return pa.map_(_nearest_spark_type(kind.key_type), _nearest_spark_type(kind.item_type))
    if isinstance(kind, pa.ListType | pa.LargeListType | pa.FixedSizeListType):
        return pa.list_(_nearest_spark_type(kind.value_type))
    if pa.types.is_struct(kind):
        return pa.struct({field.name: _nearest_spark_type(field.type) for field in kind})
    if pa.types.is_time(kind) or (pa.types.is_decimal(kind) and kind.precision > _WIDEST_DECIMAL):
        return pa.string()
    return _WIDER.get(kind, kind)
