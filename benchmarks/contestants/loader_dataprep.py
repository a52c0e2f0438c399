"""TaskDataset and RandomAccess."""

import itertools
import os

import loader_samples as samples

from readers import RandomAccess


def open_stream(path, **options):
    from readers.torch import TaskDataset

    return TaskDataset(path, decode=True, shuffle=True, **options)


def epochs(dataset):
    for epoch in itertools.count():
        dataset.set_epoch(epoch)
        yield dataset


def rows(batch):
    return (dict(zip(batch, row, strict=True)) for row in zip(*batch.values(), strict=True))


def check(path, kind, count):
    samples.check(open_stream(path), kind, range(count))
    batches = open_stream(path, batch_size=64)
    samples.check(itertools.chain.from_iterable(map(rows, batches)), kind, range(count))
    numbers, records = samples.random_numbers(count)[:300], RandomAccess(path, decode=True)
    return samples.check(map(records.__getitem__, numbers), kind, numbers)


def stream(path, kind, count):
    return samples.rate(epochs(open_stream(path)))


def batches(path, kind, count):
    return samples.rate(epochs(open_stream(path, batch_size=64)), lambda batch: len(batch["id"]))


def lookups(path, kind, count):
    return samples.lookup_rate(RandomAccess(path).__getitem__, count)


def decoded(path, kind, count):
    return samples.lookup_rate(RandomAccess(path, decode=True).__getitem__, count)


def cloud(path, kind, count):
    # Like the peer's, these imports are not timed.
    import s3fs  # noqa: F401

    import readers.torch  # noqa: F401

    options = {"cache_dir": os.environ["CACHE"]} if "CACHE" in os.environ else {}
    return samples.first_epoch_rate(lambda: open_stream(path, **options), count)


def one_epoch(path, kind, count):
    return sum(1 for _ in open_stream(path))


samples.main(
    **{f.__name__: f for f in (check, stream, batches, lookups, decoded, cloud, one_epoch)}
)
