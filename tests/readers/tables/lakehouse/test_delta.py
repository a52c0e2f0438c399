"""Delta's own features. `deltalake` writes no deletion vectors or renames, so the tests do."""

import base64
import datetime
import decimal
import json
import struct
import uuid
import zlib
from pathlib import Path
from urllib.parse import unquote

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from deltalake import WriterProperties, write_deltalake
from pyroaring import BitMap

import dataprep
from tests.inline import inline  # noqa: F401
from tests.readers.tables.lakehouse.tables import DeltaTable, by_id, days
from tests.readers.tables.rows import refusal, rows
from tests.stored import examples_of

Z85 = "0123456789abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ.-:+=^!/*?&<>()[]{}@%$#"


@pytest.fixture
def table(tmp_path):
    return DeltaTable(tmp_path, tmp_path / "a b")


def actions(table, kind):
    logs = sorted(Path(table.path, "_delta_log").glob("*.json"))
    lines = [json.loads(line) for log in logs for line in log.read_text().splitlines()]
    return [line[kind] for line in lines if kind in line]


def commit(table, *lines):
    log = Path(table.path, "_delta_log", f"{table.snapshot() + 1:020}.json")
    log.write_text("\n".join(map(json.dumps, lines)))


def z85(data):
    words = struct.unpack(f">{len(data) // 4}I", data)
    return "".join(Z85[word // 85**power % 85] for word in words for power in range(4, -1, -1))


def delete_rows(table, add, positions, is_inline=False):
    data = struct.pack("<IQI", 1681511377, 1, 0) + BitMap(positions).serialize()
    vector = {"sizeInBytes": len(data), "cardinality": len(positions)}
    if is_inline:
        vector |= {"storageType": "i", "pathOrInlineDv": z85(data + bytes(-len(data) % 4))}
    else:
        (folder := Path(table.path, "ab")).mkdir(exist_ok=True)
        framed = b"\1" + struct.pack(">I", len(data)) + data + struct.pack(">I", zlib.crc32(data))
        name = uuid.UUID(bytes=base64.b16decode("FEDCBA98" * 3 + f"{len(positions):08X}"))
        (folder / f"deletion_vector_{name}.bin").write_bytes(framed)
        vector |= {"storageType": "u", "pathOrInlineDv": "ab" + z85(name.bytes), "offset": 1}
    removed = {key: add[key] for key in ("path", "dataChange", "deletionVector") if key in add}
    commit(table, {"remove": removed}, {"add": add | {"deletionVector": vector}})


def test_deletion_vectors(table, tmp_path):
    count = 150_000
    data = pa.table({"id": range(count + 3), "ds": ["a b%/c"] * count + [None] * 3})
    table.append(
        data,
        configuration={"delta.enableDeletionVectors": "true"},
        writer_properties=WriterProperties(max_row_group_size=70_000),
    )
    small, large = sorted(actions(table, "add"), key=lambda add: add["size"])
    delete_rows(table, large, [0, *range(69_990, 140_005), 149_000])
    delete_rows(table, small, [1], is_inline=True)
    assert len(expected := table.scan()) == count + 3 - 70_018
    assert by_id(rows(table.path, 30_000)) == expected

    null = {"partition": "ds=__HIVE_DEFAULT_PARTITION__"}
    options = {"update": True, "allow_shrink": True, "reader_options": null}
    dataprep.convert(table.path, tmp_path / "out", **options)
    delete_rows(table, actions(table, "add")[-1], [0, 1])
    dataprep.convert(table.path, tmp_path / "out", **options)
    assert [one["id"] for one in examples_of(tmp_path / "out")] == [[count + 2]]


@pytest.mark.parametrize("mode", ["name", "id"])
def test_columns_that_were_swapped_dropped_and_added_again(table, mode):
    items = [[{"x": 1, "y": 2}, None], None, [], [{"x": 3, "y": None}]]
    pairs = pa.array(
        [[("k", {"x": 1, "y": 2})], None, [], [("l", None)]],
        pa.map_(pa.string(), pa.struct({"x": pa.int64(), "y": pa.int64()})),
    )
    data = days(0, 1, value=7).append_column("items", pa.array(items)).append_column("m", pairs)
    table.append(data, configuration={"delta.columnMapping.mode": mode})
    metadata = actions(table, "metaData")[0]
    text = metadata["schemaString"].replace('"x"', '"_"').replace('"y"', '"x"')
    schema = json.loads(text.replace('"_"', '"y"').replace('"ds"', '"day"'))
    schema["fields"][1]["metadata"] = {
        "delta.columnMapping.id": 50,
        "delta.columnMapping.physicalName": "col-new",
    }
    metadata["configuration"]["delta.columnMapping.maxColumnId"] = "50"
    metadata |= {"schemaString": json.dumps(schema), "partitionColumns": ["day"]}
    commit(table, {"metaData": metadata})
    found = rows(table.path, 3, partition="day=20240301")
    assert found == table.scan()
    assert (found[0]["v"], found[0]["items"][0]) == (None, {"y": 1, "x": 2})


def test_typed_partitions_and_sparks_timestamps(table):
    times = [datetime.datetime(year, 1, 2, 3, tzinfo=datetime.UTC) for year in (2024, 9999)]
    data = {"id": [0, 1], "t": times, "day": [one.date() for one in times], "at": times[::-1]}
    data |= {"price": [decimal.Decimal("1.50")] * 2}
    write_deltalake(table.path, pa.table(data), partition_by=["day", "at", "price"])
    expected = table.scan()
    for add in actions(table, "add"):
        path = Path(table.path, unquote(add["path"]))
        pq.write_table(pq.ParquetFile(path).read(), path, use_deprecated_int96_timestamps=True)
        commit(table, {"add": add | {"size": path.stat().st_size}})
    assert rows(table.path) == expected
    assert rows(table.path, partition="day>2024-01-02,price=1.5") == expected[1:]


def test_a_log_that_was_cleaned_up_and_one_with_a_gap(table):
    for day in range(3):
        table.append(days(day, day + 1))
    table.table.create_checkpoint()
    table.append(days(3, 4))
    table.append(days(4, 5))
    log = Path(table.path, "_delta_log")
    for version in (0, 1):
        (log / f"{version:020}.json").unlink()
    assert rows(table.path) == table.scan()
    assert "It runs from 2 to 4" in refusal(table.path, snapshot=1)
    (log / f"{3:020}.json").unlink()
    assert "can't give version 4" in refusal(table.path)


def test_an_unknown_feature_is_refused_by_name(table):
    table.append(days(0, 1))
    features = {"readerFeatures": ["teleport"], "writerFeatures": ["teleport"]}
    commit(table, {"protocol": {"minReaderVersion": 3, "minWriterVersion": 7, **features}})
    assert "teleport" in refusal(table.path)


def test_a_table_without_partitions_or_rows(table):
    write_deltalake(table.path, days(0, 1))
    assert rows(table.path) == table.scan()
    assert "It has none" in refusal(table.path, partition="ds>1")
    table.delete("id >= 0")
    assert rows(table.path) == []
