import datetime
import decimal
import random
import struct
import subprocess
import sys

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings

from dataprep.encoding.columns import encode_batch, schema_of
from readers import DataprepError, Feature
from readers.examples import decode_batch, decode_numpy
from readers.schema import merge_schemas, schema_from_json, schema_to_json
from tests.dataprep.encoding import arrow_tables
from tests.readers.examples.protos import parse


def features_of(column, **options):
    records = encode_batch(pa.table({"a": column}), **options).records
    return [parse(record) for record in records.to_pylist()]


def round_trip(column, **options):
    encoded = encode_batch(pa.table({"a": column}), **options)
    return decode_batch(encoded.records, encoded.schema)["a"]


def refusal(column, **options):
    with pytest.raises(DataprepError) as caught:
        encode_batch(pa.table({"a": column}), **options)
    return caught.value


def expected_features(schema, row):
    return {
        name: feature
        for field in schema
        for name, feature in arrow_tables.stored(field.name, field.type, row[field.name]).items()
    }


def same(a, b):
    """Equality under which NaN equals NaN, and 0.0 differs from -0.0."""
    return repr(a) == repr(b)


@settings(max_examples=300)
@given(arrow_tables.tables())
def test_protobuf_reads_the_expected_values(drawn):
    table, rows = drawn
    encoded = encode_batch(table)
    for record, row in zip(encoded.records.to_pylist(), rows, strict=True):
        found = {name: one for name, one in parse(record).items() if not name.endswith("#rest")}
        assert same(sorted(found.items()), sorted(expected_features(table.schema, row).items()))
        assert all(encoded.schema[name].kind == kind for name, (kind, _) in found.items())


@settings(max_examples=300)
@given(arrow_tables.tables())
def test_tables_come_back_whatever_their_batches(drawn):
    table, _ = drawn
    whole = encode_batch(table)
    halves = [encode_batch(half) for half in (table[:2], table[2:])]
    assert pa.concat_arrays([half.records for half in halves]) == whole.records
    schema = schema_from_json(schema_to_json(merge_schemas(*(half.schema for half in halves))))
    assert schema == whole.schema
    decoded = decode_batch(whole.records, schema)
    decoded.validate(full=True)
    assert same(decoded.to_pylist(), table.to_pylist())
    assert decoded.schema == decode_batch([], schema_of(table.schema)).schema
    assert all(len(array) == len(table) for array in decode_numpy(whole.records, schema).values())


@pytest.mark.slow
def test_tensorflow_parses_every_type():
    import tensorflow as tf

    dtypes = {"int64": tf.int64, "float": tf.float32, "bytes": tf.string, None: tf.int64}
    nestings = [
        lambda t: t,
        pa.list_,
        lambda t: pa.list_(t, 2),
        lambda t: pa.map_(pa.string(), pa.struct({"x": pa.large_list(t)})),
    ]
    for seed, nest in enumerate(nestings):
        schema = pa.schema((f"c{i}", nest(t)) for i, t in enumerate(arrow_tables.PLAIN_TYPES))
        table, rows = arrow_tables.table_of(schema, random.Random(seed), 40)
        encoded = encode_batch(table)
        spec = {name: tf.io.RaggedFeature(dtypes[f.kind]) for name, f in encoded.schema.items()}
        expected = [expected_features(schema, row) for row in rows]
        for name, parsed in tf.io.parse_example(encoded.records.to_pylist(), spec).items():
            assert same(parsed.to_list(), [row.get(name, (None, []))[1] for row in expected])

    nested = [[[[1, 2], []], [[3]]], [], [[], [[4, 5, 6]]]]
    lengths = map(tf.io.RaggedFeature.RowLengths, ["a.row_lengths", "a.row_lengths_2"])
    spec = {"a": tf.io.RaggedFeature(tf.int64, partitions=list(lengths))}
    records = encode_batch(pa.table({"a": nested})).records.to_pylist()
    assert tf.io.parse_example(records, spec)["a"].to_list() == nested

    records = encode_batch(pa.table({"a": [0.1, 1e300]}), exact=["a"]).records.to_pylist()
    raw = tf.io.parse_example(records, {"a": tf.io.FixedLenFeature([], tf.string)})["a"]
    assert tf.io.decode_raw(raw, tf.float64).numpy().tolist() == [[0.1], [1e300]]


def test_the_outside_parquet_files_come_back_as_pyarrow_reads_them(shared_data):
    files = sorted((shared_data / "parquet").glob("*.parquet"))
    assert len(files) == 9
    for file in files:
        table = pq.read_table(file)
        encoded = encode_batch(table)
        assert len([parse(record) for record in encoded.records.to_pylist()]) == len(table)
        assert same(decode_batch(encoded.records, encoded.schema).to_pylist(), table.to_pylist())


