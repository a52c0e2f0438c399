"""Which split a key belongs to. It depends on the key and the shares alone, in every release."""

from __future__ import annotations

import bisect
import itertools
from collections.abc import Sequence
from hashlib import blake2b
from typing import TYPE_CHECKING, Any

from readers.errors import DataprepError
from readers.files.listing import encode_name

if TYPE_CHECKING:
    import pyarrow as pa


class Splitter:
    """Gives each key the number of its split."""

    def __init__(self, shares: Sequence[tuple[str, float]], key: str | None) -> None:
        self._key = key
        self._bounds = [
            int(edge * 2**64) for edge in itertools.accumulate(s for _, s in shares[:-1])
        ]

    def of_key(self, key: bytes) -> int:
        return bisect.bisect(self._bounds, int.from_bytes(blake2b(key, digest_size=8).digest()))

    def of_name(self, name: str) -> int:
        return self.of_key(encode_name(name.removeprefix("./")))

    def of_batch(self, batch: pa.Array | pa.RecordBatch) -> Any:
        """A numpy array with the split of each row, or of each record."""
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
        sides = np.array([self.of_key(key) for key in distinct.dictionary.to_pylist()], int)
        return sides[distinct.indices.to_numpy()]

    def _keys(self, batch: pa.Array | pa.RecordBatch) -> pa.Array:
        import pyarrow as pa

        if isinstance(batch, pa.Array):
            if self._key is None:
                return batch
            from readers.examples import decode_batch, infer_schema

            schema = infer_schema(batch)
            batch = decode_batch(
                batch, {self._key: schema[self._key]} if self._key in schema else schema
            )
        if self._key not in batch.schema.names:
            raise DataprepError(
                "Give --split-key with the column that identifies a sample"
                f"{f', not {self._key!r}' if self._key else ''}. "
                f"The columns are: {', '.join(batch.schema.names)}."
            )
        return batch[self._key]
