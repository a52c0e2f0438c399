"""Starts a new run from an earlier model, for `--init-from` and `--continue-from`."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from readers.base import Reader
from readers.errors import DataprepError
from trainer.data.batches import Tensors
from trainer.migrations import upgrade_identity
from trainer.model.starting import WarmStart
from trainer.model.weights import load_weights
from trainer.model.weights.carrying import rearrange
from trainer.model.weights.files import listed_layers, local_weights
from trainer.model.weights.growth import Growth
from trainer.store.checkpoints import Checkpoint
from trainer.store.transfer import scratch_folder
from trainer.training.assembly import Assembly
from trainer.training.identity import adopt_edited_rate
from trainer.training.loop import Learner


def load_start(
    assembly: Assembly, start: WarmStart, continued: Checkpoint | None, features: Tensors
) -> Growth:
    """Give the built model the weights of `start`: all if it is `continued`, else those that fit.

    A finished run gives its exported weights, since averaging and `EarlyStopping` change them after
    the last checkpoint, and Keras's next `fit` would go on from those too.
    """
    return load_weights(
        assembly.model,
        start.weights,
        start.card.feeds,
        partly=continued is None,
        in_order=continued is not None and listed_layers(continued.state["identity"]) is None,
        earlier=assembly.earlier_model(start, features),
        features=features,
    )


def carry_optimizer(
    learner: Learner,
    continued: Checkpoint,
    growth: Growth,
    identity: Mapping[str, Any],
    data: Reader,
) -> None:
    """Give the learner the optimizer's state and the layers' random state from `continued`."""
    stored = upgrade_identity(continued.state["identity"], learner.model.optimizer, data)
    if stored["optimizer"] != identity["optimizer"]:
        raise DataprepError(
            f"{continued.path} has the state of {stored['optimizer']}, and the model file gives "
            f"{identity['optimizer']}. To start a new optimizer, use --init-from."
        )
    with local_weights(continued.path) as source, scratch_folder() as folder:
        rearrange(source, stored, growth, folder)
        learner.restore(folder)
    adopt_edited_rate(learner.model, stored, identity)