@pytest.mark.parametrize("declared", arrow_tables.PLAIN_TYPES, ids=str)
def test_a_column_with_no_values_keeps_its_type(declared):
    plain = str(getattr(declared, "value_type", declared))
    plain = plain.removeprefix("large_").removesuffix("_view")
    assert features_of(pa.nulls(2, declared)) == [{}, {}]
    assert str(round_trip(pa.nulls(2, declared)).type) == plain
    assert str(round_trip(pa.array([[], []], pa.list_(declared))).type.value_type) == plain


def test_every_length_of_value_and_name():
    sizes = [*range(300), 1023, 1024, *range(16_360, 16_390), 2**21]
    for name in ("", "n" * 120, "é" * 200):
        for limit in (8, 64, 128, 1024, 2**22):
            values = [b"x" * size for size in sizes if size < limit]
            records = encode_batch(pa.table({name: values, "z": range(len(values))})).records
            expected = [{name: ("bytes", [v]), "z": ("int64", [i])} for i, v in enumerate(values)]
            assert [parse(record) for record in records.to_pylist()] == expected


def test_a_large_batch_keeps_its_order_and_names_the_row_of_an_error():
    count = 30_000
    numbers = np.arange(count, dtype=np.uint64) ** 4
    text = [None if i % 7 == 0 else f"{i}," * (i % 9) for i in range(count)]
    table = pa.table({"a": numbers, "b": text})
    encoded = encode_batch(table)
    assert pa.table(decode_batch(encoded.records, encoded.schema)) == table
    numbers[29_000] = 2**63
    assert refusal(numbers).row == 29_000


def test_long_lists_of_integers_of_every_size():
    numbers = np.random.default_rng(0).integers(-(2**62), 2**63, 50_000) >> np.arange(50_000) % 64
    rows = [numbers[:40_000].tolist(), numbers[40_000:].tolist()]
    assert features_of(rows) == [{"a": ("int64", row)} for row in rows]


def test_values_that_would_change_are_refused_unless_exact():
    huge = pa.array([[1], None, [2, 2**64 - 1]], pa.list_(pa.uint64()))
    error = refusal(huge)
    assert error.row == 2
    assert "'a' has the value 18446744073709551615" in str(error)
    assert "--exact a" in str(error)
    assert round_trip(huge, exact=["a"]) == huge

    error = refusal(pa.array([{"b": 1.0}, {"b": 1e39}]), float32=["a"])
    assert error.row == 1
    assert "'a.b' has the value 1e+39" in str(error)
    assert features_of([{"b": 1e39}], exact=["a.b"]) == [
        {"a.b": ("bytes", [struct.pack("<d", 1e39)])}
    ]


def test_what_a_null_covers_is_neither_stored_nor_refused():
    valid = pa.py_buffer(b"\x02")
    numbers = pa.Array.from_buffers(pa.float64(), 2, [valid, pa.array([1e300, 1.0]).buffers()[1]])
    assert features_of(numbers) == [{}, {"a": ("float", [1.0])}]
    text = pa.Array.from_buffers(pa.string(), 2, [valid, *pa.array(["x" * 99, "y"]).buffers()[1:]])
    assert features_of(text) == [{}, {"a": ("bytes", [b"y"])}]
    lists = pa.ListArray.from_arrays([0, 2, 3], [1, 2, 3], mask=pa.array([True, False]))
    assert features_of(lists) == [{}, {"a": ("int64", [3])}]


def test_dates_are_days_and_timestamps_are_utc_ticks():
    day = datetime.date(1969, 12, 30)
    assert features_of(pa.array([day], pa.date64())) == [{"a": ("int64", [-2])}]
    assert "time of day" in str(refusal(pa.array([5]).view(pa.date64())))
    noon = datetime.datetime(1970, 1, 1, 12, tzinfo=datetime.timezone(datetime.timedelta(hours=2)))
    column = pa.array([noon], pa.timestamp("ns", "+02:00"))
    assert features_of(column) == [{"a": ("int64", [36_000 * 10**9])}]
    assert round_trip(column) == column


