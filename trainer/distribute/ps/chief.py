"""The chief: an ordinary one-process run, whose variables and steps are elsewhere."""

from __future__ import annotations

import logging
import re
from contextlib import AbstractContextManager

import keras
import tensorflow as tf

from dataprep.progress import OnProgress
from trainer.data.batches import Spec, Tensors
from trainer.data.feeds import Feed
from trainer.distribute.network import Network
from trainer.distribute.ps import nodes
from trainer.distribute.ps.learner import Coordinator, ServerLearner, make_evaluator
from trainer.distribute.ps.placement import Placement
from trainer.group import Group
from trainer.options import TrainOptions
from trainer.results import TrainResult
from trainer.training.job import ModelJob
from trainer.training.runs import run_training
from trainer.training.scoring import Scorer

# What a server says when it was restarted so quickly that no call found it gone.
_FORGOTTEN = re.compile("Unable to find a context_id|relevant tensor remote_handle|unknown device")


class ParameterServers:
    """The strategy in which servers hold the variables, and the chief alone runs the loop."""

    has_remote_variables = True

    def __init__(self, coordinator: Coordinator, options: TrainOptions) -> None:
        self.group = Group()
        self._coordinator, self._options = coordinator, options
        self._placement = Placement(coordinator.strategy)

    def scope(self) -> AbstractContextManager[object]:
        return self._placement.scope()

    def learner(self, model: keras.Model, feed: Feed) -> ServerLearner:
        return ServerLearner(self._coordinator, self._options, model, self.group, feed)

    def evaluator(self, model: keras.Model, spec: Spec, sample: Tensors) -> Scorer:
        return make_evaluator(self._coordinator, self._options, model, self.group, spec, sample)


def lead(job: ModelJob[TrainOptions], network: Network, progress: OnProgress | None) -> TrainResult:
    """Connect to the servers and the workers, and run the training loop."""
    options = job.options
    tf.config.set_visible_devices([], "GPU")
    tf.get_logger().addFilter(_in_brief)
    tf.get_logger().setLevel(logging.INFO)
    nodes.prepare(network)
    resolver = tf.distribute.cluster_resolver.SimpleClusterResolver(
        tf.train.ClusterSpec(network.addresses), task_type="chief", task_id=0, rpc_layer="grpc"
    )
    with network.starting_server():
        strategy = tf.distribute.ParameterServerStrategy(resolver)
    coordinator = tf.distribute.coordinator.ClusterCoordinator(strategy)
    try:
        return run_training(job, ParameterServers(coordinator, options), progress)
    except Exception as error:
        if _FORGOTTEN.search(str(error)):
            raise tf.errors.UnavailableError(None, None, "A server was restarted.") from error
        raise


def _in_brief(record: logging.LogRecord) -> bool:
    """Replace the coordinator's long log records with one line. It raises fatal errors anyway."""
    if record.filename != "cluster_coordinator.py":
        return record.levelno > logging.INFO
    log, message = logging.getLogger("dataprep"), record.getMessage()
    if worker := re.match(r"Worker \S+task:(\d+) failed", message):
        log.warning("Worker %s doesn't answer. The others take its work.", worker[1])
    elif worker := re.match(r"Worker \S+task:(\d+) has been recovered", message):
        log.info("Worker %s is back.", worker[1])
    return False
