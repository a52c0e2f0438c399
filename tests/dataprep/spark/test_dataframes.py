"""DataFrames, the data sources, the engine and ODPS on Spark: in one module, to start Spark once.

test_connect.py runs these tests again on Spark Connect.
"""

import datetime
import pickle
from collections.abc import Iterator
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet as pq
import pyspark
import pytest

import dataprep
from dataprep import passes
from readers import DataprepError, open_reader, recordio, tfrecord
from readers.examples import decode_batch, decode_record
from tests import commands, stored
from tests.dataprep.conversion.sources.test_sources import TABLES, save  # noqa: F401
from tests.dataprep.statistics.test_stats import converted
from tests.odps.server import SECRET
from tests.readers.examples.protos import parse

pytestmark = pytest.mark.slow

TYPES = (
    "id long, small tinyint, x double, ok boolean, `a.b` string, raw binary, day date, "
    "at timestamp, price decimal(9,2), tags array<string>, point struct<x:int,y:array<int>>, "
    "counts map<string,long>"
)
MOMENT = datetime.datetime(2024, 3, 1, 12, 30, 0, 5, tzinfo=datetime.UTC)
ROWS = [
    (
        *(2**63 - 1, -128, 0.1, True, " ü", b"\xff", MOMENT.date(), MOMENT, Decimal("1.25")),
        *(["a", None], (1, [2, 3]), {"k": 4}),
    ),
    (0, *[None] * 11),
    (1, 0, 0.0, False, "", b"", None, None, Decimal("0.00"), [], (None, []), {}),
]


needs_spark_4 = pytest.mark.skipif(pyspark.__version__ < "4", reason="formats need Spark 4")


@pytest.fixture(scope="module")
def spark(spark):
    spark.conf.set("spark.sql.parquet.outputTimestampType", "TIMESTAMP_MICROS")
    if spark.version >= "4":
        dataprep.register_spark_formats(spark)
    return spark


def records_of(path):
    reader = open_reader(path)
    return [record for task in reader.tasks() for record in reader.read_records(task)]


def table_of(path):
    reader = open_reader(path)
    batches = (batch for task in reader.tasks() for batch in reader.read_batches(task))
    return pa.Table.from_batches(decode_batch(b, reader.metadata.schema) for b in batches)


def ids_of(path):
    return table_of(path)["id"].to_pylist()


def shard_bytes(path):
    return [file.read_bytes() for file in sorted((path / "data").iterdir())]


def test_every_type_comes_back_and_equals_a_conversion_from_parquet(spark, tmp_path):
    frame = spark.createDataFrame(ROWS, TYPES)
    result = dataprep.convert(frame, tmp_path / "converted")
    assert (result.records, result.inputs) == (3, 3)
    frame.coalesce(1).write.parquet(str(tmp_path / "rows"))
    dataprep.convert(tmp_path / "rows", tmp_path / "local", workers=1)
    assert records_of(tmp_path / "converted") == records_of(tmp_path / "local")
    back = dataprep.read_dataframe(spark, tmp_path / "converted")
    assert back.schema == frame.schema
    assert back.collect() == frame.collect()
    if spark.version < "4":
        with pytest.raises(DataprepError, match=r"needs Spark 4.*read_dataframe"):
            dataprep.register_spark_formats(spark)
        return
    frame.write.format("tfrecord").mode("overwrite").save(str(tmp_path / "written"))
    assert records_of(tmp_path / "written") == records_of(tmp_path / "local")
    back = spark.read.format("tfrecord").load(str(tmp_path / "written"))
    assert back.schema == frame.schema
    assert back.collect() == frame.collect()


def test_rows_keep_their_order_across_partitions_and_shards(spark, tmp_path):
    frame = spark.range(0, 1000, numPartitions=4).selectExpr("id", "id * 2 as other")
    out = tmp_path / "out"
    dataprep.convert(
        frame.where("id < 250 or id >= 500"), out, records_per_file=300, columns=["id"]
    )
    assert table_of(out).to_pydict() == {"id": [*range(250), *range(500, 1000)]}
    assert [shard.records for shard in open_reader(out).shards] == [300, 300, 150]
    assert dataprep.verify(out).records == 750
    back = dataprep.read_dataframe(spark, out, records_per_task=200)
    assert back.selectExpr("spark_partition_id()").collect()[-1][0] == 4
    assert [row.id for row in back.collect()] == ids_of(out)


