"""Iceberg's own features. `pyiceberg` writes no delete files, so the tests do."""

import datetime
import json
import shutil
import struct
import uuid
import zlib
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from pyiceberg import catalog, manifest
from pyiceberg.manifest import DataFile, DataFileContent, FileFormat, ManifestContent
from pyiceberg.transforms import DayTransform
from pyiceberg.types import LongType
from pyiceberg.utils.config import Config
from pyroaring import BitMap

import dataprep
from tests.inline import inline  # noqa: F401
from tests.readers.tables.lakehouse.tables import IcebergTable, by_id, days
from tests.readers.tables.rows import refusal, rows
from tests.stored import examples_of


@pytest.fixture
def table(tmp_path):
    table = IcebergTable(tmp_path, f"file://{tmp_path}/lake")
    table.append(days(0, 2))
    return table


def first_file(table):
    return min((task.file for task in table.table.scan().plan_files()), key=lambda f: f.file_path)


def add_delete_file(table, path, monkeypatch, content=DataFileContent.POSITION_DELETES):
    """Commit a delete file for the first day, through a manifest of deletes."""
    described = {"file_path": str(path), "file_size_in_bytes": path.stat().st_size}
    file = DataFile.from_args(
        **described | {"content": content, "record_count": 1},
        file_format=FileFormat[path.suffix[1:].upper()],
        partition=first_file(table).partition,
    )
    file.spec_id = table.table.spec().spec_id
    with monkeypatch.context() as patch, table.table.transaction() as transaction:
        patch.setattr(manifest.ManifestWriterV2, "content", lambda _: ManifestContent.DELETES)
        with transaction.update_snapshot().fast_append() as append:
            append.append_data_file(file)


def test_position_deletes_and_deletion_vectors(table, tmp_path, monkeypatch):
    target, out = first_file(table).file_path, tmp_path / "out"
    dataprep.convert(table.path, out)
    deletes = {"file_path": [target, target, f"{target}.gone"], "pos": [0, 2, 1]}
    pq.write_table(pa.table(deletes), tmp_path / "d.parquet")
    add_delete_file(table, tmp_path / "d.parquet", monkeypatch)
    assert rows(table.path, 1) == table.scan() and len(table.scan()) == 6

    bitmap = b"\xd1\xd3\x39\x64" + struct.pack("<QI", 1, 0) + BitMap([0, 2, 3]).serialize()
    blob = struct.pack(">I", len(bitmap)) + bitmap + struct.pack(">I", zlib.crc32(bitmap))
    entry = {"type": "deletion-vector-v1", "fields": [], "snapshot-id": -1, "sequence-number": -1}
    entry |= {"offset": 4, "length": len(blob), "properties": {"referenced-data-file": target}}
    footer = json.dumps({"blobs": [entry]}).encode()
    ending = struct.pack("<II", len(footer), 0) + b"PFA1"
    (tmp_path / "v.puffin").write_bytes(b"PFA1" + blob + b"PFA1" + footer + ending)
    add_delete_file(table, tmp_path / "v.puffin", monkeypatch)
    assert rows(table.path) == table.scan()
    assert dataprep.convert(table.path, out, update=True).changes["unchanged"] == 4
    assert sorted(one["id"][0] for one in examples_of(out)) == [1, 4, 5, 6, 7]


def test_equality_deletes_are_refused_by_name(table, tmp_path, monkeypatch):
    pq.write_table(pa.table({"id": [1]}), tmp_path / "d.parquet")
    add_delete_file(table, tmp_path / "d.parquet", monkeypatch, DataFileContent.EQUALITY_DELETES)
    assert "equality deletes" in refusal(table.path)


def test_columns_that_were_renamed_widened_dropped_and_added_again(table, tmp_path):
    points = pa.array([{"x": 1, "y": 2}, None] * 2, pa.struct({"x": pa.int32(), "y": pa.int32()}))
    keys = pa.array([uuid.UUID(int=n).bytes for n in range(4)], pa.uuid())
    table.append_wider(days(2, 3, 7).append_column("p", points).append_column("key", keys))
    dataprep.convert(table.path, out := tmp_path / "out", columns=["id", "v"])
    with table.table.update_schema() as update:
        update.delete_column("v").rename_column("ds", "day").rename_column("p.x", "z")
        update.update_column("p.y", LongType())
    with table.table.update_schema() as update:
        update.add_column("v", LongType()).add_column(("p", "x"), LongType())
    found = rows(table.path, partition="day>=20240302")
    assert found == table.scan()[4:]
    assert (found[4]["v"], found[4]["p"]) == (None, {"z": 1, "y": 2, "x": None})
    dataprep.convert(table.path, out, columns=["id", "v"], update=True)
    assert [one.get("v", []) for one in examples_of(out)] == [[]] * 12


