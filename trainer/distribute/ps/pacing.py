"""Decides which gradients make an update. It knows nothing of TensorFlow."""

from __future__ import annotations

import collections
from collections.abc import Callable
from typing import TYPE_CHECKING

from trainer.options import TrainOptions

if TYPE_CHECKING:
    from trainer.data.feeds import Feed
    from trainer.distribute.ps.dispatch import Dispatcher, Microbatch, Report


def microbatches_per_batch(options: TrainOptions, workers: int) -> int:
    return 1 if options.use_async else options.grads_to_wait or workers


class Pacer:
    """Keeps the workers busy, and gathers their reports into updates, one for each batch.

    It never reads past a checkpoint's step. When that step is done, the weights therefore hold
    exactly the batches that were taken from the feed, and the feed's position is all there is to
    store. `drop` is given each report that came too late, and whose microbatch is done again.
    """

    def __init__(
        self,
        dispatcher: Dispatcher,
        feed: Feed,
        options: TrainOptions,
        workers: int,
        drop: Callable[[Report], None],
    ) -> None:
        self._dispatcher, self._feed, self._options, self._drop = dispatcher, feed, options, drop
        # With no tolerance a gradient for a later update would be stale by the time it's wanted.
        self._ahead = workers if options.use_async or options.sync_version_tolerance else 0
        self._unsent: collections.deque[Microbatch] = collections.deque()
        # The number of microbatches in each batch that is taken and not yet gathered.
        self._quotas: collections.deque[int] = collections.deque()
        self.version = 0  # The number of updates made.
        self.recomputed = 0

    @property
    def idle(self) -> bool:
        """Whether all that was taken from the feed has been gathered."""
        return not self._quotas

    def gather(self) -> list[Report]:
        """Collect the reports for the next update. Make that update before calling this again."""
        if self.idle:
            self._take()
        quota = self._quotas[0]
        accepted: list[Report] = []
        while len(accepted) < quota:
            while (
                len(self._dispatcher) < max(quota - len(accepted), self._ahead)
                and self._has_microbatch()
            ):
                self._dispatcher.send(self._unsent.popleft(), self.version)
            self._has_microbatch()  # Cuts the next batch while the workers are busy.
            report = self._dispatcher.receive()
            age = self.version - report.version
            if self._options.use_async or age <= self._options.sync_version_tolerance:
                accepted.append(report)
            else:
                self._drop(report)
                self._unsent.appendleft(report.microbatch)
                self.recomputed += 1
        self._quotas.popleft()
        self.version += 1
        # Floats add up the same way, whichever worker was the quicker.
        return sorted(accepted, key=lambda report: report.microbatch.number)

    def _has_microbatch(self) -> bool:
        every = self._options.checkpoint_steps
        at_checkpoint = every and (self.version + len(self._quotas)) % every == 0
        if not self._unsent and not at_checkpoint and self._feed.peek() is not None:
            self._take()
        return bool(self._unsent)

    def _take(self) -> None:
        microbatches = self._dispatcher.cut(self._feed.take(), self.version + len(self._quotas))
        self._unsent += microbatches
        self._quotas.append(len(microbatches))
