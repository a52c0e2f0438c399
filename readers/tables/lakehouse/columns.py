"""Finds a table's present columns in data files that were written under earlier schemas."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import pyarrow as pa

FIELD_ID = b"PARQUET:field_id"


class Identity(NamedTuple):
    """How a column is recognised in a file, whatever it is called now.

    Attributes:
        id: Its Parquet field ID, which decides in a file that has IDs.
        names: The names under which other files store it.
        default: Its value in files that lack it.
    """

    id: int | None
    names: Sequence[str]
    default: Any = None


class TableColumn(NamedTuple):
    """A column or a nested field of a table's schema."""

    field: pa.Field
    identity: Identity
    children: Sequence[TableColumn]

    @classmethod
    def of(cls, field: pa.Field, identify: Callable[[pa.Field], Identity]) -> TableColumn:
        """Describe a field of a library's Arrow schema, whose metadata `identify` reads."""
        children = [cls.of(child, identify) for child in _children(field.type)]
        kind = _with_children(field.type, [child.field for child in children])
        return cls(pa.field(field.name, kind), identify(field), children)

    def find(self, stored: Sequence[pa.Field]) -> int | None:
        """Return this column's position among a file's fields, or None if the file lacks it."""
        ids = [field_id(field) for field in stored]
        if self.identity.id is not None and any(one is not None for one in ids):
            return ids.index(self.identity.id) if self.identity.id in ids else None
        for spell in (str, str.lower):  # Spark ignores letter case.
            names = {spell(name) for name in self.identity.names}
            if found := [at for at, field in enumerate(stored) if spell(field.name) in names]:
                return found[0]
        return None

    def repeat(self, value: Any, count: int) -> pa.Array:
        """Return `count` copies of a value, in this column's type."""
        kind = self.field.type
        if value is None:
            return pa.nulls(count, kind)
        return pa.repeat(pa.scalar(value, getattr(kind, "storage_type", kind)), count).cast(kind)

    def convert(self, array: pa.Array, stored: pa.DataType) -> pa.Array:
        """Give a file's values, whose type with its field IDs is `stored`, this column's type."""
        kind, fields = self.field.type, _children(stored)
        if pa.types.is_struct(kind) and pa.types.is_struct(stored):
            arrays = [
                child.repeat(child.identity.default, len(array))
                if (at := child.find(fields)) is None
                else child.convert(array.field(at), fields[at].type)
                for child in self.children
            ]
            return pa.StructArray.from_arrays(arrays, fields=list(kind), mask=array.is_null())
        if fields and any(child.children for child in self.children):
            array = self._convert_items(array, fields)
        return array.cast(kind)

    def _convert_items(self, array: pa.Array, fields: list[pa.Field]) -> pa.Array:
        """Convert the items of lists or maps, and keep their offsets and nulls."""
        is_map = pa.types.is_map(array.type)
        parts = array.values.flatten() if is_map else [array.values]
        items = [
            child.convert(part, field.type)
            for child, part, field in zip(self.children, parts, fields, strict=True)
        ]
        kind = _with_children(array.type, [child.field for child in self.children])
        if is_map:
            items = [pa.StructArray.from_arrays(items, fields=list(kind.field(0).type))]
        buffers = array.buffers()[: kind.num_buffers]
        return pa.Array.from_buffers(kind, len(array), buffers, offset=array.offset, children=items)


def field_id(field: pa.Field) -> int | None:
    """Return a field's Parquet field ID, if it has one."""
    text = (field.metadata or {}).get(FIELD_ID)
    return None if text is None else int(text)


def _children(kind: pa.DataType) -> list[pa.Field]:
    if pa.types.is_map(kind):
        return [kind.key_field, kind.item_field]
    return [kind.field(at) for at in range(kind.num_fields)]


def _with_children(kind: pa.DataType, fields: list[pa.Field]) -> pa.DataType:
    if pa.types.is_struct(kind):
        return pa.struct(fields)
    if pa.types.is_map(kind):
        return pa.map_(fields[0].type, fields[1].type)
    if pa.types.is_large_list(kind):
        return pa.large_list(fields[0].type)
    return pa.list_(fields[0].type, getattr(kind, "list_size", -1)) if fields else kind
