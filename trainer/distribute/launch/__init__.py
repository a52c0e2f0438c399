"""Runs a function on a group of workers, and starts the group again when one is lost.

`process` supervises one worker, whose own side is `worker`. `local` and `spark` start groups of
them. `faults` tells a lost peer from an error, and `confine` keeps TensorFlow's port private.
Nothing here imports TensorFlow in the launching process.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from dataprep.progress import OnProgress


def launch(
    function: Callable[[Any, Any, OnProgress], Any],
    payload: Any,
    *,
    workers: int | None,
    engine: str = "local",
    master: str | None = None,
    restarts: int = 0,
    timeout: float = 600,
    progress: OnProgress | None = None,
) -> list[Any]:
    """Calls `function(payload, group, progress)` in fresh processes. Gives the results by rank.

    An exception in one worker ends the job. A worker that dies, or is silent for `timeout`
    seconds, has the whole group started again, `restarts` times at most.
    """
    if engine == "spark":
        from trainer.distribute.launch.spark import run_on_spark

        return run_on_spark(function, payload, workers, master, restarts, timeout)
    from trainer.distribute.launch.local import run_locally

    return run_locally(function, payload, workers or 1, restarts, timeout, progress)
