import gzip
import itertools
import pickle
import random
from collections import namedtuple
from decimal import Decimal
from unittest import mock

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from readers import CorruptDataError, open_reader
from readers.io import owned, storage
from readers.tables import binary, files, replay
from tests.readers.tables.rows import refusal, rows, table


@pytest.fixture
def save(tmp_path):
    def save(name, columns, **options):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        pq.write_table(pa.table(columns), path, **options)
        return str(path)

    return save


def test_outside_files_read_as_in_pyarrow(shared_data):
    paths = sorted((shared_data / "parquet").glob("*.parquet"))
    assert len(paths) == 9
    for path in paths:
        # As text, so that NaN equals NaN.
        assert repr(rows(path, 7)) == repr(pq.read_table(path).to_pylist()), path


def test_partition_folders_become_columns(save, tmp_path):
    save("t/year=2023/month=01/city=New%20York/a.parquet", {"x": [1]})
    save("t/year=2024/month=12/city=__HIVE_DEFAULT_PARTITION__/000000_0", {"x": [2]})
    save("t/_temporary/0/a.parquet", {"x": [3]})
    expected = [
        {"x": 1, "year": 2023, "month": "01", "city": "New York"},
        {"x": 2, "year": 2024, "month": "12", "city": None},
    ]
    assert rows(tmp_path / "t") == expected
    assert rows(tmp_path / "t/year=*/*/*/*") == expected
    assert rows([tmp_path / "t/year=2023", tmp_path / "t/year=2024"]) == expected
    assert rows(tmp_path / "t", columns="year") == [{"year": 2023}, {"year": 2024}]
    assert rows(tmp_path / "t/year=2023/month=01") == [{"x": 1, "city": "New York"}]


def test_types_that_differ_between_files_are_widened(save):
    a = save("a.parquet", {"n": pa.array([1], pa.int32()), "s": pa.nulls(1)})
    b = save("b.parquet", {"s": pa.array(["x"]).dictionary_encode(), "n": [2**40]})
    assert rows([a, b]) == [{"n": 1, "s": None}, {"n": 2**40, "s": "x"}]


@pytest.mark.parametrize(
    ("one", "other"), [(1, "1"), (2**53 + 1, 0.5), (Decimal("0.1"), 0.5), ([1], 1)]
)
def test_types_that_cannot_be_joined_exactly_are_refused(save, one, other):
    paths = [save("a.parquet", {"x": [one], "k": [1]}), save("b.parquet", {"x": [other], "k": [2]})]
    message = refusal(paths)
    assert "'x'" in message and "a.parquet" in message
    assert rows(paths, columns="k") == [{"k": 1}, {"k": 2}]


def test_a_missing_column_is_null_only_on_request(save):
    paths = [save("a.parquet", {"x": [1]}), save("b.parquet", {"x": [2], "y": [3]})]
    assert "union_columns=true" in refusal(paths)
    assert rows(paths, union_columns="true") == [{"x": 1, "y": None}, {"x": 2, "y": 3}]


def test_sources_that_would_repeat_rows_are_refused(save, write, tmp_path):
    path = save("t/a.parquet", {"x": [1]})
    assert "twice" in refusal([path, tmp_path / "t"])
    write("{}", "t/_delta_log/0.json")
    assert "delta" in refusal(tmp_path / "t").lower()  # The table is damaged, or the extra missing.


def test_damage_is_named(save, write):
    path = save("a.parquet", {"x": range(1000)}, write_page_checksum=True, compression="none")
    with open(path, "rb") as file:
        whole = file.read()
    for content in (b"", whole[:-9], whole[:500] + b"\xff" + whole[501:]):
        with pytest.raises(CorruptDataError, match=r"b\.parquet"):
            rows(write(content, "b.parquet"))


def test_rows_as_vectors(save):
    path = save("a.parquet", {"n": [1, None], "f": [0.5, 2.0], "s": ["x", "y"]})
    vectors = rows(path, columns="f,n", as_vector="true")
    np.testing.assert_array_equal(vectors, np.array([[0.5, 1], [2, np.nan]]))
    assert vectors[0].dtype == np.float32
    assert "'s'" in refusal(path, as_vector=True)


