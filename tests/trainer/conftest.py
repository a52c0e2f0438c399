import sys

import pytest

import dataprep
from tests.trainer.runs import EXAMPLES


@pytest.fixture(scope="session")
def mnist(shared_data, tmp_path_factory):
    """Make a folder with the datasets `train` and `test`, converted by the example's hook."""
    folder = tmp_path_factory.mktemp("mnist")
    for name in ("train", "test"):
        tar = shared_data / "real" / f"mnist-{name}.tar.gz"
        dataprep.convert(tar, folder / name, hook=EXAMPLES / "mnist.py", workers=1)
    return folder


@pytest.fixture(autouse=True)
def _plot_on_request(request, monkeypatch):
    """Skip drawing history.png, a large part of a tiny run, unless the test asks for `plotting`."""
    if request.node.get_closest_marker("slow") and "plotting" not in request.fixturenames:
        history = sys.modules.get("trainer.training.history")
        if history is not None:  # Importing it here would load TensorFlow for tests that don't.
            monkeypatch.setattr(history.History, "plot", lambda self, state: None)


@pytest.fixture
def plotting():
    """Have runs in this process draw history.png."""
