"""A job runs on the hosts `one` and `two`, and the host `head`, which is no part of it, knocks."""

import contextlib
import json
import shutil
import sys

import pytest

from tests.cluster.hosts import ADDRESSES, Host, Network, why_impossible
from tests.faults import wait_for
from tests.readers.io.stores.servers import unavailable
from trainer.distribute.cluster import Cluster

pytestmark = [pytest.mark.slow, pytest.mark.system, pytest.mark.timeout(600)]

# The chief stops after the first epoch for as long as the file `paused` is there.
MODEL = """
import os, time, keras

def custom_model():
    model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1)])
    model.compile("sgd", "mse")
    return model

def pause(epoch, logs):
    if epoch == 0 and '"type": "chief"' in os.environ["TF_CONFIG"]:
        open("paused", "w").close()
        while os.path.exists("paused"):
            time.sleep(0.1)

def callbacks():
    return [keras.callbacks.LambdaCallback(on_epoch_end=pause)]
"""
# Prints the ports at which a gRPC server answers the opening of HTTP/2 with its settings.
KNOCK = r"""
import contextlib, socket, sys
for port in sys.argv[2:]:
    with contextlib.suppress(OSError), socket.create_connection((sys.argv[1], port), 3) as door:
        door.sendall(b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n" + bytes([0, 0, 0, 4, 0, 0, 0, 0, 0]))
        if door.recv(9)[3:4] == b"\4":
            print(port)
"""
POSE_AS_WORKER = """
from trainer.distribute.cluster import Cluster
from trainer.distribute.network import Network
from trainer.distribute.peering import Peering
cluster = Cluster.from_environment()
assert not Network(cluster, Peering().under_tf_config()).answers(*cluster.places("chief"))
"""
WAIT_FOR_A_PEER = """
import tensorflow as tf
from trainer.distribute.network.confine import PrivatePort
with PrivatePort(2222).opening():
    tf.distribute.MultiWorkerMirroredStrategy()
"""


@pytest.fixture
def hosts(tmp_path):
    if reason := why_impossible():
        unavailable(reason)
    (tmp_path / "line.csv").write_text("x,y\n" + "0.5,1.0\n" * 64)
    with contextlib.ExitStack() as stack:
        hosts = {}
        for name in ADDRESSES:
            hosts[name] = Host(name, tmp_path, {})
            stack.callback(hosts[name].kill)
        network = Network(hosts["head"])
        for name in ("one", "two"):
            network.join(hosts[name])
            (hosts[name].disk / "model.py").write_text(MODEL)
            shutil.copy2(tmp_path / "line.csv", hosts[name].disk)  # Workers compare its time too.
        yield hosts


def tensorflow_ports(host, seen_from):
    """Try every port that `host` listens on."""
    ports = {line.split()[3].rpartition(":")[2] for line in host.run("ss", "-ltnH").splitlines()}
    address = "127.0.0.1" if seen_from is host else host.address
    return seen_from.run(sys.executable, "-S", "-c", KNOCK, address, *ports).split()


@pytest.mark.parametrize(
    ("options", "key"),
    [([], {}), (["--strategy=ps"], {"DATAPREP_JOB_KEY": "sesame"}), (["--open-ports"], {})],
    ids=["allreduce", "ps with a key", "open ports"],
)
def test_a_host_outside_the_job_reaches_tensorflow_only_with_open_ports(hosts, options, key):
    addresses = {"chief": ["one:2222"], "worker": ["two:2222"]}
    addresses |= {"ps": ["two:2223"]} if "--strategy=ps" in options else {}
    command = ["dataprep", "train", "--model=model.py", "--data=line.csv", "--label=y", *options]
    command += ["--output=out", "--epochs=2", "--no-saved-model", "--json"]
    places = Cluster(addresses, "chief", 0).places(*addresses)
    processes = [
        hosts[place.host].start(f"{place.role}.log", *command, TF_CONFIG=place.to_json(), **key)
        for place in places
    ]
    head, one = hosts["head"], hosts["one"]
    wait_for(lambda: (one.disk / "paused").exists() or processes[0].poll() is not None, 400)
    assert processes[0].poll() is None, one.read("chief.log")

    is_open = "--open-ports" in options
    for host in (one, hosts["two"]):
        servers = sum(place.host == host.name for place in places)
        assert len(tensorflow_ports(host, seen_from=host)) == servers
        assert len(tensorflow_ports(host, seen_from=head)) == (servers if is_open else 0)
    if not is_open:
        worker = Cluster(addresses, "worker", 0).to_json()
        head.run(sys.executable, "-c", POSE_AS_WORKER, TF_CONFIG=worker, **key)
        wait_for(lambda: "Refused 10.0.0.1, as worker 0 is listed at two" in one.read("chief.log"))
        assert "Refused 10.0.0.1, which is not a process of this job" in one.read("chief.log")

    (one.disk / "paused").unlink()
    assert [process.wait(200) for process in processes] == [0] * len(places)
    log = one.read("chief.log")
    assert json.loads(log.splitlines()[-1])["records"] == 128 and "sesame" not in log


def test_the_port_is_closed_while_tensorflow_still_waits_for_a_peer(hosts):
    one, place = hosts["one"], Cluster({"worker": ["one:2222", "two:2222"]}, "worker", 0)
    one.start("worker.log", sys.executable, "-c", WAIT_FOR_A_PEER, TF_CONFIG=place.to_json())
    wait_for(lambda: tensorflow_ports(one, seen_from=one) == ["2222"], 200)
    assert tensorflow_ports(one, seen_from=hosts["head"]) == []
