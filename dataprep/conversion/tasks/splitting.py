"""Which split a record goes to: by the hash of a key, or by the value of a column."""

from __future__ import annotations

import bisect
import itertools
import numbers
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from hashlib import blake2b
from typing import TYPE_CHECKING, Any

from dataprep.encoding.features import SchemaConflictError
from readers.errors import DataprepError
from readers.inventory.listing import encode_name
from readers.schema import Schema

if TYPE_CHECKING:
    import numpy as np
    import pyarrow as pa

# The value of a column that a record doesn't have.
ABSENT: Any = object()
MAX_SPLITS = 64
_SPLIT_NAME = re.compile(r"(?!index$)[a-z0-9][a-z0-9_-]{0,63}", re.IGNORECASE | re.ASCII)


class MissingSplitError(SchemaConflictError):
    """A record lacks the `--split-by` column. The input that it was made of may have it."""


class Splitter:
    """Gives each key its split's place in `names`, which is the same in every release."""

    def __init__(self, shares: Sequence[tuple[str, float]], key: str | None) -> None:
        self.names = [name for name, _ in shares]
        self._key = key
        self._bounds = [
            int(edge * 2**64) for edge in itertools.accumulate(s for _, s in shares[:-1])
        ]

    def of_key(self, key: bytes) -> int:
        return bisect.bisect(self._bounds, int.from_bytes(blake2b(key, digest_size=8).digest()))

    def of_name(self, name: str) -> int:
        return self.of_key(encode_name(name.removeprefix("./")))

    def of_batch(self, batch: pa.Array | pa.RecordBatch) -> np.ndarray:
        """Return the place in `names` of the split of each row or record."""
        import numpy as np
        import pyarrow as pa

        keys = self._keys(batch)
        if keys.null_count:
            raise DataprepError(
                f"The split key {self._key!r} is null in some records. Choose a key that all have."
            )
        if pa.types.is_dictionary(keys.type):
            keys = keys.dictionary_decode()
        try:
            if keys.type not in (pa.binary(), pa.large_binary()):
                keys = keys.cast(pa.large_string())
            distinct = keys.cast(pa.large_binary()).dictionary_encode()
        except pa.ArrowException:
            raise DataprepError(
                f"The split key {self._key!r} is {keys.type}. Choose a key of text or numbers."
            ) from None
        places = np.array([self.of_key(key) for key in distinct.dictionary.to_pylist()], int)
        return places[distinct.indices.to_numpy()]

    def _keys(self, batch: pa.Array | pa.RecordBatch) -> pa.Array:
        import pyarrow as pa

        if isinstance(batch, pa.Array):
            if self._key is None:
                return batch
            batch = decode_feature(batch, self._key, None)
            if self._key in batch.schema.names and batch[self._key].type == pa.float64():
                return _float_texts(batch[self._key])
        if self._key not in batch.schema.names:
            raise DataprepError(
                "Give --split-key with the column that identifies a sample"
                f"{f', not {self._key!r}' if self._key else ''}. "
                f"The columns are: {', '.join(batch.schema.names)}."
            )
        return batch[self._key]


def _float_texts(keys: pa.Array) -> pa.Array:
    """Spell a record's float as a float32 if it is one, whatever else its batch holds."""
    import pyarrow as pa
    import pyarrow.compute as pc

    floats = keys.cast(pa.float32(), safe=False)
    is_float32 = pc.equal(floats.cast(pa.float64()), keys)
    return pc.if_else(is_float32, floats.cast(pa.string()), keys.cast(pa.string()))


class SplitColumn:
    """`--split-by`: the column's value is the name of the split."""

    def __init__(self, name: str) -> None:
        self.name = name

    def of_value(self, value: object) -> str:
        if isinstance(value, bytes):
            value = value.decode(errors="replace")
        elif isinstance(value, numbers.Integral) and not isinstance(value, bool):
            value = str(value)
        if not (isinstance(value, str) and _SPLIT_NAME.fullmatch(value)):
            shown = "null" if value is None else f"{value!r:.80}"
            raise DataprepError(
                f"The --split-by column {self.name!r} is {shown}, which can't name a split. A name "
                "has letters, digits, - and _, and isn't 'index'. Have a hook give names such as "
                "'train' and 'val'."
            )
        return str(value)

    def of_output(self, output: Mapping[str, Any] | bytes, own: object, given: bytes | None) -> str:
        """Return a record's split, or else its input's: `own`, or that of the record `given`."""
        value = self._in_record(output) if isinstance(output, bytes) else output.get(self.name, own)
        if value is ABSENT:
            value = self._in_record(given) if own is ABSENT and given is not None else own
        if value is ABSENT:
            raise self._missing(features_of(output) if isinstance(output, bytes) else output)
        return self.of_value(value)

    def of_table(self, table: pa.RecordBatch | pa.Table) -> list[str]:
        """Return each row's split. A `RowError` names the row at fault."""
        from readers.examples.errors import RowError

        if self.name not in table.schema.names:
            raise self._missing(table.schema.names)
        values = table[self.name].to_pylist()
        names: dict[str, str] = {}
        for row, text in enumerate(texts := list(map(repr, values))):
            if text not in names:
                try:
                    names[text] = self.of_value(values[row])
                except DataprepError as error:
                    raise RowError(str(error), row) from None
        return [names[text] for text in texts]

    def of_records(self, records: pa.Array, schema: Schema | None) -> list[str]:
        return self.of_table(decode_feature(records, self.name, schema))

    def check_count(self, splits: Collection[str | None]) -> None:
        if len(splits) > MAX_SPLITS:
            raise SchemaConflictError(
                f"The --split-by column {self.name!r} has more than {MAX_SPLITS} values, and each "
                "would be a split. To keep equal values together, use --split with --split-key."
            )

    def _in_record(self, record: bytes) -> Any:
        values = features_of(record).get(self.name, [ABSENT])
        return values[0] if len(values) == 1 else values

    def _missing(self, names: Iterable[str]) -> DataprepError:
        return MissingSplitError(
            f"--split-by names {self.name!r}, which this record doesn't have. "
            f"It has: {', '.join(names) or 'no features':.500}."
        )


def features_of(record: bytes) -> dict[str, Any]:
    """Decode an Example. A hook may give any bytes, and others have no features."""
    from readers.examples import decode_record

    try:
        return decode_record(record)
    except DataprepError:
        return {}


def check_split_names(names: Sequence[str], split_by: str | None) -> None:
    """Refuse too many splits, and two whose names differ only in case."""
    if split_by:
        SplitColumn(split_by).check_count(names)
    folded: dict[str, str] = {}
    for name in names:
        if folded.setdefault(name.lower(), name) != name:
            raise SchemaConflictError(
                f"The splits {folded[name.lower()]!r} and {name!r} differ only in case, which "
                "not every file system tells apart. Have a hook give one of them."
            )


def decode_feature(records: pa.Array, name: str, schema: Schema | None) -> pa.RecordBatch:
    """Decode the feature as a column, or all features if there is none of that name."""
    from readers.examples import decode_batch, infer_schema

    schema = infer_schema(records) if schema is None else schema
    return decode_batch(records, {name: schema[name]} if name in schema else schema)
