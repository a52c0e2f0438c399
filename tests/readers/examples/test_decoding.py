import random
import struct
import tracemalloc

import numpy as np
import pyarrow as pa
import pytest
from google.protobuf.message import DecodeError
from hypothesis import example, given, settings
from hypothesis import strategies as st

from dataprep.encoding.columns import encode_batch
from readers import CorruptDataError, DataprepError, Feature
from readers.examples import decode_batch, decode_numpy, decode_record, infer_schema
from readers.examples.ordered import read_in_order
from readers.examples.wire import unpack_lone_varints, unpack_varints
from tests.readers.examples.protos import parse, serialize

KINDS = {"b": "bytes", "f": "float", "i": "int64", "": "int64", "é" * 70: "bytes"}
LISTS = {name: Feature(kind, shape=(None,)) for name, kind in KINDS.items()}
seeds = st.integers(0, 2**32).map(random.Random)


def varint(number, padding=0):
    number %= 2**64
    groups = [number >> shift & 0x7F for shift in range(0, number.bit_length() or 1, 7)]
    groups += [0] * min(padding, 5 - len(groups))
    return bytes(group | 0x80 for group in groups[:-1]) + bytes(groups[-1:])


def sized(number, content, padding=0):
    return varint(number << 3 | 2) + varint(len(content), padding) + content


class OddWriter:
    """Writes valid Examples in every way that protobuf allows and its own writers avoid."""

    def __init__(self, chance):
        self.chance, self.oddness = chance, chance.choice([0, 0.02, 0.3])

    def odd(self):
        return self.chance.random() < self.oddness

    def message(self, number, fields):
        unknown = [
            varint(5 << 3) + varint(-1),
            varint(6 << 3 | 1) + bytes(8),
            varint(7 << 3 | 5) + bytes(4),
            sized(3000, b"\xff\xff"),
            varint(9 << 3 | 3) + sized(1, b"\xff") + varint(9 << 3 | 4),
            varint(1 << 3 | 1) + bytes(8),
        ]
        fields = list(fields)
        while self.odd():
            fields.insert(self.chance.randint(0, len(fields)), self.chance.choice(unknown))
        content = b"".join(fields)
        return content if number is None else sized(number, content, self.odd() * 2)

    def in_parts(self, number, fields):
        if not self.odd():
            return [self.message(number, fields)]
        cut = self.chance.randint(0, len(fields))
        return [self.message(number, fields[:cut]), self.message(number, fields[cut:])]

    def lists(self, kind):
        chance, count = self.chance, self.chance.choice([0, 1, 1, 3, 30])
        if kind == "bytes":
            values = [chance.randbytes(chance.choice([0, 2, 130])) for _ in range(count)]
            return self.in_parts(1, [sized(1, value) for value in values])
        if kind == "float":
            number, tag = 2, b"\x0d"
            values = [struct.pack("<f", chance.random()) for _ in range(count)]
        else:
            number, tag = 3, b"\x08"
            values = [varint(chance.getrandbits(chance.randint(1, 64))) for _ in range(count)]
        cut = chance.randint(0, count) if self.odd() else 0
        fields = [tag + value for value in values[:cut]] + [sized(1, b"".join(values[cut:]))]
        return self.in_parts(number, fields)

    def entry(self, name):
        replaced = self.lists(self.chance.choice(["bytes", "float", "int64"])) if self.odd() else []
        keys = [sized(1, b"replaced")] * self.odd() + [sized(1, name.encode())]
        if not name and self.odd():
            keys = []
        value = self.in_parts(2, replaced + self.lists(KINDS[name]))
        return self.message(1, value + keys if self.odd() else keys + value)

    def example(self):
        names = self.chance.choices(list(KINDS), k=self.chance.randrange(6))
        return self.message(None, self.in_parts(1, [self.entry(name) for name in names]))


def as_rows(records):
    rows = decode_batch(records, LISTS).to_pylist()
    return [{name: v for name, v in row.items() if v is not None} for row in rows]


def by_protobuf(record):
    return {name: values for name, (_, values) in parse(record).items()}


@settings(max_examples=80)
@given(seeds, st.sampled_from([1, 30, 100]))
def test_any_valid_example_reads_as_protobuf_reads_it(chance, count):
    writer = OddWriter(chance)
    records = [writer.example() for _ in range(count)]
    expected = [by_protobuf(record) for record in records]
    assert as_rows(records) == expected
    assert [decode_record(record) for record in records] == expected
    kinds = {name: feature.kind for name, feature in infer_schema(records).items()}
    assert kinds == {name: KINDS[name] for row in expected for name in row}


