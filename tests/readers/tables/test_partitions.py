"""The `partition` option: its grammar, and ranges of `key=value` folders."""

import datetime
import shutil

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import dataprep
from readers import DataprepError
from readers.io import storage
from readers.io.stores import store_for
from readers.io.urls import scheme_of
from readers.tables.partitions import PartitionFilter, Period
from tests.inline import inline  # noqa: F401
from tests.readers.tables.rows import refusal, rows
from tests.stored import examples_of

DAYS = ["20240229", "20240301", "20240310"]
NOON = datetime.datetime(2024, 3, 1, 12, tzinfo=datetime.UTC)


def chosen(text, values):
    names = PartitionFilter(text).choose("t", {str(n): {"K": v} for n, v in enumerate(values)})
    return [values[int(name)] for name in names]


@pytest.mark.parametrize(
    ("text", "values", "expected"),
    [
        ("k>=20240301", DAYS, DAYS[1:]),
        (" K >= '2024-03-01' AND k<20240310 ", DAYS, DAYS[1:2]),
        ("k<20240301 or k=*10", DAYS, DAYS[::2]),
        (["k=20240229", "k>20240301"], DAYS, DAYS[::2]),
        ("k>=9", ["08", "09", "10", None], ["09", "10"]),
        ("k>-2/k<=10", [-3, -1, 9, 10, 11], [-1, 9, 10]),
        ("k>20240229,k!=latest", [*DAYS, "latest"], DAYS[1:]),
        ("k=20240301", [NOON.date(), datetime.date(2024, 3, 2)], [NOON.date()]),
        ("k>2024-03-01 12:30+01:00", [NOON, NOON.replace(hour=11)], [NOON]),
        ("k=TRUE", [True, False], [True]),
        ("k=7", ["007", "7"], ["7"]),
        ("k=Trinidad and Tobago", ["Trinidad and Tobago", "Trinidad"], ["Trinidad and Tobago"]),
        ('k="a,b=c"', ["a,b=c", "a"], ["a,b=c"]),
        ("k=a/b", ["a/b", "a"], ["a/b"]),
        ("k=__HIVE_DEFAULT_PARTITION__", ["a", None], [None]),
        ("k>=20240310 or k>20240401", DAYS, DAYS[2:]),
        ("k=[x]", ["[x]", "y"], ["[x]"]),
        ("k=202403", [Period("2024-03"), Period("2024-04")], ["2024-03"]),
        (
            "k>=2024-03-02",
            ["2024-03-01 23:00:00Z", "2024-03-02 00:00:00Z"],
            ["2024-03-02 00:00:00Z"],
        ),
        ("k<>a", ["a", "b", None], ["b"]),
    ],
)
def test_conditions(text, values, expected):
    assert chosen(text, values) == expected


@pytest.mark.parametrize(
    ("text", "values", "message"),
    [
        *((text, DAYS, "is not a partition") for text in ("k", "k>=", "k=1,2", "k=>1", "k>2024*")),
        ("k>=202403", DAYS, "can't be compared"),
        ("k>=20240301", [*DAYS, "latest"], "k!=latest"),
        ("k>=01-03-2024", ["02-01-2024"], "year first"),
        ("k!=3", ["03"], "can't be compared"),
        ("k>20250101", DAYS, "no partition k>20250101. Its last ones are: .*K=20240310"),
        ("k=9 or k>9", ["09", "10"], "no partition k=9"),
        ("k>10 or k<9", ["09", None], "no partition k>10 or k<9. .*K=__HIVE_DEFAULT_PARTITION__"),
        ("k=2024-03-01", [Period("2024-03")], "can't be compared"),
        ("day>1", DAYS, "no partition key 'day'. Its partition keys are: K"),
    ],
)
def test_conditions_that_are_refused(text, values, message):
    with pytest.raises(DataprepError, match=message):
        chosen(text, values)


