"""The plan by which small shards are packed, over many commits."""

import random

import pytest

from dataprep.conversion.assembly.tidying import plan_groups
from dataprep.options import ConvertOptions
from readers.datasets.manifest import Shard


@pytest.mark.parametrize("most_bytes", [100, 100_000, 2_000_000, 50_000_000])
def test_shards_stay_few_and_bytes_are_copied_seldom(most_bytes):
    numbers, options = random.Random(0), ConvertOptions.parse()
    shards, copied = [], 0
    for commit in range(600):
        shards.append(Shard(str(commit), 1, numbers.randint(1, most_bytes), 0))
        for group in list(plan_groups(shards, options, set())):
            at, size = shards.index(group[0]), sum(shard.size for shard in group)
            assert shards[at : at + len(group)] == group and size <= options.shard_size
            shards[at : at + len(group)] = [group[0]._replace(size=size)]
            copied += size
    total = sum(shard.size for shard in shards)
    assert len(shards) <= 12 + 3 * total / options.shard_size
    assert copied <= 8 * total + 600 * 2**18
