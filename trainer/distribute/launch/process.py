"""TensorFlow's processes on one host: their addresses, their settings and their errors.

TensorFlow can neither leave a cluster nor stop a server, so each start takes a fresh process.
"""

from __future__ import annotations

import contextlib
import gc
import logging
import os
import socket
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from dataprep.runtime.engines import Host
from dataprep.runtime.processes import Call, Crash, Worker
from dataprep.runtime.supervisor import AfterCrash, WorkerLostError, supervise
from dataprep.runtime.userfile import user_error
from dataprep.runtime.worker import dumps
from readers.errors import DataprepError
from trainer.distribute.cluster import Cluster
from trainer.faults import is_lost_peer


def free_addresses(count: int, host: str = "127.0.0.1") -> list[str]:
    with contextlib.ExitStack() as stack:
        probes = [stack.enter_context(socket.socket()) for _ in range(count)]
        for probe in probes:
            probe.bind(("", 0))
        return [f"{host}:{probe.getsockname()[1]}" for probe in probes]


def take_places(host: Host, counts: Mapping[str, int]) -> list[Cluster]:
    """Agree on every address with the other hosts. Number N of each role goes to rank N's host."""
    mine = [(role, rank) for role in counts for rank in host.ranks if rank < counts[role]]
    offer = list(zip(mine, free_addresses(len(mine), host.address), strict=True))
    found = {tuple(member): address for one in host.gather(offer) for member, address in one}
    addresses = {role: [found[role, rank] for rank in range(counts[role])] for role in counts}
    return [Cluster(addresses, role, rank) for role, rank in mine]


@contextlib.contextmanager
def running(
    places: Sequence[Cluster],
    function: Callable[[Any, Cluster], Any],
    shared: object,
    host: Host,
    timeout: float,
    after_crash: AfterCrash,
) -> Iterator[Iterator[tuple[Cluster, Any]]]:
    """Run `function(shared, place)` in a new process for each place, until the block ends.

    The block gets an iterator over each place with its result, in the order that they finish.
    """
    # Each TensorFlow would otherwise start a thread for every core of the machine.
    share = host.cores // max(sum(place.role == "worker" for place in places), 1)
    threads = os.environ.get("TF_NUM_INTRAOP_THREADS", str(max(share, 1)))
    environment = {**host.environment, "TF_NUM_INTRAOP_THREADS": threads}
    pickled, calls = dumps((function, shared)), {}
    with contextlib.ExitStack() as stack:
        for place in places:
            worker = Worker(place.name, {**environment, "TF_CONFIG": place.to_json()}, timeout)
            stack.callback(worker.close)
            stack.callback(worker.kill)
            calls[worker] = Call(_explained, pickled, place)
        yield supervise(calls, after_crash, host.progress)


def news_of(place: Cluster, crash: Crash) -> str:
    return f"{place.name.capitalize()} {crash.how}."


class _Lines(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return ("Warning: " if record.levelno >= logging.WARNING else "") + record.getMessage()


def _explained(order: tuple[Callable[[Any, Cluster], Any], Any], place: Cluster) -> Any:
    """Call the function in a worker, with our log shown and any error put in the user's terms."""
    log, handler = logging.getLogger("dataprep"), logging.StreamHandler()
    handler.setFormatter(_Lines())
    log.handlers, log.propagate = [handler], False
    log.setLevel(logging.INFO)
    gc.set_threshold(50_000)  # Importing TensorFlow and tracing make many objects that stay.
    function, shared = order
    try:
        return function(shared, place)
    except DataprepError:
        raise
    except OSError as error:
        raise DataprepError(str(error)) from error
    except BaseException as error:
        if is_lost_peer(error):
            news = f"{place.name.capitalize()} lost contact with the others"
            raise WorkerLostError(f"{news}: {type(error).__name__}.") from error
        raise user_error("A worker failed", error) from error
