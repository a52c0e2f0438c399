import datetime
import pickle
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pytest

from readers import DataprepError
from trainer.outputs import Predicted, open_destination

pytestmark = pytest.mark.slow

COLUMNS = {"id": "bigint", "prediction": "double"}


def chunk(start, end):
    ids = np.arange(start, end)
    return Predicted((ids / 2).astype(np.float32)[:, None], pa.record_batch({"id": ids}))


def expected(start, end):
    return [{"id": i, "prediction": i / 2} for i in range(start, end)]


def write(url, *chunks, **options):
    with open_destination(url, **options) as destination:
        for number, one in enumerate(chunks):
            destination.write_part(number, [one])
        destination.commit(range(len(chunks)))


def test_parts_from_copies_show_once_and_only_after_the_commit(project):
    url = project.create(COLUMNS)
    with open_destination(url) as destination:
        for number, chunks in [(2, [chunk(5, 9)]), (0, [chunk(90, 99)]), (1, [])]:
            pickle.loads(pickle.dumps(destination)).write_part(number, chunks)
        assert destination.write_part(0, iter([chunk(0, 2), chunk(2, 5)])) == 5
        assert project.rows(url) == []
        destination.commit([0, 1, 2])
    assert project.rows(url) == expected(0, 9)


@pytest.mark.parametrize("fault", [429, 500, "drop", "lost"])
def test_faults_repeat_no_row(server, fault):
    url = server.create(COLUMNS)
    for kind in ("upload", "status", "block", "commit"):
        server.inject(kind, fault)
    write(url, chunk(0, 30_000), chunk(30_000, 30_010))
    assert server.rows(url) == expected(0, 30_010)


def test_a_commit_must_name_the_uploaded_parts(project):
    url = project.create(COLUMNS)
    destination = open_destination(url)
    destination.write_part(0, [chunk(0, 3)])
    with pytest.raises(DataprepError, match="first at number 1"):
        destination.commit([0, 1])
    with pytest.raises(DataprepError, match="at most 20,000 parts"):
        destination.write_part(20_000, [chunk(0, 3)])
    assert project.rows(url) == []


def test_rows_that_are_there_are_replaced_or_added_to_only_on_request(project):
    url = project.create(COLUMNS, keys={"ds": "string"})
    target = f"{url}?partition=ds=1"
    write(target, chunk(0, 3))
    with pytest.raises(DataprepError, match="already has rows"):
        open_destination(target)
    write(f"{target}&mode=append", chunk(3, 5))
    assert project.rows(url, "ds=1") == expected(0, 5)
    write(target, chunk(7, 9), overwrite=True)
    assert project.rows(url, "ds=1") == expected(7, 9)
    with pytest.raises(DataprepError, match=r"Name one partition to write: \?partition=ds=VALUE"):
        open_destination(url)


@pytest.mark.parametrize("spec", ["", "ds=1"])
def test_a_missing_table_is_created(project, spec):
    url = project.unused_url()
    keys = pa.record_batch({"Name": ["a", None], "cost": [Decimal(42), Decimal(7)]})
    scores = np.array([[0.5, 1], [2, 3]], np.float32)
    write(f"{url}?partition={spec}" if spec else url, Predicted({"scores": scores}, keys))
    assert project.rows(url, spec) == [
        {"name": "a", "cost": 42, "scores": [0.5, 1]},
        {"name": None, "cost": 7, "scores": [2, 3]},
    ]


def test_a_missing_project_is_reported_before_the_job(server):
    with pytest.raises(DataprepError, match=r"odps://nowhere: .*Check the names"):
        open_destination("odps://nowhere/scores")


def test_a_wide_output_fills_numbered_columns(project):
    url = project.create({"prediction_1": "double", "prediction_0": "float"})
    write(url, Predicted(np.array([[1, np.inf]], np.float32)))
    assert project.rows(url) == [{"prediction_0": 1, "prediction_1": np.inf}]


def test_times_and_whole_decimals_keep_their_values(server):
    moment = datetime.datetime(2024, 3, 1, 12, 30, tzinfo=datetime.UTC)
    url = server.create({"at": "datetime", "n": "decimal(10,0)", "prediction": "float"})
    write(url, Predicted(np.ones(1, "f"), pa.record_batch({"at": [moment], "n": [Decimal(42)]})))
    assert server.rows(url) == [{"at": moment, "n": 42, "prediction": 1}]


@pytest.mark.parametrize(
    ("columns", "key", "message"),
    [
        ({"id": "bigint", "prediction": "bigint"}, 1, "'prediction' is BIGINT, which would change"),
        (COLUMNS, "007", "'id' is BIGINT, which would change"),
        ({"id": "float", "prediction": "float"}, 0.1, "'id' is FLOAT, which would change"),
        ({"prediction": "double"}, 1, "has the columns prediction, and the rows to write have id,"),
        ({**COLUMNS, "more": "string"}, 1, "has the columns id, prediction, more"),
    ],
)
def test_values_are_never_cut_and_columns_never_dropped(project, columns, key, message):
    url = project.create(columns)
    with pytest.raises(DataprepError, match=message):
        write(url, Predicted(np.array([1.9], np.float32), pa.record_batch({"id": [key]})))
    assert project.rows(url) == []


def test_a_column_name_cannot_change_the_sql(server):
    keys = pa.record_batch({"a` string); drop table t; --": [1]})
    with pytest.raises(DataprepError, match="can't name an ODPS column"):
        write(server.unused_url(), Predicted(np.ones(1), keys))
    assert not server.counts["sql"]
