"""Real links between processes whose server is an echo. tests/cluster tries them across hosts."""

import os
import random
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from readers.errors import DataprepError
from tests.faults import wait_for
from trainer.distribute.cluster import Cluster
from trainer.distribute.launch.process import free_addresses
from trainer.distribute.network import Network
from trainer.distribute.peering import Peering

pytestmark = [pytest.mark.timeout(120), pytest.mark.skipif(sys.platform != "linux", reason="Linux")]

PROCESS = """
import os, socket, sys, threading
from trainer.distribute.cluster import Cluster
from trainer.distribute.network import Network
from trainer.distribute.peering import Peering

def echo():
    while True:
        with server.accept()[0] as connection:
            while data := connection.recv(1 << 16):
                connection.sendall(data)
                if data == b"quit":
                    connection.sendall(bytes(1 << 20))
                    os._exit(0)

cluster = Cluster.from_environment()
network = Network(cluster, Peering(timeout=1).under_tf_config())
port = int(network.target(cluster).rpartition(":")[2])
with network.starting_server():
    server = socket.create_server(("", port), reuse_port=True)
threading.Thread(target=echo, daemon=True).start()
print(os.environ["GRPC_ADDRESS_HTTP_PROXY"], network.addresses["worker"][0], flush=True)
for line in sys.stdin:
    try:
        print(network.wait_for(cluster.places("worker")) or "joined", flush=True)
    except Exception as error:
        print(error, flush=True)
"""


class Process:
    def __init__(self, log, place, key):
        environment = {**os.environ, "TF_CONFIG": place.to_json()}
        environment |= {"DATAPREP_JOB_KEY": key} if key else {}
        self.place, self.log = place, log.read_text
        with log.open("w") as errors:
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": errors}
            command = [sys.executable, "-c", PROCESS]
            self.popen = subprocess.Popen(command, env=environment, text=True, **pipes)
        self._proxy, self._first = self.popen.stdout.readline().split()
        (self.link,) = psutil.Process(self.popen.pid).children()

    def join(self):
        print(file=self.popen.stdin, flush=True)
        return self.popen.stdout.readline().strip()

    def connect_to_first(self):
        """Reach worker 0 as gRPC would."""
        connection = socket.create_connection(self._proxy.split(":"), 60)
        connection.sendall(f"CONNECT {self._first} HTTP/1.0\r\nHost: x\r\n\r\n".encode())
        assert connection.recv(100).startswith(b"HTTP/1.0 200")
        return connection


@pytest.fixture
def start(tmp_path):
    ports, started = [one.rpartition(":")[2] for one in free_addresses(2)], []

    def start(number, key=None, hosts=("127.0.0.2", "127.0.0.3")):
        addresses = {"worker": [f"{host}:{port}" for host, port in zip(hosts, ports, strict=True)]}
        log = tmp_path / f"log-{len(started)}"
        started.append(Process(log, Cluster(addresses, "worker", number), key))
        return started[-1]

    yield start
    for process in started:
        with process.popen:
            process.popen.kill()


def read_all(connection):
    with connection.makefile("rb") as file:
        return file.read()


@pytest.mark.parametrize("key", [None, "sesame"])
def test_bytes_cross_whole_and_no_connection_leaves_a_trace(start, key):
    first, second = start(0, key), start(1, key and f"{key}\n")
    assert second.join() == "joined"
    sent = random.Random(0).randbytes(20_000_003)
    with second.connect_to_first() as connection, ThreadPoolExecutor() as pool:
        echoed = pool.submit(read_all, connection)
        connection.sendall(sent)
        connection.shutdown(socket.SHUT_WR)
        assert echoed.result() == sent
    for one in (first, second):
        # What stays is the main thread, two that accept, their sockets, and the standard streams.
        wait_for(lambda link=one.link: (link.num_threads(), link.num_fds()) == (3, 5))
        assert "sesame" not in " ".join(one.link.cmdline()) and not one.log()


@pytest.mark.parametrize("keys", [("sesame", "barley"), ("sesame", None), (None, "barley")])
def test_another_key_is_refused_and_both_sides_say_so(start, keys):
    first, second = start(0, keys[0]), start(1, keys[1])
    for _ in range(2):
        assert "has another key than this process. Give all" in second.join()
    (line,) = first.log().splitlines()
    assert "Refused 127.0.0.3" in line and "DATAPREP_JOB_KEY" in line


def test_a_host_that_is_not_listed_is_refused_even_with_the_key(start):
    first, second = start(0, "sesame"), start(1, "sesame", ("127.0.0.2", "127.0.0.4"))
    assert "Nothing has answered for worker 0" in second.join()
    assert "Refused 127.0.0.4, as worker 1 is listed at 127.0.0.3" in first.log()
    assert "refused this host's address" in second.log() and "--open-ports" in second.log()


def test_a_client_without_a_link_never_reaches_the_server(start):
    first = start(0)
    with socket.create_connection((first.place.host, first.place.port), 60) as connection:
        connection.sendall(b"echo these words")
        assert b"echo" not in read_all(connection)
    assert "which is not a process of this job" in first.log()


def test_a_link_delivers_its_owners_last_bytes_and_then_frees_the_port(start):
    first, second = start(0), start(1)
    with second.connect_to_first() as connection:
        connection.sendall(b"quit")
        assert read_all(connection) == b"quit" + bytes(1 << 20)
    wait_for(lambda: not first.link.is_running() or first.link.status() == "zombie")
    assert start(0).join() == "joined"


def test_a_port_in_use_and_an_empty_key_are_explained(start, monkeypatch):
    with pytest.raises(DataprepError, match="Check that nothing else uses it"):
        Network(start(0).place, Peering().under_tf_config())
    monkeypatch.setenv("DATAPREP_JOB_KEY", "")
    with pytest.raises(DataprepError, match="set, but empty"):
        Peering().under_tf_config()


def test_each_launch_has_its_own_key_which_no_message_shows():
    peering = Peering()
    assert peering.key != Peering().key and peering.key not in repr(peering)
