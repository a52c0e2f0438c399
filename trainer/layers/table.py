"""Rows of floats under int64 IDs, in one hash table per parameter server."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Iterator, Sequence

import numpy as np
import tensorflow as tf

from trainer.layers.initial import shard_of

# Saving and loading move this much at a time, so a table may outgrow the process that does it.
_CHUNK_BYTES = 32 << 20


def shard_devices() -> list[str | None]:
    """Return the devices for a new table's shards: each server, or None for this process."""
    if not isinstance(tf.distribute.get_strategy(), tf.distribute.ParameterServerStrategy):
        return [None]
    return [f"/job:ps/replica:0/task:{index}/device:CPU:0" for index in range(count_tasks("ps"))]


def count_tasks(role: str) -> int:
    """Count the processes of the connected cluster that have this role."""
    specs = [tf.DeviceSpec.from_string(one.name) for one in tf.config.list_logical_devices("CPU")]
    return len({spec.task for spec in specs if spec.job == role})


def placed_on(device: str | None) -> contextlib.AbstractContextManager:
    return tf.device(device) if device else contextlib.nullcontext()


class Table:
    """A sharded map from ID to row. An ID that was never written reads as `default`."""

    def __init__(self, default: Sequence[float], devices: Sequence[str | None]) -> None:
        self.width = len(default)
        self.devices = tuple(devices)
        self._default = np.array(default, np.float32)
        self.shards = tuple(self._make_shard(device) for device in devices)

    def _make_shard(self, device: str | None) -> tf.lookup.experimental.MutableHashTable:
        with tf.init_scope(), tf.device(device or "/device:CPU:0"):
            shard = tf.lookup.experimental.MutableHashTable(tf.int64, tf.float32, self._default)
        if device is None:
            # TensorFlow never frees a named table, and TensorFlow Serving takes no other kind.
            weakref.finalize(self, _empty, shard.resource_handle, self.width).atexit = False
        return shard

    def split(self, ids: tf.Tensor, *columns: tf.Tensor) -> list[tuple[tf.Tensor, ...]]:
        """Return, for each shard, its IDs and their entries in each of `columns`."""
        count = len(self.shards)
        if count == 1:
            return [(ids, *columns)]
        owners = shard_of(ids, count)
        parts = [tf.dynamic_partition(column, owners, count) for column in (ids, *columns)]
        return list(zip(*parts, strict=True))

    def read_shard(self, index: int, ids: tf.Tensor) -> tf.Tensor:
        with placed_on(self.devices[index]):
            rows = self.shards[index].lookup(ids, tf.constant(self._default))
        rows.set_shape([None, self.width])
        return rows

    def write_shard(self, index: int, ids: tf.Tensor, rows: tf.Tensor) -> None:
        with placed_on(self.devices[index]):
            self.shards[index].insert(ids, rows)

    def read(self, ids: tf.Tensor) -> tf.Tensor:
        if len(self.shards) == 1:
            return self.read_shard(0, ids)
        owned, places = zip(*self.split(ids, tf.range(tf.size(ids))), strict=True)
        found = [self.read_shard(index, part) for index, part in enumerate(owned)]
        return tf.ensure_shape(tf.dynamic_stitch(places, found), [None, self.width])

    def write(self, ids: np.ndarray, rows: np.ndarray) -> None:
        parts = self.split(tf.constant(ids, tf.int64), tf.constant(rows, tf.float32))
        for index, (owned, values) in enumerate(parts):
            self.write_shard(index, owned, values)

    def sizes(self) -> list[int]:
        """Return the number of rows in each shard."""
        return [int(shard.size()) for shard in self.shards]

    def clear(self) -> None:
        for shard, device in zip(self.shards, self.devices, strict=True):
            with placed_on(device):
                _empty(shard.resource_handle, self.width)

    def chunks(self) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yield all the IDs and their rows, in chunks of bounded size and in no fixed order."""
        step = max(1, _CHUNK_BYTES // (8 + 4 * self.width))
        for shard, device, size in zip(self.shards, self.devices, self.sizes(), strict=True):
            with placed_on(device):
                ids, rows = shard.export()
            for start in range(0, size, step):
                with placed_on(device):
                    chunk = ids[start : start + step], rows[start : start + step]
                yield chunk[0].numpy(), chunk[1].numpy()


def _empty(handle: tf.Tensor, width: int) -> None:
    with tf.init_scope():
        tf.raw_ops.LookupTableImportV2(
            table_handle=handle, keys=tf.zeros([0], tf.int64), values=tf.zeros([0, width])
        )
