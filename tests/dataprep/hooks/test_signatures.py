"""Which inputs a hook gets."""

import gzip
import zipfile

import pyarrow as pa
import pytest

import dataprep
from readers import DataprepError
from tests.stored import examples_of, records_of

LINES = b'{"text": "a"}\n{"text": "b"}\n'


@pytest.fixture
def tables(tmp_path):
    (tmp_path / "t.jsonl").write_bytes(LINES)
    (tmp_path / "t.jsonl.gz").write_bytes(gzip.compress(LINES))
    (tmp_path / "t.jsonl.zst").write_bytes(pa.compress(LINES, "zstd", asbytes=True))
    with zipfile.ZipFile(tmp_path / "t.zip", "w") as archive:
        archive.writestr("t.jsonl", LINES)
    return tmp_path


@pytest.mark.parametrize("name", ["t.jsonl", "t.jsonl.zst", "t.zip"])
def test_an_optional_parameter_never_makes_a_file_hook(tables, name, out, hook_file):
    hook = hook_file("def prepare_data(row, column_name='text'): return {'x': row[column_name]}")
    dataprep.convert(tables / name, out, hook=hook)
    assert examples_of(out) == [{"x": [b"a"]}, {"x": [b"b"]}]


@pytest.mark.parametrize("name", ["t.jsonl", "t.jsonl.gz", "t.jsonl.zst"])
def test_a_file_hook_gets_a_table_whole_only_on_request(tables, name, out):
    def hook(file, filename, password="hunter2"):
        return file.read()

    with pytest.raises(DataprepError, match=r"gives rows.*--reader folder") as refusal:
        dataprep.convert(tables / name, out, hook=hook)
    assert "hunter2" not in str(refusal.value)
    dataprep.convert(tables / name, out, hook=hook, reader="folder")
    assert records_of(out) == [(tables / name).read_bytes()]
