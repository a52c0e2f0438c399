"""Runs a pod's command for as long as its parameter-server job can go on.

Each role is a Job of its own, and Kubernetes doesn't end one Job when another ends. Without this,
servers would wait for ever for a chief that has run out of restarts, and the chief for them.
"""

from __future__ import annotations

import logging
import signal
import subprocess
from collections.abc import Sequence
from typing import NamedTuple

from jobs.k8s.cluster import KubernetesApi
from jobs.k8s.status import FAILED, ending
from readers.errors import DataprepError

_SECONDS_BETWEEN_LOOKS = 10
_SECONDS_TO_END = 20

log = logging.getLogger("dataprep")


class _ReasonToStop(NamedTuple):
    why: str
    exit_status: int


def supervise(name: str, role: str, command: Sequence[str]) -> int:
    """Run the command, and return the status that the pod is to exit with."""
    watch = _Watch(name, role)
    verdict = watch.look()
    if verdict is None:
        with subprocess.Popen(command) as child:
            signal.signal(signal.SIGTERM, lambda *_: child.terminate())
            try:
                while verdict is None:
                    try:
                        status = child.wait(_SECONDS_BETWEEN_LOOKS)
                    except subprocess.TimeoutExpired:
                        verdict = watch.look()
                    else:
                        return status if status >= 0 else 128 - status
            finally:
                _end(child)
    log.info("Stopping, as %s.", verdict.why)
    return verdict.exit_status


def _end(child: subprocess.Popen[bytes]) -> None:
    child.terminate()
    try:
        child.wait(_SECONDS_TO_END)
    except subprocess.TimeoutExpired:
        child.kill()


class _Watch:
    def __init__(self, name: str, role: str) -> None:
        self._name, self._role = name, role
        self._cluster: KubernetesApi | None = None
        self._warned = False

    def look(self) -> _ReasonToStop | None:
        """Look for a reason to stop this pod. An API server that is out of reach is not one."""
        try:
            self._cluster = self._cluster or KubernetesApi()
            return self._verdict(self._cluster)
        except DataprepError as error:
            if not self._warned:
                log.warning("This pod may outlive its job, which it can't look up. %s", error)
                self._warned = True
            return None

    def _verdict(self, cluster: KubernetesApi) -> _ReasonToStop | None:
        if self._role != "chief":
            chief = cluster.read("Job", f"{self._name}-chief")
            # Any other status would have Kubernetes start this pod again.
            return _ReasonToStop("the chief has ended", 0) if not chief or ending(chief) else None
        for role in ("ps", "worker"):
            job = cluster.read("Job", f"{self._name}-{role}")
            # A pod that succeeded was dismissed by this chief, which is about to finish.
            if job and ending(job) == FAILED and not job["status"].get("succeeded"):
                return _ReasonToStop(f"the {role} pods have run out of restarts", 1)
        return None