def test_files_without_field_ids_are_read_through_the_name_mapping(table, tmp_path):
    pq.write_table(days(2, 3, 7), tmp_path / "added.parquet")
    table.table.add_files([str(tmp_path / "added.parquet")])
    table.table.update_schema().rename_column("v", "value").commit()
    assert rows(table.path) == table.scan() and table.scan()[-1]["value"] == 7
    table.table.transaction().remove_properties("schema.name-mapping.default").commit_transaction()
    assert "no name mapping" in refusal(table.path)


def test_partitioning_that_changed(table, tmp_path):
    times = pa.array([datetime.datetime(2024, 3, day, 12) for day in (3, 3, 4, 4)])
    table.table.update_schema().union_by_name(pa.schema({"ts": times.type})).commit()
    table.table.update_spec().add_field("ts", DayTransform(), "ts_day").commit()
    for start in (0, 2):  # To divide rows by day itself, pyiceberg would need its Rust core.
        path = tmp_path / f"{start}.parquet"
        pq.write_table(days(2, 3).append_column("ts", times).slice(start, 2), path)
        table.table.add_files([str(path)])
    assert by_id(rows(table.path)) == table.scan()
    assert rows(table.path, partition="ds>=20240303,ts_day>2024-03-03") == table.scan()[-2:]
    assert rows(table.path, partition="ts_day>2024-03-03") == table.scan()[-2:]


def test_rows_from_before_a_partitioning_are_tested_one_by_one(table, tmp_path):
    times = [datetime.datetime(2024, 3, day, 23, tzinfo=datetime.UTC) for day in (1, 2, 3)]
    table.table.update_spec().remove_field("ds").commit()
    table.append_wider(days(2, 5).append_column("ts", pa.array([*times, None] * 3)))
    table.table.update_spec().add_field("ts", DayTransform(), "ts_day").add_identity("ds").commit()

    def expected(where):
        return by_id(table.table.scan(where).to_arrow().to_pylist())

    both = expected("ts >= '2024-03-02T00:00:00+00:00' and ds > '20240303'")
    assert rows(table.path, 3, partition="ts_day>=20240302,ds>20240303") == both and len(both) == 4
    assert rows(table.path, partition="ts_day=20240302") == rows(
        table.path, partition="ts_day=*-02"
    )
    assert len(rows(table.path, partition="ts_day=20240302")) == 3
    assert "has no row in ds=2024-03-04" in refusal(table.path, partition="ds=2024-03-04")
    for first in ("20240302", "20240304", "20240305"):
        options = {"allow_shrink": True, "reader_options": {"partition": f"ds>={first}"}}
        dataprep.convert(table.path, tmp_path / "out", update=True, **options)
        ids = sorted(one["id"][0] for one in examples_of(tmp_path / "out"))
        assert ids == [row["id"] for row in expected(f"ds >= '{first}'")]


def test_files_whose_statistics_give_the_key_stay_closed_as_the_window_slides(table, tmp_path):
    table.table.update_spec().remove_field("ds").commit()
    for day in range(2, 6):
        table.append(days(day, day + 1))
    out, expected = tmp_path / "out", [row["id"] for row in table.scan()[12:]]
    dataprep.convert(table.path, out, reader_options={"partition": "ds>=20240303"})
    for task in table.table.scan().plan_files():
        Path(task.file.file_path.removeprefix("file://")).unlink()
    dataprep.convert(table.path, out, reader_options={"partition": "ds>=20240304"}, update=True)
    assert [one["id"][0] for one in examples_of(out)] == expected


def test_a_table_by_its_catalog_file_or_tag(table, tmp_path, monkeypatch):
    first, metadata = table.scan(), table.table.metadata_location
    table.table.manage_snapshots().create_tag(table.snapshot(), "march").commit()
    table.delete("id < 3")
    monkeypatch.setenv("PYICEBERG_CATALOG__LAKE__URI", table.settings["uri"])
    monkeypatch.setattr(catalog, "_ENV_CONFIG", Config())
    dataprep.convert("iceberg://lake/db.t", tmp_path / "out")
    assert [one["id"][0] for one in examples_of(tmp_path / "out")] == [3, 4, 5, 6, 7]
    assert rows(metadata) == rows("iceberg://lake/db.t", snapshot="march") == first
    assert "no such table" in refusal("iceberg://lake/db.other")
    assert "isn't set up" in refusal("iceberg://other/db.t")


def test_a_folder_with_rival_metadata_is_refused(table):
    newest = Path(table.table.metadata_location.removeprefix("file://"))
    rival = shutil.copy(newest, newest.with_name(f"{newest.name[:6]}{uuid.uuid4()}.metadata.json"))
    assert "rival commits" in refusal(table.path)
    rival.unlink()
    table.catalog.drop_table("db.t")
    table.catalog.create_table("db.t", days(0, 1).schema)
    assert "two tables" in refusal(table.path)
    for number, file in enumerate(newest.parent.glob("*.json")):
        file.rename(file.with_name(f"other-{number}.metadata.json"))
    assert "no numbered metadata file" in refusal(table.path)
