import zipfile
from types import SimpleNamespace

import pytest

from readers import DataprepError, Task, open_reader, register_reader
from readers.detect import detect_reader
from readers.errors import require
from tests.archives import write_tar


class TwoMethods:
    def __init__(self, uri, count=3):
        self.count = int(count)

    def create_shards(self):
        return {"only": (10, self.count)}

    def read_records(self, task):
        return [b"%d" % i for i in range(task.start, min(task.end, 14))]


def test_two_methods_make_a_reader():
    register_reader("two", TwoMethods)
    reader = open_reader("two://anything", count="4")
    assert reader.tasks(3) == [Task("only", 10, 13), Task("only", 13, 14)]
    task = SimpleNamespace(shard_name="only", start=11, end=13)
    assert [batch.to_pylist() for batch in reader.read_batches(task)] == [[b"11", b"12"]]
    with pytest.raises(DataprepError, match="10 to 20 were asked for, and 4 came"):
        list(reader.read_batches(Task("only", 10, 20)))
    with pytest.raises(DataprepError, match=r"'cuont'.*Its options are: count"):
        open_reader("two://anything", cuont=1)


def test_messages_say_what_to_do(tmp_path):
    with pytest.raises(DataprepError, match=r"no reader named 'tarr'.*recordio, tar, tfrecord"):
        open_reader(tmp_path, reader="tarr")
    with pytest.raises(DataprepError, match="no such file or folder"):
        open_reader(tmp_path / "absent.tar")
    with pytest.raises(DataprepError, match="nothing matches"):
        open_reader(f"{tmp_path}/*.tar")
    with pytest.raises(DataprepError, match=r'pip install "\.\[spark\]"'):
        require("not_a_module.sql", "spark")
    with pytest.raises(DataprepError, match="holds a password") as caught:
        open_reader("sftp://me:hunter2@127.0.0.1/x.tar")
    assert "hunter2" not in str(caught.value)


def test_sources_are_told_by_content_and_by_name(tmp_path):
    write_tar(tmp_path / "nameless", [("a", b"1")], "w:bz2")
    write_tar(tmp_path / "LOUD.TAR", [("a", b"1")])
    zipfile.ZipFile(tmp_path / "x.zip", "w").close()
    (tmp_path / "texts").mkdir()
    for name in ("a.txt", "b.txt", "labels.csv"):
        (tmp_path / "texts" / name).write_text("some words, in a file of their own")
    kinds = {
        "nameless": "tar",
        "LOUD.TAR": "tar",
        "x.zip": "zip",
        "texts": "folder",
        "texts/a.txt": "lines",
    }
    assert {name: detect_reader([str(tmp_path / name)]) for name in kinds} == kinds
    with pytest.raises(DataprepError, match="different kinds"):
        open_reader([tmp_path / "x.zip", tmp_path / "LOUD.TAR"])
