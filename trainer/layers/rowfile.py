"""A table in a checkpoint: an Arrow IPC file of `id` and `values` that says nothing of shards."""

from __future__ import annotations

from pathlib import Path

import pyarrow as pa

from readers.errors import CorruptDataError, DataprepError, check_version
from trainer.layers.table import Table

VERSION = 1


def write(path: Path, table: Table) -> None:
    columns = {"id": pa.int64(), "values": pa.list_(pa.float32(), table.width)}
    schema = pa.schema(columns, metadata={"version": str(VERSION)})
    with pa.ipc.new_file(str(path), schema) as writer:
        for ids, rows in table.chunks():
            values = pa.FixedSizeListArray.from_arrays(rows.reshape(-1), table.width)
            writer.write_batch(pa.record_batch([ids, values], schema=schema))


def read(path: Path, table: Table, layer: str) -> None:
    """Replace the contents of `table` with the rows in the file at `path`."""
    if not path.exists():
        raise DataprepError(
            f"{path.parent} has no {path.name} for Embedding {layer!r}. "
            "Use the model and optimizer that wrote this checkpoint."
        )
    try:
        with pa.OSFile(str(path)) as source, pa.ipc.open_file(source) as file:
            _check(path, file.schema, table, layer)
            table.clear()
            for index in range(file.num_record_batches):
                batch = file.get_batch(index)
                rows = batch["values"].flatten().to_numpy().reshape(-1, table.width)
                table.write(batch["id"].to_numpy(), rows)
    except pa.ArrowInvalid as error:
        raise CorruptDataError(f"{path} is damaged ({error}). Use an earlier checkpoint.") from None


def _check(path: Path, schema: pa.Schema, table: Table, layer: str) -> None:
    check_version(path, int(schema.metadata[b"version"]), VERSION)
    width = schema.field("values").type.list_size
    if width != table.width:
        raise DataprepError(
            f"{path} holds {width} values for each ID, but Embedding {layer!r} needs "
            f"{table.width}. Use the model and optimizer that wrote this checkpoint."
        )
