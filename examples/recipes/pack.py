"""Packs what tokens.py gave into sequences of one length. See docs/recipes.md."""

import itertools

import numpy as np
import pyarrow as pa

from readers import Feature
from readers.examples import decode_numpy, decode_record

DOCUMENTS_AT_ONCE = 1024  # Many records are decoded and stored sooner than each by itself.


def prepare_stream(records, length=1024, separator=50256, dtype="uint16"):
    end, rest = np.array([separator], dtype).tobytes(), b""
    while batch := list(itertools.islice(records, DOCUMENTS_AT_ONCE)):
        first, *others = documents(batch, dtype)
        tokens = np.frombuffer(end.join([rest + first, *others, b""]), dtype)
        whole = len(tokens) // length * length
        yield sequences(tokens[:whole], length, length)
        rest = tokens[whole:].tobytes()
    if count := len(rest) // len(end):
        yield sequences(np.frombuffer(rest + end * (length - count), dtype), length, count)


def documents(records, dtype):
    """Return the bytes of each record's tokens, which is what --raw-arrays stores."""
    if any(isinstance(value, bytes) for value in decode_record(records[0])["tokens"]):
        return decode_numpy(records, {"tokens": Feature("bytes")})["tokens"]
    lists = decode_numpy(records, {"tokens": Feature("int64", shape=(None,))})["tokens"]
    return [tokens.astype(dtype).tobytes() for tokens in lists]


def sequences(tokens, length, real):
    """Cut the tokens into a table of sequences, each with so many real tokens."""
    rows = pa.FixedSizeListArray.from_arrays(column(tokens), length)
    return pa.table({"tokens": rows, "length": column(np.full(len(rows), real))})


def column(numbers):
    """Do what `pa.array` does, without its slow import of pandas."""
    buffers = [None, pa.py_buffer(numbers)]
    return pa.Array.from_buffers(pa.from_numpy_dtype(numbers.dtype), len(numbers), buffers)
