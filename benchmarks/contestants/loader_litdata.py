"""LitData's StreamingDataset, over chunks of its usual 64 MB."""

import itertools
import os

import boto3  # noqa: F401
import loader_samples as samples
from litdata import StreamingDataset
from litdata.streaming import Cache


def write(path, kind, count):
    os.makedirs(path)
    cache = Cache(path, chunk_bytes="64MB")
    for number in range(count):
        cache[number] = samples.sample(kind, number)
    cache.done()
    cache.merge()
    return samples.check(StreamingDataset(path, shuffle=True), kind, range(count))


def stream(path, kind, count):
    return samples.rate(itertools.repeat(StreamingDataset(path, shuffle=True)))


def cloud(path, kind, count):
    options = {"endpoint_url": os.environ["AWS_ENDPOINT_URL"]}
    return samples.first_epoch_rate(
        lambda: StreamingDataset(
            path, cache_dir=os.environ["CACHE"], shuffle=True, storage_options=options
        ),
        count,
    )


samples.main(write=write, stream=stream, cloud=cloud)
