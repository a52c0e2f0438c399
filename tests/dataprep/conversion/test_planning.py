import itertools
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from dataprep.conversion import planning
from dataprep.conversion.tasks.splitting import Splitter
from dataprep.options import ConvertOptions
from readers import DataprepError, Task
from readers.options import parse_size

options = st.builds(
    ConvertOptions.parse,
    records_per_file=st.none() | st.integers(1, 50),
    shard_size=st.none() | st.integers(1, 20_000),
)


@given(st.lists(st.integers(0, 3000), max_size=300), options, st.integers(0, 300))
def test_files_are_cut_once_each_and_without_looking_far_ahead(sizes, options, known):
    files = [SimpleNamespace(number=i, size=size) for i, size in enumerate(sizes)]
    tasks = list(planning.cut_files(files, options))
    assert all(tasks)
    assert list(itertools.chain(*tasks)) == files
    early = list(planning.cut_files(files[:known], options))[:-2]
    assert early == tasks[: len(early)]


def test_the_last_tasks_of_small_files_are_short():
    files = [SimpleNamespace(number=i, size=8000) for i in range(60_000)]
    tasks = list(planning.cut_files(files, ConvertOptions.parse()))
    assert list(itertools.chain(*tasks)) == files
    assert max(map(len, tasks)) == 1536 and max(map(len, tasks[-10:])) <= 256


def test_a_small_job_has_many_tasks_and_a_large_one_has_shards():
    def cut(count, size, **options):
        files = [SimpleNamespace(size=size)] * count
        return [len(task) for task in planning.cut_files(files, ConvertOptions.parse(**options))]

    assert max(cut(100, 1000)) <= 8
    assert set(cut(20_000, 100_000)[-14:-1]) == {1199}
    assert set(cut(20_000, 100_000, records_per_file=1024)[-17:-1]) == {1024}


@given(st.lists(st.tuples(st.integers(0, 9), st.integers(0, 40))), st.integers(1, 30))
def test_ranges_are_regrouped_exactly(shards, step):
    def records(tasks):
        return [(task.shard_name, i) for task in tasks for i in range(task.start, task.end)]

    ranges = [Task(str(i), first, first + count) for i, (first, count) in enumerate(shards)]
    groups = [records(group) for group in planning.cut_ranges(ranges, step)]
    assert list(itertools.chain(*groups)) == records(ranges)
    assert {len(group) for group in groups[:-1]} <= {step}


def test_the_sides_of_keys_never_change():
    splitter = Splitter([("train", 0.5), ("val", 0.3), ("test", 0.2)], None)
    assert "".join(str(splitter.of_name(f"a/{i}.png")) for i in range(20)) == "21210021220202211220"
    assert splitter.of_name("./a/1.png") == splitter.of_name("a/1.png")


def test_sizes_as_people_write_them():
    sizes = {"128MB": 128_000_000, "64 mib": 64 << 20, "1.5g": 1_500_000_000, "700": 700, 5: 5}
    assert {text: parse_size("size", text) for text in sizes} == sizes


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"format": "tfrecord", "compression": "snappy"}, "one of auto, none, gzip, zlib"),
        ({"records_per_file": 0}, "1 or more; got 0"),
        ({"shard_size": "1,5GB"}, "such as 128MB"),
        ({"split": "train=0.9,val=0.2"}, "add up to 1"),
        ({"split": "train=0.5,Train=0.5"}, "twice"),
        ({"split": "../x=1"}, "A name has letters"),
        ({"split": "train"}, "must read like"),
        ({"append": True, "overwrite": True}, "not both"),
        ({"flat": True, "append": True}, "needs a manifest"),
        ({"max_errors": 3}, "needs --on-error skip"),
    ],
)
def test_wrong_options_are_named(given, message):
    with pytest.raises(DataprepError, match=message):
        ConvertOptions.parse(**given)
