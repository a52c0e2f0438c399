"""Spark Connect, with a real server on loopback, and clients that could start no JVM."""

import os
import socket
import subprocess
import sys

import pyspark
import pytest

from tests import commands
from tests.archives import sorted_files, write_tar
from tests.faults import wait_for
from tests.readers.io.stores.servers import ROOT, free_ports
from tests.stored import tree

pytestmark = [
    pytest.mark.slow,
    pytest.mark.system,
    pytest.mark.timeout(900),
    pytest.mark.skipif(pyspark.__version__ < "4", reason="Spark 3 comes with no Connect server"),
]

HOOK = """
import pathlib, sibling

def prepare_data(file, name):
    if name == sibling.BAD and pathlib.Path(sibling.FLAG).exists():
        raise ValueError("not yet")
    return {"name": name, "data": file.read()}
"""


@pytest.fixture(scope="module")
def client(tmp_path_factory):
    """Start a server, and return the environment of a client, in which there is no Java."""
    folder, (port,) = tmp_path_factory.mktemp("server"), free_ports(1)
    command = [
        *("spark-submit", "--master", "local[2]"),
        *("--class", "org.apache.spark.sql.connect.service.SparkConnectServer"),
        *("--conf", "spark.connect.grpc.binding.address=127.0.0.1"),
        *("--conf", f"spark.connect.grpc.binding.port={port}", "spark-internal"),
    ]

    def listens():
        assert server.poll() is None, (folder / "log").read_text()
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    with (
        (folder / "log").open("w") as log,
        subprocess.Popen(
            command, cwd=folder, env=os.environ | {"PYTHONPATH": str(ROOT)}, stdout=log, stderr=log
        ) as server,
    ):
        try:
            wait_for(listens)
            yield os.environ | {"SPARK_REMOTE": f"sc://127.0.0.1:{port}", "JAVA_HOME": str(folder)}
        finally:
            server.terminate()


def test_the_spark_tests_pass_on_a_server(client, tmp_path):
    files = [
        "tests/dataprep/spark/test_dataframes.py",
        "tests/dataprep/spark/on_connect.py",
        "tests/dataprep/conversion/decisions/test_update.py"
        "::test_only_what_changed_is_converted[spark]",
    ]
    options = ["-m", "not classic and not system", "--tb=short", f"--basetemp={tmp_path}"]
    done = subprocess.run(
        [sys.executable, "-m", "pytest", "-p", "no:cacheprovider", *options, *files],
        cwd=ROOT,
        env=client,
        capture_output=True,
        text=True,
        timeout=800,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    assert "skipped" not in done.stdout.splitlines()[-1]


def test_the_command_names_a_bad_input_resumes_and_gives_the_local_bytes(client, tmp_path):
    files, flag = sorted_files(300), tmp_path / "flag"
    write_tar(tmp_path / "in.tgz", files, "w:gz")
    (tmp_path / "hook.py").write_text(HOOK)
    (tmp_path / "sibling.py").write_text(f"BAD, FLAG = {files[-1][0]!r}, {str(flag)!r}")
    options = ("--hook", "hook.py", "--records-per-file", 70)
    commands.succeed("convert", "in.tgz", "local", *options, cwd=tmp_path)

    flag.touch()
    command = ("convert", "in.tgz", "remote", *options, "--engine", "spark")
    message = commands.fail(*command, cwd=tmp_path, env=client)
    assert files[-1][0] in message and "not yet" in message and "resumes" in message
    flag.unlink()
    master = ("--master", client["SPARK_REMOTE"] + "/;user_id=me")
    environment = {name: value for name, value in client.items() if name != "SPARK_REMOTE"}
    assert commands.succeed(*command, *master, cwd=tmp_path, env=environment)["resumed"] > 0
    assert tree(tmp_path / "remote" / "data") == tree(tmp_path / "local" / "data")


@pytest.mark.parametrize(
    ("url", "master", "message"),
    [
        ("sc://127.0.0.1:9/;user_id=secret", None, "answered at sc://127.0.0.1:9 in"),
        ("sc://127.0.0.1:9/secret", None, "has the form sc://HOST:PORT"),
        ("sc://127.0.0.1:9", "local[2]", "Leave it out, or unset SPARK_REMOTE"),
    ],
)
def test_a_server_that_cannot_be_used_is_named(monkeypatch, url, master, message):
    from dataprep.spark import connect
    from readers import DataprepError

    monkeypatch.setenv("SPARK_REMOTE", url)
    monkeypatch.setattr(connect, "_SECONDS_TO_CONNECT", 0.2)
    with pytest.raises(DataprepError, match=message) as caught, connect.connected(master):
        pass
    assert "secret" not in str(caught.value)
