"""A real etcd, kube-apiserver and Job controller on loopback."""

import contextlib
import json
import os
import secrets
import shutil
import socket
import subprocess
import time
from pathlib import Path

_PROGRAMS = ("etcd", "kube-apiserver", "kube-controller-manager")
_TOOLS = Path(__file__).resolve().parents[3] / ".tools" / "kubernetes" / "bin"


def find(program):
    return shutil.which(program, path=f"{_TOOLS}{os.pathsep}{os.environ['PATH']}")


def missing_programs():
    return [program for program in _PROGRAMS if not find(program)]


def free_ports(count):
    with contextlib.ExitStack() as stack:
        sockets = [
            stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)
        ]
        return [one.getsockname()[1] for one in sockets]


def eventually(check, seconds=120):
    """Return the first true value that `check` gives."""
    deadline = time.monotonic() + seconds
    while not (value := check()):
        assert time.monotonic() < deadline, f"still false after {seconds} s"
        time.sleep(0.25)
    return value


class ControlPlane(contextlib.ExitStack):
    def __init__(self, folder):
        super().__init__()
        self.folder = folder
        self.port, *self._etcd_ports = free_ports(3)
        self.certificate = folder / "apiserver.crt"
        self._admin_token = secrets.token_hex()

    def start(self):
        store, peer = (f"http://127.0.0.1:{port}" for port in self._etcd_ports)
        self._run(
            "etcd",
            f"--data-dir={self.folder / 'etcd'}",
            f"--listen-client-urls={store}",
            f"--advertise-client-urls={store}",
            f"--listen-peer-urls={peer}",
            f"--initial-advertise-peer-urls={peer}",
            f"--initial-cluster=default={peer}",
        )
        tokens, key = self.folder / "tokens.csv", self.folder / "accounts.key"
        tokens.write_text(f"{self._admin_token},admin,admin,system:masters\n")
        subprocess.run(["openssl", "genrsa", "-out", key, "2048"], check=True, capture_output=True)
        server = self._run(
            "kube-apiserver",
            f"--etcd-servers={store}",
            "--bind-address=127.0.0.1",
            "--advertise-address=127.0.0.1",
            "--endpoint-reconciler-type=none",
            f"--secure-port={self.port}",
            f"--cert-dir={self.folder}",
            f"--token-auth-file={tokens}",
            "--authorization-mode=RBAC",
            f"--service-account-issuer=https://127.0.0.1:{self.port}",
            f"--service-account-key-file={key}",
            f"--service-account-signing-key-file={key}",
            "--service-cluster-ip-range=10.0.0.0/24",
        )
        eventually(lambda: server.poll() is not None or self._listens())
        assert server.poll() is None, (self.folder / "kube-apiserver.log").read_text()
        admin = self.kubeconfig("default")
        eventually(self._ready)
        self._run(
            "kube-controller-manager",
            f"--kubeconfig={admin}",
            "--secure-port=0",
            "--leader-elect=false",
            "--controllers=job,garbagecollector,serviceaccount",
        )

    def kubeconfig(self, namespace, account=None):
        """Write a file that logs in as a ServiceAccount of the namespace, or as the
        administrator.
        """
        server = f"https://127.0.0.1:{self.port}"
        cluster = {"server": server, "certificate-authority": str(self.certificate)}
        context = {"cluster": "test", "user": "test", "namespace": namespace}
        token = self.token(namespace, account) if account else self._admin_token
        content = {
            "clusters": [{"name": "test", "cluster": cluster}],
            "users": [{"name": "test", "user": {"token": token}}],
            "contexts": [{"name": "test", "context": context}],
            "current-context": "test",
        }
        path = self.folder / f"{secrets.token_hex(4)}.kubeconfig"
        path.write_text(json.dumps(content))
        return path

    def token(self, namespace, account):
        path = f"/api/v1/namespaces/{namespace}/serviceaccounts/{account}/token"
        return self.call("POST", path, {"spec": {}})["status"]["token"]

    def call(self, method, path, body=None, content_type="application/json"):
        """Send a bare request as the administrator, so that checks don't go through our client."""
        import requests

        answer = requests.request(
            method,
            f"https://127.0.0.1:{self.port}{path}",
            data=body.encode() if isinstance(body, str) else body and json.dumps(body),
            headers={"Authorization": f"Bearer {self._admin_token}", "Content-Type": content_type},
            verify=self.certificate,
            timeout=60,
        )
        if not answer.ok:
            raise requests.HTTPError(answer.text, response=answer)
        return answer.json()

    def _listens(self):
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", self.port)) == 0 and self.certificate.exists()

    def _ready(self):
        with contextlib.suppress(OSError):
            return self.call("GET", "/apis/rbac.authorization.k8s.io/v1/clusterroles/edit")

    def _run(self, program, *arguments):
        with open(self.folder / f"{program}.log", "w") as log:
            process = subprocess.Popen([find(program), *arguments], stdout=log, stderr=log)
        self.callback(process.wait)
        self.callback(process.kill)
        return process


_GROUPS = {
    "jobs": "apis/batch/v1",
    "deployments": "apis/apps/v1",
    "networkpolicies": "apis/networking.k8s.io/v1",
    "roles": "apis/rbac.authorization.k8s.io/v1",
    "rolebindings": "apis/rbac.authorization.k8s.io/v1",
}


class Namespace:
    def __init__(self, plane):
        self.plane, self.name = plane, f"test-{secrets.token_hex(4)}"
        plane.call("POST", "/api/v1/namespaces", {"metadata": {"name": self.name}})
        eventually(lambda: self.all("serviceaccounts"))

    def path(self, plural):
        return f"/{_GROUPS.get(plural, 'api/v1')}/namespaces/{self.name}/{plural}"

    def all(self, plural):
        """Return the objects of a kind, by name."""
        items = self.plane.call("GET", self.path(plural))["items"]
        return {one["metadata"]["name"]: one for one in items}

    def create(self, plural, name, **body):
        return self.plane.call("POST", self.path(plural), {"metadata": {"name": name}, **body})

    def set_pod_status(self, pod, **status):
        path = f"{self.path('pods')}/{pod['metadata']['name']}/status"
        self.plane.call("PATCH", path, {"status": status}, "application/merge-patch+json")

    def leftovers(self):
        kinds = (*_GROUPS, "pods", "services", "configmaps", "secrets", "serviceaccounts")
        found = {f"{plural}/{name}" for plural in kinds for name in self.all(plural)}
        return found - {"serviceaccounts/default"}
