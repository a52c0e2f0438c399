"""Spark's standalone cluster on three hosts, which have only an S3 bucket in common.

The host `head` runs the master, SeaweedFS and every driver. Each other host runs a Spark worker
with two slots, so that either can hold a whole job once the other is lost.
"""

import contextlib
import importlib.util
import json
import os
import sys

from tests.cluster.hosts import ADDRESSES, Host, Network
from tests.faults import wait_for
from tests.readers.io.stores.servers import seaweedfs_command

MASTER = "spark://head:7077"
S3_PORT = 8333
SETTINGS = {
    "spark.master": MASTER,
    "spark.ui.enabled": "false",
    "spark.executor.memory": "600m",
    "spark.scheduler.minRegisteredResourcesRatio": "1",
    "spark.cores.max": "4",
    # How soon a silent host is given up.
    "spark.worker.timeout": "20",
}
_MAKE_BUCKET = """
import fsspec, itertools, time
for attempt in itertools.count():
    try:
        fsspec.filesystem("s3").makedirs("bucket", exist_ok=True)
        fsspec.filesystem("s3").pipe_file("bucket/ready", bytes(range(256)) * 16)
        break
    except Exception:
        assert attempt < 200
        time.sleep(0.5)
"""
_COPY = "import fsspec, sys; getattr(fsspec.filesystem('s3'), sys.argv[1])(*sys.argv[2:], True)"


class Cluster:
    def __init__(self, home):
        self.home, self.hosts = home, {}
        java = f"-Djava.io.tmpdir={home}/tmp -XX:-UsePerfData -XX:TieredStopAtLevel=1"
        self._environment = {
            "AWS_ENDPOINT_URL": f"http://{ADDRESSES['head']}:{S3_PORT}",
            "SPARK_HOME": os.path.dirname(importlib.util.find_spec("pyspark").origin),
            "SPARK_CONF_DIR": str(home),
            "SPARK_WORKER_DIR": str(home / "work"),
            "JAVA_TOOL_OPTIONS": f"{java} -XX:+UseSerialGC",
        }

    def start(self):
        self.head = head = self._boot("head")
        self.network = Network(head)
        head.start("s3.log", *seaweedfs_command(head.disk, head.address, S3_PORT))
        self._daemon(head, "master.Master")
        for name in ("one", "two"):
            self.add_worker(name)
        head.run(sys.executable, "-c", _MAKE_BUCKET)

    def _boot(self, name):
        host = self.hosts[name] = Host(name, self.home, self._environment)
        lines = (f"{key} {value}\n" for key, value in SETTINGS.items())
        (host.disk / "spark-defaults.conf").write_text("".join(lines))
        return host

    def _daemon(self, host, name, *arguments):
        command = ["spark-class", f"org.apache.spark.deploy.{name}", "--host", host.name]
        properties = ["--properties-file", "spark-defaults.conf"]
        host.start("spark.log", *command, *properties, *arguments)

    def add_worker(self, name):
        """Add a host with an empty disk."""
        host = self._boot(name)
        self.network.join(host)
        self._daemon(host, "worker.Worker", "--cores", 2, "--memory", "2g", MASTER)

    def wait_for_workers(self):
        def are_free():
            return [w["coresfree"] for w in self._workers() if w["state"] == "ALIVE"] == [2, 2]

        wait_for(are_free)

    def wait_until_given_up(self, host):
        def is_alive(worker):
            return worker["host"] == host.name and worker["state"] == "ALIVE"

        wait_for(lambda: not any(map(is_alive, self._workers())))

    def _workers(self):
        """Return the master's list of its workers."""
        ask = (
            "import time, urllib.request as r; time.sleep(0.5); "
            "print(r.urlopen('http://head:8080/json/').read().decode())"
        )
        if self.head.start("status.json", sys.executable, "-S", "-c", ask).wait(100):
            return []
        return json.loads(self.head.read("status.json"))["workers"]

    def submit(self, *arguments, **environment):
        self.wait_for_workers()
        return Job(self.head, self.head.start("job.log", "spark-submit", *arguments, **environment))

    def upload(self, name):
        """Move a file from the head's disk to the bucket, and give its URL."""
        self.head.run(sys.executable, "-c", _COPY, "put", name, f"bucket/{name}")
        return f"s3://bucket/{name}"

    def download(self, name):
        """Copy a folder from the bucket, and give its path outside the hosts."""
        self.head.run(sys.executable, "-c", _COPY, "get", f"bucket/{name}", f"from-s3/{name}")
        return self.head.disk / "from-s3" / name

    def close(self):
        with contextlib.ExitStack() as stack:
            for host in self.hosts.values():
                stack.callback(host.kill)


class Job:
    def __init__(self, head, process):
        self._head, self._process = head, process

    def wait_for(self, condition):
        """Wait while the job runs, which it must not stop doing."""
        wait_for(lambda: condition() or self._process.poll() is not None, 400)
        assert self._process.poll() is None, self._head.read("job.log")[-6000:]

    def succeed(self):
        code, log = self._process.wait(400), self._head.read("job.log")
        assert code == 0, log[-6000:]
        return log
