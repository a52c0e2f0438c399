"""An engine for tests that run many small jobs, for which starting a worker takes the longest."""

import contextlib
import pickle

import pytest

from dataprep.conversion.tasks import task
from dataprep.runtime.worker import dumps


class InlineEngine:
    """Runs tasks in the caller's process, last first."""

    def run(self, function, shared, items, after_crash=None):
        for number, item in reversed(list(enumerate(items))):
            yield number, function(self._arrived(shared), item)

    def check_paths(self, sources, folder=None):
        pass

    def _arrived(self, shared):
        """Record a job from its unpickling on. Its hook stays the caller's own object."""
        if isinstance(shared, task.TaskSetup) and shared.job.folder not in task._recorders:
            pickle.loads(dumps(shared))
        return shared


@contextlib.contextmanager
def start_inline(*_, **__):
    try:
        yield InlineEngine()
    finally:
        while task._recorders:
            task._recorders.popitem()[1].stop()


@pytest.fixture(autouse=True)
def inline(request, monkeypatch):
    """Where this is imported, only tests that are marked slow or system get real workers."""
    if not {"slow", "system"} & {mark.name for mark in request.node.iter_markers()}:
        monkeypatch.setattr("dataprep.api.start_engine", start_inline)
