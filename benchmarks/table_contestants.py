"""The timed loops of `tables`. Each runs in its own environment, so each imports what it uses.

Usage: python table_contestants.py NAME INPUT SAMPLE. Prints rows per second, and writes its first
rows to SAMPLE as JSON, to be compared with the other contestants'.
"""

from __future__ import annotations

import itertools
import json
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

SAMPLE_ROWS = 1000
_ENCODED_AT_ONCE = 16_384

Outcome = tuple[float, list[Any]]


def _batches(parquet: str) -> Iterator[Any]:
    import pyarrow.parquet as pq

    return pq.ParquetFile(parquet).iter_batches(_ENCODED_AT_ONCE, use_threads=False)


def _time_encoder(encode: Any, batches: Iterator[Any]) -> tuple[float, Any]:
    """Only encoding is timed, in CPU time, so that threads would be no advantage."""
    rows, seconds, first = 0, 0.0, None
    for batch in batches:
        began = time.process_time()
        records = encode(batch)
        seconds += time.process_time() - began
        rows += len(records)
        first = records[:SAMPLE_ROWS] if first is None else first
    return rows / seconds, first


def our_encoder(parquet: str) -> Outcome:
    from dataprep.encoding.columns import encode_batch

    rate, first = _time_encoder(lambda batch: encode_batch(batch).records, _batches(parquet))
    return rate, [record.hex() for record in first.to_pylist()]


def tfx_bsl(parquet: str) -> Outcome:
    import numpy as np
    import pyarrow as pa

    # The Python class of this name only forwards to this one, and needs TensorFlow's packages.
    from tfx_bsl.cc.tfx_bsl_extension.coders import RecordBatchToExamplesEncoder

    def as_lists(column: Any) -> Any:
        """Make the list columns that tfx-bsl needs. This is not counted against it."""
        offsets = np.append(0, column.is_valid().to_numpy(zero_copy_only=False).cumsum())
        values = column.drop_null()
        values = values.cast(pa.large_binary()) if values.type == pa.string() else values
        return pa.LargeListArray.from_arrays(offsets, values, mask=column.is_null())

    batches = (
        pa.record_batch([*map(as_lists, b.columns)], b.schema.names) for b in _batches(parquet)
    )
    rate, first = _time_encoder(RecordBatchToExamplesEncoder(None).Encode, batches)
    return rate, [record.hex() for record in first]


def protobuf(parquet: str) -> Outcome:
    """Read and encode row by row, in protobuf's quickest way, and write nothing."""
    from tfrecord.example_pb2 import Example

    rows, first, began = 0, [], time.perf_counter()
    for batch in _batches(parquet):
        for row in batch.to_pylist():
            example = Example()
            features = example.features.feature
            for name, value in row.items():
                if isinstance(value, str):
                    features[name].bytes_list.value.append(value.encode())
                elif isinstance(value, int):
                    features[name].int64_list.value.append(value)
                elif value is not None:
                    features[name].float_list.value.append(value)
            record = example.SerializeToString()
            rows += 1
            if rows <= SAMPLE_ROWS:
                first.append(record.hex())
    return rows / (time.perf_counter() - began), first


def our_decoder(dataset: str) -> Outcome:
    import pyarrow.compute  # noqa: F401 (No contestant's imports are timed.)

    from readers import open_reader
    from readers.examples.batches import decode_numpy

    rows, first, began = 0, None, time.perf_counter()
    reader = open_reader(dataset)
    for task in reader.tasks():
        for records in reader.read_batches(task):
            arrays = decode_numpy(records, reader.metadata.schema)
            rows += len(arrays["label"])
            first = first or arrays
    rate = rows / (time.perf_counter() - began)
    columns = [array[:SAMPLE_ROWS].tolist() for array in first.values()]
    return rate, [
        {name: value for name, value in zip(first, row, strict=True) if value is not None}
        for row in zip(*columns, strict=True)
    ]


def tfrecord(dataset: str) -> Outcome:
    """Read a dict per record. Stacking those into batches is not counted against the peer."""
    from tfrecord.reader import tfrecord_loader

    files = sorted(Path(dataset).glob("data/*.tfrecord"))
    began = time.perf_counter()
    records = itertools.chain.from_iterable(tfrecord_loader(str(file), None) for file in files)
    first = list(itertools.islice(records, SAMPLE_ROWS))
    rate = (len(first) + sum(1 for _ in records)) / (time.perf_counter() - began)
    return rate, [
        {name: v.decode() if isinstance(v, bytes) else v.item() for name, v in record.items()}
        for record in first
    ]


if __name__ == "__main__":
    contestant, source, sample_file = sys.argv[1:]
    rows_per_second, sample = globals()[contestant](source)
    Path(sample_file).write_text(json.dumps(sample))
    print(rows_per_second)
