"""Spark's conventions for paths, save modes and patterns, with its own Parquet as the judge."""

import os

import pyarrow as pa
import pyspark
import pytest

import dataprep
from dataprep.encoding.columns import encode_batch
from dataprep.spark.paths import DefaultFileSystem
from readers import DataprepError, open_reader, tfrecord
from readers.examples import decode_record
from tests.readers.io.stores.hdfs import ROOT_VARIABLE
from tests.readers.io.stores.servers import hdfs_stand_in

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(pyspark.__version__ < "4", reason="formats need Spark 4"),
]


@pytest.fixture(scope="module")
def hdfs_root(tmp_path_factory):
    with hdfs_stand_in(folder := tmp_path_factory.mktemp("hdfs")):
        yield folder / "root"


@pytest.fixture(scope="module")
def spark(hdfs_root, spark):
    for name in (ROOT_VARIABLE, "PYTHONPATH"):  # The JVM may be older than the stand-in.
        spark.sparkContext.environment[name] = os.environ[name]
    dataprep.register_spark_formats(spark)
    return spark


def write_part(path, *ids):
    path.parent.mkdir(parents=True, exist_ok=True)
    with tfrecord.Writer(str(path)) as writer:
        writer.write_batch(encode_batch(pa.record_batch({"id": ids})).records)


def ids_of(path):
    reader = open_reader(path, reader="tfrecord")
    records = (record for task in reader.tasks() for record in reader.read_records(task))
    return sorted(decode_record(record)["id"][0] for record in records)


def rows_of(frame):
    return frame.columns, sorted(map(tuple, frame.collect()))


@pytest.mark.parametrize(
    ("url", "folder", "path", "expected"),
    [
        ("hdfs://nn:8020", "/user/me", "/a//b/", "hdfs://nn:8020/a/b"),
        ("hdfs://nn:8020/ignored", "/user/me", "../a", "hdfs://nn:8020/user/a"),
        ("dbfs:///", None, "/Volumes/a", "dbfs:/Volumes/a"),
        ("file:///", "/home/me", "a", "/home/me/a"),
        ("hdfs://nn", None, "file:/a", "file:/a"),
        (None, None, "s3://b/a", "s3://b/a"),
    ],
)
def test_a_path_is_resolved_as_hadoop_does(url, folder, path, expected):
    assert DefaultFileSystem(url, folder).resolve(path) == expected


@pytest.mark.parametrize(("url", "path"), [("file:///", "a"), (None, "/a")])
def test_what_connect_does_not_tell_is_not_guessed(url, path):
    with pytest.raises(DataprepError, match=r"doesn't tell .* URL"):
        DefaultFileSystem(url, None).resolve(path)


@pytest.fixture
def default_root(spark, hdfs_root):
    """Make HDFS the default, and return the folder that stands in for it, for Hadoop and for us."""
    settings = {
        "fs.hdfs.impl": "org.apache.hadoop.fs.viewfs.ViewFileSystemOverloadScheme",
        "fs.hdfs.impl.disable.cache": "true",
        "fs.viewfs.mounttable.localhost.linkFallback": hdfs_root.as_uri(),
        "fs.defaultFS": "hdfs://localhost",
    }
    for name, value in settings.items():
        spark.conf.set(name, value)
    yield hdfs_root
    for name in settings:
        spark.conf.unset(name)


def test_a_path_with_no_scheme_is_on_the_default_file_system(spark, default_root, tmp_path):
    frame = spark.range(3, numPartitions=1)
    frame.write.parquet("sets/theirs")
    frame.write.format("tfrecord").save("sets/ours")
    (theirs,) = default_root.rglob("theirs")
    assert ids_of(theirs.with_name("ours")) == [0, 1, 2]
    assert rows_of(spark.read.format("tfrecord").load("sets/ours")) == rows_of(frame)
    dataprep.convert(frame, out := tmp_path / "out")
    assert not out.exists()
    assert ids_of(f"{default_root}{out}") == [0, 1, 2]
    assert dataprep.read_dataframe(spark, out).columns == ["id"]


def test_a_job_with_no_record_type_keeps_the_layout_that_it_finds(spark, tmp_path):
    write_part(tmp_path / "part-00000-ab-c000.tfrecord", 1)
    write_part(tmp_path / "day=1" / "part-r-00000", 2)
    for name in ("_SUCCESS", "._SUCCESS.crc", "day=1/.part-r-00000.crc"):
        (tmp_path / name).touch()

    def write(mode, id):
        frame = spark.range(id, id + 1, numPartitions=1)
        frame.write.format("tfrecord").mode(mode).save(str(tmp_path))

    write("ignore", 3)
    write("overwrite", 4)
    write("append", 5)
    assert sorted(path.name[:5] for path in tmp_path.iterdir()) == ["_SUCC", "part-", "part-"]
    assert ids_of(tmp_path / "part-*") == [4, 5]
    (tmp_path / "_spark_metadata").mkdir()
    with pytest.raises(DataprepError, match="output of a Spark stream"):
        write("append", 6)


def test_an_overwrite_with_a_dataset_leaves_no_other_rows(spark, tmp_path):
    write_part(tmp_path / "day=1" / "part-00000.tfrecord", 1)
    (tmp_path / "_SUCCESS").touch()
    writer = spark.range(1, numPartitions=1).write.format("recordio").mode("overwrite")
    writer.save(str(tmp_path))
    assert not [*tmp_path.glob("day=*"), *tmp_path.glob("_SUCCESS")]
    assert open_reader(tmp_path).manifest.records == 1
    for folder in (tmp_path, tmp_path / "new"):
        folder.mkdir(exist_ok=True)
        (folder / "part-00000.snappy.parquet").write_bytes(b"PAR1" * 20)
        with pytest.raises(DataprepError, match=r"snappy\.parquet, which no writer"):
            writer.save(str(folder))
    with pytest.raises(DataprepError, match="no buckets"):
        writer.bucketBy(2, "id").save(str(tmp_path))


def test_load_takes_braces_and_base_path(spark, tmp_path):
    import pyarrow.parquet as pq

    for id, folder in enumerate(["kind=a/day=1", "kind=a/day=2", "kind=b/day=1"]):
        write_part(tmp_path / "tfrecord" / folder / "part-0.tfrecord", id)
        (tmp_path / "parquet" / folder).mkdir(parents=True)
        pq.write_table(pa.table({"id": [id]}), tmp_path / "parquet" / folder / "part-0.parquet")

    def load(format, path, base):
        reader = spark.read.format(format)
        reader = (
            reader if base is None else reader.option("basePath", f"{tmp_path}/{format}/{base}")
        )
        return rows_of(reader.load(f"{tmp_path}/{format}/{path}"))

    for path, base in [("kind={a,b,c}/day={1,9}", ""), ("kind=a/day=2", "kind=a")]:
        assert load("tfrecord", path, base) == load("parquet", path, base)
    assert load("tfrecord", "kind=a/{day=2,*2,day=9}", None) == (["id", "day"], [(1, 2)])
    with pytest.raises(Exception, match="is not in basePath"):
        load("tfrecord", "kind=a", "kind=b")
