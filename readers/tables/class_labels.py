"""Reads the class names that Parquet and Arrow files state, and gives all files one numbering."""

from __future__ import annotations

import json
from collections.abc import Iterable, Iterator, Sequence

import pyarrow as pa
import pyarrow.compute as pc

from readers.arrow.casts import map_leaves
from readers.errors import DataprepError

LABEL = "label"
# The keys under which `export` states, in a file's metadata, its class names and its split.
CLASS_NAMES, FEATURE_CLASSES, SPLIT = b"class_names", b"feature_classes", b"dataprep_split"


def stated_classes(schema: pa.Schema) -> dict[str, tuple[str, ...]]:
    """Return, by feature, the class names from an export or from Hugging Face's `ClassLabel`s."""
    metadata = schema.metadata or {}
    try:
        if CLASS_NAMES in metadata or FEATURE_CLASSES in metadata:
            stated = dict(json.loads(metadata.get(FEATURE_CLASSES, "{}")))
            stated[LABEL] = json.loads(metadata.get(CLASS_NAMES, "null"))
        else:
            stated = dict(_class_labels(json.loads(metadata[b"huggingface"])["info"]["features"]))
    except (LookupError, TypeError, ValueError, RecursionError):  # Any tool may write metadata.
        return {}
    return {
        feature: tuple(names)
        for feature in integer_features(schema)
        if isinstance(names := stated.get(feature), list)
        and names
        and all(isinstance(name, str) for name in names)
    }


def _class_labels(described: object, path: tuple[str, ...] = ()) -> Iterator[tuple[str, object]]:
    """Yield each `ClassLabel`'s feature and names from Hugging Face's description of a column."""
    if isinstance(described, list) and described:
        yield from _class_labels(described[0], path)
    elif isinstance(described, dict):
        if not isinstance(kind := described.get("_type"), str):  # A struct.
            for name, field in described.items():
                yield from _class_labels(field, (*path, name))
        elif kind == "ClassLabel":
            yield ".".join(path), described.get("names")
        else:
            yield from _class_labels(described.get("feature"), path)


def integer_features(fields: Iterable[pa.Field], prefix: str = "") -> Iterator[str]:
    """Yield the names of the features of integers that these columns become."""
    for field in fields:
        kind = field.type
        while hasattr(kind, "value_type"):
            kind = kind.value_type
        if pa.types.is_struct(kind):
            yield from integer_features(kind, f"{prefix}{field.name}.")
        elif pa.types.is_integer(kind):
            yield prefix + field.name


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