@pytest.mark.parametrize("store", ["memory", pytest.param("s3", marks=pytest.mark.slow)])
def test_urls(save, request, store):
    root = f"{request.getfixturevalue('s3') if store == 's3' else 'memory://'}/tables"
    stored = {
        "p/k=1/a.parquet": storage.read_bytes(save("a.parquet", {"x": [1, 2]})),
        "c.csv": b"x\n1\n2\n",
        "j.jsonl.gz": gzip.compress(b'{"x": 1}\n{"x": 2}'),
    }
    for name, data in stored.items():
        storage.write_atomically(f"{root}/{name}", data)
    for source in ("p", "p/*/*.parquet"):
        assert rows(f"{root}/{source}", 1) == [{"x": 1, "k": 1}, {"x": 2, "k": 1}]
    for source in ("c.csv", "j.jsonl.gz"):
        assert rows(f"{root}/{source}", 1) == [{"x": 1}, {"x": 2}]
    owned.remove_files(root, stored)


@pytest.fixture
def one_large_group(save, monkeypatch):
    monkeypatch.setattr(binary, "BATCH_ROWS", 64)
    monkeypatch.setattr(replay, "_SPILLED_PIECE_BYTES", 300)
    words = pa.array([f"w{n % 7}" for n in range(2000)]).dictionary_encode()
    return save("a.parquet", {"n": range(2000), "w": words})


def decodes_for(path, order):
    reader = open_reader(path)
    tasks = order(reader.tasks(50))
    reader = pickle.loads(pickle.dumps(reader))
    with mock.patch.object(reader, "_decode", wraps=reader._decode) as decode:
        for task in tasks:
            expected = [{"n": n, "w": f"w{n % 7}"} for n in range(task.start, task.end)]
            assert list(reader.read_records(task)) == expected
    return decode.call_count


def shuffled(tasks):
    return random.Random(0).sample(tasks, len(tasks))


def test_a_row_group_is_not_decoded_again_for_each_task(one_large_group):
    assert decodes_for(one_large_group, lambda tasks: tasks[1::3]) == 1
    assert decodes_for(one_large_group, shuffled) == 3


def test_a_full_temporary_folder_only_slows_reading(one_large_group, monkeypatch, caplog):
    monkeypatch.setattr(replay.shutil, "disk_usage", lambda _: namedtuple("Usage", "free")(4000))
    assert decodes_for(one_large_group, shuffled) > 3
    assert caplog.text.count("TMPDIR") == 1


def test_tiny_and_empty_row_groups(tmp_path):
    path = tmp_path / "a.parquet"
    numbers = pa.table({"n": range(100)})
    with pq.ParquetWriter(path, numbers.schema) as writer:
        for start, end in itertools.pairwise([0, 0, 3, 3, 50, 100, 100]):
            writer.write_table(numbers[start:end])
    assert table(path) == numbers
    assert len(open_reader(path).tasks()) == 1


@given(st.lists(st.tuples(st.integers(0, 10**6), st.integers(0, 300 << 20)), max_size=20))
def test_default_tasks_cover_a_file_in_bounded_pieces(parts):
    first_rows = [0, *itertools.accumulate(count for count, _ in parts)]
    file = files.TableFile(None, None, first_rows, [size for _, size in parts])
    cuts = files._task_bounds(file)
    assert (cuts[0], cuts[-1]) == (0, first_rows[-1]) and cuts == sorted(set(cuts))
    for start, end in itertools.pairwise(cuts):
        # One row of each part is allowed on top, as rows can't be divided.
        size = sum(
            size * max(min(end, first + count) - max(start, first) - 1, 0) / count
            for first, (count, size) in zip(first_rows, parts, strict=False)
            if count
        )
        assert size <= 2 * files.TASK_BYTES
