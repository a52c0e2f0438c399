"""Runs a function on a group of all-reduce workers, and starts the group again when one is lost.

`process` starts TensorFlow's processes on one host, for parameter servers too.
`confine` keeps TensorFlow's port private. Nothing here imports
TensorFlow in the launching process.
"""

from __future__ import annotations

import pickle
from collections.abc import Callable
from functools import partial
from typing import Any, NoReturn

from dataprep.progress import OnProgress
from dataprep.runtime.engines import Host, start_engine
from dataprep.runtime.processes import Crash
from dataprep.runtime.supervisor import WorkerLostError, with_restarts
from dataprep.runtime.worker import dumps, report
from readers.errors import require
from trainer.distribute.cluster import Cluster
from trainer.distribute.launch.process import news_of, running, take_places

DEFAULT_TIMEOUT = 600


def launch(
    function: Callable[[Any, Any, OnProgress], Any],
    payload: Any,
    *,
    workers: int | None,
    engine: str = "local",
    master: str | None = None,
    restarts: int = 0,
    timeout: float = DEFAULT_TIMEOUT,
    progress: OnProgress | None = None,
) -> list[Any]:
    """Calls `function(payload, group, progress)` in fresh processes. Gives the results by rank.

    An exception in one worker ends the job. A worker that dies, or is silent for `timeout`
    seconds, has the whole group started again, `restarts` times at most.
    """
    with start_engine(engine, workers, master) as started:
        count = workers or started.default_ranks()
        on_host = partial(run_ranks, dumps((function, payload)), count, timeout)
        hosts = with_restarts(lambda: started.run_together(on_host, count, progress), restarts)
    return [result for results in hosts for result in results]


def run_ranks(job: bytes, count: int, timeout: float, host: Host) -> list[Any]:
    """The results of one host's workers. `job` is the pickled function and payload."""
    places = take_places(host, {"worker": count})
    with running(places, _join_and_call, (job, timeout), host, timeout, restart_all) as finished:
        results = {place.number: result for place, result in finished}
        host.gather(None)  # A worker that ended early would look lost to the others.
    return [results[place.number] for place in places]


def restart_all(place: Cluster, crashes: list[Crash]) -> NoReturn:
    """The restart policy: the others can't sum without the lost worker."""
    raise WorkerLostError(news_of(place, crashes[-1]))


def _join_and_call(order: tuple[bytes, float], _: Cluster) -> Any:
    require("tensorflow", "train")
    from trainer.distribute.group import CollectiveGroup

    job, timeout = order
    group = CollectiveGroup.join(
        timeout
    )  # Before unpickling, as it must be TensorFlow's first use.
    function, payload = pickle.loads(job)
    return function(payload, group, report)
