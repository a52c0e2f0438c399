"""The Example messages for protobuf, the oracle, without the cost of importing TensorFlow."""

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory, text_format

_DEFINITION = """
name: "example.proto" syntax: "proto3"
message_type { name: "BytesList"
  field { name: "value" number: 1 label: LABEL_REPEATED type: TYPE_BYTES } }
message_type { name: "FloatList"
  field { name: "value" number: 1 label: LABEL_REPEATED type: TYPE_FLOAT } }
message_type { name: "Int64List"
  field { name: "value" number: 1 label: LABEL_REPEATED type: TYPE_INT64 } }
message_type { name: "Feature" oneof_decl { name: "kind" }
  field { name: "bytes_list" number: 1 type_name: "BytesList" oneof_index: 0 }
  field { name: "float_list" number: 2 type_name: "FloatList" oneof_index: 0 }
  field { name: "int64_list" number: 3 type_name: "Int64List" oneof_index: 0 } }
message_type { name: "Entry"
  field { name: "key" number: 1 type: TYPE_STRING }
  field { name: "value" number: 2 type_name: "Feature" } }
message_type { name: "Features"
  field { name: "feature" number: 1 label: LABEL_REPEATED type_name: "Entry" } }
message_type { name: "Example" field { name: "features" number: 1 type_name: "Features" } }
"""

_pool = descriptor_pool.DescriptorPool()
_pool.Add(text_format.Parse(_DEFINITION, descriptor_pb2.FileDescriptorProto()))
Example = message_factory.GetMessageClass(_pool.FindMessageTypeByName("Example"))


def parse(record):
    """name -> (kind, values), as protobuf reads the record."""
    features = {}
    for entry in Example.FromString(record).features.feature:
        field = entry.value.WhichOneof("kind")
        values = list(getattr(entry.value, field).value) if field else []
        features[entry.key] = (field and field.removesuffix("_list"), values)
    return features


def serialize(**features):
    """Each feature is a list of ints, floats or bytes, or None for one that has no list."""
    example = Example()
    for name, values in features.items():
        feature = example.features.feature.add(key=name).value
        if values is not None:
            field = {int: "int64_list", float: "float_list", bytes: "bytes_list"}[type(values[0])]
            getattr(feature, field).value.extend(values)
    return example.SerializeToString()