def test_no_rows_still_have_their_columns(spark, tmp_path):
    assert dataprep.convert(spark.range(1).where("id < 0"), tmp_path / "out").records == 0
    back = dataprep.read_dataframe(spark, tmp_path / "out")
    assert (back.columns, back.collect()) == (["id"], [])
    if spark.version >= "4":
        assert spark.read.format("recordio").load(str(tmp_path / "out")).collect() == []


def test_read_dataframe_takes_tables_and_refuses_files(spark, tmp_path):
    (tmp_path / "rows.csv").write_text("id,name,x\n1,a,0.5\n2,,1.5\n")
    frame = dataprep.read_dataframe(spark, tmp_path / "rows.csv", columns=["x", "id"])
    assert [tuple(row) for row in frame.collect()] == [(0.5, 1), (1.5, 2)]
    with pytest.raises(DataprepError, match="no raw records"):
        dataprep.read_dataframe(spark, tmp_path / "rows.csv", raw=True)
    with pytest.raises(DataprepError, match="Convert it first"):
        dataprep.read_dataframe(spark, tmp_path, reader="folder")


def test_ml_vectors_become_lists_or_stay_sparse(spark, tmp_path):
    from pyspark.ml.linalg import Vectors

    vectors = [(Vectors.dense(1, 2),), (Vectors.sparse(2, {1: 5}),), (None,)]
    frame = spark.createDataFrame(vectors, ["features"]).coalesce(1)
    dataprep.convert(frame, tmp_path / "out")
    assert table_of(tmp_path / "out")["features"].to_pylist() == [[1, 2], [0, 5], None]
    dataprep.convert(frame, tmp_path / "sparse", reader_options={"sparse_vectors": True})
    assert table_of(tmp_path / "sparse")["features"].to_pylist() == [
        {"size": 2, "indices": [0, 1], "values": [1, 2]},
        {"size": 2, "indices": [1], "values": [5]},
        None,
    ]


def test_a_hook_file_runs_with_the_siblings_it_has_now(spark, tmp_path):
    hook = tmp_path / "hook.py"
    hook.write_text(
        "import sibling\n\ndef prepare_data(row):\n    return {'id': sibling.TOP // row['id']}\n"
    )
    frame = spark.range(0, 4, numPartitions=1)
    for top in (6, 600, 60000):
        (tmp_path / "sibling.py").write_text(f"TOP = {top}")
        result = dataprep.convert(frame, tmp_path / str(top), hook=hook, on_error="skip")
        assert ids_of(result.output) == [top, top // 2, top // 3]
        assert result.rejected == 1
    with pytest.raises(DataprepError, match=r"(?s)partition 0 row 0.*hook\.py\", line 4") as caught:
        dataprep.convert(frame, tmp_path / "failed", hook=hook)
    assert "py4j" not in str(caught.value)
    assert not (tmp_path / "failed").exists()


def test_a_hook_that_crashes_is_traced_to_its_row(spark, tmp_path):
    def hook(row):
        import ctypes

        return {"id": row["id"] if row["id"] != 5 else ctypes.string_at(0)}

    frame = spark.range(0, 8, numPartitions=2)
    dataprep.convert(frame, tmp_path / "out", hook=hook, on_error="skip")
    assert ids_of(tmp_path / "out") == [0, 1, 2, 3, 4, 6, 7]
    (rejected,) = open_reader(tmp_path / "out").rejected()
    assert rejected["name"] == "partition 1 row 1" and "SIGSEGV" in rejected["error"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"columns": ["idd"]}, "Did you mean 'id'"),
        ({"reader": "csv"}, "is for readers"),
        ({"master": "local[7]"}, "Leave `master` out"),
    ],
)
def test_wrong_options_are_explained(spark, tmp_path, options, message):
    with pytest.raises(DataprepError, match=message):
        dataprep.convert(spark.range(3), tmp_path / "out", **options)


