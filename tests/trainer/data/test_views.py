"""New data reaches a model in the types of its training data, exactly or not at all."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import dataprep
from readers import open_reader
from readers.errors import DataprepError
from trainer.data.views import declared_schema, in_trained_types, is_table

MOMENTS = pa.array([1_709_251_200_123, None, 5], pa.timestamp("ms"))


def opened(folder, name, columns, **conversion):
    """Open the columns as a table or, with options for `convert`, as a dataset."""
    pq.write_table(pa.table(columns), path := folder / f"{name}.parquet")
    if conversion:
        dataprep.convert(path, path := folder / name, **conversion)
    return open_reader(path)


def records(reader):
    return [record for task in reader.tasks() for record in reader.read_records(task)]


def in_unit(unit):
    times = MOMENTS.cast(pa.timestamp(unit))
    return {
        "t": times,
        "visits": pa.ListArray.from_arrays([0, 1, 1, 1], times),
        "last": pa.StructArray.from_arrays([times], ["at"]),
        "x": [0.1, 0.2, 0.3],
    }


@pytest.mark.parametrize("then", [{}, {"workers": 1}, {"workers": 1, "exact": "x"}], ids=str)
@pytest.mark.parametrize("now", [{}, {"workers": 1}], ids=str)
def test_data_comes_in_the_form_and_the_units_of_the_training(tmp_path, then, now):
    trained = opened(tmp_path, "then", in_unit("ns"), **then)
    schema, as_table = declared_schema(trained), is_table(trained)
    view = in_trained_types(
        opened(tmp_path, "now", in_unit("ms"), **now), schema, as_table=as_table
    )
    assert records(view) == records(trained)
    assert in_trained_types(trained, schema, as_table=as_table) is trained


def test_arrays_are_stored_and_columns_ordered_as_in_the_training(tmp_path):
    pixels = pa.FixedShapeTensorArray.from_numpy_ndarray(
        np.arange(12, dtype="uint8").reshape(2, 2, 3)
    )
    columns = {"a": pixels, "b": [1, 2]}
    raw = opened(tmp_path, "raw", columns, raw_arrays=True, workers=1)
    plain = opened(tmp_path, "plain", columns, workers=1)
    for trained, given in [(raw, plain), (plain, raw)]:
        view = in_trained_types(given, declared_schema(trained), as_table=False)
        assert records(view) == records(trained)
    turned = opened(tmp_path, "turned", {"c": [0, 0], "b": [1, 2], "a": pixels})
    view = in_trained_types(turned, declared_schema(plain), as_table=True)
    assert view.metadata.column_names == ["a", "b", "c"]


def test_whole_floats_become_the_integers_of_the_training(tmp_path):
    trained = declared_schema(opened(tmp_path, "then", {"n": [1]}))
    whole, half = (opened(tmp_path, str(n), {"n": [2.0**40 + n]}) for n in (1, 0.5))
    assert repr(records(in_trained_types(whole, trained, names=["n"]))) == repr([{"n": 2**40 + 1}])
    with pytest.raises(DataprepError, match="'n' was int64 in the training data"):
        records(in_trained_types(half, trained, names=["n"]))
    assert records(in_trained_types(half, trained, names=["n"], is_strict=False)) == [{"n": None}]
    rounded = opened(tmp_path, "rounded", {"n": [float(2**55 + 1)]})
    with pytest.raises(DataprepError, match="don't convert exactly"):
        records(in_trained_types(rounded, trained, names=["n"]))


def tensor(*shape):
    return pa.FixedShapeTensorArray.from_numpy_ndarray(np.zeros((1, *shape)))


@pytest.mark.parametrize(
    ("then", "now"),
    [
        (MOMENTS, pa.array([1], pa.timestamp("ns"))),
        (MOMENTS.cast(pa.timestamp("ns")), pa.array([2**50], pa.timestamp("ms"))),
        (MOMENTS, MOMENTS.cast(pa.timestamp("ms", "Asia/Tokyo"))),
        (MOMENTS, pa.array([1], pa.date32())),
        (MOMENTS, [1]),
        ([1], MOMENTS),
        (tensor(2, 3), tensor(3, 2)),
    ],
    ids=["finer", "too late", "zone", "date", "number", "time", "transposed"],
)
def test_what_cannot_be_converted_is_refused_by_column(tmp_path, then, now):
    trained = declared_schema(opened(tmp_path, "then", {"t": then}))
    reader = opened(tmp_path, "now", {"t": now, "x": [0] * len(now)})
    with pytest.raises(DataprepError, match=r"The column 't' was .* in the training data"):
        records(in_trained_types(reader, trained))
    assert in_trained_types(reader, trained, names=["x"]) is reader
