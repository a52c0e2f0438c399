"""One server for each store, on loopback. Each gives the URL of an empty bucket.

Its endpoint and keys are in the environment meanwhile, so child processes reach it too. No client
is left to look for a metadata service or a default host.
"""

import base64
import contextlib
import json
import os
import socket
import subprocess
import sys
import threading
import time
from pathlib import Path
from unittest import mock

import fsspec
import pytest

from tests.readers.io.stores import hdfs, oss

ROOT = Path(__file__).parents[4]
# SeaweedFS knows these keys too, and lets them do no more than read and write under this prefix.
LIMITED = {"key": "limited-key", "secret": "limited-secret"}
LIMITED_PREFIX = "bucket/granted"


def free_ports(count):
    with contextlib.ExitStack() as stack:
        sockets = [
            stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)
        ]
        return [one.getsockname()[1] for one in sockets]


def tool(path):
    if not (found := ROOT / ".tools" / path).exists():
        unavailable(f"{found.name} is missing: bash .ci/install-servers installs it")
    return found


def unavailable(reason):
    """Skip the test, except in CI, where every test must run."""
    (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


@contextlib.contextmanager
def _running(command, folder, environment, make_bucket):
    """Run a server's process, from when `make_bucket` first succeeds."""
    with open(folder / "log", "w") as log, mock.patch.dict(os.environ, environment):
        server = subprocess.Popen(list(map(str, command)), stdout=log, stderr=log, cwd=folder)
        try:
            deadline = time.monotonic() + 150
            while True:
                try:
                    make_bucket()
                    break
                except Exception:
                    if server.poll() is not None or time.monotonic() > deadline:
                        print((folder / "log").read_text()[-3000:])
                        raise
                    time.sleep(0.3)
            yield
        finally:
            server.kill()
            server.wait()
            _forget_clients()


def _forget_clients():
    """fsspec keeps its clients, each with the endpoint that was set when it was made."""
    for filesystem in fsspec.registry.values():
        filesystem.clear_instance_cache()


def _connect(port):
    socket.create_connection(("127.0.0.1", port)).close()


@contextlib.contextmanager
def disk(folder):
    yield str(folder)


def seaweedfs_command(folder, address, s3_port):
    """Write the server's keys to `folder`, where the command must then run."""

    def identity(key, secret, actions):
        credentials = [{"accessKey": key, "secretKey": secret}]
        return {"name": key, "credentials": credentials, "actions": actions}

    limited = [f"{action}:{LIMITED_PREFIX}/*" for action in ("Read", "Write")] + ["List:bucket"]
    identities = [
        identity("test-key", "test-secret", ["Admin"]),
        identity(*LIMITED.values(), limited),
    ]
    (folder / "s3.json").write_text(json.dumps({"identities": identities}))
    parts = ("s3", "master", "volume", "filer")
    names = [f"{part}.port{kind}" for part in parts for kind in ("", ".grpc")]
    others = [port for port in free_ports(len(names)) if port != s3_port]
    return [
        *(tool("seaweedfs/bin/weed"), "server", "-s3", "-dir=.", "-s3.config=s3.json"),
        *(f"-ip={address}", f"-ip.bind={address}", "-master.peers=none", "-master.telemetry=false"),
        *("-s3.port.iceberg=0", "-volume.minFreeSpace=0", "-master.volumeSizeLimitMB=256"),
        *(f"-{name}={port}" for name, port in zip(names, [s3_port, *others], strict=False)),
    ]


@contextlib.contextmanager
def seaweedfs(folder):
    (port,) = free_ports(1)
    command = seaweedfs_command(folder, "127.0.0.1", port)

    def make_bucket():
        _connect(port)
        _forget_clients()
        fsspec.filesystem("s3").makedirs("bucket", exist_ok=True)
        fsspec.filesystem("s3").pipe_file("bucket/ready", os.urandom(4096))

    endpoint = {"AWS_ENDPOINT_URL": f"http://127.0.0.1:{port}"}
    with _running(command, folder, endpoint, make_bucket):
        yield "s3://bucket"


@contextlib.contextmanager
def azurite(folder):
    (port,), key = free_ports(1), base64.b64encode(b"test-secret").decode()
    command = [
        *(tool("azurite/node_modules/.bin/azurite-blob"), "--blobHost", "127.0.0.1"),
        *("--blobPort", port, "--inMemoryPersistence", "--disableTelemetry"),
        *("--skipApiVersionCheck", "--silent"),
    ]
    environment = {
        "AZURITE_ACCOUNTS": f"account:{key}",
        "AZURE_STORAGE_CONNECTION_STRING": "DefaultEndpointsProtocol=http;AccountName=account;"
        f"AccountKey={key};BlobEndpoint=http://127.0.0.1:{port}/account;",
    }

    def make_bucket():
        _connect(port)
        fsspec.filesystem("abfs").mkdir("bucket")

    with _running(command, folder, environment, make_bucket):
        yield "abfss://bucket@account.dfs.core.windows.net"


@contextlib.contextmanager
def gcs_emulator(folder):
    (port,) = free_ports(1)
    command = [sys.executable, "-m", "gcp_storage_emulator", "start", "--host", "127.0.0.1"]
    command += ["--port", port, "--in-memory", "--quiet", "--default-bucket", "bucket"]
    options = {"token": "anon", "project": "test"}
    environment = {
        "STORAGE_EMULATOR_HOST": f"http://127.0.0.1:{port}",
        "GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT": "false",  # That would ask Google about each bucket.
        "FSSPEC_GS": json.dumps(options),
    }
    with (
        mock.patch.dict(fsspec.config.conf, gs=options),
        _running(command, folder, environment, lambda: _connect(port)),
    ):
        yield "gs://bucket"


@contextlib.contextmanager
def serving(server):
    """Run an `http.server` on a thread, and yield its address."""
    threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
    with server:
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


@contextlib.contextmanager
def oss_server(folder, server=None):
    keys = {"OSS_ACCESS_KEY_ID": oss.ACCESS_ID, "OSS_ACCESS_KEY_SECRET": "test-secret"}
    with (
        serving(server or oss.OssServer()) as endpoint,
        mock.patch.dict(os.environ, keys, OSS_ENDPOINT=endpoint),
    ):
        yield "oss://bucket"


@contextlib.contextmanager
def hdfs_stand_in(folder):
    # An entry point is how a process that we don't start ourselves comes to use it.
    plugin = folder / "plugin" / "hdfs_stand_in-1.dist-info"
    plugin.mkdir(parents=True)
    (plugin / "METADATA").write_text("Name: hdfs-stand-in\nVersion: 1\n")
    (plugin / "entry_points.txt").write_text(
        "[fsspec.specs]\nhdfs = tests.readers.io.stores.hdfs:HdfsStandIn\n"
    )
    (folder / "root").mkdir()
    environment = {
        hdfs.ROOT_VARIABLE: str(folder / "root"),
        "PYTHONPATH": os.pathsep.join([str(plugin.parent), str(ROOT)]),
    }
    fsspec.register_implementation("hdfs", hdfs.HdfsStandIn, clobber=True)
    with mock.patch.dict(os.environ, environment):
        yield "hdfs://127.0.0.1:9/bucket"