@needs_spark_4
def test_writes_append_or_overwrite_and_a_failed_one_changes_nothing(spark, tmp_path):
    out = tmp_path / "out"

    def write(frame, mode, **options):
        frame.write.format("recordio").mode(mode).options(**options).save(str(out))

    write(spark.range(0, 5, numPartitions=2), "append", compression="gzip")
    write(spark.range(5, 8, numPartitions=1), "append")
    assert ids_of(out) == list(range(8))
    failing = spark.range(0, 4, numPartitions=2).selectExpr("if(id < 3, id, raise_error('no')) id")
    with pytest.raises(Exception, match="USER_RAISED_EXCEPTION"):
        write(failing, "overwrite")
    assert ids_of(out) == list(range(8))
    itself = spark.read.format("recordio").load(str(out)).where("id % 2 = 1")
    write(itself, "overwrite", records_per_file=3)
    assert ids_of(out) == [1, 3, 5, 7]
    assert not (out / "_staging").exists()
    write(spark.range(1), "ignore")
    with pytest.raises(DataprepError, match="already exists"):
        write(spark.range(1), "errorifexists")
    for _ in range(2):
        write(spark.range(1), "append")
    assert ids_of(out) == [1, 3, 5, 7, 0, 0]
    with pytest.raises(Exception, match="no option 'record_per_file'"):
        write(spark.range(1), "append", record_per_file=3)


@pytest.mark.classic
def test_only_the_accepted_attempt_is_committed(spark, tmp_path, monkeypatch):
    from dataprep.spark import classic, dataframe

    def twice(backend, frame, convert):
        accepted, _speculative = (convert([pa.record_batch({"id": x})]) for x in ([3, 4], [5, 6]))
        yield 0, accepted

    monkeypatch.setattr(classic.ClassicBackend, "map_frame", twice)
    monkeypatch.setattr(dataframe, "partition_number", lambda: 0)
    dataprep.convert(spark.range(1), tmp_path)
    assert ids_of(tmp_path) == [3, 4]


@needs_spark_4
def test_a_spark_tfrecord_job_with_partitions(spark, tmp_path):
    rows = [(1, Decimal("1.1"), "A", 7), (2, None, "x/y", 7), (3, None, "A", 8), (4, None, None, 7)]
    frame = spark.createDataFrame(rows, "id long, price decimal(4,1), origin string, day int")
    out = tmp_path / "out"
    (out / "origin=B").mkdir(parents=True)
    (out / "origin=B" / "part-00000.tfrecord").touch()
    codec = "org.apache.hadoop.io.compress.GzipCodec"
    writer = frame.write.format("tfrecords").option("recordType", "Example").option("codec", codec)
    writer.partitionBy("origin", "day").save(str(out), mode="overwrite")
    shards = sorted(out.glob("origin=*/**/part-*"))
    assert [str(shard.parent.relative_to(out)) for shard in shards] == [
        "origin=A/day=7",
        "origin=A/day=8",
        "origin=__HIVE_DEFAULT_PARTITION__/day=7",
        "origin=x%2Fy/day=7",
    ]
    assert [path.name for path in out.glob("_*")] == ["_SUCCESS"]
    assert shards[0].name.endswith(".tfrecord.gz")
    rounded = pa.scalar(1.1, pa.float32()).as_py()  # And no rest is stored beside it.
    assert [*map(stored.parse, stored.file_records(shards[0]))] == [{"id": [1], "price": [rounded]}]
    rows[0] = (1, rounded, "A", 7)
    assert sorted(map(tuple, spark.read.format("tfrecords").load(str(out)).collect())) == rows

    more = frame.where("id = 1").withColumn("id", frame.id + 4).write.partitionBy("origin", "day")
    for mode, ids in [("append", [1, 2, 3, 4, 5]), ("overwrite", [2, 3, 4, 5])]:
        more.save(str(out), "tfrecords", mode, partitionOverwriteMode="dynamic")
        assert sorted(parse(record)["id"][1][0] for record in records_of(out)) == ids


@needs_spark_4
def test_part_files_take_a_constant_key_and_refuse_what_they_would_change(spark, tmp_path):
    frame = spark.range(1, numPartitions=1).selectExpr("id", "array(1, null) as a", "'x' as day")
    frame.drop("a").write.save(str(tmp_path), "tfrecord", "append", "day")
    (parts,) = tmp_path.glob("day=x/part-*")
    for kind in ("Example", "SequenceExample"):
        with pytest.raises(DataprepError, match="'a' has a null inside"):
            frame.write.save(str(tmp_path), "tfrecord", "overwrite", "day", recordType=kind)
    parts.rename(parts.with_suffix(".parquet")).write_bytes(b"PAR1" * 20)
    with pytest.raises(DataprepError, match="parquet, which no writer"):
        frame.drop("a").write.save(str(tmp_path), "tfrecord", "append")
    with pytest.raises(DataprepError, match="writes no tables"):
        frame.write.format("tfrecord").saveAsTable("clicks")


