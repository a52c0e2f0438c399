"""LitData's StreamingDataset, over chunks of its usual 64 MB."""

import itertools
import os

import boto3  # noqa: F401
import loader_samples as samples
from litdata import StreamingDataset
from litdata.streaming import Cache, downloader


def shuffled(path, **options):
    """Its default decodes a window of records for each one, and is 60x slower on large ones."""
    return StreamingDataset(path, shuffle=True, batch_decode=1, **options)


def write(path, kind, count):
    os.makedirs(path)
    cache = Cache(path, chunk_bytes="64MB")
    for number in range(count):
        cache[number] = samples.sample(kind, number)
    cache.done()
    cache.merge()
    return samples.check(shuffled(path), kind, range(count))


def stream(path, kind, count):
    return samples.rate(itertools.repeat(shuffled(path)))


def cloud(path, kind, count):
    # It gives obstore these options, which then doesn't read AWS_ALLOW_HTTP.
    downloader._OBSTORE_CLIENT_OPTIONS["allow_http"] = True
    options = {"endpoint_url": os.environ["AWS_ENDPOINT_URL"]}
    return samples.first_epoch_rate(
        lambda: shuffled(path, cache_dir=os.environ["CACHE"], storage_options=options), count
    )


samples.main(write=write, stream=stream, cloud=cloud)
