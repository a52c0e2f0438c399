import itertools

from hypothesis import given
from hypothesis import strategies as st

from dataprep.conversion.job import Part
from dataprep.conversion.stages.packing import Pack
from readers.datasets.manifest import Shard
from tests.dataprep.conversion.test_planning import options


@given(st.lists(st.tuples(st.integers(1, 60), st.integers(1, 9000))), options)
def test_shards_take_each_record_once_within_their_limits(sizes, options):
    parts = [Part(Shard(str(i), count, size, 0), size) for i, (count, size) in enumerate(sizes)]
    plans = list(Pack(options.records_per_file, options.shard_size).plan(parts))
    taken = [[(s.part, i) for s in plan for i in range(s.start, s.end)] for plan in plans]
    assert list(itertools.chain(*taken)) == [(p, i) for p in parts for i in range(p.shard.records)]
    if options.records_per_file:
        assert {len(shard) for shard in taken[:-1]} <= {options.records_per_file}
    else:
        for plan in plans:
            assert len(plan) == 1 or sum(s.part.shard.size for s in plan) <= options.shard_size
