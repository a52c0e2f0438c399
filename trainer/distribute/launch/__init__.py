"""Runs a function on a group of all-reduce workers, and starts the group again when one is lost.

`process` starts TensorFlow's processes on one host, for parameter servers too. Nothing here
imports TensorFlow in the launching process.
"""

from __future__ import annotations

import importlib.util
import pickle
import pkgutil
import warnings
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from typing import Any, NoReturn

from dataprep.progress import OnProgress
from dataprep.runtime.engines import Host, start_engine
from dataprep.runtime.processes import Crash
from dataprep.runtime.supervisor import WorkerLostError, with_restarts
from dataprep.runtime.worker import dumps, report
from readers.errors import DataprepError, require
from trainer.distribute.cluster import Cluster
from trainer.distribute.launch.process import news_of, running, take_places
from trainer.distribute.peering import Peering
from trainer.faults import is_lost_peer
from trainer.group import Group
from trainer.options import WorkerOptions
from trainer.randomness import preserving_random_state

WorkerFunction = Callable[[Any, Group, OnProgress | None], Any]


@dataclass(frozen=True)
class EntryPoint:
    """A worker's function by name, "module:function", so that a launcher needn't import it."""

    name: str

    def __call__(self, payload: object, group: Group, progress: OnProgress | None) -> Any:
        function = pkgutil.resolve_name(self.name)
        with warnings.catch_warnings():
            # Keras warns at each trace of a dict of one feature, which it then takes rightly.
            warnings.filterwarnings("ignore", r"The structure of `inputs`.*\nExpected: \w+\n")
            return function(payload, group, progress)


def launch(
    function: WorkerFunction,
    payload: object,
    options: WorkerOptions,
    progress: OnProgress | None = None,
    *,
    reads: Iterable[str] = (),
    run_together: Callable[[Callable[[Host], Any]], list[Any]] | None = None,
) -> list[Any]:
    """Call `function(payload, group, progress)` in each worker, and return the results by rank.

    A single local worker runs in this process, and any others in fresh ones. An exception in one
    worker ends the job. A worker that dies or falls silent has the whole group started again.

    `reads` are the paths that the workers will read. `run_together` replaces the engine's method of
    that name, to bring each host data of its own.
    """
    if options.engine == "local" and (options.workers or 1) == 1:
        with preserving_random_state():
            require("tensorflow", "train")
            return [function(payload, Group(), progress)]
    if options.engine == "local" and importlib.util.find_spec("tensorflow") is None:
        require("tensorflow", "train")
    with start_engine(options.engine, options.workers, options.master) as engine:
        engine.check_paths(reads)
        count = options.workers or engine.default_ranks()
        on_host = partial(run_ranks, dumps((function, payload)), count, Peering.of(options))
        together = run_together or partial(engine.run_together, ranks=count, progress=progress)
        hosts = with_restarts(lambda: together(on_host), options.max_restarts)
    return [result for results in hosts for result in results]


def follow_cluster(
    cluster: Cluster,
    function: WorkerFunction,
    payload: object,
    options: WorkerOptions,
    progress: OnProgress | None,
) -> Any:
    """Be the worker that `TF_CONFIG` makes this process, and return the result of `function`."""
    if options.engine != "local" or options.workers not in (None, len(cluster.members)):
        raise DataprepError(
            f"TF_CONFIG makes this process one of {len(cluster.members)} workers, so it can't "
            "start others. Unset TF_CONFIG, or leave out --workers and --engine."
        )
    peering = Peering.of(options).under_tf_config()
    require("tensorflow", "train")
    from trainer.distribute.group import CollectiveGroup

    try:
        return function(payload, CollectiveGroup.join(peering), progress)
    except Exception as error:
        if not is_lost_peer(error):
            raise
        raise WorkerLostError(
            f"Another worker failed or stopped answering ({type(error).__name__}); its log has "
            "the cause. Start all the workers again, and training resumes."
        ) from error


def run_ranks(job: bytes, count: int, peering: Peering, host: Host) -> list[Any]:
    """Run one host's workers, and return their results. `job` is a pickled function and payload."""
    places = take_places(host, {"worker": count})
    order = (job, peering)
    with running(places, _join_and_call, order, host, peering.timeout, restart_all) as finished:
        results = {place.number: result for place, result in finished}
        host.gather(None)  # A worker that ended early would look lost to the others.
    return [results[place.number] for place in places]


def restart_all(place: Cluster, crashes: list[Crash]) -> NoReturn:
    """Have the whole group started again, since the others can't sum without a lost worker."""
    raise WorkerLostError(news_of(place, crashes[-1]))


def _join_and_call(order: tuple[bytes, Peering], _: Cluster) -> Any:
    require("tensorflow", "train")
    from trainer.distribute.group import CollectiveGroup

    job, peering = order
    # Joining must be TensorFlow's first use, so it comes before unpickling.
    group = CollectiveGroup.join(peering)
    function, payload = pickle.loads(job)
    return function(payload, group, report)