def test_a_variable_that_the_executors_lack_is_refused(spark, tmp_path, monkeypatch):
    (hook := tmp_path / "hook.py").write_text(
        "import os\ndef prepare_data(row): return {'scale': os.environ.get('THE_SCALE', '1')}"
    )
    (source := tmp_path / "in.csv").write_text("id\n1\n")
    options = {"hook": hook, "engine": "spark", "update": True}
    dataprep.convert(source, tmp_path / "old", **options)
    monkeypatch.setenv("THE_SCALE", "5")
    for data, out in [(source, "old"), (source, "new"), (spark.range(1, numPartitions=1), "new")]:
        with pytest.raises(DataprepError, match="THE_SCALE, which is set here, but not on"):
            dataprep.convert(data, tmp_path / out, **options)


def test_the_keys_of_another_tools_folders_are_columns(spark, tmp_path):
    from dataprep.encoding.columns import encode_batch

    for number, folder in enumerate(["origin=A/day=1", "origin=B/day=2"]):
        (tmp_path / folder).mkdir(parents=True)
        with tfrecord.Writer(str(tmp_path / folder / "part-0.tfrecord")) as writer:
            writer.write_batch(encode_batch(pa.record_batch({"id": [number]})).records)

    def load(**options):
        return [tuple(row) for row in dataprep.read_dataframe(spark, tmp_path, **options).collect()]

    assert load() == [(0, "A", 1), (1, "B", 2)]
    assert load(schema="day string, id int") == [("1", 0), ("2", 1)]


@needs_spark_4
def test_sequence_examples_and_byte_arrays(spark, tmp_path):
    from tests.readers.examples.test_sequences import sequence

    schema = "name string, words array<array<string>>, times array<array<long>>"
    rows = [("a", [["x", "y"], []], [[1], [2]]), (None, [], None)]
    out = str(tmp_path / "out")
    writer = spark.createDataFrame(rows, schema).write.format("tfrecord")
    writer.option("recordType", "SequenceExample").save(out)
    theirs = sequence({"name": [b"a"]}, words=[[b"x", b"y"], []], times=[[1], [2]])
    assert decode_record(records_of(out)[0]) == decode_record(theirs)

    def load(kind="SequenceExample", schema=None):
        frame = spark.read.load(out, "tfrecord", schema, recordType=kind)
        return [tuple(row) for row in frame.collect()]

    assert load() == load(schema=schema) == rows
    assert load(schema="times array<int>") == [([1, 2],), (None,)]
    with pytest.raises(Exception, match="don't have exactly one value"):
        load(schema="words array<string>")
    raw = spark.read.format("tfrecord").option("recordType", "ByteArray").load(out)
    assert raw.columns == ["byteArray"]
    raw.write.format("tfrecord").option("recordType", "ByteArray").save(str(tmp_path / "copy"))
    assert records_of(tmp_path / "copy") == records_of(out)


@needs_spark_4
def test_raw_records_pass_through(spark, tmp_path):
    records = [b"", b"\x00\xff", b"not an Example"]
    with recordio.Writer(str(tmp_path / "in.recordio")) as writer:
        for record in records:
            writer.write(record)
    frame = spark.read.format("recordio").option("raw", True).load(str(tmp_path / "in.recordio"))
    frame.write.format("tfrecord").mode("overwrite").option("raw", True).save(str(tmp_path / "o"))
    assert records_of(tmp_path / "o") == records
    with pytest.raises(Exception, match=r'option\("raw", True\)'):
        spark.read.format("recordio").load(str(tmp_path / "in.recordio")).collect()


def test_a_feature_that_the_sample_missed_is_never_dropped(spark, tmp_path):
    from dataprep.encoding.columns import encode_batch

    path = str(tmp_path / "foreign.tfrecord")
    with tfrecord.Writer(path) as writer:
        rows = pa.record_batch({"id": [1, 2, 3], "late": [None, None, "x"]})
        writer.write_batch(encode_batch(rows).records)

    def load(schema=None, **options):
        frame = dataprep.read_dataframe(spark, path, schema=schema, **options)
        return [tuple(row) for row in frame.collect()]

    assert load() == [(1, None), (2, None), (3, b"x")]
    assert load("late string, id int") == [(None, 1), (None, 2), ("x", 3)]
    with pytest.raises(Exception, match="has the feature 'late'"):
        load(sample_records=2)


