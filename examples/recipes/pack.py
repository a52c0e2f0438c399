"""Packs what tokens.py gave into sequences of one length. See docs/recipes.md."""

import numpy as np

from readers.examples import decode_record


def prepare_stream(records, length=1024, separator=50256, dtype="uint16"):
    end = np.array(separator, dtype).tobytes()
    size, waiting = length * len(end), bytearray()
    for record in records:
        (tokens,) = decode_record(record)["tokens"]  # A raw array is one value of bytes.
        waiting += tokens
        waiting += end
        while len(waiting) >= size:
            yield {"tokens": np.frombuffer(waiting[:size], dtype), "length": length}
            del waiting[:size]
    if filled := len(waiting) // len(end):
        yield {"tokens": np.frombuffer(waiting + end * (length - filled), dtype), "length": filled}
