"""The chief: an ordinary one-process run, whose variables and steps are elsewhere."""

from __future__ import annotations

import logging
import re
from functools import partial

import tensorflow as tf

from dataprep.progress import OnProgress
from trainer.distribute.cluster import Cluster
from trainer.distribute.group import Group
from trainer.distribute.launch.confine import confined
from trainer.distribute.ps import nodes
from trainer.distribute.ps.learner import ServerLearner, make_evaluator
from trainer.distribute.ps.placement import Placement
from trainer.results import TrainResult
from trainer.training.job import Assignment
from trainer.training.runs import run_training

# What a server says when it was restarted so quickly that no call found it gone.
_FORGOTTEN = re.compile("Unable to find a context_id|relevant tensor remote_handle|unknown device")


def lead(job: Assignment, cluster: Cluster, progress: OnProgress | None) -> TrainResult:
    options = job.options
    tf.config.set_visible_devices([], "GPU")
    tf.get_logger().addFilter(_in_brief)
    tf.get_logger().setLevel(logging.INFO)
    nodes.prepare(cluster, options.worker_timeout)
    resolver = tf.distribute.cluster_resolver.SimpleClusterResolver(
        tf.train.ClusterSpec(cluster.addresses), task_type="chief", task_id=0, rpc_layer="grpc"
    )
    with confined(cluster):
        strategy = tf.distribute.ParameterServerStrategy(resolver)
    coordinator = tf.distribute.coordinator.ClusterCoordinator(strategy)
    try:
        return run_training(
            job,
            Group(),
            progress,
            make_learner=partial(ServerLearner, coordinator, options),
            make_evaluator=partial(make_evaluator, coordinator, options),
            scope=Placement(strategy).scope,
        )
    except Exception as error:
        if _FORGOTTEN.search(str(error)):
            raise tf.errors.UnavailableError(None, None, "A server was restarted.") from error
        raise


def _in_brief(record: logging.LogRecord) -> bool:
    """Puts one line in place of the coordinator's pages. What it can't handle, it raises too."""
    if record.filename != "cluster_coordinator.py":
        return record.levelno > logging.INFO
    log, message = logging.getLogger("dataprep"), record.getMessage()
    if worker := re.match(r"Worker \S+task:(\d+) failed", message):
        log.warning("Worker %s doesn't answer. The others take its work.", worker[1])
    elif worker := re.match(r"Worker \S+task:(\d+) has been recovered", message):
        log.info("Worker %s is back.", worker[1])
    return False
