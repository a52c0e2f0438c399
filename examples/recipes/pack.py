"""Packs what tokens.py gave into sequences of one length. See docs/recipes.md."""

import numpy as np
import pyarrow as pa

from readers.examples import decode_record

SEQUENCES_AT_ONCE = 256  # A table of many is stored sooner than a dict for each.


def prepare_stream(records, length=1024, separator=50256, dtype="uint16"):
    end = np.array(separator, dtype).tobytes()
    size, waiting = SEQUENCES_AT_ONCE * length * len(end), bytearray()

    def sequences(data):
        count = len(data) // len(end)
        tokens = np.frombuffer(data + end * (-count % length), dtype)
        lengths = np.diff([*range(0, count, length), count])
        rows = pa.FixedSizeListArray.from_arrays(tokens, length)
        return pa.table({"tokens": rows, "length": lengths})

    for record in records:
        values = decode_record(record)["tokens"]
        is_raw = values and isinstance(values[0], bytes)  # --raw-arrays stores one value of bytes.
        waiting += values[0] if is_raw else np.array(values, dtype).tobytes()
        waiting += end
        while len(waiting) >= size:
            yield sequences(waiting[:size])
            del waiting[:size]
    if waiting:
        yield sequences(waiting)
