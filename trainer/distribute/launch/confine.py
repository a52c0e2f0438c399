"""Keeps TensorFlow's server, which has no authentication, from listening to the network.

TensorFlow binds every interface whatever address it is given. Linux lets a process tie one of its
own sockets to a device afterwards, so when all the peers are on this machine a thread watches for
the listening socket and ties it to the loopback device as soon as it appears.
"""

from __future__ import annotations

import contextlib
import logging
import os
import socket
import threading
from collections.abc import Iterator

from trainer.distribute.cluster import Cluster

_POLL_SECONDS = 0.001


@contextlib.contextmanager
def confined(cluster: Cluster) -> Iterator[None]:
    """Wraps the start of this process's server. Warns if the port stays open to the network."""
    if not cluster.on_loopback:
        _warn(cluster.port)
        yield
        return
    started = threading.Event()

    def watch() -> None:
        while not _tie_to_loopback(cluster.port) and not started.wait(_POLL_SECONDS):
            pass

    watcher = threading.Thread(target=watch, daemon=True)
    watcher.start()
    try:
        yield
    finally:
        started.set()
        watcher.join()
    if not _tie_to_loopback(cluster.port):
        _warn(cluster.port)


def _tie_to_loopback(port: int) -> bool:
    """Whether this process listens on `port`, and now does so on loopback only."""
    tied = False
    for listener in listening_sockets(port):
        with listener:
            try:
                # Without privileges, the device can be set only once.
                if not listener.getsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, 16):
                    listener.setsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, b"lo")
            except OSError:
                return False
        tied = True
    return tied


def listening_sockets(port: int) -> Iterator[socket.socket]:
    """Copies of this process's sockets that listen on `port`. None where there is no /proc."""
    try:
        descriptors = os.listdir("/proc/self/fd")
    except FileNotFoundError:
        return
    for descriptor in descriptors:
        try:
            if not os.readlink(f"/proc/self/fd/{descriptor}").startswith("socket:"):
                continue
            copy = socket.fromfd(int(descriptor), socket.AF_INET6, socket.SOCK_STREAM)
            listens = copy.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN)
            address = copy.getsockname()
        except OSError:  # Another thread closed it meanwhile.
            continue
        if listens and isinstance(address, tuple) and address[1] == port:
            yield copy
        else:
            copy.close()


def _warn(port: int) -> None:
    logging.getLogger("dataprep").warning(
        "TensorFlow listens on port %d of every interface, without authentication: whoever "
        "reaches it can run code as you. Keep it behind a firewall or a network policy.",
        port,
    )
