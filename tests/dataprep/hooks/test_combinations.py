"""Curating a dataset gives the same values whichever layout stores them."""

import numpy as np
import pyarrow.parquet as pq
import pytest

import dataprep
from readers import RandomAccess
from tests.readers.examples.test_sequences import sequence
from tests.stored import records_of

LAYOUTS = {
    "square": {"raw_arrays": True},
    "tokens": {"raw_arrays": True, "random_access": True, "format": "tfrecord"},
}


def prepare_data(row):
    number = row["id"] % 7
    return {
        "id": row["id"],
        "square": np.full((2, 2), number, np.uint8),
        "tokens": np.arange(number + 1, dtype=np.uint16),
    }


def row(number, *names):
    made = prepare_data({"id": number})
    return {name: np.ravel(made[name]).tolist() for name in names or made}


@pytest.fixture
def rows_of(tmp_path):
    def exported(dataset):
        dataprep.export(dataset, file := tmp_path / "rows.parquet", overwrite=True, workers=1)
        rows = pq.read_table(file).to_pylist()
        rows = [{name: np.ravel(value).tolist() for name, value in one.items()} for one in rows]
        return sorted(rows, key=lambda one: one["id"])

    return exported


@pytest.mark.parametrize(("feature", "layout"), LAYOUTS.items())
def test_arrays_are_de_duplicated_selected_and_compared(layout, feature, parquet, rows_of, out):
    job = {"hook": prepare_data, "dedup": feature, "shuffle": True, "workers": 1, **layout}
    dataprep.convert(parquet({"id": [0, 1, 7, 2, 8]}, "a.parquet"), out, **job)
    dataprep.convert(parquet({"id": [9, 3, 10]}, "b.parquet"), out, append=True, **job)
    assert rows_of(out) == [row(number) for number in range(4)]
    assert sorted(RandomAccess(out)[n] for n in range(4)) == sorted(records_of(out))

    some = out.with_name("some")
    dataprep.convert(out, some, columns=["id", feature], limit=3, workers=1)
    kept = rows_of(some)
    assert len(kept) == 3 and kept == [row(one["id"][0], "id", feature) for one in kept]
    assert dataprep.compare(out, some, key=feature, workers=1).shared.records == 3


def test_selected_feature_lists_keep_their_steps(parquet, out):
    def whole(row):
        return sequence({"id": [row["id"]], "x": [1]}, a=[[1, 2], [3]][row["id"] :], b=[[4]])

    dataprep.convert(parquet({"id": [0, 1, 2]}), out, hook=whole, workers=1)
    dataprep.convert(out, some := out.with_name("some"), columns=["id", "a"], workers=1)
    assert records_of(some) == [sequence({"id": [n]}, a=[[1, 2], [3]][n:]) for n in range(3)]
