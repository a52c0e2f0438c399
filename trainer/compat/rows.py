"""A table's rows as ElasticDL's later readers gave them to `feed`: vectors of strings."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator

import numpy as np
import pyarrow as pa
import tensorflow as tf

from readers.base import Reader
from trainer.compat.readers import as_string, vector_columns


def string_rows(batches: Callable[[], Iterable[pa.RecordBatch]], reader: Reader) -> tf.data.Dataset:
    names = vector_columns(reader)

    def matrices() -> Iterator[np.ndarray]:
        for batch in filter(len, batches()):
            columns = [list(map(as_string, batch[name].to_pylist())) for name in names]
            yield np.array(columns, object).T

    spec = tf.TensorSpec((None, len(names)), tf.string)
    return tf.data.Dataset.from_generator(matrices, output_signature=spec).unbatch()
