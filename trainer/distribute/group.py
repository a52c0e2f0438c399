"""The workers of one job, and the sums that they share.

Every worker holds an ordinary Keras model. `MultiWorkerMirroredStrategy` only carries tensors
between them, so saving a model or reading a metric never waits for another worker.
"""

from __future__ import annotations

import contextlib
import json
import os
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import cast

import numpy as np
import tensorflow as tf

from readers.errors import DataprepError
from trainer.data.batches import Tensors
from trainer.distribute.cluster import Cluster
from trainer.distribute.network import Network
from trainer.distribute.peering import Peering
from trainer.distribute.watchdog import Watchdog
from trainer.group import Group, Value
from trainer.private.tensorflow import reusing_collectives

_BROADCAST_WORDS = 1 << 23
_SECONDS_PER_HEARTBEAT = 1


class CollectiveGroup(Group):
    """Several workers that exchange values through TensorFlow's collectives."""

    def __init__(self, strategy: tf.distribute.Strategy, rank: int, timeout: float) -> None:
        self._strategy = strategy
        self._watchdog = Watchdog(timeout)
        self.rank = rank
        self.size = strategy.num_replicas_in_sync
        self._options: tf.distribute.experimental.CommunicationOptions | None = None
        self._sum_words = tf.function(
            lambda words: self.all_reduce([words])[0],
            input_signature=[tf.TensorSpec([None], tf.int64)],
            autograph=False,
        )

    @classmethod
    def join(cls, peering: Peering) -> Group:
        """Join the workers in TF_CONFIG. This must be the process's first use of TensorFlow."""
        cluster = Cluster.from_environment()
        if cluster is None:
            return Group()
        if others := set(cluster.addresses) - {"chief", "worker"}:
            raise DataprepError(
                f"TF_CONFIG has the role {others.pop()!r}, and all-reduce takes only chief and "
                "worker. For parameter servers, add --strategy ps."
            )
        if len(cluster.members) == 1:
            return Group()
        gpu = _take_one_gpu(cluster)
        network = Network(cluster, peering)
        # Once TensorFlow waits for a peer, it heeds neither our timeout nor Ctrl-C.
        chief, *rest = cluster.places("chief", "worker")
        network.wait_for(rest if cluster == chief else [chief], serving=cluster != chief)
        resolver = tf.distribute.cluster_resolver.SimpleClusterResolver(
            tf.train.ClusterSpec(network.addresses),
            task_type=cluster.role,
            task_id=cluster.number,
            num_accelerators={"GPU": len(tf.config.get_visible_devices("GPU"))},
        )
        with network.starting_server():
            try:
                strategy = tf.distribute.MultiWorkerMirroredStrategy(resolver)
            except RuntimeError as error:
                raise DataprepError(
                    f"The workers in TF_CONFIG can't be joined: {error}. "
                    "Run each job in a new process that has not used TensorFlow yet."
                ) from error
        group = cls(strategy, cluster.rank, peering.timeout)
        group.choose_transport(gpu)
        return group

    def choose_transport(self, gpu: str | None) -> None:
        """Ask for NCCL if every worker has a GPU to itself, which NCCL needs.

        A worker may be shown only its own GPU, as on Spark, so all compare their GPUs' names.
        """
        if None not in (gpus := self.gather(gpu)) and len(set(gpus)) == len(gpus):
            collectives = tf.distribute.experimental
            nccl = collectives.CommunicationImplementation.NCCL
            self._options = collectives.CommunicationOptions(implementation=nccl)

    def all_reduce(self, values: Sequence[Tensors]) -> list[Tensors]:
        sums = list(values)
        packs: dict[tuple[bool, tf.DType], list[int]] = {}
        for place, value in enumerate(values):
            if value is not None:
                packs.setdefault((isinstance(value, tf.IndexedSlices), value.dtype), []).append(
                    place
                )
        for places in packs.values():
            terms = [values[place] for place in places]
            self._watchdog.count_after(terms)
            pack = self._strategy.run(self._sum_replicas, args=(terms,))
            self._watchdog.count_after(pack)
            for place, total in zip(places, pack, strict=True):
                sums[place] = total
        return sums

    def sum(self, counts: Sequence[int]) -> list[int]:
        return self._sum_words(np.array(counts, np.int64)).numpy().tolist()

    def gather(self, value: Value) -> list[Value]:
        mine = json.dumps(value).encode()
        lengths = self.sum([len(mine) * (rank == self.rank) for rank in range(self.size)])
        starts = np.cumsum([0, *lengths]).tolist()
        everyone = bytearray(starts[-1])
        everyone[starts[self.rank] : starts[self.rank + 1]] = mine
        merged = self._merge(everyone)
        return [json.loads(merged[at : at + n]) for at, n in zip(starts, lengths, strict=False)]

    def from_chief(self, work: Callable[[], Value]) -> Value:
        """Run `work` on the chief alone, and return its small JSON result on every worker.

        Waiting for a lock or an upload may outlast the watchdog's patience, so the chief keeps
        telling the others that it is alive. `work` must not use the group.
        """
        self.sum([0])  # Traces the sum in this thread.
        if not self.is_chief:
            while not self.sum([0])[0]:
                pass
            return cast("Value", self.gather(None)[0])
        done = threading.Event()

        def send_heartbeats() -> None:
            while not done.wait(_SECONDS_PER_HEARTBEAT):
                self.sum([0])

        with ThreadPoolExecutor(1) as thread:
            heartbeats = thread.submit(send_heartbeats)
            try:
                result = work()
            finally:
                done.set()
        heartbeats.result()
        self.sum([1])
        return self.gather(result)[0]

    def broadcast(self, arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
        arrays = [np.asarray(array) for array in arrays]
        if self.is_chief:
            merged = self._merge(b"".join(array.tobytes() for array in arrays))
        else:
            merged = self._merge(bytes(sum(array.nbytes for array in arrays)))
        starts = np.cumsum([0, *(array.nbytes for array in arrays)])
        return [
            np.frombuffer(merged, array.dtype, array.size, start).reshape(array.shape)
            for array, start in zip(arrays, starts, strict=False)
        ]

    def _sum_replicas(self, values: list[Tensors]) -> list[Tensors]:
        # A sum needs its terms to name a device, which those made outside the strategy don't.
        placed = tf.nest.map_structure(tf.identity, values, expand_composites=True)
        context = tf.distribute.get_replica_context()
        is_fixed = all(
            isinstance(one, tf.Tensor) and one.shape.is_fully_defined() for one in placed
        )
        # This saves one of gRPC's round trips, so NCCL keeps TensorFlow's default.
        is_reused = is_fixed and self._options is None
        with reusing_collectives() if is_reused else contextlib.nullcontext():
            return context.all_reduce(tf.distribute.ReduceOp.SUM, placed, self._options)

    def _merge(self, data: bytes | bytearray) -> bytes:
        """Overlay the workers' equally long buffers. Each byte must be zero in all but one."""
        words = np.frombuffer(data + bytes(-len(data) % 8), np.int64)
        steps = range(0, len(words), _BROADCAST_WORDS)
        parts = (self._sum_words(words[at : at + _BROADCAST_WORDS]).numpy() for at in steps)
        return b"".join(parts)


def _take_one_gpu(cluster: Cluster) -> str | None:
    """Take one of the visible GPUs in turn, and return a name for it that holds across the job."""
    if not (gpus := tf.config.list_physical_devices("GPU")):
        return None
    place = cluster.turn_on_host("chief", "worker") % len(gpus)
    tf.config.set_visible_devices(gpus[place], "GPU")
    tf.config.experimental.set_memory_growth(gpus[place], True)
    # CUDA numbers the visible GPUs from 0, whichever of the host's they are.
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    return f"{cluster.host}/{visible.split(',')[place].strip() if visible else place}"