@settings(max_examples=600)
@given(seeds, st.sampled_from([1, 30]))
@example(random.Random(2864), 1)  # A name that is not UTF-8, which a later one replaces.
def test_damaged_bytes_are_refused_or_read_as_protobuf_reads_them(chance, copies):
    record = bytearray(OddWriter(chance).example() + serialize(i=[300], f=[1.0]))
    for _ in range(chance.randint(1, 3)):
        at = chance.randrange(len(record))
        record[at : at + chance.randrange(2)] = chance.choice([b"", b"\xff", chance.randbytes(1)])
    good = serialize(b=[b"x"])
    records = [good, *[bytes(record)] * copies, good]
    try:
        expected = parse(records[1])
    except DecodeError:
        with pytest.raises(CorruptDataError):
            decode_record(records[1])
        expected = None
    try:
        rows = as_rows(records)
    except DataprepError as error:
        assert error.row == 1
        assert expected is None or "doesn't fit the schema" in str(error) or "range" in str(error)
    else:
        # Values that aren't asked for aren't unpacked, so damage within them may go unseen.
        assert rows[0] == rows[-1] == {"b": [b"x"]}
        if expected is not None:
            wanted = {name: expected[name][1] for name in KINDS if name in expected}
            assert repr(rows[1]) == repr(wanted)


@pytest.mark.parametrize("copies", [1, 50])
@pytest.mark.parametrize(
    ("record", "problem"),
    [
        (b"\x0a" + varint(2**62), "longer than the message"),
        (b"\x0a" + varint(2**35 + 2) + b"\x0a\x00", "longer than the message"),
        (b"\x0a" + b"\xff" * 30, "cut short or too long"),
        (b"\x0a", "cut short"),
        (b"\x0b" * 1000, "groups nest"),
        (b"\x00\x00", "out of range"),
        (b"\x0f", "wire type 7"),
        (sized(1, sized(1, sized(1, b"\xff"))), "not UTF-8"),
        (sized(1, sized(1, sized(1, b"f") + sized(2, sized(2, sized(1, b"abc"))))), "floats"),
        (sized(1, sized(1, sized(1, b"i") + sized(2, sized(3, sized(1, b"\x80"))))), "cut short"),
    ],
)
def test_corrupt_records_get_a_clear_error(record, problem, copies):
    with pytest.raises(CorruptDataError, match=problem) as caught:
        decode_batch([serialize(i=[1])] * 2 + [record] * copies, LISTS)
    assert caught.value.row == 2


@settings(max_examples=200)
@given(seeds)
def test_the_shortcut_for_tables_agrees_with_protobuf_or_declines(chance):
    names = {"i": "int64", "f" * 6: "float", "b" * chance.randint(1, 60): "bytes"}
    schema = {name: Feature(kind, shape=(None,)) for name, kind in names.items()}
    draws = [
        lambda: [chance.randint(-3, 999), 5],
        lambda: [0.5],
        lambda: [b"x" * chance.randrange(60)],
    ]
    rows = [
        {name: draw() for name, draw in zip(names, draws, strict=True) if chance.random() < 0.8}
        for _ in range(5)
    ]
    records = [serialize(**row) or b"\x0a\x00" for row in rows]
    assert read_in_order(pa.array(records, pa.large_binary()), schema) is not None
    damaged = bytearray(records[2])
    damaged[chance.randrange(len(damaged))] ^= chance.randrange(2) << chance.randrange(8)
    records[2] = bytes(damaged)
    for name, stored in (read_in_order(pa.array(records, pa.large_binary()), schema) or {}).items():
        expected = [by_protobuf(record).get(name) for record in records]
        assert stored.present.tolist() == [values is not None for values in expected]
        assert stored.counts.tolist() == [len(values or ()) for values in expected]
        assert repr(stored.values.to_pylist()) == repr([v for one in expected for v in one or ()])


def test_small_records_cannot_ask_for_much_memory():
    nested = encode_batch(pa.table({"a": [[[1]]]})).schema
    wide = {f"f{i}": Feature("int64") for i in range(10_000)}
    tracemalloc.start()
    for lengths in ([2**40], [-1, 2], [2**63 - 1, 2**63 - 1, 3]):
        with pytest.raises(DataprepError, match="row lengths don't add up"):
            decode_batch([serialize(a=[1], **{"a.row_lengths": lengths})], nested)
    for schema in (wide, {"a": Feature("float", shape=(1000, 1000))}):
        with pytest.raises(DataprepError, match="nearly all of them null"):
            decode_numpy([b""] * 10_000, schema)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 10_000_000


