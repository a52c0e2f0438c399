import collections
import itertools
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from dataprep.conversion import planning
from dataprep.conversion.job import Part
from dataprep.conversion.stages import shuffling
from dataprep.conversion.tasks.splitting import Splitter
from dataprep.options import ConvertOptions
from readers import DataprepError, Task
from readers.datasets.manifest import Shard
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


@given(st.lists(st.tuples(st.integers(1, 60), st.integers(1, 9000))), options)
def test_shards_take_each_record_once_within_their_limits(sizes, options):
    parts = [Part(Shard(str(i), count, size, 0), size) for i, (count, size) in enumerate(sizes)]
    plans = list(planning.plan_shards(parts, options))
    taken = [[(s.part, i) for s in plan for i in range(s.start, s.end)] for plan in plans]
    assert list(itertools.chain(*taken)) == [(p, i) for p in parts for i in range(p.shard.records)]
    if options.records_per_file:
        assert {len(shard) for shard in taken[:-1]} <= {options.records_per_file}
    else:
        for plan in plans:
            assert len(plan) == 1 or sum(s.part.shard.size for s in plan) <= options.shard_size


def test_every_permutation_is_as_likely_when_memory_holds_two_records():
    def shuffled(seed):
        contents, names = {}, itertools.count()

        def run_of(records, key):
            part = Part(Shard(str(next(names)), len(records), 1, 0), len(records))
            contents[part] = np.random.default_rng([seed, *key]).permutation(records).tolist()
            return part

        def run(tasks, _):
            read = [([r for p, a, b in t.slices for r in contents[p][a:b]], t.seed) for t in tasks]
            assert all(len(records) <= 2 for records, _ in read)
            return [[run_of(records, key)] for records, key in read]

        runs = [run_of([0, 1], (0, 0, 0)), run_of([2, 3], (0, 0, 1))]
        return tuple(r for part in shuffling.shuffle(runs, seed, 0, 2, run) for r in contents[part])

    counts = collections.Counter(map(shuffled, range(2400)))
    assert set(counts) == set(itertools.permutations(range(4)))
    # Chi-squared with 23 degrees of freedom is over 50 once in a thousand times.
    assert sum((count - 100) ** 2 / 100 for count in counts.values()) < 50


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
