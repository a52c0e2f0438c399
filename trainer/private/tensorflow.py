"""TensorFlow's private names: a dataset's stages, the global seed's state, and collectives."""

from __future__ import annotations

import contextlib
import copy
import functools
import random
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from trainer.private import member

if TYPE_CHECKING:
    from tensorflow import TypeSpec
    from tensorflow.data import Dataset

_member = functools.partial(member, "tensorflow")


def stages(dataset: Dataset, source: Dataset | None = None) -> Iterator[Dataset]:
    """Yield the dataset and all the datasets that it is made from, short of `source`."""
    waiting = [dataset]
    while waiting:
        if (stage := waiting.pop()) is not source:
            waiting += _member(stage, "_inputs")()
            yield stage


def stage_kind(stage: Dataset) -> str:
    """Return the name of a stage's class, such as `_ShuffleDataset`."""
    return type(stage).__name__


def is_unordered(stage: Dataset) -> bool:
    """Return True if the stage was made with `deterministic=False`."""
    if "ParallelInterleave" not in stage_kind(stage):
        return "Parallel" in stage_kind(stage) and _member(stage, "_deterministic") == "false"
    import tensorflow as tf

    # This stage keeps the setting in its graph alone. Policy 1 ignores state outside the graph.
    variant = tf.data.experimental.to_variant(stage)
    graph = tf.raw_ops.DatasetToGraphV2(input_dataset=variant, external_state_policy=1)
    nodes = tf.compat.v1.GraphDef.FromString(graph.numpy()).node
    return any(node.attr["deterministic"].s == b"false" for node in nodes)


def cache_file(stage: Dataset) -> bytes:
    """Return the file of a `cache` stage, or b"" for a cache in memory or any other stage."""
    return _member(stage, "_filename").numpy() if "Cache" in stage_kind(stage) else b""


def stage_graphs(stage: Dataset) -> list[Any]:
    """Return the `GraphDef` of each function that the stage calls."""
    wrappers = _member(stage, "_functions")()
    return [_member(wrapper, "function").graph.as_graph_def() for wrapper in wrappers]


def flat_structure(dataset: Dataset) -> dict[str, Any]:
    """Return the `output_shapes` and `output_types` that the raw dataset operations take."""
    return _member(dataset, "_flat_structure")


def any_batch_size(spec: TypeSpec) -> TypeSpec:
    """Leave the first dimension open in the spec of a dense, ragged or sparse batch."""
    return _member(_member(spec, "_unbatch")(), "_batch")(None)


def get_seed_state() -> tuple[int | None, random.Random | None]:
    """Return the global seed, and a copy of the generator that seeds each operation."""
    context = _eager_context()
    seed = _member(context, "_seed")
    return seed, None if seed is None else copy.copy(_member(context, "_rng"))


def set_seed_state(seed: int | None, generator: random.Random | None) -> None:
    get_seed_state()  # Fails if a name is gone.
    context = _eager_context()
    context._seed, context._rng = seed, generator


def set_eager_seed(seed: int) -> None:
    """Set the global seed as `tf.random.set_seed` does, but keep the kernel cache.

    With the cache emptied, every `tf.function` would be optimized again.
    """
    set_seed_state(seed, random.Random(seed))


def abort_collectives(message: str) -> None:
    """Make this process's running and later collectives raise `DeadlineExceededError`."""
    import tensorflow as tf

    _member(_eager_context(), "abort_collective_ops")(tf.errors.DEADLINE_EXCEEDED, message)


@contextlib.contextmanager
def reusing_collectives() -> Iterator[None]:
    """Give each collective that is traced in this block one key for all of its runs.

    By default every run gets a new key, which costs a round trip to the chief to register it. A key
    holds for one shape, and all the workers must trace the same collectives in the same order.
    """
    launcher = _member(
        "tensorflow.python.distribute.cross_device_utils", "CollectiveReplicaLauncher"
    )
    before = _member(launcher, "_prefer_unique_instance_key")
    launcher._prefer_unique_instance_key = False
    try:
        yield
    finally:
        launcher._prefer_unique_instance_key = before


def skip_keras_import() -> None:
    """Halve the time of a later `import tensorflow`, in a process that will never use Keras."""
    sys.modules.setdefault("keras.src.optimizers", None)  # type: ignore[arg-type]


def _eager_context() -> Any:
    return _member("tensorflow.python.eager.context", "context")()