@pytest.mark.parametrize("decode", [decode_batch, decode_numpy])
@pytest.mark.parametrize(
    ("feature", "good", "bad", "problem"),
    [
        (Feature("int64"), [1], [1.0], "float values, not int64"),
        (Feature("int64"), [1], [1, 2], "2 values, not 1"),
        (Feature("int64", shape=(2,)), [1, 2], [1], "1 values, not 2"),
        (Feature("int64", shape=(None, 2)), [1, 2], [1], "not a multiple of 2"),
        (Feature("int64", "uint8"), [255], [256], "no uint8"),
        (Feature("int64", "bool"), [1], [2], "no bool"),
        (Feature("bytes", "string"), [b"a"], [b"\xff"], "no string"),
        (Feature("bytes", "double"), [bytes(8)], [bytes(7)], "no double"),
        (Feature("bytes", "decimal128(5, 1)"), [b"1.5"], [b"1.55"], "no decimal"),
        (Feature(None), None, [1], "int64 values"),
    ],
)
def test_a_record_that_does_not_fit_is_named(decode, feature, good, bad, problem):
    records = [serialize(a=good)] * 3 + [serialize(a=bad), serialize(a=good)]
    with pytest.raises(DataprepError, match=f"'a' doesn't fit the schema: .*{problem}") as caught:
        decode(records, {"a": feature})
    assert caught.value.row == 3


def test_an_error_far_into_a_batch_has_its_row():
    records = [serialize(b=[bytes(1000)])] * 4000 + [b"\xff"]
    with pytest.raises(CorruptDataError) as caught:
        decode_batch(records, LISTS)
    assert caught.value.row == 4000


def test_the_schema_of_foreign_records_is_inferred():
    records = [
        serialize(label=[1], vector=[1.0, 2.0], words=[b"a"], rare=None, never=None),
        serialize(words=[b"a", b"b"], vector=[3.0, 4.0], label=[0], rare=[5]),
    ]
    assert infer_schema(records) == {
        "label": Feature("int64", "int64"),
        "vector": Feature("float", "float", (2,)),
        "words": Feature("bytes", None, (None,)),
        "rare": Feature("int64", "int64", nullable=True),
        "never": Feature(None, nullable=True),
    }
    assert decode_batch(records, infer_schema(records))["rare"].to_pylist() == [None, 5]
    assert infer_schema([]) == infer_schema([b""]) == {}
    with pytest.raises(DataprepError, match="'label' is int64 in one record and bytes in another"):
        infer_schema([*records, serialize(label=[b"cat"])])


def test_numpy_batches():
    table = pa.table(
        {
            "small": pa.array([1, 2], pa.int8()),
            "gaps": [None, 7],
            "flag": [True, False],
            "text": ["é", None],
            "ragged": [[1.5, 2.5], None],
            "points": pa.array([[[1, 2]], []], pa.list_(pa.list_(pa.int64(), 2))),
            "when": pa.array([5, None], pa.timestamp("ms", "UTC")),
        }
    )
    arrays = decode_numpy(*encode_batch(table)[:2])
    assert [str(array.dtype) for array in arrays.values()] == [
        *("int8", "int64", "bool", "object", "object", "object", "datetime64[ms]")
    ]
    assert arrays["small"].tolist() == [1, 2]
    assert arrays["small"].flags.writeable
    assert arrays["gaps"].tolist() == [None, 7]
    assert arrays["flag"].tolist() == [True, False]
    assert arrays["text"].tolist() == ["é", None]
    assert (arrays["ragged"][0].tolist(), arrays["ragged"][1]) == ([1.5, 2.5], None)
    assert [points.shape for points in arrays["points"]] == [(1, 2), (0, 2)]
    assert arrays["when"][0] == np.datetime64(5, "ms")
    assert arrays["when"].mask.tolist() == [False, True]


def test_sequence_examples_are_shown_whole_and_never_cut_down_to_their_context():
    def feature_list(name, *steps):
        features = [sized(1, sized(3, sized(1, bytes(step)))) for step in steps]
        return sized(1, sized(1, name) + sized(2, b"".join(features)))

    record = serialize(id=[7]) + sized(2, feature_list(b"x", [1, 2], []) + feature_list(b"id", [3]))
    assert decode_record(record) == {"id": [7], "x": [[1, 2], []], "feature_lists.id": [[3]]}


@given(st.lists(st.integers(0, 2**64 - 1).map(varint) | st.binary(max_size=3), max_size=3))
@example([varint(2**56 - 1), varint(0), varint(300, padding=2)])
def test_lone_varints_are_read_as_runs_are_or_declined(pieces):
    offsets = np.cumsum([0, *map(len, pieces)])
    data = np.frombuffer(b"".join(pieces) + b"\xff" * 8, np.uint8)
    numbers = unpack_lone_varints(data, offsets[:-1], offsets[1:])
    is_lone = all(
        0 < len(piece) <= 8 and piece[-1] < 0x80 <= min(piece[:-1], default=0x80)
        for piece in pieces
    )
    assert (numbers is not None) == is_lone
    if is_lone:
        assert numbers.tolist() == unpack_varints(data[:-8], offsets)[0].tolist()
