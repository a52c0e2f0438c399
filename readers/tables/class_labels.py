"""Reads the class names that Parquet and Arrow files state, and gives all files one numbering."""

from __future__ import annotations

import json
from collections.abc import Sequence

import pyarrow as pa
import pyarrow.compute as pc

from readers.arrow.casts import map_leaves
from readers.errors import DataprepError

LABEL = "label"
# The keys under which `export` states, in a file's metadata, its class names and its split.
CLASS_NAMES, SPLIT = b"class_names", b"dataprep_split"


def stated_classes(schema: pa.Schema) -> tuple[str, ...]:
    """Return the names for `label` from an export or a Hugging Face `ClassLabel`, or else ()."""
    metadata = schema.metadata or {}
    if schema.names.count(LABEL) != 1:
        return ()
    numbers = schema.field(LABEL).type
    while hasattr(numbers, "value_type"):
        numbers = numbers.value_type
    try:
        if CLASS_NAMES in metadata:
            names = json.loads(metadata[CLASS_NAMES])
        else:
            feature = json.loads(metadata[b"huggingface"])["info"]["features"][LABEL]
            while isinstance(feature, list) or "feature" in feature:  # Lists of labels.
                feature = feature[0] if isinstance(feature, list) else feature["feature"]
            names = feature["names"] if feature["_type"] == "ClassLabel" else None
    except (LookupError, TypeError, ValueError, RecursionError):  # Any tool may write metadata.
        return ()
    are_names = isinstance(names, list) and all(isinstance(name, str) for name in names)
    return tuple(names) if are_names and pa.types.is_integer(numbers) else ()


def renumber(batch: pa.RecordBatch, numbers: Sequence[int], path: str) -> pa.RecordBatch:
    """Replace each label `n` of the file `path` by `numbers[n]`. A negative one means no class."""

    def renumbered(labels: pa.Array) -> pa.Array:
        wide = labels.cast(pa.int64())
        if (highest := pc.max(wide).as_py() or 0) >= len(numbers):
            raise DataprepError(
                f"{path} has the label {highest}, and names only {len(numbers)} classes. "
                "Correct its labels or its class names."
            )
        new = pa.array(numbers, pa.int64()).take(pc.max_element_wise(wide, 0))
        try:
            return pc.if_else(pc.less(wide, 0), wide, new).cast(labels.type)
        except pa.ArrowInvalid:
            raise DataprepError(
                f"{path} has labels of {labels.type}, too narrow for the classes of all the "
                "files. Write them with a wider type."
            ) from None

    place = batch.schema.get_field_index(LABEL)
    labels = map_leaves(batch[LABEL], renumbered).cast(batch[LABEL].type)
    return batch.set_column(place, batch.schema.field(place), labels)
