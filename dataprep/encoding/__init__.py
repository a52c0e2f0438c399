"""Turns Python and Arrow values into serialized `tf.train.Example`s.

There are two encoders, which store a value with the same bytes:

- `rows` encodes one dict at a time. `entries` holds its rules for each type of value.
- `columns` encodes a whole Arrow batch. It calls `flatten` to take nested columns apart, `values`
  to convert them to the stored types, and `wire` or `sparse` to write the bytes.

`objects` turns a hook's Python objects into Arrow, `declared` keeps a table's types through a row
hook, `features` collects the schema of the records, and `advice` logs hints for the user.

This file imports nothing, so that a worker that encodes dicts loads neither numpy nor pyarrow.
"""
