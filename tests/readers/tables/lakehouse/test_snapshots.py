"""What holds for Delta and Iceberg alike. Each library's own scan is the oracle."""

import json
import os
import pickle

import deltalake
import pyarrow as pa
import pytest
from pyiceberg.utils.config import Config

import dataprep
from readers import DataprepError, RandomAccess, open_reader, to_arrow
from readers.datasets.origin import data_origin
from readers.io import storage
from readers.testing import check_reader
from tests.inline import inline  # noqa: F401
from tests.readers.io.stores import servers
from tests.readers.tables.lakehouse.tables import DeltaTable, IcebergTable, by_id, days, history
from tests.readers.tables.rows import refusal, rows
from tests.stored import examples_of

KINDS = [DeltaTable, IcebergTable]


@pytest.fixture(params=KINDS)
def table(request, tmp_path):
    return request.param(tmp_path, str(tmp_path / "lake"))


def stored_rows(out):
    return by_id(
        {name: v[0].decode() if name == "ds" else v[0] for name, v in example.items() if v}
        for example in examples_of(out)
    )


def without_nulls(scanned):
    return [{name: value for name, value in row.items() if value is not None} for row in scanned]


def test_every_snapshot_equals_the_librarys_scan(table, tmp_path):
    seen, out = {}, tmp_path / "out"
    for _ in history(table):
        seen[table.snapshot()] = table.scan()
        dataprep.convert(table.path, out, update=True)
        assert stored_rows(out) == without_nulls(table.scan())
        origin = json.loads((out / "manifest.json").read_text())["conversions"][-1]["origin"]
        assert origin["snapshot"]["id"] == str(table.snapshot())
    for snapshot, expected in seen.items():
        assert by_id(rows(table.path, 3, snapshot=str(snapshot))) == expected
    assert "99" in refusal(table.path, snapshot=99)
    assert rows(table.path, columns="ds", partition="ds>20240303") == [{"ds": "20240304"}] * 4


def test_a_reader_stays_on_its_snapshot(table):
    table.append(days(0, 2))
    reader, expected = open_reader(table.path), table.scan()
    assert data_origin(reader)[0]["snapshot"]["id"] == str(table.snapshot())
    table.delete("id < 5")
    copy = pickle.loads(pickle.dumps(reader))
    assert [row for task in copy.tasks() for row in copy.read_records(task)] == expected
    check_reader(reader)


def test_an_update_opens_only_the_day_that_was_rewritten(table, tmp_path):
    table.append(days(0, 30))
    dataprep.convert(table.path, out := tmp_path / "out")
    old = open_reader(table.path).create_shards()
    table.overwrite(days(6, 7, value=1), "ds = '20240307'")
    expected = table.scan()
    for path in old:
        os.remove(path)
    changes = dataprep.convert(table.path, out, update=True).changes
    assert (changes["added"], changes["removed"], changes["unchanged"]) == (4, 4, 116)
    assert stored_rows(out) == expected
    assert "is missing, though the log" in refusal(table.path)

    window = {"partition": "ds>=20240303"}
    dataprep.convert(table.path, out, update=True, reader_options=window)
    assert stored_rows(out) == expected[8:]


def test_an_append_never_repeats_rows_that_moved(table, tmp_path):
    def append(**options):
        dataprep.convert(table.path, tmp_path / "out", append=True, reader_options=options)

    for day in range(2):
        table.append(days(day, day + 1))
        append(partition="ds<=20240302")
    table.delete("id = 1")
    with pytest.raises(DataprepError, match="--append could repeat rows"):
        append()
    table.append(days(2, 3))
    append(partition="ds=20240303")
    assert [row["id"] for row in stored_rows(tmp_path / "out")] == list(range(12))


@pytest.mark.parametrize("reader", [None, "parquet", "folder", "tfrecord"])
def test_other_paths_in_and_around_the_table_are_refused(table, tmp_path, reader):
    table.append(days(0, 2))
    files = list(open_reader(table.path).create_shards())
    folders = list(map(storage.parent, files))
    (tmp_path / "link").symlink_to(folders[0])
    sources = [files[0], folders, f"{storage.parent(folders[0])}/ds=*", tmp_path / "link"]
    for source in [*sources, f"{table.path}/**/*.parquet", *([table.path] if reader else [])]:
        assert f"Give {table.path} as the only source" in refusal(source, reader=reader)
    assert f"Give {table.path} as the only" in refusal(tmp_path / "lake", reader=reader)
    if not reader:
        assert rows(f"{table.path[:-1]}?") == table.scan()


@pytest.mark.slow
@pytest.mark.system
def test_on_s3_and_on_spark(tmp_path, spark, monkeypatch):
    with servers.seaweedfs(tmp_path) as bucket:
        endpoint = {"endpoint_url": os.environ["AWS_ENDPOINT_URL"]}
        # Only the options tell the server and the keys, which allow no more than one prefix.
        os.environ["AWS_ENDPOINT_URL"] = "http://127.0.0.1:9"
        admin = {"key": "test-key", "secret": "test-secret", **endpoint}
        options = {"reader_options": {"storage_options": servers.LIMITED | endpoint}}
        for kind in KINDS:
            for name, root, s3 in (("s3", f"{bucket}/granted", admin), ("disk", tmp_path, None)):
                (folder := tmp_path / f"{kind.__name__}-{name}").mkdir()
                table = kind(folder, str(root), s3)
                list(history(table))
                for engine in ("local", "spark"):
                    out = folder / engine
                    dataprep.convert(table.path, out, engine=engine, workers=2, **options)
                    assert stored_rows(out) == without_nulls(table.scan())
                    assert servers.LIMITED["secret"] not in (out / "manifest.json").read_text()

        # A catalog's own login reaches the workers.
        table = IcebergTable(tmp_path, f"{bucket}/cataloged", admin)
        table.append(days(0, 2))
        for name, value in table.settings.items():
            variable = name.upper().replace(".", "__").replace("-", "_")
            monkeypatch.setenv(f"PYICEBERG_CATALOG__LAKE__{variable}", value)
        monkeypatch.setattr("pyiceberg.catalog._ENV_CONFIG", Config())
        dataprep.convert("iceberg://lake/db.t", out := tmp_path / "cataloged", workers=2)
        assert stored_rows(out) == table.scan()
        assert admin["secret"] not in (out / "manifest.json").read_text()


@pytest.mark.parametrize("mapping", ["none", "name"])  # With a mapping, folders have random names.
def test_partitions_that_name_splits_stay_apart(tmp_path, mapping):
    sides = pa.table({"x": [1, 2, 3], "split": ["train", "test", "train"]})
    settings = {"delta.columnMapping.mode": mapping}
    deltalake.write_deltalake(
        tmp_path / "lake", sides, partition_by=["split"], configuration=settings
    )
    with pytest.raises(DataprepError, match="Open one with partition='split=train'"):
        RandomAccess(tmp_path / "lake")
    assert len(RandomAccess(tmp_path / "lake", partition="split=train")) == 2
    dataprep.convert(tmp_path / "lake", tmp_path / "out", workers=1)
    for split, expected in {"train": [1, 3], "test": [2]}.items():
        assert to_arrow(tmp_path / "out" / split).read_all()["x"].to_pylist() == expected
