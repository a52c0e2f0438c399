"""What the loaders' contestants share: the samples, and how reading them is checked and timed.

A contestant is run as `SCRIPT ACTION FOLDER KIND=COUNT...`, and prints a figure for each kind.
"""

import functools
import itertools
import json
import random
import sys
import time
import zlib
from pathlib import Path

import numpy as np

# benchmarks/loaders.py writes the real content here, which a peer's environment cannot make.
POOLS = Path(__file__).resolve().parents[2] / ".tools" / "samples"
_SECONDS = 1.0


@functools.cache
def _pool(kind):
    with np.load(POOLS / f"{kind}.npz") as stored:
        data, ends = stored["data"].tobytes(), stored["ends"].tolist()
    return [data[start:end] for start, end in itertools.pairwise([0, *ends])]


def content(kind, number):
    """Return the bytes of a sample: prose for `1kB`, a JPEG for `100kB`, pixels for `images`."""
    pool = _pool(kind)
    return pool[number % len(pool)]


def sample(kind, number):
    data = content(kind, number)
    if kind == "1kB":
        data = data.decode()
    elif kind == "images":
        data = np.frombuffer(data, np.uint8).reshape(224, 224, 3)
    return {"id": number, "label": number % 1000, "data": data}


def _summary(record):
    data = record["data"]
    if isinstance(data, str):
        form, data = "str", data.encode()
    elif isinstance(data, bytes):
        form = "bytes"
    else:
        form, data = (str(data.dtype), data.shape), data.tobytes()
    return int(record["id"]), int(record["label"]), form, zlib.crc32(data)


def check(records, kind, numbers):
    """Refuse anything but these samples, each once, in any order."""
    if sorted(map(_summary, records)) != sorted(_summary(sample(kind, n)) for n in numbers):
        raise SystemExit(f"the {kind} records differ")
    return 1


def rate(epochs, size=None):
    """Measure records per CPU second, threads included, over whole epochs of a second or more."""
    count, began = 0, time.process_time()
    for epoch in epochs:
        count += sum(map(size, epoch)) if size else sum(1 for _ in epoch)
        if (elapsed := time.process_time() - began) >= _SECONDS:
            break
    return count / elapsed


def random_numbers(count):
    return random.Random(0).choices(range(count), k=200_000)


def lookup_rate(look_up, count):
    numbers = itertools.cycle(random_numbers(count))
    look_up(0)
    return rate(map(look_up, itertools.islice(numbers, 500)) for _ in itertools.count())


def first_epoch_rate(open_stream, count):
    """Measure records per second on the clock, from opening the dataset to its last record."""
    began = time.perf_counter()
    ids = [record["id"] for record in open_stream()]
    seconds = time.perf_counter() - began
    if sorted(ids) != list(range(count)):
        raise SystemExit("the epoch's records differ")
    return count / seconds


def prepare_data(row):
    """dataprep's hook, for a table of kinds and numbers."""
    return sample(row["kind"], row["number"])


def main(**actions):
    """Run an action on a path, a kind and a count. A kind may have a suffix, as in `images-raw`."""
    action, folder, *kinds = sys.argv[1:]
    figures = {}
    for name, count in (kind.split("=") for kind in kinds):
        figures[name] = actions[action](f"{folder}/{name}", name.partition("-")[0], int(count))
    print(json.dumps(figures))
