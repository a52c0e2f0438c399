"""Reads serialized `tf.train.Example`s without protobuf or TensorFlow.

There are four parsers, because each is the fastest for one job. The figures are CPU times for
records with 40 short features, or with one value of 1 kB.

- `record` walks any one record in plain Python. It needs no schema, and it reports all damage.
- `wire` and `features` parse a whole batch in numpy, 35 times as fast for 40 features.
- `ordered` is a shortcut for batches whose features are in the schema's order. It makes streams
  and large batches 1.6 to 2 times as fast.
- `single` decodes one record by its schema, for lookups and large records. It is 6 to 8 times as
  fast as `record`, and 50 times or more as fast as a batch of one.

`annexes` joins what a record holds beside a feature, such as the `rests` of float64s. `values`
restores the declared types, and `batches` and `nesting` shape the result.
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
