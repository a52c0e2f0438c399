"""A reader whose records are their own numbers, for testing what is built on readers."""

import itertools

from readers import Reader


class Numbered(Reader):
    """Shards of the given sizes. Each starts at 5, as a plugin's shard needn't start at 0."""

    def __init__(self, *sizes):
        self.sizes = sizes
        self.firsts = [0, *itertools.accumulate(sizes)]

    def create_shards(self):
        return {str(shard): (5, size) for shard, size in enumerate(self.sizes)}

    def read_records(self, task):
        base = self.firsts[int(task.shard_name)] - 5
        return (b"%d" % (base + at) for at in range(task.start, task.end))

    def fingerprint(self):
        return str(self.sizes)