def test_stats_compare_and_export_give_the_local_results(spark, tmp_path, monkeypatch):
    ids = np.arange(6000)
    rows = pa.table({"id": ids, "x": np.sin(ids, dtype=np.float32), "label": ids % 3})
    data = converted(tmp_path, rows)
    monkeypatch.setattr(passes, "GROUP_BYTES", 30_000)
    assert len(passes.group_tasks(open_reader(data))) > 1
    assert dataprep.stats(data, engine="spark") == dataprep.stats(data, workers=1)
    compared = dataprep.compare(tmp_path / "in.parquet", data, key="id", engine="spark")
    assert (compared.failed, compared.shared.records) == (["id"], 6000)
    dataprep.export(data, tmp_path / "back", engine="spark")
    assert pq.read_table(tmp_path / "back") == rows


def test_the_engine_reads_tables_in_archives(spark, save, tmp_path):  # noqa: F811
    for number, files in enumerate(TABLES.values()):
        source = save({f"{number}{name}": data for name, data in files.items()})
        dataprep.convert(source, tmp_path / f"out{number}", engine="spark")
        assert records_of(tmp_path / f"out{number}") == records_of(tmp_path / "out0")
    assert stored.examples_of(tmp_path / "out0") == [{"n": [1]}, {"n": [2]}]


def test_types_that_spark_lacks_keep_their_values_or_are_refused():
    from dataprep.spark.columns import arrow_schema, fit_batch, spark_schema

    def fitted(**columns):
        batch = pa.record_batch(columns)
        return fit_batch(batch, arrow_schema(spark_schema(batch.schema))).to_pylist()

    grid = pa.fixed_shape_tensor(pa.uint8(), (2, 2))
    assert fitted(
        big=pa.array([2**64 - 1], pa.uint64()),
        half=pa.array([1.5]).cast(pa.float16()),
        wide=pa.array([Decimal("1.5")], pa.decimal256(54, 1)),
        at=pa.array([MOMENT], pa.timestamp("ns", "Asia/Shanghai")),
        clock=pa.array([1], pa.time64("ns")),
        grid=pa.array([[1, 2, 3, 255]], grid.storage_type).cast(grid),
        named=pa.array([[("a", 200)]], pa.map_(pa.string(), pa.uint8())),
    ) == [
        {
            "big": 2**64 - 1,
            "half": 1.5,
            "wide": "1.5",
            "at": MOMENT,
            "clock": "00:00:00.000000001",
            "grid": [1, 2, 3, 255],
            "named": [("a", 200)],
        }
    ]
    with pytest.raises(DataprepError, match=r"'at' is timestamp\[ns\].*nanoseconds"):
        fitted(at=pa.array([1], pa.timestamp("ns")))


