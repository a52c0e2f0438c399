"""Starts the chief, the servers and the workers: on an engine, or as TF_CONFIG says.

A lost worker is started again alone. The loss of a server or of the chief has all start again.
"""

from __future__ import annotations

import importlib.util
import logging
import os
import pickle
from collections.abc import Sequence
from functools import partial
from typing import Any

from dataprep.progress import OnProgress
from dataprep.runtime.engines import ENGINES, Host, start_engine
from dataprep.runtime.processes import Crash, usable_cores
from dataprep.runtime.supervisor import AfterCrash, WorkerLostError, with_restarts
from dataprep.runtime.worker import dumps, report
from readers.errors import DataprepError, require
from trainer.distribute.cluster import Cluster
from trainer.distribute.launch.process import news_of, running, take_places
from trainer.distribute.network import Network
from trainer.distribute.peering import Peering
from trainer.options import TrainOptions
from trainer.private.tensorflow import skip_keras_import
from trainer.results import TrainResult
from trainer.training.job import ModelJob

# A call holds one of a server's threads while it waits for calls that need others. With one
# thread for each core, TensorFlow's default, a small machine would deadlock.
_LEAST_THREADS = 8
log = logging.getLogger("dataprep")


def serve_if_asked(options: TrainOptions) -> bool:
    """Be the server or worker that TF_CONFIG names, to the job's end. Return False otherwise."""
    cluster = _given_cluster(options)
    if cluster is None or cluster.role == "chief":
        return False
    _follow(cluster, options, None, None)
    return True


def train(job: ModelJob[TrainOptions], progress: OnProgress | None) -> TrainResult:
    """Train as the chief in TF_CONFIG, or start all the processes on the job's engine."""
    options = job.options
    if (cluster := _given_cluster(options)) is not None:
        return _follow(cluster, options, job, progress)
    counts = {"chief": 1, "ps": options.ps or 1, "worker": options.workers or 1}
    ranks = max(counts.values())
    with start_engine(options.engine, ranks, options.master) as engine:
        engine.check_paths(job.data_paths())
        peering = Peering.of(options)
        limits = (dumps(job), peering, options.max_restarts)

        def on_host(host: Host) -> TrainResult | None:
            return _run_places(take_places(host, counts), host, *limits)

        attempt = partial(engine.run_together, on_host, ranks, progress)
        return next(filter(None, with_restarts(attempt, options.max_restarts)))


def _follow(
    cluster: Cluster,
    options: TrainOptions,
    job: ModelJob[TrainOptions] | None,
    progress: OnProgress | None,
) -> Any:
    host = Host([cluster.number], usable_cores(), progress=progress)
    peering = Peering.of(options).under_tf_config()
    limits = (dumps(job), peering, options.max_restarts)
    attempt = partial(_run_places, [cluster], host, *limits)
    return attempt() if cluster.role == "worker" else with_restarts(attempt, options.max_restarts)


def _run_places(
    places: list[Cluster], host: Host, job: bytes, peering: Peering, restarts: int
) -> Any:
    """Run one host's processes. Return the chief's result, or None if the chief is elsewhere."""
    if importlib.util.find_spec("tensorflow") is None:
        require("tensorflow", "train")
    threads = os.environ.get("TF_NUM_INTEROP_THREADS", max(usable_cores(), _LEAST_THREADS))
    # Without GRPC_FAIL_FAST a call to a dead worker waits for it, and doesn't move on.
    settings = {"TF_NUM_INTEROP_THREADS": str(threads), "GRPC_FAIL_FAST": "use_caller"}
    host = host._replace(environment={**host.environment, **settings})
    all_here = len(places) == sum(map(len, places[0].addresses.values()))
    chief_is_here = any(place.role == "chief" for place in places)
    policy = restart_workers_alone(places, restarts)
    order = (job, peering, all_here)
    with running(places, _play_role, order, host, peering.timeout, policy) as finished:
        return next(one for place, one in finished if place.role == "chief" or not chief_is_here)


def restart_workers_alone(places: Sequence[Cluster], restarts: int) -> AfterCrash:
    """Make one host's restart policy: a worker restarts alone, and any other loss restarts all."""
    left = {place.number for place in places if place.role == "worker"}

    def after_crash(place: Cluster, crashes: list[Crash]) -> Cluster | None:
        news = news_of(place, crashes[-1])
        if place.role == "worker":
            if len(crashes) <= restarts:
                log.warning("%s Training goes on, and it is started again.", news)
                return place
            left.remove(place.number)
            if left:
                log.warning("%s It has no restart left, and training goes on without it.", news)
                return None
        raise WorkerLostError(news)

    return after_crash


def _play_role(order: tuple[bytes, Peering, bool], place: Cluster) -> TrainResult | None:
    job, peering, all_here = order
    network = Network(place, peering)
    if place.role != "chief":
        skip_keras_import()  # It would double the time that a restarted worker is away.
        from trainer.distribute.ps.nodes import serve

        serve(network)
        return None
    from trainer.distribute.ps import chief, nodes

    result = chief.lead(pickle.loads(job), network, report)
    if not all_here:
        nodes.dismiss(network)
    return result


def _given_cluster(options: TrainOptions) -> Cluster | None:
    cluster = Cluster.from_environment()
    if cluster is None:
        return None
    counts = {role: len(addresses) for role, addresses in cluster.addresses.items() if addresses}
    if set(counts) != {"chief", "ps", "worker"} or counts["chief"] != 1:
        raise DataprepError(
            "--strategy ps needs a TF_CONFIG with one chief, at least one worker and one ps, and "
            f"no other role; it has {counts}."
        )
    agrees = options.workers in (None, counts["worker"]) and options.ps in (None, counts["ps"])
    if ENGINES[options.engine].is_remote or not agrees:
        raise DataprepError(
            f"TF_CONFIG already names {counts['worker']} workers and {counts['ps']} servers. "
            "Unset it, or leave out --workers, --ps and --engine."
        )
    return cluster
