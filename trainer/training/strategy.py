"""The part of a training run that depends on how its workers share the model."""

from __future__ import annotations

from contextlib import AbstractContextManager
from typing import Protocol

import keras

from trainer.data.batches import Spec, Tensors
from trainer.data.feeds import Feed
from trainer.group import Group
from trainer.training.loop import Learner
from trainer.training.scoring import Scorer


class Strategy(Protocol):
    """All-reduce or parameter servers. `trainer.distribute` implements both.

    Attributes:
        group: The processes that run the training loop together.
        has_remote_variables: Whether the model's variables live in other processes.
    """

    group: Group
    has_remote_variables: bool

    def scope(self) -> AbstractContextManager[object]:
        """Return the context in which the model's variables are created."""

    def learner(self, model: keras.Model, feed: Feed) -> Learner:
        """Create the learner that trains the compiled `model` on the batches of `feed`."""

    def evaluator(self, model: keras.Model, spec: Spec, sample: Tensors) -> Scorer:
        """Create the evaluator for batches that `spec` describes, of which `sample` is one."""
