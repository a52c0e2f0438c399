"""ArrayRecord, set up for lookups: one uncompressed record in a group, and no reading ahead."""

import os

import loader_samples as samples
from array_record.python.array_record_module import ArrayRecordReader, ArrayRecordWriter


def open_lookup(path):
    reader = ArrayRecordReader(path, "readahead_buffer_size:0,max_parallelism:0")
    return lambda number: reader.read([number])[0]


def write(path, kind, count):
    os.makedirs(os.path.dirname(path), exist_ok=True)
    writer = ArrayRecordWriter(path, "group_size:1,uncompressed")
    for number in range(count):
        writer.write(samples.content(kind, number))
    writer.close()
    look_up = open_lookup(path)
    if any(look_up(n) != samples.content(kind, n) for n in samples.random_numbers(count)[:300]):
        raise SystemExit(f"the {kind} records differ")
    return 1


samples.main(
    write=write, lookups=lambda path, kind, count: samples.lookup_rate(open_lookup(path), count)
)
