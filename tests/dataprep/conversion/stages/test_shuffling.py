import collections
import itertools

import numpy as np

from dataprep.conversion.job import Part
from dataprep.conversion.stages import shuffling
from readers.datasets.manifest import Shard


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
