"""How a job is doing, told from its Jobs, their pods and their events."""

from __future__ import annotations

import textwrap
from typing import Any

from jobs.k8s.cluster import FORBIDDEN, KubernetesApi, RefusedError
from jobs.k8s.objects import INDEX_ANNOTATION, JOB_LABEL, OURS, ROLE_LABEL, Object, labels

PENDING, RUNNING, SUCCEEDED, FAILED = "Pending", "Running", "Succeeded", "Failed"
_ROLES = ("chief", "ps", "worker")


def ending(job: Object) -> str | None:
    """Return `SUCCEEDED` or `FAILED` for a Kubernetes Job that has ended, and otherwise None."""
    for condition, state in (("Complete", SUCCEEDED), ("Failed", FAILED)):
        if _condition(job, condition, "True"):
            return state
    return None


def list_jobs(cluster: KubernetesApi) -> dict[str, str]:
    """Return the state of each job in the namespace, by name."""
    by_name: dict[str, list[Object]] = {}
    for job in cluster.find("Job", OURS):
        by_name.setdefault(job["metadata"]["labels"][JOB_LABEL], []).append(job)
    return {name: _state(jobs) for name, jobs in sorted(by_name.items())}


def job_status(cluster: KubernetesApi, name: str) -> dict[str, Any]:
    """Fetch the state of a job, of its roles and of its pods."""
    jobs = sorted(cluster.find("Job", labels(name)), key=_role_order)
    if not jobs:
        raise cluster.no_such_job(name)
    pods = [_pod_status(pod) for pod in sorted(cluster.find("Pod", labels(name)), key=_pod_order)]
    return {
        "name": name,
        "namespace": cluster.namespace,
        "state": _state(jobs),
        "roles": {_role(job): _role_status(cluster, job) for job in jobs},
        "pods": pods,
    }


def describe(status: dict[str, Any]) -> str:
    """Format the result of `job_status` for the terminal."""
    lines = [f"{status['name']} in {status['namespace']}: {status['state']}"]
    for name, role in status["roles"].items():
        lines.append(
            f"  {name}: {role['running']} of {role['wanted']} running, "
            f"{role['succeeded']} succeeded, {role['failed']} failed"
        )
        if role["problem"]:
            lines.append(f"    {role['problem']}")
    for pod in status["pods"]:
        restarts = f", {pod['restarts']} restarts" if pod["restarts"] else ""
        lines.append(f"  pod {pod['name']}: {pod['phase']}{restarts}")
        if pod["problem"]:
            lines.append(textwrap.indent(pod["problem"], "    "))
    return "\n".join(lines)


def _state(jobs: list[Object]) -> str:
    leader = min(jobs, key=_role_order)
    return ending(leader) or (RUNNING if leader.get("status", {}).get("ready") else PENDING)


def _role_status(cluster: KubernetesApi, job: Object) -> dict[str, Any]:
    counts = job.get("status", {})
    wanted = job["spec"]["completions"]
    problem = None
    if failure := _condition(job, "Failed", "True"):
        problem = _explain(failure)
    elif counts.get("active", 0) + counts.get("succeeded", 0) < wanted:
        problem = _why_no_pods(cluster, job)
    return {
        "wanted": wanted,
        "running": counts.get("ready", 0),
        "succeeded": counts.get("succeeded", 0),
        "failed": counts.get("failed", 0),
        "problem": problem,
    }


def _why_no_pods(cluster: KubernetesApi, job: Object) -> str | None:
    """Explain missing pods from the Job's events, the only place where a full quota shows."""
    selector = f"involvedObject.uid={job['metadata']['uid']},reason=FailedCreate"
    try:
        events = cluster.find("Event", {}, field_selector=selector)
    except RefusedError as error:
        if error.status != FORBIDDEN:
            raise
        return "Some pods are missing, and the events that say why may not be listed."
    return _explain(events[-1]) if events else None


def _pod_status(pod: Object) -> dict[str, Any]:
    containers = pod["status"].get("containerStatuses", ())
    return {
        "name": pod["metadata"]["name"],
        "role": _role(pod),
        "index": _index(pod),
        "phase": pod["status"]["phase"],
        "restarts": sum(container["restartCount"] for container in containers),
        "problem": _pod_problem(pod),
    }


def _pod_problem(pod: Object) -> str | None:
    if unplaced := _condition(pod, "PodScheduled", "False"):
        return _explain(unplaced)
    if "reason" in pod["status"]:
        return _explain(pod["status"])
    for container in pod["status"].get("containerStatuses", ()):
        now, before = container.get("state", {}), container.get("lastState", {})
        if "running" in now:
            continue
        ended = now.get("terminated") or before.get("terminated")
        if ended and ended["exitCode"]:
            return f"Exit status {ended['exitCode']}, {_explain(ended)}"
        if "waiting" in now:
            return _explain(now["waiting"])
    return None


def _explain(part: Object) -> str:
    return ": ".join(part[key].strip() for key in ("reason", "message") if part.get(key))


def _condition(one: Object, kind: str, value: str) -> Object | None:
    conditions = one.get("status", {}).get("conditions", ())
    return next((c for c in conditions if (c["type"], c["status"]) == (kind, value)), None)


def _role(one: Object) -> str:
    return one["metadata"]["labels"][ROLE_LABEL]


def _index(pod: Object) -> int:
    return int(pod["metadata"].get("annotations", {}).get(INDEX_ANNOTATION, 0))


def _role_order(one: Object) -> int:
    return _ROLES.index(_role(one)) if _role(one) in _ROLES else len(_ROLES)


def _pod_order(pod: Object) -> tuple[int, int, str]:
    return _role_order(pod), _index(pod), pod["metadata"]["creationTimestamp"]
