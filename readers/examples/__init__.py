"""Reads serialized `tf.train.Example`s without protobuf or TensorFlow.

`record` walks one record in plain Python. `wire` and `features` do the same for a whole batch in
numpy, with `ordered` as a shortcut. `values` restores the declared types, and `batches` and
`nesting` shape the result.
"""

from typing import TYPE_CHECKING

from readers.lazy import lazy_exports

if TYPE_CHECKING:
    from readers.examples.batches import decode_batch, decode_numpy
    from readers.examples.record import decode_record
    from readers.examples.sequences import infer_schema

__all__ = ["decode_batch", "decode_numpy", "decode_record", "infer_schema"]

__getattr__ = lazy_exports(
    __name__,
    {
        "decode_batch": "batches",
        "decode_numpy": "batches",
        "decode_record": "record",
        "infer_schema": "sequences",
    },
)
