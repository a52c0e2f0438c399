"""Servers and workers. Each is a bare TensorFlow server that runs what the chief sends it.

They learn that the job is over from a queue of their own, into which the chief puts one item.
"""

from __future__ import annotations

import concurrent.futures
import contextlib
import threading
import time
from collections.abc import Iterator

import tensorflow as tf

from readers.errors import DataprepError
from trainer.distribute.cluster import Cluster
from trainer.distribute.network import Network

_POLL_SECONDS = 0.5
_CALL_SECONDS = 20
_FAREWELL_SECONDS = 30


def serve(network: Network) -> None:
    """Serve until the chief has finished. Raise when it has not answered for the timeout."""
    cluster, timeout = network.cluster, network.timeout
    # The chief introduces itself when it connects. Until then nothing here may wait for it.
    peers = {role: network.addresses[role] for role in ("ps", "worker")}
    with network.starting_server():
        try:
            server = tf.distribute.Server(
                tf.train.ClusterSpec(peers),
                job_name=cluster.role,
                task_index=cluster.number,
                protocol="grpc",
                config=_devices(cluster),
            )
        except tf.errors.OpError as error:
            raise DataprepError(
                f"TensorFlow can't serve on port {cluster.port}: {error.message}. "
                "Check that nothing else uses it."
            ) from None
    (chief,) = cluster.places("chief")
    seen = time.monotonic()
    while True:
        # A new chief ends this session when it clears away its predecessor's variables.
        with contextlib.suppress(tf.errors.OpError), _queue(cluster, server.target) as opened:
            session, size, _ = opened
            while not session.run(size):
                if network.answers(chief):
                    seen = time.monotonic()
                elif time.monotonic() - seen > timeout:
                    raise DataprepError(
                        f"The chief at {chief.address} has not answered for {timeout:g} seconds "
                        "(--worker-timeout). Its log has the cause."
                    )
                time.sleep(_POLL_SECONDS)
            time.sleep(2 * _POLL_SECONDS)  # Lets the reply to the chief go out.
            return
        time.sleep(_POLL_SECONDS)


def prepare(network: Network) -> None:
    """Wait, on the chief, for every server and worker, and empty them."""
    nodes = network.cluster.places("ps", "worker")
    network.wait_for(nodes)
    # An earlier chief's tables would keep their memory, and be found again by name. One server
    # passes this on to all, and waits without a limit for any that has just died.
    target = network.target(nodes[0])
    executor = concurrent.futures.ThreadPoolExecutor(1)
    try:
        executor.submit(tf.compat.v1.Session.reset, target).result(network.timeout)
    except TimeoutError:
        raise tf.errors.DeadlineExceededError(None, None, "A node didn't answer.") from None
    finally:
        executor.shutdown(wait=False)


def dismiss(network: Network) -> None:
    """End the servers and workers from the chief, waiting a little for any that is restarting."""
    deadline = time.monotonic() + _FAREWELL_SECONDS

    def tell(node: Cluster) -> None:
        while time.monotonic() < deadline:
            target = network.target(node)
            with contextlib.suppress(tf.errors.OpError), _queue(node, target) as opened:
                session, _, put = opened
                session.run(put)
                return
            time.sleep(_POLL_SECONDS)

    nodes = network.cluster.places("ps", "worker")
    threads = [threading.Thread(target=tell, args=(node,), daemon=True) for node in nodes]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join(max(deadline - time.monotonic(), 0))


def _alone(node: Cluster) -> tf.compat.v1.ConfigProto:
    """Configure a session that needs only this node, whichever others are down."""
    return tf.compat.v1.ConfigProto(
        device_filters=[f"/job:{node.role}/task:{node.number}"],
        operation_timeout_in_ms=_CALL_SECONDS * 1000,
    )


@contextlib.contextmanager
def _queue(node: Cluster, target: str) -> Iterator[tuple]:
    """Open a session with the node, and yield it with its queue's `size` and `put` operations."""
    graph, device = tf.Graph(), f"/job:{node.role}/task:{node.number}/cpu:0"
    # In a container of its own, which `prepare` doesn't empty.
    with graph.as_default(), graph.device(device), graph.container("dataprep"):
        finished = tf.queue.FIFOQueue(-1, tf.int32, shapes=[()], shared_name="finished")
        size, put = finished.size(), finished.enqueue(1)
    session = tf.compat.v1.Session(target, graph, _alone(node))
    try:
        yield session, size, put
    finally:
        with contextlib.suppress(tf.errors.OpError):
            session.close()


def _devices(cluster: Cluster) -> tf.compat.v1.ConfigProto:
    """Configure the devices: workers on one host take its GPUs in turn, and servers take none."""
    gpus = len(tf.config.list_physical_devices("GPU")) if cluster.role == "worker" else 0
    config = tf.compat.v1.ConfigProto(device_count={"GPU": min(gpus, 1)})
    if gpus:
        turn = cluster.turn_on_host("worker")
        config.gpu_options.visible_device_list = str(turn % gpus)
        config.gpu_options.allow_growth = True
    return config
