"""Stands in for the kubelet and DNS: runs the pods that the Job controller made as processes."""

import base64
import contextlib
import os
import re
import signal
import subprocess

from tests.jobs.k8s.control_plane import free_ports

_ADDRESS = re.compile(r"[a-z0-9-]+\.[a-z0-9-]+:2222")


def expand(text, variables):
    """Kubernetes' rule: $$ is $, and $(NAME) is the variable if there is one."""
    return re.sub(r"\$\$|\$\((\w+)\)", lambda m: variables.get(m[1], m[0]) if m[1] else "$", text)


def container_status(state):
    return [{"name": "main", "image": "", "imageID": "", "ready": False, "state": state}]


class Node:
    """A volume's mount path is replaced by a local folder, and a pod's address by a local port."""

    def __init__(self, namespace, folder):
        self._namespace, self._folder = namespace, folder
        self._ports = free_ports(8)
        self._addresses = {}
        self.processes = {}

    def __enter__(self):
        return self

    def __exit__(self, *error):
        for name, process in self.processes.items():
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
            print(f"--- {name}: {process.returncode}\n{self.log(name)[-3000:]}")

    def log(self, name):
        return (self._folder / f"{name}.log").read_text()

    def sync(self, only=lambda pod: True):
        """Start the pods that are new, and report those that have ended."""
        for name, pod in self._namespace.all("pods").items():
            if name not in self.processes and only(pod):
                self.processes[name] = self._start(pod)
                ready = [{"type": "Ready", "status": "True"}]
                self._namespace.set_pod_status(pod, phase="Running", conditions=ready)
            elif pod["status"]["phase"] == "Running" and self.processes[name].poll() is not None:
                status = self.processes[name].returncode
                ended = {"exitCode": status, "message": self.log(name)[-2000:]}
                self._namespace.set_pod_status(
                    pod,
                    phase="Failed" if status else "Succeeded",
                    conditions=[{"type": "Ready", "status": "False"}],
                    containerStatuses=container_status({"terminated": ended}),
                )

    def _start(self, pod):
        spec, name = pod["spec"], pod["metadata"]["name"]
        (container,) = spec["containers"]
        env = self._environment(pod, container)
        command = [expand(word, env) for word in container["command"]]
        volumes = {volume["name"]: volume for volume in spec.get("volumes", ())}
        for mount in container.get("volumeMounts", ()):
            if folder := self._local_folder(volumes[mount["name"]]):
                command = [re.sub(f"^{mount['mountPath']}", str(folder), one) for one in command]
        # Only the names that DNS would give the pods lead anywhere.
        assert spec["subdomain"] in self._namespace.all("services")
        assert f'"{spec["hostname"]}.{spec["subdomain"]}:2222"' in env["TF_CONFIG"]
        env["TF_CONFIG"] = _ADDRESS.sub(lambda match: self._resolve(match[0]), env["TF_CONFIG"])
        account = spec["serviceAccountName"]
        env["KUBECONFIG"] = str(self._namespace.plane.kubeconfig(self._namespace.name, account))
        with open(self._folder / f"{name}.log", "w") as log:
            return subprocess.Popen(
                command, env=os.environ | env, stdout=log, stderr=log, start_new_session=True
            )

    def _environment(self, pod, container):
        env = {}
        for source in container.get("envFrom", ()):
            data = self._namespace.all("secrets")[source["secretRef"]["name"]]["data"]
            env |= {key: base64.b64decode(value).decode() for key, value in data.items()}
        for variable in container["env"]:
            if source := variable.get("valueFrom", {}).get("secretKeyRef"):
                data = self._namespace.all("secrets")[source["name"]]["data"]
                env[variable["name"]] = base64.b64decode(data[source["key"]]).decode()
            elif "valueFrom" in variable:
                path = variable["valueFrom"]["fieldRef"]["fieldPath"]
                part, key = re.fullmatch(r"metadata\.(\w+)\['(.+)'\]", path).groups()
                env[variable["name"]] = pod["metadata"][part][key]
            else:
                env[variable["name"]] = expand(variable.get("value", ""), env)
        return env

    def _local_folder(self, volume):
        if "hostPath" in volume:
            return volume["hostPath"]["path"]
        if "secret" not in volume:
            return None
        folder = self._folder / volume["secret"]["secretName"]
        if not folder.exists():
            data = self._namespace.all("secrets")[folder.name]["data"]
            for item in volume["secret"]["items"]:
                (folder / item["path"]).parent.mkdir(parents=True, exist_ok=True)
                (folder / item["path"]).write_bytes(base64.b64decode(data[item["key"]]))
        return folder

    def _resolve(self, address):
        if address not in self._addresses:
            self._addresses[address] = f"127.0.0.1:{self._ports.pop()}"
        return self._addresses[address]
