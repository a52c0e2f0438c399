"""What the loaders' contestants share: the samples, and how reading them is checked and timed.

A contestant is run as `SCRIPT ACTION FOLDER KIND=COUNT...`, and prints a figure for each kind.
"""

import itertools
import json
import random
import sys
import time
import zlib

import numpy as np

SIZES = {"1kB": 1000, "100kB": 100_000, "images": 224 * 224 * 3}
_SECONDS = 1.0


def sample(kind, number):
    data = random.Random(number).randbytes(SIZES[kind])
    if kind == "images":
        data = np.frombuffer(data, np.uint8).reshape(224, 224, 3)
    return {"id": number, "label": number % 1000, "data": data}


def _summary(record):
    data = record["data"]
    is_bytes = isinstance(data, bytes)
    form = "bytes" if is_bytes else (str(data.dtype), data.shape)
    return (
        int(record["id"]),
        int(record["label"]),
        form,
        zlib.crc32(data if is_bytes else data.tobytes()),
    )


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
