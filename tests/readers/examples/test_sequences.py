"""SequenceExamples in batches, against what protobuf makes of them."""

import functools

import pyarrow as pa
import pytest
from google.protobuf import descriptor_pb2, message_factory, text_format
from hypothesis import given
from hypothesis import strategies as st

from dataprep.encoding.columns import schema_of
from readers import DataprepError
from readers.examples import decode_batch, decode_numpy, infer_schema
from readers.examples.sequences import as_feature_lists
from readers.schema import merge_schemas, schema_from_json, schema_to_json
from tests.readers.examples.protos import Example, serialize

_DEFINITION = """
name: "sequence.proto" syntax: "proto3" dependency: "example.proto"
message_type { name: "FeatureList"
  field { name: "feature" number: 1 label: LABEL_REPEATED type_name: "Feature" } }
message_type { name: "ListEntry"
  field { name: "key" number: 1 type: TYPE_STRING }
  field { name: "value" number: 2 type_name: "FeatureList" } }
message_type { name: "FeatureLists"
  field { name: "feature_list" number: 1 label: LABEL_REPEATED type_name: "ListEntry" } }
message_type { name: "SequenceExample"
  field { name: "feature_lists" number: 2 type_name: "FeatureLists" } }
"""
_pool = Example.DESCRIPTOR.file.pool
_pool.Add(text_format.Parse(_DEFINITION, descriptor_pb2.FileDescriptorProto()))
_Sequence = message_factory.GetMessageClass(_pool.FindMessageTypeByName("SequenceExample"))
_FIELDS = {int: "int64_list", float: "float_list", bytes: "bytes_list"}


def sequence(context, **lists):
    """Return a serialized SequenceExample. Each of `lists` has a list of values for each step."""
    message = _Sequence()
    for name, steps in lists.items():
        feature_list = message.feature_lists.feature_list.add(key=name).value
        for values in steps:
            step = feature_list.feature.add()
            if values:
                getattr(step, _FIELDS[type(values[0])]).value.extend(values)
    return serialize(**context) + message.SerializeToString()


def steps_of(values):
    return st.lists(st.lists(values, max_size=3), max_size=12)


LISTS = st.fixed_dictionaries(
    {"tokens": steps_of(st.integers(-(2**63), 2**63 - 1))},
    optional={
        "frames": steps_of(st.floats(width=32, allow_nan=False)),
        "é": steps_of(st.binary(max_size=300)),
    },
)


@given(st.lists(LISTS, min_size=1, max_size=30), st.integers(1, 30))
def test_feature_lists_come_back_as_lists_of_lists(rows, cut):
    records = [sequence({"id": [number]}, **row) for number, row in enumerate(rows)]
    parts = [infer_schema(part) for part in (records[:cut], records[cut:]) if part]
    schema = schema_from_json(schema_to_json(functools.reduce(merge_schemas, parts)))
    names = {name for row in rows for name in row}
    batch = decode_batch(records, schema)
    assert batch.to_pylist() == [
        {"id": number, **dict.fromkeys(names), **row} for number, row in enumerate(rows)
    ]
    assert decode_batch([], schema).schema == batch.schema


def test_numpy_has_the_values_and_the_lengths_of_the_steps():
    records = [sequence({}, x=[[1, 2], [], [3]]), sequence({"id": [1]})]
    arrays = decode_numpy(records, infer_schema(records))
    assert (arrays["x"][0].tolist(), arrays["x.row_lengths"][0].tolist()) == ([1, 2, 3], [2, 0, 1])
    assert arrays["x"][1] is None


def test_a_name_in_both_halves_and_a_repeated_key():
    records = [sequence({"x": [7]}, x=[[0.0]]) + sequence({}, x=[[0.5], [1.5]])]
    decoded = decode_batch(records, infer_schema(records)).to_pylist()
    assert decoded == [{"x": 7, "feature_lists.x": [[0.5], [1.5]]}]


def test_a_declared_list_of_lists_is_read_from_the_feature_lists():
    columns = pa.schema({"id": pa.int32(), "words": pa.list_(pa.list_(pa.string()))})
    records = [sequence({"id": [1]}, words=[[b"a", b"b"], [b"c"]])]
    batch = decode_batch(records, as_feature_lists(schema_of(columns)))
    assert batch == pa.record_batch({"id": [1], "words": [[["a", "b"], ["c"]]]}, columns)


def test_steps_of_another_type_name_the_list_and_the_record():
    records = [sequence({}, x=[[1], [2]]), sequence({}, x=[[3], [b"4"]])]
    for read in (infer_schema, lambda them: decode_batch(them, infer_schema(them[:1]))):
        with pytest.raises(DataprepError, match="Feature list 'x'") as caught:
            read(records)
        assert caught.value.row == 1
