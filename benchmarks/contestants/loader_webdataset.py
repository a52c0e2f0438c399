"""WebDataset, with shuffled shards and a buffer of 1,000 samples."""

import glob
import itertools
import os

import loader_samples as samples
import webdataset

_EXTENSIONS = {"1kB": "txt", "100kB": "bin", "images": "npy"}


def open_stream(path, kind):
    shards = sorted(glob.glob(f"{path}/*.tar"))
    data = _EXTENSIONS[kind]
    return (
        webdataset.WebDataset(shards, shardshuffle=100)
        .shuffle(1000)
        .decode()
        .map(lambda one: {"id": int(one["__key__"]), "label": one["cls"], "data": one[data]})
    )


def write(path, kind, count):
    os.makedirs(path)
    with webdataset.ShardWriter(f"{path}/%05d.tar", maxsize=128e6, verbose=0) as sink:
        for number in range(count):
            one = samples.sample(kind, number)
            data = {_EXTENSIONS[kind]: one["data"]}
            sink.write({"__key__": str(number), "cls": one["label"], **data})
    return samples.check(open_stream(path, kind), kind, range(count))


def stream(path, kind, count):
    return samples.rate(itertools.repeat(open_stream(path, kind)))


samples.main(write=write, stream=stream)
