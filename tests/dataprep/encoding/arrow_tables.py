"""Random tables of every supported type, and what each row should be stored as.

A column is drawn as plain Python values together with their type, so that the expected features
come from those values and never from Arrow arrays or from the encoder's own logic.
"""

import decimal
import math
import random

import numpy as np
import pyarrow as pa
from hypothesis import strategies as st

_INTEGERS = [pa.type_for_alias(f"{u}int{bits}") for u in ("", "u") for bits in (8, 16, 32, 64)]
_TICKS = [
    *(pa.date32(), pa.time32("ms"), pa.time64("us"), pa.duration("s")),
    *(pa.timestamp("us"), pa.timestamp("ms", "Asia/Kolkata")),
]
_TEXT = [pa.string(), pa.large_string(), pa.string_view(), pa.dictionary(pa.int16(), pa.string())]
_BINARY = [pa.binary(), pa.large_binary(), pa.binary_view()]
_OTHERS = [pa.bool_(), pa.float16(), pa.float32(), pa.float64(), pa.binary(3), pa.null()]
_DECIMALS = [pa.decimal128(20, 4), pa.decimal256(60, 0)]
PLAIN_TYPES = _INTEGERS + _TICKS + _TEXT + _BINARY + _OTHERS + _DECIMALS


def _around(inner):
    keys = st.sampled_from([pa.string(), pa.int32()])
    return st.one_of(
        st.builds(lambda wrap, t: wrap(t), st.sampled_from([pa.list_, pa.large_list]), inner),
        st.builds(pa.list_view, inner),
        st.builds(pa.list_, inner.filter(lambda t: not _is_fixed(t)), st.integers(1, 3)),
        st.builds(pa.map_, keys, inner),
        st.lists(inner, min_size=1, max_size=3).map(
            lambda ts: pa.struct(zip("xyz", ts, strict=False))
        ),
    )


types = st.recursive(st.sampled_from(PLAIN_TYPES), _around, max_leaves=4)


@st.composite
def tables(draw):
    """Return a sliced and chunked table, and its rows."""
    chance = random.Random(draw(st.integers(0, 2**32)))
    schema = pa.schema(zip("abc", draw(st.lists(types, min_size=1, max_size=3)), strict=False))
    return table_of(schema, chance, draw(st.sampled_from([0, 1, 5, 60])))


def table_of(schema, chance, count):
    null_share = chance.choice([0, 0.2, 0.2, 0.7])
    rows = [{f.name: _value(f.type, chance, null_share) for f in schema} for _ in range(count + 3)]
    cut = chance.choice([len(rows), chance.randrange(len(rows))])
    parts = [pa.RecordBatch.from_pylist(part, schema) for part in (rows[:cut], rows[cut:]) if part]
    return pa.Table.from_batches(parts).slice(3), rows[3:]


def _value(t, chance, null_share):
    if chance.random() < null_share or t == pa.null():
        return None
    size = chance.choice([0, 1, 2, 4])
    if isinstance(t, pa.StructType):
        return {field.name: _value(field.type, chance, null_share) for field in t}
    if isinstance(t, pa.MapType):
        pair = ((t.key_type, 0), (t.item_type, null_share))
        return [tuple(_value(half, chance, n) for half, n in pair) for _ in range(size)]
    if t.num_fields:
        size = getattr(t, "list_size", size)
        return [_value(t.value_type, chance, null_share) for _ in range(size)]
    if t in _INTEGERS:
        limits = np.iinfo(str(t))
        low, high = limits.min, min(limits.max, 2**63 - 1)
        edge = 2 ** (7 * chance.randrange(10)) - chance.randrange(2)
        return min(chance.choice([low, high, edge, chance.randint(low, high) >> size * 14]), high)
    if t in _TICKS:
        return chance.randrange(0 if pa.types.is_time(t) else -80_000, 80_000)
    if pa.types.is_floating(t):
        limits = np.finfo(f"f{min(t.byte_width, 4)}")
        numbers = [
            -0.0,
            math.nan,
            -math.inf,
            limits.max,
            limits.smallest_subnormal,
            chance.random(),
        ]
        if t == pa.float64():
            numbers += [16777217.0, -1e300, 5e-324, 1e-40]
        number = np.dtype(f"f{t.byte_width}").type(chance.choice(numbers))
        return number if t == pa.float16() else float(number)
    if t in _DECIMALS:
        return decimal.Decimal(
            f"{chance.randint(1 - 10**t.precision, 10**t.precision - 1)}E-{t.scale}"
        )
    if t == pa.bool_():
        return chance.random() < 0.5
    size = chance.choices([size, 63, 120, 1100, 17_000], [400, 8, 4, 2, 1])[0]
    if t in _TEXT:
        return "".join(chance.choices(" a\0é漢🙂", k=size))
    return chance.randbytes(3 if t == pa.binary(3) else size)


def _is_fixed(t):
    return isinstance(t, pa.FixedSizeListType)


def _is_array(t):
    """Whether the type is stored as an n-dimensional array."""
    if not _is_fixed(t):
        return False
    return not t.value_type.num_fields and not pa.types.is_dictionary(t.value_type)


def stored(name, t, value):
    """Return the features of one value of a column: name -> (kind, values)."""
    if value is None:
        return {}
    features = _stored(name, t, [value], 0)
    return features or {f"{name}.mask": ("int64", [1])} if t.num_fields else features


def _stored(name, t, values, depth):
    def companion(role, depth=depth):
        return f"{name}.{role}" + (f"_{depth}" if depth > 1 else "")

    features = {}
    if None in values:
        features[companion("mask")] = ("int64", [int(v is not None) for v in values])
    if isinstance(t, pa.StructType):
        for field in t:
            inner = f"{name}.{field.name}", field.type
            column = [v and v[field.name] for v in values]
            features |= _stored(*inner, column, depth) if depth else stored(*inner, *column)
    elif _is_array(t):
        items = [item for v in values for item in v or [None] * t.list_size]
        features |= _stored(name, t.value_type, items, depth + 1)
    elif t.num_fields:
        items = [item for v in values for item in v or []]
        if depth:
            features[companion("row_lengths")] = ("int64", [len(v or []) for v in values])
        if isinstance(t, pa.MapType):
            features |= _stored(f"{name}.keys", t.key_type, [k for k, _ in items], depth + 1)
            features |= _stored(f"{name}.values", t.item_type, [v for _, v in items], depth + 1)
        else:
            features |= _stored(name, t.value_type, items, depth + 1)
    else:
        features[name] = _plain(t, values)
    return features


def _plain(t, values):
    if t == pa.null():
        return None, []
    if pa.types.is_floating(t):
        with np.errstate(over="ignore"):
            return "float", [math.nan if v is None else float(np.float32(v)) for v in values]
    if t in _TEXT:
        return "bytes", [(v or "").encode() for v in values]
    if t in _DECIMALS:
        return "bytes", [b"0" if v is None else str(v).encode() for v in values]
    if t in _BINARY or t == pa.binary(3):
        return "bytes", [v or bytes(3 if t == pa.binary(3) else 0) for v in values]
    return "int64", [int(v or 0) for v in values]
