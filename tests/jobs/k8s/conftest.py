import json
import logging

import pytest
from click.testing import CliRunner

from jobs.cli.k8s import k8s
from tests.jobs.k8s.control_plane import ControlPlane, Namespace, missing_programs


@pytest.fixture(autouse=True)
def no_cluster_of_the_developer(monkeypatch, tmp_path):
    monkeypatch.setenv("KUBECONFIG", str(tmp_path / "no-kubeconfig"))
    monkeypatch.delenv("KUBERNETES_SERVICE_HOST", raising=False)


@pytest.fixture(scope="module")
def plane(tmp_path_factory):
    if missing := missing_programs():
        pytest.skip(f"{', '.join(missing)} not installed; .ci/install-servers installs them")
    with ControlPlane(tmp_path_factory.mktemp("kubernetes")) as servers:
        servers.start()
        yield servers


@pytest.fixture
def namespace(plane, monkeypatch):
    """Make a new namespace, which the kubeconfig points at."""
    new = Namespace(plane)
    monkeypatch.setenv("KUBECONFIG", str(plane.kubeconfig(new.name)))
    return new


class Commands:
    """`dataprep k8s`, run in this process to spare each call the client's import."""

    def run(self, *arguments):
        return CliRunner().invoke(k8s, [str(word) for word in arguments], catch_exceptions=False)

    def succeed(self, command, *arguments):
        done = self.run(command, "--json", *arguments)
        assert done.exit_code == 0, done.output
        return json.loads(done.stdout)

    def fail(self, *arguments):
        done = self.run(*arguments)
        assert done.exit_code != 0, done.output
        return done.stderr


@pytest.fixture
def cli():
    # A command sends the log to its own stderr, which would hide it from later tests.
    logger = logging.getLogger("dataprep")
    before = logger.handlers, logger.propagate, logger.level
    yield Commands()
    logger.handlers, logger.propagate, logger.level = before