@needs_spark_4
def test_the_odps_format_takes_the_drivers_credentials_to_the_executors(spark, server, capsys):
    parts = {f"p={p}": pa.table({"id": range(p * 900, p * 900 + 900)}) for p in range(3)}
    url = server.create({"id": "bigint"}, parts, keys={"p": "string"})
    dataprep.register_spark_formats(spark)
    server.inject("data", "cut", 429)
    frame = spark.read.format("odps").option("partition", "p=[12]").load(url)
    assert [tuple(row) for row in frame.collect()] == [(i, str(i // 900)) for i in range(900, 2700)]
    assert frame.count() == 1800
    assert server.counts["session"] == 2
    settings = spark.sql("set").collect()
    frame.explain(extended=True)
    assert SECRET not in str(settings) + capsys.readouterr().out


def test_credentials_can_be_kept_off_spark(spark, server, monkeypatch):
    url = server.create({"id": "bigint"})
    assert SECRET.encode() in pickle.dumps(open_reader(url))
    monkeypatch.setenv("DATAPREP_SEND_CREDENTIALS", "false")
    assert SECRET.encode() not in pickle.dumps(open_reader(url))


@pytest.mark.system
def test_flights_through_odps_with_faults_on_both_engines(spark, server, shared_data, tmp_path):
    options = pyarrow.csv.ConvertOptions(null_values=["NA"], strings_can_be_null=True)
    flights = pyarrow.csv.read_csv(shared_data / "real" / "flights.csv.gz", convert_options=options)
    place = flights.schema.get_field_index("time_hour")
    times = flights["time_hour"].cast(pa.timestamp("ms", "UTC"))
    flights = flights.set_column(place, "time_hour", times)
    parts = {
        f"origin={origin}": flights.filter(pc.field("origin") == origin).drop_columns("origin")
        for origin in ("EWR", "JFK", "LGA")
    }
    sql = {"int64": "bigint", "string": "string", "timestamp[ms, tz=UTC]": "datetime"}
    columns = {field.name: sql[str(field.type)] for field in parts["origin=EWR"].schema}
    url = server.create(columns, parts, keys={"origin": "string"})

    server.inject("data", "cut", 429, "short", 500, "corrupt", "expire")
    result = dataprep.convert(url, tmp_path / "spark", engine="spark")
    assert not server.faults["data"]
    table = table_of(tmp_path / "spark")
    assert result.records == table.num_rows == 336_776
    assert (table["dep_delay"].null_count, table["tailnum"].null_count) == (8255, 2512)
    assert pc.sum(table["dep_delay"]).as_py() == 4_152_200
    assert pc.sum(table["distance"]).as_py() == 350_217_607
    assert table == flights.sort_by("origin").select(table.column_names)
    parsed = [parse(record) for record in records_of(tmp_path / "spark")[::50]]
    delays = [row["dep_delay"][1][0] if "dep_delay" in row else None for row in parsed]
    assert delays == flights.sort_by("origin")["dep_delay"].to_pylist()[::50]

    dataprep.convert(url, tmp_path / "local", workers=1)
    assert shard_bytes(tmp_path / "local") == shard_bytes(tmp_path / "spark")
    assert SECRET not in (tmp_path / "spark" / "manifest.json").read_text()


MODEL = """
import keras
import tensorflow as tf


def custom_model():
    return keras.Sequential([keras.Input((1,)), keras.layers.Dense(1)])


def optimizer():
    return keras.optimizers.SGD(0.3)


loss = keras.losses.MeanSquaredError()


def dataset_fn(dataset, mode, metadata):
    assert metadata.column_dtypes == {"id": "int64", "x": "double", "y": "float"}

    def parse(row):
        x = tf.cast([row["x"]], tf.float32)
        return x if mode == "prediction" else (x, [row["y"]])

    return dataset.map(parse)
"""


@pytest.mark.system
def test_training_from_odps_and_predicting_to_it(spark, server, tmp_path):
    import trainer

    x = pa.array([i % 100 / 50 - 1 for i in range(2001)])
    y = pc.add(pc.multiply(x, 3), 1).cast(pa.float32())
    rows = pa.table({"id": range(2001), "x": x, "y": y})
    data = server.create({"id": "bigint", "x": "double", "y": "float"}, rows)
    model, run = tmp_path / "model.py", tmp_path / "run"
    model.write_text(MODEL)
    expected = [{"id": i, "prediction": pytest.approx(y[i].as_py(), abs=1e-3)} for i in range(2001)]

    server.inject("data", "short", 429)
    common = ("--model", model, "--data", data)
    assert (
        commands.succeed("train", *common, "--output", run, "--no-saved-model")["records"] == 2001
    )
    assert server.counts["session"] == 1

    created = server.unused_url()
    server.inject("block", "lost")
    options = ("--checkpoint", run, "--key-columns", "id", "--workers", 2)
    assert commands.succeed("predict", *common, *options, "--output", created)["records"] == 2001
    assert server.rows(created) == expected

    # The executors' environment has no credentials, for Spark started before they were set.
    existing = server.create({"id": "bigint", "prediction": "double"})
    trainer.predict(model, run, data, existing, key_columns=["id"], engine="spark", workers=1)
    assert server.rows(existing) == expected
    assert not [f for f in run.rglob("*") if f.is_file() and SECRET.encode() in f.read_bytes()]


@pytest.mark.classic
def test_the_private_names_that_need_a_session(spark):
    from dataprep.spark import private

    context = spark.sparkContext
    assert private.active_context() is context
    assert (private.count_slots(context), private.count_executors(context)) == (2, 0)


def test_a_column_is_added_in_arrow_beside_any_others(spark):
    from pyspark.ml.linalg import Vectors
    from pyspark.sql.types import LongType

    from dataprep.spark import private

    def doubled(arrays: Iterator[pa.Array]) -> Iterator[pa.Array]:
        yield from (pc.multiply(array, 2) for array in arrays)

    rows = [(3, Vectors.sparse(2, {1: 5}), MOMENT), (None, Vectors.dense(1, 2), None)]
    frame = spark.createDataFrame(rows, ["id", "a.b", "at"]).coalesce(1)
    both = private.with_arrow_column(frame, "twice", doubled, frame.id, LongType())
    assert both.columns == ["id", "a.b", "at", "twice"]
    assert list(map(tuple, both.collect())) == [
        (*row, twice) for row, twice in zip(frame.collect(), [6, None], strict=True)
    ]
