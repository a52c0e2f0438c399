"""Tables of every Arrow type go through `convert` and `export` unchanged, with default options."""

import base64
import datetime
import decimal
import random
import tempfile
import uuid
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest
from hypothesis import HealthCheck, Phase, given, settings

import dataprep
from readers import DataprepError
from tests.dataprep.encoding import arrow_tables
from tests.inline import inline  # noqa: F401


def write_arrow(path, table):
    with pa.ipc.new_stream(path, table.schema) as writer:
        for batch in table.to_batches():
            writer.write_batch(batch.slice(0, 0))
            writer.write_batch(batch)
    return path


def through_a_dataset(table, **options):
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        dataprep.convert(
            write_arrow(folder / "t.arrow", table), folder / "out", sync=False, **options
        )
        dataprep.export(folder / "out", folder / "t.parquet", workers=1)
        # pyarrow 19 forgets the types inside a map when it reads Parquet.
        declared = pq.read_metadata(folder / "t.parquet").metadata[b"ARROW:schema"]
        schema = pa.ipc.read_schema(pa.py_buffer(base64.b64decode(declared)))
        table = pq.read_table(folder / "t.parquet")
        return table if table.schema == schema else table.cast(schema)


def assert_same(after, before):
    # As text, NaN equals NaN and 0.0 differs from -0.0.
    assert repr(after.to_pylist()) == repr(before.to_pylist())


@pytest.mark.skipif(pa.__version__ < "20", reason="its Parquet has no null lists of a fixed size")
@settings(
    max_examples=40,
    deadline=None,
    derandomize=True,
    phases=[Phase.generate],
    suppress_health_check=list(HealthCheck),
)
@given(arrow_tables.tables())
def test_random_tables_come_back(drawn):
    assert_same(through_a_dataset(drawn[0]), drawn[0])


@pytest.mark.parametrize(
    "nest",
    [lambda t: t, pa.large_list, pa.list_view, lambda t: pa.map_(pa.int32(), pa.struct({"x": t}))],
)
def test_every_plain_type_comes_back_with_its_nulls(nest):
    schema = pa.schema((f"c{i}", nest(t)) for i, t in enumerate(arrow_tables.PLAIN_TYPES))
    table, _ = arrow_tables.table_of(schema, random.Random(1), 30)
    assert all(column.null_count for column in table.columns)
    assert_same(through_a_dataset(table), table)


def test_encoded_and_rare_types_come_back():
    views = pa.array(["a long text that lies outside its view", None, "b"], pa.string_view())
    table = pa.table(
        {
            "id": ["a", "b", "c"],
            "runs": pc.run_end_encode(pa.array([0.1, 0.1, None])),
            "polars": pa.DictionaryArray.from_arrays(pa.array([2, None, 0], pa.uint32()), views),
            "lists": pa.array([[0.1], None, []], pa.large_list_view(pa.float64())),
            "date": pa.array([datetime.date(2020, 1, 2), None, None], pa.date64()),
            "decimal": pa.array([decimal.Decimal("1.50"), None, None], pa.decimal128(5, 2)),
        }
    )
    assert_same(through_a_dataset(table), table)
    assert_same(through_a_dataset(table, split="all=1", split_key="id"), table)
    ids = pa.array([uuid.UUID(int=7).bytes, None], pa.uuid())
    assert through_a_dataset(pa.table({"a": ids}))["a"].to_pylist() == ids.storage.to_pylist()


@pytest.mark.slow  # In a worker, a crash is a failure and not the end of the tests.
@pytest.mark.parametrize("nested", [False, True])
def test_a_union_is_refused_even_after_an_empty_batch(tmp_path, nested):
    union = pa.UnionArray.from_sparse(
        pa.array([0, 1], pa.int8()), [pa.array([1, 2]), pa.array(["a", "b"])]
    )
    column = pa.StructArray.from_arrays([union], ["x"]) if nested else union
    source = write_arrow(tmp_path / "u.arrow", pa.table({"u": column, "n": [1, 2]}))
    with pytest.raises(DataprepError, match=r"Column 'u(\.x)?' has the type sparse_union"):
        dataprep.convert(source, tmp_path / "out", workers=1)
    assert dataprep.convert(source, tmp_path / "other", workers=1, columns="n").records == 2