def test_tensors_are_flattened_and_keep_their_shape():
    images = np.arange(48, dtype=np.uint8).reshape(2, 2, 3, 4)
    column = pa.FixedShapeTensorArray.from_numpy_ndarray(images)
    encoded = encode_batch(pa.table({"a": column}))
    assert encoded.schema == {"a": Feature("int64", "uint8", (2, 3, 4))}
    assert features_of(column) == [{"a": ("int64", one.ravel().tolist())} for one in images]
    assert np.array_equal(round_trip(column).to_numpy_ndarray(), images)
    assert np.array_equal(decode_numpy(encoded.records, encoded.schema)["a"], images)
    permuted = pa.FixedShapeTensorArray.from_numpy_ndarray(images.transpose(0, 3, 1, 2))
    assert "permuted axes" in str(refusal(permuted))


def test_nested_fixed_lists_are_arrays():
    matrix = pa.list_(pa.list_(pa.int8(), 2), 2)
    column = pa.array([[[1, 2], [3, None]], None], matrix)
    assert round_trip(column).type == pa.fixed_shape_tensor(pa.int8(), (2, 2))
    assert round_trip(column).to_pylist() == [[1, 2, 3, None], None]
    assert "a whole row is null" in str(refusal(pa.array([[[1, 2], None]], matrix)))


def test_encodings_and_extensions_are_stored_as_their_values():
    runs = pa.RunEndEncodedArray.from_arrays([2, 3], ["x", None])
    assert round_trip(runs).to_pylist() == ["x", "x", None]
    coded = pa.DictionaryArray.from_arrays([1, None, 0], [None, 7])
    assert round_trip(coded).to_pylist() == [7, None, None]
    assert round_trip(pa.array([b"0" * 16], pa.uuid())).to_pylist() == [b"0" * 16]


def test_records_encoded_one_by_one_decode_with_their_merged_schema():
    """A hook's dicts are typed record by record, so nulls and empty lists come untyped."""
    values = [
        {"boxes": [], "price": decimal.Decimal("1.5")},
        {"boxes": [{"x": None, "tags": []}], "price": None},
        {"boxes": [None], "price": decimal.Decimal("100.25")},
        {"boxes": [{"x": 1, "tags": ["a", None]}], "price": decimal.Decimal("0.125")},
    ]
    singles = [encode_batch(pa.table({"a": [value]})) for value in values]
    for ordered in (singles, singles[::-1]):
        schema = ordered[0].schema
        for single in ordered[1:]:
            schema = merge_schemas(schema, single.schema)
        records = pa.concat_arrays([single.records for single in singles])
        assert decode_batch(records, schema)["a"].to_pylist() == values


def test_a_column_that_is_plain_here_and_a_struct_there_is_not_read_as_one_of_them():
    plain, nested = (encode_batch(pa.table({"a": [value]})) for value in (1, {"b": 2}))
    with pytest.raises(DataprepError, match="nested differently"):
        decode_batch(plain.records, merge_schemas(plain.schema, nested.schema))


@pytest.mark.parametrize(
    ("names", "columns", "feature"),
    [
        (["a", "a"], [[1], [2]], "a"),
        (["a", "a.b"], [[{"b": 1}], [2]], "a.b"),
        (["a.mask", "a"], [[1], [[None, 1]]], "a.mask"),
    ],
)
def test_two_columns_never_share_a_feature(names, columns, feature):
    with pytest.raises(DataprepError, match=f"both be stored as the feature '{feature}'"):
        encode_batch(pa.table(columns, names))


def test_unsupported_types_are_refused_by_name():
    union = pa.UnionArray.from_sparse(pa.array([0], pa.int8()), [pa.array([1])])
    for column in (union, pa.array([(1, 2, 3)], pa.month_day_nano_interval()), pa.array([{}])):
        assert "Column 'a' has the type" in str(refusal(column))
    deep = 1
    for _ in range(70):
        deep = [deep]
    assert "nests more than 64" in str(refusal([deep]))


def test_rows_without_columns_are_still_records():
    encoded = encode_batch(pa.record_batch({"a": [1, 2]}).select([]))
    assert [parse(record) for record in encoded.records.to_pylist()] == [{}, {}]
    assert decode_batch(encoded.records, {}).num_rows == 2


def test_workers_are_spared_the_import_of_pandas():
    script = """if True:
        import io, sys, pyarrow.json
        from dataprep.encoding.columns import encode_batch
        from readers.examples import decode_batch, decode_numpy
        rows = b'{"a": "x", "b": [["y", null]], "c": {"d": 1.5}}\\n{}'
        records, schema = encode_batch(pyarrow.json.read_json(io.BytesIO(rows)))
        decode_batch(records, schema), decode_numpy(records, schema)
        sys.exit("pandas" in sys.modules)"""
    assert subprocess.run([sys.executable, "-c", script], timeout=120).returncode == 0
