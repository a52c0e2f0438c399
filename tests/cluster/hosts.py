"""Hosts on one machine: each has its own network, processes, name and disk.

They are Linux namespaces, joined by a bridge on the first host and to nothing else, so no packet
can leave them. Each lasts until its first process's input closes, which the end of the tests does
however they end.
"""

import contextlib
import os
import shutil
import subprocess
from pathlib import Path

ADDRESSES = {"head": "10.0.0.1", "one": "10.0.0.2", "two": "10.0.0.3"}
_NAMESPACES = ("--net", "--mount", "--uts", "--pid")
_BOOT = """
hostname "$0" && ip link set lo up &&
mount --bind "$1/hosts" /etc/hosts && mount --bind "$1" "$2" && echo up && read
"""


def why_impossible():
    """Return what keeps this machine from making hosts, or None."""
    if missing := [name for name in ("unshare", "nsenter", "ip") if not shutil.which(name)]:
        return f"{missing[0]} is missing: the cluster needs util-linux and iproute2"
    trial = ["unshare", *_NAMESPACES, "--fork", "--mount-proc", "ip", "link", "add", "type", "veth"]
    done = subprocess.run(trial, capture_output=True, text=True, timeout=60)
    return f"the cluster needs root and namespaces: {done.stderr}" if done.returncode else None


class Host:
    """On every host the folder `home` is that host's own disk. From outside it is `disk`."""

    def __init__(self, name, home, environment):
        self.name, self.address, self.home = name, ADDRESSES[name], home
        self.disk = home / name
        shutil.rmtree(self.disk, ignore_errors=True)
        (self.disk / "tmp").mkdir(parents=True)
        known = {"localhost": "127.0.0.1", **ADDRESSES}
        (self.disk / "hosts").write_text("".join(f"{ip} {n}\n" for n, ip in known.items()))
        self.environment = {
            **{n: value for n, value in os.environ.items() if not n.lower().endswith("_proxy")},
            **environment,
            "HOME": str(home),
            "TMPDIR": str(home / "tmp"),
            "SPARK_LOCAL_IP": self.address,
        }
        self._started = []
        boot = ["bash", "-c", _BOOT, name, self.disk, home]
        self._first = subprocess.Popen(
            ["unshare", *_NAMESPACES, "--fork", "--mount-proc", *boot],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        )
        assert self._first.stdout.readline() == b"up\n"
        self.pid = int(
            Path(f"/proc/{self._first.pid}/task/{self._first.pid}/children").read_text().strip()
        )

    def start(self, log, *command, **environment):
        """Start a process on this host, whose output goes to the file `log` on its disk."""
        enter = ["nsenter", f"--target={self.pid}", *_NAMESPACES, "env", f"--chdir={self.home}"]
        with open(self.disk / log, "w") as output:
            process = subprocess.Popen(
                [*enter, *map(str, command)],
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                env=self.environment | environment,
            )
        self._started.append(process)
        return process

    def run(self, *command, **environment):
        """Return the output of a command that must succeed."""
        code = self.start("run.log", *command, **environment).wait(280)
        output = self.read("run.log")
        assert code == 0, output[-6000:]
        return output

    def read(self, name):
        with contextlib.suppress(FileNotFoundError):
            return (self.disk / name).read_text(errors="replace")
        return ""

    def ip(self, *commands):
        """Run `ip` commands here. Unlike `run`, they name other hosts by the ids seen outside."""
        enter = ["nsenter", f"--target={self.pid}", "--net", "ip", "-batch", "-"]
        subprocess.run(enter, input="\n".join(commands), text=True, check=True, timeout=60)

    def kill(self):
        """End all its processes at once, as the kernel does when a namespace's first one ends."""
        self._first.communicate(timeout=60)
        for process in self._started:
            process.wait(60)


class Network:
    """A bridge on the host `head`, with a port for each other host."""

    def __init__(self, head):
        self._head, self._ports = head, 0
        head.ip(
            "link add name hub address 02:00:00:00:00:01 type bridge",
            f"address add {head.address}/24 dev hub",
            "link set hub up",
        )

    def join(self, host):
        self._ports += 1
        host.port, hardware = f"port{self._ports}", f"02:00:00:00:00:0{host.address[-1]}"
        self._head.ip(
            f"link add name {host.port} type veth peer name eth0 address {hardware} "
            f"netns {host.pid}",
            f"link set {host.port} master hub up",
        )
        host.ip(f"address add {host.address}/24 dev eth0", "link set eth0 up")

    def cut_off(self, host):
        """Its packets vanish, and neither side is told."""
        self._head.ip(f"link set {host.port} nomaster")

    def let_in(self, host):
        self._head.ip(f"link set {host.port} master hub")
