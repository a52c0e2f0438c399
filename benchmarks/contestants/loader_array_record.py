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
        writer.write(samples.sample(kind, number)["data"])
    writer.close()
    look_up, numbers = open_lookup(path), samples.random_numbers(count)[:300]
    records = ({"id": n, "label": n % 1000, "data": look_up(n)} for n in numbers)
    return samples.check(records, kind, numbers)


samples.main(
    write=write, lookups=lambda path, kind, count: samples.lookup_rate(open_lookup(path), count)
)
