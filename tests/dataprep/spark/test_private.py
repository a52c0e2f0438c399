"""What we rely on in pyspark's private names. Those that need a session are in test_dataframes."""

import pyarrow as pa
import pyspark
import pytest
from pyspark.sql.pandas import types

from dataprep.spark import private
from readers.errors import DataprepError


def test_schemas_convert_both_ways_with_times_in_utc():
    schema = pa.schema({"at": pa.timestamp("us", "UTC"), "ids": pa.list_(pa.int32())})
    converted = private.from_arrow_schema(schema)
    assert converted.simpleString() == "struct<at:timestamp,ids:array<int>>"
    assert private.to_arrow_schema(converted) == schema


@pytest.mark.parametrize(
    ("home", "name", "use"),
    [
        (pyspark.SparkContext, "_active_spark_context", private.active_context),
        (pyspark.SparkContext, "_ensure_initialized", private.start_jvm),
        (types, "to_arrow_schema", lambda: private.to_arrow_schema(None)),
        (types, "from_arrow_schema", lambda: private.from_arrow_schema(None)),
    ],
)
def test_a_name_that_is_gone_is_named(monkeypatch, home, name, use):
    monkeypatch.delattr(home, name)
    with pytest.raises(DataprepError, match=f"pyspark {pyspark.__version__} lacks .*{name}"):
        use()


def test_the_pandas_warning_is_the_one_that_we_hide(monkeypatch, recwarn):
    from pyspark.sql.pandas.utils import require_minimum_pandas_version

    monkeypatch.delenv("DATAPREP_DEBUG", raising=False)
    with private.without_pandas_warning():
        require_minimum_pandas_version()
    assert not [warning for warning in recwarn if "PySpark" in str(warning.message)]