@pytest.fixture
def months(tmp_path):
    for month in range(8, 13):
        (folder := tmp_path / f"t/month={month:02}").mkdir(parents=True)
        pq.write_table(pa.table({"x": [month]}), folder / "part-0.parquet")
    return tmp_path / "t"


def test_a_window_has_the_types_of_the_whole_table_and_opens_nothing_else(months):
    (months / "month=08/part-0.parquet").write_bytes(b"damaged")
    expected = [{"x": month, "month": str(month)} for month in (10, 11)]
    assert rows(months, partition="month>=10,month<12") == expected
    assert rows(f"{months}/month=1[01]") == expected
    assert rows([months / "month=10", months / "month=11"]) == expected
    assert rows(f"{months}/*/*.parquet", partition="month=10 or month=11") == expected
    assert "Its last ones are: month=08" in refusal(months, partition="month>12")


@pytest.mark.parametrize("store", ["disk", "memory"])
def test_a_window_lists_no_other_partition(tmp_path, monkeypatch, store):
    root = f"{'memory:/' * (store == 'memory')}{tmp_path}/t"
    for month, day in [(8, 31), (9, 28), (9, 29), (9, 30)]:
        storage.make_folder(folder := f"{root}/month={month}/day={day}")
        storage.write_bytes(f"{folder}/part-0.csv", b"x\n%d\n" % day)
    storage.make_folder(f"{root}/month=9/day=28/_temporary")
    storage.write_bytes(f"{root}/month=9/day=28/_temporary/part-1.csv", b"x")
    storage.write_bytes(f"{root}/month=8/day=31/part-1.csv.tmp", b"x")
    listed = set()
    kind = type(store_for(scheme_of(root)))
    walk = kind.walk
    monkeypatch.setattr(kind, "walk", lambda self, *at: listed.add(at[0]) or walk(self, *at))
    window = {"partition": "month=9,day>=29 or month>9"}
    dataprep.convert(root, tmp_path / "out", update=True, reader_options=window)
    assert [one["x"] for one in examples_of(tmp_path / "out")] == [[29], [30]]
    inside = {path.removeprefix(root) for path in listed if path.startswith(root)}
    assert inside == {"/month=9/day=29", "/month=9/day=30"}
    assert "no partition month>9,day>1" in refusal(root, partition="month>9,day>1")


def test_a_key_below_the_window_has_the_type_of_the_other_partitions(tmp_path):
    for day, hour in [(1, "09"), (2, "10")]:
        (folder := tmp_path / f"day={day}/hour={hour}").mkdir(parents=True)
        (folder / "part-0.csv").write_text("x\n1\n")
    assert rows(tmp_path, partition="day>=2") == [{"x": 1, "day": 2, "hour": "10"}]
    (tmp_path / "day=3").symlink_to("gone")
    assert "broken link" in refusal(tmp_path, partition="day>=2")


def test_a_file_outside_the_partitions_is_refused(months):
    (months / "_SUCCESS").touch()
    assert len(rows(months, partition="month>=10")) == 3
    for name in ("month=01.parquet", "loose.parquet"):
        shutil.copy(months / "month=08/part-0.parquet", months / name)
        assert f"{name} is in no partition" in refusal(months, partition="month>=10")
        (months / name).unlink()


def test_a_sliding_window_stays_incremental_after_old_folders_are_dropped(months):
    out = months.parent / "out"
    dataprep.convert(months, out, reader_options={"partition": "month>=9,month<=11"})
    for month in ("08", "09"):
        shutil.rmtree(months / f"month={month}")
    result = dataprep.convert(months, out, reader_options={"partition": "month>=10"}, update=True)
    assert {k: n for k, n in result.changes.items() if n} == {
        "added": 1,
        "removed": 1,
        "unchanged": 2,
    }
    assert [one["month"] for one in examples_of(out)] == [[b"10"], [b"11"], [b"12"]]
