"""Batches of Examples as Arrow columns or numpy arrays."""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping

import numpy as np
import pyarrow as pa

from readers.examples.buffers import flags_of, numbers_of, offsets_from
from readers.examples.features import Examples, Records, Stored
from readers.examples.nesting import check_counts, nest
from readers.examples.values import restore
from readers.schema import Feature


def decode_batch(records: Records, schema: Mapping[str, Feature]) -> pa.RecordBatch:
    """The columns that the records were made from, nested ones put together again.

    Features that the schema leaves out are passed over. No records give the Arrow schema.
    """
    examples = Examples(records)
    columns = nest(schema, _read(examples, schema))
    if not columns:
        rows = pa.Array.from_buffers(pa.struct([]), examples.count, [None])
        return pa.RecordBatch.from_struct_array(rows)
    return pa.RecordBatch.from_arrays(list(columns.values()), list(columns))


def decode_numpy(records: Records, schema: Mapping[str, Feature]) -> dict[str, np.ndarray]:
    """An array for each feature, whose first axis is the records.

    Lists of varying length are arrays in an object array. In an object array a null is None; any
    other array that has nulls is a masked array.
    """
    stored = _read(Examples(records), schema)
    return {name: _to_numpy(name, schema[name], part) for name, part in stored.items()}


def _read(examples: Examples, schema: Mapping[str, Feature]) -> dict[str, Stored]:
    stored = examples.read(schema)
    # A null array takes as much room as a full one.
    arrays = {name: math.prod(f.block) for name, f in schema.items() if f.fixed and f.shape}
    examples.check_room(sum(size * int((~stored[n].present).sum()) for n, size in arrays.items()))
    return stored


def _to_numpy(name: str, feature: Feature, stored: Stored) -> np.ndarray:
    values = _flat_numpy(restore(name, feature, stored))
    present = stored.present
    if not feature.fixed:
        return _ragged(name, feature, stored, values)
    if feature.kind is None:
        return np.full(len(present), None)
    check_counts(name, stored, math.prod(feature.block), repeated=False)
    values = values.reshape(-1, *feature.block)
    if len(values) == len(present):
        return values
    filler = {"O": None, "f": np.nan}.get(values.dtype.kind, 0)
    full = np.full((len(present), *feature.block), filler, values.dtype)
    full[present] = values
    if values.dtype == object:
        return full
    mask = np.ones(full.shape, bool)
    mask[present] = False
    return np.ma.MaskedArray(full, mask)


def _ragged(name: str, feature: Feature, stored: Stored, values: np.ndarray) -> np.ndarray:
    bounds = itertools.pairwise(offsets_from(stored.counts).tolist())
    rows = [values[start:end] for start, end in bounds]
    if len(feature.shape) > 1 and feature.shape.count(None) == 1 and 0 not in feature.shape:
        shape = [size or -1 for size in feature.shape]
        check_counts(name, stored, -math.prod(shape), repeated=True)
        rows = [row.reshape(shape) for row in rows]
    ragged = np.fromiter(rows, object, len(rows))
    ragged[~stored.present] = None
    return ragged


def _flat_numpy(values: pa.Array) -> np.ndarray:
    declared = values.type
    if declared == pa.bool_():
        return flags_of(values, 1)
    if pa.types.is_temporal(declared):
        ticks = numbers_of(values, f"i{declared.byte_width}")
        if pa.types.is_date(declared):
            return ticks.astype("M8[D]" if declared == pa.date32() else "M8[ms]")
        return ticks.astype(f"{'M' if pa.types.is_timestamp(declared) else 'm'}8[{declared.unit}]")
    if pa.types.is_integer(declared) or pa.types.is_floating(declared):
        code = "f" if pa.types.is_floating(declared) else str(declared)[0]
        return numbers_of(values, f"{code}{declared.byte_width}").copy()
    return values.to_numpy(zero_copy_only=False)
